"""State that a `Window` carries to the next window."""

import pytest
import torch

from avsal_torch.streams import Window


@pytest.mark.parametrize("lag", [0, 1, 3, 9])
def test_delayed_returns_frames_from_earlier_windows(lag):
    series, state, outputs = torch.arange(7.0)[None], {}, []
    for chunk in series.split([2, 1, 4], 1):
        window = Window.of(torch.zeros(1, chunk.shape[1], 3, 2, 2))
        window.memory = state
        outputs.append(window.delayed("key", chunk, lag))
    assert torch.cat(outputs, 1)[0].tolist() == [max(0, index - lag) for index in range(7)]
    assert [history.frames.shape for history in state.values()] == [(1, lag)]


def test_calls_that_share_a_key_keep_separate_state():
    series, state, outputs = torch.arange(9.0)[None], {}, []
    for chunk in series.split([3, 2, 4], 1):
        window = Window.of(torch.zeros(1, chunk.shape[1], 3, 2, 2))
        window.memory = state
        calls = [(chunk, 1), (chunk, 2), (-chunk, 2)]
        outputs.append(torch.cat([window.delayed("key", values, lag) for values, lag in calls]))
    expected = [[sign * max(0, index - lag) for index in range(9)] for sign, lag in ((1, 1), (1, 2), (-1, 2))]
    assert torch.cat(outputs, 1).tolist() == expected
