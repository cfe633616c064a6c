"""Lagged cross-correlation between visual time series and audio, and its significance."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.ops.filters import blur_time
from avsal_torch.ops.gaussian import MAX_SQUARED_DISTANCE
from avsal_torch.ops.normalization import compute_temporal_mean, subtract_temporal_mean

_LAG_PRIOR_MEAN_S, _LAG_PRIOR_SIGMA_S = 0.06, 0.2  # Motion usually leads its audio slightly.
_MAX_LAG_PENALTY = 1.2  # in z-score units
_LAG_INVERSE_TEMPERATURE = 4.0  # of the softmax that replaces the argmax over lags
_AUTOCORRELATION_TAPER_S = 0.15
_LOCAL_SIGMA_S = 0.7  # of the Gaussian window for local z-scores
_VARIANCE_FLOOR = 0.004  # per frame; keeps the z-score low if either series is nearly constant
_MAX_CORRELATION = 0.97  # keeps the Fisher transform finite


class Synchrony(NamedTuple):
    """The synchrony of N time series with the audio.

    Attributes:
        lag: (B,). Delay of the audio relative to the motion, in seconds.
        max_z_score: (B,). Maximum over series and lags of the z-score minus the lag penalty.
        z_scores: (B, N). Z-score of each series at `lag`, over all frames.
        local_z_scores: (B, T, N). Z-score of each series at `lag`, in a Gaussian window around each frame.
    """

    lag: Tensor
    max_z_score: Tensor
    z_scores: Tensor
    local_z_scores: Tensor


def soft_clip(series: Tensor, valid: Tensor, floor: float) -> Tensor:
    """Scale time series by their RMS and compress them with tanh, so that no outlier dominates a correlation.

    Args:
        series: (B, T, N).
        valid: Mask (B, T) of the frames that are not padding.
        floor: A series whose RMS is well below this stays near zero.

    Returns:
        (B, T, N), in -1..1.
    """
    return torch.tanh(series * torch.rsqrt(4 * (compute_temporal_mean(series.square(), valid) + floor**2)))


def measure_synchrony(
    series: Tensor, audio: Tensor, valid: Tensor, shots: Tensor, fps: float, max_lag_s: float
) -> Synchrony:
    """Correlate time series with an audio feature, at one estimated lag that they all share.

    Args:
        series: (B, T, N), after `soft_clip`.
        audio: (B, T, 1), after `soft_clip`.
        valid: Mask (B, T) of the frames that are not padding.
        shots: Shot index (B, T) of each frame. Local windows do not cross a cut.
        fps: Frame rate.
        max_lag_s: Largest lag to test, in either direction.

    Returns:
        The lag and the z-scores.
    """
    series, audio = subtract_temporal_mean(series, valid), subtract_temporal_mean(audio, valid)[..., 0]
    lags = list_lags(max_lag_s, fps, series)
    z_scores, variance = compute_z_scores(series, audio, valid, fps, len(lags))
    lag_scores = z_scores.amax(2) - compute_lag_penalty(lags).clamp_max(_MAX_LAG_PENALTY)
    lag_weights = (_LAG_INVERSE_TEMPERATURE * lag_scores).softmax(1)[:, None]

    products = series * (lag_weights @ stack_lagged(audio, len(lags))).mT
    effective_sample_size = 2 * torch.pi**0.5 * _LOCAL_SIGMA_S * fps  # of the Gaussian window
    frame_count = valid.sum(1).clamp_min(1)[:, None]
    local_means = blur_time(products, _LOCAL_SIGMA_S * fps, valid, shots)
    local_z_scores = local_means * torch.rsqrt(variance / (frame_count * effective_sample_size))[:, None]
    return Synchrony(lag_weights[:, 0] @ lags, lag_scores.amax(1), (lag_weights @ z_scores)[:, 0], local_z_scores)


def compute_z_scores(series: Tensor, audio: Tensor, valid: Tensor, fps: float, lag_count: int) -> tuple[Tensor, Tensor]:
    """Divide each lagged correlation by its standard deviation over time shifts of the audio.

    Bartlett's formula gives that deviation without shifting. The audio's autocorrelation is tapered, because
    otherwise a periodic signal could never score higher than its own shifts.

    Args:
        series: (B, T, N), with zero mean.
        audio: (B, T), with zero mean.
        valid: Mask (B, T) of the frames that are not padding.
        fps: Frame rate.
        lag_count: Odd number of lags, centred on zero.

    Returns:
        The z-scores (B, lag_count, N), and the variance (B, N) of each series' inner product with the audio.
    """
    length, frame_count = series.shape[1], valid.sum(1).clamp_min(1)[:, None]
    index = torch.arange(length, device=series.device)
    shifted_audio = F.pad(audio, (0, length - 1)).unfold(1, length, 1)
    squared_distance = (index.to(audio) / (fps * _AUTOCORRELATION_TAPER_S)).square()
    taper = torch.exp(-0.5 * squared_distance.clamp_max(MAX_SQUARED_DISTANCE))
    autocorrelation = (shifted_audio @ audio[..., None])[..., 0] * taper / frame_count
    covariance = autocorrelation[:, (index - index[:, None]).abs()]
    variance = (series * (covariance @ series)).sum(1).clamp_min(0) + _VARIANCE_FLOOR * frame_count + 1e-6

    scale = torch.sqrt(series.square().sum(1) * audio.square().sum(1, keepdim=True) + 1e-6)[:, None]
    # The Fisher transform keeps the z-score from saturating as the correlation approaches 1.
    fisher = torch.atanh(_MAX_CORRELATION * (stack_lagged(audio, lag_count) @ series) / scale)
    return fisher * scale * torch.rsqrt(variance)[:, None], variance


def list_lags(max_lag_s: float, fps: float, like: Tensor) -> Tensor:
    """List the candidate delays of the audio relative to the motion, one frame apart.

    Args:
        max_lag_s: Largest lag in either direction. It is rounded to whole frames.
        fps: Frame rate.
        like: Gives the device and dtype.

    Returns:
        The lags (lag_count,) in seconds, ascending.
    """
    max_lag_frames = round(max_lag_s * fps)
    return torch.arange(-max_lag_frames, max_lag_frames + 1, device=like.device, dtype=like.dtype) / fps


def stack_lagged(audio: Tensor, lag_count: int) -> Tensor:
    """Stack time-shifted, zero-padded copies of a series, in the order of `list_lags`.

    Args:
        audio: (..., T).
        lag_count: Odd number of lags.

    Returns:
        (..., lag_count, T), where entry [k, t] is `audio[t + k - lag_count // 2]`.
    """
    return F.pad(audio, (lag_count // 2, lag_count // 2)).unfold(-1, audio.shape[-1], 1)


def compute_lag_penalty(lags: Tensor) -> Tensor:
    """Compute the negative log prior of each lag in a correctly synchronized recording.

    Args:
        lags: In seconds, of any shape.

    Returns:
        Penalties of the same shape, which are 0 at the most probable lag.
    """
    return 0.5 * ((lags - _LAG_PRIOR_MEAN_S) / _LAG_PRIOR_SIGMA_S).square()
