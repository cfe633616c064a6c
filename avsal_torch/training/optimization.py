"""Selecting the trainable parameters, and configuring their optimizer and learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.serialization import get_own_weights

# Adam's step size is the same for every parameter, but gains and exponents must change more than kernel weights do.
_SCALAR_LR_MULTIPLIER = 5.0
_BACKBONE_LR_MULTIPLIER = 0.01
_TRUNK_LR_MULTIPLIER = 0.3  # for the convnet's ImageNet-pretrained layers
_WARMUP_FRACTION = 0.03


def select_trainable_parameters(model: SaliencyModel, end_to_end: bool, freeze: Sequence[str]) -> list[Tensor]:
    """Select the parameters that require gradients or, if there are none, those of the fusion and the stream heads.

    Args:
        model: The model to be trained.
        end_to_end: If no parameter requires gradients, select all those that a model directory stores.
        freeze: Name prefixes of the parameters to exclude.

    Returns:
        At least one parameter.
    """
    all_parameters: dict[str, Tensor] = dict(model.named_parameters())
    candidates = {name: parameter for name, parameter in all_parameters.items() if parameter.requires_grad}
    if not candidates:
        own_weights = get_own_weights(model)
        candidates = {
            name: parameter
            for name, parameter in all_parameters.items()
            if name in own_weights and (end_to_end or _is_head_or_fusion(name))
        }
    frozen_prefixes = tuple(prefix.removeprefix("model.") for prefix in freeze)
    for prefix in frozen_prefixes:
        if not any(name.startswith(prefix) for name in all_parameters):
            raise make_unknown_name_error("parameter in train.freeze", prefix, candidates)
    selected = [parameter for name, parameter in candidates.items() if not name.startswith(frozen_prefixes)]
    if not selected:
        raise InputError("the model has nothing to train: it has no trainable parameters outside train.freeze")
    return selected


def create_optimizer(model: SaliencyModel, lr: float, weight_decay: float, step_count: float) -> dict[str, Any]:
    """Create AdamW with linear warmup and cosine decay, for the parameters that require gradients.

    Args:
        model: The model to be trained.
        lr: The peak learning rate, before each parameter group's multiplier.
        weight_decay: Applied to the parameters named `weight`.
        step_count: The length of the schedule. If it is not positive and finite, the learning rate is constant.

    Returns:
        The value for Lightning's `configure_optimizers`.
    """
    groups: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[_get_lr_multiplier(name), name.endswith(".weight")].append(parameter)
    optimizer = torch.optim.AdamW(
        [
            {"params": parameters, "lr": multiplier * lr, "weight_decay": weight_decay if is_kernel else 0}
            for (multiplier, is_kernel), parameters in groups.items()
        ]
    )
    if not 0 < step_count < math.inf:
        return {"optimizer": optimizer}

    def compute_lr_factor(step: int) -> float:
        warmup = min(1, (step + 1) / (_WARMUP_FRACTION * step_count))
        return warmup * (1 + math.cos(math.pi * step / step_count)) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_lr_factor)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _is_head_or_fusion(parameter_name: str) -> bool:
    """Return whether a parameter is applied after feature extraction, so that training it keeps the cache valid."""
    return parameter_name.startswith("fusion.") or ".head." in parameter_name


def _get_lr_multiplier(parameter_name: str) -> float:
    if not _is_head_or_fusion(parameter_name):
        return _BACKBONE_LR_MULTIPLIER
    multiplier = 1.0 if parameter_name.endswith((".weight", ".bias")) else _SCALAR_LR_MULTIPLIER
    return multiplier * _TRUNK_LR_MULTIPLIER if ".trunk" in parameter_name else multiplier
