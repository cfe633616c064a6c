"""Opening an eye-tracking data set in any supported layout, and splitting it."""

import random
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.loader import load_stimuli_from_tables
from avsal_torch.gaze.public import LAYOUT_SETTINGS
from avsal_torch.gaze.stimulus import Stimulus, Study
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.presets.user_files import Config, read_dataset_settings
from avsal_torch.utils.validation import create_from_settings, validate_settings

_TABLE_SETTINGS = tuple(name for name in asdict(GazeSettings()) if name not in ("dataset", "split", "fold"))


def load_gaze_config(data: Path) -> Config:
    """Load the `gaze.*` settings of a data set.

    Args:
        data: The data set's directory, or a gaze table in it.

    Returns:
        Every setting, with the value in dataset.yaml or else its default.
    """
    return validate_settings(GazeSettings, read_dataset_settings(data), "gaze")


def open_dataset(data: Path, config: Config | None = None) -> list[Stimulus]:
    """Find the stimuli of a data set and read its gaze tables. No media file is decoded.

    Args:
        data: The data set's directory, or a gaze table in it.
        config: The `gaze.*` settings. Defaults to `load_gaze_config(data)`.

    Returns:
        The stimuli that have gaze. There is at least one.
    """
    settings = create_from_settings(GazeSettings, load_gaze_config(data) if config is None else config, "gaze")
    directory = data if data.is_dir() else data.parent
    stimuli, supported = _load_public_layout(directory, settings)
    for name, value in asdict(settings).items():
        if value != getattr(GazeSettings, name) and name not in (*supported, "same_footage"):
            raise InputError(
                f"gaze.{name} does not apply to the layout of {directory}, which supports {', '.join(supported)}"
            )
    study = Study(settings)
    if stimuli is None:
        stimuli = load_stimuli_from_tables(directory, study)
    if not stimuli:
        raise InputError(f"{directory} contains no stimulus with both a video and gaze")
    by_name = {name: stimulus for stimulus in stimuli for name in (stimulus.input.name, stimulus.name)}
    for stimulus in stimuli:
        stimulus.study, stimulus.split_group = study, stimulus.name
    for group in settings.same_footage or []:
        for name in set(group) - set(by_name):
            raise make_unknown_name_error("stimulus in gaze.same_footage", name, by_name)
        for name in group:
            by_name[name].split_group = by_name[group[0]].name
    return stimuli


def split_stimuli(
    stimuli: Sequence[Stimulus], holdout_fraction: float, seed: int
) -> tuple[list[Stimulus], list[Stimulus]]:
    """Split stimuli at random, keeping each group with the same `split_group` together.

    Args:
        stimuli: The stimuli to split.
        holdout_fraction: Fraction of the groups to hold out. If it is positive and there are several groups, at least
            one is held out and at least one is retained.
        seed: Random seed.

    Returns:
        The retained and the held-out stimuli, each in input order.
    """
    groups = sorted({stimulus.split_group for stimulus in stimuli})
    count = min(max(1, round(holdout_fraction * len(groups))), len(groups) - 1) if holdout_fraction else 0
    held_out = set(random.Random(seed).sample(groups, count))
    return (
        [stimulus for stimulus in stimuli if stimulus.split_group not in held_out],
        [stimulus for stimulus in stimuli if stimulus.split_group in held_out],
    )


def assign_folds(stimuli: Sequence[Stimulus], fold_count: int, seed: int) -> list[int]:
    """Distribute the groups of stimuli with the same `split_group` evenly over cross-validation folds.

    Args:
        stimuli: The stimuli to distribute.
        fold_count: Number of folds.
        seed: Random seed.

    Returns:
        The fold index of each stimulus.
    """
    groups = sorted({stimulus.split_group for stimulus in stimuli})
    random.Random(seed).shuffle(groups)
    group_indices = {group: index for index, group in enumerate(groups)}
    return [group_indices[stimulus.split_group] % fold_count for stimulus in stimuli]


def _load_public_layout(directory: Path, settings: GazeSettings) -> tuple[list[Stimulus] | None, tuple[str, ...]]:
    """Return the stimuli, or None if the gaze is in tables, and the names of the settings that the layout supports."""
    if not settings.table:
        for load_layout, supported in LAYOUT_SETTINGS.items():
            if (stimuli := load_layout(directory, settings)) is not None:
                return stimuli, supported
    return None, _TABLE_SETTINGS
