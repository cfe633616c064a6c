import numpy as np
import pytest

from avsal_torch.evaluation.scoring import Score
from avsal_torch.sweeps.effects import estimate_main_effects, group_by_level
from avsal_torch.sweeps.jobs import SweepResult


def test_main_effect_interval_is_paired_over_stimuli():
    """The variance between stimuli is much larger than the effect of `a`, and `b` has no effect."""
    rng = np.random.default_rng(0)
    stimulus_means, results = rng.normal(5, 3, 30), []
    for a in (10, 2):
        for b in ("x", "y"):
            values = stimulus_means + 0.2 * (a == 10) + rng.normal(0, 0.05, 30)
            scores = [Score("", str(index), 1, {"nss": value}) for index, value in enumerate(values)]
            results.append(SweepResult({"a": str(a), "b": b}, values.mean(), scores, {}))
    (small_a, large_a), (x, y) = (estimate_main_effects(group_by_level(results, key), "nss", "clip") for key in "ab")
    assert large_a.mean - small_a.mean == pytest.approx(0.2, abs=0.03) and small_a.high < large_a.low
    assert x.low < (x.mean + y.mean) / 2 < x.high
