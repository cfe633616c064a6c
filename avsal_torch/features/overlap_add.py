"""Analysis of a long clip in half-overlapping segments, whose results are cross-faded."""

import math
from collections.abc import Callable, Hashable
from dataclasses import field

import torch
from torch import Tensor

from avsal_torch.features.keyframes import run_periodically
from avsal_torch.features.state import State
from avsal_torch.features.window import Window
from avsal_torch.ops.resampling import seconds_to_frames

Series = dict[str, Tensor]  # each (B, T, ...), by name

_LIVE_INTERVAL_S = 0.5
_LIVE_PHASE = 2 / 3  # Face detection has phase 0, and the appearance backbone 1/3.


class _OverlapAddState(State):
    buffered: list[Series] = field(default_factory=list)  # consecutive runs of frames whose result is not final
    tail: Tensor | None = None  # (B, 1, hop, ...): the second half of the latest segment's result


class _LiveState(State):
    past: list[Series] = field(default_factory=list)  # one for each recent frame
    latest: Tensor | None = None  # (B, 1, ...)


def run_overlap_add(
    window: Window, key: Hashable, analyse: Callable[..., Tensor], span_s: float, **series: Tensor
) -> Tensor | None:
    """Buffer per-frame series, and analyse each segment as soon as it is complete.

    Args:
        window: The frames that `series` belong to.
        key: Identifies the caller's state.
        analyse: Takes `fps`, `valid` and `series` for N segments, each (N, frames, ...). Returns (N, frames, ...).
        span_s: A segment's duration. A shorter clip is one segment; otherwise the last one is at least half as long.
        series: Each (B, T, ...).

    Returns:
        The results (B, frames, ...) that have become final, or None if there are none.
    """
    series["valid"], hop = window.valid, seconds_to_frames(span_s / 2, window.fps)
    if window.live:
        return _analyse_past(window, key, analyse, hop, series)
    state = window.get_state(key, _OverlapAddState)
    # An excerpt's segments must align with the whole clip's, so its first one is padded at the front.
    lead_in = window.first_processed_index % hop if state.tail is None else 0
    if not state.buffered:
        state.buffered = [{name: each.new_zeros(len(each), lead_in, *each.shape[2:]) for name, each in series.items()}]
    state.buffered.append(series)
    frame_count = sum(part["valid"].shape[1] for part in state.buffered)
    if frame_count <= 2 * hop and not window.last:
        return None
    buffered = _concatenate(state.buffered)
    segment_count = max(1, math.ceil(frame_count / hop) - (1 if window.last else 2))
    segments = {name: _split_segments(values, segment_count, hop) for name, values in buffered.items()}
    results = analyse(fps=window.fps, **{name: values.flatten(0, 1) for name, values in segments.items()})
    results = results.unflatten(0, (-1, segment_count))
    heads, tails = results[:, :, :hop], results[:, :, hop:]
    if segment_count > 1 or state.tail is not None:
        first_tail = heads[:, :1] if state.tail is None else state.tail
        previous_tails = torch.cat([first_tail, tails[:, :-1]], 1) if segment_count > 1 else first_tail
        ramp = torch.arange(hop, device=heads.device, dtype=heads.dtype) / hop
        # A clip of the batch that ended within the previous segment keeps that segment's result.
        weight = torch.sin(ramp * torch.pi / 2).square() * segments["valid"][:, :, hop, None]
        heads = torch.lerp(previous_tails, heads, weight.view(*weight.shape, *[1] * (heads.ndim - 3)))
    state.tail = tails[:, -1:]
    state.buffered = [{name: values[:, segment_count * hop :] for name, values in buffered.items()}]
    final = torch.cat([heads.flatten(1, 2), tails[:, -1]], 1)[:, :frame_count] if window.last else heads.flatten(1, 2)
    return final[:, lead_in:]


def _concatenate(parts: list[Series]) -> Series:
    return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}


def _split_segments(series: Tensor, segment_count: int, hop: int) -> Tensor:
    """Return the first segments (B, segment_count, frames, ...). Among several, a short one is zero-padded."""
    if segment_count == 1:
        return series[:, None, : 2 * hop]
    padding = max(0, (segment_count + 1) * hop - series.shape[1])
    series = torch.cat([series, series.new_zeros(len(series), padding, *series.shape[2:])], 1)
    return series.unfold(1, 2 * hop, hop)[:, :segment_count].movedim(-1, 2)


def _analyse_past(
    window: Window, key: Hashable, analyse: Callable[..., Tensor], frame_count: int, frame: Series
) -> Tensor | None:
    """Return the last frame of the latest analysis of the past `frame_count` frames, which runs periodically."""
    state = window.get_state(key, _LiveState)
    state.past = [*state.past, frame][-frame_count:]

    def compute(**segment: Tensor) -> Tensor:
        return analyse(fps=window.fps, **segment)[:, -1:].clone()

    result = run_periodically(window, key, _LIVE_INTERVAL_S, _LIVE_PHASE, lambda: _concatenate(state.past), compute)
    state.latest = state.latest if result is None else result
    return state.latest
