"""Device placement, synchronization and dtypes. The tests with `on_cuda` in their names need a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import avsal_torch
from avsal_torch import Live, load_model
from avsal_torch.features.input_batch import InputBatch
from avsal_torch.metrics.functional import METRICS, Comparison, Target
from avsal_torch.presets.search_path import list_presets
from tests.images import generate_face_scene, measure_correlation

REPOSITORY_ROOT = Path(__file__).parents[1]
OFFLINE_PRESETS = [name for name in list_presets() if name != "accurate"]

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@requires_cuda
@pytest.mark.parametrize("preset", OFFLINE_PRESETS)
@pytest.mark.parametrize("fps", [25, 60])
def test_forward_on_cuda_matches_cpu(preset, fps):
    video, audio = generate_face_scene(3 if preset in ("paper", "default") else 0.3, fps=fps)
    video = video.repeat_interleave(4, -1).repeat_interleave(4, -2).mul(255).byte().repeat(2, 1, 1, 1, 1)
    arguments = video, audio.repeat(2, 2, 1), fps, 16000, [video.shape[1], video.shape[1] - 3]
    with torch.inference_mode():
        actual, expected = (load_model(preset, device=device)(*arguments).saliency for device in ("cuda", "cpu"))
    assert actual.is_cuda and measure_correlation(actual[:, :-3].cpu(), expected[:, :-3]) > 0.99


@requires_cuda
@pytest.mark.parametrize("preset", ["paper", "default"])
def test_predict_many_on_cuda_matches_cpu(preset, request):
    pytest.importorskip("av")
    directory = request.getfixturevalue("gaze_directory")
    results_by_device = (avsal_torch.predict_many(directory, preset, device=device) for device in ("cuda", "cpu"))
    for actual, expected in zip(*results_by_device, strict=True):
        assert measure_correlation(torch.tensor(actual.saliency), torch.tensor(expected.saliency)) > 0.99


@requires_cuda
@pytest.mark.parametrize("preset", ["paper", "default"])
def test_autocast_backward_and_live_push_run_on_cuda(preset):
    model = load_model(preset, device="cuda")
    video, audio = (tensor.cuda().requires_grad_() for tensor in generate_face_scene(3))
    with torch.autocast("cuda"):
        loss = model(video, audio).saliency[..., :80].sum()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in torch.autograd.grad(loss, [video, audio]))
    assert Live(model).push(video[0, 0].detach(), audio[0, :, :533].detach()).saliency.is_cuda


@pytest.mark.parametrize("preset", OFFLINE_PRESETS)
def test_no_tensor_is_created_on_default_device(preset):
    """With "meta" as the default device, a tensor that is created without its input's device causes an error."""
    model = load_model(preset, ["model.window=7", "model.streams.direction.kind=direction"])
    video, audio = generate_face_scene(0.6 if preset in ("paper", "default") else 0.08)
    windows = list(InputBatch.from_tensors(video, audio.repeat(1, 2, 1), 25, 16000, None).iterate_windows(1, 7))
    expected = [model.fuse(features, (9, 16)).saliency for features in model.observe(windows)]
    with torch.device("meta"):
        actual = [model.fuse(features, (9, 16)).saliency for features in model.observe(windows)]
    torch.testing.assert_close(actual, expected)


class SyncCounter(TorchDispatchMode):
    """Counts the operations that would synchronize with a GPU: reading a value or a size, or uploading a constant."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_mask_index = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.count += is_mask_index or name in ("_local_scalar_dense", "nonzero", "nms", "_linalg_eigh", "lift_fresh")
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_sync_count_per_window_is_small_and_independent_of_its_size(preset, monkeypatch):
    monkeypatch.setattr("avsal_torch.features.keyframes._CPU_BATCH_SIZE", 99)  # one batch, as on a GPU
    model, sync_counts = load_model(preset, ["model.window=512"]), []
    for seconds, clip_count in ((0.2, 1), (0.2, 1), (1.2, 2)):  # The first run also fills the caches.
        video, audio = (tensor.repeat_interleave(clip_count, 0) for tensor in generate_face_scene(seconds))
        with torch.no_grad(), SyncCounter() as counter:
            model(video, audio)
        sync_counts.append(counter.count)
    assert 0 < sync_counts[1] == sync_counts[2] < 20


class Float64Counter(TorchDispatchMode):
    """Counts the operations that return float64."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.count += getattr(result, "dtype", None) == torch.float64
        return result


@pytest.mark.parametrize(("preset", "uses_float64"), [("default", False), ("protoobject", False), ("paper", True)])
def test_only_paper_preset_uses_float64(preset, uses_float64):
    model = load_model(preset)
    windows = list(InputBatch.from_tensors(*generate_face_scene(0.2), 25, 16000, None).iterate_windows(1, 3))
    for counter in (Float64Counter(), Float64Counter()):  # The first run computes the constants, on the CPU.
        with counter:
            for features in model.observe(windows):
                model.fuse(features, (9, 16))
    assert (counter.count > 0) == uses_float64
    assert all(buffer.dtype != torch.float64 for buffer in model.buffers())


def test_operation_counts_on_simulated_gpu_are_within_budget(data):
    if not (data.parent / "tools" / "pretend_cuda.py").exists():
        pytest.skip("tools/pretend_cuda.py is not in the parent directory of AVSAL_DATA")
    command = [sys.executable, "-m", "benchmarks.counts", "--brief"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("metric", METRICS)
def test_metric_stays_on_device_without_sync(metric):
    maps, cells = torch.rand(2, 9, 16, device="meta"), torch.zeros(2, 3, dtype=torch.long, device="meta")
    assert Comparison(maps, Target(cells, cells.double(), (9, 16), torch.ones(9, 16))).score(metric).is_meta
