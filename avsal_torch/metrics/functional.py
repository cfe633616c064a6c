"""Saliency metrics over a batch of frames. docs/evaluation.md gives the convention that each one follows.

A constant map scores chance. A frame without fixations scores NaN, and averages ignore it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from avsal_torch.ops.filters import blur
from avsal_torch.ops.gaussian import render_centre_prior
from avsal_torch.ops.geometry import Shape, get_spatial_shape
from avsal_torch.ops.normalization import normalize_to_density
from avsal_torch.presets.schema import MetricSettings

DENSITY_BLUR = MetricSettings.blur

_EPSILON = 2.2204e-16  # as in the MIT benchmark
_BORJI_STEP_COUNT = 10  # AUC-Borji has a threshold at each tenth of the map's range.
_MIN_RELATIVE_VARIANCE = 1e-13  # Resizing a constant map leaves rounding errors up to this variance.


@dataclass
class Target:
    """The fixations of N frames, with the derived quantities that do not depend on the saliency maps.

    Attributes:
        pixel_indices: Flat indices (N, K) of the fixated pixels.
        weights: Number of fixations (N, K) at each index; 0 for padding.
        shape: Height and width (H, W) of the maps.
        negatives: Fixation mass (H, W) of the other stimuli, for the shuffled AUC.
        blur: Sigma of the fixation density, as a fraction of the long side.
        dataset_density: Densities (N, H, W) from the data set, which replace the blurred fixations.
    """

    pixel_indices: Tensor
    weights: Tensor
    shape: Shape
    negatives: Tensor | None = None
    blur: float = DENSITY_BLUR
    dataset_density: Tensor | None = None

    @classmethod
    def from_counts(cls, counts: Tensor, negatives: Tensor | None = None, blur: float = DENSITY_BLUR) -> "Target":
        """Create a target from dense fixation counts.

        Args:
            counts: Number of fixations (N, H, W) on each pixel.
            negatives: Fixation mass (H, W) of the other stimuli, for the shuffled AUC.
            blur: Sigma of the fixation density, as a fraction of the long side.

        Returns:
            A target whose K is the largest number of fixated pixels in any frame.
        """
        flat_counts = counts.flatten(-2).double()
        weights, pixel_indices = flat_counts.topk(max(1, int((flat_counts > 0).sum(-1).max())))
        return cls(pixel_indices, weights, get_spatial_shape(counts), negatives, blur)

    @property
    def counts(self) -> Tensor:
        """Number of fixations (N, H, W) on each pixel."""
        zeros = self.weights.new_zeros(len(self.pixel_indices), math.prod(self.shape))
        return zeros.scatter_add(1, self.pixel_indices, self.weights).unflatten(1, self.shape)

    @cached_property
    def density(self) -> Tensor:
        """Fixation density (N, H*W) with rows that sum to 1: `dataset_density`, or else the blurred fixations."""
        if self.dataset_density is not None:
            return normalize_to_density(self.dataset_density).flatten(1)
        return normalize_to_density(blur(self.counts, self.blur * max(self.shape), zero_padding=True)).flatten(1)

    @cached_property
    def standardized_density(self) -> Tensor:
        """`density` with zero mean and unit variance."""
        return standardize_maps(self.density)

    def average_over_fixations(self, values: Tensor) -> Tensor:
        """Return the weighted mean (N,) of `values` (N, K)."""
        return (values * self.weights).sum(1) / self.weights.sum(1).clamp_min(_EPSILON)


class Comparison:
    """Saliency maps paired with a target. It caches the intermediate results that several metrics use.

    Args:
        maps: Saliency maps (N, H, W) or (N, H*W). They are stored flat, as float64.
        target: The fixations of the same N frames.
    """

    def __init__(self, maps: Tensor, target: Target) -> None:
        self.maps, self.target = maps.flatten(1).double(), target

    def score(self, metric: str) -> Tensor:
        """Compute one metric for each frame.

        Args:
            metric: A key of `METRICS`.

        Returns:
            Scores (N,), NaN for frames without fixations.
        """
        return METRICS[metric].compute(self).where(self.target.weights.sum(1) > 0, torch.nan)

    def sample_at_fixations(self, maps: Tensor) -> Tensor:
        """Gather the values of `maps` at the target's fixations.

        Args:
            maps: Flat maps (N, H*W).

        Returns:
            Values (N, K), including the padding.
        """
        return maps.gather(1, self.target.pixel_indices)

    @cached_property
    def standardized_maps(self) -> Tensor:
        """The maps (N, H*W) with zero mean and unit variance."""
        return standardize_maps(self.maps)

    @cached_property
    def density(self) -> Tensor:
        """The maps (N, H*W), shifted to be non-negative if necessary, and normalized to sum to 1."""
        return normalize_to_density((self.maps - self.maps.amin(1, keepdim=True).clamp_max(0))[:, None])[:, 0]

    @cached_property
    def ranking(self) -> "_Ranking":
        """The ranks of the pixels relative to the fixated values, which the AUC metrics use."""
        return _Ranking(self.maps.detach(), self.target)

    @property
    def fixation_quantiles(self) -> Tensor:
        """Fraction (N, K) of the pixels below each fixated value. Ties count half."""
        below, equal = self.ranking.pixel_counts
        return torch.empty_like(below).scatter(1, self.ranking.order, below + equal / 2) / self.maps.shape[1]


class _Ranking:
    """Bins the pixels by the K sorted fixated values, which is much cheaper than sorting all H*W pixels."""

    def __init__(self, maps: Tensor, target: Target) -> None:
        self.values, order = maps.gather(1, target.pixel_indices).sort(1)
        self.order, self.weights = order, target.weights.gather(1, order)
        self._first_equal_index = torch.searchsorted(self.values, self.values)
        self._bin_index = torch.searchsorted(self.values, maps)
        self._is_tie = self.values.gather(1, self._bin_index.clamp_max(order.shape[1] - 1)) == maps

    def sum_below_and_equal(self, mass: Tensor) -> tuple[Tensor, Tensor]:
        """Sum `mass`, (H*W,) or (N, H*W), over the pixels below each fixated value, and over those equal to it."""
        bins = mass.new_zeros(len(self.values), 2 * self.values.shape[1] + 2)
        bins.scatter_add_(1, 2 * self._bin_index + self._is_tie, mass.expand_as(self._bin_index))
        return bins.cumsum(1).gather(1, 2 * self._first_equal_index), bins.gather(1, 2 * self._first_equal_index + 1)

    @cached_property
    def pixel_counts(self) -> tuple[Tensor, Tensor]:
        """Number of pixels (N, K) below each fixated value, and number equal to it."""
        return self.sum_below_and_equal(self.values.new_ones(self._bin_index.shape[1]))

    def compute_mean_rank(self, below: Tensor, equal: Tensor) -> Tensor:
        """Return the mean (N,) over the fixations of the mass that they outrank. Ties count half."""
        return ((below + equal / 2) * self.weights).sum(1) / self.weights.sum(1)


def standardize_maps(maps: Tensor) -> Tensor:
    """Scale each map to zero mean and unit variance.

    Args:
        maps: Flat maps (N, H*W).

    Returns:
        Standardized maps (N, H*W). A constant map becomes all zeros.
    """
    centred = maps - maps.mean(1, keepdim=True)
    variance = centred.square().mean(1, keepdim=True)
    has_variance = variance > _MIN_RELATIVE_VARIANCE * maps.detach()[:, :1].square()
    return centred * (has_variance * torch.rsqrt(variance.where(has_variance, 1)))


def compute_nss(comparison: Comparison) -> Tensor:
    """Compute the normalized scanpath saliency: the mean of the standardized map at the fixations."""
    return comparison.target.average_over_fixations(comparison.sample_at_fixations(comparison.standardized_maps))


def compute_cc(comparison: Comparison) -> Tensor:
    """Compute Pearson's correlation between the map and the fixation density."""
    pixel_count = comparison.maps.shape[1]
    return torch.linalg.vecdot(comparison.standardized_maps, comparison.target.standardized_density) / pixel_count


def compute_sim(comparison: Comparison) -> Tensor:
    """Compute the histogram intersection of the predicted density and the fixation density."""
    return torch.minimum(comparison.density, comparison.target.density).sum(1)


def compute_kl(comparison: Comparison) -> Tensor:
    """Compute the Kullback-Leibler divergence KL(fixation density || predicted density)."""
    observed, predicted = comparison.target.density, comparison.density
    return torch.linalg.vecdot(observed, torch.log(observed / (predicted + _EPSILON) + _EPSILON))


def compute_information_gain(comparison: Comparison) -> Tensor:
    """Compute the information gain over the centre prior, in bits per fixation."""
    target = comparison.target
    prior = normalize_to_density(render_centre_prior(target.shape, comparison.maps)).flatten()
    log_likelihood = torch.log2(comparison.sample_at_fixations(comparison.density) + _EPSILON)
    return target.average_over_fixations(log_likelihood - torch.log2(prior[target.pixel_indices]))


def compute_auc(comparison: Comparison) -> Tensor:
    """Compute the probability that a fixated pixel outranks a uniformly drawn pixel."""
    return comparison.ranking.compute_mean_rank(*comparison.ranking.pixel_counts) / comparison.maps.shape[1]


def compute_shuffled_auc(comparison: Comparison) -> Tensor:
    """Compute the probability that a fixated pixel outranks one drawn from `target.negatives`; NaN without any."""
    negatives = comparison.target.negatives
    if negatives is None or not negatives.any():
        return torch.full_like(comparison.maps[:, 0], torch.nan)
    mass = negatives.flatten().to(comparison.maps)
    return comparison.ranking.compute_mean_rank(*comparison.ranking.sum_below_and_equal(mass / mass.sum()))


def compute_auc_judd(comparison: Comparison) -> Tensor:
    """Compute the MIT benchmark's AUC-Judd: a threshold at each fixated value, and unfixated pixels as negatives."""
    ranking, pixel_count = comparison.ranking, comparison.maps.shape[1]
    is_fixated = (comparison.target.counts.flatten(1) > 0).double()  # Fixations on the same pixel count once.
    positive_count = is_fixated.sum(1, keepdim=True)
    true_positives = positive_count - ranking.sum_below_and_equal(is_fixated)[0]
    false_positives = pixel_count - ranking.pixel_counts[0] - true_positives
    rates = true_positives / positive_count, false_positives / (pixel_count - positive_count).clamp_min(1)
    # A padding entry repeats the previous point of the curve, so it adds no area.
    is_valid = ranking.weights > 0
    return _integrate_roc_curve(*((rate * is_valid).flip(1).cummax(1).values for rate in rates))


def compute_auc_borji(comparison: Comparison) -> Tensor:
    """Compute the MIT benchmark's AUC-Borji: fixed thresholds, and all pixels as negatives."""
    maps = comparison.maps.detach()
    minimum, maximum = maps.aminmax(dim=1, keepdim=True)
    steps_per_unit = _BORJI_STEP_COUNT / (maximum - minimum).clamp_min(1e-300)
    bin_index = ((maximum - maps) * steps_per_unit).ceil_().long().clamp_max_(_BORJI_STEP_COUNT)
    zeros = maps.new_zeros(len(maps), _BORJI_STEP_COUNT + 1)
    positives = zeros.scatter_add(1, comparison.sample_at_fixations(bin_index), comparison.target.weights).cumsum(1)
    negatives = zeros.scatter_add(1, bin_index, zeros.new_ones(1).expand_as(bin_index)).cumsum(1)
    return _integrate_roc_curve(positives / positives[:, -1:], negatives / negatives[:, -1:])


def _integrate_roc_curve(true_positive_rate: Tensor, false_positive_rate: Tensor) -> Tensor:
    zero = torch.zeros_like(true_positive_rate[:, :1])
    rates = true_positive_rate, false_positive_rate
    return torch.trapezoid(*(torch.cat([zero, rate, zero + 1], 1) for rate in rates))


class MetricDefinition(NamedTuple):
    """A metric's function, its title in tables and figures, and its properties."""

    compute: Callable[[Comparison], Tensor]
    title: str
    is_differentiable: bool
    higher_is_better: bool = True


METRICS = {
    "nss": MetricDefinition(compute_nss, "NSS", is_differentiable=True),
    "auc": MetricDefinition(compute_auc, "AUC", is_differentiable=False),
    "auc_judd": MetricDefinition(compute_auc_judd, "AUC-J", is_differentiable=False),
    "auc_borji": MetricDefinition(compute_auc_borji, "AUC-B", is_differentiable=False),
    "sauc": MetricDefinition(compute_shuffled_auc, "sAUC", is_differentiable=False),
    "cc": MetricDefinition(compute_cc, "CC", is_differentiable=True),
    "sim": MetricDefinition(compute_sim, "SIM", is_differentiable=True),
    "kl": MetricDefinition(compute_kl, "KL", is_differentiable=True, higher_is_better=False),
    "ig": MetricDefinition(compute_information_gain, "IG", is_differentiable=True),
}
