"""How many frames a device processes at once, and retrying with fewer after it runs out of memory."""

import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from avsal_torch.utils.devices import get_free_memory

T = TypeVar("T")

OOM_ERRORS = (MemoryError, torch.OutOfMemoryError)

_CPU_WINDOW_LENGTH = 48  # enough frames to batch over, and few enough to stay in cache
_GPU_WINDOW_PIXELS = 768 * 640**2  # Each decoder holds one window in host memory.
_GPU_BYTES_PER_PIXEL = 64  # of a square frame, including the streams' intermediate tensors
_MIN_WINDOW_LENGTH = 16  # Each clip has its own state, so below this length fewer clips are batched instead.


class _BudgetReducedError(Exception):
    """Memory ran out, and the work may succeed within the budget that has been reduced since."""


@dataclass
class MemoryBudget:
    """The limits on the size of one batch. They change speed and memory use, never the maps.

    Args:
        device: Where the model runs.
        max_frames: How many frames fit in that device's memory.
        max_window_length: The most frames of one clip that are processed at once.
    """

    device: torch.device
    max_frames: int
    max_window_length: int

    @classmethod
    def from_device(
        cls, device: torch.device, frame_size: int, window_length: int | None = None, memory_fraction: float = 1.0
    ) -> "MemoryBudget":
        """Create the budget for the memory that is free now.

        Args:
            device: Where the model runs.
            frame_size: The frames' long side, in pixels.
            window_length: Overrides the device's default `max_window_length`.
            memory_fraction: The fraction of a GPU's free memory to use.
        """
        if (free_bytes := get_free_memory(device)) is None:
            return cls(device, sys.maxsize, window_length or _CPU_WINDOW_LENGTH)
        max_frames = int(memory_fraction * free_bytes) // (_GPU_BYTES_PER_PIXEL * frame_size**2)
        return cls(device, max(1, max_frames), window_length or max(1, _GPU_WINDOW_PIXELS // frame_size**2))

    @property
    def max_clips(self) -> int:
        """The most clips of a tensor batch that are processed together."""
        return max(1, self.max_frames // _MIN_WINDOW_LENGTH)

    @property
    def batch_frames(self) -> int:
        """How many frames of short files are collated into one batch."""
        return min(self.max_frames, self.max_window_length * (1 if self.device.type == "cpu" else 2))

    def get_window_length(self, clip_count: int = 1) -> int:
        """Return how many frames of each of `clip_count` clips are processed at once."""
        return max(1, min(self.max_window_length, self.max_frames // clip_count))

    @contextmanager
    def reduce_on_oom(self, frame_count: int) -> Iterator[None]:
        """If the block runs out of memory, limit `max_frames` to `frame_count // 2` and make `retry_after_oom` retry.

        If `frame_count` is 1, the out-of-memory error is raised instead.
        """
        try:
            yield
        except OOM_ERRORS as error:
            error.__traceback__ = None  # It references the tensors that filled the memory.
            if frame_count <= 1:
                raise
            self.max_frames = min(self.max_frames, frame_count // 2)
            raise _BudgetReducedError from None


def retry_after_oom(run: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
    """Yield from `run()`, and call it again each time that `MemoryBudget.reduce_on_oom` has reduced the budget."""
    while True:
        try:
            yield from run()
            return
        except _BudgetReducedError:
            continue


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    """Raise `torch.OutOfMemoryError` on every device. Except on CUDA, torch raises a plain `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if re.search("can't allocate memory|not enough memory|MPS backend out of memory", str(error)):
            raise torch.OutOfMemoryError(str(error)) from error.with_traceback(None)
        raise
