"""The interface of opened inputs, and the frames that they yield."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avsal_torch.errors import InputError
from avsal_torch.ops.geometry import Shape

MAX_PIXELS = 16384 * 16384 // 2
TIME_TOLERANCE_S = 1e-6  # floating-point error allowed when comparing timestamps
TIME_ROUNDING_S = 1e-4  # precision of the times in the viewer and in tables


class Frame(NamedTuple):
    """A decoded frame with its timestamp."""

    time: float  # the file's timestamp, in seconds
    image: np.ndarray  # (H, W, 3) uint8 RGB, upright


class AudioSource(NamedTuple):
    """The file that contains a source's audio."""

    path: Path
    start_time: float | None  # on the video timeline; None if the audio's timestamps are already on it


@dataclass
class Source:
    """An opened video, directory of frames or image.

    Attributes:
        path: The file or directory.
        shape: Display height and width: upright, with square pixels.
        fps: The nominal frame rate.
        first_timestamp: Timestamp of the file's first frame, in seconds.
        expected_frame_count: Frame count according to the header, or None. It is an estimate; headers can be wrong.
        audio: The audio, or None.
        start: Start of the time range to read, in seconds.
        end: End of that range, exclusive.
        is_image: Whether this is a single image.
        is_cpu_saturated: Whether the model occupies all cores during decoding.
        decoder_device: A device, such as cuda:0, whose hardware decoder may be used.
        warnings: Warnings for the user.
    """

    path: Path
    shape: Shape
    fps: float
    first_timestamp: float
    expected_frame_count: int | None
    audio: AudioSource | None = None
    start: float = -math.inf
    end: float = math.inf
    is_image: bool = False
    is_cpu_saturated: bool = False
    decoder_device: str = ""
    warnings: list[str] = field(default_factory=list)

    def read_frames(self, shape: Shape) -> Generator[Frame, None, None]:
        """Decode the frames in the time range.

        Args:
            shape: Output height and width.

        Yields:
            The resized frames, with strictly increasing timestamps.
        """
        raise NotImplementedError

    def read_frames_for_encoding(self, shape: Shape) -> Generator[tuple[float, Any], None, None]:
        """Decode the frames in the time range for `media.writer`, avoiding a round trip through RGB where possible.

        Args:
            shape: Output height and width.

        Yields:
            Pairs of a timestamp and either a uint8 RGB array (H, W, 3) or a YUV `av.VideoFrame`.
        """
        return self.read_frames(shape)

    def read_frame_at(self, time: float, shape: Shape) -> np.ndarray:
        """Decode the first frame at or after a time.

        Args:
            time: The timestamp, in seconds.
            shape: Output height and width.

        Returns:
            The frame, (H, W, 3) uint8 RGB.
        """
        with closing(replace(self, start=time - TIME_ROUNDING_S).read_frames(shape)) as frames:
            return next(frames).image

    def list_times_before(self, end_time: float) -> list[float]:
        """List frame timestamps from the beginning of the file, ignoring `start`.

        Args:
            end_time: Exclusive upper bound, in seconds.

        Returns:
            The timestamps, in increasing order.
        """
        return [frame.time for frame in replace(self, start=-math.inf, end=end_time).read_frames((2, 2))]

    def list_timestamps(self) -> np.ndarray:
        """Return the timestamps (T,) of all the file's frames, in seconds. Raise `InputError` if it has none."""
        if not (times := [0.0] if self.is_image else self.list_times_before(math.inf)):
            raise self.make_empty_range_error()
        return np.array(times)

    def is_in_range(self, time: float) -> bool:
        """Return whether `start <= time < end`, within `TIME_TOLERANCE_S`."""
        return self.start - TIME_TOLERANCE_S <= time < self.end - TIME_TOLERANCE_S

    def make_empty_range_error(self) -> InputError:
        """Return the error for a time range that contains no frame."""
        return InputError(f"no frame lies in the requested range; the first frame is at {self.first_timestamp:.2f} s")

    def add_warning(self, text: str) -> None:
        """Append the warning `text` to `warnings`, unless it is already there."""
        if text not in self.warnings:
            self.warnings.append(text)


def check_frame_size(height: int, width: int) -> None:
    """Raise `InputError` if a frame is empty or has more than `MAX_PIXELS` pixels."""
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"the frame size is {width}x{height}; the limit is {MAX_PIXELS // 10**6} million pixels")
