"""Decode a clip as one half of a split screen, for `benchmarks.listening`."""

from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

from avsal_torch.ops.filters import resize_images

FPS, SAMPLE_RATE = 25, 16000
CANVAS_HEIGHT, CANVAS_WIDTH = 360, 640
HALF_SHAPE = (180, 320)
BACKGROUND_LEVEL = 110
FACE_CROP_SCALE = 0.6  # A nearly square clip is a tight face crop, and is shown smaller.


class ScreenHalf(NamedTuple):
    """One side of a split screen."""

    video: torch.Tensor  # (T, 3, H, W)
    audio: torch.Tensor  # (N,), starting at the first frame


def get_duration_with_audio(path: Path) -> float:
    """Return a clip's duration in seconds, or 0 if it has no audio."""
    with av.open(path) as container:
        return container.duration / av.time_base if container.streams.audio else 0


def read_screen_half(path: Path, duration_s: int, letterbox: bool) -> ScreenHalf:
    """Decode a clip's first `duration_s` at `FPS`, letterboxed or stretched to `HALF_SHAPE`."""
    frames, times = [], []
    with av.open(path) as container:
        for frame in container.decode(video=0):
            frames.append(_letterbox_frame(frame) if letterbox else _resize_frame(frame, CANVAS_HEIGHT, CANVAS_WIDTH))
            times.append(frame.time)
            if frame.time > times[0] + duration_s + 1:
                break
    timestamps = np.sort(times)  # Frames are decoded in display order, but their timestamps may be out of order.
    output_times = timestamps[0] + np.arange(duration_s * FPS) / FPS
    video = torch.from_numpy(np.stack([frames[np.abs(timestamps - time).argmin()] for time in output_times]))
    audio = _read_audio(path, timestamps[0], duration_s * SAMPLE_RATE)
    return ScreenHalf(resize_images(video.movedim(-1, 1), HALF_SHAPE), torch.from_numpy(audio))


def _resize_frame(frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
    return frame.to_ndarray(format="rgb24", width=width, height=height)


def _letterbox_frame(frame: av.VideoFrame) -> np.ndarray:
    scale = min(CANVAS_WIDTH / frame.width, CANVAS_HEIGHT / frame.height)
    if abs(frame.width / frame.height - 1) < 0.15:
        scale *= FACE_CROP_SCALE
    height, width = (int(size * scale) // 2 * 2 for size in (frame.height, frame.width))
    top, left = (CANVAS_HEIGHT - height) // 2, (CANVAS_WIDTH - width) // 2
    padding = [(top, top), (left, left), (0, 0)]
    return np.pad(_resize_frame(frame, height, width), padding, constant_values=BACKGROUND_LEVEL)


def _read_audio(path: Path, start_s: float, sample_count: int) -> np.ndarray:
    """Return `sample_count` mono samples from the timestamp `start_s`, padded with zeros."""
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    samples = np.concatenate([chunk.to_ndarray()[0] for frame in frames for chunk in resampler.resample(frame)])
    offset = round((start_s - frames[0].time) * SAMPLE_RATE)
    return np.pad(samples, (max(0, -offset), sample_count))[max(0, offset) :][:sample_count]
