"""The inference engine on many files: batching, result order, bad inputs and out-of-memory recovery."""

import subprocess
import sys
import threading
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer

from avsal_torch import InputError, load_model, load_result, predict, predict_many, register
from avsal_torch.inference import engine
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.media.inputs import find_inputs
from avsal_torch.streams import Stream
from avsal_torch.training import ClipFolder, SaliencyModule
from avsal_torch.utils.threads import limit_torch_threads
from tests.images import generate_face_scene
from tests.media.encode import encode_video

# (seconds, fps, has_audio, is_transposed)
CLIPS = [(0.8, 25, 1, 0), (0.3, 60, 1, 0), (3.4, 25, 1, 0), (0.4, 25, 1, 0), (0.4, 25, 0, 0), (0.5, 60, 1, 0)]
CLIPS += [(0.5, 25, 1, 1), (2.8, 25, 0, 0), (0.04, 25, 1, 0), (0.6, 25, 1, 0)]
SMALL_MODEL_OVERRIDES = ["model.window=64", "model.size=40"]


@pytest.fixture(scope="module")
def input_paths(tmp_path_factory):
    """Clips of several lengths, frame rates and shapes, interleaved with images of two shapes."""
    directory = tmp_path_factory.mktemp("inputs")
    for index, (seconds, fps, has_audio, is_transposed) in enumerate(CLIPS):
        video, audio = generate_face_scene(seconds, index, fps)
        frames = video[0].movedim(1, -1).mul(255).byte().numpy()
        frames[6:] = frames[6:, :, ::-1] // 2  # a cut
        frames = frames.swapaxes(1, 2) if is_transposed else frames
        waveform = audio[0, 0].numpy() if has_audio else None
        encode_video(directory / f"{index}.mp4", frames, waveform, fps=fps, times=index + np.arange(len(frames)) / fps)
        if index % 2:
            Image.fromarray(frames[0, :, : 160 if index < 6 else 120]).save(directory / f"{index}b.png")
    return sorted(directory.iterdir())


@pytest.fixture(autouse=True)
def use_three_stream_workers():
    with limit_torch_threads(3):
        yield


def record_batch_sizes(model):
    """Return a list to which the batch size of each window that `model` processes is appended."""
    batch_sizes = []
    model.sight.cuts.register_forward_hook(lambda module, inputs, cuts: batch_sizes.append(len(cuts)))
    return batch_sizes


def assert_results_close(result, expected):
    assert (result.config, result.notes) == (expected.config, expected.notes)
    np.testing.assert_array_equal(result.time, expected.time)
    np.testing.assert_array_equal(result.cuts, expected.cuts)
    for name, maps in (expected.streams | {"saliency": expected.saliency}).items():
        actual = result.streams.get(name, result.saliency)
        np.testing.assert_allclose(
            actual, maps, atol=2e-3 * maps.max() + 1e-9, err_msg=f"{result.config['input']} {name}"
        )


@pytest.mark.parametrize(
    ("preset", "overrides"), [("default", []), ("paper", []), ("hardware", ["model.streams.direction.table=t.csv"])]
)
def test_batching_preserves_maps_and_order(preset, overrides, input_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("time_s,sector\n0,1\n3.2,4\n5,8\n")  # The clips start at different timestamps.
    model = load_model(preset, [*SMALL_MODEL_OVERRIDES, *overrides])
    unbatched, batch_sizes = [predict(path, model) for path in input_paths], record_batch_sizes(model)
    for result, expected in zip(predict_many(input_paths, model), unbatched, strict=True):
        assert_results_close(result, expected)
    assert sum(size > 1 for size in batch_sizes) >= 3 and any(len(result.cuts) for result in unbatched)


def test_interleaving_long_files_from_several_decoders_preserves_maps(input_paths, monkeypatch):
    model, decode = load_model("mms", ["model.window=16", "model.streams.audio.span_s=1"]), engine.decode
    unbatched = [predict(path, model) for path in input_paths]
    monkeypatch.setattr(engine, "decode", lambda jobs, budget, thread_count: decode(jobs, budget, 4))
    for result, expected in zip(predict_many(input_paths, model), unbatched, strict=True):
        assert_results_close(result, expected)


@pytest.fixture(scope="module")
def unbatched_mms_maps(input_paths):
    model = load_model("mms", SMALL_MODEL_OVERRIDES)
    return [predict(path, model).saliency for path in input_paths]


@pytest.mark.parametrize("entry_point", ["command", "lightning", "lightning_to_files", "cache"])
def test_every_entry_point_batches_inputs(entry_point, input_paths, unbatched_mms_maps, avsal, tmp_path, monkeypatch):
    model = load_model("mms", SMALL_MODEL_OVERRIDES)
    batch_sizes = record_batch_sizes(model)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    if entry_point == "command":
        monkeypatch.setattr("avsal_torch.load_model", lambda *_: model, raising=False)
        assert avsal("predict", input_paths[0].parent, "-o", tmp_path, "--save", "maps", "--jobs", 1)[0] == 0
        maps = [load_result(tmp_path / f"{path.stem}.npz").saliency for path in input_paths]
    elif entry_point == "lightning":
        maps = [result.saliency for result in trainer.predict(SaliencyModule(model), ClipFolder(*input_paths))]
    elif entry_point == "lightning_to_files":
        output_paths = trainer.predict(SaliencyModule(model, tmp_path), ClipFolder(*input_paths))
        maps = [load_result(path).saliency for (path,) in output_paths]
    else:
        clips = FeatureCache(str(tmp_path)).get_many(model, find_inputs(input_paths))
        maps = [features.compute_maps(model, np.arange(len(features.times))).saliency for features in clips]
    assert max(batch_sizes) > 1
    for actual, expected in zip(maps, unbatched_mms_maps, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_bad_input_does_not_affect_other_inputs(input_paths, tmp_path, caplog):
    video, image = input_paths[0], input_paths[2]
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "truncated.png").write_bytes(image.read_bytes()[:200])
    paths = [video, tmp_path / "empty.mp4", image, tmp_path / "truncated.png", tmp_path / "missing.mp4", video]
    results = list(predict_many(paths, "sr"))
    assert [isinstance(result, InputError) for result in results] == [False, True, False, True, True, False]
    input_names = [result.config["input"] for result in results if not isinstance(result, InputError)]
    assert input_names == ["0.mp4", "1b.png", "0.mp4"]
    with pytest.raises(InputError, match=r"empty.mp4: the file is empty"):
        results[1].saliency.mean()
    assert not hasattr(results[1], "saliency")
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 3


def test_infinite_iterator_is_consumed_lazily_and_close_stops_all_threads(input_paths):
    model, torch_thread_count, thread_count = load_model("centre"), torch.get_num_threads(), threading.active_count()
    batch_sizes, caller_thread = record_batch_sizes(model), threading.current_thread()

    def generate_paths():
        yield input_paths[-1]  # No other input has its shape, so the engine must not wait to fill its batch.
        while True:
            assert threading.current_thread() is caller_thread
            yield input_paths[2]

    results = predict_many(generate_paths(), model)
    assert len(list(islice(results, 100))) == 100 and torch.get_num_threads() == torch_thread_count
    results.close()
    assert sum(batch_sizes) < 150
    assert (threading.active_count(), torch.get_num_threads()) == (thread_count, torch_thread_count)


def test_interpreter_exits_cleanly_with_unfinished_iterator(input_paths):
    code = "import sys, avsal_torch; results = avsal_torch.predict_many(sys.argv[1:] * 99, 'sr'); next(results)"
    process = subprocess.run([sys.executable, "-c", code, input_paths[0]], capture_output=True, text=True, timeout=100)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.fixture
def load_oom_model():
    """A function that loads `mms` with a stream whose `observe` or `draw` runs out of memory above `max_frames`."""

    @register("oom")
    @dataclass(eq=False)
    class OomStream(Stream):
        max_frames: int = 10_000
        fails_in_draw: bool = False

        def observe(self, window):
            self.allocate_frames(window.valid.numel() * (not self.fails_in_draw))
            return window.delayed(self, window.intensity(16), 1)

        def draw(self, evidence, shape):
            self.allocate_frames(evidence.shape[:2].numel() * self.fails_in_draw)
            return super().draw(evidence, shape)

        def allocate_frames(self, frame_count):
            if frame_count > self.max_frames:
                torch.empty(1 << 60, dtype=torch.uint8)

    def load(max_frames=10_000, fails_in_draw=False):
        overrides = [f"model.streams.oom.max_frames={max_frames}", f"model.streams.oom.fails_in_draw={fails_in_draw}"]
        return load_model("mms", [*SMALL_MODEL_OVERRIDES, *overrides])

    return load


@pytest.mark.parametrize("fails_in_draw", [False, True])
def test_predict_many_retries_with_smaller_batches_after_oom(fails_in_draw, load_oom_model, input_paths):
    paths, limited_model = input_paths[3:9], load_oom_model(20, fails_in_draw)
    for result, expected in zip(predict_many(paths, limited_model), predict_many(paths, load_oom_model()), strict=True):
        result.config = expected.config
        assert_results_close(result, expected)


@pytest.mark.parametrize("fails_in_draw", [False, True])
def test_forward_retries_with_smaller_window_after_oom(fails_in_draw, load_oom_model):
    video, audio = map(torch.cat, zip(*(generate_face_scene(0.6, seed) for seed in range(3)), strict=True))
    models = load_oom_model(7, fails_in_draw), load_oom_model()
    actual, expected = (model(video, audio, lengths=[15, 4, 9]).saliency for model in models)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_oom_on_single_frame_is_reported_for_each_input(load_oom_model, input_paths):
    model = load_oom_model(0)
    assert ["out of memory" in str(result) for result in predict_many(input_paths[:4], model)] == [True] * 4
    with pytest.raises(torch.OutOfMemoryError):
        model(*generate_face_scene(0.2))
