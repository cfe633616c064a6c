"""Decoding of the frames of a video file."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
from av.container import InputContainer

from avsal_torch.errors import InputError
from avsal_torch.media.aperture import Aperture
from avsal_torch.media.color import FrameConverter
from avsal_torch.media.container import TimestampCorrector, decode_frames, find_hardware_decoder, open_container
from avsal_torch.media.source import TIME_TOLERANCE_S, AudioSource, Frame, Source, check_frame_size
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.resampling import check_fps

T = TypeVar("T")

_MIN_PIXELS_FOR_GPU_DECODING = 1e9  # 45 s of 720p. Initializing the GPU decoder takes as long as decoding a short clip.
_MAX_REORDER_DEPTH = 16  # H.264's limit on the frames between decoding and display
_TRANSPORT_PACKET_SIZES = (188, 192, 204)  # bytes
_FULL_HD_PIXELS = 1920 * 1080
_SEEK_MARGIN_S = 5.0  # A seek can land after its target.

_FPS_PROBE_PACKETS = 300
_FRAME_INTERVAL_TOLERANCE = 0.4  # Intervals within this fraction of the median are averaged.
_HEADER_FPS_TOLERANCE = 0.02  # Within this fraction of the estimate, the header's frame rate is more precise.
_MIN_AVERAGE_FPS_RATIO = 1.5  # The file's average frame rate is used if it exceeds the estimate by this factor,
_MAX_SCREEN_FPS = 240  # up to this limit.

# The header of an intact file may overstate its duration by the sum of these.
_DURATION_TOLERANCE_S, _DURATION_TOLERANCE_FRAMES = 0.5, 3
_DAMAGE_WARNING = "part of the file is damaged or missing; only the decodable frames have maps"


@dataclass(frozen=True)
class Orientation:
    """The transposition and flips that make a coded frame upright."""

    transposed: bool = False
    row_step: int = 1
    column_step: int = 1

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "Orientation":
        """Read the orientation from the display matrix of `frame`."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # The coded pixel (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        transposed = abs(b) > abs(a)
        row_scale, column_scale = (b, c) if transposed else (d, a)
        return cls(transposed, -1 if row_scale < 0 else 1, -1 if column_scale < 0 else 1)

    def transform_shape(self, shape: Shape) -> Shape:
        """Convert a coded shape to the display shape, or the reverse."""
        return (shape[1], shape[0]) if self.transposed else shape

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        """Return an upright view of the coded `image` (H, W, 3)."""
        return (image.swapaxes(0, 1) if self.transposed else image)[:: self.row_step, :: self.column_step]


@dataclass
class VideoSource(Source):
    """A video file in any format that FFmpeg can decode."""

    orientation: Orientation = Orientation()
    aperture: Aperture = Aperture()  # noqa: RUF009 - immutable

    @classmethod
    def open(cls, path: Path) -> "VideoSource":
        """Read the headers and the first frame, and estimate the frame rate."""
        with open_container(path) as container:
            stream = _select_video_stream(container)
            check_frame_size(stream.codec_context.height or 1, stream.codec_context.width or 1)
            first_frame = next(decode_frames(container, stream, lambda: None), None)
            if first_frame is None:
                raise InputError("no frame of the video could be decoded")
            check_frame_size(first_frame.height, first_frame.width)
            orientation, coded_shape = Orientation.from_frame(first_frame), (first_frame.height, first_frame.width)
            aperture = Aperture.from_stream(stream, coded_shape)
            height, width = aperture.get_cropped_shape(coded_shape)
            shape = orientation.transform_shape((height, max(1, round(width * (stream.sample_aspect_ratio or 1)))))
            audio = AudioSource(path, None) if container.streams.audio else None
            track_count, duration = len(container.streams.audio), _get_duration(container, stream)
        with open_container(path) as container:
            fps = _estimate_fps(container, _select_video_stream(container))
        check_fps(fps)
        expected_frames = round(duration * fps) if duration else None
        source = cls(path, shape, fps, first_frame.time or 0.0, expected_frames, audio)
        source.orientation, source.aperture = orientation, aperture
        if track_count > 1:
            source.add_warning(
                f"the file has {track_count} audio tracks; using the default one (override with --audio)"
            )
        return source

    def read_frames(self, shape: Shape) -> Generator[Frame, None, None]:
        converter = FrameConverter()
        full_shape, crop = self.aperture.compute_resize_and_crop(self.orientation.transform_shape(shape))

        def convert_frame(frame: av.VideoFrame) -> np.ndarray:
            return self.orientation.transform_image(converter.convert_to_rgb(frame, full_shape)[crop])

        for time, image in self._read_range(convert_frame):
            yield Frame(time, image)

    def read_frames_for_encoding(self, shape: Shape) -> Generator[tuple[float, Any], None, None]:
        if self.orientation != Orientation() or self.aperture != Aperture():
            return self.read_frames(shape)
        return self._read_range(partial(FrameConverter().convert_for_encoding, shape=shape))

    def list_times_before(self, end_time: float) -> list[float]:
        """List frame timestamps from the packets where those are reliable, which is much faster than decoding."""
        times = []
        with open_container(self.path) as container, suppress(av.FFmpegError):
            stream = _select_video_stream(container)
            if not _can_seek(container, stream):
                return super().list_times_before(end_time)
            for packet in (packet for packet in container.demux(stream) if packet.size):
                if packet.pts is None or packet.time_base is None:
                    return super().list_times_before(end_time)
                times.append(float(packet.pts * packet.time_base))
                if min(times[-_MAX_REORDER_DEPTH - 1 :]) > end_time:
                    break
        return sorted(time for time in times if self.first_timestamp <= time + TIME_TOLERANCE_S < end_time)

    def _read_range(self, convert: Callable[[av.VideoFrame], T]) -> Generator[tuple[float, T], None, None]:
        converted = ((time, convert(frame)) for time, frame in self._decode_frames())
        for time, image in _sort_timestamps(converted, self.fps):
            if time >= self.end - TIME_TOLERANCE_S:
                return
            if self.is_in_range(time):
                yield time, image

    def _decode_frames(self) -> Iterator[tuple[float, av.VideoFrame]]:
        timestamps, decoded_end = TimestampCorrector(reorder_tolerance_s=_MAX_REORDER_DEPTH / self.fps), -math.inf
        is_large = (self.expected_frame_count or 0) * math.prod(self.shape) > _MIN_PIXELS_FOR_GPU_DECODING
        hardware_decoder = find_hardware_decoder(self.path, self.decoder_device) if is_large else None
        with open_container(self.path, hardware_decoder) as container:
            stream = _select_video_stream(container)
            # Threaded decoding uses 20% more CPU time, so it helps only if cores are idle or decoding dominates.
            is_single_threaded = self.is_cpu_saturated and math.prod(self.shape) <= _FULL_HD_PIXELS
            stream.codec_context.thread_type = "NONE" if is_single_threaded else "AUTO"
            if _can_seek(container, stream) and self.start - _SEEK_MARGIN_S > self.first_timestamp:
                with suppress(av.FFmpegError):
                    container.seek(round((self.start - _SEEK_MARGIN_S) * av.time_base))
            for frame in decode_frames(container, stream, lambda: self.add_warning(_DAMAGE_WARNING)):
                time = timestamps.correct_timestamp(frame.time, 1 / self.fps)
                decoded_end = max(decoded_end, time + float((frame.duration or 0) * (frame.time_base or 0)))
                yield time, frame
            header_end = _get_header_end_time(container, stream, self.first_timestamp)
            # Threaded decoders do not always flag a truncated last frame, so check for a truncated transport packet.
            file_size = container.size or 0
            if container.format.name == "mpegts" and all(file_size % size for size in _TRANSPORT_PACKET_SIZES):
                self.add_warning(_DAMAGE_WARNING)
        tolerance = _DURATION_TOLERANCE_S + _DURATION_TOLERANCE_FRAMES / self.fps
        if decoded_end > -math.inf and header_end - decoded_end > tolerance:
            self.add_warning(_DAMAGE_WARNING)


def _select_video_stream(container: InputContainer) -> av.VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
    if not streams:
        raise InputError("the file has no video stream; to use it as the audio of another input, pass it with --audio")
    best = container.streams.best("video")
    stream = next((s for s in streams if s is best), streams[0])
    if stream.codec_context is None:
        raise InputError("FFmpeg cannot decode the video codec")
    return stream


def _can_seek(container: InputContainer, stream: av.VideoStream) -> bool:
    # Transport streams have no index: a seek in them can land after the target keyframe.
    # Raw streams have no timestamps: after a seek, their frame times would restart at 0.
    return "mpeg" not in container.format.name and stream.start_time is not None


def _get_duration(container: InputContainer, stream: av.VideoStream) -> float:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base


def _get_header_end_time(container: InputContainer, stream: av.VideoStream, first_time: float) -> float:
    """Return the end time of the video stream from the header, or 0 if the format has no per-stream duration."""
    if "matroska" in container.format.name:
        parts = stream.metadata.get("DURATION", "0").split(":")
        with suppress(ValueError):
            return sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
    if container.format.name == "avi" and stream.time_base:
        return float(stream.frames * stream.time_base)
    return first_time + _get_duration(container, stream) if "mp4" in container.format.name else 0.0


def _estimate_fps(container: InputContainer, stream: av.VideoStream) -> float:
    """Estimate the dominant frame rate from packet timestamps. No header specifies it for variable-rate video."""
    timestamps = []
    with suppress(av.FFmpegError):
        for packet in islice(container.demux(stream), _FPS_PROBE_PACKETS):
            timestamps.append(packet.dts if container.format.name == "avi" else packet.pts)
    unique_timestamps = np.unique([timestamp for timestamp in timestamps if timestamp is not None])
    intervals = np.diff(unique_timestamps) * float(stream.time_base or 0)
    header_fps = float(stream.guessed_rate or 25)
    if len(intervals) < 2:
        return header_fps
    median = np.quantile(intervals, 0.5, method="lower")
    # Average the intervals, because containers round timestamps to milliseconds.
    measured_fps = 1 / intervals[abs(intervals - median) < _FRAME_INTERVAL_TOLERANCE * median].mean()
    # A screen recording can start with a static screen at a low frame rate.
    average_fps = float(stream.average_rate or 0)
    fps = average_fps if _MIN_AVERAGE_FPS_RATIO * measured_fps < average_fps <= _MAX_SCREEN_FPS else float(measured_fps)
    return header_fps if abs(header_fps / fps - 1) < _HEADER_FPS_TOLERANCE else fps


def _sort_timestamps(frames: Iterable[tuple[float, T]], fps: float) -> Iterator[tuple[float, T]]:
    """Sort the timestamps but not the frames: decoders output frames in display order but may permute timestamps."""
    images: deque[T] = deque()
    times: list[float] = []
    previous_time = -math.inf

    def pop_frames(retained_count: int) -> Iterator[tuple[float, T]]:
        nonlocal previous_time
        while len(images) > retained_count:
            previous_time = max(heapq.heappop(times), previous_time + 0.01 / fps)
            yield previous_time, images.popleft()

    for time, image in frames:
        heapq.heappush(times, time)
        images.append(image)
        yield from pop_frames(_MAX_REORDER_DEPTH)
    yield from pop_frames(0)
