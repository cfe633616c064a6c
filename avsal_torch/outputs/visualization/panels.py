"""A figure of sample frames with their stream maps and fused maps, like Fig. 10 of the four-stream paper."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from avsal_torch.inference.results import Result
from avsal_torch.media.source import Source
from avsal_torch.ops.geometry import scale_to_long_side
from avsal_torch.outputs.visualization.heatmap import blend_heatmap, get_stream_display_max, to_heatmap_levels
from avsal_torch.utils.figures import save_figure

_ROW_COUNT = 3
_PANEL_PIXELS = 320
_PANEL_INCHES = 2.4


def write_panels(path: Path, source: Source, result: Result) -> None:
    """Write the figure to `path`, with three evenly spaced frames as rows. `result` must include the stream maps."""
    indices = np.unique(((np.arange(_ROW_COUNT) + 0.5) * len(result.time) / _ROW_COUNT).astype(int))
    titles = ["frame", *result.streams, "saliency", "overlay"]
    shape = scale_to_long_side(source.shape, _PANEL_PIXELS)
    height, width = (_PANEL_INCHES * pixels / _PANEL_PIXELS for pixels in shape)
    figure_size = (max(width, 1) * len(titles) + 0.3, (height + 0.05) * len(indices) + 0.35)
    figure = Figure(figure_size, layout="constrained")
    grid = figure.subplots(len(indices), len(titles), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, index in zip(grid, indices, strict=True):
        frame = source.read_frame_at(result.time[index], shape)
        levels = to_heatmap_levels(result.saliency[index], result.scale)
        row[0].imshow(frame)
        if not source.is_image:
            row[0].set_ylabel(f"{result.time[index]:.2f} s")
        for axes, (name, maps) in zip(row[1:], result.streams.items(), strict=False):
            display_max = get_stream_display_max(result.roles[name], maps[indices])
            axes.imshow(maps[index], cmap="gray", vmin=0, vmax=display_max, interpolation="bilinear")
        row[-2].imshow(levels, cmap="gray", vmin=0, vmax=255, interpolation="bilinear")
        row[-1].imshow(blend_heatmap(frame, levels))
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=11, parse_math=False)
    save_figure(figure, path)
