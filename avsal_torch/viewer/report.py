"""Static reports: a directory with one result's page, which opens without a server."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from avsal_torch.inference.results import Result
from avsal_torch.media.source import Source
from avsal_torch.ops.geometry import get_spatial_shape, scale_to_long_side
from avsal_torch.outputs.stored import SUMMARY_FILE_NAME
from avsal_torch.outputs.visualization.heatmap import blend_heatmap, to_heatmap_levels
from avsal_torch.outputs.visualization.overlay import ProgressCallback, write_clip
from avsal_torch.utils.threads import create_thread_pool
from avsal_torch.viewer.pages import BLOCK_FRAME_COUNT, render_page
from avsal_torch.viewer.panel_data import PanelData, encode_colorbar
from avsal_torch.viewer.recorded_gaze import GazeFinder, RecordedGaze
from avsal_torch.viewer.report_index import THUMBNAIL_FILE_NAME
from avsal_torch.viewer.summaries import build_summary

# These files let `avsal view` display a report without its result or input.
PANEL_FILE_NAME, GAZE_FILE_NAME = "pane.json", "gaze.npz"
MEDIA_FILE_NAMES = {False: "clip.mp4", True: "still.png"}  # by `Source.is_image`

_THUMBNAIL_LONG_SIDE = 192


class ReportWriter:
    """Writes the reports of one command, which share one cache of recorded gaze."""

    def __init__(self) -> None:
        self._gaze_finder = GazeFinder()

    def hash_gaze_files(self, path: Path) -> str:
        """Return a hash of the gaze files that the report of the input at `path` shows."""
        return self._gaze_finder.hash_gaze_files(path)

    def write(self, directory: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
        """Write the page, the media file, every block of every layer, and the summary.

        Args:
            directory: The report directory, which must not exist yet.
            source: The opened input.
            result: Its result, including the stream maps.
            on_progress: Receives the number of newly encoded frames. It may raise to cancel.
        """
        (directory / "blocks").mkdir(parents=True)
        data, gaze, media_name = (
            PanelData(result),
            self._gaze_finder.find_gaze(source),
            MEDIA_FILE_NAMES[source.is_image],
        )
        gaze = gaze.select_time_range(result.time[0], result.time[-1]) if gaze else None
        with create_thread_pool(1) as pool:  # The other files are written while the clip is encoded.
            futures = [pool.submit(task) for task in _list_write_tasks(directory, source, data, gaze)]
            write_clip(directory / media_name, source, on_progress)
            for future in futures:
                future.result()
                on_progress(0)  # A cancellation point.
        panel = data.build_metadata() | {"notes": list(dict.fromkeys([*result.notes, *source.warnings]))}
        (directory / PANEL_FILE_NAME).write_text(json.dumps(panel))
        metadata = build_clip_metadata(source.path.name, [panel | {"baseUrl": ""}], (media_name, result.time[0]), gaze)
        (directory / "index.html").write_text(render_page("clip", metadata), "utf-8")


def build_clip_metadata(
    name: str, panels: list[dict[str, Any]], media: tuple[str, float] | None, gaze: RecordedGaze | None
) -> dict[str, Any]:
    """Return the metadata of a clip page. `media` is a file name relative to the page, and its first timestamp."""
    return {
        "name": name,
        "panels": panels,
        "media": media and {"file": media[0], "start": media[1]},
        "gaze": gaze and gaze.build_metadata(),
        "framesPerBlock": BLOCK_FRAME_COUNT,
        "colorbar": encode_colorbar(),
    }


def render_thumbnail(result: Result, source: Source | None) -> Image.Image:
    """Blend the middle map of `result` over its frame, or over black if `source` is None."""
    index, shape = len(result.time) // 2, scale_to_long_side(get_spatial_shape(result.saliency), _THUMBNAIL_LONG_SIDE)
    frame = source.read_frame_at(result.time[index], shape) if source else np.zeros((*shape, 3), np.uint8)
    return Image.fromarray(blend_heatmap(frame, to_heatmap_levels(result.saliency[index], result.scale)))


def _list_write_tasks(
    directory: Path, source: Source, data: PanelData, gaze: RecordedGaze | None
) -> list[Callable[[], None]]:
    """Return short tasks that write the blocks, the thumbnail, the summary and the gaze."""
    result = data.result

    def write_block(name: str, encode_block: Callable[[int], str | None], block_index: int) -> None:
        (directory / "blocks" / f"{name}-{block_index}.js").write_text(encode_block(block_index) or "")

    def write_summary() -> None:
        render_thumbnail(result, source).save(directory / THUMBNAIL_FILE_NAME)
        summary = build_summary(result.config, result.time, gaze.compute_scores(result) if gaze else None)
        (directory / SUMMARY_FILE_NAME).write_text(json.dumps(summary))
        if gaze:
            gaze.save(directory / GAZE_FILE_NAME)

    layers = range(1 + len(result.streams))
    series = [(str(layer), partial(data.encode_block, layer), len(result.time)) for layer in layers]
    series += [("gaze", partial(gaze.encode_block), len(gaze.time))] if gaze else []
    block_tasks = [
        partial(write_block, name, encode_block, block_index)
        for name, encode_block, frame_count in series
        for block_index in range(math.ceil(frame_count / BLOCK_FRAME_COUNT))
    ]
    return [*block_tasks, write_summary]
