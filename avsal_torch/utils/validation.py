"""Constrained types for settings, and their validation."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

from annotated_types import Interval
from pydantic import ConfigDict, TypeAdapter, ValidationError

from avsal_torch.errors import InputError, make_unknown_name_error

T = TypeVar("T")


def make_interval(low: float, high: float) -> Interval:
    """Return the constraint `low` <= value <= `high`, for an `Annotated` number."""
    return Interval(ge=low, le=high)


ZeroToOne = Annotated[float, make_interval(0, 1)]
Fraction = Annotated[float, make_interval(0.001, 1)]  # of the frame's long side
Seconds = Annotated[float, make_interval(0.001, 60)]
Positive = Annotated[float, make_interval(1e-9, 1e6)]
Pixels = Annotated[int, make_interval(8, 4096)]
Count = Annotated[int, make_interval(1, 256)]


def get_default_settings(factory: Callable[..., Any]) -> dict[str, Any]:
    """Return the default, by name, of each argument of the class or function `factory` that has one."""
    parameters = inspect.signature(factory).parameters
    return {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    }


def validate_settings(factory: Callable[..., Any], settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Validate settings against the annotations of a signature. Raise `InputError` for an invalid name or value.

    Args:
        factory: A class or a function. Its arguments that have defaults are the valid settings.
        settings: Any subset of them, as plain values.
        prefix: Their config key, such as "model.fusion", for error messages.

    Returns:
        `settings`, with defaults for those that are missing.
    """
    defaults = get_default_settings(factory)
    prefix = f"{prefix}." if prefix else ""
    for name, value in settings.items():
        if name not in defaults:
            raise make_unknown_name_error("setting", f"{prefix}{name}", (prefix + key for key in defaults))
        if type(value) is type(defaults[name]) and value == defaults[name]:
            continue
        try:
            # Strict JSON mode accepts a list for a tuple and a string for a path, but no string for a number.
            _get_type_adapter(factory, name).validate_json(json.dumps(value, default=repr), strict=True)
        except ValidationError as error:
            constraints = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in error.errors())
            raise InputError(f"{prefix}{name} must be {' or '.join(constraints)}, not {value!r}") from None
    return defaults | dict(settings)


def create_from_settings(factory: Callable[..., T], settings: Mapping[str, Any], prefix: str) -> T:
    """Call a class or function with validated settings.

    Args:
        factory: A class or a function.
        settings: As for `validate_settings`.
        prefix: Their config key, for error messages.

    Returns:
        The result of `factory`.
    """
    return factory(**validate_settings(factory, settings, prefix))


@cache
def _get_type_adapter(factory: Callable[..., Any], name: str) -> TypeAdapter:
    hints = get_type_hints(factory.__init__ if inspect.isclass(factory) else factory, include_extras=True)
    return TypeAdapter(hints.get(name, Any), config=ConfigDict(arbitrary_types_allowed=True))
