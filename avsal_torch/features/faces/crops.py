"""Bilinear crops of boxes from a window's frames."""

import torch
from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.gaussian import get_pixel_centres


def crop_boxes(
    window: Window, indices: tuple[Tensor, ...], centres: Tensor, sizes: Tensor, crop_size: int, channels: slice
) -> Tensor:
    """Crop N boxes and resize them. Only the sampled pixels are converted to floating point, not whole frames.

    Args:
        window: The frames.
        indices: The batch index (N,) and the frame index (N,) of each box.
        centres: (N, 2): x and y, in normalized coordinates.
        sizes: (N, 2): width and height, in normalized coordinates.
        crop_size: The height and width of each crop, in pixels.
        channels: The color channels to crop.

    Returns:
        The crops (N, C, crop_size, crop_size), in 0..1.
    """
    height, width = window.video.shape[-2:]
    x, y = (centres[..., None] + sizes[..., None] * (get_pixel_centres(centres, crop_size) - 0.5)).unbind(1)
    (rows, y_weights), (columns, x_weights) = _find_neighbours(y, height), _find_neighbours(x, width)
    batch_index, frame_index = (index[:, None, None] for index in indices)
    corners = window.video[:, :, channels].movedim(2, -1)[batch_index, frame_index, rows[..., None], columns[:, None]]
    corners = window.to_float(corners.movedim(-1, 1))
    lines = torch.lerp(corners[:, :, ::2], corners[:, :, 1::2], y_weights[:, None, :, None])
    return torch.lerp(lines[..., ::2], lines[..., 1::2], x_weights[:, None, None])


def _find_neighbours(coordinates: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the interleaved pixel indices (N, 2 n) on either side of `coordinates` (N, n), and the upper's weight."""
    position = (coordinates * size - 0.5).clamp(0, size - 1)
    lower = position.detach().floor()
    return torch.stack([lower, (lower + 1).clamp_max(size - 1)], -1).long().flatten(1), position - lower
