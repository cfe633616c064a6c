"""The behaviour of the `default` model's streams, mostly on synthetic scenes."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from avsal_torch import load_model, load_result, predict
from avsal_torch.features.faces.mtcnn import CENTRE, SCORE
from avsal_torch.features.faces.tracking import FaceTracker
from avsal_torch.inference.tracks import TrackTable
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene
from avsal_torch.ops.cross_correlation import measure_synchrony, soft_clip
from avsal_torch.ops.hmm import run_forward_backward
from avsal_torch.presets.serialization import WEIGHTS_DIRECTORY
from avsal_torch.streams import Window
from benchmarks.listening import pair_halves, read_screen_halves, run_split_screen_trials
from tests.images import (
    find_peak,
    generate_face_scene,
    load_portrait,
    measure_correlation,
    measure_left_fraction,
    paste_face,
)


@pytest.fixture(scope="module")
def model():
    return load_model("default")


def generate_mouth_opening(seed, frame_count):
    """Return a random non-negative series (T,) that varies at about the syllable rate."""
    noise = np.random.default_rng(seed).normal(size=frame_count)
    return torch.tensor(ndimage.gaussian_filter1d(noise, 1.3)).float().relu() * 1.5


def render_talking_faces(openings):
    """Return a video (1, T, 3, 144, 256) of two portraits whose jaws drop by `openings` (2, T)."""
    face, coordinates = load_portrait(96), torch.arange(96.0)
    jaw_mask = torch.sigmoid((coordinates - 66) / 1.5)[:, None] * torch.exp(-(((coordinates - 48) / 16) ** 4))
    video = torch.full((openings.shape[1], 3, 144, 256), 0.35)
    for left, opening in zip((16, 144), openings, strict=True):
        y = coordinates[:, None] - 3 * opening[:, None, None] * jaw_mask
        grid = (torch.stack([coordinates.expand_as(y), y], -1) + 0.5) / 48 - 1
        video[..., 24:120, left : left + 96] = torch.grid_sampler(face.expand(len(y), -1, -1, -1), grid, 0, 1, False)
    return video[None]


def synthesize_speech(opening, lag_frames=0):
    """Return noise (1, 1, N) whose envelope follows `opening` (T,)."""
    envelope = F.interpolate(opening.roll(lag_frames)[None, None], scale_factor=640, mode="linear")
    return (0.2 * envelope + 0.003) * torch.randn_like(envelope)


def test_weights_file_is_small_and_maps_sum_to_one(model):
    assert (WEIGHTS_DIRECTORY / "default.safetensors").stat().st_size < 5e6
    torch.testing.assert_close(model(*generate_face_scene(0.4)).saliency.sum((2, 3)), torch.ones(1, 10))


@pytest.mark.parametrize("lag_frames", [-3, 2, 17])
def test_measure_synchrony_recovers_lag(lag_frames):
    audio = generate_mouth_opening(0, 250).diff()[None, :, None]
    series = torch.cat([torch.randn(1, 249, 3), audio.roll(-lag_frames, 1) + 0.2 * torch.randn(1, 249, 1)], 2)
    valid = torch.ones(1, 249, dtype=torch.bool)
    synchrony = measure_synchrony(soft_clip(series, valid, 0), soft_clip(audio, valid, 0), valid, valid, 25, 0.8)
    assert synchrony.lag.item() == pytest.approx(lag_frames / 25, abs=0.01)
    assert synchrony.z_scores[0, 3] > 5 > 2 * synchrony.z_scores[0, :3].max()


def test_z_score_has_zero_mean_and_unit_variance_for_unrelated_audio():
    series, audio = (
        torch.stack([generate_mouth_opening(seed + offset, 250) for seed in range(300)]).diff()[..., None]
        for offset in (0, 999)
    )
    valid = torch.ones(300, 249, dtype=torch.bool)
    z = measure_synchrony(soft_clip(series, valid, 0), soft_clip(audio, valid, 0), valid, valid, 25, 0).z_scores
    assert (z.mean().item(), z.std().item()) == pytest.approx((0, 1), abs=0.15)


@pytest.mark.parametrize("lag_frames", [0, 15])
def test_maps_follow_speaker_change_while_both_mouths_move(model, lag_frames):
    openings = torch.stack([generate_mouth_opening(seed, 250) for seed in (1, 2)])
    speech = synthesize_speech(torch.cat([openings[0, :125], openings[1, 125:]]), lag_frames)
    output = model(render_talking_faces(openings), speech)
    audio_maps, saliency = output.streams["audio"][0], output.saliency[0]
    assert measure_left_fraction(audio_maps[10:110]) > 0.8 and measure_left_fraction(audio_maps[140:235]) < 0.2
    assert measure_left_fraction(saliency[10:110]) - measure_left_fraction(saliency[140:235]) > 0.2


def test_audio_map_is_low_for_unrelated_audio(model):
    openings = torch.stack([generate_mouth_opening(seed, 200) for seed in (1, 2)])
    times = torch.arange(200 * 640) / 16000
    music = (0.3 * torch.exp(-8 * (times % 0.5)) * torch.sin(2 * torch.pi * 440 * times))[None, None]
    speech = [synthesize_speech(generate_mouth_opening(seed, 200)) for seed in (1, 3, 4)]  # Seed 1 is the left face.
    audio_model = load_model("default", [f"model.streams.{name}=null" for name in model.streams if name != "audio"])
    output = audio_model(render_talking_faces(openings).expand(4, -1, -1, -1, -1), torch.cat([*speech, music]))
    matching_mean, *unrelated_means = output.streams["audio"].mean((1, 2, 3))
    assert max(unrelated_means) < matching_mean / 6


def test_tracks_report_speaker_and_saliency_fraction(avsal, tmp_path):
    openings = torch.stack([generate_mouth_opening(seed, 100) for seed in (1, 2)])
    video, audio = (255 * render_talking_faces(openings)[0]).byte(), synthesize_speech(openings[1])[0]
    write_scene(tmp_path / "talk.mp4", generate_two_discs(0, 4)._replace(video=video, waveforms=audio))
    assert avsal("predict", tmp_path / "talk.mp4", "-o", tmp_path, "--save", "maps,tracks")[::2] == (0, [])
    result, table = load_result(tmp_path / "talk.npz"), pd.read_csv(tmp_path / "talk.tracks.csv")
    assert list(table) == ["time_s", "face", "x", "y", "width", "height", "speaking", "share"] and len(table) == 200
    np.testing.assert_allclose(pd.DataFrame(result.tracks), table, atol=0.051)
    listener, speaker = table.groupby("face").mean().sort_values("x").itertuples()
    assert listener.speaking < 0.1 and speaker.speaking > 0.7
    assert (speaker.x + speaker.width / 2, speaker.y + speaker.height / 2) == pytest.approx((192, 72), abs=8)
    row = table.iloc[-1]
    left, top, right, bottom = (
        round(160 / 256 * edge) for edge in (row.x, row.y, row.x + row.width, row.y + row.height)
    )
    assert row.share == pytest.approx(result.saliency[-1, top:bottom, left:right].sum(), abs=0.02)

    for overrides in (["model.max_fps=10", "model.window=7"], ["model.streams.audio=null"]):
        tracks = predict(tmp_path / "talk.mp4", load_model("default", overrides)).tracks
        assert tracks["face"].tolist() == [1, 2] * 100
    assert np.isnan(tracks["speaking"]).all() and predict(tmp_path / "talk.mp4", "centre").tracks is None
    assert avsal("predict", tmp_path / "talk.mp4", "-o", tmp_path, "--model", "mms", "--save", "tracks")[0] == 2


def test_face_id_changes_only_when_new_track_starts():
    steps = np.zeros((6, 2, 8), np.float32)
    steps[:, 0, 0], steps[2:5, 1, 0] = 1, 1  # is present
    steps[[0, 4], 0, 1], steps[2, 1, 1] = 1, 1  # is new
    table = TrackTable((90, 160))
    for chunk in np.split(steps, [1, 3]):
        table.add(chunk)
    rows = table.resample_to_frames([0.1 * index for index in range(6)], list(range(6)), has_audio=True)
    assert rows["face"].tolist() == [1, 1, 1, 2, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("seed", range(3))
def test_forward_backward_matches_sum_over_all_paths(seed):
    rng = np.random.default_rng(seed)
    likelihoods, priors = rng.lognormal(0, 2, (5, 3)), rng.dirichlet([1, 1, 1], 5)
    renewal, expected = np.r_[1, rng.random(4)], np.zeros((5, 3))
    for path in map(np.array, product(range(3), repeat=5)):
        transitions = renewal * priors[range(5), path] + (1 - renewal) * (path == np.roll(path, 1))
        expected[range(5), path] += np.prod(transitions * likelihoods[range(5), path])
    posteriors, log_likelihood = run_forward_backward(*map(torch.from_numpy, (likelihoods, priors, renewal)))
    np.testing.assert_allclose(posteriors, expected / expected[0].sum())
    assert log_likelihood.exp().item() == pytest.approx(expected[0].sum())


def test_active_speaker_is_identified_in_two_second_recordings(model, data):
    """These people are in the lip-sync network's training set, so this detects regressions, not accuracy."""
    if not (data.parent / "tools" / "split_screen.py").exists():
        pytest.skip("tools/split_screen.py does not exist next to AVSAL_DATA")
    _, accuracy, saliency_shift = run_split_screen_trials(
        model, pair_halves(read_screen_halves(sorted((data / "talking").iterdir())[::12], 2))
    )
    assert accuracy >= 0.85 and saliency_shift > 0.35


def test_face_map_favours_moving_mouth_without_audio(model):
    openings = torch.stack([generate_mouth_opening(1, 50), torch.zeros(50)])
    assert measure_left_fraction(model(render_talking_faces(openings)).streams["face"][0, 25:]) > 0.6
    assert measure_left_fraction(model(render_talking_faces(openings.flip(0))).streams["face"][0, 25:]) < 0.4


def test_track_keeps_row_while_other_tracks_start_and_end():
    video = paste_face(torch.full((60, 3, 90, 160), 0.4), [100 + i // 6 for i in range(60)])
    video[:30] = paste_face(video[:30], [5] * 30, side=56, top=30)
    video[45:] = paste_face(video[45:], [50] * 15, side=40, top=45)
    faces, is_new, _ = FaceTracker(0.053, 4, 0.5, 0.2, hold_s=0)(Window.of(video[None]))
    row = (faces[0, 0, :, CENTRE][:, 0] > 0.6).nonzero().item()
    assert (faces[0, :, row, CENTRE][:, 0] > 0.7).all()
    assert (faces[0, [0, 35, 55], :, SCORE] > 0).sum(1).tolist() == [2, 1, 2]
    assert not is_new[0, 1:, row].any()


def test_motion_map_is_relative_to_camera(model):
    background = torch.tensor(ndimage.gaussian_filter(np.random.default_rng(0).random((90, 260)), 2)).float()
    background = ((background - 0.5) * 4 + 0.5).clamp(0, 1)
    video = torch.stack([background[:, 3 * i : 3 * i + 160].repeat(3, 1, 1) for i in range(25)])
    background_map = model(video[None]).streams["temporal"][0, -1]
    video[..., 50:70, 30:50] = load_portrait(20)  # The camera pans with this object, so it is static in the frame.
    object_map = model(video[None]).streams["temporal"][0, -1]
    assert find_peak(object_map) == pytest.approx((40, 60), abs=12)
    # Exclude the right edge, where content enters the frame and counts as change.
    assert background_map[:, :-24].max() < object_map.max() / 3


def test_sensor_noise_is_not_salient(model):
    frame = generate_two_discs(0, 0.04, (360, 640)).video[0] / 255
    clean, noisy = (model((frame + std * torch.randn(1, 15, 3, 360, 640)).clamp(0, 1)) for std in (0, 0.02))
    assert noisy.streams["temporal"].max() < model(generate_two_discs(0, 1).video[None]).streams["temporal"].max() / 4
    assert measure_correlation(clean.saliency, noisy.saliency) > 0.98


@pytest.mark.parametrize("padding", [(0, 0, 35, 35), (40, 40, 0, 0)])
def test_black_bars_are_not_salient(model, padding):
    video, _ = generate_face_scene(0.4)
    saliency = model(F.pad(video, padding)).saliency[0]
    bar_mask = F.pad(torch.zeros(90, 160), padding, value=1)
    bar_mask = F.interpolate(bar_mask[None, None], saliency.shape[1:], mode="area")[0, 0] == 1
    assert saliency[:, bar_mask].sum(1).max() < 0.01


def test_maps_are_held_for_reaction_time_after_cut_then_reset(model):
    second_shot, _ = generate_face_scene(0.6)
    first_shot = 1 - generate_face_scene(0.8, seed=3)[0].flip(-1)  # 20 frames: one keyframe interval
    saliency, streams = model(torch.cat([first_shot, second_shot], 1))
    for maps in (streams[name] for name in ("face", "appearance", "temporal", "centre")):
        torch.testing.assert_close(maps[:, 20:24], maps[:, 19:20].expand(-1, 4, -1, -1))
    assert measure_correlation(saliency[:, 23], saliency[:, 19]) > 0.98
    torch.testing.assert_close(saliency[:, 24:], model(second_shot).saliency[:, 4:], rtol=0.01, atol=1e-6)


def test_appearance_map_follows_moving_object_between_keyframes(model):
    video = paste_face(torch.full((13, 3, 90, 160), 0.4), [20 + 2 * i for i in range(13)], top=30, side=30)
    first_x, last_x = (find_peak(maps)[0] for maps in model(video[None]).streams["appearance"][0, [0, 12]])
    assert last_x - first_x == pytest.approx(24, abs=8)
