import numpy as np
import pandas as pd
import torch

from avsal_torch.gaze.stimulus import Gaze
from avsal_torch.metrics.scorer import HUMANS, score_frames
from avsal_torch.model import Output
from tests.metrics.samples import compute_scores


def test_blocks_cover_requested_frames_and_match_scores_of_one_batch():
    shape, frame_count, rng = (300, 400), 8, np.random.default_rng(0)  # A block holds three frames of this shape.
    frame, observer = np.arange(frame_count).repeat(2), np.tile([0, 1], frame_count)
    x, y = rng.random((2, len(frame)))
    gaze = Gaze(frame, x, y, observer, np.arange(len(frame)), pd.DataFrame())
    maps, counts = torch.rand(frame_count, *shape), np.zeros((frame_count, *shape))
    np.add.at(counts, (frame, (y * shape[0]).astype(int), (x * shape[1]).astype(int)), 1)
    readers, frames = {"random": lambda indices: Output(maps[indices], {})}, np.array([0, 2, 3, 6, 7])

    blocks = list(score_frames(readers, gaze, frames, shape, ["nss"], include_humans=True))

    expected_blocks = [(name, indices) for indices in ([0, 2, 3], [6, 7]) for name in ("random", HUMANS)]
    assert [(block.name, block.frames.tolist()) for block in blocks] == expected_blocks
    scores = np.concatenate([block.scores[:, 0] for block in blocks if block.name == "random"])
    np.testing.assert_allclose(scores, compute_scores("nss", maps[frames], counts[frames]))
    assert not list(score_frames(readers, gaze, frames[:0], shape, ["nss"]))
