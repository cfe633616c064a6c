"""The display crop that a container specifies: the QuickTime clean aperture, or Matroska's pixel crop."""

import struct
from typing import NamedTuple

import av

from avsal_torch.ops.geometry import Shape


class Aperture(NamedTuple):
    """The fraction of the coded frame that is cropped at each edge."""

    left: float = 0.0
    right: float = 0.0
    top: float = 0.0
    bottom: float = 0.0

    @classmethod
    def from_stream(cls, stream: av.VideoStream, coded_shape: Shape) -> "Aperture":
        """Read the crop from the side data of `stream`, whose frames have `coded_shape`."""
        side_data = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        top, bottom, left, right = struct.unpack_from("<4I", side_data)
        height, width = coded_shape
        if left + right >= width or top + bottom >= height:  # Players ignore a crop with an empty result.
            return cls()
        return cls(left / width, right / width, top / height, bottom / height)

    def get_cropped_shape(self, full_shape: Shape) -> Shape:
        """Return the shape of a frame of `full_shape` after cropping."""
        height, width = full_shape
        return round(height * (1 - self.top - self.bottom)), round(width * (1 - self.left - self.right))

    def compute_resize_and_crop(self, output_shape: Shape) -> tuple[Shape, tuple[slice, slice]]:
        """Return the shape to resize the full frame to, and the slices that then crop it to `output_shape`."""
        output_height, output_width = output_shape
        height = round(output_height / (1 - self.top - self.bottom))
        width = round(output_width / (1 - self.left - self.right))
        top = min(round(self.top * height), height - output_height)
        left = min(round(self.left * width), width - output_width)
        return (height, width), (slice(top, top + output_height), slice(left, left + output_width))
