"""Writers for the output kinds of `--save`, except the `.npz` file and the report.

Every writer takes an output path that does not exist yet, the opened input, its result, and a progress callback.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from avsal_torch.inference.results import Result
from avsal_torch.media.source import Source
from avsal_torch.ops.peaks import attention_points
from avsal_torch.outputs.map_images import write_map_image
from avsal_torch.outputs.visualization.overlay import ProgressCallback, write_overlay
from avsal_torch.presets.serialization import write_provenance
from avsal_torch.utils.arrays import iterate_blocks
from avsal_torch.utils.table_writer import write_csv


def write_pngs(directory: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    """Write each map as a greyscale PNG file, named by its frame index."""
    directory.mkdir()
    for index, saliency in enumerate(chain.from_iterable(iterate_blocks(result.saliency)), result.first_frame):
        write_map_image(directory / f"{index:06d}.png", saliency, result.scale)
        on_progress(1)


def write_points(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    """Write a CSV file of each frame's attention points, in display pixels."""
    height, width = source.shape

    def generate_rows() -> Iterator[list[object]]:
        yield ["frame", "time_s", "rank", "x", "y", "saliency"]
        points_by_frame = chain.from_iterable(
            attention_points(torch.from_numpy(block)) for block in iterate_blocks(result.saliency)
        )
        frames = zip(result.time.tolist(), points_by_frame, strict=True)
        for index, (time, points) in enumerate(frames, result.first_frame):
            for rank, (x, y, value) in enumerate(points.tolist(), 1):
                if not np.isnan(value):
                    yield [index, round(time, 4), rank, round(x * width, 1), round(y * height, 1), value]
            on_progress(1)

    write_csv(path, generate_rows())


def write_tracks(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    """Write a CSV file with one row per face and frame."""
    tracks = result.tracks
    assert tracks is not None and tracks.dtype.names
    rows = (
        [round(time, 4), face_id, *(round(value, 1) for value in box), round(speaking, 3), round(fraction, 4)]
        for block in iterate_blocks(tracks)
        for time, face_id, *box, speaking, fraction in block.tolist()
    )
    write_csv(path, chain([tracks.dtype.names], rows))


def _write_provenance(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    names = ("input", "input_hash", "audio_hash", "model", "weights")
    write_provenance(path, {name: result.config[name] for name in names})


def _write_panels(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    from avsal_torch.outputs.visualization.panels import write_panels  # Importing matplotlib.figure takes 0.5 s.

    write_panels(path, source, result)


def _write_summary(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    from avsal_torch.outputs.visualization.summary import write_summary

    write_summary(path, source, result, on_progress)


def _write_map_video(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    result.save(path)


WRITERS: dict[str, Callable[[Path, Source, Result, ProgressCallback], None]] = {
    "video": _write_map_video,
    "overlay": write_overlay,
    "summary": _write_summary,
    "panels": _write_panels,
    "png": write_pngs,
    "points": write_points,
    "tracks": write_tracks,
    "provenance": _write_provenance,
}
