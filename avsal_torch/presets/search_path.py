"""Hydra's config sources: `avsal_torch/conf`, a user's config directory, and the files that a command names."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.presets.config_store import register_default_configs
from avsal_torch.presets.serialization import CONFIG_FILE, read_config
from avsal_torch.presets.user_files import Config, read_dataset_settings, read_yaml
from avsal_torch.utils.files import make_missing_path_error
from avsal_torch.utils.hashing import hash_values

CONF = Path(__file__).parents[1] / "conf"
ROOT_CONFIG = "config"
SEARCH_PATH_KEY = "hydra.searchpath"
GROUPS = ("model", "train", "metrics", "gaze", "experiment")
GLOBAL_STATE_LOCK = threading.RLock()  # held while Hydra's singleton or torch's RNG state is temporarily replaced

# Users pass CONF to their own Hydra as a plain directory, which does not import `avsal_torch.conf`.
register_default_configs()


@contextmanager
def isolate_hydra() -> Iterator[Any]:
    """Initialize Hydra on `CONF`, and restore the application's Hydra instance on exit.

    Hydra's and OmegaConf's errors are raised as a one-line `InputError`.

    Yields:
        The `Hydra` instance.
    """
    with GLOBAL_STATE_LOCK:
        previous_hydra = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(CONF), job_name="avsal", version_base="1.3"):
                yield GlobalHydra.instance().hydra
        except (HydraException, OmegaConfBaseException) as error:
            cause = str(error).strip().splitlines()[0]
            hint = "; pip install '.[optuna]' or '.[cluster]' adds a plugin" if "hydra/" in cause else ""
            raise InputError(f"Hydra: {cause}{hint}") from None
        finally:
            GlobalHydra.instance().hydra = previous_hydra


def list_presets(group: str = "model", config_dir: Path | None = None) -> list[str]:
    """List the options of a config group.

    Args:
        group: One of `GROUPS`.
        config_dir: A user's config directory to search as well.

    Returns:
        The option names, sorted.
    """
    return sorted(path.stem for root in (CONF, config_dir) if root for path in (root / group).glob("*.yaml"))


def find_stored_config(name: str, config_dir: Path | None = None) -> Config | None:
    """Return the migrated config if `name` is a model directory or its config file, and None otherwise."""
    path = Path(name)
    if name in list_presets("model", config_dir) or not (path.exists() or len(path.parts) > 1):
        return None
    if not _is_yaml(path):
        return read_config(path / CONFIG_FILE)
    return read_config(path) if "format_version" in read_yaml(path) else None


def get_model_override(name: str, config_dir: Path | None = None) -> str:
    """Build the override that selects a model. A file goes into the config store, so Hydra never parses its path.

    Args:
        name: A preset, a model directory or a YAML file.
        config_dir: A user's config directory with more presets.

    Returns:
        "model=OPTION".
    """
    if (stored_config := find_stored_config(name, config_dir)) is not None:
        return _register_option("model", {"model": _escape_interpolations(stored_config)}, "_global_")
    if _is_yaml(Path(name)):
        content = read_yaml(Path(name))
        if isinstance(content.get("model"), dict):  # the output of `--cfg job`
            content = {"defaults": content.get("defaults", [])} | content["model"]
        return _register_option("model", content)
    if name not in list_presets("model", config_dir):
        raise make_unknown_name_error("model", name, list_presets("model", config_dir))
    return f"model={name}"


def get_dataset_override(data_path: Path) -> str:
    """Return the override that merges the dataset.yaml of `data_path` over the `gaze` group."""
    return _register_option("dataset", {"gaze": _escape_interpolations(read_dataset_settings(data_path))}, "_global_")


def get_search_path_override(config_dir: Path) -> str:
    """Return the override that is equivalent to Hydra's `--config-dir`."""
    if not config_dir.is_dir():
        raise InputError(f"{config_dir}: {make_missing_path_error(config_dir)}")
    return f"{SEARCH_PATH_KEY}=[{quote_override_value(f'file://{config_dir.absolute()}')}]"


def quote_override_value(text: str) -> str:
    """Quote a string for Hydra's override grammar.

    Args:
        text: Any string.

    Returns:
        A quoted value that Hydra reads as `text`, without interpolation.
    """
    return QuotedString(_escape_interpolations(text), Quote.single).with_quotes()


def _register_option(group: str, content: Config, package: str | None = None) -> str:
    """Add `content` to the config store as an option of `group`, and return the override that selects it."""
    name = f"avsal_{hash_values(content)}"
    ConfigStore.instance().store(name, content, group, package)
    return f"{group}={name}"


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def _escape_interpolations(value: Any) -> Any:
    """Escape `${` recursively, so that an untrusted file cannot read environment variables."""
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
