"""The time range, media file and recorded gaze that all panels of a clip share."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from avsal_torch.errors import InputError
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import TIME_ROUNDING_S
from avsal_torch.outputs.progress import create_progress_bar
from avsal_torch.outputs.visualization.overlay import write_clip
from avsal_torch.utils.files import write_atomically
from avsal_torch.viewer.panels import Panel
from avsal_torch.viewer.recorded_gaze import GazeFinder, RecordedGaze
from avsal_torch.viewer.report import GAZE_FILE_NAME, MEDIA_FILE_NAMES


@dataclass
class ViewOptions:
    """The options of `avsal view` that apply to every clip.

    Attributes:
        audio: An audio file to play instead of the input's audio track.
        start: Start of the displayed range, in seconds.
        end: End of the displayed range, in seconds, exclusive.
        gaze_finder: Finds the recorded gaze of an input.
    """

    audio: Path | None = None
    start: float | None = None
    end: float | None = None
    gaze_finder: GazeFinder = field(default_factory=GazeFinder)

    def restrict_input(self, item: Input) -> Input:
        """Intersect the range of `item` with the displayed range. Return `item` unchanged if they are disjoint."""
        start = max((time for time in (item.start, self.start) if time is not None), default=None)
        end = min((time for time in (item.end, self.end) if time is not None), default=None)
        return item if start is not None and end is not None and start >= end else replace(item, start=start, end=end)


class MediaSource:
    """The media and gaze of one clip, from its input if that is found, or else from a report.

    Args:
        panels: The clip's panels. The `item` of each is restricted to the displayed range.
        options: The time range, audio and gaze to display.
        temporary_directory: Where the input is encoded for the browser.

    Attributes:
        first_time: Timestamp of the first displayed frame, in seconds.
        last_time: Timestamp of the last displayed frame, in seconds.
        source: The opened input, if it was found.
        gaze: The recorded gaze, if any.
        media: The name of a browser-compatible media file, and the timestamp of its first frame.
        warnings: Messages to display on the page.
    """

    def __init__(self, panels: Sequence[Panel], options: ViewOptions, temporary_directory: Path) -> None:
        times = _filter_timestamps(np.concatenate([panel.timestamps for panel in panels]), options.start, options.end)
        self.first_time, self.last_time = float(times.min()), float(times.max())
        item, input_name = next((panel.item for panel in panels if panel.item), None), panels[0].input_name
        if options.audio and item is None:
            raise InputError(f"--audio requires the input {input_name}, which has moved or changed")
        self.source = replace(item, audio=options.audio or item.audio, start=None, end=None).open() if item else None
        if item:
            for panel in panels:  # Each panel's command line must reproduce the displayed range.
                panel.item = options.restrict_input(panel.item or Input(item.path, fps=item.fps))

        gaze_paths = [path for panel in panels for path in _find_report_files(panel, [GAZE_FILE_NAME])]
        input_gaze = options.gaze_finder.find_gaze(self.source) if self.source else None
        self.gaze = input_gaze or max(map(RecordedGaze.load, gaze_paths), key=lambda gaze: len(gaze.time), default=None)

        self._media_path, self._encode_lock = None, threading.Lock()
        self.media: tuple[str, float] | None = None
        for path, first_time in self._list_media_candidates(panels, options, temporary_directory)[:1]:
            self._media_path, self.media = path, (path.name, first_time)
        not_found = f"Input {input_name} was not found. Put it in the result's directory, or pass its path too."
        self.warnings = list(self.source.warnings) if self.source else [not_found]
        if options.audio:
            self.warnings.append(f"Playing audio from {options.audio.name}. Stored maps are not recomputed for it.")

    def prepare_media_file(self) -> Path | None:
        """Return the path of the media file, if there is one. The first call encodes it if necessary."""
        with self._encode_lock:
            if self._media_path and self.source and not self._media_path.exists():
                start, end = self.first_time - TIME_ROUNDING_S, self.last_time + TIME_ROUNDING_S
                source = replace(self.source, start=start, end=end)
                frame_count = round((self.last_time - self.first_time) * source.fps) + 1
                with (
                    write_atomically(self._media_path) as temporary_path,
                    create_progress_bar(source.path.name, frame_count, not sys.stderr.isatty()) as bar,
                ):
                    write_clip(temporary_path, source, bar.update)
        return self._media_path

    def _list_media_candidates(
        self, panels: Sequence[Panel], options: ViewOptions, temporary_directory: Path
    ) -> list[tuple[Path, float]]:
        """Return (path, first timestamp) pairs, best first. A report's file that covers the range avoids encoding."""
        complete, partial = list[tuple[Path, float]](), list[tuple[Path, float]]()
        for panel in panels:
            first, last = float(panel.timestamps[0]), float(panel.timestamps[-1])
            covers_range = first - TIME_ROUNDING_S <= self.first_time and self.last_time <= last + TIME_ROUNDING_S
            paths = _find_report_files(panel, list(MEDIA_FILE_NAMES.values()))
            (complete if covers_range and not options.audio else partial).extend((path, first) for path in paths)
        if self.source:
            complete.append((temporary_directory / MEDIA_FILE_NAMES[self.source.is_image], self.first_time))
        return complete + partial


def _find_report_files(panel: Panel, names: Sequence[str]) -> list[Path]:
    return [panel.report_path / name for name in names if panel.report_path and (panel.report_path / name).is_file()]


def _filter_timestamps(times: np.ndarray, start: float | None, end: float | None) -> np.ndarray:
    lower = -np.inf if start is None else start - TIME_ROUNDING_S
    upper = np.inf if end is None else end - TIME_ROUNDING_S
    selected = times[(times >= lower) & (times < upper)]
    if not len(selected):
        given = " ".join(f"--{name}={value:g}" for name, value in (("start", start), ("end", end)) if value is not None)
        raise InputError(f"no map is in the range {given}; the maps cover {times.min():.2f} to {times.max():.2f} s")
    return selected
