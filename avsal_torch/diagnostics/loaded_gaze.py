"""Loading the gaze of every stimulus for diagnostics, including gaze that fails validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from avsal_torch.evaluation.trials import Trial, show_progress
from avsal_torch.gaze.stimulus import GazeValidationError, Stimulus
from avsal_torch.inference.jobs import INPUT_ERRORS, describe_error
from avsal_torch.ops.geometry import Shape


@dataclass
class LoadedGaze(Trial):
    """A trial with the frame timestamps (T,) and the frame shape of its stimulus."""

    times: np.ndarray
    shape: Shape

    @property
    def is_video(self) -> bool:
        """Whether the stimulus has more than one frame."""
        return len(self.times) > 1


def load_all_gaze(stimuli: Sequence[Stimulus]) -> tuple[list[LoadedGaze], dict[str, str]]:
    """Return the gaze of the readable stimuli, and by stimulus name the errors that `avsal evaluate` would report."""
    loaded_gazes, errors = [], {}
    for stimulus in show_progress(stimuli, "reading"):
        try:
            source = stimulus.input.open()
            times = source.list_timestamps()
            gaze = stimulus.read_gaze(times, source.shape)
        except GazeValidationError as error:
            gaze, errors[stimulus.name] = error.gaze, str(error)
        except INPUT_ERRORS as error:
            errors[stimulus.name] = describe_error(error)
            continue
        loaded_gazes.append(LoadedGaze(stimulus, gaze, times, source.shape))
    return loaded_gazes, errors


def sample_uniformly(items: Sequence | np.ndarray, max_count: int) -> list:
    """Return the middle item of each of `max_count` equal parts of `items`, without duplicates."""
    indices = np.unique(((np.arange(max_count) + 0.5) * len(items) / max_count).astype(int))
    return [items[index] for index in indices[: len(items)]]
