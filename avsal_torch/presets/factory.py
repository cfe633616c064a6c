"""Building a model from a preset, a model directory or a config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from avsal_torch.errors import InputError
from avsal_torch.fusion import Fusion
from avsal_torch.fusion.learned import LearnedFusion
from avsal_torch.model import Origin, SaliencyModel
from avsal_torch.presets.components import get_model_settings, resolve_component_config, resolve_model_config
from avsal_torch.presets.composition import ConfigRequest
from avsal_torch.presets.directions import load_direction_table
from avsal_torch.presets.migrations import get_stored_roles, migrate_fusion_config, migrate_stored_config
from avsal_torch.presets.registry import DEFAULT_FUSION_KIND, ComponentType, get_component_class
from avsal_torch.presets.search_path import CONF, GLOBAL_STATE_LOCK
from avsal_torch.presets.serialization import (
    CONFIG_FILE,
    WEIGHTS_DIRECTORY,
    WEIGHTS_FILE,
    Weights,
    get_provenance,
    load_weights,
    read_config,
    read_trained_on,
    read_weights,
)
from avsal_torch.presets.user_files import Config, read_yaml
from avsal_torch.streams.base import Stream
from avsal_torch.streams.direction import DirectionStream
from avsal_torch.utils.devices import resolve_device
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.hashing import hash_values


def load_model(
    name: AnyPath | Mapping[str, Any] | None = "default", overrides: Iterable[str] = (), device: str = "cpu"
) -> SaliencyModel:
    """Load a model.

    Args:
        name: A preset, a model directory, a YAML file, or the `model` node of a config that Hydra has composed.
        overrides: `model.*` overrides, as on the command line. Not allowed with a config node.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for the GPU if there is one.

    Returns:
        The model, frozen and in eval mode. Gradients still flow to its inputs.

    Example:
        >>> load_model("paper", ["model.fusion.tau_a=0.5"]).fusion.tau_a.item()
        0.5
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if not isinstance(name, Mapping):
        request = ConfigRequest(name, overrides)
        model = build_model(request.compose()["model"])
        value_overrides = [text for text in overrides if not text.startswith("model=")]
        model.origin = Origin(request.model_name or "default", value_overrides, hash_values(get_provenance(model)))
        with torch.inference_mode(False):
            return model.to(resolve_device(device))
    if overrides:
        raise InputError(f"overrides {overrides} require a model given by name; for a config node, pass them to Hydra")
    config: Any = OmegaConf.to_container(name, resolve=True) if OmegaConf.is_config(name) else dict(name)
    return build_model(config, device)


@torch.inference_mode(False)  # Inference tensors support neither autograd nor the version counters that caches read.
def build_model(config: Config, device: str = "cpu") -> SaliencyModel:
    """Build a model and load the weights that its config names.

    Args:
        config: The `model` section of a config, as plain data.
        device: As for `load_model`.

    Returns:
        The model, frozen and in eval mode.
    """
    config = resolve_model_config(config)
    # Initialization is deterministic for layers without stored weights, and preserves the caller's RNG state.
    with GLOBAL_STATE_LOCK, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        streams = {name: _build_stream(**settings) for name, settings in config["streams"].items()}
        model = SaliencyModel(streams, _build_component("fusion", **config["fusion"]), **get_model_settings(config))
    for name in model.fusion.inputs if isinstance(model.fusion, LearnedFusion) else []:
        if model.roles.get(name) == "heard":
            raise InputError(
                f"model.fusion.inputs must be visual streams, but the role of '{name}' is heard; "
                "remove it, since model.fusion.gain applies it"
            )
    if (path := _get_weights_path(config)) is not None:
        load_weights(model, read_weights(path), _read_source_config(path), path)
        model.trained_on = read_trained_on(path)
    return model.requires_grad_(False).eval().to(resolve_device(device))


@torch.inference_mode(False)
def restore_model(stored_config: Config, weights: Weights, source: object, device: str = "cpu") -> SaliencyModel:
    """Rebuild a model from its stored config and weights.

    Args:
        stored_config: From `get_stored_config`, in this release or an earlier one.
        weights: From `get_stored_weights`.
        source: Their origin, for error messages.
        device: As for `load_model`.

    Returns:
        The model, frozen and in eval mode.
    """
    model = build_model(migrate_stored_config(stored_config) | {"weights": None}, device)
    load_weights(model, weights, stored_config, source)
    return model


def build_fusion(stored_config: Config, state: dict[str, Any], settings: Config | None = None) -> Fusion:
    """Rebuild only the fusion of the model that produced a result.

    Args:
        stored_config: That model's stored config.
        state: Array-like values for the entries of the fusion's state dict that are not settings.
        settings: A fusion config to use instead of the stored one.

    Returns:
        The fusion, frozen and in eval mode.
    """
    settings = migrate_fusion_config(settings or stored_config["fusion"])
    settings = resolve_component_config("fusion", settings, "model.fusion", DEFAULT_FUSION_KIND)
    fusion = _build_component("fusion", **settings)
    fusion.roles = get_stored_roles(stored_config)
    learned = {name: torch.tensor(state[name]) for name in fusion.state_dict() if name not in settings}
    fusion.load_state_dict(learned, strict=False)
    return fusion.requires_grad_(False).eval()


def list_model_files(name: str | None, config: Config) -> list[Path]:
    """List the files that a model and its teacher are loaded from, which outputs must not overwrite.

    Args:
        name: The model's preset, directory or YAML file.
        config: The composed root config.

    Returns:
        The paths of the YAML files and the weights.
    """
    paths = [Path(name)] if name and Path(name).is_file() else []
    if (weights_path := _get_weights_path(config["model"])) is not None:
        paths.append(weights_path)
    if teacher := config.get("train", {}).get("teacher"):
        paths += list_model_files(teacher, ConfigRequest(teacher).compose())
    return paths


def _get_weights_path(config: Config) -> Path | None:
    """Resolve `model.weights`, which is the name of bundled weights or a path."""
    if not config["weights"]:
        return None
    source = str(config["weights"])
    return WEIGHTS_DIRECTORY / f"{source}.safetensors" if source.isidentifier() else Path(source)


def _read_source_config(weights_path: Path) -> Config:
    """Read the config of the model that a weights file was saved from. It is empty for a standalone file."""
    if weights_path.parent == WEIGHTS_DIRECTORY:
        return read_yaml(CONF / "model" / f"{weights_path.stem}.yaml")
    config_path = weights_path.with_name(CONFIG_FILE)
    return read_config(config_path) if weights_path.name == WEIGHTS_FILE and config_path.is_file() else {}


def _build_stream(role: str, **settings: Any) -> Stream:
    stream = _build_component("stream", **settings)
    stream.set_role(role)
    if isinstance(stream, DirectionStream) and stream.table is not None:
        load_direction_table(stream, Path(stream.table))
    return stream


def _build_component(component_type: ComponentType, kind: str, **settings: Any) -> Any:
    return get_component_class(component_type, kind)(**settings)
