"""Colour opponency, Gabor filters and the normalization operator N() of Itti, Koch and Niebur (1998)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.ops.normalization import SPATIAL_DIMS

ORIENTATIONS = 4  # 0, 45, 90 and 135 degrees

_RELATIVE_THRESHOLD = 0.1  # Itti et al. ignore the hue of pixels, and local maxima, below this fraction of the maximum.


def compute_colour_opponency(images: Tensor) -> Tensor:
    """Compute the red-green and blue-yellow opponent channels.

    Args:
        images: RGB (..., 3, H, W).

    Returns:
        (..., 2, H, W): red minus green, then blue minus yellow.
    """
    red, green, blue = images.unbind(-3)
    r, g, b = ((red - (green + blue) / 2).relu(), (green - (red + blue) / 2).relu(), (blue - (red + green) / 2).relu())
    yellow = (torch.minimum(red, green) - blue).relu()
    return torch.stack([r - g, b - yellow], -3)


def compute_hue_opponency(images: Tensor) -> Tensor:
    """Divide `compute_colour_opponency` by the intensity.

    Args:
        images: RGB (..., 3, H, W).

    Returns:
        (..., 2, H, W). It is zero where the intensity is below a tenth of the image's maximum.
    """
    intensity = images.mean(-3, keepdim=True)
    is_bright = intensity > _RELATIVE_THRESHOLD * intensity.amax(SPATIAL_DIMS, keepdim=True)
    return compute_colour_opponency(images) * is_bright / intensity.clamp_min(1e-3)


def make_gabor_kernels(wavelength: float, sigma: float, aspect: float, radius: int) -> Tensor:
    """Make zero-mean Gabor kernels.

    Args:
        wavelength: Of the carrier, in pixels.
        sigma: Of the envelope across the stripes, in pixels.
        aspect: Ratio of `sigma` to the envelope's sigma along the stripes.
        radius: The kernel size is n = 2 * radius + 1.

    Returns:
        Float64 (2, ORIENTATIONS, n, n) on the CPU: even, then odd phase. The orientations run anticlockwise.
    """
    offsets = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")
    angles = torch.arange(ORIENTATIONS, dtype=torch.float64, device="cpu")[:, None, None] * torch.pi / ORIENTATIONS
    x, y = offsets, -offsets[:, None]
    parallel, normal = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    envelope = torch.exp(-(normal**2 + (aspect * parallel) ** 2) / (2 * sigma**2))
    phase = 2 * torch.pi * normal / wavelength
    kernels = envelope * torch.stack([phase.cos(), phase.sin()])
    return kernels - kernels.mean(SPATIAL_DIMS, keepdim=True)


def compute_itti_weight(maps: Tensor, floor: float = 1e-3) -> Tensor:
    """Compute the factor by which N() multiplies each map.

    N() scales a map to 0..1 and then by (1 - m)^2, where m is the mean of its local maxima above 0.1, or 0 if
    there is only one. A map with one peak is promoted, and a map with many equal peaks is suppressed.

    Args:
        maps: Non-negative (..., H, W).
        floor: Lower bound on the maximum by which a map is divided.

    Returns:
        (..., 1, 1).
    """
    maximum = maps.amax(SPATIAL_DIMS, keepdim=True).clamp_min(floor)
    values = maps.detach()
    padded = F.pad(values, [1] * 4, value=-1)
    # The comparison is strict on one side only, so that a plateau of two pixels counts once.
    is_peak = (values > padded[..., :-2, 1:-1]) & (values >= padded[..., 2:, 1:-1])
    is_peak &= (values > padded[..., 1:-1, :-2]) & (values >= padded[..., 1:-1, 2:])
    is_peak &= values > _RELATIVE_THRESHOLD * maximum
    peak_count = is_peak.sum(SPATIAL_DIMS, keepdim=True)
    peak_mean = ((maps * is_peak).sum(SPATIAL_DIMS, keepdim=True) / maximum) / peak_count.clamp_min(1)
    return (1 - peak_mean * (peak_count > 1)).square() / maximum


def apply_itti_normalization(maps: Tensor, floor: float = 1e-3) -> Tensor:
    """Apply N(), which `compute_itti_weight` defines.

    Args:
        maps: Non-negative (..., H, W).
        floor: Lower bound on the maximum by which a map is divided.

    Returns:
        (..., H, W), in 0..1.
    """
    return maps * compute_itti_weight(maps, floor)
