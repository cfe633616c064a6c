"""The contents of one eye tracker file in its original units, and the reader for formats with a header row."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.columns import NUMERIC_ROLES, detect_format
from avsal_torch.gaze.formats import CoordinateSpace, Format
from avsal_torch.media.file_discovery import MEDIA_SUFFIXES
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.headers import TIME_ROLES, find_column, parse_time_unit
from avsal_torch.utils.table_reader import NoHeaderError, Sheet, normalize_header

USER_COLUMN_PREFIX = "user "  # Columns without a role get this prefix, so that their names cannot collide with roles.
DECIMAL_HINT = "set gaze.decimal=point or comma"

Message = tuple[float, str]  # timestamp and text
StimulusPredicate = Callable[[str], bool]  # tests whether a text names a stimulus file

_MEDIA_EXTENSIONS = "|".join(suffix[1:] for suffix in MEDIA_SUFFIXES)
_MEDIA_FILE_NAME = re.compile(rf"\S+\.({_MEDIA_EXTENSIONS})\b", re.IGNORECASE)
_STOP_KEYWORD = re.compile(r"(?<![a-z])(stop|end|off|finish)", re.IGNORECASE)


class NoRowsError(InputError):
    """The file is valid, but has no gaze rows, or none that match `gaze.condition`."""


@dataclass
class Recording:
    """The gaze in one file.

    Attributes:
        path: The source file.
        format: Its detected format.
        space: The coordinate space of the positions.
        rows: Samples or events, with a column per available role and the user columns. For a table, the index is the
            line number.
        headers: The source of each role, usually a column header.
        time_units: The unit of each time role, if the file states it.
    """

    path: Path
    format: Format
    space: CoordinateSpace
    rows: pd.DataFrame
    headers: dict[str, str]
    time_units: dict[str, str | None] = field(default_factory=dict)


def read_gaze_table(path: Path, settings: GazeSettings, is_stimulus: StimulusPredicate) -> Recording:
    """Read a table in any of the `FORMATS`."""

    def match_header(row: list[str]) -> dict[str, int]:
        return match.indices if (match := detect_format(row, settings)) else {}

    try:
        sheet = Sheet(path, match_header, settings.decimal, DECIMAL_HINT)
    except NoHeaderError as error:
        raise NoHeaderError(f"{error}; set gaze.columns.x and gaze.columns.y to the position headers") from None
    file_format, space, _ = detect_format(sheet.header, settings)  # type: ignore[misc]
    index, prefix = file_format.data_row_prefix or (0, "")
    is_data_row = (lambda row: len(row) > index and row[index].strip().startswith(prefix)) if prefix else None
    rows = sheet_to_dataframe(sheet.read(is_data_row, with_extra_columns=True), NUMERIC_ROLES)
    if rows.empty:
        raise NoRowsError(f"{path} has a header but no fixations")
    headers = dict(sheet.headers)

    preamble = "\n".join("\t".join(cell.strip() for cell in row) for row in sheet.preamble_rows)
    for match in filter(None, (re.search(pattern, preamble) for pattern in file_format.preamble_patterns)):
        for role in match.groupdict().keys() - headers.keys():
            rows[role] = float(match[role]) if role in NUMERIC_ROLES else make_constant_column(match[role], len(rows))
            headers[role] = f"{match[role]}, above the header"

    messages = filter(None, (re.match(file_format.message_pattern, "\t".join(row)) for row in sheet.non_data_rows))
    presentations = find_presentations(((float(match["time"]), match["text"]) for match in messages), is_stimulus)
    if len(presentations):
        rows = join_presentations(rows, presentations)
        headers |= dict.fromkeys(("stimulus", "onset"), "from the messages")
    time_units = {role: parse_time_unit(sheet.headers.get(role, "")) for role in TIME_ROLES}
    return Recording(path, file_format, space, rows, headers, time_units)


def sheet_to_dataframe(sheet: Sheet, numeric_roles: Iterable[str]) -> pd.DataFrame:
    """Convert a sheet to a DataFrame.

    Args:
        sheet: A sheet whose rows have been read.
        numeric_roles: The roles to parse as floats. Roles that the sheet lacks are ignored.

    Returns:
        One column per role, and one per unmatched column, named `USER_COLUMN_PREFIX` + header. Non-numeric columns
        are categorical. The index is the line number.
    """
    columns: dict[str, object] = {**sheet.parse_numbers(numeric_roles)}
    text_columns: dict[str, str | int] = {role: role for role in sheet.headers if role not in columns}
    text_columns |= {USER_COLUMN_PREFIX + header: index for header, index in sheet.extra_columns.items()}
    for name, column in text_columns.items():
        codes, categories = sheet.encode_categories(column)
        columns[name] = pd.Categorical.from_codes(codes, pd.Index(categories, dtype="str"))
    return pd.DataFrame(columns, index=np.asarray(sheet.line_numbers), copy=False)


def make_constant_column(value: str, row_count: int) -> pd.Categorical:
    """Create a categorical column with a single value.

    Args:
        value: The value of every row.
        row_count: Length of the column.

    Returns:
        The column, which takes one byte per row.
    """
    return pd.Categorical.from_codes(np.zeros(row_count, np.int8), pd.Index([value], dtype="str"))


def list_user_columns(rows: pd.DataFrame) -> list[str]:
    """List the names of the columns without a role, including their `USER_COLUMN_PREFIX`."""
    return [name for name in rows if name.startswith(USER_COLUMN_PREFIX)]


def get_user_header(name: str) -> str:
    """Return the header that the user column `name` has in the source file."""
    return name.removeprefix(USER_COLUMN_PREFIX)


def resolve_column_name(header: str, names_by_header: Mapping[str, str], description: str) -> str:
    """Return the DataFrame column that a setting means by `header`, or raise an "unknown `description`" error."""
    index = find_column("label", [header], list(map(normalize_header, names_by_header)))
    if index is not None:
        return list(names_by_header.values())[index]
    if header in names_by_header:  # A header such as "#" is empty once normalized, so it matches only literally.
        return names_by_header[header]
    raise make_unknown_name_error(description, header, names_by_header)


def assign_variable_roles(recording: Recording, variables_by_role: dict[str, str]) -> Recording:
    """Apply `gaze.columns` in place to an ASC or BIDS recording, where it can assign label roles to user columns."""
    names_by_header = {get_user_header(name): name for name in list_user_columns(recording.rows)}
    assigned = []
    for role, variable in variables_by_role.items():
        if role not in ("stimulus", "observer", "trial"):
            raise InputError(f"{recording.path} has fixed columns, so gaze.columns.{role} does not apply")
        name = resolve_column_name(variable, names_by_header, f"variable in {recording.path}")
        recording.rows[role], recording.headers[role] = recording.rows[name], variable
        assigned.append(name)
    recording.rows = recording.rows.drop(columns=assigned)
    return recording


def find_presentations(messages: Iterable[Message], is_stimulus: StimulusPredicate) -> pd.DataFrame:
    """Return `onset` and `stimulus` for each message that names a stimulus. A stop message gets the stimulus ""."""
    presentations = []
    for time, text in messages:
        text, file_name = text.strip(), _MEDIA_FILE_NAME.search(text)
        name = text if is_stimulus(text) else file_name[0] if file_name else ""
        if name:
            presentations.append((time, "" if _STOP_KEYWORD.search(text.replace(name, "")) else name))
    return pd.DataFrame(presentations, columns=["onset", "stimulus"])


def join_presentations(rows: pd.DataFrame, presentations: pd.DataFrame) -> pd.DataFrame:
    """Add to each row the columns of the presentation that contains its midpoint. Drop rows outside all of them.

    A presentation lasts from its `onset` to its `offset` or the next `onset`, whichever is earlier.
    """
    presentations = presentations.sort_values("onset", kind="stable")
    midpoint = rows["start"] + rows.get("duration", 0) / 2
    indices = np.searchsorted(presentations["onset"], midpoint, "right") - 1
    text_columns = presentations.columns.difference([*NUMERIC_ROLES, "offset", "anchor"])
    matched = (
        presentations.astype(dict.fromkeys(text_columns, "str"))
        .astype(dict.fromkeys(text_columns, "category"))
        .iloc[indices]
        .set_axis(rows.index)
    )
    is_within = (indices >= 0) & ~(midpoint > matched.get("offset", np.inf)) & (matched.get("stimulus", "any") != "")
    return rows.assign(**matched.drop(columns="offset", errors="ignore"))[is_within]
