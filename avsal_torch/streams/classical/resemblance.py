"""Self-resemblance (Seo and Milanfar, 2009): a pixel is salient if its local structure differs from its neighbours'."""

from dataclasses import dataclass
from itertools import product
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_lab
from torch import Tensor

from avsal_torch.features.state import State
from avsal_torch.features.window import THUMBNAIL_SIDE, Window
from avsal_torch.ops.filters import apply_box_filter, compute_spatial_gradient, resize
from avsal_torch.ops.gaussian import MAX_SQUARED_DISTANCE
from avsal_torch.ops.normalization import normalize_min_max
from avsal_torch.ops.steering import compute_steering_kernels
from avsal_torch.streams.base import Reach, ScaledStream
from avsal_torch.utils.threads import split_on_cpu
from avsal_torch.utils.validation import make_interval

_SHAPE = (64, 64)
_MIN_CHANNEL_RANGE = 2.0  # in CIELAB units; a channel with a smaller range is not scaled up to 0..1

# The steering kernels' smoothing parameter h, and the sigma of the resemblance.
_STATIC_SMOOTHING, _STATIC_SIGMA = 0.2, 0.07
_SPACE_TIME_SMOOTHING, _SPACE_TIME_SIGMA = 1.0, 0.7  # Here a feature is one kernel, and the neighbourhood is 3x3x3.
_INTENSITY_STD = 0.22  # a typical value, in place of the whole clip's, by which the original divides
_CONTEXT_FRAMES = 4  # on either side: one each for the gradients, their window, the kernels and the neighbourhood
_CPU_BATCH_SIZE = 8  # frames, so that their kernels stay in cache


class _ResemblanceState(State):
    first_map: Tensor | None = None  # (B, 1, H, W): the first frame's static map, until it is returned


@dataclass(eq=False)
class ResemblanceStream(ScaledStream):
    """Compare space-time steering kernels of the intensity. Images and a clip's first frame use the static model.

    Args:
        space_time: If false, every frame uses the static model, which works in CIELAB.
        block: In the static model, the side of the block of kernels that describes a pixel, in a 64x64 frame.
        radius: In the static model, the radius of the neighbourhood that a pixel is compared with, in the same
            pixels. Search arrays of separate items need 16 or more.

    Example:
        >>> ResemblanceStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    former_values: ClassVar = {"space_time": False}

    space_time: bool = True
    block: Literal[3, 5, 7, 9, 11] = 9
    radius: Annotated[int, make_interval(1, 32)] = 3

    @property
    def reach(self) -> Reach:
        return Reach(_CONTEXT_FRAMES, _CONTEXT_FRAMES)  # As seconds, this suffices down to 1 frame per second.

    def observe(self, window: Window) -> Tensor | None:
        frames = resize(window.frames(THUMBNAIL_SIDE), _SHAPE)
        if not self.space_time:
            return self._compute_static_maps(frames)
        state = window.get_state(self, _ResemblanceState)
        if window.start == window.first_processed_index:
            state.first_map = self._compute_static_maps(frames[:, :1])
        intensity = window.with_context((self, "frames"), frames.mean(2) / _INTENSITY_STD, _CONTEXT_FRAMES)
        if (frame_count := intensity.shape[1] - 2 * _CONTEXT_FRAMES) <= 0:
            return None
        maps = [] if state.first_map is None else [state.first_map]
        state.first_map = None
        chunk_size = 3 * _CPU_BATCH_SIZE if intensity.is_cpu else frame_count
        for start in range(len(maps), frame_count, chunk_size):
            maps.append(_compute_space_time_saliency(intensity[:, start : start + chunk_size + 2 * _CONTEXT_FRAMES]))
        return torch.cat(maps, 1)

    def _compute_static_maps(self, frames: Tensor) -> Tensor:
        """Return the maps (B, T, H, W) of RGB `frames` (B, T, 3, H, W)."""
        lab = normalize_min_max(rgb_to_lab(frames), _MIN_CHANNEL_RANGE).flatten(0, 1)
        maps = [
            _compute_static_saliency(batch, self.block, self.radius) for batch in split_on_cpu(lab, _CPU_BATCH_SIZE)
        ]
        return torch.cat(maps).unflatten(0, frames.shape[:2])


def _compute_static_saliency(lab: Tensor, block_size: int, radius: int) -> Tensor:
    dx, dy = compute_spatial_gradient(lab).unbind(2)
    kernels = compute_steering_kernels([dy, dx], _STATIC_SMOOTHING).flatten(1, 2)
    norms = apply_box_filter(kernels.square().sum(1), block_size).sqrt()
    padded_kernels, padded_norms = (F.pad(values, [radius] * 4, mode="reflect") for values in (kernels, norms))
    resemblance = torch.zeros_like(norms)
    for y, x in product(range(2 * radius + 1), repeat=2):
        shifted = (..., slice(y, y + _SHAPE[0]), slice(x, x + _SHAPE[1]))
        dot_products = apply_box_filter((kernels * padded_kernels[shifted]).sum(1), block_size)
        resemblance = resemblance + _compute_resemblance(dot_products / (norms * padded_norms[shifted]), _STATIC_SIGMA)
    return 1 / resemblance


def _compute_space_time_saliency(intensity: Tensor) -> Tensor:
    """Return the maps of `intensity` (B, T, H, W), excluding `_CONTEXT_FRAMES` at either end."""
    dx, dy = compute_spatial_gradient(intensity[:, 1:-1]).unbind(2)
    dt = (intensity[:, 2:] - intensity[:, :-2]) / 2
    kernels = compute_steering_kernels([dt, dy, dx], _SPACE_TIME_SMOOTHING)[:, :, 2:-2]
    features = kernels * kernels.square().sum(1, keepdim=True).rsqrt()
    padded = F.pad(features, [1, 1, 1, 1, 0, 0], mode="replicate")
    centre = features[:, :, 1:-1]
    resemblance = torch.zeros_like(centre[:, 0])
    for t, y, x in product(range(3), repeat=3):
        neighbour = padded[:, :, t : t + centre.shape[2], y : y + _SHAPE[0], x : x + _SHAPE[1]]
        resemblance = resemblance + _compute_resemblance((centre * neighbour).sum(1), _SPACE_TIME_SIGMA)
    return 1 / resemblance


def _compute_resemblance(cosine: Tensor, sigma: float) -> Tensor:
    return torch.exp(((cosine - 1) / sigma**2).clamp_min(-MAX_SQUARED_DISTANCE))
