"""Spatio-temporal segmentation by soft k-means, and pooling over regions and boxes."""

import math

import torch
from torch import Tensor

from avsal_torch.ops.filters import resize
from avsal_torch.ops.gaussian import get_pixel_centres
from avsal_torch.ops.normalization import compute_temporal_mean

_POSITION_WEIGHT = 1.0  # The frame's long side equals a feature difference of 1.
_TEMPERATURE = 0.004  # a squared distance; low enough that most pixels belong to one region
_ITERATIONS = 8
_FIT_FRAME_STRIDE = 12
_MIN_LOGIT = -30  # Lower logits lead to denormal numbers in later products, which are slow on a CPU.


def segment_video(features: Tensor, valid: Tensor, region_count: int) -> Tensor:
    """Cluster the pixels of all frames jointly by their features and positions.

    A region keeps its index over time. The centroids are initialized on a grid, so the result is deterministic.

    Args:
        features: (B, T, F, H, W).
        valid: Mask (B, T) of the frames that are not padding.
        region_count: Requested number of regions. The actual number R is that of the nearest grid.

    Returns:
        Soft membership (B, T, R, H * W), which sums to 1 over the regions.
    """
    batch_size, frame_count, _, height, width = features.shape
    axes = [torch.arange(size, device=features.device, dtype=features.dtype) for size in (height, width)]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij")) * (_POSITION_WEIGHT / max(height, width))
    points = torch.cat([features, coordinates.expand(batch_size, frame_count, -1, -1, -1)], 2)

    row_count = min(max(1, round(math.sqrt(region_count * height / width))), region_count)
    grid_shape = (row_count, round(region_count / row_count))
    centroids = resize(compute_temporal_mean(points, valid)[:, 0], grid_shape).flatten(2).mT
    samples = points[:, ::_FIT_FRAME_STRIDE].transpose(1, 2).flatten(2)
    is_valid_sample = valid[:, None, ::_FIT_FRAME_STRIDE].repeat_interleave(height * width, -1)
    for _ in range(_ITERATIONS):
        weights = _compute_membership(samples, centroids) * is_valid_sample
        # The previous centroid counts as one extra member, so that an empty cluster does not move.
        centroids = (weights @ samples.mT + centroids) / (weights.sum(-1, keepdim=True) + 1)
    return _compute_membership(points.flatten(3), centroids[:, None])


def compute_region_means(values: Tensor, membership: Tensor) -> Tensor:
    """Average values within each region.

    Args:
        values: (B, T, F, H, W).
        membership: (B, T, R, H * W), from `segment_video`.

    Returns:
        (B, T, F, R). It is zero in frames where a region is empty.
    """
    return values.flatten(3) @ membership.mT / (membership.sum(-1)[:, :, None] + 1)


def sum_within_boxes(maps: Tensor, centres: Tensor, sizes: Tensor) -> Tensor:
    """Sum each map within K boxes. A pixel is weighted by the fraction of it that a box covers.

    Args:
        maps: (..., H, W).
        centres: (..., K, 2): x and y, as fractions of the width and the height.
        sizes: (..., K, 2): width and height, in the same units.

    Returns:
        (..., K).
    """

    def compute_coverage(axis: int, pixel_count: int) -> Tensor:
        offsets = pixel_count * (get_pixel_centres(maps, pixel_count) - centres[..., axis, None]).abs()
        length = pixel_count * sizes[..., axis, None]
        return ((length + 1) / 2 - offsets).clamp(0, 1).minimum(length)

    return ((compute_coverage(1, maps.shape[-2]) @ maps) * compute_coverage(0, maps.shape[-1])).sum(-1)


def _compute_membership(points: Tensor, centroids: Tensor) -> Tensor:
    logits = (2 / _TEMPERATURE * centroids) @ points
    logits -= centroids.square().sum(-1, keepdim=True) / _TEMPERATURE
    logits -= logits.detach().amax(-2, keepdim=True)
    weights = logits.clamp_min_(_MIN_LOGIT).exp_()
    return weights * weights.sum(-2, keepdim=True).reciprocal()
