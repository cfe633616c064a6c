"""The exception for invalid user input, as opposed to a bug in this package."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An invalid file, tensor or setting. The message is one line and names the cause."""


def make_unknown_name_error(category: str, name: object, choices: Iterable[str]) -> InputError:
    """Make the error for a name that is not among the valid ones.

    Args:
        category: What the name refers to, such as "format" or "setting".
        name: The invalid name.
        choices: The valid names.

    Returns:
        An error that suggests the closest valid name or, if none is close, lists up to 30.
    """
    choices = sorted(choices)
    matches = get_close_matches(str(name), choices, n=1)
    hint = f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(choices[:30])}"
    return InputError(f"unknown {category} '{name}'; {hint}")
