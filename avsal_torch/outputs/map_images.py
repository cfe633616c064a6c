"""8-bit PNG maps, with a private chunk that preserves the low values that 8 bits round to zero."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from avsal_torch.errors import InputError
from avsal_torch.outputs.visualization.heatmap import to_grayscale_levels

# The letter case marks the chunk as ancillary, private and unsafe to copy: an editor that changes pixels drops it.
_CHUNK_TYPE = b"avSL"
_MAX_LEVEL = 1023  # The chunk stores round(_MAX_LEVEL * cbrt(value)).


def write_map_image(path: Path, saliency: np.ndarray, scale: str) -> None:
    """Write one map as a PNG file.

    Args:
        path: The output file.
        saliency: The map (h, w).
        scale: Its `Result.scale`. A density is divided by its maximum.
    """
    relative = saliency / max(saliency.max(), 1e-30) if scale == "density" else saliency.clip(0, 1)
    chunks = PngInfo()
    chunks.add(_CHUNK_TYPE, zlib.compress(np.rint(_MAX_LEVEL * np.cbrt(relative)).astype(">u2").tobytes(), 1))
    Image.fromarray(to_grayscale_levels(saliency, scale)).save(path, compress_level=1, pnginfo=chunks)


def read_map_image(path: Path) -> np.ndarray:
    """Read a map from an image file, at the precision of the private chunk if it has one.

    Args:
        path: An image in any format that Pillow reads.

    Returns:
        The map (h, w), in the units of the image's pixel values.
    """
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("F"))
        data = next((data for kind, data, *_ in getattr(image, "private_chunks", []) if kind == _CHUNK_TYPE), None)
    if data is None:
        return pixels
    try:
        levels = np.frombuffer(zlib.decompressobj().decompress(data, 2 * pixels.size), ">u2").reshape(pixels.shape)
    except (zlib.error, ValueError):
        raise InputError(f"{path} is damaged") from None
    return 255 * (levels / _MAX_LEVEL) ** 3
