"""`SaliencyModel` on tensors: windowing, batching, streaming state, input validation and `nn.Module` behaviour."""

import functools
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from avsal_torch import InputError, load_model
from avsal_torch.features.input_batch import InputBatch
from avsal_torch.features.state import State
from avsal_torch.presets.search_path import list_presets
from avsal_torch.utils.devices import use_full_precision
from tests.images import generate_face_scene, measure_correlation

# Audio analysis segments of 1 s, so that a short clip contains several.
OVERRIDES_BY_PRESET = {
    "paper": ["model.streams.audio.span_s=1"],
    "default": ["model.streams.audio.span_s=1"],
    "hardware": [],
}
VIDEO = torch.rand(1, 4, 3, 20, 30)


def assert_outputs_close(actual, expected, tolerance=2e-3):
    """`tolerance` is a fraction of each expected map stack's maximum."""
    for name, maps in (actual.streams | {"saliency": actual.saliency}).items():
        expected_maps = expected.streams.get(name, expected.saliency)
        atol = tolerance * expected_maps.max().item()
        torch.testing.assert_close(maps, expected_maps, atol=atol, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


def predict_clip_with_cut(preset, window_length, brightness):
    video, audio = generate_face_scene(1.6)
    video[:, 17:] = video[:, 17:].flip(-1) * 0.6 + brightness  # a cut that keeps the face upright
    audio = torch.cat([audio, 0.4 * audio], 1)  # panned to the left
    return load_model(preset, [*OVERRIDES_BY_PRESET[preset], f"model.window={window_length}"])(video, audio)


@pytest.fixture(scope="module")
def predict_in_single_window():
    return functools.cache(lambda preset, brightness: predict_clip_with_cut(preset, 1000, brightness))


@pytest.mark.parametrize("preset", OVERRIDES_BY_PRESET)
@pytest.mark.parametrize(("window_length", "brightness"), [(1, 0), (7, 0.4), (26, 0)])
def test_maps_do_not_depend_on_window_length(preset, window_length, brightness, predict_in_single_window):
    expected = predict_in_single_window(preset, brightness)
    assert all(maps[:, :17].any() and maps[:, 17:].any() for maps in expected.streams.values())
    assert_outputs_close(predict_clip_with_cut(preset, window_length, brightness), expected)


@pytest.mark.parametrize("preset", OVERRIDES_BY_PRESET)
@pytest.mark.parametrize("fps", [25, 60])
def test_maps_do_not_depend_on_batching_or_padding(preset, fps):
    model = load_model(preset, OVERRIDES_BY_PRESET[preset])
    lengths = [2 * fps, fps + 4, fps - 1, 1]
    video, audio = map(torch.cat, zip(*(generate_face_scene(2, seed, fps) for seed in range(4)), strict=True))
    for index, length in enumerate(lengths):
        video[index, length:] = audio[index, :, round(length * 16000 / fps) :] = torch.nan
    batch = model(video, audio, fps, lengths=lengths)
    for index, length in enumerate(lengths):
        expected = model(video[None, index, :length], audio[None, index, :, : round(length * 16000 / fps)], fps)
        streams = {name: maps[None, index, :length] for name, maps in batch.streams.items()}
        assert_outputs_close(type(batch)(batch.saliency[None, index, :length], streams), expected)
        assert not batch.saliency[index, length:].any()


def list_foreign_values(node, path="state"):
    """List the values under `node` that are not tensors, numbers or None, including undeclared attributes."""
    if isinstance(node, State):
        node = vars(node)
    if type(node) is dict and all(isinstance(key, str) for key in node):
        children = node.items()
    elif isinstance(node, list | tuple):
        children = enumerate(node)
    else:
        return [] if type(node) in (torch.Tensor, int, float, bool, type(None)) else [f"{path}: {type(node)}"]
    return [value for key, child in children for value in list_foreign_values(child, f"{path}/{key}")]


@pytest.mark.parametrize("preset", [name for name in list_presets() if name != "accurate"])  # It needs a download.
def test_state_between_windows_is_tree_of_tensors_and_numbers(preset):
    model, state = load_model(preset, ["model.streams.direction.kind=direction"]), {}
    video, audio = generate_face_scene(0.12)
    windows = list(InputBatch.from_tensors(video, audio.repeat(1, 2, 1), 25, 16000, None).iterate_windows(1, 1))
    assert len(windows) == 3
    for window in windows:
        list(model.observe([window], state=state))
        assert state and all(isinstance(node, State) for node in state.values())
        assert list_foreign_values(state) == []
        assert list_foreign_values(tree_leaves(state)) == []
        assert not any(isinstance(leaf, State) for leaf in tree_leaves(state))  # Every node is a registered pytree.


def test_maps_are_stable_across_resolution_frame_rate_and_dtype(paper):
    video, audio = generate_face_scene(2)
    expected = paper(video, audio).saliency
    upscaled = video.mul(255).round().byte().repeat_interleave(4, -1).repeat_interleave(4, -2)
    assert measure_correlation(paper(upscaled, audio).saliency, expected) > 0.97
    double_rate_maps = paper(video.repeat_interleave(2, 1), audio, fps=50).saliency
    torch.testing.assert_close(double_rate_maps[:, ::2], expected)
    torch.testing.assert_close(double_rate_maps[:, 1], (expected[:, 0] + expected[:, 1]) / 2)


@pytest.fixture(scope="module", params=OVERRIDES_BY_PRESET)
def preset_model(request):
    return load_model(request.param)


@pytest.mark.parametrize(("frame_count", "height", "width"), [(1, 1, 1), (2, 3, 200), (3, 200, 3), (2, 10, 16)])
def test_forward_accepts_degenerate_shapes(preset_model, frame_count, height, width):
    saliency = preset_model(torch.rand(1, frame_count, 3, height, width), torch.rand(1, 1, 10)).saliency
    assert saliency.shape[:2] == (1, frame_count) and max(saliency.shape[2:]) == 160
    assert saliency.isfinite().all() and saliency.min() >= 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"video": VIDEO[0]}, r"\(B, T, 3, H, W\)"),
        ({"video": VIDEO.movedim(2, -1)}, r"\(B, T, 3, H, W\)"),
        ({"video": VIDEO * 255}, "0..1"),
        ({"video": VIDEO * 2 - 1}, "0..1"),
        ({"video": VIDEO * torch.nan}, "nan"),
        ({"video": VIDEO.long()}, "uint8"),
        ({"video": "clip.mp4"}, "predict"),
        ({"audio": torch.rand(1, 2560)}, r"\(B, C, N\)"),
        ({"audio": torch.rand(1, 2560, 2)}, r"\(B, C, N\)"),
        ({"audio": torch.rand(1, 1, 2560) * 32767}, "-1..1"),
        ({"audio": torch.rand(1, 1, 2560), "sample_rate": 16}, "sample_rate"),
        ({"fps": 0}, "fps"),
        ({"lengths": [5]}, "lengths"),
    ],
)
def test_forward_rejects_invalid_arguments(paper, arguments, message):
    with pytest.raises(InputError, match=message):
        paper(**{"video": VIDEO} | arguments)


def test_forward_needs_neither_pyav_nor_lightning():
    code = (
        "import sys; sys.modules['av'] = sys.modules['pytorch_lightning'] = None\n"
        "import torch, avsal_torch\n"
        "avsal_torch.load_model()(torch.rand(1, 2, 3, 20, 20), torch.rand(1, 1, 999))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_stream_forward_hook_receives_and_can_replace_maps(preset):
    model, scene, hooked_maps = load_model(preset, ["model.window=4"]), generate_face_scene(0.4), {}
    for name, stream in model.streams.items():
        stream.register_forward_hook(lambda module, inputs, maps, name=name: hooked_maps.update({name: maps}))
    torch.testing.assert_close(model(*scene).streams, hooked_maps, rtol=0, atol=0)
    model.streams["face"].register_forward_hook(lambda module, inputs, maps: 0 * maps)
    model_without_face = load_model(preset, ["model.window=4", "model.streams.face=null"])
    torch.testing.assert_close(model(*scene).saliency, model_without_face(*scene).saliency)


def test_components_are_called_as_modules_and_appear_in_repr():
    model, called_classes = load_model("paper"), set()
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: called_classes.add(type(module).__name__))
    model(*generate_face_scene(0.4))
    expected = {"OpticalFlow", "CutDetector", "MFCC", "KernelCCA", "Autoregression", "FaceTracker", "AdaptiveFusion"}
    assert expected <= called_classes
    assert all(f"{name}(" in str(model) for name in expected) and "patch=5" in str(model)


@pytest.mark.parametrize(("preset", "stream_name"), [("default", "appearance"), ("hardware", "convnet")])
def test_frozen_model_stays_deterministic_when_parent_module_trains(preset, stream_name):
    model, scene = load_model(preset), generate_face_scene(0.2)
    expected = model(*scene).saliency
    torch.nn.Sequential(model).train()
    assert all(torch.equal(model(*scene).saliency, expected) for _ in range(3))
    assert model.requires_grad_(True).train().streams[stream_name].training


@pytest.mark.parametrize("cast", [torch.nn.Module.half, lambda module: module.to(torch.bfloat16)])
def test_half_precision_cast_is_rejected_and_leaves_model_unchanged(cast):
    model = load_model("mms")
    for module in (model, torch.nn.Sequential(model)):
        with pytest.raises(InputError, match=r"float16: .* need float32"):
            cast(module)
    assert model.fusion.tau_a.item() == pytest.approx(0.4, abs=1e-7) and model(VIDEO.half()).saliency.isfinite().all()


def test_global_tf32_setting_is_disabled_in_forward_and_restored():
    model, precisions = load_model("mms"), []
    for module in (model.streams["spatial"].autoregression, model.fusion):
        module.register_forward_hook(lambda *_: precisions.append(torch.backends.mkldnn.matmul.fp32_precision))
    torch.set_float32_matmul_precision("medium")
    try:
        model(VIDEO)
        with use_full_precision(torch.device("cuda")):
            precisions += [torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision]
        assert precisions == ["ieee"] * 4 and torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
