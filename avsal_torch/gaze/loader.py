"""Finding the media and gaze files of a study, and loading them as stimuli."""

import re
import unicodedata
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.alignment import align_gaze
from avsal_torch.gaze.bids import PHYSIO_SUFFIX, list_physio_files, read_physio
from avsal_torch.gaze.eyelink import read_asc
from avsal_torch.gaze.formats import COMMON_HEADERS, PLAIN
from avsal_torch.gaze.preprocessing import (
    compute_group_ids,
    fill_observer_column,
    fill_stimulus_column,
    preprocess_recording,
)
from avsal_torch.gaze.recording import (
    DECIMAL_HINT,
    NoRowsError,
    Recording,
    assign_variable_roles,
    get_user_header,
    list_user_columns,
    make_constant_column,
    read_gaze_table,
    sheet_to_dataframe,
)
from avsal_torch.gaze.stimulus import GazeFileSummary, Stimulus, Study
from avsal_torch.media.file_discovery import MEDIA_SUFFIXES, list_files, list_subdirectories, sort_naturally
from avsal_torch.media.inputs import create_named_inputs
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.headers import convert_to_seconds, match_columns
from avsal_torch.utils.log import log
from avsal_torch.utils.table_reader import TABLE_SUFFIXES, NoHeaderError, Sheet, normalize_header, unify_case

GAZE_SUFFIXES = TABLE_SUFFIXES | {".asc"}

# The headers of each role in a metadata table, by file stem. The first role is the join key.
_METADATA_HEADERS = {
    "sections": {"trial": "section id", "onset": "section start time", "observer": "wearer name"},  # Pupil Cloud
    "participants": {role: COMMON_HEADERS[role] for role in ("observer", "onset")},
}
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")


class StimulusFileIndex:
    """An index of media files by label: `DIRECTORY/NAME`, `NAME` or `STEM`, in any letter case.

    Args:
        files: The media files to index.
    """

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._by_label: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            # Spreadsheets strip leading zeros, turning 012 into 12.
            for label in {f"{file.parent.name}/{file.name}", file.name, file.stem, file.stem.lstrip("0")}:
                self._by_label[_normalize_file_label(label)].append(file)

    def __contains__(self, label: str) -> bool:
        return bool(self._list_matches(label))

    def find_file(self, label: str) -> Path | None:
        """Find the file that a table refers to.

        Args:
            label: A value of the table's stimulus column. It may be a Windows or POSIX path.

        Returns:
            The file, or None if none matches.

        Raises:
            InputError: If several files match.
        """
        files = self._list_matches(label)
        if len(files) > 1:
            raise InputError(f"stimulus '{label}' matches both {files[0]} and {files[1]}; use its full name")
        return files[0] if files else None

    def _list_matches(self, label: str) -> list[Path]:
        path = PureWindowsPath(label)
        # The presented file may have had another container format. Experiment Builder converts videos to `.xvd`.
        stem = path.stem if path.suffix.lower() in {*MEDIA_SUFFIXES, ".xvd"} else path.name
        for variant in filter(None, (f"{path.parent.name}/{path.name}", path.name, stem)):
            if files := self._by_label.get(_normalize_file_label(variant)):
                return [file for file in files if variant in (file.name, file.stem)] or files
        return []


class _MetadataTable:
    """A table with one row per observer or trial. Its file stem is a key of `_METADATA_HEADERS`."""

    def __init__(self, path: Path, settings: GazeSettings) -> None:
        headers = _METADATA_HEADERS[path.stem.lower()]
        self.path, self._key_role = path, next(iter(headers))

        def match_header(row: list[str]) -> dict[str, int]:
            indices = match_columns(headers, list(map(normalize_header, row)))
            return indices if self._key_role in indices else {}

        try:
            sheet = Sheet(path, match_header, settings.decimal, DECIMAL_HINT).read(with_extra_columns=True)
        except NoHeaderError:
            raise NoHeaderError(f"{path} has no column named {headers[self._key_role].split(',')[0]}") from None
        rows = sheet_to_dataframe(sheet, ["onset"]).drop_duplicates()
        rows = rows.assign(**convert_to_seconds(sheet, rows)[0])
        self._rows = rows.set_axis(rows.pop(self._key_role).astype(str).map(_normalize_join_key))
        if settings.onsets is not None:
            self._rows = self._rows.drop(columns="onset", errors="ignore")
        for key in self._rows.index[self._rows.index.duplicated()]:
            raise InputError(f"{path} has several rows for '{key}'; keep one")

    def merge_into(self, recording: Recording) -> None:
        """Add to each row of `recording` the columns of its observer or trial."""
        rows = recording.rows
        if self._key_role not in rows:
            return
        keys = rows[self._key_role].cat
        if missing := [key for key in keys.categories if key and _normalize_join_key(key) not in self._rows.index]:
            log.warning("%s has no row for %s", self.path, ", ".join(missing[:5]))
        matched = self._rows.reindex(keys.categories.map(_normalize_join_key)).iloc[keys.codes].set_axis(rows.index)
        if "onset" in matched and "onset" not in rows:
            rows["onset"], recording.time_units["onset"] = matched["onset"], "s"
        for name in matched.columns.difference(["onset"], sort=False):
            if name not in rows or matched[name].notna().all():
                rows[name] = matched[name]


def load_stimuli_from_tables(directory: Path, study: Study) -> list[Stimulus]:
    """Load the stimuli that the gaze files in `directory` refer to, and record in `study` how those were read."""
    media = StimulusFileIndex(list_data_files(directory, MEDIA_SUFFIXES))
    table = _read_gaze_files(directory, study, media)
    study.has_unspecified_coordinates = bool((table["space"] == "unspecified").all())
    row_indices = _group_rows_by_media_file(table, media, directory)
    paths = sort_naturally(row_indices)
    onsets = _resolve_onsets(study.settings, media, paths)
    stimuli = []
    for path, media_input in zip(paths, create_named_inputs(paths), strict=True):
        rows = table.iloc[np.sort(np.concatenate(row_indices[path]))]
        rows = rows.assign(start=rows["start"] - onsets[path])
        name = path.relative_to(directory).as_posix()
        stimuli.append(Stimulus(name, media_input, partial(align_gaze, rows, study.settings), rows))
    return stimuli


def list_data_files(directory: Path, suffixes: set[str]) -> list[Path]:
    """List the files in a data set's directory, in its direct subdirectories, and at any depth under `stimuli` (BIDS).

    Args:
        directory: The data set's directory.
        suffixes: The lowercase suffixes to include, with their dots.

    Returns:
        The matching files, except Excel's lock files.
    """
    directories = [directory, *list_subdirectories(directory)]
    for current in directories:  # The list grows during this loop, which makes it a breadth-first search.
        if current != directory and current.relative_to(directory).parts[0] == "stimuli":
            directories += [child for child in list_subdirectories(current) if not child.is_symlink()]
    files = (file for current in directories for file in list_files(current, suffixes))
    return [file for file in files if not file.name.startswith("~$")]


def _read_gaze_files(directory: Path, study: Study, media: StimulusFileIndex) -> pd.DataFrame:
    """Return one preprocessed table of all gaze, and append a summary of each file to `study.files`."""
    settings, skipped_errors = study.settings, list[InputError]()
    recording_paths = _list_recording_paths(directory, settings)
    metadata_tables = _read_metadata_tables(directory, settings, skipped_errors)
    tables, path_by_stem = [], dict[Path, Path]()
    for paths in recording_paths:
        try:
            recording = _read_recording(paths, settings, media, is_one_of_many=len(recording_paths) > 1)
            for metadata_table in metadata_tables:
                metadata_table.merge_into(recording)
            tables.append(table := preprocess_recording(recording, settings))
        except (NoHeaderError, NoRowsError) as error:
            skipped_errors.append(error)
            continue
        path = paths[0]
        if (duplicate := path_by_stem.setdefault(path.with_suffix(""), path)) != path:
            raise InputError(f"{duplicate} and {path.name} look like one table in two formats; set gaze.table to one")
        result = f"{len(table)} {'samples' if table['is_sample'].any() else 'fixations'}"
        study.files.append(GazeFileSummary(path, recording.format.name, recording.headers, len(recording.rows), result))
    if not tables:
        # An error about a real table is more useful than the missing header of a README.
        skipped_errors.sort(key=lambda error: isinstance(error, NoHeaderError))
        if skipped_errors:
            raise skipped_errors[0]
        raise InputError(f"{directory} contains no fixation table and no known data set")
    for skipped_error in skipped_errors:
        log.warning("skipped: %s", skipped_error)
    table = _merge_tables(tables)
    if table["x"].isna().all():
        raise InputError(f"no row of {recording_paths[0][0]} has a position; check gaze.columns")
    return table


def _list_recording_paths(directory: Path, settings: GazeSettings) -> list[list[Path]]:
    """List the files of each recording: a single file, or in BIDS one per eye."""
    source = directory / (settings.table or "")
    source = source if source.exists() else Path(settings.table or "")
    paths_by_run: dict[str, list[Path]] = {}
    for path in list_physio_files(source) if source.is_dir() else [source] * source.name.endswith(PHYSIO_SUFFIX):
        paths_by_run.setdefault(str(path).partition("_recording-")[0], []).append(path)
    if paths_by_run:
        return list(paths_by_run.values())
    if not source.is_dir():
        return [[source]]
    paths = [path for path in list_data_files(source, GAZE_SUFFIXES) if path.stem.lower() not in _METADATA_HEADERS]
    top_level = [path for path in paths if path.parent == source]
    preferred = top_level if settings.table else [path for path in top_level if path.stem.lower() == "fixations"]
    return [[path] for path in preferred or paths]


def _read_metadata_tables(
    directory: Path, settings: GazeSettings, skipped_errors: list[InputError]
) -> list[_MetadataTable]:
    tables = []
    for stem in _METADATA_HEADERS:
        for path in (path for path in list_files(directory, TABLE_SUFFIXES) if path.stem.lower() == stem):
            try:
                tables.append(_MetadataTable(path, settings))
            except NoHeaderError as error:
                skipped_errors.append(error)
    return tables


def _read_recording(
    paths: list[Path], settings: GazeSettings, media: StimulusFileIndex, is_one_of_many: bool
) -> Recording:
    path, user_headers, is_stimulus = paths[0], settings.columns or {}, media.__contains__
    if path.suffix == ".gz":
        recording = assign_variable_roles(read_physio(paths), user_headers)
    elif path.suffix.lower() == ".asc":
        recording = assign_variable_roles(read_asc(path, is_stimulus, "stimulus" in user_headers), user_headers)
    else:
        recording = read_gaze_table(path, settings, is_stimulus)
    # Head-mounted trackers do not record a stimulus name, so a directory's only media file is the default.
    only_stimulus = media.files[0].name if len(media.files) == 1 and recording.format is not PLAIN else ""
    fill_stimulus_column(recording, is_stimulus, only_stimulus or path.stem)
    fill_observer_column(recording, is_one_of_many)
    missing = [role for role in ("stimulus", "observer", "start") if role not in recording.headers]
    unmatched = [f"'{get_user_header(name)}'" for name in list_user_columns(recording.rows)]
    if missing and unmatched and recording.format is PLAIN and not is_one_of_many:
        missing += ["duration"] * ("start" in missing)
        log.warning(
            "%s: no column for %s; gaze.columns can name any of %s", path, ", ".join(missing), ", ".join(unmatched[:12])
        )
    return recording


def _merge_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables`, dropping gaze that was exported twice: as samples and fixations, or in two files."""
    if len(tables) == 1:
        return _unify_observer_case(tables[0].reset_index(drop=True))
    table = _unify_observer_case(_concatenate_tables(tables))
    file_index = np.repeat(np.arange(len(tables)), [len(part) for part in tables])
    table["presentation"] = compute_group_ids(table.assign(file=file_index), "file", "presentation")
    viewing_ids = compute_group_ids(table, "observer", "stimulus")
    is_redundant_sample = table["is_sample"] & ~table["is_sample"].groupby(viewing_ids).transform("all")
    fixations = table.assign(file=file_index)[~table["is_sample"] & table["start"].notna()]
    fixation_ids = compute_group_ids(fixations, "observer", "stimulus", "start", "x")
    is_duplicate = fixations["file"] > fixations["file"].groupby(fixation_ids).transform("min")
    is_dropped = is_redundant_sample | is_duplicate.reindex(table.index, fill_value=False)
    return table[~is_dropped | (table["observer"] == "")]


def _unify_observer_case(table: pd.DataFrame) -> pd.DataFrame:
    """Use one spelling for observers whose names differ only in letter case, such as P0 and p0."""
    observers = table["observer"].astype("category")
    return table.assign(observer=observers.map(unify_case(observers.cat.categories)).astype("category"))


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate like `pd.concat`, but keep categorical columns categorical to save memory."""
    categorical = dict.fromkeys(name for table in tables for name in table.select_dtypes("category"))
    result = pd.concat([table.drop(columns=list(categorical), errors="ignore") for table in tables], ignore_index=True)
    for name in categorical:
        result[name] = union_categoricals([table.get(name, make_constant_column("", len(table))) for table in tables])
    return result


def _group_rows_by_media_file(
    table: pd.DataFrame, media: StimulusFileIndex, directory: Path
) -> dict[Path, list[np.ndarray]]:
    """Return for each media file one array of row indices per stimulus label that refers to it."""
    row_indices, unmatched = defaultdict(list), []
    parent_names: dict[Path, str] = {}
    for label, indices in table.groupby("stimulus", observed=True).indices.items():
        if path := media.find_file(label):
            row_indices[path].append(indices)
            parent_name = PureWindowsPath(label).parent.name.casefold()
            if parent_name and parent_names.setdefault(path, parent_name) != parent_name:
                raise InputError(f"'{label}' and a stimulus in another directory both match {path}; is one missing?")
        else:
            unmatched.append(label)
    if not row_indices:
        example = f", such as '{unmatched[0]}'," if unmatched else ""
        raise InputError(
            f"no stimulus of the table{example} matches a file in {directory}. Without a stimulus column, the table's "
            "file name is used; select the column with gaze.columns.stimulus"
        )
    if unmatched:
        log.warning("skipped stimuli that have no media file (%d): %s", len(unmatched), ", ".join(unmatched[:5]))
    return row_indices


def _resolve_onsets(settings: GazeSettings, media: StimulusFileIndex, paths: list[Path]) -> dict[Path, float]:
    """Return the value of `gaze.onsets` for each of `paths`, in seconds."""
    if not isinstance(settings.onsets, dict):
        return dict.fromkeys(paths, settings.onsets or 0.0)
    onsets = {}
    for label, onset in settings.onsets.items():
        if (path := media.find_file(str(label))) is None:
            raise make_unknown_name_error("stimulus in gaze.onsets", label, (path.stem for path in paths))
        onsets[path] = onset
    for path in set(paths) - set(onsets):
        raise InputError(f"gaze.onsets has no value for {path.name}")
    return onsets


def _normalize_file_label(label: str) -> str:
    return unicodedata.normalize("NFC", label).casefold()


def _normalize_join_key(key: str) -> str:
    """Ignore letter case and leading zeros: spreadsheets turn 012 into 12, and users write P1 for P01."""
    return _LEADING_ZEROS.sub("", key.casefold())
