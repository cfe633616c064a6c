"""The LightningModule."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from avsal_torch.errors import InputError
from avsal_torch.inference.results import Result
from avsal_torch.media.inputs import Input
from avsal_torch.metrics.functional import Comparison, Target
from avsal_torch.model import Output, SaliencyModel
from avsal_torch.presets.components import get_stored_config
from avsal_torch.presets.factory import load_model, restore_model
from avsal_torch.presets.migrations import migrate_stored_config
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.presets.serialization import get_own_weights
from avsal_torch.training.losses import Prediction, predict_frame_group, predict_tensor_batch
from avsal_torch.training.optimization import create_optimizer, select_trainable_parameters
from avsal_torch.training.predicting import PredictionPrefetcher, create_trainer_writer
from avsal_torch.training.sampling import FrameBatch
from avsal_torch.training.tensor_batches import TensorBatch, parse_tensor_batch
from avsal_torch.utils.devices import to_float64, use_full_precision
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.validation import validate_settings
from avsal_torch.viewer.report_index import refresh_index

_LOGGED_METRICS = ("nss", "cc")
# What `torch.load` raises for a file that is truncated, is not a checkpoint, or contains code.
CHECKPOINT_READ_ERRORS = (RuntimeError, UnpicklingError, EOFError, KeyError, TypeError, ValueError, OSError)


class SaliencyModule(LightningModule):
    """A LightningModule that wraps a model, for `fit`, `validate`, `test` and `predict`.

    It accepts `GazeData`, a `ClipFolder`, or batches of tensors: video (B, T, 3, H, W), then optional audio (B, C, N),
    then gaze counts or densities (B, T, h, w). A dict with those keys may also have fps, sample_rate and lengths.
    It logs `train_loss`, `val_loss`, `val_nss`, `val_cc`, `test_loss`, `test_nss` and `test_cc`. The loss is in bits
    per fixation.

    Args:
        model: A preset, a model directory, a YAML file or a loaded model. If any of its parameters require gradients,
            those are trained; otherwise the fusion and the stream heads are.
        output: An output directory. If set, `predict` writes files, skips bad inputs, and returns each input's paths.
        save: The outputs to write there, as for `--save`.
        fps: Frame rate of tensor batches.
        sample_rate: Audio sample rate of tensor batches, in Hz.
        lr: AdamW's learning rate at the peak of the cosine schedule.
        weight_decay: AdamW's weight decay. It applies only to parameters named `weight`.
        freeze: Name prefixes of the parameters to freeze, such as "fusion.gain".
        end_to_end: Whether to train the streams' backbones as well as their heads and the fusion.
        distil: The weight of the teacher's maps in the target, if the `GazeData` has a teacher.
        seed: The seed of dropout and augmentation.
        score_weight: The weight of the CC and NSS term in the loss.

    Example:
        >>> module = SaliencyModule("mms", lr=0.01)
        >>> Trainer(max_steps=2, logger=False, enable_progress_bar=False, enable_model_summary=False).fit(
        ...     module, GazeData("study")
        ... )
        >>> module.model.fusion.tau_a.item() == 0.4
        False
    """

    hparams: Any

    def __init__(
        self,
        model: AnyPath | SaliencyModel = "default",
        output: AnyPath | None = None,
        save: Collection[str] = ("maps",),
        *,
        fps: float = 25,
        sample_rate: int = 16000,
        lr: float = TrainSettings.lr,
        weight_decay: float = TrainSettings.weight_decay,
        freeze: Sequence[str] | None = None,
        end_to_end: bool = TrainSettings.end_to_end,
        distil: float = TrainSettings.distil,
        seed: int = TrainSettings.seed,
        score_weight: float = TrainSettings.score_weight,
    ) -> None:
        super().__init__()
        self.model = model if isinstance(model, SaliencyModel) else load_model(model)
        self.output, self.save = output, save
        settings = {
            "lr": lr,
            "weight_decay": weight_decay,
            "end_to_end": end_to_end,
            "distil": distil,
            "seed": seed,
            "score_weight": score_weight,
            "freeze": list(freeze or []),
        }
        validate_settings(TrainSettings, settings, "")
        self.save_hyperparameters({"fps": fps, "sample_rate": sample_rate, **settings})
        self.means = nn.ModuleDict()  # one per metric and data loader
        self.strict_loading = False  # Checkpoints omit MTCNN and DINOv2, which are loaded from their own sources.
        self._initially_trainable: list[Tensor] | None = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **overrides: Any) -> Self:  # type: ignore[override]
        """Load a module from a checkpoint, without executing any code from the file.

        Args:
            checkpoint_path: A checkpoint that Lightning wrote for a `SaliencyModule`.
            map_location: The device for the model. Defaults to the CPU.
            overrides: Constructor arguments that replace the saved ones.

        Returns:
            The module, frozen and in eval mode.
        """
        for option in ("strict", "weights_only"):  # Lightning's options, which are fixed here.
            overrides.pop(option, None)
        try:
            # Lightning's own loader would call whatever function the file names as its "instantiator".
            checkpoint = torch.load(checkpoint_path, "cpu", weights_only=True)
            config, arguments = checkpoint["avsal_model"], dict(checkpoint["hyper_parameters"])
            weights = {name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()}
        except (FileNotFoundError, PermissionError):
            raise
        except CHECKPOINT_READ_ERRORS:
            raise InputError(f"{checkpoint_path} is not a SaliencyModule's checkpoint, or is damaged") from None
        arguments = {name: value for name, value in arguments.items() if not name.startswith("_")}
        arguments |= overrides | {"model": restore_model(config, weights, checkpoint_path)}
        module = cls(**arguments)
        module.model.trained_on = frozenset(checkpoint.get("avsal_trained_on", ()))
        module.load_state_dict(checkpoint["state_dict"], strict=False)  # A subclass may have weights of its own.
        return module.to(map_location or "cpu").eval()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["avsal_model"] = get_stored_config(self.model)
        checkpoint["avsal_trained_on"] = sorted(self.model.trained_on)
        for name in self.model.state_dict().keys() - get_own_weights(self.model).keys():
            checkpoint["state_dict"].pop(f"model.{name}", None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Reject a checkpoint whose model has other settings, since a trainer's `ckpt_path` restores only weights."""
        stored, current = (
            self._get_fixed_settings(migrate_stored_config(config))
            for config in (checkpoint["avsal_model"], get_stored_config(self.model))
        )
        if differing := [key for key in stored | current if stored.get(key) != current.get(key)]:
            raise InputError(
                f"the checkpoint's model differs from this one in {', '.join(differing)}; use load_from_checkpoint"
            )

    def _get_fixed_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the settings that the weights depend on, excluding learned settings such as the taus."""
        learned = self.model.fusion.state_dict()
        fusion = {name: value for name, value in config["fusion"].items() if name not in learned}
        return {"fusion": fusion, "frame_size": config["frame_size"], "max_fps": config["max_fps"]} | {
            f"streams.{name}": settings for name, settings in config["streams"].items()
        }

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        """Call `SaliencyModel.forward`."""
        return self.model(*args, **kwargs)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._initially_trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self._set_trainable(select_trainable_parameters(self.model, self.hparams.end_to_end, self.hparams.freeze))
            self.train()

    def teardown(self, stage: str) -> None:
        if self._initially_trainable is not None:
            self._set_trainable(self._initially_trainable)
            self._initially_trainable = None
            self.model.eval()

    def configure_optimizers(self) -> Any:
        step_count = self.trainer.estimated_stepping_batches
        return create_optimizer(self.model, self.hparams.lr, self.hparams.weight_decay, step_count)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.model.fusion.constrain()

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        with self._seed_step(batch_idx), use_full_precision(self.device):
            predictions = self._predict_batch(batch)
            loss = torch.stack([prediction.compute_nll() @ prediction.weights for prediction in predictions]).sum()
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=1, prog_bar=True, sync_dist=True)
        if score_weight := self.hparams.score_weight:
            scores = [prediction.compute_score() @ prediction.weights for prediction in predictions]
            return loss - score_weight * torch.stack(scores).sum()
        return loss

    def on_validation_epoch_start(self) -> None:
        self.means.clear()  # States created in `validate`'s inference mode cannot be updated in `fit`.

    on_test_epoch_start = on_validation_epoch_start

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._update_metrics(batch, "val", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._update_metrics(batch, "test", dataloader_idx)

    def on_predict_start(self) -> None:
        writer = (
            None
            if self.output is None
            else create_trainer_writer(self.trainer, self.model, Path(self.output), self.save)
        )
        self._prefetcher = PredictionPrefetcher(self.trainer, self.model, writer)

    def on_predict_end(self) -> None:
        self._prefetcher.close()
        del self._prefetcher
        if self.output is not None:
            refresh_index(Path(self.output), self.save)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Output | Result | list[Path]:
        """Return an `Output` for tensors. For a file, return its `Result`, or its output paths if `output` is set."""
        if isinstance(batch, Input):
            return self._prefetcher.get_prediction(batch, dataloader_idx)
        return self.model(**self._parse_batch(batch).arguments)

    def _update_metrics(self, batch: Any, stage: str, dataloader_idx: int) -> None:
        keys = {name: f"{name}{dataloader_idx}" for name in ("loss", *_LOGGED_METRICS)}
        for key in keys.values() - self.means.keys():
            self.means[key] = MeanMetric(nan_strategy="ignore").to(self.device)
        with use_full_precision(self.device):
            for prediction in self._predict_batch(batch):
                comparison = Comparison(to_float64(prediction.maps), Target.from_counts(to_float64(prediction.gaze)))
                scores = {"loss": prediction.compute_nll()} | {name: comparison.score(name) for name in _LOGGED_METRICS}
                # `GazeData` normalizes its weights over the whole subset. Frames of tensor batches count equally.
                weights = prediction.weights
                if not isinstance(batch, FrameBatch):
                    weights = (weights > 0).to(weights)
                for name, values in scores.items():
                    self.means[keys[name]].update(values.to(weights.dtype).to(weights.device), weights)  # type: ignore[operator]
        for name, key in keys.items():
            options: dict[str, Any] = {"batch_size": 1, "prog_bar": name == "loss", "metric_attribute": f"means.{key}"}
            self.log(f"{stage}_{name}", self.means[key], **options)  # type: ignore[arg-type]

    def _predict_batch(self, batch: Any) -> list[Prediction]:
        if isinstance(batch, FrameBatch):
            return [
                predict_frame_group(self.model, group, self.hparams.distil, self.training) for group in batch.groups
            ]
        return [predict_tensor_batch(self.model, self._parse_batch(batch))]

    def _parse_batch(self, batch: Any) -> TensorBatch:
        return parse_tensor_batch(batch, self.hparams.fps, self.hparams.sample_rate)

    def _set_trainable(self, parameters: list[Tensor]) -> None:
        self.model.requires_grad_(False)
        for parameter in parameters:
            parameter.requires_grad_(True)

    @contextmanager
    def _seed_step(self, batch_idx: int) -> Iterator[None]:
        """Seed dropout and augmentation from the step alone, so that a resumed run draws the same random numbers.

        The application's RNG state is restored on exit.
        """
        gpu_indices = [self.device.index] if self.device.type == "cuda" else []
        seed = hash((self.hparams.seed, self.global_step, batch_idx, self.global_rank))
        gpu_generators = [torch.cuda.default_generators[index] for index in gpu_indices]
        with torch.random.fork_rng(gpu_indices):
            for generator in (torch.default_generator, *gpu_generators):
                generator.manual_seed(seed)
            yield
