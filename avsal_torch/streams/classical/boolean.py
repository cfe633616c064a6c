"""Boolean map saliency (BMS), Zhang and Sclaroff (2013): surrounded regions in thresholded color channels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_lab
from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.filters import blur
from avsal_torch.ops.normalization import SPATIAL_DIMS
from avsal_torch.streams.base import ScaledStream

_LONG_SIDE = 80  # pixels
_BLUR_SIGMA = 0.033  # sigma, as a fraction of the long side
_AREA_REGULARIZER = 16  # pixels; limits the gain of very small regions
_FLOOD_FILL_STEPS = _LONG_SIDE // 2 + 8  # enough to reach the centre, plus a margin for detours
_THRESHOLD_COUNT = 24
_MIN_CHANNEL_RANGE = 20  # CIELAB units; a channel with a smaller range is not stretched


@dataclass(eq=False)
class BooleanMapStream(ScaledStream):
    """Compute Boolean map saliency, with a single grayscale flood fill from the border for all thresholds.

    Example:
        >>> BooleanMapStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    def observe(self, window: Window) -> Tensor:
        lab = rgb_to_lab(window.frames(_LONG_SIDE))
        channels = torch.cat([lab, -lab], 2)
        channels = channels - channels.amin(SPATIAL_DIMS, keepdim=True)
        channels = _THRESHOLD_COUNT * channels / channels.amax(SPATIAL_DIMS, keepdim=True).clamp_min(_MIN_CHANNEL_RANGE)
        flooded = _flood_fill_from_border(channels)
        total = torch.zeros_like(channels)
        for threshold in range(_THRESHOLD_COUNT):
            surrounded = (channels - threshold).clamp(0, 1) - (flooded - threshold).clamp(0, 1)
            # Dividing by the norm favors small regions.
            total = total + surrounded * torch.rsqrt(
                surrounded.square().sum(SPATIAL_DIMS, keepdim=True) + _AREA_REGULARIZER
            )
        return blur(total.mean(2), _BLUR_SIGMA * _LONG_SIDE)


def _flood_fill_from_border(channels: Tensor) -> Tensor:
    """Return the highest threshold at which each pixel is connected to the border (morphological reconstruction)."""
    flooded = torch.zeros_like(channels)
    for _ in range(_FLOOD_FILL_STEPS):
        padded = F.pad(flooded, [1] * 4, value=_THRESHOLD_COUNT)
        vertical = torch.maximum(padded[..., :-2, 1:-1], padded[..., 2:, 1:-1])
        flooded = torch.minimum(channels, vertical.maximum(padded[..., 1:-1, :-2]).maximum(padded[..., 1:-1, 2:]))
    return flooded
