"""Reading a table of sound source directions over time."""

from pathlib import Path

import numpy as np

from avsal_torch.errors import InputError
from avsal_torch.streams.direction import SECTOR_COUNT, DirectionStream
from avsal_torch.utils.headers import INTERVAL_HEADERS, convert_to_seconds, match_columns
from avsal_torch.utils.table_reader import NoHeaderError, Sheet, normalize_header

_HEADERS = {
    "start": INTERVAL_HEADERS["start"],
    "azimuth": "azimuth, azimuth deg, azimuth degrees",
    "sector": "sector",
    "reliability": "reliability",
}
# Times without a stated unit may be milliseconds if their median interval and their maximum reach these values.
_AMBIGUOUS_INTERVAL, _AMBIGUOUS_TIME = 10, 200
_VALID_RANGES = {
    "sector": (1, SECTOR_COUNT, "a sector from 1 to 8"),
    "azimuth": (-180, 180, "an azimuth from -180 to 180, in degrees to the right (340 clockwise is -20)"),
    "reliability": (0, 1, "a reliability from 0 to 1"),
}


def load_direction_table(stream: DirectionStream, path: Path) -> None:
    """Set the directions of `stream` from a table of times, sectors or azimuths, and optional reliabilities."""
    try:
        sheet = Sheet(path, _match_header, hint="write more or fewer decimals than three").read()
    except NoHeaderError:
        raise InputError(f"{path} needs a column time_s, and one called azimuth or sector") from None
    if not sheet.line_numbers:
        raise InputError(f"{path} has a header but no directions")
    columns = sheet.parse_numbers(list(_HEADERS))
    invalid_rows = {"a time": np.isnan(columns["start"])}
    for name in _VALID_RANGES.keys() & columns.keys():
        low, high, requirement = _VALID_RANGES[name]
        invalid_rows[requirement] = (columns[name] < low) | (columns[name] > high)
    for requirement, is_invalid in invalid_rows.items():
        if is_invalid.any():
            raise InputError(f"{path} line {sheet.line_numbers[is_invalid.argmax()]} needs {requirement}")
    times, has_unit = convert_to_seconds(sheet, columns)
    if not has_unit:
        _check_unit_is_seconds(times["start"], sheet)
    columns |= times
    order = np.argsort(columns["start"], kind="stable")
    sorted_columns = {name: values[order] for name, values in columns.items()}
    reliabilities = np.nan_to_num(sorted_columns.get("reliability", np.ones(len(order))), nan=1)
    stream.set_directions(
        sorted_columns["start"], sorted_columns.get("sector"), sorted_columns.get("azimuth"), reliabilities
    )


def _match_header(row: list[str]) -> dict[str, int]:
    indices = match_columns(_HEADERS, list(map(normalize_header, row)))
    return indices if "start" in indices and indices.keys() & {"azimuth", "sector"} else {}


def _check_unit_is_seconds(times: np.ndarray, sheet: Sheet) -> None:
    intervals = np.diff(np.union1d(times, [0]))
    if times.max() >= _AMBIGUOUS_TIME and np.median(intervals) >= _AMBIGUOUS_INTERVAL:
        raise InputError(
            f"{sheet.path}: the column '{sheet.headers['start']}' runs to {times.max():g}, which may be seconds or "
            "milliseconds; call it time_s or time_ms"
        )
