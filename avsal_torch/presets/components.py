"""Model configs: validating one, and extracting one from a model's current state."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from avsal_torch.errors import InputError
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.migrations import get_implicit_role
from avsal_torch.presets.registry import DEFAULT_FUSION_KIND, ComponentType, get_component_class, get_kind
from avsal_torch.presets.user_files import Config
from avsal_torch.streams.base import Role
from avsal_torch.utils.devices import download
from avsal_torch.utils.validation import get_default_settings, validate_settings

# A result file stores each stream's maps under the stream's name, in the same namespace as these keys.
RESERVED_NAMES = ("saliency", "time", "cuts", "format_version", "scale", "config")
_COMPONENT_KEYS = ("streams", "fusion", "weights")


def resolve_model_config(config: Config) -> Config:
    """Validate a model config.

    Args:
        config: The `model` section of a composed or migrated config.

    Returns:
        The config with every default filled in and the disabled streams removed.
    """
    streams = config.get("streams") or {}
    if not isinstance(streams, dict):
        raise InputError(f"model.streams must be a mapping, not {streams!r}")
    streams = {
        name: _resolve_stream_config(name, settings) for name, settings in streams.items() if is_enabled(settings)
    }
    if not streams:
        raise InputError("every stream in model.streams is switched off; enable at least one")
    fusion = resolve_component_config("fusion", config.get("fusion", {}), "model.fusion", DEFAULT_FUSION_KIND)
    settings = validate_settings(SaliencyModel, get_model_settings(config), "model")
    return settings | {"streams": streams, "fusion": fusion, "weights": config.get("weights")}


def get_model_settings(config: Config) -> Config:
    """Return the entries of a model `config` that are keyword arguments of `SaliencyModel`."""
    return {key: value for key, value in config.items() if key not in _COMPONENT_KEYS}


def is_enabled(stream_settings: object) -> bool:
    """Return whether an entry of `model.streams` is enabled. Null and false disable it."""
    return stream_settings not in (None, False)


def resolve_component_config(component_type: ComponentType, settings: Any, prefix: str, default_kind: str) -> Config:
    """Validate the config of one stream or fusion.

    Args:
        component_type: "stream" or "fusion".
        settings: The component's config.
        prefix: Its dotted key, for error messages.
        default_kind: The kind to use if `settings` has none.

    Returns:
        Its kind and all its settings.
    """
    if not isinstance(settings, dict):
        raise InputError(f"{prefix} must be a mapping of settings, not {settings!r}")
    kind = settings.get("kind", default_kind)
    component_class = get_component_class(component_type, kind)
    # Hydra merges configs, so a file that changes a kind can remove the old kind's settings only by nulling them.
    defaults = get_default_settings(component_class)
    given = {key: value for key, value in settings.items() if key != "kind" and (key in defaults or value is not None)}
    return {"kind": kind} | validate_settings(component_class, given, prefix)


def get_stored_config(model: SaliencyModel) -> Config:
    """Extract a model's current settings.

    Args:
        model: Any model. Settings that were assigned or learned after it was built are included.

    Returns:
        Its config as plain data, in the format of model directories, results and checkpoints.
    """
    streams = {
        name: {"kind": get_kind("stream", stream)} | get_module_settings(stream)
        for name, stream in model.streams.items()
    }
    for name, role in model.roles.items():
        if role != get_implicit_role(name):
            streams[name]["role"] = role
    fusion = {"kind": get_kind("fusion", model.fusion)} | get_module_settings(model.fusion)
    return get_module_settings(model) | {"streams": streams, "fusion": fusion}


def get_module_settings(module: nn.Module) -> Config:
    """Extract the current value of each of a module's settings.

    Args:
        module: A model, a stream or a fusion.

    Returns:
        The settings as plain data. One whose attribute is missing or not plain data has the constructor's value.
    """
    settings, defaults = {}, get_default_settings(type(module))
    learned = download({name: tensor for name, tensor in module.named_parameters(recurse=False) if name in defaults})
    for name, default in defaults.items():
        initial_value = getattr(module, "init_arguments", {}).get(name, default)
        for value in (learned.get(name, getattr(module, name, initial_value)), initial_value):
            try:
                settings[name] = _to_plain_data(value)
                break
            except TypeError:
                continue
    return settings


def _resolve_stream_config(name: object, settings: Any) -> Config:
    if not isinstance(name, str) or not name.isidentifier() or name in RESERVED_NAMES or hasattr(nn.ModuleDict(), name):
        raise InputError(f"a stream cannot be called '{name}'; use an identifier that is not reserved")
    prefix, role = f"model.streams.{name}", None
    if isinstance(settings, dict):
        settings = dict(settings)
        role = settings.pop("role", None)
    stream = resolve_component_config("stream", settings, prefix, name)
    if role not in (None, *get_args(Role)):
        raise InputError(f"{prefix}.role must be {' or '.join(get_args(Role))}, not {role!r}")
    return stream | {"role": role or get_component_class("stream", stream["kind"]).role}  # type: ignore[attr-defined]


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.detach().cpu().numpy()[()]
    if isinstance(value, np.floating):
        return float(str(value))  # 0.4, where a float32 would convert to 0.4000000059604645
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"{value!r} is not plain data")
