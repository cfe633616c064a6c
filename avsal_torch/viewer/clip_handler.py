"""Request handler for the page of one clip, which has one panel per model."""

import json
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avsal_torch.viewer.entries import Entry
from avsal_torch.viewer.media_source import MediaSource, ViewOptions
from avsal_torch.viewer.pages import render_page
from avsal_torch.viewer.panels import Panel
from avsal_torch.viewer.report import MEDIA_FILE_NAMES, build_clip_metadata
from avsal_torch.viewer.server import Query


class ClipHandler:
    """Serves the HTML page immediately, and loads the entries on the first request for data.

    Args:
        entries: The clip's entries by column label, which may be an empty string.
        view_options: The time range, audio and gaze to display.
        temporary_directory: Where the clip is encoded for the browser.
    """

    def __init__(self, entries: Mapping[str, Entry], view_options: ViewOptions, temporary_directory: Path) -> None:
        self._entries, self._view_options, self._temporary_directory = entries, view_options, temporary_directory
        self._loaded: tuple[list[Panel], MediaSource] | None = None
        self._load_lock = threading.Lock()

    def load_panels(self) -> tuple[list[Panel], MediaSource]:
        """Read or predict the maps on the first call, and return the panels and their media source."""
        with self._load_lock:
            if self._loaded is None:
                panels = [entry.load_panel() for entry in self._entries.values()]
                self._loaded = panels, MediaSource(panels, self._view_options, self._temporary_directory)
            return self._loaded

    def build_summaries(self) -> dict[str, dict[str, Any]]:
        """Return each entry's summary for the study page, by column label."""
        panels, media_source = self.load_panels()
        return {label: panel.build_summary(media_source) for label, panel in zip(self._entries, panels, strict=True)}

    def __call__(self, path: str, query: Query) -> str | Path | None:
        if path == "index.html":
            return render_page("clip", None)
        panels, media_source = self.load_panels()
        if path == "metadata.json":
            return json.dumps(self._build_metadata(panels, media_source))
        if path in MEDIA_FILE_NAMES.values():
            return media_source.prepare_media_file()
        if match := re.fullmatch(r"blocks/gaze-(\d{1,9})\.js", path):
            return media_source.gaze.encode_block(int(match[1])) if media_source.gaze else None
        match = re.fullmatch(r"(\d{1,3})/(.+)", path)
        return panels[int(match[1])](match[2], query) if match and int(match[1]) < len(panels) else None

    def _build_metadata(self, panels: list[Panel], media_source: MediaSource) -> dict[str, Any]:
        panel_metadata = [
            panel.build_metadata() | {"baseUrl": f"{index}/", "label": label}
            for index, (label, panel) in enumerate(zip(self._entries, panels, strict=True))
        ]
        metadata = build_clip_metadata(panels[0].input_name, panel_metadata, media_source.media, media_source.gaze)
        return metadata | {"range": [media_source.first_time, media_source.last_time], "notes": media_source.warnings}
