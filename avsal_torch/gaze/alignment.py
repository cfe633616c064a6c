"""Aligning a preprocessed gaze table with the frames and pixels of a stimulus."""

import numpy as np
import pandas as pd

from avsal_torch.gaze.coordinates import convert_to_frame_coordinates
from avsal_torch.gaze.recording import list_user_columns
from avsal_torch.gaze.stimulus import Gaze, GazeValidationError
from avsal_torch.gaze.validation import validate_stimulus_gaze
from avsal_torch.ops.geometry import Shape
from avsal_torch.presets.schema import GazeSettings

# The video's onset is estimated over a rolling window, because a player may stall or drift during a trial.
_ONSET_WINDOW_ROWS = 7


def align_gaze(rows: pd.DataFrame, settings: GazeSettings, times: np.ndarray, shape: Shape) -> Gaze:
    """Assign each fixation to the frames whose midpoint it covers. On an image, fixations need no times.

    Args:
        rows: The rows of one stimulus, from `preprocess_recording`.
        settings: The `gaze.*` settings.
        times: Frame timestamps (T,) in seconds. T is 1 for an image.
        shape: Frame height and width in pixels.

    Returns:
        The gaze of each frame.

    Raises:
        GazeValidationError: If the gaze is implausible for this stimulus.
    """
    is_image = len(times) == 1
    start = rows["start"].to_numpy() if is_image else convert_to_file_clock(rows, settings, times)
    rows = rows.assign(start=start + settings.shift_s, table_start=rows["start"])
    end = rows["start"] + rows["duration"]
    if is_image:
        first_frame, end_frame = np.zeros(len(rows), int), (~(end < 0)).to_numpy(int)
    else:
        midpoints = times + np.median(np.diff(times)) / 2
        first_frame, end_frame = np.searchsorted(midpoints, rows["start"]), np.searchsorted(midpoints, end)

    # Samples between frame midpoints are redundant. Removing them here keeps them out of the dropped counts.
    is_selected = (end_frame > first_frame) | ~rows["is_sample"].to_numpy()
    selected = rows[is_selected]
    x, y = convert_to_frame_coordinates(selected, settings, shape)
    fixations = selected[["observer", "start", "duration", *list_user_columns(rows)]].assign(
        x=np.where(end[is_selected].isna() & (not is_image), np.nan, x),
        y=y,
        first=first_frame[is_selected],
        end=end_frame[is_selected],
    )
    gaze = Gaze.from_fixations(fixations)
    if message := validate_stimulus_gaze(rows, gaze, settings, times, shape):
        raise GazeValidationError(message, gaze)
    return gaze


def convert_to_file_clock(rows: pd.DataFrame, settings: GazeSettings, times: np.ndarray) -> np.ndarray:
    """Convert start times to the video's timestamps, using the table's frame indices if it has any.

    Args:
        rows: N rows of one stimulus, from `preprocess_recording`.
        settings: The `gaze.*` settings. `shift_s` is not applied.
        times: Frame timestamps (T,) in seconds.

    Returns:
        Start times (N,) in seconds.
    """
    start = rows["start"].reset_index(drop=True)
    if "frame" not in rows or rows["frame"].isna().all():
        return start.to_numpy() + (times[0] if settings.clock == "first_frame" else 0)
    presentation, frame_interval = rows["presentation"].to_numpy(), np.median(np.diff(times))
    frame_time = np.interp(rows["frame"], np.arange(len(times)), times, np.nan, np.nan)
    # A frame's first row starts at any time during that frame, so the minimum lag is the onset, barring outliers.
    is_first_of_frame = (np.diff(frame_time, prepend=np.nan) != 0) | (np.diff(presentation, prepend=-1) != 0)
    lags = (start - frame_time)[is_first_of_frame].dropna()
    window = lags.groupby(presentation[lags.index]).rolling(_ONSET_WINDOW_ROWS, min_periods=1, center=True)
    onsets = np.maximum(window.min(), window.median() - frame_interval).droplevel(0).reindex(start.index)
    return (start - onsets.groupby(presentation).ffill().groupby(presentation).bfill()).to_numpy()
