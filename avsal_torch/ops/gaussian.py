"""Rendering 2D Gaussians."""

import torch
from torch import Tensor

from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.tensor_cache import cache_tensor

MAX_SQUARED_DISTANCE = 50  # in squared sigmas; larger distances lead to denormal numbers, which are slow on a CPU

_CENTRE_PRIOR_FLOOR = 0.03
_MIN_SIGMA = 1e-4  # Padding entries have a sigma of zero.


@cache_tensor
def get_pixel_centres(size: int) -> Tensor:
    """Return the normalized coordinates of the pixel centres along one axis. Call it with `like` first.

    Args:
        size: Number of pixels.

    Returns:
        (size,), in 0..1.
    """
    return (torch.arange(size, dtype=torch.float64) + 0.5) / size


def render_log_centre_gaussian(shape: Shape, like: Tensor, sigma: float) -> Tensor:
    """Render the logarithm of a Gaussian of amplitude 1 at the centre of the map.

    Args:
        shape: (H, W).
        like: Gives the device and dtype.
        sigma: As a fraction of the width along x, and of the height along y.

    Returns:
        (H, W).
    """
    y, x = (get_pixel_centres(like, size) - 0.5 for size in shape)
    return (x**2 + y[:, None] ** 2) * (-0.5 / sigma**2)


def render_centre_prior(shape: Shape, like: Tensor, sigma: float = 1 / 6) -> Tensor:
    """Render a central Gaussian plus a small constant.

    The constant changes neither NSS nor AUC. It makes the map a plausible density, since some gaze reaches the edges.

    Args:
        shape: (H, W).
        like: Gives the device and dtype.
        sigma: As a fraction of the width along x, and of the height along y.

    Returns:
        (H, W), in 0..1.
    """
    return _CENTRE_PRIOR_FLOOR + (1 - _CENTRE_PRIOR_FLOOR) * render_log_centre_gaussian(shape, like, sigma).exp()


def render_gaussians(centres: Tensor, sigmas: Tensor, amplitudes: Tensor, shape: Shape) -> Tensor:
    """Render the sum of K axis-aligned Gaussians.

    Args:
        centres: (..., K, 2): x and y, as fractions of the width and the height.
        sigmas: (..., K, 2), in the same units.
        amplitudes: (..., K).
        shape: (H, W).

    Returns:
        (..., H, W).
    """

    def compute_profile(axis: int, size: int) -> Tensor:
        offsets = get_pixel_centres(centres, size) - centres[..., axis, None]
        distance = offsets / sigmas[..., axis, None].clamp_min(_MIN_SIGMA)
        return torch.exp(-0.5 * distance.square().clamp_max(MAX_SQUARED_DISTANCE))

    return (compute_profile(1, shape[0]) * amplitudes[..., None]).mT @ compute_profile(0, shape[1])
