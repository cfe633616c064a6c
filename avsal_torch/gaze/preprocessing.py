"""Converting a recording in any format to a uniform table of fixations or samples.

A presentation is one continuous viewing of one stimulus by one observer.
"""

import re

import numpy as np
import pandas as pd

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.columns import DISPLAY_ROLES
from avsal_torch.gaze.formats import PLAIN
from avsal_torch.gaze.recording import (
    USER_COLUMN_PREFIX,
    NoRowsError,
    Recording,
    StimulusPredicate,
    get_user_header,
    list_user_columns,
    make_constant_column,
    resolve_column_name,
)
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.headers import SECONDS_PER_UNIT, TIME_ROLES
from avsal_torch.utils.table_reader import MISSING_VALUES, normalize_header

_OUTPUT_COLUMNS = (
    *("stimulus", "observer", "presentation", "start", "duration", "x", "y", "frame", "anchor"),
    *DISPLAY_ROLES,
)

# Labels
_MAX_STIMULUS_COUNT = 100_000  # A column with more distinct values is not a stimulus column.
_MAX_PROBED_VALUES = 50  # per column, when searching for the stimulus column
_GENERIC_FILE_STEM = re.compile(
    r"((gaze|positions|fixations|samples|events|eye|tracking|data|export)[ _-]?)+(on_surface_.*)?", re.IGNORECASE
)
_YAML_BOOLEAN_ALIASES = {"true": ["on", "yes"], "false": ["off", "no"]}  # YAML parses these as booleans if unquoted.

# Timing
_MIN_PAUSE_ROWS = 10  # A shorter run of rows without a stimulus consists of events within a presentation.
_MICROSECOND_FIXATION_RATIO = 30  # Fixation interval / duration in ms is about 1 for ms timestamps, and 1,000 for us.
_MICROSECOND_SAMPLE_INTERVAL = 300  # Sample intervals are at most 100 in ms, and at least 500 in us.

# Track loss
_MIN_CONFIDENCE = 0.6  # Recommended by Pupil Labs. Other trackers report 0 or 1.
_MIN_SENTINEL_MAGNITUDE = 9999  # Trackers encode track loss as x == y, with a zero, negative or very large value.

# Fixations and samples
_REPEAT_START_TOLERANCE = 0.6  # Identical rows that start within this fraction of their duration are one fixation.
_MAX_FIXATION_ROW_INTERVAL_S = 0.02  # for trackers that repeat a fixation on each of its samples
_MAX_SAMPLE_INTERVAL_S = 0.1  # Rows with a longer median interval may be fixations.
_MAX_SAMPLE_GAP_RATIO = 1.5  # Before a gap of more median intervals than this, a sample lasts one median interval.


def preprocess_recording(recording: Recording, settings: GazeSettings) -> pd.DataFrame:
    """Convert a recording to one row per fixation or, if it has no fixations, one row per sample.

    Args:
        recording: A recording whose `stimulus` and `observer` columns have been filled.
        settings: The `gaze.*` settings.

    Returns:
        A table with the available `_OUTPUT_COLUMNS` and the user columns. `start` is in seconds from the stimulus
        onset, `frame` counts from 0, and `x` and `y` are NaN for track loss. The constant columns `space`, `y_upward`,
        `is_sample`, `has_onset` and `on_file_clock` describe the source, so that tables can be concatenated.
    """
    file_format, rows, headers = recording.format, recording.rows, recording.headers
    if "frame" in rows and "start" not in rows:
        raise InputError(
            f"{recording.path} has frame numbers but no times; add a column start_s, or set gaze.columns.start"
        )
    has_samples = "start" in rows and "duration" not in rows and "end" not in rows
    uses_recording_clock = "start" in rows and (
        file_format.uses_recording_clock or normalize_header(headers["start"]).startswith("recordingtime")
    )

    rows = _segment_presentations(rows, uses_recording_clock)
    rows = _average_eyes(rows, is_zero_valid=settings.origin == "centre" and not has_samples)
    rows = _convert_times(rows, _resolve_time_units(recording, rows, settings, uses_recording_clock))
    if uses_recording_clock and "onset" not in rows and "stimulus" in headers and settings.onsets is None:
        rows["onset"] = _infer_onsets(rows, file_format.onset_event)
    rows["start"] -= rows.get("onset", 0)
    if "frame" in rows:
        rows["frame"] -= min(file_format.first_frame_number, rows["frame"].min())  # A table with frame 0 is 0-based.
        rows = rows if settings.onsets is None else rows.drop(columns="frame")
    rows = _filter_by_condition(rows, headers, settings)
    rows = _extract_samples(rows) if has_samples else _extract_fixations(rows, uses_recording_clock)
    if has_samples:
        _check_sample_interval(rows, recording)

    user_columns = list_user_columns(rows)
    if has_samples and file_format is not PLAIN:  # Columns that vary within a presentation are tracker measurements.
        user_columns = [name for name in user_columns if _is_constant_within(rows[name], rows["presentation"])]
    is_native = [normalize_header(headers.get(role, "")) for role in ("start", "duration")] == ["starts", "durations"]
    return rows[[*rows.columns.intersection(_OUTPUT_COLUMNS), *user_columns]].assign(
        **{USER_COLUMN_PREFIX + role: rows[role] for role in ("trial", "recording") if role in rows},
        space=make_constant_column(recording.space, len(rows)),
        y_upward=file_format.y_upward,
        is_sample=has_samples,
        has_onset="onset" in rows,
        on_file_clock=is_native,
    )


def fill_stimulus_column(recording: Recording, is_stimulus: StimulusPredicate, default: str) -> None:
    """Add a missing `stimulus` column from the file stem, or a user column of stimulus names, or else `default`."""
    rows, path = recording.rows, recording.path
    if "stimulus" not in rows and not is_stimulus(path.stem):
        candidates = [name for name in list_user_columns(rows) if _contains_stimulus_names(rows[name], is_stimulus)]
        if len(candidates) > 1:
            options = " or ".join(map(get_user_header, candidates))
            raise InputError(f"{path}: the stimulus column could be {options}; select one with gaze.columns.stimulus")
        for name in candidates:
            rows["stimulus"], recording.headers["stimulus"] = rows.pop(name), get_user_header(name)
    if "stimulus" not in rows:
        rows["stimulus"] = make_constant_column(path.stem if is_stimulus(path.stem) else default, len(rows))
    labels = rows["stimulus"].cat
    rows["stimulus"] = labels.remove_categories([label for label in labels.categories if label in ("", ".")])
    if "frame" in rows and "trial" in rows:  # Data Viewer names a video only in rows that start during playback.
        rows["stimulus"] = rows["stimulus"].groupby(compute_group_ids(rows, "observer", "trial")).bfill()
    elif recording.format is PLAIN and (is_unlabelled := rows["stimulus"].isna() & rows["x"].notna()).any():
        raise InputError(f"{path} line {is_unlabelled.idxmax()} has an empty stimulus; fill in every row")


def fill_observer_column(recording: Recording, is_one_of_many: bool) -> None:
    """Add a missing `observer` column from the file stem, or the directory name if that is generic. "" is unknown."""
    rows, path, file_format = recording.rows, recording.path, recording.format
    if "observer" not in rows:
        name = re.sub(f"({file_format.stem_suffix_pattern})$", "", path.stem, flags=re.IGNORECASE)
        name = path.absolute().parent.name if _GENERIC_FILE_STEM.fullmatch(name) else name
        is_stimulus_name = list(rows["stimulus"].cat.categories) == [name]
        is_observer_name = (is_one_of_many or file_format is not PLAIN) and not is_stimulus_name
        rows["observer"] = make_constant_column(name if is_observer_name else "", len(rows))


def compute_group_ids(rows: pd.DataFrame, *columns: str) -> np.ndarray:
    """Return an integer per row that identifies its combination of values in `columns`, ignoring absent columns."""
    if not (present := [name for name in columns if name in rows]):
        return np.zeros(len(rows), int)
    return rows.groupby(present, sort=False, dropna=False, observed=True).ngroup().to_numpy()


def _contains_stimulus_names(column: pd.Series, is_stimulus: StimulusPredicate) -> bool:
    values = column.cat.categories
    if len(values) > _MAX_STIMULUS_COUNT:
        return False
    # Integers are ignored, because trial 12 need not have presented 12.jpg.
    probed = values[:_MAX_PROBED_VALUES]
    return any(is_stimulus(text) for text in probed if text.casefold() not in MISSING_VALUES and not text.isdigit())


def _segment_presentations(rows: pd.DataFrame, uses_recording_clock: bool) -> pd.DataFrame:
    """Add a `presentation` ID, sort by it, and drop the rows without a stimulus.

    On a recording clock, a stimulus change or a pause ends a presentation. In a table with frame numbers but no
    trials, so does a decrease of `start`.
    """
    viewing_ids = compute_group_ids(rows, "observer", "recording", "trial", "stimulus", "onset")
    if uses_recording_clock:
        order = np.lexsort((rows["start"], compute_group_ids(rows, "observer", "recording")))
        is_labelled = rows["stimulus"].notna().to_numpy()[order]
        run_ids = np.cumsum(is_labelled)
        order = order[is_labelled | (np.bincount(run_ids, ~is_labelled)[run_ids] >= _MIN_PAUSE_ROWS)]
    else:
        order = np.argsort(viewing_ids, kind="stable")
    is_first_row = np.diff(viewing_ids[order], prepend=-1) != 0
    if "frame" in rows and "trial" not in rows:
        is_first_row |= np.diff(rows["start"].to_numpy()[order], prepend=0) < 0
    has_stimulus = rows["stimulus"].notna().to_numpy()[order]
    return rows.iloc[order[has_stimulus]].assign(presentation=np.cumsum(is_first_row)[has_stimulus])


def _average_eyes(rows: pd.DataFrame, is_zero_valid: bool) -> pd.DataFrame:
    """Set `x` and `y` to the mean of the tracked eyes. x == y <= 0 means track loss, unless `is_zero_valid`."""
    total, eye_count = np.zeros((2, len(rows))), np.zeros(len(rows))
    for suffix in ("", "2") if "x2" in rows and "y2" in rows else ("",):
        x, y = rows[f"x{suffix}"].to_numpy(), rows[f"y{suffix}"].to_numpy()
        is_sentinel = (x == y) & ((np.abs(x) >= _MIN_SENTINEL_MAGNITUDE) | ((x <= 0) & (not is_zero_valid)))
        is_low_confidence = np.asarray(rows.get(f"valid{suffix}", 1) < _MIN_CONFIDENCE)
        is_tracked = ~(np.isnan(x + y) | is_sentinel | is_low_confidence)
        total += np.where(is_tracked, [x, y], 0)
        eye_count += is_tracked
    x, y = total / np.where(eye_count, eye_count, np.nan)
    return rows.assign(x=x, y=y)


def _resolve_time_units(
    recording: Recording, rows: pd.DataFrame, settings: GazeSettings, uses_recording_clock: bool
) -> dict[str, str]:
    """Return the unit of each time role: from its header, or else the format, or else the unit of `start`."""
    units = {role: recording.time_units.get(role) for role in TIME_ROLES}
    units["start"] = units["start"] or recording.format.time_unit
    units["duration"] = units["duration"] or recording.format.duration_unit
    if settings.time_unit and units["start"] not in (None, settings.time_unit):
        units = dict.fromkeys(units)  # A conflicting `gaze.time_unit` overrides all headers.
    default = settings.time_unit or units["start"]
    default = default or (_infer_tobii_time_unit(rows) if uses_recording_clock else units["duration"])
    return {role: units[role] or default or "s" for role in TIME_ROLES}


def _infer_tobii_time_unit(rows: pd.DataFrame) -> str:
    """Pro Lab exports timestamps in either ms or us, but durations always in ms."""

    def compute_median_interval(rows: pd.DataFrame) -> float:
        intervals = rows["start"].groupby(rows["presentation"]).diff()
        return intervals[intervals > 0].median()

    tracked = rows[rows["x"].notna()]
    fixation_interval = compute_median_interval(tracked[tracked["x"].diff() != 0]) if "duration" in rows else np.nan
    if np.isnan(fixation_interval):
        return "us" if compute_median_interval(rows) > _MICROSECOND_SAMPLE_INTERVAL else "ms"
    return "us" if fixation_interval > _MICROSECOND_FIXATION_RATIO * tracked["duration"].median() else "ms"


def _convert_times(rows: pd.DataFrame, units: dict[str, str]) -> pd.DataFrame:
    """Convert all times to seconds. The result always has `start` and `duration`, which are NaN if unknown."""
    seconds = {"start": np.nan} | {
        role: rows[role] * SECONDS_PER_UNIT[units[role]] for role in TIME_ROLES if role in rows
    }
    seconds.setdefault("duration", seconds.get("end", np.nan) - seconds["start"])
    return rows.assign(**seconds)


def _infer_onsets(rows: pd.DataFrame, onset_event: str) -> pd.Series:
    """Return for each row the time of its presentation's `onset_event`, or else of that presentation's first row."""
    first_start = rows["start"].groupby(rows["presentation"]).transform("min")
    if "event" not in rows:
        return first_start
    event_start = rows["start"].where(rows["event"] == onset_event)
    return event_start.groupby(rows["presentation"]).transform("min").fillna(first_start)


def _filter_by_condition(rows: pd.DataFrame, headers: dict[str, str], settings: GazeSettings) -> pd.DataFrame:
    """Keep the rows that match `gaze.condition`, whose keys are roles or headers of text columns."""
    names_by_header = {
        header: name
        for name in rows.select_dtypes("category").columns
        for header in (get_user_header(name), headers.get(name))
        if header
    }
    for header, requested in (settings.condition or {}).items():
        name = resolve_column_name(header, names_by_header, "column")
        labels = [str(value).casefold() for value in (requested if isinstance(requested, list) else [requested])]
        labels += [alias for label in labels for alias in _YAML_BOOLEAN_ALIASES.get(label, [])]
        values = rows[name].cat.categories
        if not (matching := [value for value in values if value.casefold() in labels]):
            error = make_unknown_name_error(f"value of the column {header}", requested, set(values) - {""})
            raise NoRowsError(str(error))
        rows = rows[rows[name].isin(matching)]
    return rows


def _extract_fixations(rows: pd.DataFrame, uses_recording_clock: bool) -> pd.DataFrame:
    """Return one row per fixation of one eye. Of repeated rows, use the first start, and the last x, y and duration."""
    if "movement" in rows:
        rows = rows[rows["movement"].str.casefold() == "fixation"]
    if "fixation" in rows or uses_recording_clock:  # Here, rows without a position are samples between fixations.
        rows = rows[rows["x"].notna()]
    if "eye" in rows:
        rows = _select_best_tracked_eye(rows)
    is_first_row = ~_find_repeated_rows(rows)
    first_rows, last_rows = rows[is_first_row], rows[np.roll(is_first_row, -1)]
    x, y, duration, last_start = (last_rows[role].to_numpy() for role in ("x", "y", "duration", "start"))
    if uses_recording_clock:  # A fixation that began before the onset is exported with its full duration, so trim it.
        sampled_duration = last_start - first_rows["start"]
        precedes_onset = (first_rows["start"] < _MAX_FIXATION_ROW_INTERVAL_S) & (sampled_duration > 0)
        trimmed_duration = np.fmin(duration, sampled_duration + _MAX_FIXATION_ROW_INTERVAL_S)
        duration = np.where(precedes_onset, trimmed_duration, duration)
    return first_rows.assign(x=x, y=y, duration=duration)


def _select_best_tracked_eye(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the eye with more positions in each presentation, because both eyes report the same fixations."""
    eye_ids = compute_group_ids(rows, "presentation", "eye")
    position_counts = pd.Series(np.bincount(eye_ids, rows["x"].notna())[eye_ids])
    best_row = position_counts.groupby(rows["presentation"].to_numpy()).transform("idxmax").to_numpy(int)
    return rows[eye_ids == eye_ids[best_row]]


def _find_repeated_rows(rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows that continue the previous row's fixation."""

    def equals_previous(*columns: str) -> pd.Series:
        return (rows[list(columns)] == rows[list(columns)].shift()).all(axis=1)

    is_identical = equals_previous("presentation", "x", "y", "duration")
    if "fixation" in rows:
        return (equals_previous("presentation", "fixation") & (is_identical | equals_previous("start"))).to_numpy()
    return (is_identical & ~(rows["start"].diff().abs() > _REPEAT_START_TOLERANCE * rows["duration"])).to_numpy()


def _extract_samples(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort samples by time, average eyes that have separate rows, and set `duration` to the time until the next."""
    order = np.lexsort((rows["start"], rows["presentation"]))
    rows = rows if (np.diff(order) > 0).all() else rows.iloc[order]
    if "eye" in rows:
        sample_ids = compute_group_ids(rows, "presentation", "start")
        rows = rows.assign(**rows[["x", "y"]].groupby(sample_ids).transform("mean"))
        rows = rows[np.diff(sample_ids, prepend=-1) != 0]
    # Rows without a position that fall within a tracked sample come from events or other sensors, not track loss.
    times, is_tracked = rows[["start", "presentation", "observer"]], rows["x"].notna()
    duration = _compute_sample_durations(times[is_tracked]).reindex(rows.index)
    tracked_until = (rows["start"] + duration).groupby(rows["presentation"]).ffill()
    is_interleaved = ~is_tracked & (rows["start"] < tracked_until - 1e-9)
    return rows.assign(duration=duration.fillna(_compute_sample_durations(times)))[~is_interleaved]


def _compute_sample_durations(rows: pd.DataFrame) -> pd.Series:
    interval = -rows["start"].groupby(rows["presentation"]).diff(-1)
    interval = interval.where(interval > 0)
    median_interval = interval.groupby(rows["observer"], observed=True).transform("median")
    return interval.where(interval <= _MAX_SAMPLE_GAP_RATIO * median_interval, median_interval)


def _check_sample_interval(samples: pd.DataFrame, recording: Recording) -> None:
    """Raise if the rows are too far apart to be samples, and an unmatched column may hold fixation durations."""
    candidates = [get_user_header(name) for name in list_user_columns(samples) if "dur" in name.casefold()]
    if candidates and samples["duration"].median() > _MAX_SAMPLE_INTERVAL_S:
        raise InputError(
            f"{recording.path} has no recognised duration column; if it is '{candidates[0]}', set gaze.columns.duration"
        )


def _is_constant_within(column: pd.Series, presentation: pd.Series) -> bool:
    return not (np.diff(column.cat.codes).astype(bool) & (np.diff(presentation) == 0)).any()
