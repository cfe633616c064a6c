"""The files that `avsal predict` writes, and its handling of errors."""

import errno
import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from avsal_torch import InputError, load_result, predict, read_clip
from avsal_torch.media.audio import AudioReader
from avsal_torch.media.source import AudioSource
from avsal_torch.outputs.visualization.heatmap import blend_heatmap
from avsal_torch.outputs.writers import WRITERS
from avsal_torch.utils import arrays
from avsal_torch.viewer.panel_data import PanelData
from tests.media.encode import encode_video
from tests.output_files import list_visible_names, read_files


@pytest.fixture(scope="module")
def paper_result(clip, paper):
    return predict(clip, paper)


def test_predict_writes_all_requested_outputs(avsal, clip, paper_result, tmp_path):
    status, stdout, errors = avsal(
        "predict", clip, "-o", tmp_path, "--model", "paper", "--save", "streams,overlay,panels,png"
    )
    assert (status, errors) == (0, []) and "discs.npz" in stdout
    assert set(list_visible_names(tmp_path)) == {
        "discs.npz",
        "discs.overlay.mp4",
        "discs.panels.png",
        "discs.maps",
    }
    stored, expected = np.load(tmp_path / "discs.npz"), paper_result
    for name, maps in (expected.streams | {"saliency": expected.saliency, "time": np.arange(50) / 25}).items():
        np.testing.assert_allclose(stored[name], maps, atol=1e-5)
    assert (stored["format_version"], stored["scale"]) == (1, "unit")
    assert json.loads(str(stored["config"]))["model"]["fusion"]["tau_a"] == 0.4
    np.testing.assert_allclose(
        np.array(Image.open(tmp_path / "discs.maps/000049.png")), 255 * stored["saliency"][49], atol=0.51
    )


def test_overlay_is_browser_compatible_with_synchronized_audio(avsal, tmp_path):
    video, waveform = np.zeros((30, 51, 33, 3), np.uint8), np.zeros(64000)
    video[20] = 255
    times = 2 + np.r_[0:10, 15:35] / 25
    waveform[round(times[20] * 16000) :][:40] = 0.8
    path = encode_video(tmp_path / "a.mp4", video, waveform, times=times, pixels="yuv444p")
    assert avsal("predict", path, "-o", tmp_path, "--model", "centre")[0] == 0
    overlay = tmp_path / "a.overlay.mp4"
    with av.open(str(overlay)) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
        frames = list(container.decode(video=0))
    assert frames[0].format.name == "yuv420p"
    assert overlay.read_bytes().index(b"moov") < overlay.read_bytes().index(b"mdat")
    np.testing.assert_allclose([frame.time for frame in frames], times - 2, atol=1e-3)
    assert np.argmax([frame.to_ndarray(format="gray").mean() for frame in frames]) == 20
    samples = AudioReader(AudioSource(overlay, None), print).read(0, 32000)
    assert samples[0].argmax() / 16000 == pytest.approx(times[20] - 2, abs=0.005)


def test_heatmap_is_transparent_at_zero_and_never_overflows():
    levels = np.random.default_rng(0).integers(0, 256, (9, 16), np.uint8)
    levels[:, :8] = 0
    white, black = (blend_heatmap(np.full((90, 160, 3), level, np.uint8), levels) for level in (255, 0))
    assert np.all(white > black)
    assert white[:, :70].min() >= 250 and black[:, :70].max() == 0 and black[:, 80:].mean() > 30


def test_batch_continues_after_invalid_file_and_disambiguates_equal_names(avsal, clip, tmp_path):
    for directory in ("a", "b"):
        (tmp_path / directory).mkdir()
        shutil.copy(clip, tmp_path / directory)
    (tmp_path / "a" / "bad.mp4").touch()
    options = ["-o", tmp_path / "out", "--model", "centre", "--save", "maps"]
    status, _, errors = avsal("predict", tmp_path / "a", tmp_path / "b", *options)
    assert status == 1 and len(errors) == 1 and "bad.mp4: the file is empty" in errors[0]
    assert set(list_visible_names(tmp_path / "out")) == {"a_discs.npz", "b_discs.npz"}


def test_image_directory_gives_one_result_per_image_when_rerun_in_place(avsal, tmp_path):
    for name in ("a.png", "b.JPG"):
        Image.effect_noise((60, 40), 50).save(tmp_path / name)
    for _ in range(2):
        assert avsal("predict", tmp_path, "-o", tmp_path)[::2] == (0, [])
    assert len(list_visible_names(tmp_path)) == 6
    assert load_result(tmp_path / "b.npz").saliency.shape == (1, 107, 160)


def test_input_is_never_overwritten(avsal, clip, tmp_path):
    inputs = [shutil.copy(clip, tmp_path / name) for name in ("a.mp4", "a.overlay.mp4")]
    status, _, errors = avsal("predict", *inputs, "-o", tmp_path, "--model", "centre", "--save", "overlay")
    assert status == 1 and "would be overwritten" in errors[0]
    assert inputs[1].read_bytes() == clip.read_bytes()


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)]
)
def test_failed_write_keeps_previous_result(failure, status, avsal, clip, tmp_path, monkeypatch):
    def raise_failure(array):
        yield np.array(array[:1])
        raise failure

    avsal("predict", clip, "-o", tmp_path, "--model", "sr", "--save", "maps")
    before = read_files(tmp_path)
    monkeypatch.setattr(arrays, "iterate_blocks", raise_failure)
    outcome = avsal("predict", clip, "-o", tmp_path, "--model", "centre", "--save", "maps")
    assert outcome[0] == status and len(outcome[2]) == 1
    assert read_files(tmp_path) == before and list(before) == ["discs.npz"]


def test_long_result_is_memory_mapped_and_round_trips(clip, paper, paper_result, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 200_000)
    mapped = predict(clip, paper)
    mapped.save(tmp_path / "a.npz")
    for result in (mapped, load_result(tmp_path / "a.npz")):
        assert isinstance(result.saliency, np.memmap) and result.config == paper_result.config
        np.testing.assert_array_equal(result.saliency, paper_result.saliency)
        np.testing.assert_array_equal(result.streams["face"], paper_result.streams["face"])


def test_load_result_never_unpickles(clip, tmp_path):
    predict(clip, "centre", end=0.1).save(tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", **dict(np.load(tmp_path / "a.npz")) | {"saliency": np.array([{}], object)})
    with pytest.raises(InputError, match="not a result"):
        load_result(tmp_path / "b.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--save", "map"], "did you mean 'maps'"),
        (["--device", "cuda:99"], "no device"),
        (["--start", "2", "--end", "1"], "must come before"),
        (["--audio", "missing.wav"], "missing.wav"),
        (["model.size=80"], "--set"),
        (["--size", "80"], "avsal predict --help"),
        (["--set", "model.size=a (b)"], 'model.size="a (b)"'),
        (["--fps", "25"], "directories of frames"),
    ],
)
def test_invalid_argument_gives_one_line_error(arguments, message, avsal, clip, tmp_path):
    status, _, errors = avsal("predict", clip, "-o", tmp_path, "--model", "centre", *arguments)
    assert status and len(errors) == 1 and message in errors[0]


def test_demo_audio_map_localizes_audible_disc(avsal, tmp_path):
    status, stdout, _ = avsal("demo", "-o", tmp_path)
    assert status == 0 and str(tmp_path / "two_discs.overlay.mp4") in stdout
    audio = load_result(tmp_path / "two_discs.npz").streams["audio"]
    assert audio[..., :80].sum() > 3 * audio[..., 80:].sum()


def test_help_does_not_import_torch_and_predict_does_not_import_lightning(clip, tmp_path):
    predict_arguments = ["predict", clip, "-o", tmp_path, "--end", "0.2"]
    for blocked_module, arguments in [("torch", ["--help"]), ("pytorch_lightning", predict_arguments)]:
        code = f"import sys; sys.modules['{blocked_module}'] = None; from avsal_torch.cli import main; sys.exit(main())"
        subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


def test_lightning_predicts_directory(clip, tmp_path):
    from pytorch_lightning import Trainer

    from avsal_torch.training import ClipFolder, SaliencyModule

    for name in ("a.mp4", "b.mp4"):
        shutil.copy(clip, tmp_path / name)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    first, second = trainer.predict(SaliencyModule("mms"), ClipFolder(tmp_path))
    np.testing.assert_allclose(first.saliency, predict(clip, "mms").saliency, atol=1e-6)
    written = trainer.predict(SaliencyModule("mms", output=tmp_path / "out"), ClipFolder(tmp_path))
    np.testing.assert_array_equal(load_result(written[1][0]).saliency, second.saliency)


def test_maps_are_kept_after_overlay_failure_and_reused_by_next_run(avsal, clip, tmp_path, monkeypatch):
    def raise_failure(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch:
        patch.setitem(WRITERS, "overlay", raise_failure)
        assert avsal("predict", clip, "-o", tmp_path, "--model", "sr")[0] == 1
    assert list_visible_names(tmp_path) == ["discs.npz"]
    monkeypatch.setattr("avsal_torch.model.SaliencyModel.observe", None)
    assert avsal("predict", clip, "-o", tmp_path, "--model", "sr")[::2] == (0, [])
    assert list_visible_names(tmp_path) == ["discs.npz", "discs.overlay.mp4"]


def test_subdirectories_give_warning_or_are_mirrored_with_recursive(avsal, tmp_path):
    for name in ("in/a.png", "in/x/a.png", "in/x/y/b.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 30), 50).save(tmp_path / name)
    command = ["predict", tmp_path / "in", "-o", tmp_path / "in" / "out", "--model", "sr"]
    status, _, warnings = avsal(*command)
    assert status == 0 and len(warnings) == 1 and "subdirectories (x)" in warnings[0] and "--recursive" in warnings[0]
    for _ in range(2):
        assert avsal(*command, "--recursive")[::2] == (0, [])
    stems = ("a", "x/a", "x/y/b")
    assert set(read_files(tmp_path / "in" / "out")) == {
        stem + suffix for stem in stems for suffix in (".npz", ".overlay.png")
    }


@pytest.mark.parametrize(("seconds", "warning_count"), [(0.5, 1), (1.9, 0)])
def test_audio_much_shorter_than_video_gives_warning(seconds, warning_count, avsal, clip, tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, np.random.default_rng(0).normal(0, 0.1, int(16000 * seconds)))
    options = ["--model", "mms", "--audio", tmp_path / "a.wav", "--save", "maps"]
    status, _, errors = avsal("predict", clip, "-o", tmp_path, *options)
    assert status == 0 and ["lasts 0.5 s and the video 2.0 s" in line for line in errors] == [True] * warning_count


def test_control_characters_in_file_names_are_escaped(avsal, clip, tmp_path):
    valid_path, empty_path = shutil.copy(clip, tmp_path / "a\x1b[2J\x9b.mp4"), tmp_path / "b\x1b]0;title\x07.mp4"
    empty_path.touch()
    _, stdout, errors = avsal(
        "predict", valid_path, empty_path, "-o", tmp_path / "out", "--model", "sr", "--save", "maps"
    )
    assert "a\\x1b[2J" in stdout and "b\\x1b]0" in errors[0]
    assert (stdout + errors[0]).replace("\n", "").isprintable()


def test_corrupted_result_raises_input_error_or_remains_viewable(clip, tmp_path):
    predict(clip, "mms", overrides=["model.size=8"], end=0.2).save(tmp_path / "a.npz")
    original, rng, rejected_count = (tmp_path / "a.npz").read_bytes(), np.random.default_rng(0), 0
    for trial in range(400):
        offset = rng.integers(len(original))
        (tmp_path / "b.npz").write_bytes(original[:offset] + (rng.bytes(4) + original[offset + 4 :]) * (trial % 8 > 0))
        try:
            assert PanelData(load_result(tmp_path / "b.npz")).build_metadata()["shape"] == (4, 8)
        except InputError:
            rejected_count += 1
    assert 200 < rejected_count < 400


@pytest.mark.parametrize("video_format", ["BT.601", "BT.709", "full range", "rotated"])
def test_video_overlay_colours_match_image_overlay(video_format, avsal, tmp_path):
    """Common pixel formats are blended in YUV as decoded, and the others after conversion to RGB."""

    def configure_stream(stream):
        stream.codec_context.colorspace = 1 if video_format == "BT.709" else 6
        stream.set_display_rotation(90 * (video_format == "rotated"))

    video = np.full((3, 240, 320, 3), (200, 60, 30), np.uint8)
    video[:, 120:] = (30, 160, 90)
    path = encode_video(
        tmp_path / "a.mp4",
        video,
        prepare=configure_stream,
        pixels="yuvj420p" if video_format == "full range" else "yuv420p",
    )
    Image.fromarray(read_clip(path).video[0].movedim(0, -1).numpy()).save(tmp_path / "b.png")
    assert avsal("predict", path, tmp_path / "b.png", "-o", tmp_path, "--model", "centre")[::2] == (0, [])
    video_overlay, image_overlay = (
        read_clip(tmp_path / name).video[0].float() for name in ("a.overlay.mp4", "b.overlay.png")
    )
    assert (video_overlay - image_overlay).abs().mean() < 3.5
    assert (image_overlay - read_clip(tmp_path / "b.png").video[0]).abs().mean() > 10
