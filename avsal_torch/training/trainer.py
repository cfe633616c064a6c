"""Configuring and running Lightning's trainer for the commands: early stopping, best weights, and resuming."""

import logging
import math
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from avsal_torch.errors import InputError
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.presets.serialization import get_own_weights
from avsal_torch.training.callbacks import DivergenceCheck, EpochLosses, LossHistory
from avsal_torch.training.datamodule import GazeData
from avsal_torch.training.module import CHECKPOINT_READ_ERRORS, SaliencyModule
from avsal_torch.utils.cluster import count_slurm_tasks
from avsal_torch.utils.log import log

_DDP_TIMEOUT = timedelta(days=7)  # One process's shard may have much longer clips than the others'.
_MAX_GRADIENT_NORM = 2.0
_LATEST_CHECKPOINT, _BEST_CHECKPOINT = "latest", "best"
_MODULE_SETTINGS = ("lr", "weight_decay", "freeze", "end_to_end", "distil", "seed", "score_weight")
_LIGHTNING_LOGGERS = ("pytorch_lightning", "lightning_fabric")


def fit_model(
    model: SaliencyModel,
    data: GazeData,
    settings: TrainSettings,
    checkpoint_directory: Path,
    show_progress: bool = False,
) -> list[EpochLosses] | None:
    """Train a model in place.

    It ends with the weights that have the lowest validation loss, which may be the initial ones. Without validation
    stimuli, it ends with those of the last epoch.

    Args:
        model: A frozen model. It is frozen again afterwards.
        data: The training and validation data.
        settings: The settings of the module and the trainer.
        checkpoint_directory: Specific to this run. If it has a checkpoint, training resumes from it.
        show_progress: Whether to show a progress bar.

    Returns:
        Each epoch's losses on global rank 0, and None on the other ranks.
    """
    data.load(model)
    module = SaliencyModule(model, **{name: getattr(settings, name) for name in _MODULE_SETTINGS})
    device, validates = model.anchor.device, bool(data.validation)
    initial_weights = {name: tensor.detach().clone() for name, tensor in get_own_weights(model).items()}
    history, losses = LossHistory(), []
    with _isolate_lightning():
        trainer = _create_trainer(
            device,
            settings.devices,
            settings.nodes,
            checkpoint_directory,
            max_epochs=settings.epochs,
            limit_val_batches=None if validates else 0,
            num_sanity_val_steps=0,
            gradient_clip_val=_MAX_GRADIENT_NORM,
            callbacks=[history, *_create_callbacks(settings, checkpoint_directory, validates, show_progress)],
            logger=False,
            enable_progress_bar=show_progress,
        )
        if validates:
            losses.append(EpochLosses(0, math.nan, trainer.validate(module, data, verbose=False)[0]["val_loss"]))
        try:
            trainer.fit(module, data, ckpt_path=_find_resume_checkpoint(checkpoint_directory), weights_only=True)
        finally:
            if trainer.interrupted and (checkpoint_directory / f"{_LATEST_CHECKPOINT}.ckpt").exists():
                log.info("The same command resumes from the last finished epoch.")
    if not trainer.is_global_zero:
        return None
    losses += history.losses
    if validates:
        if min(losses, key=lambda row: row.validation).epoch:
            checkpoint = _read_checkpoint(checkpoint_directory / f"{_BEST_CHECKPOINT}.ckpt")
            module.load_state_dict(checkpoint["state_dict"], strict=False)
        else:
            model.load_state_dict(initial_weights, strict=False)
    model.to(device)  # Lightning's teardown moves it to the CPU.
    return losses


def start_processes(device: torch.device, devices: int, nodes: int, root_directory: Path) -> None:
    """Launch or join the process group before feature extraction. Later trainers reuse it."""
    with _isolate_lightning():
        trainer = _create_trainer(device, devices, nodes, root_directory, logger=False)
        assert trainer.strategy.launcher is not None
        trainer.strategy.launcher.launch(trainer.strategy.setup_environment, trainer=trainer)


def _create_trainer(device: torch.device, devices: int, nodes: int, root_directory: Path, **options: Any) -> Trainer:
    """Create a trainer, and check that the cluster has started the matching number of processes.

    Args:
        device: Selects the accelerator and, for a single process, the device index.
        devices: Processes per machine.
        nodes: The number of machines.
        root_directory: Must belong to this job: under SLURM, Lightning loads any `hpc_ckpt_*.ckpt` in it.
        options: Further arguments of `Trainer`.

    Returns:
        The trainer. It uses DDP if there are several processes.
    """
    world_size = devices * nodes
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.index and world_size == 1 else devices,
        num_nodes=nodes,
        strategy=DDPStrategy(timeout=_DDP_TIMEOUT, find_unused_parameters=True) if world_size > 1 else "auto",
        plugins=_select_cluster_environment(devices, nodes),
        default_root_dir=root_directory,
        enable_model_summary=False,
        **options,
    )
    if trainer.world_size != world_size:
        raise InputError(f"{trainer.world_size} processes were started, but devices times nodes is {world_size}")
    return trainer


@contextmanager
def _isolate_lightning() -> Iterator[None]:
    """Suppress warnings and Lightning's logging, and undo its translation of SIGINT and SIGTERM into exit statuses.

    The log levels, the warning filters and the SIGINT handler are restored on exit.
    """
    previous_sigint_handler = signal.getsignal(signal.SIGINT) or signal.SIG_DFL
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, _LIGHTNING_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        try:
            yield
        except SIGTERMException:  # It would exit with status 0.
            log.error("terminated by SIGTERM before the job had finished")
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as system_exit:
            if not isinstance(system_exit.__context__, KeyboardInterrupt):
                raise
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, previous_sigint_handler)  # Lightning leaves SIGINT ignored.
            raise KeyboardInterrupt from None


def _select_cluster_environment(devices: int, nodes: int) -> ClusterEnvironment | None:
    """Override Lightning's detection, which assumes in any SLURM job that every rank has already been started."""
    if devices * nodes == 1:
        return LightningEnvironment()
    if "SLURM_NTASKS" not in os.environ:
        return None
    # A single task launches the other processes itself.
    return LightningEnvironment() if count_slurm_tasks(devices, nodes) == 1 else SLURMEnvironment()


def _create_callbacks(
    settings: TrainSettings, checkpoint_directory: Path, validates: bool, show_progress: bool
) -> list[Callback]:
    options: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": True}
    callbacks: list[Callback] = [DivergenceCheck()]
    if validates:
        callbacks += [
            EarlyStopping("val_loss", patience=settings.patience),
            ModelCheckpoint(checkpoint_directory, _BEST_CHECKPOINT, "val_loss", **options),
        ]
    callbacks.append(ModelCheckpoint(checkpoint_directory, _LATEST_CHECKPOINT, **options))
    if show_progress:
        callbacks.append(TQDMProgressBar(leave=False))
    return callbacks


def _find_resume_checkpoint(checkpoint_directory: Path) -> Path | None:
    """Return the latest checkpoint, unless it is missing or any checkpoint in the directory is unreadable."""
    if not (latest_path := checkpoint_directory / f"{_LATEST_CHECKPOINT}.ckpt").exists():
        return None
    for path in sorted(checkpoint_directory.glob("*.ckpt")):
        try:
            _read_checkpoint(path)
        except CHECKPOINT_READ_ERRORS:
            log.warning("the checkpoint %s is damaged, so training restarts from the first epoch", path)
            return None
    log.info("Resuming from %s", latest_path)
    return latest_path


def _read_checkpoint(path: Path) -> dict[str, Any]:
    return torch.load(path, "cpu", weights_only=True)
