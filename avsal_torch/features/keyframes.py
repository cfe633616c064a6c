"""Costly features that are computed only on keyframes. In live mode they run in the background, with a fixed delay."""

from collections.abc import Callable, Hashable
from dataclasses import field
from functools import partial

import torch
from torch import Tensor

from avsal_torch.features.state import State
from avsal_torch.features.window import Window
from avsal_torch.ops.resampling import seconds_to_frames

_CPU_BATCH_SIZE = 4  # keyframes, to stay in cache
_LIVE_DELAY_S = 0.13  # fixed, so that live maps do not depend on the machine's speed


class _PeriodicState(State):
    inputs: dict[str, Tensor] = field(default_factory=dict)  # of the computation whose result is not yet due


def run_on_keyframes(
    window: Window, key: Hashable, interval_s: float, compute: Callable[[Tensor], Tensor], phase: float = 0
) -> tuple[Tensor, Tensor | None]:
    """Apply `compute` to the keyframes, which are one frame per interval and the first frame of each shot.

    Args:
        window: The frames.
        key: Identifies the caller's state.
        interval_s: The time between regular keyframes.
        compute: Maps frames (N, 3, H, W) to results (N, ...).
        phase: As for `run_periodically`, in live mode.

    Returns:
        Whether each frame (B, T) is a keyframe, and their results (N, ...), or None if there are none.
    """
    if window.live:
        result = run_periodically(
            window, key, interval_s, phase, lambda: {"frames": window.video[0].clone()}, lambda frames: compute(frames)
        )
        return window.valid & (result is not None), result
    is_keyframe = (window.cuts | (window.index % seconds_to_frames(interval_s, window.fps) == 0)) & window.valid
    keyframes = window.compute_once(("keyframes", interval_s), lambda: _select_frames(window.video, is_keyframe))
    if not len(keyframes):
        return is_keyframe, None
    if not keyframes.is_cpu:
        return is_keyframe, compute(keyframes)
    return is_keyframe, torch.cat([compute(part) for part in keyframes.split(_CPU_BATCH_SIZE)])


def propagate_keyframe_state(
    window: Window,
    interval_s: float,
    is_keyframe: Tensor,
    keyframe_values: Tensor,
    previous: Tensor,
    step: Callable[[Tensor], Tensor],
) -> Tensor:
    """Run a recurrence that is reset on each keyframe. Each pass advances all keyframe intervals by one frame.

    Args:
        window: The frames.
        interval_s: The time between regular keyframes.
        is_keyframe: (B, T).
        keyframe_values: (B, T, ...): the values on the keyframes.
        previous: (B, 1, ...): the value in the frame before this window.
        step: Maps each frame's previous value (B, T, ...) to its own.

    Returns:
        Each frame's value (B, T, ...).
    """
    values, is_keyframe = keyframe_values, is_keyframe.view(*is_keyframe.shape, *[1] * (keyframe_values.ndim - 2))
    for _ in range(min(seconds_to_frames(interval_s, window.fps) - 1, is_keyframe.shape[1])):
        values = torch.where(is_keyframe, keyframe_values, step(torch.cat([previous, values[:, :-1]], 1)))
    return values


def run_periodically(
    window: Window,
    key: Hashable,
    interval_s: float,
    phase: float,
    get_inputs: Callable[[], dict[str, Tensor]],
    compute: Callable[..., Tensor],
) -> Tensor | None:
    """Start `compute` once per interval of a live clip, and return its result a fixed delay later.

    At a cut, it runs at once.

    Args:
        window: One live frame.
        key: Identifies the caller's state.
        interval_s: The time between two runs.
        phase: The fraction of the interval after which a run starts, so that different callers alternate.
        get_inputs: Returns the keyword arguments of `compute`.
        compute: It may run in another thread.

    Returns:
        The result that is due in this frame, if any.
    """
    state, interval = window.get_state(key, _PeriodicState), seconds_to_frames(interval_s, window.fps)
    if window.cuts.any():
        state.inputs = {}
        return compute(**get_inputs())
    elapsed = (window.start - int(phase * interval)) % interval
    if elapsed == 0:
        state.inputs = get_inputs()
        if window.executor:
            window.executor.submit(state, partial(compute, **state.inputs))
    if not state.inputs or elapsed != min(seconds_to_frames(_LIVE_DELAY_S, window.fps, 0), interval - 1):
        return None
    task, state.inputs = partial(compute, **state.inputs), {}
    return window.executor.collect(state, task) if window.executor else task()


def _select_frames(video: Tensor, mask: Tensor) -> Tensor:
    """Return `video[mask]`. This is several times faster for channels-last frames, as files give."""
    frames = video.flatten(0, 1).movedim(1, -1)
    return frames.index_select(0, mask.flatten().nonzero()[:, 0]).movedim(-1, 1)
