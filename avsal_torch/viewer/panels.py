"""Request handlers for one model's panel on a clip page, backed by a result or by a report."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from avsal_torch.inference.results import Result
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import TIME_ROUNDING_S
from avsal_torch.outputs.stored import SUMMARY_FILE_NAME, StoredOutputs
from avsal_torch.utils.files import read_json
from avsal_torch.viewer.fusion_controls import FusionControls
from avsal_torch.viewer.pages import encode_data_url
from avsal_torch.viewer.panel_data import PanelData
from avsal_torch.viewer.report import PANEL_FILE_NAME, render_thumbnail
from avsal_torch.viewer.report_index import THUMBNAIL_FILE_NAME
from avsal_torch.viewer.server import Query
from avsal_torch.viewer.summaries import build_summary

if TYPE_CHECKING:
    from avsal_torch.viewer.media_source import MediaSource

_BLOCK_PATH_PATTERN = r"blocks/(\d{1,3})-(\d{1,9})\.js"


class ResultPanel:
    """A panel backed by a result, whose stream maps can be fused again with other settings.

    Args:
        result: The result.
        item: Its input, if that was found.
        model: Its model as the value of `--model`, if known.
        overrides: Its model's overrides, as values of `--set`.
        report_path: Its report directory, if it has one.
    """

    def __init__(
        self,
        result: Result,
        item: Input | None,
        model: str | None,
        overrides: Sequence[str],
        report_path: Path | None = None,
    ) -> None:
        self.input_name, self.item, self.report_path = Path(result.config["input"]).name, item, report_path
        self.timestamps, self._result, self._model = result.time, result, model or "MODEL"
        self._overrides = overrides
        if item and "picture" not in result.config:
            result.config["picture"] = item.open().shape
        self._data = PanelData(result)

    def build_metadata(self) -> dict[str, Any]:
        """Return the data that the page needs before it loads any block."""
        metadata = self._data.build_metadata()
        if self._result.config.get("live"):  # No command reproduces a live result.
            return metadata
        if not self._result.streams:
            metadata["notes"].append("Layers and sliders require the stream maps: use --save maps,streams.")
        return metadata | {
            "command": self._controls.format_command({}),
            "slidersByKind": self._controls.list_sliders() if self._result.streams else None,
        }

    def build_summary(self, media_source: "MediaSource") -> dict[str, Any]:
        """Return the summary of the displayed range, with scores and a thumbnail."""
        bounds = [media_source.first_time - TIME_ROUNDING_S, media_source.last_time + TIME_ROUNDING_S]
        start, stop = self.timestamps.searchsorted(bounds)
        if start == stop:
            return {"error": "no map in this range"}
        excerpt = replace(self._result, saliency=self._result.saliency[start:stop], time=self.timestamps[start:stop])
        scores = media_source.gaze.compute_scores(excerpt) if media_source.gaze else None
        summary = build_summary(excerpt.config, excerpt.time, scores)
        if media_source.source is None and self.report_path and (self.report_path / THUMBNAIL_FILE_NAME).is_file():
            return summary | {"thumbnail": _read_thumbnail_url(self.report_path)}
        return summary | {"thumbnail": encode_data_url(render_thumbnail(excerpt, media_source.source), "jpeg")}

    def __call__(self, path: str, query: Query) -> str | Path | None:
        fusion = self._controls.build_fusion(query)
        if match := re.fullmatch(_BLOCK_PATH_PATTERN, path):
            return self._data.encode_block(int(match[1]), int(match[2]), fusion)
        if path == "timeline.json":
            return json.dumps(self._data.compute_timeline(fusion))
        return json.dumps(self._controls.format_command(query)) if path == "command.json" else None

    @property
    def _controls(self) -> FusionControls:
        return FusionControls(self._result, self.item or Input(Path(self.input_name)), self._model, self._overrides)


class ReportPanel:
    """A panel backed by a report, which has every layer even if the stream maps were not saved.

    It has the same interface as `ResultPanel`.

    Args:
        stored: The outputs that include the report.
        report_path: The report directory.
        result_panel: The panel of the corresponding result, if that was saved.
    """

    def __init__(self, stored: StoredOutputs, report_path: Path, result_panel: ResultPanel | None) -> None:
        self._summary = read_json(report_path / SUMMARY_FILE_NAME)
        self._metadata = read_json(report_path / PANEL_FILE_NAME)
        self._result_panel, self.report_path = result_panel, report_path
        self.input_name, self.timestamps = Path(self._summary["input"]).name, np.array(self._metadata["time"])
        self.item = result_panel.item if result_panel else stored.find_input(self.input_name)

    def build_metadata(self) -> dict[str, Any]:
        """Return the data that the page needs before it loads any block."""
        warning = "Sliders require the stream maps: use --save maps,streams."
        return self._metadata | {"notes": [*self._metadata["notes"], warning]}

    def build_summary(self, media_source: "MediaSource") -> dict[str, Any]:
        """Return the summary of the displayed range or, without a result, the summary stored in the report."""
        if self._result_panel:
            return self._result_panel.build_summary(media_source)
        return self._summary | {"thumbnail": _read_thumbnail_url(self.report_path)}

    def __call__(self, path: str, query: Query) -> str | Path | None:
        is_block = re.fullmatch(_BLOCK_PATH_PATTERN, path) and (self.report_path / path).is_file()
        return self.report_path / path if is_block else None


Panel = ResultPanel | ReportPanel


def _read_thumbnail_url(report_path: Path) -> str:
    with Image.open(report_path / THUMBNAIL_FILE_NAME) as thumbnail:
        return encode_data_url(thumbnail, "jpeg")
