"""Every stream, fusion and model is differentiable, with correct and finite gradients."""

import copy

import pytest
import torch

from avsal_torch import load_model
from avsal_torch.presets.registry import get_component_class, get_kind, list_kinds
from avsal_torch.streams import Window
from tests.images import generate_face_scene

PRESETS = ["paper", "default"]
# The maps of "centre" and "framing" have no gradient with respect to the pixels.
DIFFERENTIABLE_KINDS = [kind for kind in list_kinds("stream") if kind not in ("centre", "framing")]
STATIC_KINDS = ["gbvs", "bms", "hft", "itti", "fes", "sun", "judd", "protoobject"]
FRAME_COUNTS = dict.fromkeys(STATIC_KINDS, 1) | {"ser": 2}  # for the slow streams


@pytest.fixture(scope="module")
def pretrained_streams():
    return {get_kind("stream", stream): stream for stream in load_model("default").streams.values()}


@pytest.fixture(params=DIFFERENTIABLE_KINDS)
def stream(request, pretrained_streams):
    """A stream of each kind, with pretrained weights if the default model has any for it."""
    if (kind := request.param) in pretrained_streams:
        return copy.deepcopy(pretrained_streams[kind])
    settings = {"side": 24, "levels": 4} if kind == "protoobject" else {}  # float64 convolutions are slow.
    return get_component_class("stream", kind)(**settings).eval()


def generate_noisy_scene():
    """Generate float64 video and audio whose noise avoids the non-differentiable points of abs, min and max."""
    video, audio = generate_face_scene(0.4)
    audio = torch.cat([audio, 0.5 * audio.roll(2, -1)], 1)
    return [(0.9 * tensor + 0.04 * torch.rand_like(tensor)).double() for tensor in (video, audio)]


def check_directional_derivatives(function, inputs):
    """Run gradcheck on two random projections of the output, along two random directions of each input."""
    directions = [torch.randn(2, *tensor.shape, dtype=torch.float64) for tensor in inputs]
    weights = torch.randn(2, function(*inputs).numel(), dtype=torch.float64)

    def project_output(steps):
        offsets = [torch.tensordot(step, direction, 1) for step, direction in zip(steps, directions, strict=True)]
        return weights @ function(*map(torch.add, inputs, offsets)).flatten()

    steps = torch.zeros(len(inputs), 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(project_output(steps)[0], steps)[0].abs().max() > 1e-6
    assert torch.autograd.gradcheck(project_output, steps, eps=1e-9, atol=1e-4, rtol=2e-3)


def compute_gradients(model, video, audio):
    """Return the gradients of a random projection of the maps for `video`, `audio` and each fusion parameter."""
    inputs = [tensor.clone().requires_grad_() for tensor in (video, audio)]
    saliency = model(*inputs).saliency
    return torch.autograd.grad((saliency * torch.randn_like(saliency)).sum(), [*inputs, *model.fusion.parameters()])


def test_stream_gradients_match_finite_differences(stream):
    video, audio = generate_noisy_scene()
    video, stream = video[:, : FRAME_COUNTS.get(get_kind("stream", stream))], stream.double()
    check_directional_derivatives(lambda video, audio: stream.maps(Window.of(video, audio), (18, 32)), [video, audio])


@pytest.mark.parametrize("kind", list_kinds("fusion"))
def test_fusion_gradients_match_finite_differences(kind):
    fusion = get_component_class("fusion", kind)().double()
    fusion.roles = {"audio": "heard"}
    names, parameters = ["spatial", "face", "temporal", "audio"], dict(fusion.named_parameters())

    def fuse_maps(maps, *values):
        streams = dict(zip(names, maps, strict=True))
        return torch.func.functional_call(fusion, dict(zip(parameters, values, strict=True)), streams)

    inputs = [torch.rand(4, 1, 2, 9, 16).double(), *map(torch.detach, parameters.values())]
    check_directional_derivatives(fuse_maps, inputs)


def test_stream_gradients_are_finite_on_black_frames_and_silence(stream):
    video, audio = torch.zeros(1, 4, 3, 18, 32, requires_grad=True), torch.zeros(1, 2, 2560, requires_grad=True)
    maps = stream.maps(Window.of(video, audio), (18, 32))
    gradients = torch.autograd.grad(maps, [video, audio], torch.rand_like(maps), materialize_grads=True)
    assert all(values.isfinite().all() for values in (maps, *gradients))


@pytest.fixture(scope="module")
def models_with_trainable_fusion():
    models = {preset: load_model(preset) for preset in PRESETS}
    for model in models.values():
        model.fusion.requires_grad_(True)
    return models


@pytest.mark.parametrize(("preset", "parameter_count"), [("paper", 3), ("default", 5)])
def test_gradients_reach_video_audio_and_fusion_parameters(preset, parameter_count, models_with_trainable_fusion):
    gradients = compute_gradients(models_with_trainable_fusion[preset], *generate_face_scene(3))
    input_gradients, parameter_gradients = gradients[:2], gradients[2:]
    assert all(gradient.isfinite().all() and gradient.any() for gradient in input_gradients)
    assert len(parameter_gradients) == parameter_count
    assert all(gradient.isfinite().all() and gradient.all() for gradient in parameter_gradients)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("video_gain", "audio_gain"), [(0, 0), (0, 1), (1, 0)])
def test_model_gradients_are_finite_on_black_frames_and_silence(
    preset, video_gain, audio_gain, models_with_trainable_fusion
):
    video, audio = generate_face_scene(0.6)
    gradients = compute_gradients(models_with_trainable_fusion[preset], video_gain * video, audio_gain * audio)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("preset", PRESETS)
def test_frozen_model_works_as_loss_under_autocast(preset):
    model = load_model(preset)
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    video, audio = generate_face_scene(0.4)
    convolution = torch.nn.Conv2d(3, 3, 1)
    perturbation = torch.zeros(1, 3, 90, 160, requires_grad=True)
    optimizer, target_fractions = torch.optim.Adam([perturbation], 0.03), []
    for _ in range(8):
        with torch.autocast("cpu", torch.bfloat16):
            perturbed = (video + convolution(perturbation) - convolution.bias[:, None, None]).clamp(0, 1)
            saliency = model(perturbed.bfloat16(), audio).saliency
            target_fraction = saliency[..., 60:, 60:100].sum() / saliency.sum()
        optimizer.zero_grad()
        (-target_fraction.log()).backward()
        optimizer.step()
        target_fractions.append(target_fraction.item())
    assert target_fractions[-1] > 1.3 * target_fractions[0]
