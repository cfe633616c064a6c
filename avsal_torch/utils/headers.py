"""Matching a table's column headers, and reading the time units that they state. All tables are read through it."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from avsal_torch.utils.table_reader import Sheet, normalize_header

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
TIME_ROLES = ("start", "duration", "end", "onset")  # the roles of columns that hold times

# Comma-separated headers for an interval, in tables that users write by hand.
INTERVAL_HEADERS = {
    "start": "time, start, start time, onset, onset time, begin, from, timestamp, t",
    "end": "end, end time, offset, offset time, stop, until, to",
    "duration": "duration, dur",
}

_UNIT_SUFFIXES = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), "s"),
    **dict.fromkeys(("ms", "msec", "milliseconds"), "ms"),
    "us": "us",
    "ns": "ns",
}
_PIXEL_SUFFIXES = ("px", "pixels", "dacspx", "adcspx", "rcspx")


def find_column(role: str, headers: Iterable[str], keys: list[str]) -> int | None:
    """Find the column of one role.

    Args:
        role: A header may end in a time unit if this is in `TIME_ROLES`, and in a pixel unit otherwise.
        headers: The accepted headers, in order of preference.
        keys: A row's cells, after `normalize_header`.

    Returns:
        The index in `keys` of the most preferred header that is present, or None.
    """
    return next((keys.index(spelling) for spelling in _list_spellings(role, *headers) if spelling in keys), None)


def match_columns(headers: Mapping[str, str], keys: list[str]) -> dict[str, int]:
    """Find the columns of several roles, as `find_column` does.

    Args:
        headers: For each role, its accepted headers, separated by commas.
        keys: A row's cells, after `normalize_header`.

    Returns:
        The index in `keys` of each role that is present.
    """
    indices = {role: find_column(role, options.split(","), keys) for role, options in headers.items()}
    return {role: index for role, index in indices.items() if index is not None}


def parse_time_unit(header: str) -> str | None:
    """Return the key of `SECONDS_PER_UNIT` that `header` ends with, such as "ms" for "Start [ms]", or None."""
    tokens = "".join(c if c.isalnum() else " " for c in header.casefold().replace("\u03bc", "u")).split()
    unit = _UNIT_SUFFIXES.get(tokens[-1]) if len(tokens) > 1 else None
    return unit or ("ms" if normalize_header(header).endswith(("ms", "msec", "milliseconds")) else None)


def convert_to_seconds(sheet: Sheet, columns: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], bool]:
    """Convert a sheet's time columns to seconds.

    A header without a unit takes that of the first time column that states one, or else seconds.

    Args:
        sheet: Provides the headers.
        columns: Its numeric columns (rows,), by role. Those that are not in `TIME_ROLES` are ignored.

    Returns:
        The times in seconds by role, and whether any header stated a unit.
    """
    units = {role: parse_time_unit(sheet.headers[role]) for role in TIME_ROLES if role in columns}
    default_unit = next(filter(None, units.values()), None)
    seconds = {role: columns[role] * SECONDS_PER_UNIT[unit or default_unit or "s"] for role, unit in units.items()}
    return seconds, default_unit is not None


@cache
def _list_spellings(role: str, *headers: str) -> list[str]:
    suffixes = ("", *(_UNIT_SUFFIXES if role in TIME_ROLES else _PIXEL_SUFFIXES))
    return [normalize_header(header) + suffix for header in headers for suffix in suffixes if normalize_header(header)]
