"""The data types of an eye-tracking data set: `Gaze`, `Stimulus` and `Study`."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.media.inputs import Input
from avsal_torch.ops.geometry import Shape
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.hashing import hash_file, hash_values
from avsal_torch.utils.migrations import hash_files_v1

UNKNOWN_OBSERVER = -1

_TRAINING_KEY_LENGTH, _TRAINING_KEY_V1_LENGTH = 16, 12  # hexadecimal digits


@dataclass
class Gaze:
    """The gaze on one stimulus, as E entries sorted by frame: one per fixation and frame that it covers.

    Attributes:
        frame: Frame indices (E,).
        x: Horizontal positions (E,), as fractions of the frame width in [0, 1).
        y: Vertical positions (E,), as fractions of the frame height in [0, 1).
        observer: 0-based observer indices (E,), or `UNKNOWN_OBSERVER`.
        fixation: Row indices (E,) into `fixations`.
        fixations: The table given to `from_fixations`, including dropped rows. The added column `status` has each
            row's status: "used", "missing", "off-screen" or "on no frame".
    """

    frame: np.ndarray
    x: np.ndarray
    y: np.ndarray
    observer: np.ndarray
    fixation: np.ndarray
    fixations: pd.DataFrame

    @classmethod
    def from_fixations(cls, fixations: pd.DataFrame) -> "Gaze":
        """Expand a table of fixations to per-frame entries.

        Args:
            fixations: Has normalized `x` and `y`, `observer` ("" if unknown), the frame range [`first`, `end`),
                `start` and `duration` in seconds, and any user columns.

        Returns:
            The entries of the fixations that lie inside the frame area and cover at least one frame.
        """
        fixations = fixations.reset_index(drop=True)
        x, y, first, end = (fixations[name].to_numpy() for name in ("x", "y", "first", "end"))
        is_inside = (x >= 0) & (x < 1) & (y >= 0) & (y < 1)
        drop_masks = {"missing": np.isnan(x + y), "off-screen": ~is_inside, "on no frame": end <= first}
        status = np.select(list(drop_masks.values()), range(len(drop_masks)), len(drop_masks))
        fixations["status"] = pd.Categorical.from_codes(status, [*drop_masks, "used"])

        frame_counts = (end - first) * (status == len(drop_masks))
        row = np.repeat(np.arange(len(x)), frame_counts)
        frame = first[row] + np.arange(len(row)) - np.repeat(frame_counts.cumsum() - frame_counts, frame_counts)
        order = np.argsort(frame, kind="stable")
        row = row[order]
        observer, observer_names = pd.factorize(fixations["observer"].astype(str), sort=True)
        observer = observer if any(observer_names) else np.full(len(x), UNKNOWN_OBSERVER)
        return cls(frame[order], x[row], y[row], observer[row], row, fixations)

    @cached_property
    def status_counts(self) -> Counter[str]:
        """The number of fixations with each status."""
        return Counter(self.fixations["status"].value_counts(sort=False).to_dict())

    def select_entries(self, mask: np.ndarray) -> "Gaze":
        """Select entries.

        Args:
            mask: Boolean (E,), true for the entries to keep.

        Returns:
            The selected entries, with the same `fixations` table.
        """
        return replace(
            self, **{name: getattr(self, name)[mask] for name in ("frame", "x", "y", "observer", "fixation")}
        )

    def find_frames_with_fixations(self, min_fixations: int) -> np.ndarray:
        """Find the frames that have enough fixations.

        Args:
            min_fixations: Minimum number of entries per frame. If no frame reaches it, the highest count is used.

        Returns:
            Sorted frame indices (N,). Frames without entries are never included.
        """
        counts = np.bincount(self.frame)
        return np.flatnonzero(counts >= max(1, min(min_fixations, counts.max(initial=0))))

    def get_entry_indices(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Look up the entries of each frame, padded to a common length K.

        Args:
            frames: Frame indices (N,).

        Returns:
            Entry indices (N, K), and a boolean mask (N, K) that is false for padding.
        """
        first, end = np.searchsorted(self.frame, frames), np.searchsorted(self.frame, frames, "right")
        indices = first[:, None] + np.arange(max(1, (end - first).max()))
        return indices, indices < end[:, None]

    def get_fixated_cells(self, frames: np.ndarray, shape: Shape) -> tuple[Tensor, Tensor]:
        """Look up the fixated map cells of each frame, padded to a common length K.

        Args:
            frames: Frame indices (N,).
            shape: Height and width of the map.

        Returns:
            Flat int64 cell indices (N, K), and float64 weights (N, K) that are 1 for entries and 0 for padding.
        """
        indices, is_valid = self.get_entry_indices(frames)
        cell_indices = np.zeros(indices.shape, np.int64)
        cell_indices[is_valid] = get_cell_indices(self.x[indices[is_valid]], self.y[indices[is_valid]], shape)
        return torch.from_numpy(cell_indices), torch.from_numpy(is_valid).double()


class GazeValidationError(InputError):
    """The gaze is implausible for its stimulus. The attribute `gaze` has the rejected result, for diagnostics."""

    def __init__(self, message: str, gaze: Gaze) -> None:
        super().__init__(message)
        self.gaze = gaze


class GazeFileSummary(NamedTuple):
    """How one gaze file was read."""

    path: Path
    format: str
    headers: dict[str, str]  # the source of each role
    row_count: int
    result: str  # the output of preprocessing, such as "120 fixations"


@dataclass(eq=False)
class Study:
    """The state that all stimuli of one data set directory share.

    Attributes:
        settings: The `gaze.*` settings.
        files: One summary per gaze file. It is empty for public layouts.
        has_unspecified_coordinates: Whether no file says if positions are in frame pixels or in screen pixels.
    """

    settings: GazeSettings
    files: list[GazeFileSummary] = field(default_factory=list)
    has_unspecified_coordinates: bool = False


@dataclass
class Stimulus:
    """A video or image of a data set, with access to its gaze.

    Attributes:
        name: The name in output tables.
        input: The media.
        read_gaze: Returns the gaze, given the frame timestamps (T,) in seconds and the frame height and width.
        gaze_table: Its rows of the preprocessed gaze table. It is None for public layouts.
        read_densities: Yields a fixation density (H, W) per frame, if the data set supplies them.
        study: The study that it belongs to.
        split_group: Group key. Stimuli with the same key are never separated by a data split.
    """

    name: str
    input: Input
    read_gaze: Callable[[np.ndarray, Shape], Gaze]
    gaze_table: pd.DataFrame | None = None
    read_densities: Callable[[], Generator[np.ndarray, None, None]] | None = None
    study: Study | None = None
    split_group: str = ""

    @cached_property
    def training_key(self) -> str:
        """The prefix of the content hash that a model lists in `trained_on`."""
        return self.input.hash_content()[:_TRAINING_KEY_LENGTH]

    def is_listed_in(self, trained_on: Collection[str]) -> bool:
        """Check whether a model was trained on this stimulus.

        Args:
            trained_on: The model's training keys.

        Returns:
            Whether they include `training_key`, or the shorter key that releases before 0.6.0 wrote.
        """
        return bool(trained_on) and (self.training_key in trained_on or self._training_key_v1 in trained_on)

    @cached_property
    def _training_key_v1(self) -> str:
        return hash_files_v1(self.input.list_frame_files())[:_TRAINING_KEY_V1_LENGTH]


def get_cell_indices(x: np.ndarray, y: np.ndarray, shape: Shape) -> np.ndarray:
    """Convert normalized positions to indices into a flattened map.

    Args:
        x: Fractions (N,) of the width, in [0, 1).
        y: Fractions (N,) of the height, in [0, 1).
        shape: Height and width of the map.

    Returns:
        Row-major indices (N,).
    """
    return (y * shape[0]).astype(int) * shape[1] + (x * shape[1]).astype(int)


def hash_dataset(stimuli: Sequence[Stimulus]) -> str:
    """Hash the content of a data set, independently of its location.

    Args:
        stimuli: The data set's stimuli.

    Returns:
        A hash of their gaze files, and of their readable media files with the names by which the gaze refers to them.
    """
    files = {(stimulus.name, file) for stimulus in stimuli for file in stimulus.input.list_files()}
    studies = {stimulus.study for stimulus in stimuli}
    files.update(("", file.path) for study in studies if study for file in study.files)
    return hash_values(sorted((name, hash_file(file)) for name, file in files if os.access(file, os.R_OK)))
