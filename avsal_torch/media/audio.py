"""Audio decoding, aligned to the video timestamps."""

from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from avsal_torch.errors import InputError
from avsal_torch.media.container import TimestampCorrector, decode_frames, open_container
from avsal_torch.media.source import AudioSource

SAMPLE_RATE = 16000

_MAX_JITTER_S = 0.06  # A larger timestamp deviation is a real gap or overlap.
_SEEK_MARGIN_S = 5.0  # A seek can land after its target, and decoders need pre-roll.
_DAMAGE_WARNING = "part of the audio is damaged and is replaced with silence"


def read_audio_duration(path: Path) -> float:
    """Return the duration in seconds from the header, or 0 if unspecified. Raise `InputError` if there is no audio."""
    with open_container(path) as container:
        if not container.streams.audio:
            raise InputError("the file has no audio stream")
        return (container.duration or 0) / av.time_base


class AudioReader:
    """Read stereo samples by index, with zeros wherever the file has no audio.

    Args:
        source: The file, and its start time on the video timeline.
        warn: Called with a warning if the audio is damaged or cannot be decoded.
        sample_rate: Output sample rate in Hz. The audio is resampled to it.
    """

    def __init__(self, source: AudioSource, warn: Callable[[str], None], sample_rate: int = SAMPLE_RATE) -> None:
        self.sample_rate = sample_rate
        self._source, self._warn = source, warn
        self._chunks: Generator[tuple[int, np.ndarray], None, None] | None = None
        self._buffer: list[tuple[int, np.ndarray]] = []
        self._previous_start = 0

    def read(self, start: int, count: int) -> np.ndarray:
        """Read a range of samples.

        Args:
            start: Index of the first sample; index 0 is at time 0. A smaller value than in the previous call reopens
                the file, which is slow.
            count: Number of samples.

        Returns:
            The samples, (2, count) float32. Non-finite values are replaced with 0.
        """
        end = start + count
        if self._chunks is None or start < self._previous_start:
            self.close()
            self._chunks, self._buffer = self._decode_chunks(start / self.sample_rate), []
        self._previous_start = start
        self._buffer = [(offset, samples) for offset, samples in self._buffer if offset + samples.shape[1] > start]
        while not self._buffer or self._buffer[-1][0] < end:
            if (chunk := next(self._chunks, None)) is None:
                break
            offset, samples = chunk
            if offset + samples.shape[1] > start:
                self._buffer.append(chunk)
        result = np.zeros((2, count), np.float32)
        for offset, samples in self._buffer:
            low, high = max(offset, start), min(offset + samples.shape[1], end)
            if low < high:
                result[:, low - start : high - start] = samples[:, low - offset : high - offset]
        return result if np.isfinite(result).all() else np.nan_to_num(result, posinf=0, neginf=0)

    def close(self) -> None:
        """Close the file."""
        if self._chunks is not None:
            self._chunks.close()

    def _decode_chunks(self, start_time: float) -> Generator[tuple[int, np.ndarray], None, None]:
        """Yield each chunk's first sample index and its samples (2, N), beginning at or before `start_time`."""
        with open_container(self._source.path) as container:
            stream = container.streams.best("audio") or container.streams.audio[0]
            if stream.codec_context is None:
                self._warn("FFmpeg cannot decode the audio codec")
                return
            time_offset = 0.0
            if self._source.start_time is not None:
                time_offset = self._source.start_time - float((stream.start_time or 0) * (stream.time_base or 0))
            if start_time - time_offset - (container.start_time or 0) / av.time_base > 2 * _SEEK_MARGIN_S:
                with suppress(av.FFmpegError):
                    container.seek(round((start_time - time_offset - _SEEK_MARGIN_S) * av.time_base))
            timestamps = TimestampCorrector()
            resampler, resampler_format = None, None
            sample_index, expected_time = 0, 0.0
            for frame in decode_frames(container, stream, lambda: self._warn(_DAMAGE_WARNING)):
                duration = frame.samples / frame.sample_rate
                time = timestamps.correct_timestamp(frame.time, duration) + time_offset
                frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
                if resampler is None or frame_format != resampler_format or abs(time - expected_time) > _MAX_JITTER_S:
                    resampler, resampler_format = av.AudioResampler("fltp", "stereo", self.sample_rate), frame_format
                    sample_index, expected_time = round(time * self.sample_rate), time
                expected_time += duration
                frame.pts = None
                for chunk in resampler.resample(frame):
                    yield sample_index, chunk.to_ndarray()
                    sample_index += chunk.samples
            for chunk in resampler.resample(None) if resampler else []:
                yield sample_index, chunk.to_ndarray()
                sample_index += chunk.samples
