import numpy as np
import pytest
import torch

from avsal_torch.ops.autoregression import compute_ar_residual
from tests.images import load_portrait


def compute_residual_with_lstsq(image, patch_size, ridge):
    radius = patch_size // 2
    padded = np.pad(image, radius + 1, "edge")

    def get_neighbours(y, x):
        return np.delete(padded[y - 1 : y + 2, x - 1 : x + 2].ravel(), 4)

    residual = np.zeros_like(image)
    for row, column in np.ndindex(image.shape):
        y, x = row + radius + 1, column + radius + 1
        positions = [(y + dy - radius, x + dx - radius) for dy, dx in np.ndindex(patch_size, patch_size)]
        design = np.vstack([[get_neighbours(*position) for position in positions], patch_size * ridge**0.5 * np.eye(8)])
        target = np.r_[[padded[position] for position in positions], np.zeros(8)]
        residual[row, column] = padded[y, x] - get_neighbours(y, x) @ np.linalg.lstsq(design, target)[0]
    return residual


@pytest.mark.parametrize("solver", ["elimination", "linalg"])
@pytest.mark.parametrize("patch_size", [3, 5, 7])
def test_residual_matches_per_pixel_least_squares(solver, patch_size):
    image = load_portrait(20)[0, :14].double()
    expected = compute_residual_with_lstsq(image.numpy(), patch_size, 1e-4)
    np.testing.assert_allclose(compute_ar_residual(image, patch_size, 1e-4, solver), expected, atol=1e-10)
    np.testing.assert_allclose(compute_ar_residual(image.float(), patch_size, 1e-4, solver), expected, atol=0.1 / 255)


def test_solvers_agree_across_multiple_blocks():
    images = torch.rand(2, 15, 3, 30, 40, dtype=torch.float64)
    torch.testing.assert_close(compute_ar_residual(images), compute_ar_residual(images, solver="linalg"))


@pytest.mark.parametrize("level", [0, 0.3, 1])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (12, 12)])
def test_residual_is_zero_for_constant_images(level, shape):
    assert compute_ar_residual(torch.full(shape, float(level))).abs().max() < 1e-4
