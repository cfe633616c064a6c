"""The audio streams of `paper` and `default`, on two moving discs of which one is the audio source."""

import pytest
import torch

from avsal_torch import load_model
from avsal_torch.media.synthetic import generate_two_discs
from tests.images import measure_correlation, measure_left_fraction

FRAME_SHAPE = (45, 80)


def load_audio_stream(preset, overrides=()):
    """Return a function that computes the preset's audio maps, without running its other streams."""
    removals = [f"model.streams.{name}=null" for name in load_model(preset).streams if name != "audio"]
    model = load_model(preset, [*removals, *overrides])
    return lambda video, audio, **options: model(video, audio, **options).streams["audio"]


@pytest.fixture(scope="module", params=["paper", "default"])
def compute_audio_maps(request):
    return load_audio_stream(request.param)


@pytest.fixture(scope="module")
def scenes():
    return [generate_two_discs(seed, 5, FRAME_SHAPE) for seed in range(20)]


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_audio_map_selects_the_disc_that_matches_the_audio(preset, scenes):
    compute_audio_maps, correct_count = load_audio_stream(preset), 0
    for scene in scenes:
        left_maps, right_maps = compute_audio_maps(scene.video.expand(2, -1, -1, -1, -1), scene.waveforms[:, None])
        correct_count += measure_left_fraction(left_maps) > 0.5 > measure_left_fraction(right_maps)
    assert correct_count >= 18


def test_audio_map_is_zero_for_silent_or_missing_audio(compute_audio_maps):
    video = generate_two_discs(0, 2, FRAME_SHAPE).video[None]
    assert not compute_audio_maps(video, None).any()
    assert not compute_audio_maps(video, torch.zeros(1, 2, 32000)).any()


def test_audio_map_is_zero_after_audio_ends(compute_audio_maps):
    scene = generate_two_discs(0, 8, FRAME_SHAPE)
    maps = compute_audio_maps(scene.video[None], scene.waveforms[None, :1, : 5 * 16000])[0]
    assert maps[:125].max() > 0.3
    assert not maps[160:].any()


def test_audio_map_is_invariant_to_sample_rate_and_gain(compute_audio_maps, scenes):
    import torchaudio

    video, audio = scenes[1].video[None], scenes[1].waveforms[None, :1]
    maps = compute_audio_maps(video, 0.03 * torchaudio.functional.resample(audio, 16000, 44100), sample_rate=44100)
    assert measure_correlation(compute_audio_maps(video, audio), maps) > 0.99


def test_audio_map_is_continuous_across_segment_boundaries(compute_audio_maps):
    scene = generate_two_discs(2, 23, FRAME_SHAPE)
    maps = compute_audio_maps(scene.video[None], scene.waveforms[None, :1])[0]
    changes = maps.diff(dim=0).abs().mean((1, 2))
    for boundary in range(50, 550, 25):
        assert changes[boundary - 1] <= 1.5 * max(changes[boundary - 2], changes[boundary]) + 1e-4
