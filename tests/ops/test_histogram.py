import numpy as np
import torch

from avsal_torch.ops.histogram import compute_surprisal


def test_surprisal_of_integers_matches_ordinary_histogram():
    values = torch.randint(10, (3, 8, 9))
    expected = [-np.log(np.bincount(image.ravel())[image] / image.size) for image in values.numpy()]
    np.testing.assert_allclose(compute_surprisal(values.double(), 10), expected)
