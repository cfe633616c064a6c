"""A figure of a clip's mean saliency per shot."""

import math
from pathlib import Path

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from avsal_torch.inference.results import Result
from avsal_torch.media.source import Source
from avsal_torch.ops.geometry import scale_to_long_side
from avsal_torch.outputs.stored import get_model_name
from avsal_torch.outputs.visualization.heatmap import blend_heatmap, to_heatmap_levels
from avsal_torch.outputs.visualization.overlay import ProgressCallback
from avsal_torch.utils.arrays import iterate_blocks
from avsal_torch.utils.figures import save_figure
from avsal_torch.utils.log import escape_unprintable

_MAX_SHOTS = 59  # With the panel for the whole clip, they fill ten rows.
_MAX_COLUMNS = 6
_BACKGROUND_LEVEL = 64  # grey level behind a heatmap that has no frame
_MIN_PANEL_INCHES, _MIN_GRID_INCHES, _DPI = 2.6, 7.0, 120


def write_summary(path: Path, source: Source, result: Result, on_progress: ProgressCallback) -> None:
    """Write a figure of each shot's mean map over its middle frame, after the clip's mean if it has several shots."""
    boundaries = np.unique([0, *result.time.searchsorted(result.cuts), len(result.time)])
    shots = [range(start, stop) for start, stop in zip(boundaries[:-1].tolist(), boundaries[1:].tolist(), strict=True)]
    selected = sorted(sorted(range(len(shots)), key=lambda index: -len(shots[index]))[:_MAX_SHOTS])
    panel_count = len(selected) + (len(shots) > 1)
    column_count = min(math.ceil(math.sqrt(panel_count)), _MAX_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    panel_inches = max(_MIN_PANEL_INCHES, _MIN_GRID_INCHES / column_count)
    shape = scale_to_long_side(source.shape, round(panel_inches * _DPI))

    panels = []
    for index in selected:
        shot = shots[index]
        frame = source.read_frame_at(result.time[shot[len(shot) // 2]], shape)
        title = f"Shot {index + 1}: {result.time[shot[0]]:.1f} to {result.time[shot[-1]]:.1f} s"
        panels.append(("" if source.is_image else title, frame, _sum_maps(result.saliency[shot.start : shot.stop])))
        on_progress(len(shot))
    if len(shots) > 1:
        panels.insert(0, ("Whole clip", np.full((*shape, 3), _BACKGROUND_LEVEL, np.uint8), _sum_maps(result.saliency)))

    height, width = (pixels / _DPI for pixels in shape)
    figure_size = (column_count * max(width, 2) + 1, row_count * (max(height, 0.5) + 0.35) + 0.5)
    figure = Figure(figure_size, layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (title, frame, map_sum) in zip(grid.flat, panels, strict=False):
        normalized = map_sum / max(map_sum.max(), 1e-12)
        axes.imshow(blend_heatmap(frame, to_heatmap_levels(normalized, result.scale)))
        axes.set_title(title, fontsize=10)
    colours = blend_heatmap(np.full((1, 256, 3), _BACKGROUND_LEVEL, np.uint8), np.arange(256)[None])[0] / 255
    colorbar = figure.colorbar(
        ScalarMappable(cmap=ListedColormap(colours)), ax=grid, shrink=min(0.8, 2 / row_count), aspect=15
    )
    colorbar.set_ticks([0, 1], labels=["none", "peak"])
    title = f"{source.path.name}, model {get_model_name(result.config)}"
    if len(selected) < len(shots):
        title += f": the {len(selected)} longest of {len(shots)} shots"
    figure.suptitle(escape_unprintable(title), parse_math=False)
    save_figure(figure, path)


def _sum_maps(maps: np.ndarray) -> np.ndarray:
    return sum((block.sum(0, dtype=float) for block in iterate_blocks(maps)), np.zeros(maps.shape[1:]))
