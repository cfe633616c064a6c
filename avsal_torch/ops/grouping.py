"""Border ownership and grouping, from Russell, Mihalas, von der Heydt, Niebur and Etienne-Cummings (2014)."""

import torch
from torch import Tensor

from avsal_torch.ops.early_vision import ORIENTATIONS
from avsal_torch.ops.filters import convolve_fft

# In pixels, from Russell's released code.
_RING_RADIUS, _VON_MISES_KERNEL_RADIUS = 2, 6
_CENTRE_SURROUND_SIGMAS, _CENTRE_SURROUND_KERNEL_RADIUS = (0.9, 2.7), 9


def make_centre_surround_kernel() -> Tensor:
    """Return a centre-surround kernel (1, 1, 19, 19): the difference of two Gaussians that each sum to 1."""
    radius = _CENTRE_SURROUND_KERNEL_RADIUS
    squares = torch.arange(-radius, radius + 1, dtype=torch.float64).square()
    centre, surround = (torch.exp(-(squares + squares[:, None]) / (2 * sigma**2)) for sigma in _CENTRE_SURROUND_SIGMAS)
    return (centre / centre.sum() - surround / surround.sum())[None, None]


def compute_ownership_modulation(contrast: Tensor) -> Tensor:
    """Compute the modulation of border-ownership cells by the objects on either side of an edge.

    An object on the left excites the cell, and an object of the opposite polarity on the right inhibits it.

    Args:
        contrast: Centre-surround response (N, H, W), positive on light objects and negative on dark ones.

    Returns:
        (N, 8, H, W): the four orientations for a light object on the left, then for a dark one.
    """
    return convolve_fft(torch.stack([contrast, -contrast], 1).relu_(), _make_modulation_kernels, "constant")


def compute_border_ownership(edges: Tensor, modulation: Tensor) -> Tensor:
    """Compute the signed border ownership of each edge.

    Args:
        edges: Edge strength (N, 4, H, W) at each orientation.
        modulation: (N, 8, H, W), from `compute_ownership_modulation`.

    Returns:
        (N, 4, H, W): the left cell's activity minus the right cell's.
    """
    # For a modulation d, the left cell's gain is relu(1 + d) and the right's relu(1 - d). They differ by d + clamp(d).
    light, dark = modulation.clamp(-1, 1).add_(modulation).chunk(2, 1)
    return edges * (light + dark)


def compute_grouping_activity(border_ownership: Tensor) -> Tensor:
    """Compute the activity of grouping cells. At each pixel, the strongest orientation votes for the owning side.

    Args:
        border_ownership: (N, 4, H, W), from `compute_border_ownership`.

    Returns:
        Non-negative (N, H, W).
    """
    strength = border_ownership.detach().abs()
    is_winner = strength.sub_(strength.amax(1, keepdim=True)).sign_().add_(1)  # A float mask is faster than a bool one.
    winner = border_ownership * is_winner
    return convolve_fft(torch.cat([winner, -winner], 1).relu_(), _make_grouping_kernels, "constant")[:, 0].relu()


def _make_von_mises_kernels() -> Tensor:
    """Return kernels (8, 13, 13) that cover one side of an edge: the left of each orientation, then the right."""
    offsets = torch.arange(-_VON_MISES_KERNEL_RADIUS, _VON_MISES_KERNEL_RADIUS + 1, dtype=torch.float64)
    x, y = offsets, -offsets[:, None]
    radius = torch.hypot(x, y)
    angles = torch.arange(2 * ORIENTATIONS, dtype=torch.float64)[:, None, None] * torch.pi / ORIENTATIONS + torch.pi / 2
    cosine = (x * angles.cos() + y * angles.sin()) / radius.clamp_min(1)
    kernels = torch.exp(_RING_RADIUS * cosine) / torch.special.i0(radius - _RING_RADIUS)
    return kernels / kernels.amax((1, 2), keepdim=True)


def _make_modulation_kernels() -> Tensor:
    """Return kernels (8, 2, 13, 13) from light and dark contrast to the eight ownership modulation channels."""
    left, right = _make_von_mises_kernels().chunk(2)
    return torch.cat([torch.stack([left, -right], 1), torch.stack([-right, left], 1)])


def _make_grouping_kernels() -> Tensor:
    return _make_von_mises_kernels().flip(1, 2)[None]
