"""Map videos, summary figures, and properties that all output kinds have."""

import av
import numpy as np
import pytest
import torch
from PIL import Image

from avsal_torch import InputError, evaluate, load_model, load_result, predict, save_model
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.metrics.functional import Comparison, Target
from avsal_torch.outputs.kinds import OUTPUT_SUFFIXES
from tests.media.encode import encode_video
from tests.output_files import read_files


@pytest.mark.parametrize("name", ["default", "paper"])
def test_map_video_of_real_clip_is_small_and_preserves_scores(name, data, tmp_path):
    """The clip has camera motion, which is the worst case for compression."""
    (stimulus,) = (item for item in open_dataset(data / "sequences") if item.name == "city.mp4")
    result, paths = predict(stimulus.input.path, name, end=2, streams=False), [tmp_path / "a.npz", tmp_path / "a.mkv"]
    gaze, shape = stimulus.read_gaze(np.arange(300) / 30, (288, 352)), result.saliency.shape[1:]
    target, scores = Target(*gaze.get_fixated_cells(np.arange(len(result.time)), shape), shape), []
    for path in paths:
        result.save(path)
        comparison = Comparison(torch.tensor(np.array(load_result(path).saliency)), target)
        scores.append([comparison.score(metric).nanmean().item() for metric in ("nss", "auc", "kl")])
    assert paths[1].stat().st_size < 0.02 * paths[0].stat().st_size
    assert scores[1] == pytest.approx(scores[0], rel=0.01)


def test_evaluate_scores_map_videos(avsal, workspace):
    avsal("predict", "study", "-o", "small", "--model", "pqft", "--save", "video")
    scores = evaluate("study", ["pqft"], maps=["small"]).scores
    exact, compressed = ([score.values["nss"] for score in scores if score.model == row] for row in ("pqft", "small"))
    assert len(compressed) == 4 and compressed == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("shape", [(90, 160), (37, 21), (1, 8)])
def test_map_video_preserves_low_values_and_metadata(shape, clip, tmp_path):
    result = predict(clip, "centre", end=0.4)
    ramp = np.broadcast_to(np.logspace(-6, 0, shape[1], dtype=np.float32), (10, *shape))
    result.saliency, result.scale = ramp / ramp.sum((1, 2), keepdims=True), "density"
    result.time, result.cuts, result.notes = (
        1000 + np.random.default_rng(0).random(10).cumsum() / 900,
        np.ones(1),
        ["é"],
    )
    result.save(tmp_path / "a.maps.mkv")
    stored = load_result(tmp_path / "a.maps.mkv")
    assert stored.saliency.dtype == np.float32 and stored.saliency.sum((1, 2)) == pytest.approx(1, abs=1e-5)
    assert np.abs(np.log(stored.saliency / result.saliency)).max() < np.log(3)
    assert np.array_equal(stored.time, result.time) and np.array_equal(stored.cuts, result.cuts)
    assert (stored.scale, stored.notes, stored.config, stored.streams) == ("density", ["é"], result.config, {})


def test_truncated_or_foreign_video_is_rejected_and_not_overwritten(clip, tmp_path):
    result = predict(clip, "sr")
    result.save(path := tmp_path / "a.mkv")
    with av.open(path) as container:
        assert container.duration / av.time_base == pytest.approx(2, abs=0.05)
    path.write_bytes(path.read_bytes()[:-3000])
    foreign_path = encode_video(tmp_path / "b.mkv", np.zeros((3, 16, 16, 3), np.uint8))
    for invalid_path in (path, foreign_path):
        with pytest.raises(InputError, match="damaged"):
            load_result(invalid_path)
    with pytest.raises(InputError, match="would be overwritten"):
        result.save(foreign_path)


def test_summary_shows_heatmap_of_each_shot(avsal, tmp_path):
    video = np.full((40, 90, 160, 3), 30, np.uint8)
    video[20:] = 140
    video[:20, 35:55, 15:35] = video[20:, 35:55, 125:145] = 255
    encode_video(tmp_path / "a.mp4", video)
    assert avsal("predict", tmp_path / "a.mp4", "-o", tmp_path, "--model", "bms", "--save", "summary")[0] == 0
    red, _, blue = np.array(Image.open(tmp_path / "a.summary.png").convert("RGB"), int).transpose(2, 0, 1)
    is_hot = (red - blue > 100)[:, :840]  # Excludes the colorbar.
    hot_regions = [[bool(part.any()) for part in np.array_split(row, 4, 1)] for row in np.array_split(is_hot, 2)]
    assert hot_regions == [[True, True, True, False], [False, True, False, False]]


def test_every_kind_is_skipped_when_current_and_never_read_as_input(avsal, tmp_path):
    scene = generate_two_discs(0, 0.4, (45, 80))
    encode_video(tmp_path / "a.mp4", scene.video.movedim(1, -1).numpy()[:, :44], scene.waveforms[0].numpy())
    command = ["predict", tmp_path, "-o", tmp_path, "--model", "paper", "--save"]
    assert avsal(*command, ",".join(OUTPUT_SUFFIXES))[::2] == (0, [])
    before = read_files(tmp_path), [path.stat().st_mtime_ns for path in sorted(tmp_path.glob("[!.]*"))]
    for kind in OUTPUT_SUFFIXES:
        _, *lines = avsal(*command, kind)[1].splitlines()
        assert len(lines) <= 2 and all(line.endswith("(up to date)") for line in lines), kind
    assert before == (read_files(tmp_path), [path.stat().st_mtime_ns for path in sorted(tmp_path.glob("[!.]*"))])


def test_result_stores_model_name_only_if_model_is_unmodified(clip, tmp_path):
    model = load_model("mms", ["model.size=16"])
    assert predict(clip, model, end=0.1).config["overrides"] == ["model.size=16"]
    model.fusion.gain = 3
    assert "name" not in predict(clip, model, end=0.1).config
    save_model(model, tmp_path / "mine")
    config = predict(clip, tmp_path / "mine", end=0.1).config
    assert config["name"] == "mine" and str(tmp_path) not in str(config)
