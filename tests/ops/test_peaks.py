import numpy as np
import torch

from avsal_torch import attention_points


def test_attention_points_returns_highest_peaks_with_one_per_cell():
    maps = torch.zeros(40, 80)
    maps[5, 5], maps[7, 8], maps[25, 65], maps[30, 29], maps[30, 30] = 0.9, 0.8, 1.0, 0.4, 0.5
    expected = [[65.5 / 80, 25.5 / 40, 1], [5.5 / 80, 5.5 / 40, 0.9], [30.5 / 80, 30.5 / 40, 0.5], [np.nan] * 3]
    np.testing.assert_allclose(attention_points(maps, 4, cell=1 / 8), expected, rtol=1e-6)
