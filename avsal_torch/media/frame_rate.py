"""Conversion of variable-frame-rate video to a constant frame rate, so that models see it as it is displayed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from avsal_torch.media.source import Frame

_MAX_JITTER_FRAMES = 0.75  # A timestamp this close to the next index is assigned to it.


@dataclass
class ConstantFrameRate:
    """Assign constant-frame-rate indices to the consecutive frames of one clip.

    Args:
        fps: The output frame rate.
        max_gap_s: A longer gap between two frames is shortened to this duration, in seconds.
    """

    fps: float
    max_gap_s: float = 1e9
    current_index: int = 0  # index of the latest frame
    _current_time: float | None = None  # nominal time of that index

    def assign_index(self, time: float) -> int:
        """Assign an index to the next frame.

        Args:
            time: The frame's timestamp, in seconds.

        Returns:
            The index. It equals the previous frame's index if the two frames are too close in time.
        """
        if self._current_time is None:
            self._current_time = time
            return self.current_index
        elapsed_frames = (time - self._current_time) * self.fps
        step = 1 if abs(elapsed_frames - 1) < _MAX_JITTER_FRAMES else max(0, round(elapsed_frames))
        self._current_time += step / self.fps
        self.current_index += min(step, max(1, round(self.max_gap_s * self.fps)))
        return self.current_index

    def fill_gaps(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, dict[int, Frame]]]:
        """Resample frames, filling each gap with repeats of the frame before it.

        Args:
            frames: Frames with increasing timestamps.

        Yields:
            Each input frame, with the output frames that it completes, by index: the repeats of the previous frame,
            then the frame itself. The dict is empty if the frame has the same index as the previous one.
        """
        previous, previous_index = None, -1
        for frame in frames:
            index, frames_by_index = self.assign_index(frame.time), {}
            if previous is not None:
                frames_by_index = {
                    previous_index + offset: Frame(previous.time + offset / self.fps, previous.image)
                    for offset in range(1, index - previous_index)
                }
            if index > previous_index:
                frames_by_index[index] = frame
            yield frame, frames_by_index
            previous, previous_index = frame, index
