"""The public data sets behind the shipped weights, and the folds that every accuracy figure uses."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from avsal_torch.gaze.dataset import load_gaze_config, open_dataset
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.training import GazeData
from avsal_torch.training.trainer import fit_model

# The subdirectories of AVSAL_DATA that hold the training gaze.
DATASET_NAMES = ("conversations", "scenes", "surveillance", "sequences", "stills", "photos", "crowds", "pages")
PUBLISHED_NAMES = {
    "conversations": "Find Who",
    "scenes": "HEVC",
    "surveillance": "ASCMN",
    "sequences": "SFU",
    "stills": "OSIE",
    "photos": "MIT1003",
    "crowds": "EyeCrowd",
    "pages": "FiWI",
    "words": "speed-acc",
}
FOLD_COUNT = 3
SAME_FOOTAGE = {"scenes": [["RaceHorsesC", "RaceHorsesD"], ["BasketballDrill", "BasketballDrillText"]]}

Datasets = dict[str, list[Stimulus]]  # keyed by subdirectory name


def get_data_directory() -> Path:
    """Return the directory that `AVSAL_DATA` names, or exit if it is not set."""
    if not os.environ.get("AVSAL_DATA"):
        raise SystemExit(
            f"AVSAL_DATA is not set; set it to a directory with {', '.join(DATASET_NAMES)} (see docs/default.md)"
        )
    return Path(os.environ["AVSAL_DATA"])


def open_datasets() -> Datasets:
    """Return the stimuli of each data set in `DATASET_NAMES`."""
    directories = {name: get_data_directory() / name for name in DATASET_NAMES}
    return {
        name: open_dataset(directory, load_gaze_config(directory) | {"same_footage": SAME_FOOTAGE.get(name)})
        for name, directory in directories.items()
    }


def assign_fixed_folds(dataset_name: str, stimuli: Sequence[Stimulus]) -> dict[str, int | None]:
    """Assign each stimulus to a fold, keeping stimuli with the same footage together.

    Args:
        dataset_name: An element of `DATASET_NAMES`.
        stimuli: All stimuli of that data set.

    Returns:
        The fold index by stimulus name. It is None for every tenth OSIE image, which fits the backbones' projections
        and is never scored.
    """
    indices = {footage: index for index, footage in enumerate(sorted({stimulus.split_group for stimulus in stimuli}))}
    return {
        stimulus.name: None
        if dataset_name == "stills" and indices[stimulus.split_group] % 10 == 0
        else indices[stimulus.split_group] % FOLD_COUNT
        for stimulus in stimuli
    }


def select_comparator_training_images(dataset_name: str, stimuli: Sequence[Stimulus]) -> list[Stimulus]:
    """Select the images that the comparators are trained on, and are never scored on.

    Args:
        dataset_name: An element of `DATASET_NAMES`.
        stimuli: All stimuli of that data set.

    Returns:
        Every tenth image of OSIE or MIT1003, or nothing for another data set.
    """
    if dataset_name not in ("stills", "photos"):
        return []
    return sorted(stimuli, key=lambda stimulus: stimulus.split_group)[::10]


def select_training_stimuli(datasets: Datasets, held_out: int | str | None) -> list[list[Stimulus]]:
    """Return the stimuli of each data set, without `held_out`: a fold index, a data set's name, or None."""
    if not isinstance(held_out, int):
        return [stimuli for name, stimuli in datasets.items() if name != held_out]
    folds = {name: assign_fixed_folds(name, stimuli) for name, stimuli in datasets.items()}
    return [
        [stimulus for stimulus in stimuli if folds[name][stimulus.name] != held_out]
        for name, stimuli in datasets.items()
    ]


def train_model(
    model: SaliencyModel,
    datasets: Sequence[list[Stimulus]],
    settings: TrainSettings,
    teacher: SaliencyModel | None = None,
) -> list[float]:
    """Train a model in place on all the given stimuli. There is no validation split, since the folds validate.

    Args:
        model: The model to train.
        datasets: The stimuli of each data set.
        settings: The training settings.
        teacher: A model to distil.

    Returns:
        The training loss of each epoch.
    """
    options = {name: getattr(settings, name) for name in ("steps", "batch", "seed", "size")}
    data = GazeData(*datasets, holdout=0, teacher=teacher, **options)
    with tempfile.TemporaryDirectory() as directory:
        return [losses.training for losses in fit_model(model, data, settings, Path(directory))]
