"""Image shapes, which are always (height, width)."""

from typing import Any

Shape = tuple[int, int]


def get_spatial_shape(values: Any) -> Shape:
    """Return the (H, W) of `values`, a tensor or an array (..., H, W)."""
    return values.shape[-2], values.shape[-1]


def scale_to_long_side(shape: tuple[float, float], long_side: int) -> Shape:
    """Scale a shape, keeping its aspect ratio.

    Args:
        shape: (height, width).
        long_side: Length of the result's longer side.

    Returns:
        The rounded shape, at least 1x1.
    """
    scale = long_side / max(shape)
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def limit_long_side(shape: Shape, max_long_side: int) -> Shape:
    """Scale a shape down if necessary, keeping its aspect ratio.

    Args:
        shape: (height, width).
        max_long_side: Upper bound on the result's longer side.

    Returns:
        A shape that is never larger than `shape`.
    """
    return scale_to_long_side(shape, min(max_long_side, max(shape)))


def halve_shape(shape: Shape) -> Shape:
    """Return the shape of the next pyramid level: half of `shape`, rounded up."""
    return (shape[0] + 1) // 2, (shape[1] + 1) // 2
