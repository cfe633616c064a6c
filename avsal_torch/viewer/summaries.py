"""Summaries of results for the study page. Reports store these keys, so they must not change."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from avsal_torch.outputs.stored import get_model_name


def describe_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model name and overrides from a `Result.config`. The overrides are None if they are unknown."""
    return {"model": get_model_name(config), "overrides": config.get("overrides")}


def build_summary(
    config: Mapping[str, Any], timestamps: np.ndarray, scores: dict[str, float] | None = None
) -> dict[str, Any]:
    """Return the summary of a result from its `config`, its frame `timestamps` (T,) and its `scores` by metric."""
    duration = float(timestamps[-1] - timestamps[0]) * len(timestamps) / max(1, len(timestamps) - 1)
    return describe_model(config) | {
        "input": config["input"],
        "frames": len(timestamps),
        "seconds": duration,
        "scores": scores,
    }
