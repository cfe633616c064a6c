"""Normalization of maps and time series, guarded against division by zero."""

import torch
from torch import Tensor

SPATIAL_DIMS = (-2, -1)


def normalize_min_max(maps: Tensor, floor: float = 1e-3) -> Tensor:
    """Scale each map to 0..1.

    Args:
        maps: (..., H, W).
        floor: Lower bound on the range by which a map is divided, so that a nearly constant map stays near 0.

    Returns:
        (..., H, W).
    """
    shifted = maps - maps.amin(SPATIAL_DIMS, keepdim=True)
    return shifted / shifted.amax(SPATIAL_DIMS, keepdim=True).clamp_min(floor)


def normalize_to_density(maps: Tensor) -> Tensor:
    """Scale each map to sum to 1.

    Args:
        maps: Non-negative (..., H, W).

    Returns:
        (..., H, W). An all-zero map becomes uniform.
    """
    maps = maps + (maps.sum(SPATIAL_DIMS, keepdim=True) == 0)
    return maps / maps.sum(SPATIAL_DIMS, keepdim=True)


def compute_magnitude(vectors: Tensor, dim: int, epsilon: float = 1e-3) -> Tensor:
    """Compute a smoothed Euclidean norm, which is differentiable at zero.

    Args:
        vectors: Of any shape.
        dim: The dimension to reduce.
        epsilon: The norm is quadratic below about this length.

    Returns:
        The norms, without `dim`.
    """
    squared = vectors.square().sum(dim)
    return squared * torch.rsqrt(squared + epsilon**2)


def compute_temporal_mean(series: Tensor, valid: Tensor) -> Tensor:
    """Average over the valid frames.

    Args:
        series: (B, T, ...).
        valid: Mask (B, T) of the frames that are not padding.

    Returns:
        (B, 1, ...). It is zero for a clip with no valid frame.
    """
    weights = valid.to(series.dtype).view(*valid.shape, *[1] * (series.ndim - 2))
    return (series * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp_min(1)


def subtract_temporal_mean(series: Tensor, valid: Tensor) -> Tensor:
    """Subtract the mean over the valid frames.

    Args:
        series: (B, T, F).
        valid: Mask (B, T) of the frames that are not padding.

    Returns:
        (B, T, F), with zeros in the padding.
    """
    return (series - compute_temporal_mean(series, valid)) * valid[..., None]


def standardize_series(series: Tensor, valid: Tensor, floor: float = 1e-6) -> Tensor:
    """Scale each series to zero mean and unit variance over the valid frames.

    Args:
        series: (B, T, F).
        valid: Mask (B, T) of the frames that are not padding.
        floor: A series whose standard deviation is well below this stays near zero.

    Returns:
        (B, T, F), with zeros in the padding.
    """
    centred = subtract_temporal_mean(series, valid)
    return centred * torch.rsqrt(compute_temporal_mean(centred.square(), valid) + floor**2)
