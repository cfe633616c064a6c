import sys
import types

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode

from avsal_torch import load_model
from avsal_torch.metrics.functional import METRICS, Comparison, Target
from tests.metrics.samples import SHAPE, compute_scores, generate_frames


@pytest.fixture(scope="module")
def pysaliency():
    """pysaliency, with stubs for `pkg_resources` and `numpy.trapz`, which current libraries no longer provide."""
    with pytest.MonkeyPatch.context() as patch:
        stub = types.ModuleType("pkg_resources")
        stub.resource_string = stub.resource_listdir = None
        patch.setitem(sys.modules, "pkg_resources", stub)
        patch.setattr(np, "trapz", np.trapezoid, raising=False)
        import pysaliency.metrics
        import pysaliency.roc

        yield pysaliency


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("level_count", [None, 6])
def test_metrics_match_pysaliency(pysaliency, seed, level_count):
    maps, counts, negatives = generate_frames(seed, level_count)
    actual = {metric: compute_scores(metric, maps, counts, negatives) for metric in METRICS}
    for index, (saliency, count) in enumerate(zip(maps, counts, strict=True)):
        ys, xs = np.repeat(np.argwhere(count), count[count > 0], 0).T
        density = ndimage.gaussian_filter(count.astype(float), 1.0, mode="constant", truncate=3)
        expected = {
            "nss": pysaliency.metrics.NSS(saliency, xs, ys).mean(),
            "cc": pysaliency.metrics.CC(saliency, density),
            "sim": pysaliency.metrics.SIM(saliency, density),
            "kl": pysaliency.metrics.MIT_KLDiv(saliency, density),
            "auc": pysaliency.roc.general_roc(saliency[ys, xs], saliency.ravel())[0],
            "sauc": pysaliency.roc.general_roc(saliency[ys, xs], saliency.ravel().repeat(negatives.ravel()))[0],
            "auc_judd": pysaliency.roc.general_roc(saliency[count > 0], saliency[count == 0], judd=1)[0],
        }
        assert {metric: actual[metric][index].item() for metric in expected} == pytest.approx(expected, abs=1e-6)


def test_auc_borji_matches_mean_over_sampled_negatives():
    maps, counts, _ = generate_frames(0)
    saliency = (maps[2] - maps[2].min()) / np.ptp(maps[2])
    positives, thresholds = saliency.ravel().repeat(counts[2].ravel()), np.r_[2, np.linspace(1, 0, 11)]
    negatives = np.random.default_rng(0).choice(saliency.ravel(), (3000, len(positives)))
    true_positive_rate = (positives[:, None] >= thresholds).mean(0)
    false_positive_rates = (negatives[..., None] >= thresholds).mean(1)
    expected = np.trapezoid(true_positive_rate, false_positive_rates).mean()
    assert compute_scores("auc_borji", maps, counts)[2].item() == pytest.approx(expected, abs=0.003)


def test_information_gain_is_in_bits_over_centre_prior():
    prior = load_model("centre", ["model.size=40"]).streams["centre"].draw(torch.ones(1, 1, 1).double(), SHAPE)[0]
    counts = torch.zeros(1, *SHAPE)
    counts[0, 4, 7] = counts[0, 20, 15] = 1
    assert compute_scores("ig", prior, counts).item() == pytest.approx(0, abs=1e-9)
    assert compute_scores("ig", prior * (torch.arange(40) < 20), counts).item() == pytest.approx(1)


@pytest.mark.parametrize("value", [0.0, 0.3])
def test_constant_map_scores_chance_and_frame_without_fixations_scores_nan(value):
    maps, counts, negatives = generate_frames(0)
    maps, counts[0] = np.full_like(maps, value), 0
    for metric, chance in {"nss": 0, "cc": 0, "auc": 0.5, "auc_judd": 0.5, "auc_borji": 0.5, "sauc": 0.5}.items():
        assert compute_scores(metric, maps, counts, negatives)[1:].tolist() == pytest.approx([chance] * 3)
    for metric in METRICS:
        assert compute_scores(metric, maps, counts, negatives).isfinite().tolist() == [False, True, True, True]


@pytest.mark.parametrize("metric", METRICS)
def test_memory_use_is_not_quadratic_in_fixation_count(metric):
    class TensorSizeTracker(TorchDispatchMode):
        max_numel = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            self.max_numel = max(self.max_numel, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    pixel_indices = torch.randint(90 * 160, (1, 3000))
    target = Target(pixel_indices, torch.ones(1, 3000).double(), (90, 160), torch.rand(90, 160))
    with TensorSizeTracker() as tracker:
        assert Comparison(torch.rand(1, 90, 160), target).score(metric).isfinite()
    assert tracker.max_numel < 60_000
