"""Cuts and audio onsets in a clip, and the time course of the scores around them."""

from contextlib import closing

import numpy as np
import pandas as pd
from scipy import stats

from avsal_torch.inference.cache import ClipFeatures
from avsal_torch.media.audio import SAMPLE_RATE, AudioReader
from avsal_torch.media.inputs import Input

_MIN_LOUDNESS_DB = -100
_MIN_ONSET_LOUDNESS_DB = -50
_MIN_ONSET_RISE_DB = 10  # above the maximum of the baseline window
_ONSET_BASELINE_S = 0.3
_ONSET_RISE_FRAMES = 2  # Audio that starts late in one frame reaches its full level only in the next.

_EVENT_COLUMNS = {"cut": "is_cut", "sound onset": "is_sound_onset"}  # the column of by_frame.csv for each event
_LAGS_S = np.arange(-10, 26) * 0.08
_TIME_COURSE_COLUMNS = ["model", "event", "lag_s", "stimuli", "events", "nss", "low", "high"]


def detect_clip_events(item: Input, timeline: ClipFeatures) -> pd.DataFrame:
    """Detect the audio onsets of a clip, and tabulate them with its cuts.

    Args:
        item: The clip or image.
        timeline: Its timestamps and cuts.

    Returns:
        One row per frame, with `time_s`, `since_cut_s`, `loudness_db`, `is_cut` and `is_sound_onset`. The start of the
        clip counts as a cut only for `since_cut_s`. Times are NaN for an image, and the loudness is NaN without audio.
    """
    times = timeline.times
    if len(times) == 1:
        missing_values = dict.fromkeys(("time_s", "since_cut_s", "loudness_db"), np.nan)
        return pd.DataFrame([missing_values | {"is_cut": False, "is_sound_onset": False}])
    frame_interval, shot_starts = np.median(np.diff(times)), np.union1d(times[:1], timeline.cuts)
    shot_index = np.searchsorted(shot_starts, times, "right") - 1
    loudness = pd.Series(_compute_loudness_db(item, times, frame_interval))
    baseline = loudness.rolling(max(1, round(_ONSET_BASELINE_S / frame_interval))).max().shift(_ONSET_RISE_FRAMES)
    is_rising = (loudness > baseline + _MIN_ONSET_RISE_DB) & (loudness > _MIN_ONSET_LOUDNESS_DB)
    return pd.DataFrame(
        {
            "time_s": times,
            "since_cut_s": times - shot_starts[shot_index],
            "loudness_db": loudness,
            "is_cut": np.diff(shot_index, prepend=shot_index[0]) > 0,
            "is_sound_onset": is_rising & ~is_rising.shift(fill_value=False),
        }
    )


def compute_event_time_courses(by_frame: pd.DataFrame) -> pd.DataFrame:
    """Compute the mean NSS at each lag after each type of event.

    Args:
        by_frame: The table of by_frame.csv.

    Returns:
        The table of by_event.csv. Events are averaged within each stimulus, and the 95% t interval is over stimuli.
    """
    time_courses = []
    for (model, _), frames in by_frame[by_frame["time_s"].notna()].groupby(["model", "stimulus"], sort=False):
        times = frames["time_s"].to_numpy()
        for event, column in _EVENT_COLUMNS.items():
            if len(times) > 1 and (event_times := times[frames[column]]).size:
                nss = pd.DataFrame(_sample_at_times(event_times[:, None] + _LAGS_S, times, frames["nss"].to_numpy()))
                labels = {"model": model, "event": event, "lag_s": _LAGS_S.round(2)}
                time_courses.append(pd.DataFrame(labels | {"nss": nss.mean(), "events": nss.count()}))
    if not time_courses:
        return pd.DataFrame(columns=_TIME_COURSE_COLUMNS)
    grouped = pd.concat(time_courses).dropna().groupby(["model", "event", "lag_s"], sort=False)
    table = grouped.agg(stimuli=("nss", "count"), events=("events", "sum"), nss=("nss", "mean"), error=("nss", "sem"))
    margin = stats.t.ppf(0.975, table["stimuli"] - 1) * table["error"]
    table = table.assign(low=table["nss"] - margin, high=table["nss"] + margin).reset_index()
    return table.sort_values("lag_s", kind="stable")[_TIME_COURSE_COLUMNS]


def _compute_loudness_db(item: Input, times: np.ndarray, frame_interval: float) -> np.ndarray:
    """Return the mean square of the audio samples during each frame, in dBFS."""
    if (audio := item.open().audio) is None:
        return np.full(len(times), np.nan)
    sample_count = round(frame_interval * SAMPLE_RATE)
    with closing(AudioReader(audio, warn=lambda _: None)) as reader:
        powers = [np.square(reader.read(round(time * SAMPLE_RATE), sample_count)).mean() for time in times]
    return 10 * np.log10(np.array(powers, float).clip(10 ** (_MIN_LOUDNESS_DB / 10)))


def _sample_at_times(query_times: np.ndarray, frame_times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the value of the frame that is displayed at each query time, or NaN if that frame was not scored."""
    frame_interval = np.median(np.diff(frame_times))
    index = np.searchsorted(frame_times, query_times + frame_interval / 100, "right") - 1
    return np.where((index >= 0) & (query_times - frame_times[index] < 0.99 * frame_interval), values[index], np.nan)
