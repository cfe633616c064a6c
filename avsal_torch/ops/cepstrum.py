"""Mel spectra and MFCCs, with one feature vector per video frame."""

import warnings

import torch
import torchaudio.functional as audio_ops
from torch import Tensor

from avsal_torch.ops.filters import blur_time
from avsal_torch.ops.normalization import compute_temporal_mean
from avsal_torch.ops.tensor_cache import cache_tensor

MEL_BANDS = 26
SILENCE_POWER = 1e-9  # mean square: -90 dBFS, the least significant bit of 16-bit audio

_MAX_FREQUENCY_HZ = 8000  # the Nyquist frequency at 16 kHz, so that higher sample rates give the same features
_MIN_FFT_SIZE = 512  # Smaller sizes leave the low mel bands empty.
_FADE_SIGMA_S = 0.3
_AUDIBLE_POWER = 10 * SILENCE_POWER
_MAX_FADE_POWER = 100 * SILENCE_POWER  # Power is clamped to this, so that loud audio does not lengthen the fade.
_RELATIVE_POWER_FLOOR = 1e-4  # A floor relative to the mean power makes features invariant to the recording level.


def compute_mel_power(audio_frames: Tensor, sample_rate: int) -> Tensor:
    """Compute the mel power spectrum of audio frames under a Hamming window.

    Args:
        audio_frames: (..., C, L). The channels' powers are averaged, so that opposite phases do not cancel.
        sample_rate: In Hz.

    Returns:
        (..., MEL_BANDS). The bands sum to approximately the mean square of the samples.
    """
    length = audio_frames.shape[-1]
    window = torch.hamming_window(length, device=audio_frames.device, dtype=audio_frames.dtype)
    fft_size = max(_MIN_FFT_SIZE, 1 << (length - 1).bit_length())
    spectrum = torch.fft.rfft(audio_frames * window, fft_size)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(-2)
    return power @ _get_mel_filterbank(power, fft_size, sample_rate) * (2 / fft_size / window.square().sum())


def compute_audibility(power: Tensor, valid: Tensor, fps: float) -> Tensor:
    """Compute a gate that is 1 near non-silent audio and fades to 0 in silence.

    Args:
        power: Mel spectrum (B, T, bands).
        valid: Mask (B, T) of the frames that are not padding.
        fps: Frame rate.

    Returns:
        (B, T), in 0..1.
    """
    smoothed_power = blur_time(power.sum(-1).clamp_max(_MAX_FADE_POWER), _FADE_SIGMA_S * fps, valid)
    return ((smoothed_power - SILENCE_POWER) / (_AUDIBLE_POWER - SILENCE_POWER)).clamp(0, 1)


def compute_mfcc_with_deltas(power: Tensor, valid: Tensor, coefficient_count: int) -> Tensor:
    """Compute MFCCs and their deltas (Eq. 14).

    Args:
        power: Mel spectrum (B, T, bands).
        valid: Mask (B, T) of the frames that are not padding.
        coefficient_count: Number of MFCCs.

    Returns:
        (B, T, 2 * coefficient_count): the coefficients, then their deltas.
    """
    cepstra = _compute_log_power(power, valid) @ _get_dct_matrix(power, coefficient_count)
    # Replace the padding with the last valid frame, so that it does not affect the deltas at the end of a clip.
    last_valid_index = (valid.cumsum(1) - 1).clamp_min(0)
    cepstra = cepstra.take_along_dim(last_valid_index[..., None], 1)
    return torch.cat([cepstra, audio_ops.compute_deltas(cepstra.mT).mT], -1)


def _compute_log_power(power: Tensor, valid: Tensor) -> Tensor:
    mean_power = compute_temporal_mean(power, valid).mean(-1, keepdim=True)
    return torch.log(power + _RELATIVE_POWER_FLOOR * (mean_power + SILENCE_POWER))


@cache_tensor
def _get_mel_filterbank(fft_size: int, sample_rate: int) -> Tensor:
    max_frequency = min(_MAX_FREQUENCY_HZ, sample_rate / 2)
    with warnings.catch_warnings(action="ignore"):  # torchaudio warns about empty bands, which are harmless here.
        return audio_ops.melscale_fbanks(fft_size // 2 + 1, 0, max_frequency, MEL_BANDS, sample_rate)


@cache_tensor
def _get_dct_matrix(coefficient_count: int) -> Tensor:
    return audio_ops.create_dct(coefficient_count, MEL_BANDS, "ortho")
