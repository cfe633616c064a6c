"""Proto-object saliency: contrast that is enclosed by edges, through border ownership and grouping."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops import grouping
from avsal_torch.ops.early_vision import (
    ORIENTATIONS,
    apply_itti_normalization,
    compute_hue_opponency,
    compute_itti_weight,
    make_gabor_kernels,
)
from avsal_torch.ops.filters import convolve_fft, resize
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import compute_magnitude
from avsal_torch.streams.base import ScaledStream
from avsal_torch.utils.threads import map_over_cores
from avsal_torch.utils.validation import Pixels, make_interval

Level = Annotated[int, make_interval(1, 16)]

_NORMALIZATION_SCALE = 1000  # Russell's N() scales to 0..10 instead of 0..1, and its weight is squared.
# N() does not amplify maps whose maximum is below these floors.
_CONTRAST_FLOOR, _GROUPING_FLOOR, _CONSPICUITY_FLOOR = 0.01, 1000.0, 0.05
_CPU_CHUNK_PIXELS, _GPU_CHUNK_FRAMES = 30_000, 64  # Each pixel has hundreds of intermediate values.


@dataclass(eq=False)
class ProtoObjectStream(ScaledStream):
    """Compute the visual map V of Eq. 4 in the proto-object paper. Maps are in 0..1.

    Args:
        side: Long side of the finest pyramid level, in pixels.
        levels: Number of pyramid levels, half an octave apart.
        collapse: The level, counted from 1, at whose resolution all levels are summed.
        colour: Whether to use the color channels. They nearly double the cost, and have no effect on grayscale frames.

    Example:
        >>> ProtoObjectStream(side=32, levels=4).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    is_heavy = True

    side: Pixels = 112
    levels: Level = 10
    collapse: Level = 3
    colour: bool = True

    def observe(self, window: Window) -> Tensor:
        images = window.frames(self.side).flatten(0, 1)
        chunk_size = max(1, _CPU_CHUNK_PIXELS // images[0, 0].numel()) if images.is_cpu else _GPU_CHUNK_FRAMES
        maps = torch.cat(map_over_cores(self._compute_saliency, images.split(chunk_size)))
        return maps.unflatten(0, window.valid.shape)

    def compute_grouping(self, images: Tensor) -> list[Tensor]:
        """Compute the grouping maps of each pyramid level.

        Args:
            images: (N, 3, H, W) in 0..1.

        Returns:
            One tensor (N, C, h, w) per level, finest first. The channels are intensity, four orientations and, if
            `colour` is set, four color opponencies.
        """
        return [
            grouping.compute_grouping_activity(ownership.flatten(0, 1)).unflatten(0, ownership.shape[:2])
            for ownership in self.compute_border_ownership(images)
        ]

    def compute_border_ownership(self, images: Tensor) -> list[Tensor]:
        """Compute the border ownership of each pyramid level.

        Args:
            images: (N, 3, H, W) in 0..1.

        Returns:
            One tensor (N, C, 4, h, w) per level, finest first, with the channels of `compute_grouping` and four edge
            orientations. The sign indicates which side owns the border.
        """
        channels = images.mean(1, keepdim=True)
        if self.colour:
            channels = torch.cat([channels, *((sign * compute_hue_opponency(images)).relu() for sign in (1, -1))], 1)
        pyramid = [channels]
        for level in range(1, self.levels):
            pyramid.append(resize(pyramid[-1], _get_level_shape(images, level)))

        result, support = [], None
        for level, channels in reversed(list(enumerate(pyramid))):
            responses = convolve_fft(channels[:, :, None], _make_edge_kernels)
            edges = compute_magnitude(responses.unflatten(2, (2, ORIENTATIONS)), 2)
            edges = torch.cat([edges[:, :1].expand(-1, ORIENTATIONS, -1, -1, -1), edges], 1)
            isotropic_contrast = convolve_fft(channels[:, :, None], grouping.make_centre_surround_kernel)[:, :, 0]
            oriented_contrast = convolve_fft(channels[:, :1], _make_bar_kernels)
            contrast = torch.cat([isotropic_contrast[:, :1], oriented_contrast, isotropic_contrast[:, 1:]], 1)
            weight = compute_itti_weight(contrast.abs(), _CONTRAST_FLOOR) * (_NORMALIZATION_SCALE * 0.5**level)
            contrast = contrast * weight
            level_support = grouping.compute_ownership_modulation(contrast.flatten(0, 1))
            shape = _get_level_shape(images, level)
            support = level_support if support is None else resize(support, shape).add(level_support)
            result.append(grouping.compute_border_ownership(edges.flatten(0, 1), support).view_as(edges))
        return result[::-1]

    def _compute_saliency(self, images: Tensor) -> Tensor:
        shape = _get_level_shape(images, self.collapse - 1)
        levels = [
            resize(apply_itti_normalization(maps, _GROUPING_FLOOR), shape) for maps in self.compute_grouping(images)
        ]
        channels = torch.stack(levels).sum(0)
        conspicuity = torch.stack([channels[:, :1].sum(1), channels[:, 1:5].sum(1), channels[:, 5:].sum(1)], 1)
        return apply_itti_normalization(conspicuity, _CONSPICUITY_FLOOR).mean(1)


def _make_edge_kernels() -> Tensor:
    """Return the even and odd Gabor kernels, with Russell's parameters."""
    return make_gabor_kernels(wavelength=4, sigma=2.24, aspect=0.5, radius=5).flatten(0, 1)[:, None]


def _make_bar_kernels() -> Tensor:
    return make_gabor_kernels(wavelength=8, sigma=3.2, aspect=0.8, radius=9)[0, :, None]


def _get_level_shape(images: Tensor, level: int) -> Shape:
    """Return the shape of pyramid `level`, counted from 0. Levels are half an octave apart."""
    height, width = (max(1, round(side / 2 ** (level / 2))) for side in images.shape[-2:])
    return height, width
