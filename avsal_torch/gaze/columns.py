"""Detecting a gaze table's format, and the role of each column, from its header."""

from typing import NamedTuple

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.formats import COMMON_HEADERS, FORMATS, PLAIN, CoordinateSpace, Format
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.headers import TIME_ROLES, find_column, match_columns
from avsal_torch.utils.table_reader import normalize_header

POSITION_ROLES = ("x", "y", "x2", "y2")
DISPLAY_ROLES = ("left", "top", "width", "height", "screen_width", "screen_height")
NUMERIC_ROLES = (*TIME_ROLES, *POSITION_ROLES, *DISPLAY_ROLES, "frame", "valid", "valid2")
LABEL_ROLES = ("stimulus", "observer", "recording", "trial", "eye", "movement", "fixation", "event")
_ALL_ROLES = (*NUMERIC_ROLES, *LABEL_ROLES)


class HeaderMatch(NamedTuple):
    """The result of matching a header row against a format."""

    format: Format
    space: CoordinateSpace
    indices: dict[str, int]  # column index by role


def detect_format(row: list[str], settings: GazeSettings) -> HeaderMatch | None:
    """Match `row` against `FORMATS` in order, or return None if it is no header. `gaze.columns` takes precedence."""
    if len(row) < 2:  # Every row has one cell under the wrong separator, so skip these quickly.
        return None
    keys = [normalize_header(cell) for cell in row]
    user_headers = settings.columns or {}
    for role in user_headers.keys() - set(_ALL_ROLES):
        raise make_unknown_name_error(
            "setting", f"gaze.columns.{role}", (f"gaze.columns.{known}" for known in _ALL_ROLES)
        )
    user_indices = {
        role: index for role, header in user_headers.items() if (index := find_column(role, [header], keys)) is not None
    }
    match = next(filter(None, (_match_format(file_format, keys, user_indices) for file_format in FORMATS)), None)
    if match is None or not all(role in user_indices for role in user_headers.keys() & {"x", "y"}):
        return None
    for role in user_headers.keys() - user_indices.keys():
        raise make_unknown_name_error("column", user_headers[role], filter(None, row))
    for index in match.indices.values():
        if keys.count(keys[index]) > 1:
            raise InputError(f"the table has two columns named '{row[index]}'")
    return match


def _match_format(file_format: Format, keys: list[str], user_indices: dict[str, int]) -> HeaderMatch | None:
    space, position_indices = _match_position_columns(file_format, keys, user_indices)
    if not position_indices:
        return None
    headers = {role: f"{file_format.headers.get(role, '')},{COMMON_HEADERS.get(role, '')}" for role in _ALL_ROLES}
    indices = match_columns(headers, keys) | position_indices | user_indices
    if "onset" in user_indices:  # An explicit onset column overrides automatically detected frame indices.
        indices = {role: index for role, index in indices.items() if role != "frame" or role in user_indices}
    return HeaderMatch(file_format, space, indices) if indices.keys() >= set(file_format.required_roles) else None


def _match_position_columns(
    file_format: Format, keys: list[str], user_indices: dict[str, int]
) -> tuple[CoordinateSpace, dict[str, int]]:
    """Find the format's first pair of position columns in `keys` that agrees with the user's `x` and `y`, if set."""
    requested = {role: user_indices[role] for role in ("x", "y") if role in user_indices}
    for option in file_format.positions:
        headers = [pattern.format(axis) for pattern in (option.header, option.second_eye) for axis in "xy"]
        indices = match_columns(dict(zip(POSITION_ROLES, headers, strict=True)), keys)
        if indices.keys() >= {"x", "y"} and set(requested.values()) <= {indices["x"], indices["y"]}:
            return option.space, {"x": indices["x"], "y": indices["y"]} if requested else indices
    if file_format is PLAIN and requested:
        indices = _match_position_columns(file_format, keys, {})[1] | requested
        return "unspecified", {role: indices[role] for role in ("x", "y")} if indices.keys() >= {"x", "y"} else {}
    return "unspecified", {}
