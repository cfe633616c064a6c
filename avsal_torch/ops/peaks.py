"""Peak detection in maps."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_PEAK_HEIGHT = 0.01  # as a fraction of the map's range


def attention_points(maps: Tensor, count: int = 5, cell: float = 0.125) -> Tensor:
    """Find the highest local maxima of each map, with at most one per grid cell.

    Args:
        maps: (..., H, W), a tensor or an array.
        count: Number of points per map.
        cell: Side of a grid cell, as a fraction of the map's long side.

    Returns:
        (..., count, 3): x and y, as fractions of the width and the height, and the map's value. If a map has
        fewer than `count` peaks, the remaining rows are NaN.

    Example:
        >>> attention_points(torch.tensor([[0.0, 0.0], [0.0, 3.0]]), count=1)
        tensor([[0.7500, 0.7500, 3.0000]])
    """
    height, width = maps.shape[-2:]
    flat = torch.as_tensor(maps).reshape(-1, 1, height, width)
    low, high = flat.amin((2, 3), keepdim=True), flat.amax((2, 3), keepdim=True)
    peaks = flat.where((flat == _apply_max_filter(flat)) & (flat > low + _MIN_PEAK_HEIGHT * (high - low)), -math.inf)
    cell_size = max(1, round(cell * max(height, width)))
    cell_maxima, index = F.max_pool2d(peaks, cell_size, ceil_mode=True, return_indices=True)
    values, order = F.pad(cell_maxima.flatten(1), (0, count), value=-math.inf).topk(count)
    index = F.pad(index.flatten(1), (0, count)).gather(1, order)
    points = torch.stack([(index % width + 0.5) / width, (index // width + 0.5) / height, values], -1)
    return points.where(values[..., None] > -math.inf, math.nan).view(*maps.shape[:-2], count, 3)


def _apply_max_filter(maps: Tensor) -> Tensor:
    """Return the maximum of each 3x3 neighbourhood. `max_pool2d` gives the same, but is ten times slower on a CPU."""
    padded = F.pad(maps, [1] * 4, value=-math.inf)
    rows = padded[..., :-2, :].maximum(padded[..., 1:-1, :]).maximum(padded[..., 2:, :])
    return rows[..., :-2].maximum(rows[..., 1:-1]).maximum(rows[..., 2:])
