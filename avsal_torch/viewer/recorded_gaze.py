"""The gaze that was recorded on an input, which the viewer displays and scores beside the saliency maps."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from avsal_torch.errors import InputError
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.gaze.loader import GAZE_SUFFIXES, list_data_files
from avsal_torch.gaze.stimulus import Gaze, Stimulus
from avsal_torch.inference.results import Result
from avsal_torch.media.source import TIME_ROUNDING_S, Source
from avsal_torch.metrics.functional import METRICS
from avsal_torch.metrics.scorer import score_frames
from avsal_torch.model import Output
from avsal_torch.ops.geometry import get_spatial_shape, scale_to_long_side
from avsal_torch.presets.composition import ConfigRequest
from avsal_torch.presets.schema import MetricSettings
from avsal_torch.utils.arrays import CORRUPT_ARCHIVE_ERRORS
from avsal_torch.utils.hashing import hash_file, hash_values
from avsal_torch.viewer.pages import BLOCK_FRAME_COUNT, to_data_script

_NO_GAZE_WARNING = "no gaze is shown: {} (a dataset.yaml beside the clip can hold such settings)"
_DISPLAYED_METRICS = ("nss", "auc", "cc")


@dataclass
class RecordedGaze:
    """The gaze on the frames of one input. A result may cover only some of those frames.

    Attributes:
        time: Timestamps (T,) of the frames, in seconds.
        gaze: The fixations, whose frame indices refer to `time`.
    """

    time: np.ndarray
    gaze: Gaze

    @classmethod
    def load(cls, path: Path) -> "RecordedGaze":
        """Read a file that `save` wrote. Observer and fixation indices are not stored, and are 0."""
        try:
            with np.load(path) as stored:
                frame, zeros = stored["frame"], np.zeros(len(stored["frame"]), int)
                return cls(stored["time"], Gaze(frame, stored["x"], stored["y"], zeros, zeros, pd.DataFrame()))
        except CORRUPT_ARCHIVE_ERRORS:
            raise InputError(f"{path} is damaged") from None

    def save(self, path: Path) -> None:
        """Write the positions to an `.npz` file. Observer identities are omitted, because reports get shared."""
        np.savez(path, time=self.time, frame=self.gaze.frame, x=self.gaze.x, y=self.gaze.y)

    def select_time_range(self, first_time: float, last_time: float) -> "RecordedGaze":
        """Return the gaze on the frames from `first_time` to `last_time` inclusive, in seconds."""
        start, stop = self.time.searchsorted([first_time - TIME_ROUNDING_S, last_time + TIME_ROUNDING_S])
        gaze = self.gaze.select_entries((self.gaze.frame >= start) & (self.gaze.frame < stop))
        gaze.frame = gaze.frame - start
        return RecordedGaze(self.time[start:stop], gaze)

    def build_metadata(self) -> dict[str, list[float]]:
        """Return the metadata that the page needs before it loads any block."""
        return {"time": self.time.round(4).tolist()}

    def encode_block(self, block_index: int) -> str | None:
        """Return a data script with the positions in each frame of a block, or None if the index is out of range."""
        if (start := block_index * BLOCK_FRAME_COUNT) >= len(self.time):
            return None
        stop = min(start + BLOCK_FRAME_COUNT, len(self.time))
        offsets = self.gaze.frame.searchsorted(np.arange(start, stop + 1)).tolist()
        x, y = self.gaze.x, self.gaze.y
        return to_data_script([np.c_[x[low:high], y[low:high]].round(3).tolist() for low, high in pairwise(offsets)])

    @torch.inference_mode()
    def compute_scores(self, result: Result) -> dict[str, float] | None:
        """Score a result as `avsal evaluate` does with default settings.

        Args:
            result: Maps of some or all of the frames, which are matched by timestamp.

        Returns:
            The mean of each displayed metric by its title, or None if the result has no frame with enough fixations.
        """
        map_indices = result.time.searchsorted(self.time - TIME_ROUNDING_S).clip(max=len(result.time) - 1)
        has_map = np.abs(result.time[map_indices] - self.time) <= TIME_ROUNDING_S
        frames = self.gaze.find_frames_with_fixations(MetricSettings.min_fixations)
        frames = frames[has_map[frames]]
        if not len(frames):
            return None

        def read_maps(block_frames: np.ndarray) -> Output:
            return Output(torch.from_numpy(result.saliency[map_indices[block_frames]]), {})

        shape = scale_to_long_side(get_spatial_shape(result.saliency), MetricSettings.size)
        blocks = score_frames({"result": read_maps}, self.gaze, frames, shape, _DISPLAYED_METRICS)
        means = np.concatenate([block.scores for block in blocks]).mean(0).tolist()
        return {METRICS[metric].title: mean for metric, mean in zip(_DISPLAYED_METRICS, means, strict=True)}


class _GazeFiles(NamedTuple):
    """The files of one directory that may hold gaze."""

    content_hash: str  # empty if there are no such files
    is_explicit: bool  # A file named `fixations` or `dataset` shows that the directory is meant to hold gaze.


class GazeFinder:
    """Finds the gaze in an input's directory, as `avsal evaluate` does. Each directory is read once.

    Args:
        overrides: `gaze.*` overrides, which take precedence over a directory's dataset.yaml.
    """

    def __init__(self, overrides: Sequence[str] = ()) -> None:
        self._overrides = overrides
        self._gaze_files: dict[Path, _GazeFiles] = {}
        self._stimuli: dict[Path, dict[Path, Stimulus] | str] = {}  # A string is the error from reading the directory.
        self._lock = threading.Lock()

    def hash_gaze_files(self, path: Path) -> str:
        """Return a hash of the files that may hold the gaze for the input at `path`, or "" if there are none."""
        return self._scan_directory(path.parent).content_hash

    def find_gaze(self, source: Source) -> RecordedGaze | None:
        """Return the gaze for `source`, or None. If the gaze is unreadable, add a warning to `source`."""
        gaze_files = self._scan_directory(source.path.parent)
        stimuli = self._load_stimuli(source.path.parent) if gaze_files.content_hash else {}
        if isinstance(stimuli, str):
            if gaze_files.is_explicit or self._overrides:  # Any other table may be unrelated to gaze.
                source.add_warning(_NO_GAZE_WARNING.format(stimuli))
        elif stimulus := stimuli.get(source.path):
            try:
                times = source.list_timestamps()
                return RecordedGaze(times, stimulus.read_gaze(times, source.shape))
            except InputError as error:
                source.add_warning(_NO_GAZE_WARNING.format(error))
        return None

    def _scan_directory(self, directory: Path) -> _GazeFiles:
        if directory not in self._gaze_files:
            try:
                files = list_data_files(directory, GAZE_SUFFIXES | {".gz", ".yaml"})
            except PermissionError:
                files = []
            is_explicit = any(
                file.stem.lower() in ("fixations", "dataset") and file.parent == directory for file in files
            )
            hashes = [(file.name, hash_file(file)) for file in files if os.access(file, os.R_OK)]
            self._gaze_files[directory] = _GazeFiles(hash_values(hashes) if files else "", is_explicit)
        return self._gaze_files[directory]

    def _load_stimuli(self, directory: Path) -> dict[Path, Stimulus] | str:
        with self._lock:
            if directory not in self._stimuli:
                try:
                    config = ConfigRequest(None, self._overrides, directory).compose(["gaze"])["gaze"]
                    stimuli = open_dataset(directory, config)
                    self._stimuli[directory] = {stimulus.input.path: stimulus for stimulus in stimuli}
                except (InputError, OSError) as error:
                    self._stimuli[directory] = str(error)
            return self._stimuli[directory]
