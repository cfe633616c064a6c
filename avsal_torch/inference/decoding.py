"""The engine's first stage: decoding several files at once, a window at a time."""

import math
from collections import deque
from collections.abc import Generator, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from avsal_torch.features.window import Window
from avsal_torch.inference.jobs import INPUT_ERRORS, InferenceJob, describe_error
from avsal_torch.utils.memory_budget import MemoryBudget
from avsal_torch.utils.threads import create_thread_pool

_KEYFRAME_COST = 5  # in frames: every clip starts with a keyframe, which takes the memory of several other frames
_FIRST_WINDOW_FRACTION = 1 / 4  # The first window is shorter, so that a CPU starts to compute sooner.
# Results that finish before an earlier file are buffered to keep their order. This limits that, in windows per thread.
_MAX_REORDER_WINDOWS = 2


class DecodedWindow(NamedTuple):
    """The next window of one job."""

    job: InferenceJob
    window: Window | None  # None if the job ends without more frames: it was skipped, failed, or was cancelled
    error: str  # why decoding failed, if it did
    group: Hashable  # Jobs can share a batch only if this is equal.
    cost_at_open: int  # the `finished_cost` when the job was opened
    finished_cost: int  # the total `get_frame_cost` of the last windows of all the jobs that have been decoded


@dataclass(eq=False)
class _Decoder:
    """One job's decoding. Only one thread uses it at a time."""

    job: InferenceJob
    cost_at_open: int
    windows: Generator[Window, None, None] | None = None
    group: Hashable = None
    error: str = ""
    next_window: Future[Window | None] = field(init=False)

    def read(self, budget: MemoryBudget) -> Window | None:
        window = None
        try:
            if self.windows is None and (reader := self.job.open_reader(budget)):
                if self.job.index == 0 and budget.device.type == "cpu":
                    reader.first_window_length = math.ceil(_FIRST_WINDOW_FRACTION * reader.window_length)
                self.windows = reader.iterate_windows()
                self.group = self.job.stream_names, self.job.model.get_map_shape(reader.source.shape)
            if self.windows is not None and not self.job.cancelled.is_set():
                window = next(self.windows)
        except INPUT_ERRORS as error:
            self.error = describe_error(error)
        if window is None or window.last:
            self.close()
        return window

    def close(self) -> None:
        if self.windows is not None:
            self.windows.close()


def decode(
    jobs: Iterator[InferenceJob], budget: MemoryBudget, thread_count: int
) -> Generator[DecodedWindow, None, None]:
    """Decode up to `thread_count` jobs at once, and yield their windows in rotation.

    The order depends only on the jobs, never on timing. Each job's last item has no window, or its `last` one.
    """
    decoders: deque[_Decoder] = deque()
    finished_cost, max_reorder_cost = 0, _MAX_REORDER_WINDOWS * thread_count * budget.max_window_length

    def may_open_job() -> bool:
        return len(decoders) < thread_count and all(
            finished_cost - each.cost_at_open <= max_reorder_cost for each in decoders
        )

    try:
        with create_thread_pool(thread_count) as pool:
            while True:
                while may_open_job() and (job := next(jobs, None)):
                    decoders.append(decoder := _Decoder(job, finished_cost))
                    decoder.next_window = pool.submit(decoder.read, budget)
                if not decoders:
                    return
                decoder = decoders[0]
                window, error = decoder.next_window.result(), decoder.error
                if window is None or window.last:
                    decoders.popleft()
                    finished_cost += get_frame_cost(window)
                else:
                    decoders.rotate(-1)
                    decoder.next_window = pool.submit(decoder.read, budget)
                yield DecodedWindow(decoder.job, window, error, decoder.group, decoder.cost_at_open, finished_cost)
    finally:
        for decoder in decoders:
            decoder.close()


def get_frame_cost(window: Window | None) -> int:
    """Return the memory that a clip of this one `window` takes in a batch, in frames."""
    return _KEYFRAME_COST + (0 if window is None else window.valid.shape[1])
