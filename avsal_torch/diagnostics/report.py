"""Rendering the report of `avsal check`: one self-contained HTML file without scripts."""

import io
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from avsal_torch.diagnostics.correction_search import SHIFTS_S
from avsal_torch.diagnostics.loaded_gaze import LoadedGaze, sample_uniformly
from avsal_torch.gaze.stimulus import Study
from avsal_torch.inference.jobs import INPUT_ERRORS
from avsal_torch.ops.geometry import scale_to_long_side
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.signatures import SOFTWARE
from avsal_torch.viewer.pages import encode_data_url

_TEMPLATE_NAME = "report.html.jinja"
_MAX_VIDEOS, _FRAMES_PER_VIDEO, _MAX_IMAGES = 8, 4, 12
_PREVIEW_LONG_SIDE, _MARKER_RADIUS, _MAX_MARKERS = 300, 3, 300
_MAX_HEADER_TABLES = 4
_STATUSES = ["used", "missing", "off-screen", "on no frame"]
_MIN_USED_FRACTION = 0.75  # Observers and stimuli with a lower fraction of used fixations are highlighted.


class _Table(NamedTuple):
    header: list[str]
    rows: list[list]
    highlighted: Sequence[bool] = ()  # per row; empty for none


def render_report(
    dataset_name: str,
    study: Study,
    loaded_gazes: Sequence[LoadedGaze],
    findings: list[str],
    success_message: str,
    shift_gains: np.ndarray,
) -> str:
    """Render the report.

    Args:
        dataset_name: The name in the title.
        study: The settings and the file summaries.
        loaded_gazes: The gaze to draw and count.
        findings: Validation errors and suggested corrections.
        success_message: Displayed if `findings` is empty.
        shift_gains: The gain for each of `SHIFTS_S`, or an empty array to omit the timing plot.

    Returns:
        The HTML document.
    """
    environment = Environment(
        loader=PackageLoader("avsal_torch.diagnostics"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    settings = asdict(study.settings)
    file_rows = [[file.path.name, file.format, file.row_count, file.result] for file in study.files]
    return environment.get_template(_TEMPLATE_NAME).render(
        generator=SOFTWARE,
        dataset_name=dataset_name,
        findings=findings,
        success_message=success_message,
        changed_settings={name: value for name, value in settings.items() if value != getattr(GazeSettings, name)},
        file_table=_Table(["file", "format", "rows", "read as"], file_rows),
        header_tables=_build_header_tables(study),
        previews=list(_render_previews(loaded_gazes)),
        timing_plot_url=_plot_shift_gains(shift_gains) if len(shift_gains) else None,
        count_tables=_build_count_tables(loaded_gazes) if loaded_gazes else {},
    )


def _build_header_tables(study: Study) -> list[tuple[str, _Table]]:
    """Return the format name and the source of each role, once per distinct combination among the files."""
    distinct = dict.fromkeys((file.format, tuple(file.headers.items())) for file in study.files)
    return [
        (format_name, _Table(["role", "read from"], [list(pair) for pair in headers]))
        for format_name, headers in list(distinct)[:_MAX_HEADER_TABLES]
    ]


def _build_count_tables(loaded_gazes: Sequence[LoadedGaze]) -> dict[str, _Table]:
    """Count the fixations with each status, per observer and per stimulus."""
    fixations = pd.concat(
        [loaded.gaze.fixations[["observer", "status"]].assign(stimulus=loaded.stimulus.name) for loaded in loaded_gazes]
    )
    fixations = fixations.astype({"observer": str}).replace({"observer": {"": "not named"}})
    tables = {}
    for key, other_key, other_header in (("observer", "stimulus", "stimuli"), ("stimulus", "observer", "observers")):
        counts = fixations.groupby([key, "status"], observed=False).size().unstack()[_STATUSES]
        is_low = counts["used"] < _MIN_USED_FRACTION * counts.sum(axis=1)
        counts.insert(0, other_header, fixations.groupby(key)[other_key].nunique())
        tables[key] = _Table([key, *counts], counts.reset_index().to_numpy().tolist(), is_low.tolist())
    return tables


def _render_previews(loaded_gazes: Sequence[LoadedGaze]) -> Iterator[tuple[str, str]]:
    """Yield the data URL and the caption of each sampled frame."""
    videos = sample_uniformly([loaded for loaded in loaded_gazes if loaded.is_video], _MAX_VIDEOS)
    images = sample_uniformly([loaded for loaded in loaded_gazes if not loaded.is_video], _MAX_IMAGES)
    for loaded in videos + images:
        for frame_index in sample_uniformly(range(len(loaded.times)), _FRAMES_PER_VIDEO):
            caption = loaded.stimulus.name + (f" at {loaded.times[frame_index]:.1f} s" if loaded.is_video else "")
            with suppress(*INPUT_ERRORS, StopIteration):  # A corrupt or truncated video may lack this frame.
                yield encode_data_url(_draw_gaze(loaded, frame_index), "jpeg", quality=85), caption


def _draw_gaze(loaded: LoadedGaze, frame_index: int) -> Image.Image:
    media_input = loaded.stimulus.input
    source = (replace(media_input, start=loaded.times[frame_index]) if frame_index else media_input).open()
    with closing(source.read_frames(scale_to_long_side(loaded.shape, _PREVIEW_LONG_SIDE))) as frames:
        image = Image.fromarray(next(frames).image)
    gaze, draw = loaded.gaze, ImageDraw.Draw(image)
    for entry in sample_uniformly(np.flatnonzero(gaze.frame == frame_index), _MAX_MARKERS):
        colour = tuple(map(int, colormaps["tab10"](int(gaze.observer[entry]) % 10, bytes=True)[:3]))
        draw.circle((gaze.x[entry] * image.width, gaze.y[entry] * image.height), _MARKER_RADIUS, colour, "white")
    return image


def _plot_shift_gains(shift_gains: np.ndarray) -> str:
    """Return the plot as a data URL."""
    figure = Figure((6, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(SHIFTS_S, shift_gains)
    axes.axvline(0, color="0.5", linestyle=":")
    axes.set(xlabel="shift added to gaze times (s)", ylabel="gain (bits per fixation)")
    figure.savefig(buffer := io.BytesIO(), dpi=100)
    return encode_data_url(Image.open(buffer), "png")
