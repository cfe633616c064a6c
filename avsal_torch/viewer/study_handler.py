"""Request handler for the study page: a table of clips that links to each clip's page."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from avsal_torch.viewer.clip_handler import ClipHandler
from avsal_torch.viewer.entries import Entry
from avsal_torch.viewer.media_source import ViewOptions
from avsal_torch.viewer.pages import render_page
from avsal_torch.viewer.server import Query

_MAX_CACHED_CLIPS = 4


class StudyHandler:
    """Reads or predicts each clip on demand, and keeps only the most recently used clips in memory.

    Args:
        title: The page title.
        clips: The output of `group_entries_by_clip`.
        view_options: The time range, audio and gaze to display.
        temporary_directory: Where clips are encoded for the browser.
    """

    def __init__(
        self, title: str, clips: Sequence[dict[str, Entry]], view_options: ViewOptions, temporary_directory: Path
    ) -> None:
        self._title, self._clips = title, clips
        self._view_options, self._temporary_directory = view_options, temporary_directory
        self._get_clip_handler, self._lock = lru_cache(_MAX_CACHED_CLIPS)(self._create_clip_handler), threading.Lock()
        self._columns = list(dict.fromkeys(label for clip in clips for label in clip))
        self._summaries: dict[int, str] = {}

    def __call__(self, path: str, query: Query) -> str | Path | None:
        if path == "index.html":
            names = (next(iter(clip.values())).name for clip in self._clips)
            rows = [
                {"name": name, "link": f"{index}/index.html", "summariesUrl": f"{index}/summaries.json"}
                for index, name in enumerate(names)
            ]
            return render_page("study", {"name": self._title, "columns": self._columns, "clips": rows})
        match = re.fullmatch(r"(\d{1,9})/(.+)", path)
        if not match or (clip_index := int(match[1])) >= len(self._clips):
            return None
        if match[2] == "summaries.json":
            return self._get_summaries_json(clip_index)
        with self._lock:
            handler = self._get_clip_handler(clip_index)
        return handler(match[2], query)

    def _create_clip_handler(self, clip_index: int) -> ClipHandler:
        return ClipHandler(self._clips[clip_index], self._view_options, self._temporary_directory / str(clip_index))

    def _get_summaries_json(self, clip_index: int) -> str:
        if clip_index not in self._summaries:
            # An uncached handler, so that loading the table does not evict a clip that is being viewed.
            summaries = self._create_clip_handler(clip_index).build_summaries()
            self._summaries[clip_index] = json.dumps([summaries.get(label) for label in self._columns])
        return self._summaries[clip_index]


def group_entries_by_clip(columns: Mapping[str, Sequence[Entry]]) -> list[dict[str, Entry]]:
    """Return each clip's entries by column label. Entries match by content hash, or by name if a hash is unknown."""
    clips: list[dict[str, Entry]] = []
    clips_by_key: dict[str | None, list[dict[str, Entry]]] = defaultdict(list)
    for label, entries in columns.items():
        for entry in entries:
            candidates = [*clips_by_key[entry.name], *(clips_by_key[entry.content_hash] if entry.content_hash else [])]
            clip = next((clip for clip in candidates if label not in clip and _has_compatible_hash(entry, clip)), None)
            if clip is None:
                clips.append(clip := {})
                for key in (entry.name, entry.content_hash):
                    clips_by_key[key].append(clip)
            clip[label] = entry
    return clips


def _has_compatible_hash(entry: Entry, clip: dict[str, Entry]) -> bool:
    return len({member.content_hash for member in (entry, *clip.values())} - {None}) <= 1
