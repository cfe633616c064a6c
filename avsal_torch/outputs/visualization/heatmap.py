"""Quantization of maps to 8 bits, and blending of heatmaps with frames."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from matplotlib import colormaps

from avsal_torch.inference.results import Result
from avsal_torch.ops.filters import resize_images
from avsal_torch.streams.base import Role
from avsal_torch.utils.arrays import iterate_blocks

_MAX_OPACITY = 0.7
_OPACITY_RAMP = (0.1, 0.55)  # normalized levels between which the opacity rises from 0 to _MAX_OPACITY
_COLORMAP_RANGE = (0.1, 0.95)  # Both ends of the colormap are too dark.
_DENSITY_GAMMA = 0.65
_MIN_DISPLAY_MAX = 0.02  # keeps a stream dark if it contains only noise


def to_grayscale_levels(maps: np.ndarray, scale: str) -> np.ndarray:
    """Quantize maps linearly to 8 bits.

    Args:
        maps: Maps (..., h, w).
        scale: Their `Result.scale`. Each density is divided by its maximum.

    Returns:
        uint8 levels (..., h, w).
    """
    if scale == "density":
        maps = maps / maps.max((-2, -1), keepdims=True).clip(1e-12)
    return (maps.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def to_heatmap_levels(maps: np.ndarray, scale: str) -> np.ndarray:
    """Quantize maps to 8 bits for display.

    Args:
        maps: Maps (..., h, w).
        scale: Their `Result.scale`. A density is gamma-compressed, so that its secondary peaks are visible.

    Returns:
        uint8 levels (..., h, w).
    """
    return to_grayscale_levels(maps**_DENSITY_GAMMA if scale == "density" else maps, scale)


def iterate_heatmap_levels(result: Result) -> Iterator[np.ndarray]:
    """Yield the heatmap levels (h, w) of each frame of `result`, in bounded memory."""
    for block in iterate_blocks(result.saliency):
        yield from to_heatmap_levels(block, result.scale)


def get_stream_display_max(role: Role, maps: np.ndarray) -> float:
    """Get the value of a stream's maps to display at the top of the colour scale.

    Args:
        role: The stream's role.
        maps: A sample (..., h, w) of its maps.

    Returns:
        The maximum of `maps`, with a lower bound. For an audio stream it is 1, because magnitude encodes confidence.
    """
    return 1.0 if role == "heard" else max(float(maps.max()), _MIN_DISPLAY_MAX)


@cache
def get_palette() -> np.ndarray:
    """Return the RGBA colour (256, 4) of each level, in [0, 1]. Low levels are transparent."""
    levels = np.linspace(0, 1, 256)
    colours = colormaps["turbo"](np.interp(levels, (0, 1), _COLORMAP_RANGE))[:, :3]
    return np.c_[colours, np.interp(levels, _OPACITY_RAMP, (0, _MAX_OPACITY))]


@cache
def get_palette_bytes() -> np.ndarray:
    """Return the palette (256, 4) of `get_palette` as uint8."""
    return (255 * get_palette()).astype(np.uint8)


def apply_palette(levels: np.ndarray) -> np.ndarray:
    """Convert uint8 `levels` (h, w) to a uint8 RGBA image (h, w, 4)."""
    return get_palette_bytes().take(levels, 0)


def blend_heatmap(frame: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Alpha-blend a heatmap over a frame.

    Args:
        frame: A uint8 RGB image (H, W, 3).
        levels: uint8 heatmap levels (h, w), which are resized to the frame.

    Returns:
        A uint8 RGB image (H, W, 3).
    """
    # The resize preserves the channels-last layout, which makes the following steps several times faster.
    layers = torch.from_numpy(_get_blend_tables()[:, levels]).contiguous().permute(0, 3, 1, 2)
    colour, transparency = resize_images(layers, frame.shape[:2]).permute(0, 2, 3, 1).numpy()
    blended = np.multiply(frame, transparency, dtype=np.uint16)
    blended >>= 8
    return np.add(blended, colour, dtype=np.uint8, casting="unsafe")


@cache
def _get_blend_tables() -> np.ndarray:
    """Return lookup tables (2, 256, 3) of each level's premultiplied colour and transparency."""
    colour, opacity = np.split(get_palette(), [3], 1)
    # The factors are below 255, so that rounding in the resize cannot make the uint8 sum overflow.
    return np.stack([250 * colour * opacity, np.repeat(254 * (1 - opacity), 3, 1)]).astype(np.uint8)
