"""The task that each job of a sweep runs, its result, and the data split that all jobs use."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from avsal_torch.errors import InputError
from avsal_torch.evaluation.map_sources import ModelMapSource
from avsal_torch.evaluation.scoring import Score, Scorer
from avsal_torch.evaluation.statistics import compute_mean
from avsal_torch.evaluation.trials import Trial, prepare_trials
from avsal_torch.gaze.dataset import open_dataset, split_stimuli
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.components import resolve_model_config
from avsal_torch.presets.composition import ConfigRequest
from avsal_torch.presets.factory import build_model
from avsal_torch.presets.schema import MetricSettings, TrainSettings
from avsal_torch.presets.serialization import write_model
from avsal_torch.presets.user_files import Config
from avsal_torch.utils.files import remove_path
from avsal_torch.utils.validation import validate_settings

_RESULT_FILE = "job.json"


@dataclass
class SweepResult:
    """The result of one job. The fields are the keys of its job.json.

    Attributes:
        settings: The value of each swept key, as text.
        value: The objective: the mean of the sweep's metric over the validation trials.
        scores: The score on each validation trial.
        model: The model's config. After training, it refers to the weights in the job's directory.
    """

    settings: dict[str, str]
    value: float
    scores: list[Score]
    model: Config


def read_sweep_results(jobs_directory: Path) -> list[SweepResult]:
    """Read the result of each job under `jobs_directory`, in order of job number."""
    paths = sorted(jobs_directory.rglob(_RESULT_FILE), key=lambda path: (len(path.parent.name), path.parent.name))
    records = [json.loads(path.read_text()) for path in paths]
    return [SweepResult(**record | {"scores": [Score(**score) for score in record["scores"]]}) for record in records]


@dataclass
class DataSplit:
    """The trials of a sweep, split by purpose.

    Attributes:
        scorer: A scorer over all trials.
        training: The trials that the jobs train on. Empty if the sweep does not train.
        validation: The trials that rank the jobs, and stop their training.
        held_out: The trials on which the best job is tested.
        unreadable_count: The number of stimuli that could not be read.
    """

    scorer: Scorer
    training: list[Trial]
    validation: list[Trial]
    held_out: list[Trial]
    unreadable_count: int

    @classmethod
    def from_config(cls, data: Path, config: Config, includes_training: bool) -> "DataSplit":
        """Open the data set at `data`, extract the features of the model in `config`, and split the trials."""
        cache, model = FeatureCache(**config["cache"]), build_model(config["model"], config["device"])
        trials, unreadable_count = prepare_trials(open_dataset(data, config["gaze"]), model, cache)
        validation, held_out = split_stimuli([trial.stimulus for trial in trials], config["holdout"], config["seed"])
        training: list[Stimulus] = []
        if includes_training:
            training, validation = split_stimuli(validation, config["train"]["holdout"], config["seed"])
        if not validation:
            raise InputError("no stimulus is left to rank the trained models on; raise train.holdout or lower holdout")
        trials_by_name = {trial.stimulus.name: trial for trial in trials}

        def get_trials(stimuli: Sequence[Stimulus]) -> list[Trial]:
            return [trials_by_name[stimulus.name] for stimulus in stimuli]

        scorer = Scorer(trials, cache, model, MetricSettings(**config["metrics"]))
        return cls(scorer, get_trials(training), get_trials(validation), get_trials(held_out), unreadable_count)

    def score_model(self, model: SaliencyModel, metric: str, trials: Sequence[Trial]) -> list[Score]:
        """Return the score of `model` on each of `trials`."""
        return self.scorer.score({"": ModelMapSource(model, self.scorer.cache)}, [metric], trials=trials)


@dataclass
class SweepTask:
    """The task function that Hydra calls for each job. A launcher may pickle it and run it in another process.

    Attributes:
        data: The path of the data set.
        start_config: The validated starting config. Jobs differ from it only under `model` and `train`.
        swept_keys: The keys that vary between jobs.
        model_names: Maps each option of Hydra's `model` group to the name that the user gave.
        includes_training: Whether each job trains its model.
    """

    data: Path
    start_config: Config
    swept_keys: list[str]
    model_names: dict[str, str]
    includes_training: bool

    @cached_property
    def split(self) -> DataSplit:
        """The data split, which each process builds once."""
        return DataSplit.from_config(self.data, self.start_config, self.includes_training)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "split"}

    def __call__(self, job_config: DictConfig) -> float:
        """Score the model of `job_config`, after training it if required. Write job.json, and return the objective."""
        config, hydra_config = self._validate_config(job_config), HydraConfig.get()
        job_directory = Path(hydra_config.runtime.output_dir)
        model = build_model(config["model"], config["device"])
        if self.includes_training:
            config["model"] = self._train_model(model, config, job_directory)
        scores = self.split.score_model(model, config["metric"], self.split.validation)
        objective = compute_mean(scores, config["metric"], config["metrics"]["average"])
        result = SweepResult(self._get_swept_values(hydra_config.overrides.task), objective, scores, config["model"])
        (job_directory / _RESULT_FILE).write_text(json.dumps(asdict(result)))
        return objective

    def _validate_config(self, job_config: DictConfig) -> Config:
        config: Any = OmegaConf.to_container(job_config, resolve=True)
        return self.start_config | {
            "model": resolve_model_config(config["model"]),
            "train": validate_settings(TrainSettings, config["train"], "train"),
        }

    def _get_swept_values(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return the job's labels for the ranking. They come from its overrides, since a config names no option."""
        values = dict(override.lstrip("+").split("=", 1) for override in overrides if "=" in override)
        return {key: self.model_names[values[key]] if key == "model" else values[key] for key in self.swept_keys}

    def _train_model(self, model: SaliencyModel, config: Config, job_directory: Path) -> Config:
        """Train `model` in place, save it under `job_directory`, and return the config of the saved model."""
        # Only sweeps that train import Lightning.
        from avsal_torch.training.api import create_datamodule
        from avsal_torch.training.trainer import fit_model

        training = [trial.stimulus for trial in self.split.training]
        validation = [trial.stimulus for trial in self.split.validation]
        datamodule = create_datamodule(config, [training], validation)
        fit_model(model, datamodule, TrainSettings(**config["train"]), job_directory / "fit")
        remove_path(job_directory / "fit")
        write_model(model, job_directory / "model")
        return ConfigRequest(job_directory / "model").compose()["model"]
