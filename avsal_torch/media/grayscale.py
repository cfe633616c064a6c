"""Grayscale videos that store numeric maps, such as saliency maps or gaze densities."""

from collections.abc import Generator, Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange

from avsal_torch.errors import InputError
from avsal_torch.media.container import open_container

UINT16_MAX = 2**16 - 1  # the maximum value that `read_grayscale_frames` yields

_MAX_10_BIT_VALUE = 2**10 - 1
_TIME_BASE = Fraction(1, 1000)  # Matroska's default
# A constant quantizer and no psychovisual tuning, so that all errors have equal weight.
_X264_OPTIONS = {"qp": "28", "preset": "veryfast", "tune": "psnr"}


def read_grayscale_frames(path: Path) -> Generator[np.ndarray, None, None]:
    """Decode a video as grayscale.

    Args:
        path: The video file, of any bit depth.

    Yields:
        Each frame, (H, W) uint16 in 0..`UINT16_MAX`.
    """
    with open_container(path) as container:
        try:
            for frame in container.decode(video=0):
                yield frame.reformat(format="gray16le", dst_color_range="JPEG").to_ndarray()
        except av.FFmpegError as error:
            raise InputError(f"{path} is damaged: {error.strerror}") from None


def write_grayscale_video(
    path: Path, frames: Iterable[tuple[float, np.ndarray]], attachments: dict[str, bytes]
) -> None:
    """Encode maps as 10-bit grayscale H.264 in a Matroska file.

    Args:
        path: The output file.
        frames: Pairs of a time in seconds and a map (H, W) in 0..1. Times are shifted to start at 0.
        attachments: Contents of the files to attach, by name.
    """
    try:
        with av.open(path, "w", format="matroska") as container:
            video = container.add_stream("libx264", options=dict(_X264_OPTIONS))
            encoder = video.codec_context
            encoder.pix_fmt, encoder.color_range, encoder.thread_count = "gray10le", ColorRange.JPEG, 1
            encoder.time_base = _TIME_BASE
            for name, data in attachments.items():
                container.add_attachment(name, "application/octet-stream", data)
            start_time, pts = None, -1
            for time, values in frames:
                if start_time is None:
                    start_time, (encoder.height, encoder.width) = time, values.shape
                frame = av.VideoFrame.from_ndarray(np.rint(_MAX_10_BIT_VALUE * values).astype(np.uint16), "gray10le")
                pts = max(pts + 1, round((time - start_time) / _TIME_BASE))
                frame.pts, frame.time_base = pts, _TIME_BASE
                container.mux(video.encode(frame))
            container.mux(video.encode(None))
    except av.FFmpegError as error:
        raise InputError(f"cannot write the maps as video: {error.strerror}") from None


def read_video_attachment(path: Path, name: str) -> bytes:
    """Read an attachment of a Matroska file.

    Args:
        path: The video file.
        name: The attachment's name.

    Returns:
        The attachment's content.
    """
    with open_container(path) as container:
        for stream in container.streams.attachments:
            if stream.name == name:
                return stream.data
    raise InputError(f"{path} has no attachment named {name}")
