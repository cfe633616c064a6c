"""Free-energy saliency (FES), Gu, Zhai, Lin, Yang and Zhang (2015): the local entropy of the prediction error."""

from dataclasses import dataclass

import torch
from kornia.color import rgb_to_lab
from kornia.filters import bilateral_blur
from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.autoregression import compute_ar_residual
from avsal_torch.ops.filters import apply_box_filter
from avsal_torch.ops.normalization import normalize_min_max
from avsal_torch.ops.tensor_cache import get_constant_vector
from avsal_torch.streams.base import ScaledStream
from avsal_torch.utils.threads import split_on_cpu

_LONG_SIDE = 72  # pixels
_PATCH_SIZE = 7  # pixels; the window of the bilateral filter and of the error histogram
_BILATERAL_WEIGHT = 0.3 / 1.3  # of the bilateral filter in the blended prediction
_COLOR_SIGMA, _SPATIAL_SIGMA = 20.0, 2.0  # of the bilateral filter, in CIELAB units and in pixels
_BOX_BLUR_SIZE = 5
_MIN_ENTROPY_RANGE_NATS = 0.5  # A channel with a smaller entropy range contains only noise.
_MAX_ERROR = 16  # 8-bit levels; larger errors fall into the outermost bins
_LEVELS_PER_UNIT, _CHANNEL_WEIGHTS = (2.55, 1.0, 1.0), (1.5, 1.0, 1.0)  # of L, a and b
_CPU_CHUNK_FRAMES = 4  # The soft histograms of this many frames fit in the CPU cache.


@dataclass(eq=False)
class FreeEnergyStream(ScaledStream):
    """Compute the local entropy of the CIELAB error of a blended autoregressive and bilateral prediction.

    Example:
        >>> FreeEnergyStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    def observe(self, window: Window) -> Tensor:
        lab = rgb_to_lab(window.frames(_LONG_SIDE)).flatten(0, 1)
        lab_chunks = split_on_cpu(lab, _CPU_CHUNK_FRAMES)
        residual_chunks = split_on_cpu(compute_ar_residual(lab / 100), _CPU_CHUNK_FRAMES)
        chunks = zip(lab_chunks, residual_chunks, strict=True)
        entropy = torch.cat([_compute_error_entropy(images, 100 * residual) for images, residual in chunks])
        smoothed = apply_box_filter(entropy, _BOX_BLUR_SIZE) / _BOX_BLUR_SIZE**2
        channels = normalize_min_max(smoothed, _MIN_ENTROPY_RANGE_NATS).square()
        weights = get_constant_vector(lab, *_CHANNEL_WEIGHTS)[:, None, None]
        return (channels * weights).sum(1).unflatten(0, window.valid.shape)


def _compute_error_entropy(lab: Tensor, residual: Tensor) -> Tensor:
    smoothed = bilateral_blur(lab, _PATCH_SIZE, _COLOR_SIGMA, (_SPATIAL_SIGMA, _SPATIAL_SIGMA), "replicate", "l2")
    error = (
        torch.lerp(residual, lab - smoothed, _BILATERAL_WEIGHT)
        * get_constant_vector(lab, *_LEVELS_PER_UNIT)[:, None, None]
    )
    bin_centres = torch.arange(-_MAX_ERROR, _MAX_ERROR + 1, device=lab.device)[:, None, None]
    bin_weights = (1 - (error.clamp(-_MAX_ERROR, _MAX_ERROR)[:, :, None] - bin_centres).abs()).relu()
    probabilities = apply_box_filter(bin_weights, _PATCH_SIZE) / _PATCH_SIZE**2
    return -(probabilities * (probabilities + 1e-6).log()).sum(2)
