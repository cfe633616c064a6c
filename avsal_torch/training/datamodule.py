"""The LightningDataModule for directories of eye-tracking data."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

from avsal_torch.errors import InputError
from avsal_torch.evaluation.trials import prepare_trials
from avsal_torch.gaze.dataset import load_gaze_config, open_dataset, split_stimuli
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.factory import load_model
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.training.preparation import attach_teacher_maps, cache_feature_shard, load_features, prepare_streams
from avsal_torch.training.sampling import FrameBatch, FrameSampler, TrainingClip, create_weighted_clips
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.validation import create_from_settings

DatasetSource = AnyPath | Sequence[Stimulus]  # a directory, or the stimuli that `open_dataset` has read from one


class GazeData(LightningDataModule):
    """Batches of frames and their gaze, for a `SaliencyModule`. Each stimulus's features are extracted once and cached.

    Splits are by whole stimulus. Under DDP, each process extracts a shard of the stimuli, and gets a shard of each
    batch.

    Args:
        sets: Directories of eye-tracking data, as for `avsal train`.
        validation: A directory to validate on, instead of the fraction `holdout` of each data set.
        test: A directory for `Trainer.test`. Defaults to the validation stimuli.
        gaze: `gaze.*` settings, which override each directory's dataset.yaml.
        cache: The feature cache. Defaults to the one that the commands use.
        steps: Batches per epoch.
        batch: Frames per batch, summed over all processes.
        holdout: The fraction of each data set's stimuli that is held out for validation.
        seed: The seed of the split and the batches.
        size: The long side, in pixels, of the maps in the loss.
        teacher: A preset, model directory or loaded model whose maps are mixed into the target.

    Example:
        >>> data = GazeData("study", holdout=0.25, batch=8)
        >>> data.load(avsal_torch.load_model("mms"))
        >>> len(data.training), len(data.validation)
        (3, 1)
    """

    def __init__(
        self,
        *sets: DatasetSource,
        validation: DatasetSource | None = None,
        test: DatasetSource | None = None,
        gaze: Mapping[str, Any] | None = None,
        cache: FeatureCache | None = None,
        steps: int = TrainSettings.steps,
        batch: int = TrainSettings.batch,
        holdout: float = TrainSettings.holdout,
        seed: int = TrainSettings.seed,
        size: int = TrainSettings.size,
        teacher: AnyPath | SaliencyModel | None = None,
    ) -> None:
        super().__init__()
        if not sets:
            raise InputError("sets is empty; name at least one directory of eye-tracking data")
        settings = {"steps": steps, "batch": batch, "holdout": holdout, "seed": seed, "size": size}
        self.settings = create_from_settings(TrainSettings, settings, "")
        self.cache, self.teacher = cache or FeatureCache(), teacher
        holdout_fraction = holdout if validation is None else 0
        splits = [split_stimuli(_list_stimuli(source, gaze), holdout_fraction, seed) for source in sets]
        self._training_datasets = [stimuli for stimuli, _ in splits]
        self._validation_datasets = (
            [held_out for _, held_out in splits] if validation is None else [_list_stimuli(validation, gaze)]
        )
        self._test_datasets = None if test is None else [_list_stimuli(test, gaze)]
        self._model: SaliencyModel | None = None
        self._teacher_trained_on: frozenset[str] = frozenset()
        self.training: list[TrainingClip] = []
        self.validation: list[TrainingClip] = []
        self.unreadable_count = 0

    def load(self, model: SaliencyModel) -> None:
        """Extract the features of the training and validation stimuli. Lightning calls this through `setup`.

        Args:
            model: The model to be trained. A repeated call with the same model does nothing.
        """
        if model is self._model:
            return
        prepare_streams(model, [stimulus for stimuli in self._training_datasets for stimulus in stimuli])
        self.unreadable_count = 0
        self.training, self.validation = self._load_subsets(model, self._training_datasets, self._validation_datasets)
        if not self.training:
            raise InputError("no stimulus is left to train on; lower train.holdout")
        if (teacher := self.teacher) is not None:
            if not isinstance(teacher, SaliencyModel):
                teacher = load_model(teacher, device=str(model.anchor.device))
            attach_teacher_maps(self.training, teacher, self.cache, self.settings.size)
            self._teacher_trained_on = teacher.trained_on
        self._model = model

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        # Lightning moves the model to its device only after `setup`, and feature extraction is most of the work.
        module: Any = self.trainer.lightning_module
        self.load(module.model.to(self.trainer.strategy.root_device))
        if stage == "fit":
            keys = (clip.trial.stimulus.training_key for clip in (*self.training, *self.validation))
            module.model.trained_on = module.model.trained_on.union(keys, self._teacher_trained_on)

    def train_dataloader(self) -> DataLoader[FrameBatch]:
        trainer, steps = self.trainer, self.settings.steps
        assert trainer is not None
        sampler = replace(self._create_sampler(self.training), rank=trainer.global_rank, world_size=trainer.world_size)
        return _create_loader(steps, lambda index: sampler.sample_batch(trainer.current_epoch * steps + index))

    def val_dataloader(self) -> DataLoader[FrameBatch]:
        return self._create_evaluation_loader(self.validation)

    def test_dataloader(self) -> DataLoader[FrameBatch]:
        assert self._model is not None
        clips = self._load_subsets(self._model, self._test_datasets)[0] if self._test_datasets else self.validation
        return self._create_evaluation_loader(clips)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # The model transfers its inputs itself, one window at a time.

    def _load_subsets(self, model: SaliencyModel, *subsets: list[list[Stimulus]]) -> list[list[TrainingClip]]:
        """Return the weighted clips of each subset, which is a list of data sets. Unusable stimuli are dropped."""
        all_stimuli = [stimulus for datasets in subsets for stimuli in datasets for stimulus in stimuli]
        cache_feature_shard(self.cache, model, [stimulus.input for stimulus in all_stimuli], model.streams)
        trials, unreadable_count = prepare_trials(all_stimuli, model, self.cache)
        self.unreadable_count += unreadable_count
        loaded = {
            trial.stimulus.input: (trial, load_features(self.cache, model, trial.stimulus.input)) for trial in trials
        }
        return [
            create_weighted_clips(
                [[loaded[stimulus.input] for stimulus in stimuli if stimulus.input in loaded] for stimuli in datasets]
            )
            for datasets in subsets
        ]

    def _create_sampler(self, clips: list[TrainingClip]) -> FrameSampler:
        assert self._model is not None and self.trainer is not None
        end_to_end = self.trainer.lightning_module.hparams.get("end_to_end", False)
        return FrameSampler(clips, self._model, self.settings.size, self.settings.batch, self.settings.seed, end_to_end)

    def _create_evaluation_loader(self, clips: list[TrainingClip]) -> DataLoader[FrameBatch]:
        sampler = self._create_sampler(clips)
        batches = sampler.sample_uniformly()
        return _create_loader(len(batches), lambda index: sampler.load_batch(batches[index]))


@dataclass
class _BatchDataset(IterableDataset):
    """Batches that are loaded on demand. Lightning adds no distributed sampler to it: `FrameSampler` shards them."""

    batch_count: int
    load_batch: Callable[[int], FrameBatch]

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[FrameBatch]:
        return map(self.load_batch, range(self.batch_count))


def _create_loader(batch_count: int, load_batch: Callable[[int], FrameBatch]) -> DataLoader[FrameBatch]:
    return DataLoader(_BatchDataset(batch_count, load_batch), batch_size=None)


def _list_stimuli(source: DatasetSource, gaze_settings: Mapping[str, Any] | None) -> list[Stimulus]:
    if not isinstance(source, str | os.PathLike):
        return list(source)
    return open_dataset(Path(source), load_gaze_config(Path(source)) | dict(gaze_settings or {}))
