import numpy as np
import pytest
from scipy import stats

from avsal_torch.evaluation.scoring import Score
from avsal_torch.evaluation.statistics import run_t_test, subtract_scores


def make_scores(values, frame_counts):
    pairs = enumerate(zip(values, frame_counts, strict=True))
    return [Score("", str(index), frame_count, {"nss": value}) for index, (value, frame_count) in pairs]


@pytest.mark.parametrize("stimulus_count", [2, 5, 40])
def test_equal_weights_match_scipy_paired_t_test(stimulus_count):
    first, second = np.random.default_rng(0).normal([[1.2], [1]], 0.3, (2, stimulus_count))
    differences = subtract_scores(
        make_scores(first, range(1, stimulus_count + 1)), make_scores(second, [1] * stimulus_count)[::-1]
    )
    estimate, p_value = run_t_test(differences, "nss", "clip")
    reference = stats.ttest_rel(first, second)
    expected = [np.mean(first - second), *reference.confidence_interval(), reference.pvalue]
    assert [*estimate, p_value] == pytest.approx(expected)
    assert run_t_test(subtract_scores(differences, differences), "nss", "clip") == ((0, 0, 0), 1)


def test_frame_weights_match_matrix_form():
    values, frame_counts = np.random.default_rng(0).normal(0.3, 1, 6), np.array([1, 5, 20, 7, 90, 33])
    weights = frame_counts / frame_counts.sum()
    residual_maker = np.eye(6) - weights
    form = residual_maker.T @ np.diag(weights**2 / np.diag(residual_maker @ residual_maker.T)) @ residual_maker
    eigenvalues = np.linalg.eigvalsh(form)
    degrees_of_freedom = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    distribution = stats.t(degrees_of_freedom, weights @ values, np.sqrt(values @ form @ values))
    estimate, p_value = run_t_test(make_scores(values, frame_counts), "nss", "frame")
    assert estimate == pytest.approx((np.average(values, weights=frame_counts), *distribution.interval(0.95)))
    assert p_value == pytest.approx(2 * min(distribution.cdf(0), distribution.sf(0)))


@pytest.mark.parametrize("average", ["clip", "frame"])
@pytest.mark.parametrize("stimulus_count", [2, 3, 4, 10, 30])
def test_interval_covers_true_mean_and_agrees_with_p_value(stimulus_count, average):
    """Scores are normal with mean 0, and clip lengths are log-normal. The simulation's standard error is 0.5%."""
    rng, is_covered = np.random.default_rng(stimulus_count), []
    for _ in range(2000):
        scores = make_scores(rng.normal(0, 1, stimulus_count), rng.lognormal(5, 0.7, stimulus_count).astype(int) + 1)
        estimate, p_value = run_t_test(scores, "nss", average)
        is_covered.append(estimate.low < 0 < estimate.high)
        assert is_covered[-1] == (p_value > 0.05)
    print(f"by {average}, {stimulus_count} stimuli: {np.mean(is_covered):.1%}")
    assert 0.935 < np.mean(is_covered) < (0.965 if average == "clip" else 0.99)  # Unequal weights are conservative.
