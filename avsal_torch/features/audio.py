"""Audio features that streams share."""

import torch
from torch import Tensor, nn

from avsal_torch.ops.cepstrum import SILENCE_POWER, compute_mel_power, compute_mfcc_with_deltas
from avsal_torch.ops.cross_correlation import soft_clip
from avsal_torch.ops.normalization import compute_temporal_mean

VOWEL_BANDS = slice(4, 20)  # the mel bands from about 400 to 4,000 Hz, whose power rises as the mouth opens
LOUDNESS_NOISE_FLOOR = 0.01  # of the change in log power per frame

_RELATIVE_POWER_FLOOR = 0.2  # as a fraction of the mean power; it suppresses noise in pauses


def compute_log_level(power: Tensor, valid: Tensor) -> Tensor:
    """Compute the log power of each band, with a floor that is relative to the band's temporal mean.

    Args:
        power: (B, T, bands).
        valid: (B, T): false on padding.

    Returns:
        (B, T, bands).
    """
    return torch.log(power + _RELATIVE_POWER_FLOOR * compute_temporal_mean(power, valid) + 1e-3 * SILENCE_POWER)


def compute_temporal_difference(series: Tensor) -> Tensor:
    """Subtract the previous frame's value from each frame's.

    Args:
        series: (B, T, ...).

    Returns:
        (B, T, ...), zero in the first frame.
    """
    return series.diff(dim=1, prepend=series[:, :1])


def compute_loudness_change(power: Tensor, valid: Tensor) -> Tensor:
    """Compute the per-frame change in the logarithm of the total power.

    Args:
        power: (B, T, bands).
        valid: (B, T): false on padding.

    Returns:
        (B, T, 1), soft-clipped to -1..1.
    """
    loudness = compute_log_level(power.sum(-1, keepdim=True), valid)
    return soft_clip(compute_temporal_difference(loudness), valid, LOUDNESS_NOISE_FLOOR)


class MelSpectrum(nn.Module):
    """`compute_mel_power` as a module, so that it accepts hooks."""

    def forward(self, audio_frames: Tensor, sample_rate: int) -> Tensor:
        """Compute the power in each mel band.

        Args:
            audio_frames: (B, T, C, L): the samples around each video frame.
            sample_rate: In Hz.

        Returns:
            (B, T, bands).
        """
        return compute_mel_power(audio_frames, sample_rate)


class MFCC(nn.Module):
    """`compute_mfcc_with_deltas` as a module, so that it accepts hooks."""

    def forward(self, power: Tensor, valid: Tensor, coefficient_count: int) -> Tensor:
        """Compute mel-frequency cepstral coefficients and their deltas (Eq. 14).

        Args:
            power: (B, T, bands): a mel spectrogram.
            valid: (B, T): false on padding.
            coefficient_count: The number of coefficients.

        Returns:
            (B, T, 2 * coefficient_count).
        """
        return compute_mfcc_with_deltas(power, valid, coefficient_count)
