"""Reading text tables and Excel workbooks with any encoding, separator, decimal mark, preamble or blank rows."""

import csv
import math
import re
import unicodedata
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Self

import numpy as np

from avsal_torch.errors import InputError

Row = list[str]

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xls", ".xlsx"}  # EyeLink's .xls files are text.
MISSING_VALUES = {"", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none", "undefined"}

_MAX_FILE_BYTES = 16 << 30
_BINARY_CHECK_CHARACTERS = 4096
_HEADER_SEARCH_ROWS = 200
_BLOCK_ROWS = 2000
_MAX_EXTRA_COLUMN_RUNS = 20_000_000  # divided equally among the columns that have no role

_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # "1,234" is either 1234 or 1.234.
_NUMBER_TRANSLATION = str.maketrans({"\u2212": "-"} | dict.fromkeys(" '\u2019"))  # minus sign; digit grouping
_MAX_DECIMAL_MARK_VOTES = 1000


class NoHeaderError(InputError):
    """The file contains no table with the required columns."""


class Sheet:
    """A table in a file. The constructor finds its header, and `read` loads its rows.

    Args:
        path: A text table or an Excel workbook.
        match_header: Called on each row until it returns a non-empty mapping from role to column index.
        decimal: "point" or "comma"; by default, inferred from the numbers.
        hint: The remedy to include in the error if the decimal mark is ambiguous.

    Attributes:
        header: All cells of the header row.
        headers: The header of each matched column, by role.
        extra_columns: The index of each extra column, which is one without a role, by its header.
        preamble_rows: The rows before the header.
        non_data_rows: The rows after the header that `is_data` rejected.
        line_numbers: The line number of each data row.
    """

    def __init__(
        self, path: Path, match_header: Callable[[Row], dict[str, int]], decimal: str | None = None, hint: str = ""
    ) -> None:
        self.path, self._hint = path, hint
        self._decimal_mark = {"point": ".", "comma": ",", None: None}[decimal]
        self._separator, self._rows, (*self.preamble_rows, self.header), self._role_indices = _find_header(
            path, match_header
        )
        self.headers = {role: self.header[index].strip() for role, index in self._role_indices.items()}
        titles = [cell.strip() for cell in self.header]
        self.extra_columns = {
            title: index
            for index, title in enumerate(titles)
            if title and titles.count(title) == 1 and index not in self._role_indices.values()
        }
        self.non_data_rows: list[Row] = []
        self.line_numbers = array("l")
        self._columns: dict[int, _RunLengthColumn] = {}

    def __contains__(self, role: str) -> bool:
        return role in self._role_indices

    def read(self, is_data: Callable[[Row], object] | None = None, with_extra_columns: bool = False) -> Self:
        """Load the data rows.

        Args:
            is_data: Selects the data rows; by default, all that are not blank, comments or repeated headers.
            with_extra_columns: Also load the extra columns. One whose value changes too often is dropped.

        Returns:
            This sheet.
        """
        self.extra_columns = self.extra_columns if with_extra_columns else {}
        max_runs = _MAX_EXTRA_COLUMN_RUNS // max(1, len(self.extra_columns))
        self._columns = {
            index: _RunLengthColumn() for index in (*self._role_indices.values(), *self.extra_columns.values())
        }
        rows = self._iterate_data_rows(is_data)
        # The extra index 0 makes `itemgetter` return a tuple even for a single column.
        while block := list(map(itemgetter(*self._columns, 0), islice(rows, _BLOCK_ROWS))):
            for column, cells in zip(self._columns.values(), np.array(block, object).T, strict=False):
                column.extend(cells)
            for title in [
                title for title, index in self.extra_columns.items() if self._columns[index].run_count > max_runs
            ]:
                del self._columns[self.extra_columns.pop(title)]
        return self

    def encode_categories(self, column: str | int) -> tuple[np.ndarray, list[str]]:
        """Encode a column as categories.

        Args:
            column: A role, or the index of an extra column.

        Returns:
            The category index (rows,) of each row, and the categories in order of first appearance.
        """
        encoded = self._columns[self._role_indices[column] if isinstance(column, str) else column]
        categories: dict[str, int] = {}
        codes = np.fromiter((categories.setdefault(cell, len(categories)) for cell in encoded.iterate_runs()), np.int32)
        return encoded.expand_runs(codes), list(categories)

    def parse_numbers(self, roles: Iterable[str]) -> dict[str, np.ndarray]:
        """Parse columns as numbers, with one decimal mark for all.

        Args:
            roles: The columns to parse. Those that the table lacks are skipped.

        Returns:
            Float64 (rows,) by role, with NaN for missing and infinite values.
        """
        columns = {role: self._columns[self._role_indices[role]] for role in roles if role in self}
        mark = self._decimal_mark or self._infer_decimal_mark(columns)
        parse_number, values = _make_number_parser(mark), {}
        for role, column in columns.items():
            run_values = array("d")
            for cell in column.iterate_runs():
                try:
                    run_values.append(parse_number(cell))
                except ValueError:
                    location = self._format_cell_location(cell, [role])
                    raise InputError(f"{location} is not a number with '{mark}' as its decimal mark") from None
            values[role] = column.expand_runs(np.where(np.isinf(run_values), np.nan, run_values))
        return values

    def _iterate_data_rows(self, is_data: Callable[[Row], object] | None) -> Iterator[Row]:
        header, width = self.header, len(self.header)
        try:
            for line_number, row in enumerate(self._rows, len(self.preamble_rows) + 2):
                is_comment = len(row) != width and row and row[0].startswith("#")
                if is_comment or row == header or not any(map(str.strip, row)):
                    continue
                if is_data and not is_data(row):
                    self.non_data_rows.append(row)
                    continue
                if any(map(str.strip, row[width:])):
                    raise InputError(
                        f"{self.path} line {line_number} has more cells than the header; is a separator unquoted?"
                    )
                self.line_numbers.append(line_number)
                yield row if len(row) >= width else row + [""] * (width - len(row))
        except csv.Error as error:
            raise InputError(f"{self.path} is not a readable table: {error}") from None

    def _infer_decimal_mark(self, columns: dict[str, "_RunLengthColumn"]) -> str:
        mark, ambiguous = _detect_decimal_mark(
            chain.from_iterable(column.iterate_runs() for column in columns.values())
        )
        if mark is None and (cell := ambiguous.get(",") or (self._separator == ";" and ambiguous.get("."))):
            raise InputError(f"{self._format_cell_location(cell, columns)} is ambiguous; {self._hint}")
        return mark or "."

    def _format_cell_location(self, cell: str, roles: Iterable[str]) -> str:
        """Return the file, line and header of the first occurrence of `cell` in the columns of `roles`."""
        for role in roles:
            codes, categories = self.encode_categories(role)
            if cell in categories:
                break
        line_number = self.line_numbers[(codes == categories.index(cell)).argmax()]
        return f"{self.path} line {line_number}: {self.headers[role]} '{cell[:40]}'"


class _RunLengthColumn:
    """A run-length encoded column. Eye trackers repeat most cells on every sample, so this saves most of the memory."""

    def __init__(self) -> None:
        self.run_count = 0
        self._run_lengths = [np.empty(0, np.int16)]
        self._run_cells = [np.empty(0, np.dtypes.StringDType())]

    def extend(self, cells: np.ndarray) -> None:
        starts = np.flatnonzero(np.r_[True, cells[1:] != cells[:-1]])
        self._run_lengths.append(np.diff(starts, append=len(cells)).astype(np.int16))
        self._run_cells.append(np.strings.strip(cells[starts].astype(np.dtypes.StringDType())))
        self.run_count += len(starts)

    def iterate_runs(self) -> Iterator[str]:
        """Iterate over one cell per run."""
        return chain.from_iterable(block.tolist() for block in self._run_cells)

    def expand_runs(self, values: np.ndarray) -> np.ndarray:
        """Expand one value per run to one value per row."""
        return np.repeat(values, np.concatenate(self._run_lengths))


def normalize_header(text: object) -> str:
    """Return the header or label `text` in lower case, without whitespace and punctuation."""
    return "".join(filter(str.isalnum, str(text).casefold().replace("\u03bc", "u")))


def unify_case(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to the first of `labels` that differs from it only in letter case."""
    spellings: dict[str, str] = {}
    return {label: spellings.setdefault(label.casefold(), label) for label in labels}


def detect_encoding(path: Path) -> str:
    """Detect a text file's encoding from its first non-ASCII line.

    Args:
        path: The file.

    Returns:
        The encoding of its byte-order mark, or else the first that decodes the line, starting with UTF-8 and
        Windows-1252, which Excel and eye trackers write.
    """
    from bs4 import UnicodeDammit  # Imported lazily, because most commands read no table.

    with path.open("rb") as file:
        sample = next((line for line in file if not line.isascii()), b"a")
    sample += b"\0" * (len(sample) % 2)  # Splitting UTF-16 at a newline byte leaves half a code unit.
    return UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Read a text file lazily. Raise `NoHeaderError` if it is binary.

    Args:
        path: The file.
        encoding: From `detect_encoding`. Undecodable bytes are replaced.

    Yields:
        Each line with its line ending, and without a byte-order mark.
    """
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        head = file.read(_BINARY_CHECK_CHARACTERS)
        if "\0" in head:
            raise NoHeaderError(f"{path} is not a text table; save it as CSV or XLSX")
        file.seek(0)
        file.read(head.startswith("\ufeff"))
        yield from file


def _find_header(
    path: Path, match_header: Callable[[Row], dict[str, int]]
) -> tuple[str, Iterator[Row], list[Row], dict[str, int]]:
    """Return the separator, the rows after the header, the rows up to and including it, and each role's index."""
    for separator, rows in _iterate_candidate_tables(path):
        leading_rows = []
        try:
            for row in islice(rows, _HEADER_SEARCH_ROWS):
                leading_rows.append(row)
                if indices := match_header(row):
                    return separator, rows, leading_rows, indices
        except csv.Error:
            continue
    raise NoHeaderError(f"{path} has no header with the required columns")


def _iterate_candidate_tables(path: Path) -> Iterator[tuple[str, Iterator[Row]]]:
    """Yield (separator, rows) for each worksheet of a workbook, or for each possible separator of a text file."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 30} GiB; export one file per participant")
    if path.suffix.lower() == ".xlsx":
        yield from (("", rows) for rows in _iterate_worksheets(path))
        return
    encoding = detect_encoding(path)
    for separator in "\t;,| ":
        lines = read_lines(path, encoding)
        yield separator, csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=separator != "\t")


def _iterate_worksheets(path: Path) -> Iterator[Iterator[Row]]:
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError):
        raise InputError(f"{path} is not a readable Excel workbook") from None
    for worksheet in workbook:
        yield (["" if cell is None else str(cell) for cell in row] for row in worksheet.values)


def _detect_decimal_mark(cells: Iterable[str]) -> tuple[str | None, dict[str, str]]:
    """Return the majority mark of the unambiguous cells or None, and an ambiguous example cell for each mark."""
    votes, ambiguous = Counter[str](), {}
    for cell in cells:
        if (position := max(cell.rfind("."), cell.rfind(","))) < 0 or cell in MISSING_VALUES:
            continue
        mark = cell[position]
        if _AMBIGUOUS_NUMBER.fullmatch(_normalize_number_text(cell)):
            ambiguous[mark] = cell
        else:
            votes[mark if cell.count(mark) == 1 else _get_opposite_mark(mark)] += 1
            if votes.total() == _MAX_DECIMAL_MARK_VOTES:
                break
    return max(".,", key=votes.__getitem__) if votes else None, ambiguous


def _make_number_parser(decimal_mark: str) -> Callable[[str], float]:
    """Return a parser of cells, which gives NaN for `MISSING_VALUES` and raises `ValueError` for other text."""
    grouping_mark = _get_opposite_mark(decimal_mark)
    grouped_number = re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{grouping_mark}\d{{3}})+(\{decimal_mark}\d*)?")

    def parse_irregular_number(cell: str) -> float:
        text = _normalize_number_text(cell).casefold()
        if text in MISSING_VALUES or text in _BOOLEAN_VALUES:
            return _BOOLEAN_VALUES.get(text, math.nan)
        if grouping_mark in text and not grouped_number.fullmatch(text):
            raise ValueError(cell)
        return float(text.replace(grouping_mark, "").replace(decimal_mark, "."))

    def parse_number(cell: str) -> float:
        try:
            return parse_irregular_number(cell) if grouping_mark in cell else float(cell.replace(decimal_mark, "."))
        except ValueError:
            return parse_irregular_number(cell)

    return parse_number


def _normalize_number_text(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).translate(_NUMBER_TRANSLATION)


def _get_opposite_mark(mark: str) -> str:
    return "," if mark == "." else "."
