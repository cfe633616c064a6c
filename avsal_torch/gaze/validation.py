"""Plausibility checks that detect gaze read with the wrong settings.

Each check returns an error message with a remedy, or "" if it passes.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from avsal_torch.gaze.coordinates import is_display_geometry_missing
from avsal_torch.gaze.stimulus import Gaze
from avsal_torch.ops.geometry import Shape
from avsal_torch.presets.schema import GazeSettings

# Timing
_MAX_MEDIAN_DURATION_S = 20
_MIN_MEDIAN_DURATION_S = 2e-4  # A sample of the fastest trackers lasts 0.5 ms.
_CLOCK_TOLERANCE_S = 0.5  # Gaze this far beyond either end of a video still belongs to it.
# Limits on the ratio of the gaze's time span to the video's. A wrong unit changes it by a factor of 1,000.
_MAX_SPAN_RATIO, _MAX_INVERSE_SPAN_RATIO = 100, 300
_FRAME_RATE_TOLERANCE = 0.1  # relative
_MIN_FRAME_RATE_SPAN_S = 2  # needed to estimate a frame rate from the table's frame numbers
_MAX_FRAMELESS_FRACTION = 0.95  # of fixations that cover no frame

# Position units
_MAX_NORMALIZED_MEDIAN = 1.5
_MIN_PERCENT_MEDIAN, _MAX_PERCENT_VALUE, _PERCENT_QUANTILE = 20, 110, 0.95
_MIN_PERCENT_SHORT_SIDE = 220  # In smaller frames, percent and pixels are indistinguishable.
_MIN_PERCENT_POSITION_COUNT = 20

# Undeclared screens
_MIN_POOLED_POSITION_COUNT = 100
# A larger screen: this fraction of positions is beyond the right or bottom edge, and this many times as many as
# beyond the left or top edge.
_MAX_OVERFLOW_FRACTION, _MAX_OVERFLOW_RATIO = 0.12, 5
_OFF_CENTRE_MEDIAN = 0.62  # normalized; the median must also be displaced this far
# A smaller screen: in at least this many stimuli, the 99th percentile stays below this normalized coordinate.
_MIN_POOLED_STIMULUS_COUNT, _MIN_GAZE_EXTENT = 3, 0.72

_SCREEN_REMEDY = "set gaze.screen=[width,height] and gaze.fit, or gaze.picture=[left,top,width,height]"


def validate_stimulus_gaze(
    rows: pd.DataFrame, gaze: Gaze, settings: GazeSettings, times: np.ndarray, shape: Shape
) -> str:
    """Check one stimulus, given its preprocessed `rows` on the file's clock and the `gaze` created from them."""
    tracked = rows[rows["x"].notna()]
    if tracked.empty:
        return ""
    is_image = len(times) == 1
    timing_error = "" if is_image else _check_frame_rate(tracked, times) or _check_times(tracked, settings, times)
    return _check_position_units(tracked, settings, shape) or timing_error or _check_dropped_counts(gaze, shape)


def validate_pooled_gaze(gazes: Sequence[Gaze], settings: GazeSettings) -> str:
    """Check whether positions that were read as frame pixels are distributed like screen pixels.

    Args:
        gazes: The gaze of every stimulus of one study.
        settings: The study's `gaze.*` settings. An explicit `screen`, `picture` or `units` disables the check.

    Returns:
        An error message with a remedy, or "" if the check passes.
    """
    positions = np.concatenate([gaze.fixations[["x", "y"]].dropna() for gaze in gazes])
    if settings.screen or settings.picture or settings.units or len(positions) < _MIN_POOLED_POSITION_COUNT:
        return ""
    overflow, underflow = (positions >= 1).any(1).mean(), (positions < 0).any(1).mean()
    max_median = np.median(positions, 0).max()
    remedy = f"which suggests screen coordinates; {_SCREEN_REMEDY}. If they are correct, set gaze.units=pixels"
    if overflow > max(_MAX_OVERFLOW_FRACTION, _MAX_OVERFLOW_RATIO * underflow) and max_median > _OFF_CENTRE_MEDIAN:
        return f"{overflow:.0%} of the positions lie to the right of the frame or below it, {remedy}"
    is_confined = len(gazes) >= _MIN_POOLED_STIMULUS_COUNT and np.quantile(positions, 0.99, 0).max() < _MIN_GAZE_EXTENT
    if is_confined and max_median < 1 - _OFF_CENTRE_MEDIAN:
        return f"the positions are confined to the top left of every stimulus, {remedy}"
    return ""


def _check_position_units(rows: pd.DataFrame, settings: GazeSettings, shape: Shape) -> str:
    if is_display_geometry_missing(rows, settings):
        return f"the positions are screen coordinates, but the display geometry is unknown; {_SCREEN_REMEDY}"
    magnitudes = np.abs(settings.scale * rows.loc[rows["space"] == "unspecified", ["x", "y"]]).max(axis=1)
    short_side = min(settings.picture[2:] if settings.picture else settings.screen or shape)
    if settings.units or magnitudes.empty:
        return ""
    if magnitudes.median() <= _MAX_NORMALIZED_MEDIAN < short_side / 2:
        return "the positions look like fractions of the frame or the screen, not pixels; set gaze.units=shares"
    is_small = magnitudes.quantile(_PERCENT_QUANTILE) < _MAX_PERCENT_VALUE < _MIN_PERCENT_SHORT_SIDE < short_side
    has_percent_median = len(magnitudes) >= _MIN_PERCENT_POSITION_COUNT and magnitudes.median() > _MIN_PERCENT_MEDIAN
    # With a central origin, pixel positions may well stay below 100.
    if is_small and has_percent_median and settings.origin != "centre":
        return "the positions look like percentages; set gaze.units=percent, or else gaze.units=pixels"
    return ""


def _check_frame_rate(rows: pd.DataFrame, times: np.ndarray) -> str:
    """Detect a video that was converted to another frame rate, which invalidates the table's frame numbers."""
    numbered = rows.dropna(subset="frame") if "frame" in rows else rows[:0].assign(frame=0)
    presentations = numbered.groupby("presentation")[["table_start", "frame"]]
    seconds, frame_count = (presentations.max() - presentations.min()).sum()
    video_fps = (len(times) - 1) / np.ptp(times)
    if seconds > _MIN_FRAME_RATE_SPAN_S and abs(frame_count / seconds / video_fps - 1) > _FRAME_RATE_TOLERANCE:
        return (
            f"the table counts {frame_count / seconds:.1f} frames per second, but the file has {video_fps:.1f}; "
            "use the file that was presented, or align by time with gaze.onsets or gaze.columns.onset"
        )
    return ""


def _check_times(rows: pd.DataFrame, settings: GazeSettings, times: np.ndarray) -> str:
    has_frame_numbers = "frame" in rows and rows["frame"].notna().any()
    is_clock_known = settings.clock or has_frame_numbers or rows["on_file_clock"].all()
    if not is_clock_known and abs(times[0]) > np.median(np.diff(times)) / 2:
        return (
            f"the first frame has the timestamp {times[0]:.3f} s; specify the origin of the table's times "
            "with gaze.clock=first_frame or gaze.clock=file"
        )
    start, duration = rows[["start", "duration"]].dropna().to_numpy().T
    if not len(start):
        return "the fixations have no times, which a video requires; check gaze.columns.start and gaze.columns.duration"
    spans = f"gaze spans {start.min():.10g} to {start.max():.10g} s, but the frames {times[0]:g} to {times[-1]:g} s"
    median_duration = np.median(duration)
    if median_duration > _MAX_MEDIAN_DURATION_S:
        return f"the median fixation lasts {median_duration:.6g} s; if times are milliseconds, set gaze.time_unit=ms"
    is_outside = (start > times[-1] + _CLOCK_TOLERANCE_S) | (start + duration < times[0] - _CLOCK_TOLERANCE_S)
    if is_outside.mean() > 0.5 and np.ptp(start) > _MAX_SPAN_RATIO * np.ptp(times):
        return f"{spans}; if times are milliseconds, set gaze.time_unit=ms"
    # With a recorded onset, gaze outside the video only means that the recording continued after it.
    if is_outside.all() or (is_outside.mean() > 0.5 and not rows["has_onset"].all() and not has_frame_numbers):
        return f"{spans}; check gaze.onsets, gaze.clock and gaze.time_unit"
    is_span_too_short = 0 < np.ptp(start) < np.ptp(times) / _MAX_INVERSE_SPAN_RATIO and not rows["is_sample"].all()
    if median_duration < _MIN_MEDIAN_DURATION_S or is_span_too_short:
        return f"{spans}; if times are seconds, set gaze.time_unit=s"
    return ""


def _check_dropped_counts(gaze: Gaze, shape: Shape) -> str:
    counts, total = gaze.status_counts, gaze.status_counts.total()
    if counts["off-screen"] > (total - counts["missing"]) / 2:
        return (
            f"{counts['off-screen']} of {total} fixations lie outside the {shape[1]}x{shape[0]} frame; "
            f"if they are screen pixels, {_SCREEN_REMEDY}"
        )
    if counts["on no frame"] > _MAX_FRAMELESS_FRACTION * total:
        return f"{counts['on no frame']} of {total} fixations cover no frame midpoint; check their times and durations"
    return ""
