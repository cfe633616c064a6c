"""Itti, Koch and Niebur (1998): centre-surround contrast of intensity, color and orientation."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.early_vision import apply_itti_normalization, compute_hue_opponency, make_gabor_kernels
from avsal_torch.ops.filters import PYRAMID_SIGMA, blur, convolve, resize
from avsal_torch.ops.geometry import get_spatial_shape, halve_shape
from avsal_torch.ops.normalization import compute_magnitude
from avsal_torch.ops.tensor_cache import cache_tensor
from avsal_torch.streams.base import ScaledStream
from avsal_torch.utils.validation import Pixels

CHANNEL_SIZES = [1, 2, 4]  # intensity, color, orientation
PYRAMID_LEVELS = 5

_CENTRE_LEVELS, _SURROUND_OCTAVES = (0, 1), (2, 3)
_CONTRAST_FLOOR = 0.02  # N() does not amplify maps with a smaller maximum.
_TAPER_WIDTH = 5 / 32  # width of the taper at the borders, as a fraction of the long side
_BLUR_SIGMA = 0.03  # sigma, as a fraction of the long side


def build_feature_pyramid(frames: Tensor, level_count: int) -> list[Tensor]:
    """Return the features (B, T, 7, h, w) of `frames` (B, T, 3, H, W) at `level_count` octaves, finest first."""
    kernels = make_gabor_kernels(wavelength=4, sigma=1.8, aspect=0.8, radius=4).flatten(0, 1) / 8
    level = torch.cat([frames.mean(2, keepdim=True), compute_hue_opponency(frames)], 2)
    pyramid = []
    for _ in range(level_count):
        energy = compute_magnitude(convolve(level[:, :, 0], kernels).unflatten(2, (2, -1)), 2)
        pyramid.append(torch.cat([level, energy], 2))
        level = blur(level, PYRAMID_SIGMA, halve_shape(get_spatial_shape(level)))
    return pyramid


def compute_conspicuity_maps(pyramid: list[Tensor]) -> Tensor:
    """Return the intensity, color and orientation conspicuity maps (B, T, 3, h, w), at the size of `pyramid[1]`."""
    shape = get_spatial_shape(pyramid[1])
    features = torch.zeros_like(pyramid[1])
    for level, octaves in product(_CENTRE_LEVELS, _SURROUND_OCTAVES):
        centre, surround = pyramid[level], pyramid[level + octaves]
        contrast = (centre - resize(surround, get_spatial_shape(centre))).square()
        features = features + apply_itti_normalization(resize(contrast, shape), _CONTRAST_FLOOR**2)
    return apply_itti_normalization(torch.stack([group.sum(2) for group in features.split(CHANNEL_SIZES, 2)], 2))


@dataclass(eq=False)
class IttiStream(ScaledStream):
    """Compute Itti's model as in Harel's toolbox: two centre scales, with surrounds two and three octaves coarser.

    Args:
        side: Long side of the finer centre scale, in pixels. 160 is scale 2 of a 640-pixel frame.

    Example:
        >>> IttiStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    side: Pixels = 160

    def observe(self, window: Window) -> Tensor:
        maps = compute_conspicuity_maps(build_feature_pyramid(window.frames(self.side), PYRAMID_LEVELS)).mean(2)
        side = max(get_spatial_shape(maps))
        rows, columns = (_make_border_taper(maps, size, _TAPER_WIDTH * side) for size in get_spatial_shape(maps))
        return blur(maps * rows[:, None] * columns, _BLUR_SIGMA * side, zero_padding=True)


@cache_tensor
def _make_border_taper(size: int, taper_width: float) -> Tensor:
    steps = torch.arange(1, size + 1, dtype=torch.float64)
    return (torch.minimum(steps, steps.flip(0)) / taper_width).clamp_max(1)
