import math

import numpy as np
import pytest
import torch

from avsal_torch.fusion.adaptive import AdaptiveFusion


def normalize_min_max(maps):
    return (maps - maps.min()) / np.ptp(maps)


def compute_reference_fusion(spatial, face, temporal, audio, tau_s, tau_t, tau_a):
    static = spatial + face
    w_s, w_t = (1 / (1 + math.exp(maps.mean() - tau)) for maps, tau in ((spatial, tau_s), (temporal, tau_t)))
    visual = normalize_min_max((w_t + 1 - w_s) * temporal + (w_s + 1 - w_t) * static + temporal * static)
    w_a = 1 - 1 / (1 + math.exp(temporal[audio > 0.5].mean() - tau_a)) if audio.any() else 0
    return normalize_min_max((1 - w_a) * visual + w_a * audio + audio * visual / 2)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("audio_scale", [1, 0])
def test_forward_matches_paper_equations(seed, audio_scale):
    rng = np.random.default_rng(seed)
    maps = dict(zip(["spatial", "face", "temporal", "audio"], rng.random((4, 30, 40)) ** 2, strict=True))
    maps["audio"] *= audio_scale
    taus = rng.random(3)
    actual = AdaptiveFusion(*taus)({name: torch.tensor(values) for name, values in maps.items()})
    np.testing.assert_allclose(actual.detach(), compute_reference_fusion(*maps.values(), *taus), atol=1e-3)


def test_weights_match_closed_form_values():
    fusion = AdaptiveFusion()
    temporal, audio = torch.tensor([[0.9, 0.5], [0.0, 0.2]]), torch.tensor([[1.0, 0.8], [0.1, 0.0]])
    # 1 / (1 + e^0.2) and 1 - 1 / (1 + e^0.3)
    assert fusion.compute_visual_weight(temporal, fusion.tau_t).item() == pytest.approx(0.450166)
    assert fusion.compute_audio_weight(audio, temporal).item() == pytest.approx(0.574443)
    assert AdaptiveFusion(gain=-1).compute_visual_weight(temporal, fusion.tau_t).item() == pytest.approx(0.549834)


def test_constrain_clamps_taus_to_unit_interval():
    fusion = AdaptiveFusion()
    fusion.tau_s.data.fill_(1.7)
    fusion.tau_t.data.fill_(-0.1)
    fusion.constrain()
    assert [tau.item() for tau in fusion.parameters()] == pytest.approx([1, 0, 0.4])
