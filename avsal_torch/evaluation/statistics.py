"""Means, confidence intervals and tests, with the stimulus as the sampling unit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from avsal_torch.evaluation.scoring import Score

SIGNIFICANCE_LEVEL = 0.05


class Estimate(NamedTuple):
    """A mean and its 95% t interval over stimuli. The bounds are NaN with fewer than two stimuli."""

    mean: float
    low: float
    high: float


class MeanTest(NamedTuple):
    """An `Estimate` and the two-sided p-value for a zero mean, which is below 0.05 if the interval excludes zero."""

    estimate: Estimate
    p_value: float


def compute_mean(scores: Sequence[Score], metric: str, average: str) -> float:
    """Average one metric over stimuli.

    Args:
        scores: One score per stimulus. NaN values are ignored.
        metric: A key of `Score.values`.
        average: "clip" weights the stimuli equally, and "frame" by their number of scored frames.

    Returns:
        The mean, or NaN if no stimulus has a value.
    """
    return run_t_test(scores, metric, average).estimate.mean


def run_t_test(scores: Sequence[Score], metric: str, average: str) -> MeanTest:
    """Test the mean of one metric against zero. On the result of `subtract_scores`, this is a paired test.

    With equal weights it is Student's t-test. With frame weights, it uses the bias-reduced variance and the
    degrees of freedom of Bell and McCaffrey (2002), which account for a few long clips dominating the mean.

    Args:
        scores: One score per stimulus. NaN values are ignored.
        metric: A key of `Score.values`.
        average: "clip" weights the stimuli equally, and "frame" by their number of scored frames.

    Returns:
        The mean, its 95% interval and the p-value.
    """
    values = np.array([score.values[metric] for score in scores], float)
    weights = np.array([score.frames if average == "frame" else 1 for score in scores], float)
    values, weights = values[~np.isnan(values)], weights[~np.isnan(values)]
    if len(values) < 2:
        return MeanTest(Estimate(float(values[0]) if len(values) else np.nan, np.nan, np.nan), np.nan)
    weights /= weights.sum()
    mean = float(weights @ values)
    standard_error, degrees_of_freedom = _estimate_standard_error(values - mean, weights)
    if standard_error == 0:
        return MeanTest(Estimate(mean, mean, mean), float(mean == 0))
    # These are `scipy.stats.t.isf` and `.sf`, without the argument checks that take most of their time.
    margin = float(-special.stdtrit(degrees_of_freedom, SIGNIFICANCE_LEVEL / 2)) * standard_error
    p_value = float(2 * special.stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return MeanTest(Estimate(mean, mean - margin, mean + margin), p_value)


def subtract_scores(first: Sequence[Score], second: Sequence[Score]) -> list[Score]:
    """Compute paired differences.

    Args:
        first: One model's scores.
        second: Another model's scores, in any order.

    Returns:
        `first` minus `second`, for each stimulus that both have.
    """
    second_values = {score.stimulus: score.values for score in second}
    differences = []
    for score in first:
        if score.stimulus in second_values:
            values = {metric: value - second_values[score.stimulus][metric] for metric, value in score.values.items()}
            differences.append(Score(score.model, score.stimulus, score.frames, values))
    return differences


def format_interval(estimate: Estimate) -> str:
    """Return the interval of `estimate` as "LOW to HIGH", or "-" if it is NaN."""
    return "-" if np.isnan(estimate.low) else f"{estimate.low:.3f} to {estimate.high:.3f}"


def format_p_value(p_value: float) -> str:
    """Return `p_value` with two significant digits, or "-" if it is NaN."""
    return "-" if np.isnan(p_value) else f"{p_value:.2g}"


def _estimate_standard_error(residuals: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the standard error of a mean with `weights` (N,) that sum to 1, and its degrees of freedom."""
    # For independent values of unit variance, residuals i and j have the covariance (i == j) + offsets[i] + offsets[j].
    offsets = weights @ weights / 2 - weights
    factors = weights**2 / (1 + 2 * offsets)
    # Satterthwaite's approximation: the squared trace of factors * covariance, over the trace of its square.
    trace_of_square = (
        factors**2 @ (1 + 4 * offsets) + 2 * factors.sum() * (factors @ offsets**2) + 2 * (factors @ offsets) ** 2
    )
    return float(np.sqrt(factors @ residuals**2)), float((weights @ weights) ** 2 / trace_of_square)
