"""Areas of interest: static or moving boxes, and the fraction of a map or of the gaze inside each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.gaze.formats import COMMON_HEADERS
from avsal_torch.gaze.loader import StimulusFileIndex
from avsal_torch.gaze.recording import make_constant_column, sheet_to_dataframe
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.segmentation import sum_within_boxes
from avsal_torch.utils.files import make_missing_path_error
from avsal_torch.utils.headers import INTERVAL_HEADERS, convert_to_seconds, match_columns
from avsal_torch.utils.log import log
from avsal_torch.utils.table_reader import NoHeaderError, Sheet, normalize_header

_TRACKS_SUFFIX = ".tracks.csv"
_HEADERS = {
    "stimulus": COMMON_HEADERS["stimulus"],
    "area": "area, aoi, name, label, face",
    **INTERVAL_HEADERS,
    "x": "x, left",
    "y": "y, top",
    "width": "width, w",
    "height": "height, h",
}
_BOX_COLUMNS = ["x", "y", "width", "height"]
# Matches a normalized header that suggests a time. Such a column must not be ignored silently.
_TIME_HEADER_PATTERN = re.compile("^(start|begin|onset|offset|end|time|duration|frame)|(start|time|frame)$")
_MAX_TIME_RATIO = 10  # Times without a unit are rejected above this multiple of the clip's end time.
_TIME_TOLERANCE_S = 1e-3  # Tables round their times.
_MIN_BOX_PIXELS = 2  # If every width and height is smaller, the table is probably in normalized coordinates.


class Areas(NamedTuple):
    """The areas of interest of one stimulus.

    Attributes:
        names: The name of each area.
        keyframes: The boxes of each area in pixels, sorted by `start`. A static area has one row, whose `start` is NaN.
    """

    names: list[str]
    keyframes: list[pd.DataFrame]

    def compute_boxes(self, times: np.ndarray, frame_shape: Shape) -> np.ndarray:
        """Return normalized (left, top, right, bottom) boxes (T, areas, 4) at `times`; NaN while an area is absent."""
        boxes = np.stack([_interpolate_boxes(keyframes, times) for keyframes in self.keyframes], 1)
        boxes = boxes / np.tile(frame_shape[::-1], 2)
        return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], -1)


def read_areas(paths: Iterable[Path], stimuli: Sequence[Stimulus]) -> dict[str, Areas]:
    """Read and validate areas of interest.

    Args:
        paths: Tables of areas, or directories of `STEM.tracks.csv` files.
        stimuli: The stimuli that the tables refer to.

    Returns:
        The areas of each stimulus that has any, by stimulus name.
    """
    names_by_path = {stimulus.input.path: stimulus.name for stimulus in stimuli}
    stimulus_files, areas = StimulusFileIndex(list(names_by_path)), defaultdict[str, Areas](lambda: Areas([], []))
    for path in (table_path for argument in paths for table_path in _list_tables(argument)):
        is_tracks_file = path.name.endswith(_TRACKS_SUFFIX)
        stem = path.name.removesuffix(_TRACKS_SUFFIX) if is_tracks_file else path.stem
        rows = _read_area_table(path, stem if is_tracks_file or stem in stimulus_files else "")
        for (label, area), keyframes in rows.groupby(["stimulus", "area"], observed=True, sort=False):
            if label and label not in stimulus_files:
                log.warning("%s: the area '%s' is left out, because '%s' is no stimulus with gaze", path, area, label)
                continue
            if len(keyframes) > 1 and (keyframes["start"].isna().any() or keyframes["start"].duplicated().any()):
                raise InputError(f"{path}: the area '{area}' has several rows, so each needs a distinct time_s")
            if len(keyframes) == 1 and not keyframes["is_track"].any():
                keyframes = keyframes.fillna({"end": np.inf})  # With no next keyframe, it lasts until the clip ends.
            names = [names_by_path[stimulus_files.find_file(label)]] if label else names_by_path.values()  # type: ignore[index]
            for name in names:
                if area in areas[name].names:
                    raise InputError(f"{path}: {name} already has an area called '{area}'")
                areas[name].names.append(area)
                areas[name].keyframes.append(keyframes.sort_values("start"))
    if paths and not areas:
        raise InputError("--areas holds no area on any of the stimuli")
    _check_areas_overlap_stimuli(areas, stimuli)
    return dict(areas)


def compute_mass_in_boxes(boxes: np.ndarray, densities: Tensor) -> np.ndarray:
    """Return the mass (N, areas) of `densities` (N, h, w) inside normalized `boxes` (N, areas, 4)."""
    top_left, bottom_right = torch.from_numpy(boxes).to(densities).chunk(2, -1)
    return sum_within_boxes(densities, (top_left + bottom_right) / 2, bottom_right - top_left).cpu().numpy()


def is_inside_boxes(boxes: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return whether each position `x`, `y` (N,) is inside each of its `boxes` (N, areas, 4), as (N, areas)."""
    left, top, right, bottom = np.moveaxis(boxes, -1, 0)
    return (left <= x[:, None]) & (x[:, None] < right) & (top <= y[:, None]) & (y[:, None] < bottom)


def _check_areas_overlap_stimuli(areas: dict[str, Areas], stimuli: Sequence[Stimulus]) -> None:
    """Require each area to overlap at least one of its stimuli, in space and time. It may miss the smaller ones."""
    in_frame, in_time, has_plausible_unit = set(), set(), set()
    checked_areas: list[str] = []
    for stimulus in stimuli:
        if stimulus.name not in areas:
            continue
        with suppress(InputError):  # An unreadable file is reported when it is scored.
            source = stimulus.input.open()
            (height, width), has_duration = source.shape, source.expected_frame_count and not source.is_image
            clip_end = (
                source.first_timestamp + (source.expected_frame_count or 0) / source.fps if has_duration else np.inf
            )
            for area, keyframes in zip(*areas[stimulus.name], strict=True):
                checked_areas.append(area)
                x, y, times = keyframes["x"], keyframes["y"], keyframes[["start", "end"]].replace(np.inf, np.nan)
                if ((x < width) & (y < height) & (x + keyframes["width"] > 0) & (y + keyframes["height"] > 0)).any():
                    in_frame.add(area)
                if not keyframes["start"].min() > clip_end:
                    in_time.add(area)
                if keyframes["has_unit"].all() or not times.max(axis=None) > _MAX_TIME_RATIO * clip_end:
                    has_plausible_unit.add(area)
    for valid_areas, message in (
        (in_frame, "lies outside the frame; give its box in pixels of the stimulus"),
        (has_plausible_unit, "has times far past the clip's end; state their unit, as in start_ms or start_s"),
        (in_time, "starts after the clip's end; if its times are milliseconds, use headers such as start_ms"),
    ):
        for area in checked_areas:
            if area not in valid_areas:
                raise InputError(f"the area '{area}' {message}")


def _list_tables(path: Path) -> list[Path]:
    return sorted(path.glob(f"*{_TRACKS_SUFFIX}")) if path.is_dir() else [path]


def _read_area_table(path: Path, default_stimulus: str) -> pd.DataFrame:
    """Return the validated rows, with times in seconds. An empty `stimulus` cell means all stimuli."""

    def match_header(row: list[str]) -> dict[str, int]:
        indices = match_columns(_HEADERS, list(map(normalize_header, row)))
        return indices if indices.keys() >= {"area", *_BOX_COLUMNS} else {}

    if not path.exists():
        raise InputError(f"{path}: {make_missing_path_error(path)}")
    try:
        sheet = Sheet(path, match_header, hint="write more or fewer decimals than three").read()
    except NoHeaderError:
        raise InputError(f"{path} needs the columns area, x, y, width and height") from None
    rows = sheet_to_dataframe(sheet, [*INTERVAL_HEADERS, *_BOX_COLUMNS])
    if (is_invalid := rows[_BOX_COLUMNS].isna().any(axis=1) | (rows[["width", "height"]] <= 0).any(axis=1)).any():
        raise InputError(f"{path} line {is_invalid.idxmax()} needs an x, a y, and a width and a height above 0")
    rows["area"] = rows["area"].astype(str).str.normalize("NFC").str.replace("\xa0", " ").astype("category")
    if (is_invalid := rows["area"] == "").any():
        raise InputError(f"{path} line {is_invalid.idxmax()} needs a name in the column area")
    if rows[["width", "height"]].max(axis=None) < _MIN_BOX_PIXELS:
        raise InputError(f"{path}: the boxes look like normalized coordinates; give them in pixels of the stimulus")
    if is_track := normalize_header(sheet.headers["area"]) == "face":
        rows["area"] = rows["area"].cat.rename_categories("face {}".format)
    unmatched_time_headers = [
        header
        for header in sheet.header
        if _TIME_HEADER_PATTERN.search(normalize_header(header)) and header.strip() not in sheet.headers.values()
    ]
    has_intervals = "start" in rows and (rows.duplicated("area").any() or "end" in rows or "duration" in rows)
    if unmatched_time_headers and not has_intervals:
        header = unmatched_time_headers[0]
        raise InputError(f"{path}: the column '{header}' is not a known time; use start_s with end_s or duration_s")
    times, has_unit = convert_to_seconds(sheet, {role: rows[role] for role in INTERVAL_HEADERS if role in rows})
    start = times.get("start", np.nan)
    rows = rows.assign(start=start, end=times.get("end", np.nan), has_unit=has_unit, is_track=is_track)
    rows["end"] = rows["end"].where(rows["end"].notna(), start + times.get("duration", np.nan))
    has_end = rows[rows.columns.intersection(["end", "duration"])].notna().any(axis=1)
    if (is_invalid := has_end & ~(rows["end"] > rows["start"])).any():
        raise InputError(f"{path} line {is_invalid.idxmax()} needs a start before its end")
    return rows.assign(stimulus=rows.get("stimulus", make_constant_column(default_stimulus, len(rows))))


def _interpolate_boxes(keyframes: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    """Return boxes (T, 4): constant over each row's interval if the rows have ends, and else linearly interpolated."""
    start, end = keyframes["start"].to_numpy(), keyframes["end"].to_numpy()
    if np.isnan(start).all() or np.isnan(times).all():
        return np.tile(keyframes[_BOX_COLUMNS].to_numpy()[:1], (len(times), 1))
    if not np.isnan(end).all():
        row_index = np.searchsorted(start, times + _TIME_TOLERANCE_S) - 1
        is_present = (row_index >= 0) & ~(times + _TIME_TOLERANCE_S >= end[row_index])
        return np.where(is_present[:, None], keyframes[_BOX_COLUMNS].to_numpy()[row_index], np.nan)
    is_present = (times >= start[0] - _TIME_TOLERANCE_S) & (times <= start[-1] + _TIME_TOLERANCE_S)
    boxes = np.stack([np.interp(times, start, keyframes[column]) for column in _BOX_COLUMNS], 1)
    return np.where(is_present[:, None], boxes, np.nan)
