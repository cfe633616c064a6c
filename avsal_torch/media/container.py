"""Opening of media containers, error-tolerant decoding and timestamp correction."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer

from avsal_torch.errors import InputError
from avsal_torch.media.source import MAX_PIXELS

_RESET_THRESHOLD_S = 0.6  # A larger backward jump of the timestamps starts a new recording.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_GPU_DECODERS = {"cuda": "cuda", "mps": "videotoolbox"}  # FFmpeg's hardware device types, by torch device type


def open_container(path: Path, decoder: HWAccel | None = None) -> InputContainer:
    """Open a local file, optionally with a hardware `decoder`. Raise `InputError` with the cause on failure."""
    if path.stat().st_size == 0:
        raise InputError("the file is empty")
    # Prevent playlists from accessing the network, and headers from causing huge allocations.
    options = {"protocol_whitelist": "file", "max_pixels": str(MAX_PIXELS)}
    try:
        return av.open(path, options=options, hwaccel=decoder)
    except (av.InvalidDataError, av.EOFError):
        with path.open("rb") as file:
            header = file.read(64)
        if header[4:8] == b"ftyp":
            raise InputError("the file's index is missing: the recording or download is truncated") from None
        hint = "; it contains a web page or other text" if header.lstrip().startswith((b"<", b"{")) else ""
        raise InputError(f"not a video, image or audio file{hint}") from None
    except av.FFmpegError as error:
        raise InputError(f"cannot be opened: {error.strerror}") from None


def find_hardware_decoder(path: Path, device: str) -> HWAccel | None:
    """Return the hardware decoder of `device`, such as cuda:0, or None if it cannot decode the first frame."""
    device_type, _, index = device.partition(":")
    if _GPU_DECODERS.get(device_type) not in hwdevices_available():
        return None
    device_index = index if device_type == "cuda" and index else None
    decoder = HWAccel(_GPU_DECODERS[device_type], device_index, allow_software_fallback=False)
    try:
        with open_container(path, decoder) as container:
            return decoder if next(container.decode(video=0), None) else None
    except (InputError, av.FFmpegError, RuntimeError):
        return None


def select_decoder(stream: Any) -> Any:
    """Return the object whose `decode` takes the packets of `stream`. Only libvpx decodes VP8's and VP9's alpha."""
    has_alpha = any(name.lower() == "alpha_mode" and value == "1" for name, value in stream.metadata.items())
    if not has_alpha or stream.codec_context.name not in _ALPHA_DECODERS:
        return stream
    return av.CodecContext.create(_ALPHA_DECODERS[stream.codec_context.name], "r")


def decode_frames(container: InputContainer, stream: Any, on_error: Callable[[], None]) -> Iterator[Any]:
    """Yield the frames of `stream`. Skip corrupt packets and stop at a demuxing error, calling `on_error` for both."""
    decoder = select_decoder(stream)
    try:
        for packet in container.demux(stream):
            if packet.size == 0 and packet.dts is not None:  # A repeat marker; decoders treat it as a flush.
                continue
            # The packet is truncated. A threaded decoder would also silently drop the preceding frames.
            if packet.is_corrupt and stream.type == "video" and "mpeg" not in container.format.name:
                on_error()
                continue
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                on_error()
                continue
            for frame in frames:
                if frame.is_corrupt:
                    on_error()
                yield frame
    except av.FFmpegError:
        on_error()
        yield from decoder.decode(None)


class TimestampCorrector:
    """Fill in missing timestamps, and remove the resets that occur in concatenated files.

    Args:
        reorder_tolerance_s: Backward jumps up to this size are frame reordering, not resets.
    """

    def __init__(self, reorder_tolerance_s: float = 0.0) -> None:
        self._reset_threshold_s = max(_RESET_THRESHOLD_S, reorder_tolerance_s)
        self._offset = 0.0
        self._next_time: float | None = None

    def correct_timestamp(self, timestamp: float | None, duration: float) -> float:
        """Return the corrected time of the next frame, given its `timestamp` and `duration` in seconds."""
        if timestamp is None:
            time = self._next_time or 0.0
        else:
            if self._next_time is not None and timestamp + self._offset < self._next_time - self._reset_threshold_s:
                self._offset = self._next_time - timestamp
            time = timestamp + self._offset
        self._next_time = time + duration if self._next_time is None else max(self._next_time, time + duration)
        return time
