"""Encoding of an input in a browser-compatible format, with or without a heatmap overlay."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

import numpy as np

from avsal_torch.inference.results import Result
from avsal_torch.media.audio import AudioReader
from avsal_torch.media.source import Source
from avsal_torch.media.writer import PREVIEW_X264_OPTIONS, composite_layers, write_png, write_video
from avsal_torch.ops.geometry import Shape, scale_to_long_side
from avsal_torch.outputs.visualization.heatmap import apply_palette, blend_heatmap, iterate_heatmap_levels
from avsal_torch.utils.threads import prefetch

T = TypeVar("T")
ProgressCallback = Callable[[int], object]  # receives the number of frames completed since the previous call

_MIN_LONG_SIDE, _MAX_LONG_SIDE = 320, 960  # pixels
_AUDIO_SAMPLE_RATE = 48000
_PREFETCH_DEPTH = 16  # frames; keyframes take much longer than others to decode and to encode


def write_overlay(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    """Encode `source` with the maps of `result` as a heatmap overlay. See `write_clip`."""
    write_clip(path, source, on_progress, iterate_heatmap_levels(result))


def write_clip(
    path: Path, source: Source, on_progress: ProgressCallback, heatmaps: Iterator[np.ndarray] | None = None
) -> None:
    """Encode a video as MP4 with its audio, or an image as PNG.

    Args:
        path: The output file.
        source: The opened input.
        on_progress: Called with 1 after each video frame.
        heatmaps: uint8 levels (h, w) to blend over each frame.
    """
    if source.is_image:
        ((_, image),) = source.read_frames(_get_display_shape(source))
        write_png(path, image if heatmaps is None else blend_heatmap(image, next(heatmaps)))
        return

    def report_progress(items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            on_progress(1)

    frames = source.read_frames_for_encoding(_get_display_shape(source))
    if heatmaps is not None:
        frames = composite_layers(frames, map(apply_palette, heatmaps))
    with ExitStack() as stack:
        audio_reader = source.audio and stack.enter_context(
            closing(AudioReader(source.audio, source.add_warning, _AUDIO_SAMPLE_RATE))
        )
        frames = stack.enter_context(closing(prefetch(frames, _PREFETCH_DEPTH)))
        write_video(path, report_progress(frames), source.fps, audio_reader, PREVIEW_X264_OPTIONS)


def _get_display_shape(source: Source) -> Shape:
    height, width = scale_to_long_side(source.shape, min(max(*source.shape, _MIN_LONG_SIDE), _MAX_LONG_SIDE))
    return height + height % 2, width + width % 2  # 4:2:0 chroma subsampling requires even dimensions.
