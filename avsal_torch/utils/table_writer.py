"""Formatting tables for the terminal, and writing them as CSV."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from avsal_torch.utils.log import escape_unprintable

if TYPE_CHECKING:
    from pandas import DataFrame

# A spreadsheet evaluates a cell with one of these prefixes as a formula, unless it is a signed number.
_FORMULA_PREFIX = re.compile(r"(?![+-][\d.,]+\Z)[=+\-@\t\r]")


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Format a table as aligned text.

    Args:
        rows: The header, then the data. Floats get three decimals, and NaN becomes "-".

    Returns:
        Lines with the first column left-aligned, the others right-aligned, and a rule under the header.
    """
    cells = [[_format_display_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 CSV file. NaN becomes an empty cell, and text that resembles a spreadsheet formula is escaped.

    Args:
        path: The destination.
        rows: The header, then the data.
    """
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([_format_csv_cell(cell) for cell in row] for row in rows)


def write_dataframe(path: Path, table: "DataFrame") -> None:
    """Write a data frame like `write_csv`, but fast enough for millions of rows.

    Args:
        path: The destination.
        table: Its index is not written.
    """
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped = table.assign(
        **{
            name: text_columns[name].astype("category").map(_format_csv_cell, na_action="ignore")
            for name in text_columns
        }
    )
    escaped.rename(columns=_format_csv_cell).to_csv(
        path, index=False, float_format="%.8g", encoding="utf-8", errors="backslashreplace", lineterminator="\r\n"
    )


def _format_display_cell(cell: object) -> str:
    if isinstance(cell, float):
        return "-" if math.isnan(cell) else f"{cell:z.3f}"
    return escape_unprintable(cell)


def _format_csv_cell(cell: object) -> object:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.8g}"
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell
