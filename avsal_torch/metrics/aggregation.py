"""The metrics as torchmetrics classes, which keep a running mean over frames."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from avsal_torch.errors import InputError
from avsal_torch.metrics.functional import DENSITY_BLUR, METRICS, Comparison, Target


class SaliencyMetric(Metric):
    """The mean of a metric over the frames that have fixations. docs/evaluation.md defines each metric.

    Args:
        blur: Sigma of the fixation density, as a fraction of the long side.
        options: Keyword arguments of `torchmetrics.Metric`.

    Example:
        >>> NSS()(torch.tensor([[0.0, 1.0]]), fixations=torch.tensor([[0, 3]])).item()
        1.0
    """

    key: ClassVar[str]
    full_state_update = False
    score_sum: Tensor
    frame_count: Tensor

    def __init_subclass__(cls, key: str) -> None:
        super().__init_subclass__()
        cls.key = key
        cls.is_differentiable, cls.higher_is_better = METRICS[key].is_differentiable, METRICS[key].higher_is_better

    def __init__(self, blur: float = DENSITY_BLUR, **options: Any) -> None:
        super().__init__(**options)
        self.blur = blur
        for name in ("score_sum", "frame_count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, saliency: Tensor, fixations: Tensor, others: Tensor | None = None) -> None:
        """Add frames to the running mean.

        Args:
            saliency: Saliency maps (..., H, W).
            fixations: Number of fixations (..., H, W) on each pixel.
            others: Fixation counts (H, W) of the other stimuli, which are the negatives of the shuffled AUC.
        """
        if saliency.shape != fixations.shape or saliency.ndim < 2:
            raise InputError(
                f"saliency {tuple(saliency.shape)} and fixations {tuple(fixations.shape)} must match, as (..., H, W)"
            )
        maps, counts = (tensor.reshape(-1, *tensor.shape[-2:]) for tensor in (saliency, fixations))
        scores = Comparison(maps, Target.from_counts(counts, others, self.blur)).score(self.key)
        has_fixations = counts.flatten(1).any(1)
        self.score_sum = self.score_sum + scores.where(has_fixations, 0).sum()
        self.frame_count = self.frame_count + has_fixations.sum()

    def compute(self) -> Tensor:
        """Return the mean score as a scalar, or NaN if no frame had fixations."""
        return self.score_sum / self.frame_count


class NSS(SaliencyMetric, key="nss"):
    """Normalized scanpath saliency."""


class AUC(SaliencyMetric, key="auc"):
    """The exact area under the ROC curve, with all pixels as negatives."""


class AUCJudd(SaliencyMetric, key="auc_judd"):
    """AUC-Judd, as in the MIT benchmark."""


class AUCBorji(SaliencyMetric, key="auc_borji"):
    """AUC-Borji, as in the MIT benchmark."""


class ShuffledAUC(SaliencyMetric, key="sauc"):
    """The AUC with the fixations of other stimuli as negatives. Pass them to `update` as `others`."""


class CC(SaliencyMetric, key="cc"):
    """Pearson's correlation with the fixation density."""


class SIM(SaliencyMetric, key="sim"):
    """The histogram intersection with the fixation density."""


class KL(SaliencyMetric, key="kl"):
    """The Kullback-Leibler divergence from the fixation density. Lower is better."""


class InformationGain(SaliencyMetric, key="ig"):
    """The information gain over the centre prior, in bits per fixation."""
