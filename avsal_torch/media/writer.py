"""Encoding of browser-compatible outputs: MP4 with H.264 and AAC, and PNG."""

from collections.abc import Generator, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Protocol

import av
import numpy as np
from av.container import OutputContainer
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from avsal_torch.errors import InputError
from avsal_torch.media.color import BT601, BT709
from avsal_torch.media.source import Frame
from avsal_torch.media.synthetic import Scene

_TIME_BASE = Fraction(1, 90000)  # MPEG's clock, which is divisible by all common frame rates
_AUDIO_CHUNK_S = 0.5  # Audio is encoded once more than this duration is pending.
_DEFAULT_X264_OPTIONS = {"preset": "superfast", "crf": "23"}
# For previews. The default preset would take as long as the model, and rate control a third of the encoding time.
PREVIEW_X264_OPTIONS = {"preset": "ultrafast", "qp": "27"}

EncodableFrame = np.ndarray | av.VideoFrame  # uint8 RGB (H, W, 3), or YUV from `Source.read_frames_for_encoding`


class SampleReader(Protocol):
    """Stereo audio that can be read by sample index, such as an `AudioReader`."""

    sample_rate: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Return the samples (2, count) from index `start`."""


class ArrayAudioReader:
    """A `SampleReader` for a waveform in memory.

    Args:
        waveform: Mono samples (N,), starting at time 0.
        sample_rate: Their sample rate, in Hz.
    """

    def __init__(self, waveform: np.ndarray, sample_rate: int) -> None:
        self._waveform, self.sample_rate = waveform.astype(np.float32), sample_rate

    def read(self, start: int, count: int) -> np.ndarray:
        """Return the samples (2, count) from index `start`, zero-padded past the end of the waveform."""
        samples = self._waveform[start : start + count]
        return np.tile(np.pad(samples, (0, count - len(samples))), (2, 1))


def write_video(
    path: Path,
    frames: Iterable[tuple[float, EncodableFrame]],
    fps: float,
    audio: SampleReader | None = None,
    x264_options: dict[str, str] = _DEFAULT_X264_OPTIONS,
) -> None:
    """Encode frames and their audio as an MP4 file.

    Args:
        path: The output file.
        frames: Pairs of a time in seconds and a frame of even height and width. Times are shifted to start at 0.
        fps: The nominal frame rate, which sets the duration of the last frame.
        audio: Audio on the same timeline as `frames`, or None.
        x264_options: Options of the x264 encoder.
    """
    try:
        _encode_mp4(path, frames, fps, audio, x264_options)
    except av.FFmpegError as error:
        raise InputError(f"cannot write {path.name}: {error.strerror}") from None


def write_scene(path: Path, scene: Scene, disc_index: int = 0) -> None:
    """Encode a synthetic scene as an MP4 file.

    Args:
        path: The output file.
        scene: The scene.
        disc_index: The disc whose waveform is the audio track: 0 for the left one, 1 for the right one.
    """
    frames = (Frame(index / scene.fps, image) for index, image in enumerate(scene.video.movedim(1, -1).numpy()))
    write_video(path, frames, scene.fps, ArrayAudioReader(scene.waveforms[disc_index].numpy(), scene.sample_rate))


def write_png(path: Path, image: np.ndarray) -> None:
    """Write an uncompressed PNG file. Compression would take as long as the model and save only a third of the size.

    Args:
        path: The output file.
        image: (H, W, 3) uint8 RGB.
    """
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.thread_count = *image.shape[:2], "rgb24", 1
    encoder.options = {"pred": "none", "compression_level": "0"}
    packets = encoder.encode(av.VideoFrame.from_ndarray(image, "rgb24")) + encoder.encode(None)
    path.write_bytes(b"".join(map(bytes, packets)))


def composite_layers(
    frames: Iterable[tuple[float, EncodableFrame]], layers: Iterable[np.ndarray]
) -> Generator[tuple[float, av.VideoFrame], None, None]:
    """Alpha-composite one layer over each frame.

    Args:
        frames: Pairs of a time in seconds and a frame.
        layers: One uint8 RGBA array (h, w, 4) per frame. It is resized to the frame's shape.

    Yields:
        Pairs of the time and the composited YUV frame, for `write_video`.
    """
    frame_reformatter, layer_reformatter, graph = VideoReformatter(), VideoReformatter(), Graph()
    graph.threads = 1
    inputs: list[FilterContext] = []
    for index, ((time, image), layer) in enumerate(zip(frames, layers, strict=True)):
        background = _convert_to_yuv(image, frame_reformatter)
        foreground = layer_reformatter.reformat(
            av.VideoFrame.from_ndarray(layer, "rgba"),
            background.width,
            background.height,
            "yuva420p",
            dst_colorspace=Colorspace.ITU709 if background.colorspace == BT709 else Colorspace.ITU601,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        inputs = inputs or _configure_overlay_graph(graph, background, foreground)
        for buffer, frame in zip(inputs, (background, foreground), strict=True):
            frame.pts, frame.time_base = index, _TIME_BASE  # The filter pairs its inputs by timestamp.
            buffer.push(frame)
        blended = graph.vpull()
        blended.colorspace = background.colorspace
        yield time, blended


def _configure_overlay_graph(graph: Graph, *templates: av.VideoFrame) -> list[FilterContext]:
    overlay = graph.add("overlay")
    inputs = [
        graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=_TIME_BASE) for frame in templates
    ]
    for index, buffer in enumerate(inputs):
        buffer.link_to(overlay, 0, index)
    overlay.link_to(graph.add("buffersink"))
    graph.configure()
    return inputs


def _convert_to_yuv(image: EncodableFrame, reformatter: VideoReformatter) -> av.VideoFrame:
    if isinstance(image, av.VideoFrame):
        return image
    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")
    return reformatter.reformat(
        frame, format="yuv420p", dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG, threads=1
    )


def _encode_mp4(
    path: Path,
    frames: Iterable[tuple[float, EncodableFrame]],
    fps: float,
    audio: SampleReader | None,
    x264_options: dict[str, str],
) -> None:
    with av.open(path, "w", format="mp4", options={"movflags": "+faststart"}) as container:
        video = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), dict(x264_options))
        encoder, reformatter = video.codec_context, VideoReformatter()
        encoder.time_base, encoder.thread_count = _TIME_BASE, 1
        audio_encoder = _AudioEncoder(container, audio) if audio else None
        start_time, time, pts = None, 0.0, -1
        for time, image in frames:
            frame = _convert_to_yuv(image, reformatter)
            if start_time is None:
                start_time, encoder.height, encoder.width = time, frame.height, frame.width
                encoder.colorspace = BT709 if frame.colorspace == BT709 else BT601
            pts = max(pts + 1, round((time - start_time) / _TIME_BASE))
            frame.pts, frame.time_base, frame.pict_type = pts, _TIME_BASE, av.video.frame.PictureType.NONE
            container.mux(video.encode(frame))
            if audio_encoder:
                audio_encoder.encode_until(start_time, time, _AUDIO_CHUNK_S)
        container.mux(video.encode(None))
        if audio_encoder and start_time is not None:
            audio_encoder.encode_until(start_time, time + 1 / fps, 0)
            container.mux(audio_encoder.stream.encode(None))


class _AudioEncoder:
    def __init__(self, container: OutputContainer, audio: SampleReader) -> None:
        self.stream = container.add_stream("aac", audio.sample_rate, {"aac_coder": "fast"}, layout="stereo")
        self._container, self._audio, self._sample_count = container, audio, 0

    def encode_until(self, start_time: float, time: float, max_pending_s: float) -> None:
        """Encode the audio from `start_time` to `time`, until at most `max_pending_s` seconds remain."""
        sample_rate = self._audio.sample_rate
        while (count := round((time - start_time) * sample_rate) - self._sample_count) > max_pending_s * sample_rate:
            samples = self._audio.read(round(start_time * sample_rate) + self._sample_count, min(count, sample_rate))
            chunk = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
            chunk.sample_rate, chunk.pts = sample_rate, self._sample_count
            self._container.mux(self.stream.encode(chunk))
            self._sample_count += chunk.samples
