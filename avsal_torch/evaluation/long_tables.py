"""Long-format tables for statistical analysis: one row per fixation, per frame, or per area and frame."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from avsal_torch.evaluation.areas import Areas, compute_mass_in_boxes, is_inside_boxes
from avsal_torch.evaluation.events import detect_clip_events
from avsal_torch.evaluation.map_sources import MapSource, was_trained_on
from avsal_torch.evaluation.trials import Trial
from avsal_torch.gaze.recording import USER_COLUMN_PREFIX
from avsal_torch.gaze.stimulus import Gaze, get_cell_indices
from avsal_torch.inference.cache import ClipFeatures
from avsal_torch.metrics.functional import METRICS
from avsal_torch.metrics.scorer import ScoredBlock
from avsal_torch.ops.geometry import Shape, get_spatial_shape

_FRAME_COLUMNS = ["frame", "time_s", "fixations"]
_COVARIATE_COLUMNS = ["since_cut_s", "loudness_db"]
_SALIENCY_COLUMNS = ("saliency", "saliency_z", "saliency_percentile")
_RESERVED_COLUMNS = (
    *("model", "stimulus", "observer", "start_s", "duration_s", "frame", "frames", "x", "y", "area", "centre_z"),
    *_COVARIATE_COLUMNS,
    *_SALIENCY_COLUMNS,
    "trained_on",
)


class LongTables(NamedTuple):
    """The tables of by_fixation.csv, by_frame.csv and by_area.csv. docs/statistics.md lists their columns."""

    by_fixation: pd.DataFrame
    by_frame: pd.DataFrame
    by_area: pd.DataFrame


class LongTableBuilder:
    """Collects the long tables while a `Scorer` runs. Pass `record_trial` as its `block_hook`.

    Args:
        sources: All scored map sources, by name. One must be "centre".
        detailed_names: Names of the sources that get rows in `by_fixation` and `by_area`.
        areas: Areas of interest, by stimulus name.
    """

    def __init__(
        self, sources: Mapping[str, MapSource], detailed_names: Collection[str], areas: Mapping[str, Areas]
    ) -> None:
        self._sources, self._detailed_names, self._areas = sources, detailed_names, areas
        self._chunks: dict[str, list[pd.DataFrame]] = {table_name: [] for table_name in LongTables._fields}

    def build_tables(self) -> LongTables:
        """Concatenate the rows of all recorded trials."""
        return LongTables(
            *(pd.concat(chunks or [pd.DataFrame()], ignore_index=True) for chunks in self._chunks.values())
        )

    def record_trial(
        self, trial: Trial, timeline: ClipFeatures, blocks: Iterator[ScoredBlock]
    ) -> Iterator[ScoredBlock]:
        """Yield `blocks` unchanged, and add the trial's rows to the tables after the last one."""
        gaze, areas = trial.gaze, self._areas.get(trial.stimulus.name)
        events = detect_clip_events(trial.stimulus.input, timeline)
        times = events["time_s"].to_numpy()
        boxes = areas.compute_boxes(times, timeline.shape) if areas else np.empty((len(times), 0, 4))
        scores, samples, predicted_mass = defaultdict(list), defaultdict(list), defaultdict(list)
        for block in blocks:
            scores[block.name].append(block.scores)
            if block.name in (*self._detailed_names, "centre"):
                samples[block.name].append(_sample_maps_at_gaze(block, gaze))
            if block.name in self._detailed_names and areas:
                densities = block.comparison.density.unflatten(1, block.comparison.target.shape)
                predicted_mass[block.name].append(compute_mass_in_boxes(boxes[block.frames], densities))
            yield block

        fixation_counts = np.bincount(gaze.frame, minlength=len(events))
        fixated_frames = events.assign(frame=events.index, fixations=fixation_counts)[fixation_counts > 0]
        for name, arrays in scores.items():
            self._append_rows("by_frame", name, trial, _build_frame_rows(fixated_frames, np.concatenate(arrays)))

        fixations = _build_fixation_rows(gaze, events, timeline.shape)
        fixations["centre_z"] = _average_per_fixation(gaze, samples["centre"])["saliency_z"]
        if areas:
            is_inside = is_inside_boxes(boxes[gaze.frame], gaze.x, gaze.y)
            fixations["area"] = _assign_areas(gaze, is_inside, boxes, areas.names)
            observed = pd.DataFrame(is_inside).groupby(gaze.frame).mean().to_numpy()
            for name, arrays in predicted_mass.items():
                rows = _build_area_rows(fixated_frames, areas.names, np.concatenate(arrays), observed)
                self._append_rows("by_area", name, trial, rows)
        for name in self._detailed_names:
            rows = pd.concat([fixations, _average_per_fixation(gaze, samples[name])], axis=1)
            self._append_rows("by_fixation", name, trial, join_user_columns(rows, gaze))

    def _append_rows(self, table_name: str, source_name: str, trial: Trial, rows: pd.DataFrame) -> None:
        trained_on = source_name in self._sources and was_trained_on(self._sources[source_name], trial.stimulus)
        labels = pd.DataFrame({"model": source_name, "stimulus": trial.stimulus.name}, index=rows.index)
        self._chunks[table_name].append(pd.concat([labels, rows], axis=1).assign(trained_on=trained_on))


def get_user_column_header(column: str) -> str:
    """Return the header of a user's column in `by_fixation`. A reserved name gets the prefix `own_`."""
    header = column.removeprefix(USER_COLUMN_PREFIX)
    is_reserved = header in _RESERVED_COLUMNS or header.startswith("stream_")
    return f"own_{header}" if is_reserved else header


def _sample_maps_at_gaze(block: ScoredBlock, gaze: Gaze) -> dict[str, np.ndarray]:
    """Return the saliency and stream columns, with one value per gaze entry in the block's frames."""
    comparison, (entries, is_valid) = block.comparison, gaze.get_entry_indices(block.frames)
    padded_samples = (
        comparison.sample_at_fixations(comparison.maps),
        comparison.sample_at_fixations(comparison.standardized_maps),
        100 * comparison.fixation_quantiles,
    )
    columns = {
        name: values.cpu().numpy()[is_valid] for name, values in zip(_SALIENCY_COLUMNS, padded_samples, strict=True)
    }
    x, y = gaze.x[entries[is_valid]], gaze.y[entries[is_valid]]
    map_indices = torch.from_numpy(is_valid.nonzero()[0])
    for name, maps in block.streams.items():
        pixel_indices = torch.from_numpy(get_cell_indices(x, y, get_spatial_shape(maps))).to(maps.device)
        columns[f"stream_{name}"] = maps.flatten(1)[map_indices.to(maps.device), pixel_indices].cpu().numpy()
    return columns


def _average_per_fixation(gaze: Gaze, block_samples: list[dict[str, np.ndarray]]) -> pd.DataFrame:
    """Average each column over the frames that each fixation spans."""
    columns = {name: np.concatenate([samples[name] for samples in block_samples]) for name in block_samples[0]}
    return pd.DataFrame(columns).groupby(gaze.fixation).mean()


def build_fixation_table(gaze: Gaze, frame_shape: Shape) -> pd.DataFrame:
    """Return the used fixations with the first columns of `by_fixation`, indexed by their rows in `gaze.fixations`."""
    used = gaze.fixations[gaze.fixations["status"] == "used"]
    (height, width), first_frame = frame_shape, used["first"].to_numpy()
    columns = {
        "observer": used["observer"].astype(str),
        "start_s": used["start"],
        "duration_s": used["duration"],
        "frame": first_frame,
        "frames": used["end"] - first_frame,
        "x": used["x"] * width,
        "y": used["y"] * height,
    }
    return pd.DataFrame(columns)


def _build_fixation_rows(gaze: Gaze, events: pd.DataFrame, frame_shape: Shape) -> pd.DataFrame:
    rows = build_fixation_table(gaze, frame_shape)
    return rows.assign(**{name: events[name].to_numpy()[rows["frame"]] for name in _COVARIATE_COLUMNS})


def _assign_areas(gaze: Gaze, is_inside: np.ndarray, boxes: np.ndarray, area_names: list[str]) -> np.ndarray:
    """Return the name of the smallest area that contains each fixation in its first frame, or "" if none does."""
    _, first_entries = np.unique(gaze.fixation, return_index=True)
    first_boxes = boxes[gaze.frame[first_entries]]
    sizes = np.where(is_inside[first_entries], (first_boxes[..., 2:] - first_boxes[..., :2]).prod(-1), np.inf)
    return np.where(is_inside[first_entries].any(1), np.array(area_names)[sizes.argmin(1)], "")


def join_user_columns(rows: pd.DataFrame, gaze: Gaze) -> pd.DataFrame:
    """Append the user's own columns to `rows`, which are indexed like `gaze.fixations`."""
    user_columns = [name for name in gaze.fixations if name.startswith(USER_COLUMN_PREFIX)]
    user_values = gaze.fixations.loc[rows.index, user_columns].rename(columns=get_user_column_header)
    return pd.concat([rows, user_values], axis=1)


def _build_frame_rows(fixated_frames: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    metrics = pd.DataFrame(scores, fixated_frames.index, list(METRICS))
    covariates = fixated_frames[[*_COVARIATE_COLUMNS, "is_cut", "is_sound_onset"]]
    return pd.concat([fixated_frames[_FRAME_COLUMNS], metrics, covariates], axis=1)[~np.isnan(scores).all(1)]


def _build_area_rows(
    fixated_frames: pd.DataFrame, area_names: list[str], predicted: np.ndarray, observed: np.ndarray
) -> pd.DataFrame:
    area_index, row_index = np.nonzero(~np.isnan(predicted.T))
    rows = fixated_frames[_FRAME_COLUMNS].iloc[row_index].reset_index(drop=True)
    rows.insert(0, "area", np.array(area_names)[area_index])
    return rows.assign(predicted=predicted[row_index, area_index], observed=observed[row_index, area_index])
