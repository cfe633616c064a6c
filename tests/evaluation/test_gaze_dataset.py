import pickle
import shutil

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.utils.data import DataLoader

import avsal_torch
from avsal_torch import InputError, read_clip, read_gaze
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene

# At 25 frames per second, the fixations cover frames 0 to 4, 2 to 4, and 20 to 24.
TABLE = """stimulus,observer,start_s,duration_s,x,y
a.mp4,p1,0,0.2,40.5,30.5
a.mp4,p2,0.08,0.12,40.5,30.5
a.mp4,p1,0.8,0.2,100.5,60.5
a.mp4,p2,0.4,0.2,,
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_scene(directory / "a.mp4", generate_two_discs(seconds=1, shape=(90, 160)))
    (directory / "fixations.csv").write_text(TABLE)
    return directory


@pytest.fixture
def expected_counts():
    counts = torch.zeros(25, 90, 160)
    counts[:5, 30, 40] += 1
    counts[2:5, 30, 40] += 1
    counts[20:, 60, 100] += 1
    return counts


def test_counts_and_fixations_match_the_table(study, expected_counts):
    (stimulus,) = read_gaze(study).stimuli
    assert (stimulus.path, stimulus.shape) == (study / "a.mp4", (90, 160))
    np.testing.assert_allclose(stimulus.time, np.arange(25) / 25, atol=1e-6)
    rows = stimulus.fixations.sort_values("start_s")
    assert rows[["observer", "frame", "frames"]].to_numpy().tolist() == [["p1", 0, 5], ["p2", 2, 3], ["p1", 20, 5]]
    np.testing.assert_allclose(rows[["x", "y"]], [[40.5, 30.5], [40.5, 30.5], [100.5, 60.5]])
    assert torch.equal(stimulus.compute_counts(), expected_counts)
    assert torch.equal(stimulus.compute_counts(frames=slice(3, 22)), expected_counts[3:22])
    assert stimulus.compute_counts((9, 16))[3].nonzero().tolist() == [[3, 4]]


def test_densities_are_blurred_counts_and_zero_without_fixations(study, expected_counts):
    densities = read_gaze(study).stimuli[0].compute_densities(blur=0.025)
    expected = gaussian_filter(expected_counts[22].numpy(), 0.025 * 160, mode="constant")
    np.testing.assert_allclose(densities[22], expected, atol=0.01 * expected.max())
    np.testing.assert_allclose(densities.sum((1, 2)), expected_counts.any(2).any(1).float(), atol=1e-5)


def test_items_align_video_audio_and_gaze_and_omit_ranges_without_fixations(study, expected_counts):
    clip = read_clip(study / "a.mp4")
    dataset = pickle.loads(pickle.dumps(read_gaze(study, clip_frames=10)))  # as a spawned worker receives it
    assert len(dataset) == 2
    for item, frames in zip(dataset, (slice(0, 10), slice(20, 25)), strict=True):
        assert torch.equal(item["video"], clip.video[frames])
        assert torch.equal(item["gaze"], expected_counts[frames])
        torch.testing.assert_close(
            item["audio"], clip.audio[:, 640 * frames.start : 640 * frames.stop], atol=0.01, rtol=0
        )


def test_collate_pads_to_the_longest_item(study, expected_counts):
    dataset = read_gaze(study, clip_frames=10)
    (batch,) = DataLoader(dataset, batch_size=2, collate_fn=dataset.collate)
    assert batch["lengths"].tolist() == [10, 5]
    assert (batch["video"].shape, batch["audio"].shape) == ((2, 10, 3, 90, 160), (2, 2, 6400))
    assert torch.equal(batch["gaze"][1], torch.cat([expected_counts[20:], torch.zeros(5, 90, 160)]))


def test_collate_names_the_items_whose_sizes_differ(study):
    dataset = read_gaze(study)
    with pytest.raises(InputError, match=r"is 160x90 at 25 fps, .* is 80x45 at 25 fps"):
        dataset.collate([dataset[0], read_gaze(study, side=80)[0]])


def test_unreadable_stimulus_is_logged_and_omitted(study, tmp_path, caplog):
    shutil.copy(study / "a.mp4", tmp_path)
    (tmp_path / "b.mp4").write_bytes(b"not a video")
    (tmp_path / "fixations.csv").write_text(TABLE + "b.mp4,p1,0,0.2,40,30\n")
    assert [stimulus.path.name for stimulus in read_gaze(tmp_path).stimuli] == ["a.mp4"]
    assert "b.mp4" in caplog.text


def test_root_metric_on_the_counts_equals_the_score_of_evaluate(gaze_directory):
    summary = avsal_torch.evaluate(gaze_directory, ["sr"])
    scores = []
    for stimulus in read_gaze(gaze_directory).stimuli:
        maps = torch.tensor(avsal_torch.predict(stimulus.path, "sr").saliency)
        scores.append(avsal_torch.NSS()(maps, stimulus.compute_counts(maps.shape[1:])).item())
    assert np.mean(scores) == pytest.approx(summary.estimates["sr"]["nss"].mean, rel=0.01)


def test_dir_lists_the_importable_api():
    assert {"predict", "read_gaze", "NSS", "InformationGain"} <= set(dir(avsal_torch))
    assert all(getattr(avsal_torch, name) for name in dir(avsal_torch))
