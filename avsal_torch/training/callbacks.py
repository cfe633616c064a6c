"""The Lightning callbacks of `fit_model`."""

import math
from typing import Any, NamedTuple

from pytorch_lightning import Callback, LightningModule, Trainer

from avsal_torch.errors import InputError


class EpochLosses(NamedTuple):
    """A row of losses.csv, in bits per fixation. Epoch 0 is before training. A loss that was not measured is NaN."""

    epoch: int
    training: float
    validation: float


class LossHistory(Callback):
    """Records each epoch's losses. They are saved in checkpoints, so a resumed run has the complete history."""

    def __init__(self) -> None:
        self.losses: list[EpochLosses] = []

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning calls this after the epoch's validation, and before `ModelCheckpoint` saves.
        training, validation = (
            float(trainer.callback_metrics.get(name, math.nan)) for name in ("train_loss", "val_loss")
        )
        self.losses.append(EpochLosses(trainer.current_epoch + 1, training, validation))

    def state_dict(self) -> dict[str, Any]:
        return {"losses": [list(row) for row in self.losses]}  # `weights_only=True` cannot load a named tuple.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses = [EpochLosses(*row) for row in state_dict["losses"]]


class DivergenceCheck(Callback):
    """Raises an `InputError` after an epoch whose training loss is not finite."""

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not (loss := trainer.callback_metrics["train_loss"]).isfinite():
            raise InputError(f"training diverged: train_loss is {float(loss)}; lower train.lr")
