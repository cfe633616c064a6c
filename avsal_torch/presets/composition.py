"""Composing a validated config with Hydra, from a command's model, data directory and overrides."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.presets import search_path
from avsal_torch.presets.components import is_enabled, resolve_model_config
from avsal_torch.presets.registry import DEFAULT_FUSION_KIND, is_built_in, list_kinds
from avsal_torch.presets.schema import SECTIONS, SweepSettings
from avsal_torch.presets.user_files import Config
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.validation import get_default_settings, validate_settings

# The top-level keys that each command reads.
MODEL_KEYS = ("model",)
SCORING_KEYS = (*MODEL_KEYS, "gaze", "metrics", "cache")
TRAINING_KEYS = (*SCORING_KEYS, "train")
SWEEP_KEYS = (*TRAINING_KEYS, *get_default_settings(SweepSettings))


@dataclass(frozen=True)
class ConfigRequest:
    """The user's inputs to config composition.

    Args:
        model: A preset, a model directory or a YAML file. With None, an experiment or the root config selects it.
        overrides: In Hydra's grammar. A new key needs no plus sign, and a `kind` may come before or after its settings.
        data: A directory of eye-tracking data, whose dataset.yaml is read.
        config_dir: A directory with more options for the config groups, such as `experiment/mine.yaml`.

    Example:
        >>> config = ConfigRequest("paper", ["train.lr=0.01"]).compose(TRAINING_KEYS)
        >>> config["model"]["fusion"]["tau_a"], config["train"]["lr"]
        (0.4, 0.01)
    """

    model: AnyPath | None = None
    overrides: Sequence[str] = ()
    data: Path | None = None
    config_dir: Path | None = None

    @property
    def model_name(self) -> str | None:
        """The value of the last `model=` override, or else `model`."""
        names = [text.removeprefix("model=") for text in self.overrides if text.startswith("model=")]
        if names:
            return names[-1]
        return None if self.model is None else str(self.model)

    def with_overrides(self, overrides: Iterable[str]) -> "ConfigRequest":
        """Append overrides.

        Args:
            overrides: They take precedence over the existing ones.

        Returns:
            A new request.
        """
        return replace(self, overrides=[*self.overrides, *overrides])

    def compose(self, keys: Collection[str] = MODEL_KEYS) -> Config:
        """Compose and validate the config.

        Args:
            keys: The top-level keys to return. An override of any other key raises an `InputError`.

        Returns:
            Plain data, with every default filled in.
        """
        overrides = self._parse_overrides()
        value_overrides = [override for override in overrides if not _is_group_override(override)]
        with search_path.isolate_hydra():
            group_overrides = self.get_group_overrides()
            config = base_config = _compose_sections(group_overrides, keys)
            for override in overrides:
                if override.key_or_group.split(".")[0] not in (*keys, "experiment"):
                    known_keys = _iterate_dotted_keys(_validate_config(base_config))
                    raise make_unknown_name_error("setting", override.key_or_group, known_keys)
            if value_overrides:
                formatted = format_value_overrides(value_overrides, lambda: base_config)
                config = _compose_sections([*group_overrides, *formatted], keys)
        validated = _validate_config(config)
        if "model" in keys:
            self._check_stream_names(config["model"], base_config["model"])
        return validated

    def get_group_overrides(self) -> list[str]:
        """Build the overrides that select an option of each config group.

        Returns:
            The user's group overrides, then those that make Hydra load `model`, `data` and `config_dir`.
        """
        group_overrides = [override for override in self._parse_overrides() if _is_group_override(override)]
        for override in group_overrides:
            options = search_path.list_presets(override.key_or_group, self.config_dir)
            if isinstance(name := override.value(), str) and "/" not in name and name not in options:
                raise make_unknown_name_error(override.key_or_group, name, options)
        formatted = [format_override(override) for override in group_overrides]
        if (model_name := self.model_name) is not None:
            formatted.append(search_path.get_model_override(model_name, self.config_dir))
        if self.data is not None:
            formatted.append(search_path.get_dataset_override(self.data))
        if self.config_dir is not None:
            formatted.append(search_path.get_search_path_override(self.config_dir))
        return formatted

    def _parse_overrides(self) -> list[Override]:
        overrides = [parse_override(text) for text in self.overrides if not text.startswith("model=")]
        for override in overrides:
            if override.is_sweep_override():
                raise InputError(
                    f"'{override.input_line}' gives several values; write a decimal point, or use `avsal sweep`"
                )
        return overrides

    def _check_stream_names(self, model_config: Config, base_config: Config) -> None:
        """Reject a misspelled name, which would pass for a disabled stream. `base_config` has no value overrides."""
        streams, base_streams = model_config["streams"], base_config.get("streams") or {}
        referenced_names = _list_referenced_streams(model_config["fusion"])
        base_names = [name for name, settings in base_streams.items() if is_enabled(settings)]
        known_names = (*base_names, *referenced_names, "audio")
        for name, settings in streams.items():
            if not is_enabled(settings) and name not in known_names and name not in list_kinds("stream"):
                raise make_unknown_name_error("stream", name, base_names)
        for name in referenced_names:
            if name not in streams and name not in base_streams and name not in self._list_stored_references():
                raise make_unknown_name_error("stream in model.fusion", name, streams)

    def _list_stored_references(self) -> list[str]:
        """List the streams that a model directory's fusion references. They include those disabled before saving."""
        stored_config = search_path.find_stored_config(self.model_name or "default", self.config_dir)
        return _list_referenced_streams(stored_config["fusion"]) if stored_config else []


def parse_override(text: str) -> Override:
    """Parse one override.

    Args:
        text: In Hydra's grammar. A syntax error raises an `InputError` with a hint on quoting.

    Returns:
        Hydra's representation of it.
    """
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        key, _, value = text.partition("=")
        hint = f"""; a value with symbols needs quotes of its own: '{key}="{value}"'""" if value else ""
        raise InputError(f"cannot read '{text}' as KEY=VALUE{hint}") from None


def format_override(override: Override) -> str:
    """Format an override so that Hydra accepts it whether or not its key exists yet.

    Presets list only some of their settings, and the root config has every group but `experiment`.

    Args:
        override: A parsed override.

    Returns:
        Its text, with the required `+` or `++` prefix.
    """
    if override.is_delete():
        return str(override.input_line)
    prefix = "+" * (override.key_or_group == "experiment") if _is_group_override(override) else "++"
    return prefix + str(override.input_line).lstrip("+")


def _list_referenced_streams(fusion_config: Config) -> list[str]:
    """List the stream names in the settings of a built-in fusion."""
    if not is_built_in("fusion", fusion_config.get("kind", DEFAULT_FUSION_KIND)):
        return []
    inputs, weights = fusion_config.get("inputs") or [], fusion_config.get("weights") or {}
    return [*inputs, *weights, *filter(None, [fusion_config.get("among")])]


def _is_group_override(override: Override) -> bool:
    return override.key_or_group in search_path.GROUPS


@lru_cache(maxsize=256)
def _compose_root(overrides: tuple[str, ...]) -> DictConfig:
    """Compose without resolving. It takes 0.2 s, and the options in the config store are named by their content."""
    return compose(search_path.ROOT_CONFIG, list(overrides))


def _compose_sections(overrides: list[str], keys: Collection[str]) -> Config:
    reads_user_files = any(override.startswith(search_path.SEARCH_PATH_KEY) for override in overrides)
    compose_root = _compose_root.__wrapped__ if reads_user_files else _compose_root
    config: Any = OmegaConf.to_container(compose_root(tuple(overrides)), resolve=True)
    for key in config.keys() - SWEEP_KEYS:
        raise make_unknown_name_error("setting", key, SWEEP_KEYS)
    return {key: value for key, value in config.items() if key in keys}


def format_value_overrides(overrides: Sequence[Override], get_base_config: Callable[[], Config]) -> list[str]:
    """Format overrides of values for Hydra, which only merges mappings.

    Args:
        overrides: In the order in which they apply.
        get_base_config: Returns the config without them. It is called only if they set a `kind`.

    Returns:
        Their texts, with a reset to null before each component whose kind changes and each key that gets a mapping.
    """
    final_kinds = {
        override.key_or_group.removesuffix(".kind"): override.value()
        for override in overrides
        if override.key_or_group.endswith(".kind")
    }
    formatted = [
        f"++{key}=null" for key, kind in final_kinds.items() if _find_kind(get_base_config(), key) not in (None, kind)
    ]
    for override in overrides:
        if isinstance(override.value(), dict):
            formatted.append(f"++{override.key_or_group}=null")
        formatted.append(format_override(override))
    return formatted


def _find_kind(config: Config, component_key: str) -> str | None:
    """Return the kind of "model.fusion" or "model.streams.NAME", or None if `config` lacks that component."""
    match component_key.split("."):
        case ["model", "fusion"]:
            settings, default_kind = config["model"].get("fusion"), DEFAULT_FUSION_KIND
        case ["model", "streams", name]:
            settings, default_kind = (config["model"].get("streams") or {}).get(name), name
        case _:
            return None
    return settings.get("kind", default_kind) if isinstance(settings, dict) else None


def _validate_config(config: Config) -> Config:
    validated = dict(config)
    for key, settings in config.items():
        if (key == "model" or key in SECTIONS) and not isinstance(settings, dict):
            raise InputError(f"{key} must be a mapping of settings, not {settings!r}")
        if key == "model":
            validated[key] = resolve_model_config(settings)
        elif key in SECTIONS:
            validated[key] = validate_settings(SECTIONS[key], settings, key)
        else:
            validate_settings(SweepSettings, {key: settings}, "")
    return validated


def _iterate_dotted_keys(config: Config, prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _iterate_dotted_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
