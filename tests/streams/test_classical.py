"""The classical baselines, on pop-out stimuli and against reference implementations."""

from functools import cache
from itertools import product

import cv2
import numpy as np
import pytest
import torch

from avsal_torch import load_model
from avsal_torch.ops.steering import compute_steering_kernels
from avsal_torch.streams.classical.random_walk import compute_stationary_distribution
from tests.images import find_peak, load_portrait, measure_correlation, measure_left_fraction, paste_face

BAR_POSITIONS = [(x, y) for y in (40, 80, 120, 160, 200) for x in (40, 80, 120, 160, 200, 240, 280)]


@cache
def load_cached_model(name, *overrides):
    """Load each configuration once. The tests must not modify the model."""
    return load_model(name, overrides)


def render_pop_out_stimulus(target_position, feature):
    """Render a grid of bars (3, 240, 320), in which the bar at `target_position` differs in `feature`."""
    image = torch.full((3, 240, 320), 1.0 if feature == "color on white" else 0.2)
    for x, y in BAR_POSITIONS:
        is_target = (x, y) == target_position
        half_width, half_height = (12, 3) if is_target and feature == "orientation" else (3, 12)
        distractor_color, target_color = {
            "color": ([0.2, 0.9, 0.2], [0.9, 0.2, 0.2]),
            "color on white": ([0.0, 1.0, 0.0], [1.0, 0.0, 0.0]),
            "color among gray": ([0.5] * 3, [0.9, 0.2, 0.2]),
            "intensity": ([0.45] * 3, [1.0] * 3),
            "orientation": ([0.9] * 3, [0.9] * 3),
        }[feature]
        image[:, y - half_height : y + half_height, x - half_width : x + half_width] = torch.tensor(
            target_color if is_target else distractor_color
        )[:, None, None]
    return image


def find_most_salient_position(name, feature, video):
    radius, block = (24, 7) if feature == "orientation" else (16, 5)
    overrides = [f"model.streams.ser.radius={radius}", f"model.streams.ser.block={block}"] * (name == "ser")
    x, y = find_peak(load_cached_model(name, *overrides)(video[None]).saliency[0, -1])
    return 2 * x + 1, 2 * y + 1


POP_OUT_FEATURES = {
    "itti": ["color", "intensity", "orientation"],
    "gbvs": ["color", "intensity", "orientation"],
    "smvj": ["color"],
    "sr": ["intensity", "orientation"],
    "pqft": ["color", "intensity", "orientation"],
    "hft": ["color", "intensity", "orientation"],
    "fes": ["color among gray", "intensity"],
    "bms": ["color", "intensity"],
    "ser": ["color on white", "color among gray", "intensity", "orientation"],
    **{name: ["color among gray", "intensity"] for name in ("sun", "icl", "rwrv", "judd")},
}


@pytest.mark.parametrize(
    ("name", "feature"), [(name, f) for name, features in POP_OUT_FEATURES.items() for f in features]
)
@pytest.mark.parametrize("position", [(80, 80), (200, 160)])
def test_saliency_peaks_at_feature_singleton(name, feature, position):
    assert find_most_salient_position(name, feature, render_pop_out_stimulus(position, feature)[None]) == pytest.approx(
        position, abs=19
    )


def render_moving_bar_video(frame_count):
    video = render_pop_out_stimulus(None, "orientation").repeat(frame_count, 1, 1, 1)
    for index, frame in enumerate(video):
        frame[:, 140:180, 220:260] = frame[:, 140:180, 220:260].roll(3 * index - 12, -1)
    return video


@pytest.mark.parametrize("name", ["pqft", "ser", "rwrv"])
def test_saliency_peaks_at_moving_bar(name):
    x, y = find_peak(load_cached_model(name)(render_moving_bar_video(9)[None]).saliency[0, 4])
    assert (2 * x + 1, 2 * y + 1) == pytest.approx((240, 160), abs=19)


@pytest.mark.parametrize("name", ["ser", "icl", "rwrv"])
@pytest.mark.parametrize("window", [1, 3, 5])
def test_stateful_baseline_is_invariant_to_window_length_and_batch_padding(name, window):
    video = torch.rand(2, 11, 3, 24, 32)
    expected = load_cached_model(name)(video[1:, :7]).saliency
    windowed = load_model(name, [f"model.window={window}"])(video, lengths=[11, 7]).saliency
    torch.testing.assert_close(windowed[1:, :7], expected, atol=2e-3, rtol=0)


def test_icl_suppresses_previously_active_features():
    """After frames of vertical stripes, the right half changes to horizontal stripes."""
    stripes = 0.3 + 0.4 * (torch.arange(120) // 2 % 2).expand(3, 120, 120)
    mixed = torch.cat([stripes[..., :60], stripes.mT[..., 60:]], -1)
    with_history, without_history = (
        load_cached_model("icl")(torch.stack([*[stripes] * count, mixed])[None]).saliency[0, -1] for count in (9, 0)
    )
    assert measure_left_fraction(with_history) < measure_left_fraction(without_history) - 0.1


def test_2d_steering_kernels_match_svd_reference():
    gradients = 0.3 * torch.randn(2, 7, 7, dtype=torch.float64)
    kernels = compute_steering_kernels(list(gradients), 0.5)[:, 3, 3]
    weights = np.sqrt(np.outer([0.2, 1, 0.2], [0.2, 1, 0.2]))
    for kernel, (y, x) in zip(kernels, product((-1, 0, 1), repeat=2), strict=True):
        neighborhood = (gradients[:, 2 + y : 5 + y, 2 + x : 5 + x].numpy() * weights).reshape(2, 9).T
        _, (large, small), axes = np.linalg.svd(neighborhood)
        elongation = (large + 1) / (small + 1)
        steering = (large * small / np.pi) ** 0.42 * axes.T @ np.diag([elongation, 1 / elongation]) @ axes
        assert kernel.item() == pytest.approx(np.exp(-np.array([y, x]) @ steering @ [y, x] / 0.5), rel=0.01)


def test_stationary_distribution_matches_linear_solve():
    edges, restart = torch.rand(2, 30, 30), torch.rand(2, 30).softmax(1)
    transitions = (edges / edges.sum(2, keepdim=True)).mT.numpy()
    expected = 0.2 * np.linalg.solve(np.eye(30) - 0.8 * transitions, restart[..., None].numpy())[..., 0]
    np.testing.assert_allclose(compute_stationary_distribution(edges, restart), expected, rtol=1e-3)


def test_smvj_weights_face_higher_than_gbvs():
    video = paste_face(render_pop_out_stimulus((80, 160), "color")[None], [210], top=50, side=60)
    gbvs, smvj = (load_cached_model(name)(video[None]).saliency[0, 0] for name in ("gbvs", "smvj"))
    assert smvj[40, 120] / smvj[80, 40] > 1.2 * gbvs[40, 120] / gbvs[80, 40]


def test_bms_selects_surrounded_region_over_border_region():
    image = torch.zeros(1, 3, 240, 320)
    image[..., 100:140, :40] = image[..., 100:140, 200:240] = 1
    saliency = load_cached_model("bms")(image[None]).saliency[0, 0]
    assert saliency[60, 110] > 0.9 and saliency[60, 10] < 0.05


@pytest.mark.parametrize("side", [64, 300])
def test_sr_matches_opencv(side):
    image = load_portrait(side).mul(255).byte()
    _, expected = cv2.saliency.StaticSaliencySpectralResidual_create().computeSaliency(
        image.flip(0).permute(1, 2, 0).contiguous().numpy()
    )
    actual = load_model("sr", [f"model.size={side}"])(image[None, None]).saliency[0, 0]
    assert measure_correlation(actual, expected) > 0.98


@pytest.mark.parametrize(
    "name", sorted({*POP_OUT_FEATURES, "protoobject"} - {"rwrv", "judd"})
)  # These have a centre bias.
def test_uniform_image_gives_zero_saliency(name):
    colors = torch.tensor([[0.5, 0.5, 0.5], [1, 1, 1], [0.2, 0.3, 0.9]])
    assert not load_cached_model(name)(colors[:, None, :, None, None].repeat(1, 2, 1, 45, 80)).saliency.any()


def test_pretrained_baseline_stream_can_be_added_to_trained_model():
    image = load_portrait(64)[None, None]
    added_stream_maps = load_model("default", ["model.streams.icl.kind=icl"])(image).streams["icl"]
    torch.testing.assert_close(added_stream_maps, load_cached_model("icl")(image).streams["icl"])
