"""Computing a live frame's costly features in a thread, ahead of the frame that needs them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from avsal_torch.features.state import State
from avsal_torch.utils.threads import call_in_inference_mode


class BackgroundExecutor:
    """A cache of results that are computed in advance. It only saves time: the inputs are in the clip's state."""

    def __init__(self) -> None:
        self._futures: WeakKeyDictionary[State, Future[Tensor]] = WeakKeyDictionary()

    def submit(self, owner: State, compute: Callable[[], Tensor]) -> None:
        """Start `compute` in the background, in place of any earlier task of `owner`."""
        self._futures[owner] = self._pool.submit(call_in_inference_mode, compute)

    def collect(self, owner: State, compute: Callable[[], Tensor]) -> Tensor:
        """Wait for the task of `owner` and return its result. Without one, call `compute` now."""
        return future.result() if (future := self._futures.pop(owner, None)) else compute()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
