import pytest
import torch
import torchaudio

from avsal_torch.ops.cepstrum import compute_mel_power, compute_mfcc_with_deltas
from avsal_torch.ops.resampling import extract_audio_frames

FRAME_COUNT, HOP_LENGTH = 40, 512
ALL_VALID = torch.ones(1, FRAME_COUNT, dtype=torch.bool)


def compute_features(audio):
    audio_frames = extract_audio_frames(audio, torch.arange(FRAME_COUNT), 25, 25 * HOP_LENGTH)
    return compute_mfcc_with_deltas(compute_mel_power(audio_frames, 16000), ALL_VALID, 10)[0]


def generate_modulated_noise():
    return torch.randn(1, 1, FRAME_COUNT * HOP_LENGTH) * (
        0.2 + 0.1 * torch.arange(FRAME_COUNT * HOP_LENGTH).div(900).sin()
    )


def test_mfcc_matches_torchaudio_up_to_constant_offset():
    audio = generate_modulated_noise()
    options = {"n_fft": 2 * HOP_LENGTH, "hop_length": HOP_LENGTH, "n_mels": 26, "window_fn": torch.hamming_window}
    transform = torchaudio.transforms.MFCC(16000, 10, log_mels=True, melkwargs=options | {"pad_mode": "constant"})
    cepstra = transform(audio[0, 0])[:, :FRAME_COUNT]
    expected, actual = torch.cat([cepstra, torchaudio.functional.compute_deltas(cepstra)]).T, compute_features(audio)
    torch.testing.assert_close(actual - actual.mean(0), expected - expected.mean(0), atol=0.02, rtol=0)


def test_gain_and_phase_inversion_change_only_mfcc_mean():
    audio = generate_modulated_noise()
    difference = compute_features(audio) - compute_features(0.03 * torch.cat([audio, -audio], 1))
    assert difference.std(0).max() < 1e-3


@pytest.mark.parametrize("sample_rate", [8000, 16000, 44100])
def test_mel_bands_sum_to_mean_square(sample_rate):
    tone = torch.sin(2 * torch.pi * 1000 * torch.arange(sample_rate // 12) / sample_rate)
    assert compute_mel_power(tone[None], sample_rate).sum().item() == pytest.approx(0.5, rel=0.02)
