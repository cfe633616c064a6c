"""Eye-tracking data as tensors, for the user's own models and training loops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from avsal_torch.errors import InputError
from avsal_torch.evaluation.long_tables import build_fixation_table, join_user_columns
from avsal_torch.evaluation.trials import align_gaze
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.gaze.stimulus import Gaze, Stimulus
from avsal_torch.inference.timeline import FrameTimes
from avsal_torch.media.clip import decode_clip
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import TIME_TOLERANCE_S
from avsal_torch.metrics.functional import DENSITY_BLUR, Target
from avsal_torch.ops.geometry import Shape, scale_to_long_side
from avsal_torch.presets.composition import ConfigRequest
from avsal_torch.presets.schema import MetricSettings
from avsal_torch.utils.files import AnyPath


@dataclass(eq=False)
class GazeStimulus:
    """A video or image, with its gaze aligned to its T frames.

    Attributes:
        name: The name that `evaluate` gives it.
        path: The video, the image or the directory of frames.
        shape: The height and width of the displayed frames.
        time: The frames' timestamps (T,), in seconds.
        fixations: A DataFrame of the fixations on its frames: `observer`, `start_s`, `duration_s`, the first `frame`,
            the number of `frames`, `x` and `y` in displayed pixels, and your own columns.
    """

    name: str
    shape: Shape
    time: np.ndarray = field(repr=False)
    _input: Input = field(repr=False)
    _gaze: Gaze = field(repr=False)

    @property
    def path(self) -> Path:
        return self._input.path

    @property
    def fixations(self) -> pd.DataFrame:
        return join_user_columns(build_fixation_table(self._gaze, self.shape), self._gaze).reset_index(drop=True)

    def compute_counts(self, shape: Shape | None = None, frames: slice | np.ndarray | None = None) -> Tensor:
        """Count the fixations on each pixel of each frame.

        Args:
            shape: The maps' height and width (h, w). By default, their long side is 160.
            frames: A slice or an array of frame indices. By default, all frames.

        Returns:
            Float32 counts (T, h, w), as the metrics take them.
        """
        return self._create_target(shape, frames, DENSITY_BLUR).counts

    def compute_densities(
        self, shape: Shape | None = None, frames: slice | np.ndarray | None = None, blur: float = DENSITY_BLUR
    ) -> Tensor:
        """Blur each frame's fixations into a density, as `evaluate` does.

        Args:
            shape: The maps' height and width (h, w). By default, their long side is 160.
            frames: A slice or an array of frame indices. By default, all frames.
            blur: The Gaussian's sigma, as a fraction of the long side.

        Returns:
            Float32 densities (T, h, w) that sum to 1, and zeros for a frame without fixations.
        """
        target = self._create_target(shape, frames, blur)
        return (target.density * target.weights.any(1, keepdim=True)).unflatten(1, target.shape)

    def _create_target(self, shape: Shape | None, frames: slice | np.ndarray | None, blur: float) -> Target:
        shape = shape or scale_to_long_side(self.shape, MetricSettings.size)
        frame_indices = np.arange(len(self.time))[slice(None) if frames is None else frames]
        pixel_indices, weights = self._gaze.get_fixated_cells(frame_indices, shape)
        return Target(pixel_indices, weights.float(), shape, blur=blur)


class GazeDataset(Dataset[dict[str, Any]]):
    """The clips of a data set with their gaze, as `read_gaze` returns them. A clip is decoded when it is indexed.

    An item is a dict of `name`, `gaze` (T, h, w) and the fields that `read_clip` returns. `audio` is silence if the
    file has none.

    Attributes:
        stimuli: A `GazeStimulus` for each video or image.
    """

    def __init__(self, stimuli: Sequence[GazeStimulus], clip_frames: int | None, side: int, densities: bool) -> None:
        self.stimuli, self._side, self._densities = list(stimuli), side, densities
        self._segments = [(stimulus, frames) for stimulus in stimuli for frames in _split_frames(stimulus, clip_frames)]

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, index: int) -> dict[str, Any]:
        stimulus, frames = self._segments[index]
        start, end = np.append(stimulus.time, math.inf)[[frames.start, frames.stop]].tolist()
        clip = decode_clip(replace(stimulus._input, start=start, end=end), self._side)
        # At a constant frame rate, the clip repeats or omits some frames of a variable-rate file.
        frame_indices = np.searchsorted(stimulus.time, clip.time.numpy() - TIME_TOLERANCE_S)
        gaze = (stimulus.compute_densities if self._densities else stimulus.compute_counts)(frames=frame_indices)
        sample_count = round(len(clip.video) / clip.fps * clip.sample_rate)
        audio = torch.zeros(2, sample_count) if clip.audio is None else clip.audio
        return {"name": stimulus.name, "gaze": gaze, **clip._replace(audio=audio)._asdict()}

    @staticmethod
    def collate(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Pad items with zeros to the longest one. Pass this to a DataLoader as its `collate_fn`.

        Args:
            items: Items with the same frame size and frame rate.

        Returns:
            A batch for `SaliencyModule`: the same keys with a batch dimension, and `lengths`, the frame counts.
        """
        formats = {(*item["video"].shape[-2:], item["fps"]): item["name"] for item in items}
        if len(formats) > 1:
            listed = ", ".join(f"{name} is {w}x{h} at {fps:g} fps" for (h, w, fps), name in formats.items())
            raise InputError(
                f"a batch needs one frame size and rate, but {listed}; use batch_size=1 or a batch_sampler"
            )
        return {
            **{key: pad_sequence([item[key] for item in items], batch_first=True) for key in ("video", "gaze", "time")},
            "audio": pad_sequence([item["audio"].T for item in items], batch_first=True).mT,
            **{key: items[0][key] for key in ("fps", "sample_rate")},
            "name": [item["name"] for item in items],
            "lengths": torch.tensor([len(item["video"]) for item in items]),
        }


def read_gaze(
    directory: AnyPath,
    overrides: Sequence[str] = (),
    *,
    clip_frames: int | None = None,
    side: int = 640,
    densities: bool = False,
) -> GazeDataset:
    """Read and validate a data set's gaze as `evaluate` does, without running a model.

    Args:
        directory: A directory of stimuli with fixation tables, or a public data set.
        overrides: Settings under `gaze`, as on the command line.
        clip_frames: Split each stimulus into items of this many frames, and omit those without fixations. By default,
            an item is a whole stimulus.
        side: The maximum long side of the items' frames, in pixels.
        densities: Give the items' gaze as densities instead of counts.

    Returns:
        A torch `Dataset`. Stimuli that are unreadable or have no fixations are logged and omitted.

    Example:
        >>> dataset = read_gaze("study", clip_frames=10, side=80)
        >>> dataset[0]["video"].shape, dataset[0]["gaze"].shape
        (torch.Size([10, 3, 45, 80]), torch.Size([10, 90, 160]))
    """
    for name, value in (("clip_frames", clip_frames), ("side", side)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}")
    directory = Path(directory)
    stimuli = open_dataset(directory, ConfigRequest(None, overrides, directory).compose(["gaze"])["gaze"])
    timings = {stimulus.name: _read_timing(stimulus) for stimulus in stimuli}
    trials, _ = align_gaze(stimuli, timings.values())
    aligned = [
        GazeStimulus(trial.stimulus.name, timing.shape, timing.times, trial.stimulus.input, trial.gaze)
        for trial in trials
        if isinstance(timing := timings[trial.stimulus.name], FrameTimes)
    ]
    return GazeDataset(aligned, clip_frames, side, densities)


def _read_timing(stimulus: Stimulus) -> FrameTimes | InputError:
    try:
        source = stimulus.input.open()
        return FrameTimes(source.shape, source.list_timestamps(), source.warnings)
    except InputError as error:
        return error


def _split_frames(stimulus: GazeStimulus, clip_frames: int | None) -> Iterator[slice]:
    """Yield the consecutive ranges of `clip_frames` frames that contain a fixation."""
    frame_count = len(stimulus.time)
    length = clip_frames or frame_count
    for index in np.unique(stimulus._gaze.frame // length).tolist():
        yield slice(index * length, min((index + 1) * length, frame_count))
