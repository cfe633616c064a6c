"""Searching for `gaze.*` settings that raise the likelihood of the gaze under a model's saliency maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from avsal_torch.diagnostics.loaded_gaze import LoadedGaze, sample_uniformly
from avsal_torch.errors import InputError
from avsal_torch.gaze.alignment import convert_to_file_clock
from avsal_torch.gaze.coordinates import convert_to_frame_coordinates
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.model import SaliencyModel
from avsal_torch.ops.filters import blur
from avsal_torch.presets.schema import GazeSettings

SettingChanges = dict[str, Any]  # new values of `gaze.*` settings, by name

# Sampling
_MAX_VIDEOS, _MAX_IMAGES, _MAX_ROWS_PER_STIMULUS = 12, 24, 3000
_MIN_TOTAL_ROWS = 50
_TOTAL_VIDEO_DURATION_S = 120
_MAX_BLOCK_FRAMES = 64

# Likelihood
MAP_LONG_SIDE, _BLUR_SIGMA = 48, 0.6  # in map pixels
_GAZE_LATENCY_S = 0.1  # Gaze agrees best with slightly earlier maps.
_UNIFORM_WEIGHT = 0.2  # mixture weight of a uniform density, and also the likelihood ratio outside the frame

# Search space
_SCREEN_SIZES = (
    *((1920, 1080), (1280, 1024), (1024, 768), (1680, 1050), (1920, 1200), (2560, 1440), (1366, 768), (1280, 720)),
    *((1600, 1200), (1600, 900), (1440, 900), (1280, 960), (1280, 800), (1152, 864), (800, 600), (3840, 2160)),
)
_SCALES = (0.25, 1 / 3, 0.4, 0.5, 0.6, 2 / 3, 0.75, 0.8, 0.9, 1.1, 1.25, 4 / 3, 1.5, 1.75, 2, 2.5, 3, 4)
SHIFTS_S = np.arange(-50, 51) / 10
_MAX_SPATIAL_CORRECTIONS = 2

# Acceptance
_MIN_SPATIAL_GAIN, _MIN_SHIFT_GAIN, _TIE_TOLERANCE = 0.25, 0.04, 0.03  # in bits per fixation
_MIN_IMPROVED_FRACTION = 0.7  # of the stimuli
_MIN_SHIFT_S = 0.35  # Smaller lags between gaze and maps are normal.
_PEAK_OFFSET_S, _MIN_PEAK_DROP = 1.0, 0.25  # At this offset from a true shift, the gain is lower by this fraction.


class Correction(NamedTuple):
    """A change of settings that fits the stimuli much better."""

    description: str
    changes: SettingChanges
    gain: float  # in bits per fixation


@dataclass
class GazeSubset:
    """A subset of one stimulus's gaze, with the model's likelihood maps for its first frames.

    Attributes:
        loaded: The stimulus and its complete gaze.
        rows: N rows of its preprocessed table.
        midpoints: The temporal midpoint (N,) of each row, in seconds on the file's clock.
        log_likelihoods: Log2 likelihood ratios (T, h, w) relative to a uniform density.
    """

    loaded: LoadedGaze
    rows: pd.DataFrame
    midpoints: np.ndarray
    log_likelihoods: np.ndarray

    def compute_scores(self, settings: GazeSettings, shifts_s: np.ndarray) -> np.ndarray:
        """Return the log-likelihood ratios (S, N) for S time shifts, with NaN for rows shifted outside the maps."""
        x, y = convert_to_frame_coordinates(self.rows, settings, self.loaded.shape)
        frame_count, height, width = self.log_likelihoods.shape
        is_inside = (x >= 0) & (x < 1) & (y >= 0) & (y < 1)
        row, column = (np.where(is_inside, y, 0) * height).astype(int), (np.where(is_inside, x, 0) * width).astype(int)
        shifted, times = self.midpoints + shifts_s[:, None] - _GAZE_LATENCY_S, self.loaded.times[:frame_count]
        frame = (np.searchsorted(times, shifted, "right") - 1).clip(0)
        scores = np.where(is_inside, self.log_likelihoods[frame, row, column], np.log2(_UNIFORM_WEIGHT))
        return scores if frame_count == 1 else np.where((shifted >= times[0]) & (shifted <= times[-1]), scores, np.nan)


@torch.inference_mode()
def sample_gaze(
    loaded_gazes: Sequence[LoadedGaze], settings: GazeSettings, model: SaliencyModel, cache: FeatureCache
) -> list[GazeSubset]:
    """Sample images and the first seconds of videos, and compute their likelihood maps with `model`.

    Only gaze from tables is used. The result is empty if it would have fewer than `_MIN_TOTAL_ROWS` rows.
    """
    usable = [
        loaded
        for loaded in loaded_gazes
        if loaded.stimulus.gaze_table is not None and loaded.stimulus.gaze_table["x"].notna().any()
    ]
    videos = sample_uniformly([loaded for loaded in usable if loaded.is_video], _MAX_VIDEOS)
    selected = videos + sample_uniformly([loaded for loaded in usable if not loaded.is_video], _MAX_IMAGES)
    duration_s, subsets = _TOTAL_VIDEO_DURATION_S / max(1, len(videos)), []
    inputs = [replace(loaded.stimulus.input, end=loaded.times[0] + duration_s) for loaded in selected]
    for loaded, features in zip(selected, cache.get_many(model, inputs), strict=True):
        if isinstance(features, InputError):
            continue
        frames = np.arange(min(len(features.times), len(loaded.times)))
        blocks = np.array_split(frames, len(frames) // _MAX_BLOCK_FRAMES + 1)
        maps = torch.cat([blur(features.compute_maps(model, block).saliency, _BLUR_SIGMA).cpu() for block in blocks])
        ratios = (1 - _UNIFORM_WEIGHT) * maps / maps.mean((1, 2), keepdim=True) + _UNIFORM_WEIGHT
        subsets.append(GazeSubset(loaded, *_sample_rows(loaded, settings, duration_s), torch.log2(ratios).numpy()))
    return subsets if sum(len(subset.rows) for subset in subsets) >= _MIN_TOTAL_ROWS else []


def find_corrections(subsets: Sequence[GazeSubset], settings: GazeSettings) -> tuple[list[Correction], np.ndarray]:
    """Search greedily for spatial corrections, and then for a time shift.

    Args:
        subsets: The result of `sample_gaze`.
        settings: The settings with which the gaze was read.

    Returns:
        The corrections, each of which assumes the previous ones, and the mean gain for each of `SHIFTS_S`. The gains
        are empty if there are no videos.
    """
    if not subsets:
        return [], np.empty(0)
    corrections: list[Correction] = []
    while len(corrections) < _MAX_SPATIAL_CORRECTIONS and (correction := _find_spatial_correction(subsets, settings)):
        corrections.append(correction)
        settings = replace(settings, **correction.changes)
    video_scores = [subset.compute_scores(settings, SHIFTS_S) for subset in subsets if len(subset.log_likelihoods) > 1]
    if not video_scores:
        return corrections, np.empty(0)
    # Rows shifted outside the maps count as zero gain, so that a long shift cannot win on the few remaining rows.
    unshifted = len(SHIFTS_S) // 2
    gains = np.array([np.nan_to_num(scores - scores[unshifted]).mean(1) for scores in video_scores if scores.size])
    mean_gains = gains.mean(0)
    best = mean_gains.argmax()
    shift_s = SHIFTS_S[best]
    is_distinct_shift = abs(shift_s) >= _MIN_SHIFT_S and _is_sharp_peak(mean_gains, best)
    if is_distinct_shift and _is_consistent_gain(gains[:, best], _MIN_SHIFT_GAIN):
        description = f"the gaze seems {abs(shift_s):g} s {'early' if shift_s > 0 else 'late'}"
        changes = {"shift_s": round(settings.shift_s + shift_s, 3)}
        corrections.append(Correction(description, changes, gains[:, best].mean()))
    return corrections, mean_gains


def _sample_rows(loaded: LoadedGaze, settings: GazeSettings, duration_s: float) -> tuple[pd.DataFrame, np.ndarray]:
    """Return tracked rows from the first `duration_s` seconds, and their midpoints."""
    rows, times = loaded.stimulus.gaze_table, loaded.times
    assert rows is not None
    midpoints, is_eligible = np.zeros(len(rows)), rows["x"].notna().to_numpy()
    if loaded.is_video:
        midpoints = convert_to_file_clock(rows, settings, times) + settings.shift_s + rows["duration"].to_numpy() / 2
        is_eligible = is_eligible & (midpoints >= times[0]) & (midpoints < min(times[-1], times[0] + duration_s))
    indices = sample_uniformly(np.flatnonzero(is_eligible), _MAX_ROWS_PER_STIMULUS)
    return rows.iloc[indices], midpoints[indices]


def _find_spatial_correction(subsets: Sequence[GazeSubset], settings: GazeSettings) -> Correction | None:
    def score_stimuli(changes: SettingChanges) -> np.ndarray:
        changed, no_shift = replace(settings, **changes), np.zeros(1)
        return np.array([np.nanmean(each.compute_scores(changed, no_shift)) for each in subsets if len(each.rows)])

    baseline = score_stimuli({})
    candidates = [
        (description, changes, score_stimuli(changes) - baseline)
        for description, changes in _generate_spatial_candidates(settings)
    ]
    max_gain = max(gains.mean() for *_, gains in candidates)
    description, changes, gains = next(each for each in candidates if each[2].mean() > max_gain - _TIE_TOLERANCE)
    return Correction(description, changes, gains.mean()) if _is_consistent_gain(gains, _MIN_SPATIAL_GAIN) else None


def _generate_spatial_candidates(settings: GazeSettings) -> Iterator[tuple[str, SettingChanges]]:
    """Yield descriptions and changes. The most common mistakes come first, and therefore win ties."""
    for axes, symptom in {"y": "upside down", "x": "mirrored horizontally", "xy": "rotated by 180 degrees"}.items():
        mirror = "".join(sorted(set(axes) ^ set(settings.mirror or "")))
        yield f"the gaze seems {symptom}", {"mirror": mirror or None}
    yield "x and y seem swapped", {"swap_axes": not settings.swap_axes}
    for units, unit_name in {"percent": "percentages", "shares": "fractions"}.items():
        yield f"the positions seem to be {unit_name}", {"units": units}
    yield "the origin seems to be at the centre", {"origin": "centre"}
    screen_sizes = [settings.screen] if settings.screen else _SCREEN_SIZES
    for fit, (width, height) in product(("contain", "centre", "stretch"), screen_sizes):
        yield f"the positions seem to refer to a {width:g}x{height:g} screen", {"screen": [width, height], "fit": fit}
    for scale in _SCALES:
        yield f"the positions seem scaled by {1 / scale:.3g}", {"scale": round(settings.scale * scale, 4)}


def _is_sharp_peak(gains: np.ndarray, peak_index: int) -> bool:
    """A clock offset gives a sharp peak, whereas task-driven gaze may improve over a wide range of shifts."""
    flanks = np.interp(SHIFTS_S[peak_index] + np.array([-_PEAK_OFFSET_S, _PEAK_OFFSET_S]), SHIFTS_S, gains)
    return flanks.max() < (1 - _MIN_PEAK_DROP) * gains[peak_index]


def _is_consistent_gain(stimulus_gains: np.ndarray, min_mean_gain: float) -> bool:
    return stimulus_gains.mean() > min_mean_gain and (stimulus_gains > 0).mean() >= _MIN_IMPROVED_FRACTION
