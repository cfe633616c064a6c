"""Migrations of stored model configs and weights.

A stored config is the one in a model directory, a result or a checkpoint. It omits the roles that its stream names
imply, and the settings that were added after it was written. Stored weights may belong to a model with other streams.
"""

from typing import Any

from torch import Tensor

from avsal_torch.model import SaliencyModel
from avsal_torch.presets.registry import (
    DEFAULT_FUSION_KIND,
    ComponentType,
    get_component_class,
    get_kind,
    is_built_in,
    list_kinds,
)
from avsal_torch.presets.user_files import Config
from avsal_torch.streams.base import Role

# Part of the stored formats, so independent of the stream classes' default roles. Any other name implies "seen".
_IMPLICIT_ROLES: dict[str, Role] = {"audio": "heard", "direction": "heard", "centre": "framing"}


def get_implicit_role(stream_name: str) -> Role:
    """Return the role of the stream `stream_name` in a stored config that does not state one."""
    return _IMPLICIT_ROLES.get(stream_name, "seen")


def get_stored_roles(stored_config: Config) -> dict[str, Role]:
    """Get the stated or implicit role of each stream.

    Args:
        stored_config: A stored model config.

    Returns:
        The roles, by stream name.
    """
    return {name: stream.get("role", get_implicit_role(name)) for name, stream in stored_config["streams"].items()}


def migrate_stored_config(stored_config: Config) -> Config:
    """Add the implicit roles and the settings that are newer than a stored config.

    Args:
        stored_config: A stored model config. Malformed parts are left for `resolve_model_config` to reject.

    Returns:
        A config that builds a model with the stored model's behaviour.
    """
    if not isinstance(stored_config.get("streams"), dict):
        return stored_config
    streams = {name: _migrate_stream_config(name, settings) for name, settings in stored_config["streams"].items()}
    return stored_config | {"streams": streams, "fusion": migrate_fusion_config(stored_config.get("fusion", {}))}


def migrate_fusion_config(settings: Any) -> Any:
    """Return a stored fusion's `settings`, with its class's `former_values` for the missing ones."""
    return _apply_former_values("fusion", settings, DEFAULT_FUSION_KIND)


def migrate_weights(model: SaliencyModel, weights: dict[str, Tensor], source_config: Config) -> dict[str, Tensor]:
    """Adapt stored fusion weights to the fusion of `model`, whose inputs may have been added, removed or reordered.

    Args:
        model: The model that will load the weights.
        weights: The stored weights, by state dict key.
        source_config: The config of the model that they were saved from. Empty if it is unknown.

    Returns:
        `weights`, with the fusion's entries adapted.
    """
    fusion_weights = {
        key.removeprefix("fusion."): tensor for key, tensor in weights.items() if key.startswith("fusion.")
    }
    adapted = model.fusion.adapt_weights(fusion_weights, source_config.get("fusion") or {})
    return weights | {f"fusion.{key}": tensor for key, tensor in adapted.items()}


def list_optional_weight_prefixes(model: SaliencyModel, source_config: Config) -> tuple[str, ...]:
    """List the streams that were added since the weights were saved, and may keep their initial weights.

    These are plugins and pretrained streams. Any other built-in stream with weights must be trained from scratch.

    Args:
        model: The model that will load the weights.
        source_config: The config of the model that they were saved from. Empty if it is unknown.

    Returns:
        The prefixes of those streams' state dict keys.
    """
    if not source_config:
        return ()
    source_kinds = {name: stream.get("kind", name) for name, stream in source_config["streams"].items() if stream}
    prefixes = []
    for name, stream in model.streams.items():
        kind = get_kind("stream", stream)
        if kind != source_kinds.get(name) and (stream.comes_trained or not is_built_in("stream", kind)):
            prefixes.append(f"streams.{name}.")
    return tuple(prefixes)


def _migrate_stream_config(name: str, settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return _apply_former_values("stream", {"role": get_implicit_role(name)} | settings, name)


def _apply_former_values(component_type: ComponentType, settings: Any, default_kind: str) -> Any:
    kind = str(settings.get("kind", default_kind)) if isinstance(settings, dict) else ""
    # Built-in kinds are tested first because listing the installed plugins is slow.
    if not (is_built_in(component_type, kind) or kind in list_kinds(component_type)):
        return settings  # `resolve_component_config` reports the error.
    return get_component_class(component_type, kind).former_values | settings  # type: ignore[attr-defined]
