"""Random maps and fixations for the tests of the metrics."""

import numpy as np
import torch
from scipy import ndimage

from avsal_torch.metrics.functional import Comparison, Target

SHAPE = (30, 40)


def generate_frames(seed, level_count=None):
    """Return four smooth maps, 1 to 40 fixations drawn from each, and negatives. `level_count` quantizes the maps."""
    rng = np.random.default_rng(seed)
    maps = ndimage.gaussian_filter(rng.random((4, *SHAPE)) ** 8, (0, 2, 2))
    maps = np.ceil(maps / maps.max() * level_count) if level_count else maps
    counts = [
        rng.multinomial(fixation_count, saliency.ravel() ** 3 / (saliency**3).sum())
        for fixation_count, saliency in zip((1, 5, 20, 40), maps, strict=True)
    ]
    return maps, np.reshape(counts, maps.shape), rng.poisson(0.3, SHAPE)


def compute_scores(metric, maps, counts, negatives=None):
    target = Target.from_counts(torch.as_tensor(counts), None if negatives is None else torch.as_tensor(negatives))
    return Comparison(torch.as_tensor(maps), target).score(metric)
