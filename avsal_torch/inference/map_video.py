"""Storing maps as compact grayscale video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from avsal_torch.errors import InputError
from avsal_torch.media.grayscale import UINT16_MAX, read_grayscale_frames, read_video_attachment, write_grayscale_video
from avsal_torch.utils.arrays import ArrayBuffer, iterate_blocks

_ROOT = 3  # A level is this root of a value, so a density keeps values down to 1e-9 of its maximum.
_HEADER = "avsal_torch-result.npz"


def write_maps(path: Path, maps: np.ndarray, times: np.ndarray, scale: str, header: bytes) -> None:
    """Write maps (frames, h, w) with a `header`. A density is stored relative to its own peak."""

    def generate_levels() -> Iterator[np.ndarray]:
        for block in iterate_blocks(maps):
            if scale == "density":
                block = block / block.max((1, 2), keepdims=True).clip(1e-30)
            elif block.min() < 0 or block.max() > 1 + 1e-4:
                raise InputError("only maps from 0 to 1, or densities, can be saved as video")
            yield from block.clip(0, 1) ** (1 / _ROOT)

    write_grayscale_video(path, zip(times.tolist(), generate_levels(), strict=True), {_HEADER: header})


def read_attachment(path: Path) -> bytes:
    """Return the `header` that `write_maps` stored in the video at `path`."""
    try:
        return read_video_attachment(path, _HEADER)
    except InputError as error:
        raise ValueError(error) from None


def read_maps(path: Path, scale: str) -> np.ndarray:
    """Return the maps (frames, h, w) as float32. Long ones are memory-mapped from a temporary file."""
    buffer = ArrayBuffer()
    for levels in read_grayscale_frames(path):
        values = (levels / np.float32(UINT16_MAX)) ** _ROOT
        buffer.append((values / max(values.sum(), 1e-30) if scale == "density" else values)[None])
    return buffer.finish()
