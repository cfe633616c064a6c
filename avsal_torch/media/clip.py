"""Loading of a whole clip into tensors."""

import math
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.media.audio import SAMPLE_RATE, AudioReader
from avsal_torch.media.frame_rate import ConstantFrameRate
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import Frame, Source
from avsal_torch.ops.geometry import limit_long_side
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.log import log

MAX_BYTES = 8 << 30


class Clip(NamedTuple):
    """A decoded clip. Add a batch dimension for a model: `model(clip.video[None], clip.audio[None], clip.fps)`."""

    video: Tensor  # (T, 3, H, W), uint8, upright
    audio: Tensor | None  # (2, N) in -1..1, with sample 0 at frame 0; None if the file has no audio
    fps: float
    sample_rate: int
    time: Tensor  # (T,), float64: the file's timestamps, in seconds


def read_clip(
    path: AnyPath,
    *,
    side: int | None = None,
    audio: AnyPath | None = None,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
) -> Clip:
    """Read a video, an image or a directory of frames as `predict` does, at a constant frame rate.

    Args:
        path: The file or directory.
        side: Maximum long side of the frames, in pixels. A model uses at most its `frame_size`.
        audio: An audio file that starts at the first frame.
        fps: Frame rate of a directory of frames.
        start: Skip the frames whose timestamp is before this time, in seconds.
        end: Skip the frames whose timestamp is at or after this time, in seconds.

    Returns:
        A named tuple of `video` (T, 3, H, W) uint8, `audio` (2, N) or None, `fps`, `sample_rate` and `time` (T,).

    Example:
        >>> clip = read_clip("clip.mp4", side=80, end=1)
        >>> clip.video.shape, clip.audio.shape
        (torch.Size([25, 3, 45, 80]), torch.Size([2, 16000]))
    """
    return decode_clip(Input(Path(path), "", None if audio is None else Path(audio), fps, start, end), side)


def decode_clip(item: Input, side: int | None) -> Clip:
    """Decode an input into tensors, and log its warnings.

    Args:
        item: The input, with its time range.
        side: Maximum long side of the frames, in pixels, or None for their own size.

    Returns:
        The clip, at a constant frame rate.
    """
    try:
        source = item.open()
        clip = _decode_source(source, side or max(source.shape))
    except InputError as error:
        raise InputError(f"{item.path}: {error}") from None
    for warning in source.warnings:
        log.warning("%s: %s", item.path, warning)
    return clip


def _decode_source(source: Source, long_side: int) -> Clip:
    shape = limit_long_side(source.shape, long_side)
    max_frames = MAX_BYTES // (3 * math.prod(shape))
    frames: list[Frame] = []
    for _, frames_by_index in ConstantFrameRate(source.fps).fill_gaps(source.read_frames(shape)):
        frames += frames_by_index.values()
        if max(len(frames), source.expected_frame_count or 0) > max_frames:
            raise InputError(f"the decoded clip exceeds {MAX_BYTES >> 30} GiB; pass side, start or end, or use predict")
    if not frames:
        raise source.make_empty_range_error()
    video = torch.from_numpy(np.stack([frame.image for frame in frames])).movedim(-1, 1)
    audio = None
    if source.audio:
        with closing(AudioReader(source.audio, source.add_warning)) as reader:
            samples = reader.read(round(frames[0].time * SAMPLE_RATE), round(len(frames) / source.fps * SAMPLE_RATE))
        audio = torch.from_numpy(samples)
    time = torch.tensor([frame.time for frame in frames], dtype=torch.float64)
    return Clip(video, audio, source.fps, SAMPLE_RATE, time)
