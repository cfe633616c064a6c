import pytest
import torch

from avsal_torch.evaluation import running
from avsal_torch.metrics.aggregation import SaliencyMetric
from tests.metrics.samples import compute_scores, generate_frames


@pytest.mark.parametrize("metric_class", SaliencyMetric.__subclasses__())
def test_metric_averages_over_updates_and_has_declared_differentiability(metric_class):
    maps, counts, negatives = map(torch.tensor, generate_frames(1))
    counts[1] = 0
    metric = metric_class()
    for batch in (slice(0, 3), slice(3, 4)):
        metric.update(maps[batch], counts[batch], negatives)
    expected = compute_scores(metric_class.key, maps, counts, negatives).nanmean().item()
    assert metric.compute().item() == pytest.approx(expected)
    maps.requires_grad_()
    if metric_class.is_differentiable:
        assert torch.autograd.gradcheck(lambda inputs: metric_class()(inputs, counts, negatives), maps, fast_mode=True)
    else:
        assert not metric_class()(maps, counts, negatives).requires_grad


def test_documented_import_path_exports_every_metric():
    assert {getattr(running, name) for name in running.__all__} == {SaliencyMetric, *SaliencyMetric.__subclasses__()}
