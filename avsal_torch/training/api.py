"""`avsal train`: fitting a model to directories of eye-tracking data, and writing a model directory."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pytorch_lightning.utilities import rank_zero_only

from avsal_torch.errors import InputError
from avsal_torch.evaluation.scoring import Scorer
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.inference.cache_keys import compute_clip_key
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.composition import TRAINING_KEYS, ConfigRequest
from avsal_torch.presets.factory import build_model, list_model_files
from avsal_torch.presets.schema import MetricSettings, TrainSettings
from avsal_torch.presets.serialization import (
    CONFIG_FILE,
    PROVENANCE_FILE,
    TRAINED_JOB,
    get_model_outputs,
    get_own_weights,
    get_provenance,
    write_model,
    write_provenance,
)
from avsal_torch.presets.user_files import Config
from avsal_torch.training.cross_validation import (
    Datasets,
    OutOfFoldScores,
    check_fold_count,
    cross_validate,
    log_fold_scores,
    write_fold_scores,
)
from avsal_torch.training.datamodule import DatasetSource, GazeData
from avsal_torch.training.reporting import log_comparison, summarize_model, write_losses
from avsal_torch.training.sampling import TrainingClip
from avsal_torch.training.trainer import fit_model, start_processes
from avsal_torch.utils.devices import select_device
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.hashing import hash_values, hash_weights
from avsal_torch.utils.log import log, suppress_logging
from avsal_torch.utils.output_manifest import MANIFEST_DIRECTORY, Manifest
from avsal_torch.utils.output_set import OutputSet, ProtectedPaths


def train(
    data: AnyPath | Sequence[AnyPath],
    output: AnyPath,
    model: AnyPath = "default",
    overrides: Sequence[str] = (),
    device: str = "auto",
    overwrite: bool = False,
    figures: Sequence[str] = (),
) -> SaliencyModel:
    """Fit a model to recorded gaze, and save it.

    Args:
        data: One or more directories of eye-tracking data.
        output: The model directory to write.
        model: The preset, model directory or YAML file to start from.
        overrides: Overrides under `model`, `train`, `gaze`, `metrics` and `cache`, as on the command line.
        device: The device to train on.
        overwrite: Whether to replace an existing model in `output`.
        figures: Formats to write in addition to PNG: "svg", "pdf" or both.

    Returns:
        The trained model, frozen and in eval mode.

    Example:
        >>> train("study", "tuned", "mms", ["train.epochs=1", "train.steps=2"]).training
        False
    """
    data_directories = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
    return run_training(data_directories, Path(output), ConfigRequest(model, overrides), device, overwrite, figures)[0]


def run_training(
    data_directories: Sequence[Path],
    output_directory: Path,
    request: ConfigRequest,
    device: str,
    overwrite: bool,
    figure_formats: Sequence[str],
) -> tuple[SaliencyModel, int]:
    """Run `train` for a config request.

    Args:
        data_directories: Directories of eye-tracking data.
        output_directory: The model directory to write.
        request: The initial model and the overrides. It is composed once for each data directory.
        device: The device to train on.
        overwrite: Whether to replace an existing model.
        figure_formats: Formats to write in addition to PNG.

    Returns:
        The trained model, and the number of unreadable stimuli.
    """
    if not data_directories:
        raise InputError("data is empty; name at least one directory of eye-tracking data")
    configs = [replace(request, data=directory).compose(TRAINING_KEYS) for directory in data_directories]
    config, settings = configs[0], TrainSettings(**configs[0]["train"])
    is_distributed = settings.devices * settings.nodes > 1
    model = build_model(config["model"], select_device(device, is_distributed))
    gaze_configs = [dataset_config["gaze"] for dataset_config in configs]
    datasets = list(map(open_dataset, data_directories, gaze_configs))
    if settings.folds and is_distributed:
        raise InputError("train.folds runs in one process; omit train.devices and train.nodes")
    check_fold_count(datasets, settings.folds or 1)
    data = create_datamodule(config, datasets)
    outputs = get_model_outputs(output_directory, ProtectedPaths(list_model_files(request.model_name, config)))
    with ExitStack() as stack:
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            stack.enter_context(outputs.lock())
            _check_overwrite(outputs, overwrite)
        if is_distributed:
            root_directory = output_directory / MANIFEST_DIRECTORY
            start_processes(model.anchor.device, settings.devices, settings.nodes, root_directory)
        data.load(model)
        metric_settings, initial_hash = MetricSettings(**config["metrics"]), get_provenance(model)["weights"]
        scorer = Scorer([clip.trial for clip in data.validation], data.cache, model, metric_settings)
        initial_summary = summarize_model(model, scorer)
        checkpoint_directory = output_directory / f"resume-{_compute_run_key(configs, data, model)}"
        fold_scores = None
        if settings.folds:
            fold_scores = _run_cross_validation(model, config, datasets, data, checkpoint_directory)
        losses = fit_model(model, data, settings, checkpoint_directory, show_progress=sys.stderr.isatty())
        if losses is not None:  # on global rank 0 only
            provenance = get_provenance(model) | {
                "started_from": initial_hash,
                "train": config["train"],
                "data": _describe_datasets(data_directories, gaze_configs, datasets, data),
            }
            with outputs.stage(Manifest(job=TRAINED_JOB)) as staging_directory:
                write_model(model, staging_directory)
                write_losses(losses, staging_directory, figure_formats)
                write_provenance(staging_directory / PROVENANCE_FILE, provenance)
                if fold_scores:
                    write_fold_scores(fold_scores, staging_directory, figure_formats)
            shutil.rmtree(checkpoint_directory)
            log_comparison(initial_summary, summarize_model(model, scorer), len(data.validation))
            if fold_scores:
                log_fold_scores(fold_scores, metric_settings.average)
            log.info("Use the model with --model %s", output_directory)
    return model, data.unreadable_count


def create_datamodule(
    config: Config, datasets: Sequence[DatasetSource], validation: DatasetSource | None = None
) -> GazeData:
    """Create the data module that a config describes.

    Args:
        config: A composed config with `train` and `cache` sections.
        datasets: The data sets to train on.
        validation: A data set to validate on, instead of the fraction `train.holdout` of each.

    Returns:
        The data module, not yet loaded.
    """
    options = {name: config["train"][name] for name in ("steps", "batch", "holdout", "seed", "size", "teacher")}
    return GazeData(*datasets, validation=validation, cache=FeatureCache(**config["cache"]), **options)


def _run_cross_validation(
    model: SaliencyModel, config: Config, datasets: Datasets, data: GazeData, checkpoint_directory: Path
) -> OutOfFoldScores:
    settings = TrainSettings(**config["train"])

    def fit_fold(fold_model: SaliencyModel, training_datasets: Datasets, fold_index: int) -> None:
        with suppress_logging():  # Each stimulus's warnings have already been logged once.
            fold_data = create_datamodule(config, training_datasets)
            fit_model(fold_model, fold_data, settings, checkpoint_directory / f"fold-{fold_index}", sys.stderr.isatty())

    trials = [clip.trial for clip in (*data.training, *data.validation)]
    scorer = Scorer(trials, data.cache, model, MetricSettings(**config["metrics"]))
    return cross_validate(model, datasets, scorer, settings.folds or 1, settings.seed, fit_fold)


def _describe_datasets(
    data_directories: Sequence[Path], gaze_configs: list[Config], datasets: Datasets, data: GazeData
) -> list[Config]:
    """Build the `data` entry of provenance.json."""

    def list_names(stimuli: Sequence[Stimulus], clips: list[TrainingClip]) -> list[str]:
        used_inputs = {clip.trial.stimulus.input for clip in clips}
        return [stimulus.name for stimulus in stimuli if stimulus.input in used_inputs]

    return [
        {
            "folder": directory.resolve().name,
            "gaze": gaze_config,
            "trained_on": list_names(stimuli, data.training),
            "validated_on": list_names(stimuli, data.validation),
        }
        for directory, gaze_config, stimuli in zip(data_directories, gaze_configs, datasets, strict=True)
    ]


def _check_overwrite(outputs: OutputSet, overwrite: bool) -> None:
    outputs.check()
    if (outputs.directory / CONFIG_FILE).exists() and not overwrite:
        raise InputError(f"{outputs.directory} holds a model already; choose another directory, or pass --overwrite")


def _compute_run_key(configs: list[Config], data: GazeData, model: SaliencyModel) -> str:
    """Hash the settings, weights, stimuli, gaze and teacher maps, so that only an identical run resumes."""
    clip_hashes = []
    for clip in (*data.training, *data.validation):
        gaze = clip.trial.gaze
        gaze_bytes = (column.tobytes() for column in (gaze.frame, gaze.x, gaze.y))
        teacher_hash = clip.teacher_maps is not None and hash_weights({"": clip.teacher_maps})
        clip_hashes.append(hash_values(compute_clip_key(model, clip.trial.stimulus.input), *gaze_bytes, teacher_hash))
    return hash_values(configs, hash_weights(get_own_weights(model)), clip_hashes)[:12]
