"""Real-time capture from a camera, a network stream or a file. Only the latest frame is buffered."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from avsal_torch.errors import InputError
from avsal_torch.media.audio import SAMPLE_RATE, AudioReader
from avsal_torch.media.color import FrameConverter
from avsal_torch.media.container import TimestampCorrector
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import Source
from avsal_torch.ops.geometry import limit_long_side

# FFmpeg's input format and address template, by platform.
_CAMERA_DRIVERS = {
    "linux": ("v4l2", "/dev/video{}"),
    "darwin": ("avfoundation", "{}:none"),
    "win32": ("dshow", "video={}"),
}
_MICROPHONE_DRIVERS = {"linux": ("alsa", "{}"), "darwin": ("avfoundation", "none:{}"), "win32": ("dshow", "audio={}")}
# AVFoundation defaults to 29.97 fps, which built-in cameras reject. Other cameras may support only their default.
_CAMERA_OPTIONS: dict[str, list[dict[str, str]]] = {"darwin": [{"framerate": "30"}, {"framerate": "25"}, {}]}
_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.002  # delay before retrying a device that returned EAGAIN
_MAX_AUDIO_CHUNKS = 256  # Older chunks are discarded if the consumer falls behind.


class Capture(NamedTuple):
    """A captured frame with its audio."""

    time: float  # the source's timestamp, in seconds
    image: np.ndarray  # (H, W, 3) uint8 RGB
    samples: np.ndarray  # (2, N): the audio since the previous capture


class LiveSource:
    """Decode a live source in background threads.

    Args:
        source: A file, a URL, or `camera:N`.
        long_side: Maximum long side of the frames, in pixels.
        microphone: Name of an audio device to capture as well.

    Attributes:
        fps: The nominal frame rate.
        dropped_frame_count: Number of frames that were overwritten before they were read.
        file: The input if `source` is a file, otherwise None.
    """

    def __init__(self, source: str, long_side: int, microphone: str | None = None) -> None:
        self.dropped_frame_count = 0
        self.file: Input | None = None
        self._long_side, self._stopped = long_side, threading.Event()
        self._condition = threading.Condition()
        self._latest: tuple[float, np.ndarray] | None = None
        self._published_audio: deque[np.ndarray] = deque(maxlen=_MAX_AUDIO_CHUNKS)
        self._pending_audio: deque[np.ndarray] = deque(maxlen=_MAX_AUDIO_CHUNKS)
        self._error: Exception | None = None
        self._readers = []
        scheme, _, name = source.partition(":")
        # A camera already runs in real time. Throttling it would delay every frame by the time taken to open it.
        self._is_throttled = scheme not in ("camera", "rtsp", "rtsps")
        if scheme == "camera":
            self._add_video_reader(_open_camera(name or "0"))
        elif "://" in source:
            self._add_video_reader(_open_address(source, timeout=_TIMEOUT_S))
        else:
            self.file = Input(Path(source))
            file_source = self.file.open()
            self.fps = file_source.fps
            self._readers.append(self._read_file(file_source))
        if microphone:
            self._readers.append(self._decode_container(_open_device(_MICROPHONE_DRIVERS, microphone)))

    def read_captures(self, min_interval_s: float = 0) -> Iterator[Capture]:
        """Start decoding, and yield the latest frame on each iteration until the source ends.

        Args:
            min_interval_s: Minimum interval between frames, in seconds. Closer ones are skipped, not dropped.

        Yields:
            The latest frame, with the audio since the previous one.

        Raises:
            InputError: The source failed or timed out.
        """
        threads = [
            threading.Thread(target=self._run_reader, args=[reader, min_interval_s], daemon=True)
            for reader in self._readers
        ]
        for thread in threads:
            thread.start()
        try:
            while True:
                with self._condition:
                    self._condition.wait_for(lambda: self._latest is not None or self._stopped.is_set())
                    if self._latest is None:
                        break
                    samples = np.concatenate([np.zeros((2, 0), np.float32), *self._published_audio], 1)
                    capture = Capture(*self._latest, samples)
                    self._latest = None
                    self._published_audio.clear()
                yield capture
        finally:
            self._stopped.set()
            for thread in threads:
                thread.join(1)
        if self._error:
            raise InputError(f"the source disconnected: {getattr(self._error, 'strerror', self._error)}")

    def _add_video_reader(self, container: InputContainer) -> None:
        if not container.streams.video:
            raise InputError("the source has no video stream")
        self.fps = float(container.streams.video[0].guessed_rate or 30)
        self._readers.append(self._decode_container(container))

    def _run_reader(self, reader: Iterator[tuple[float, np.ndarray]], min_interval_s: float) -> None:
        time_origin, previous_timestamp = None, -np.inf
        try:
            for timestamp, image in reader:
                # Throttle to real time, but resynchronize after a timestamp discontinuity.
                if time_origin is None or abs(time_origin + timestamp - time.monotonic()) > _TIMEOUT_S:
                    time_origin = time.monotonic() - timestamp
                if self._stopped.wait(time_origin + timestamp - time.monotonic() if self._is_throttled else 0):
                    return
                if 0 <= timestamp - previous_timestamp < min_interval_s:
                    continue
                previous_timestamp = timestamp
                with self._condition:
                    self.dropped_frame_count += self._latest is not None
                    self._latest = timestamp, image
                    # Audio is published together with its frame, never ahead of it.
                    self._published_audio.extend(self._pending_audio)
                    self._pending_audio.clear()
                    self._condition.notify()
        except (av.FFmpegError, InputError) as error:
            self._error = error
        finally:
            with self._condition:
                self._stopped.set()
                self._condition.notify()

    def _append_audio(self, samples: np.ndarray) -> None:
        with self._condition:
            self._pending_audio.append(samples)

    def _read_file(self, file: Source) -> Iterator[tuple[float, np.ndarray]]:
        previous_end = round(file.first_timestamp * SAMPLE_RATE)
        with closing(AudioReader(file.audio, file.add_warning)) if file.audio else nullcontext() as reader:
            for frame in file.read_frames(limit_long_side(file.shape, self._long_side)):
                end = round(frame.time * SAMPLE_RATE)
                start, previous_end = max(previous_end, end - SAMPLE_RATE), end
                count = max(0, end - start)
                self._append_audio(reader.read(start, count) if reader else np.zeros((2, 0), np.float32))
                yield frame

    def _decode_container(self, container: InputContainer) -> Iterator[tuple[float, np.ndarray]]:
        converter, resampler = FrameConverter(), av.AudioResampler("fltp", "stereo", SAMPLE_RATE)
        timestamps = TimestampCorrector()
        with container:
            for packet in self._read_packets(container):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # A stream that is joined midway does not start with a keyframe.
                    continue
                for frame in frames:
                    if isinstance(frame, av.AudioFrame):
                        for chunk in resampler.resample(frame):
                            self._append_audio(chunk.to_ndarray())
                    elif isinstance(frame, av.VideoFrame):
                        # The first frames of an RTSP stream have no timestamp.
                        timestamp = timestamps.correct_timestamp(frame.time, 1 / self.fps)
                        shape = limit_long_side((frame.height, frame.width), self._long_side)
                        yield timestamp, converter.convert_to_rgb(frame, shape)

    def _read_packets(self, container: InputContainer) -> Iterator[av.Packet]:
        """Yield packets until the source ends or capture stops. Retry on EAGAIN until the timeout."""
        last_packet_time = time.monotonic()
        while True:
            try:
                for packet in container.demux([*container.streams.video[:1], *container.streams.audio[:1]]):
                    if self._stopped.is_set():
                        return
                    last_packet_time = time.monotonic()
                    yield packet
                return
            except (BlockingIOError, av.ExitError):  # PyAV raises ExitError on its own timeout.
                if time.monotonic() - last_packet_time >= _TIMEOUT_S:
                    raise InputError(f"no data arrived for {_TIMEOUT_S} s") from None
                if self._stopped.wait(_POLL_INTERVAL_S):
                    return


def _open_address(address: str, **options: object) -> InputContainer:
    try:
        return av.open(address, "r", **options)  # type: ignore[call-overload]
    except (av.FFmpegError, ValueError) as error:
        raise InputError(f"cannot be opened: {getattr(error, 'strerror', error)}") from None


def _open_camera(name: str) -> InputContainer:
    *preferred, fallback = _CAMERA_OPTIONS.get(sys.platform, [{}])
    for options in preferred:
        with suppress(InputError):
            return _open_device(_CAMERA_DRIVERS, name, options)
    return _open_device(_CAMERA_DRIVERS, name, fallback)


def _open_device(
    drivers: dict[str, tuple[str, str]], name: str, options: dict[str, str] | None = None
) -> InputContainer:
    driver, template = drivers.get(sys.platform, drivers["linux"])
    return _open_address(template.format(name), format=driver, options=options)
