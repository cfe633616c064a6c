import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy import ndimage

from avsal_torch import InputError, export, load_model, predict, save_model
from avsal_torch.hardware.audio_export import export_audio_graph, get_input_sample_count
from avsal_torch.hardware.fixed_export import write_fixed_point
from avsal_torch.hardware.simulator import Simulator
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.ops.filters import resize
from avsal_torch.streams import Window
from avsal_torch.streams.convnet.graph import FUNCTIONS, Graph, Layer
from avsal_torch.streams.convnet.net import ConvNet
from avsal_torch.streams.direction import DirectionStream
from tests.images import find_peak, generate_face_scene, measure_correlation, paste_face
from tests.media.encode import encode_video
from tests.output_files import list_visible_names, read_files


def load_convnet(name, *overrides):
    return load_model(name, overrides).streams["convnet"].head


def generate_inputs(net, audio_level=0.0):
    frames = resize(generate_face_scene(0.4)[0][0], net.graph.size)
    return frames[7:], frames[4:7], audio_level + torch.zeros(3, 1, *net.graph.output)


def run_session(session, frame, earlier, audio_map):
    return session.run(None, {"frame": frame.numpy(), "earlier": earlier.numpy(), "sound": audio_map.numpy()})[0]


def assert_bit_exact(net, directory, frame, earlier, audio_map):
    expected = {
        name: (256 * activations[0]).numpy()
        for name, activations in net.compute_activations(frame, earlier, audio_map).items()
    }
    simulated = Simulator(directory).run(*(expected[name].astype(np.int16) for name in ("frame", "earlier", "sound")))
    for name, activations in expected.items():
        np.testing.assert_array_equal(simulated[name], activations, name)
    return simulated


@pytest.mark.parametrize("name", ["hardware", "attention"])
def test_simulator_and_test_vectors_match_torch_exactly(name, avsal, tmp_path):
    status, stdout, _ = avsal("export", "-o", tmp_path, "--model", name, "--format", "q8.8")
    assert status == 0 and "No physical NeuFlow" in stdout
    assert (tmp_path / "weights.bin").stat().st_size < 1e6
    net = load_convnet(name)
    assert_bit_exact(net, tmp_path, *(part[:1] for part in generate_inputs(net, 0.3)))
    shapes = json.loads((tmp_path / "net.json").read_text())["inputs"]
    for case in ("scene", "noise", "saturation"):
        stored = {path.stem: np.fromfile(path, "<i2") for path in (tmp_path / "vectors" / case).iterdir()}
        simulated = Simulator(tmp_path).run(
            *(stored[key].reshape(shapes[key]) for key in ("frame", "earlier", "sound"))
        )
        assert all(np.array_equal(simulated[key].ravel(), values) for key, values in stored.items())
    assert any(values.max() == 32767 for values in simulated.values())


@pytest.mark.parametrize("seed", range(5))
def test_simulator_matches_rounding_and_saturation_of_every_operator(seed, tmp_path):
    torch.manual_seed(seed)
    layers = [Layer("a", "conv", ["frame"], 4, 10, 2), Layer("b", "conv", ["earlier", "frame"], 4, 10, 2)]
    layers += [Layer(name, "map", ["a"], function=name) for name in FUNCTIONS]
    layers += [Layer(op, op, ["a", "b"]) for op in ("add", "subtract", "multiply", "divide")]
    layers += [Layer("by_zero", "divide", ["b", "rectify"]), Layer("pooled", "pool", ["b"], kernel=2 + seed % 2)]
    weights = {
        name: (torch.randn(4, channel_count, 10, 10) * 3**seed / 20, torch.randn(4))
        for name, channel_count in (("a", 3), ("b", 6))
    }
    net = ConvNet(Graph((40, 40), 0, (1, 1), layers), weights).eval().requires_grad_(False)
    write_fixed_point(net, tmp_path, 0.1)
    simulated = assert_bit_exact(net, tmp_path, *torch.randn(2, 1, 3, 40, 40), torch.zeros(1, 1, 1, 1))
    assert simulated["by_zero"].max() == 32767 or simulated["by_zero"].min() == -32768


def test_attention_preset_matches_reference_formula():
    net = load_convnet("attention")
    frame, earlier, _ = generate_inputs(net)
    r, g, b = frame[0]
    luma_weights = torch.tensor([0.299, 0.587, 0.114])
    luma, earlier_luma = (torch.tensordot(luma_weights, batch[0], 1) for batch in (frame, earlier))
    edges = torch.from_numpy(ndimage.laplace(luma.numpy(), mode="constant")).abs()
    expected = (
        0.4 * (luma - earlier_luma).abs() + 0.3 * edges + 0.1 * (r - g + b - (r + g) / 2) / (luma + 1) + 0.1 * luma
    )
    torch.testing.assert_close(net(frame, earlier)[0, 0], expected.relu(), atol=0.012, rtol=0.01)


@pytest.mark.parametrize("name", ["hardware", "attention"])
def test_onnx_has_int8_weights_and_matches_torch_at_any_batch_size(name, avsal, tmp_path):
    assert avsal("export", "-o", tmp_path, "--model", name)[::2] == (0, [])
    stored = onnx.load(tmp_path / "saliency.int8.onnx").graph.initializer
    assert max(stored, key=lambda tensor: np.prod(tensor.dims)).data_type == onnx.TensorProto.INT8
    net = load_convnet(name, "model.streams.convnet.arithmetic=float")
    frame, earlier, audio_map = generate_inputs(net)
    audio_map[..., : audio_map.shape[-1] // 2] = 1
    for kind, min_correlation in (("float", 0.9999), ("int8", 0.98)):
        session = onnxruntime.InferenceSession(tmp_path / f"saliency.{kind}.onnx")
        with_audio = run_session(session, frame, earlier, audio_map)
        silent = run_session(session, frame[:1], earlier[:1], 0 * audio_map[:1])
        assert measure_correlation(with_audio, net(frame, earlier, audio_map)) > min_correlation
        np.testing.assert_allclose(with_audio[:1], (1 + audio_map[:1].numpy()) * silent, rtol=1e-4, atol=1e-5)


def test_fixed_point_approximates_float_and_applies_audio_map():
    net = load_convnet("hardware")
    frame, earlier, audio_map = generate_inputs(net)
    audio_map[..., 10:15] = 1
    float_net = load_convnet("hardware", "model.streams.convnet.arithmetic=float")
    assert measure_correlation(net(frame, earlier), float_net(frame, earlier)) > 0.995
    torch.testing.assert_close(net(frame, earlier, audio_map), (1 + audio_map) * net(frame, earlier))


def test_documented_onnx_example_runs_without_package_or_torch(tmp_path):
    scene = generate_two_discs(0, 1, (96, 160))
    with av.open(tmp_path / "clip.mov", "w") as container:
        video = container.add_stream("png", 25, width=160, height=96, pix_fmt="rgb24")
        audio = container.add_stream("pcm_f32le", 16000, layout="stereo")
        for image in scene.video.permute(0, 2, 3, 1).numpy():
            container.mux(video.encode(av.VideoFrame.from_ndarray(image.copy(), "rgb24")))
        samples = av.AudioFrame.from_ndarray(
            (torch.randn(16000) * torch.tensor([[0.2], [0.04]])).numpy(), "fltp", "stereo"
        )
        samples.sample_rate, samples.pts = 16000, 0
        container.mux(video.encode() + audio.encode(samples) + audio.encode())
    export(load_model("hardware"), tmp_path / "net")
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text()
    code = re.search(r"```python\n(import av.*?)```", manual, re.S)[1].replace("clip.mp4", "clip.mov")
    block_imports = "import sys; sys.modules['avsal_torch'] = sys.modules['torch'] = None\n"
    save_outputs = "np.savez('last.npz', saliency=saliency[0, 0], sound=sound[0, 0])"
    subprocess.run([sys.executable, "-c", block_imports + code + save_outputs], cwd=tmp_path, check=True)
    actual = np.load(tmp_path / "last.npz")
    expected = predict(tmp_path / "clip.mov", load_model("hardware", ["model.size=40"]))
    assert actual["sound"][:, :20].max() > 0.5 and measure_correlation(actual["saliency"], expected.saliency[-1]) > 0.97
    np.testing.assert_allclose(actual["sound"], expected.streams["direction"][-1], atol=0.01)

    encode_video(tmp_path / "clip.mov", scene.video.permute(0, 2, 3, 1).numpy())  # without audio
    subprocess.run([sys.executable, "-c", block_imports + code + save_outputs], cwd=tmp_path, check=True)
    silent = np.load(tmp_path / "last.npz")
    assert not silent["sound"].any() and measure_correlation(silent["saliency"], expected.streams["convnet"][-1]) > 0.9


def test_export_supports_portrait_shape(avsal, tmp_path):
    assert avsal("export", "-o", tmp_path, "--size", "96x160", "--format", "q8.8")[::2] == (0, [])
    portrait_net = (
        load_model("hardware").streams["convnet"].with_input_shape((160, 96)).head.eval().requires_grad_(False)
    )
    image = paste_face(torch.full((1, 3, 160, 96), 0.4), [30], top=90, side=36)
    saliency = assert_bit_exact(portrait_net, tmp_path, image, image, torch.zeros(1, 1, 40, 24))["saliency"]
    assert find_peak(torch.pixel_shuffle(torch.from_numpy(saliency).float(), 2)[0]) == pytest.approx((12, 27), abs=3)
    assert "divisible by 8" in avsal("export", "-o", tmp_path, "--size", "100x160")[2][0]


def test_output_has_no_checkerboard_artifact():
    def measure_checkerboard(model):
        net = load_model(model).streams["convnet"].head
        log_saliency = (net(*generate_inputs(net)[:2])[:, 0] + 0.05).log()
        signs = (-1.0) ** (torch.arange(24)[:, None] + torch.arange(40))
        return torch.nn.functional.avg_pool2d(log_saliency * signs, 4).abs().mean()

    assert (
        measure_checkerboard("hardware")
        < measure_checkerboard(Path(__file__).parents[1] / "stored" / "pretrained-1") / 4
    )


def test_export_errors_name_layer_or_distillation_command(avsal, tmp_path):
    with pytest.raises(InputError, match="'conv1': its kernel is 13x13"):
        export(load_model("hardware", ["model.weights=null", "model.streams.convnet.kernel=13"]), tmp_path, "q8.8")
    with pytest.raises(InputError, match="'top': it has no operator 'max_pool'"):
        Graph((8, 8), 0, (1, 1), [Layer("top", "max_pool", ["frame"])]).validate()
    model = load_model("hardware")
    model.streams["convnet"].head.convolutions["conv2"]["bias"][0] = 200
    save_model(model, tmp_path / "model")
    _, _, errors = avsal("export", "-o", tmp_path, "--model", tmp_path / "model", "--format", "q8.8")
    assert "'conv2': a bias lies outside" in errors[0]
    assert "train.teacher" in avsal("export", "-o", tmp_path, "--model", "paper")[2][0]
    assert list_visible_names(tmp_path) == ["model"]


def test_autocast_does_not_affect_fixed_point_arithmetic():
    net = load_convnet("hardware")
    inputs = generate_inputs(net)
    with torch.autocast("cpu"):
        under_autocast = net(*inputs)
    torch.testing.assert_close(under_autocast, net(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("gain", [0, 3.5])
def test_exports_apply_fusion_gain(gain, tmp_path):
    model, net = load_model("hardware", [f"model.fusion.gain={gain}"]), load_convnet("hardware")
    frame, earlier, audio_map = (part[:1] for part in generate_inputs(net, 0.5))
    for kind in ("onnx-int8", "q8.8"):
        export(model, tmp_path, kind)
    for kind in ("float", "int8"):
        session = onnxruntime.InferenceSession(tmp_path / f"saliency.{kind}.onnx")
        with_audio = run_session(session, frame, earlier, audio_map)
        silent = run_session(session, frame, earlier, 0 * audio_map)
        np.testing.assert_allclose(with_audio, (1 + gain / 2) * silent, rtol=1e-4, atol=1e-5)
    activations = {
        name: (256 * values[0]).numpy().astype(np.int16)
        for name, values in net.compute_activations(frame, earlier, audio_map).items()
    }
    simulated = Simulator(tmp_path).run(activations["frame"], activations["earlier"], activations["sound"])
    np.testing.assert_allclose(
        simulated["saliency"], ((1 + gain / 2) * activations["visual"]).clip(max=32767), atol=0.5
    )
    assert "gain" not in model.streams["convnet"].head.convolutions


def test_export_does_not_modify_model_and_requires_product_fusion(tmp_path):
    model = load_model("hardware").double()
    export(model, tmp_path)
    assert {values.dtype for values in model.parameters()} == {torch.float64}
    with pytest.raises(InputError, match="product rule"):
        export(load_model("hardware", ["model.fusion.kind=sum"]), tmp_path)


def test_second_export_supersedes_only_files_of_same_format(tmp_path):
    export(load_model("attention"), tmp_path / "single", "q8.8")
    export(load_model("hardware"), tmp_path / "both")
    onnx_files = read_files(tmp_path / "both")
    for name in ("hardware", "attention"):
        export(load_model(name), tmp_path / "both", "q8.8")
    (archive,) = (tmp_path / "both" / "earlier").iterdir()
    archive.rename(tmp_path / "archived")
    assert read_files(tmp_path / "both") == read_files(tmp_path / "single") | onnx_files
    assert read_files(tmp_path / "archived").keys() >= {"net.json", "weights.bin"}


@pytest.mark.parametrize("gains", [(0, 0), (1, 0), (0, 1), (1e-6, 0), (1, 0.3)])
def test_audio_graph_matches_stream_when_channel_is_silent(gains):
    stream = DirectionStream()
    noise = np.random.default_rng(0).normal(0, 0.1, get_input_sample_count(stream))
    samples = np.outer(gains, noise).astype(np.float32)[None]
    (actual,) = onnxruntime.InferenceSession(export_audio_graph(stream, (24, 40))).run(None, {"samples": samples})
    window = Window.of(torch.zeros(1, 8, 3, 1, 1), torch.from_numpy(samples))
    np.testing.assert_allclose(actual[0, 0], stream.maps(window, (24, 40))[0, -1], atol=0.01)


@pytest.fixture
def disabled_level():
    """Disable logging up to INFO, as an application might."""
    previous_level = logging.getLogger().manager.disable
    logging.disable(logging.INFO)
    yield logging.INFO
    logging.disable(previous_level)


def test_onnx_export_preserves_logging_configuration(disabled_level, tmp_path, monkeypatch):
    root = logging.getLogger()
    with monkeypatch.context() as patch:
        patch.setattr(root, "handlers", [])
        export(load_model("attention"), tmp_path)
        assert (root.handlers, root.manager.disable) == ([], disabled_level)


def test_audio_graph_tracing_preserves_disabled_logging_level(disabled_level, monkeypatch):
    def raise_export_error(*_, **__):
        raise RuntimeError("tracing failed")

    monkeypatch.setattr(torch.onnx, "export", raise_export_error)
    with pytest.raises(RuntimeError, match="tracing failed"):
        export_audio_graph(DirectionStream(), (3, 5))  # No other test has cached this shape.
    assert logging.getLogger().manager.disable == disabled_level


def test_export_rejects_unavailable_device(avsal, tmp_path):
    status, _, errors = avsal("export", "-o", tmp_path, "--format", "q8.8", "--device", "cuda:99")
    assert status == 2 and "no device 'cuda:99'" in errors[0]
