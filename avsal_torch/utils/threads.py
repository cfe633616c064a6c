"""Thread pools and prefetching that control torch's own thread count."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch

T = TypeVar("T")

CORES_PER_CLIP = 4  # On a CPU, one clip's decoding and streams keep about this many cores busy.


@contextmanager
def create_thread_pool(worker_count: int, torch_threads: int = 1) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool in which each worker lets torch use `torch_threads`. On exit, pending tasks are cancelled.

    Operations on small maps are too short to parallelize, and torch's idle threads spin on the cores that decoding
    needs. Running whole tasks in parallel keeps every core at useful work.
    """
    torch.get_num_threads()  # This initializes the calling thread's count before any worker sets its own.
    pool = ThreadPoolExecutor(worker_count, initializer=_set_thread_count, initargs=(torch_threads,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        _set_thread_count(torch.get_num_threads())  # New threads inherit the count that any thread set last.


def prefetch(items: Generator[T, None, None], depth: int = 1, torch_threads: int = 1) -> Generator[T, None, None]:
    """Yield `items`, none of which may be None. A thread computes up to `depth` in advance, in inference mode."""
    try:
        with create_thread_pool(1, torch_threads) as worker:
            futures = deque(worker.submit(call_in_inference_mode, next, items, None) for _ in range(depth))
            while (item := futures.popleft().result()) is not None:
                futures.append(worker.submit(call_in_inference_mode, next, items, None))
                yield item
    finally:
        with suppress(ValueError):  # After a second Ctrl-C, another thread may still be running the generator.
            items.close()


def split_on_cpu(batch: torch.Tensor, chunk_size: int) -> tuple[torch.Tensor, ...]:
    """Split `batch` (N, ...) into chunks of `chunk_size`, which stay in cache. On other devices it is one chunk."""
    return batch.split(chunk_size if batch.is_cpu else len(batch))


def map_over_cores(function: Callable[[torch.Tensor], T], chunks: Sequence[torch.Tensor]) -> list[T]:
    """Return `function` of each chunk. For inference on a CPU, enough chunks run in parallel, one per core."""
    core_count = torch.get_num_threads()
    if not (torch.is_inference_mode_enabled() and chunks[0].is_cpu and 1 < core_count <= len(chunks)):
        return [function(chunk) for chunk in chunks]
    with create_thread_pool(core_count) as pool:
        return list(pool.map(partial(call_in_inference_mode, function), chunks))


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Let torch use `thread_count` threads within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def call_in_inference_mode(function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)`, computed in inference mode, which each thread has to enter itself."""
    with torch.inference_mode():
        return function(*arguments)


def _set_thread_count(thread_count: int) -> None:
    torch.get_num_threads()  # A thread's first call resets its count to the process's, so it must come first.
    torch.set_num_threads(thread_count)
