"""Localization of non-speech sources: the cells whose speed, acceleration or flicker correlates with the audio."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.features.audio import LOUDNESS_NOISE_FLOOR, compute_log_level, compute_temporal_difference
from avsal_torch.features.motion import ACCELERATION, MOTION_SIDE, SPEED, VERTICAL_ACCELERATION
from avsal_torch.ops.cross_correlation import compute_lag_penalty, compute_z_scores, list_lags, soft_clip
from avsal_torch.ops.filters import blur, blur_time
from avsal_torch.ops.gaussian import MAX_SQUARED_DISTANCE
from avsal_torch.ops.geometry import Shape, get_spatial_shape, scale_to_long_side
from avsal_torch.ops.normalization import compute_temporal_mean, subtract_temporal_mean

_GRID_SIDE = 16  # cells along the long side
_POOLING_SIGMAS = (0.03, 0.1)  # as fractions of the long side: the scales of an object and of its trajectory
_TREND_SIGMA_S = 0.5  # Slower changes are removed, since a segment holds too few of them for a reliable correlation.
_MOTION_NOISE_FLOOR, _FLICKER_NOISE_FLOOR, _INTENSITY_CHANGE_FLOOR = 2e-4, 0.02, 3e-4
_LAG_SIGMA_S = 0.08  # how much the lags of different cues may differ
_MAX_LAG_PENALTY = 4.0  # in nats, so that desynchronized audio remains possible

# The log odds that a cell is the source = 10 * (its RMS z-score - 1.45).
_LOG_ODDS_SLOPE, _LOG_ODDS_MIDPOINT = 10.0, 1.45
_PEAK_TOLERANCE = 0.25  # Cells within about this RMS z-score of the best cell get a similar probability.


def localize_sound_source(
    motion: Tensor, intensity_change: Tensor, power: Tensor, valid: Tensor, fps: float, max_lag_s: float
) -> Tensor:
    """Estimate where the audio source is during an analysis segment.

    Args:
        motion: (B, T, 4, H, W), from `compute_motion_features`.
        intensity_change: (B, T, H, W): the absolute difference from the previous frame.
        power: (B, T, bands): a mel spectrogram.
        valid: (B, T): false on padding.
        fps: The frame rate.
        max_lag_s: The maximum offset between audio and video, in either direction.

    Returns:
        The probability (B, h, w) that each cell of a coarse grid is the source.
    """
    grid_shape = scale_to_long_side(get_spatial_shape(intensity_change), _GRID_SIDE)
    lags = list_lags(max_lag_s, fps, power)
    visual_cues = _compute_visual_cues(motion, intensity_change, valid, fps, grid_shape)
    series = subtract_temporal_mean(visual_cues.flatten(2), valid)
    squared_z = [
        compute_z_scores(series, audio_cue, valid, fps, len(lags))[0].square()
        for audio_cue in _compute_audio_cues(power, valid, fps)
    ]
    mean_squared_z = torch.stack(squared_z, 2).unflatten(3, visual_cues.shape[2:]).mean((2, 3))
    lag_mask = valid.new_ones(mean_squared_z.shape[:2])
    rms_z = (blur_time(mean_squared_z, _LAG_SIGMA_S * fps, lag_mask) + 1e-6).sqrt()

    log_priors = (-compute_lag_penalty(lags).clamp_max(_MAX_LAG_PENALTY)).log_softmax(0)
    log_odds = (_LOG_ODDS_SLOPE * (rms_z - _LOG_ODDS_MIDPOINT) + log_priors[:, None]).logsumexp(1)
    on_screen_probability = torch.sigmoid(log_odds.logsumexp(1, keepdim=True) - math.log(log_odds.shape[1]))
    distance_to_peak = (log_odds.amax(1, keepdim=True) - log_odds) / (_LOG_ODDS_SLOPE * _PEAK_TOLERANCE)
    probabilities = on_screen_probability * torch.exp(-0.5 * distance_to_peak.square().clamp_max(MAX_SQUARED_DISTANCE))
    return probabilities.unflatten(1, (-1, *grid_shape)).amax(1)


def _compute_visual_cues(
    motion: Tensor, intensity_change: Tensor, valid: Tensor, fps: float, grid_shape: Shape
) -> Tensor:
    """Return the soft-clipped speed, acceleration, vertical acceleration and flicker: (B, T, 4, cells)."""
    channels = [motion[:, :, SPEED], motion[:, :, ACCELERATION], motion[:, :, VERTICAL_ACCELERATION], intensity_change]
    features = torch.stack(channels, 2)
    pooled = torch.cat([blur(features, sigma * MOTION_SIDE, grid_shape).flatten(3) for sigma in _POOLING_SIGMAS], 3)
    *motion_cues, flicker = pooled.unbind(2)
    flicker = torch.log(flicker + compute_temporal_mean(flicker, valid) / 2 + _INTENSITY_CHANGE_FLOOR)
    cues = [soft_clip(_detrend(cue, valid, fps), valid, _MOTION_NOISE_FLOOR) for cue in motion_cues]
    return torch.stack([*cues, soft_clip(_detrend(flicker, valid, fps), valid, _FLICKER_NOISE_FLOOR)], 2)


def _compute_audio_cues(power: Tensor, valid: Tensor, fps: float) -> tuple[Tensor, ...]:
    """Return the level change, the onset strength and the level, each (B, T), soft-clipped and centred."""
    levels = compute_log_level(power, valid)
    changes = compute_temporal_difference(levels)
    cues = torch.stack([changes, F.relu(changes), _detrend(levels, valid, fps)], 2).mean(-1)
    clipped = soft_clip(subtract_temporal_mean(cues, valid), valid, LOUDNESS_NOISE_FLOOR)
    return subtract_temporal_mean(clipped, valid).unbind(2)


def _detrend(series: Tensor, valid: Tensor, fps: float) -> Tensor:
    return series - blur_time(series, _TREND_SIGMA_S * fps, valid)
