"""Active speaker detection: a hidden Markov model (HMM) over the faces, for each candidate audio lag."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.ops.cross_correlation import list_lags
from avsal_torch.ops.filters import blur_time
from avsal_torch.ops.hmm import run_forward_backward
from avsal_torch.ops.resampling import resample_series
from avsal_torch.streams.audio.lip_sync import SYNC_FPS, LipSyncNet, compute_lag_log_priors

_FRAMES_PER_STEP = 4  # frames at `SYNC_FPS` per HMM step
_MAX_LOG_RATIO = 5  # per step, so that one outlier cannot decide the speaker
_MEAN_TURN_S = 2.5  # the mean time until the speaker is resampled from the prior
_NO_SPEAKER_PRIOR = 0.2
_UNRELATED_AUDIO_PRIOR = 0.6  # the probability that the audio belongs to none of the faces
# The chance level is this quantile of the log-likelihoods of all lags, which extend to at least this many seconds.
_CHANCE_QUANTILE, _MIN_LAG_RANGE_S = 0.8, 0.8
_SMOOTHING_S = 0.08


def detect_active_speaker(
    net: LipSyncNet,
    mouths: Tensor,
    is_visible: Tensor,
    power: Tensor,
    valid: Tensor,
    cuts: Tensor,
    fps: float,
    max_lag_s: float,
) -> Tensor:
    """Estimate which face is speaking in each frame of an analysis segment.

    A cut starts a new speaker turn. The lag, and whether the audio belongs to the video, are constant per segment.

    Args:
        net: Scores the mouth motion against the audio.
        mouths: (B, T, K, 4), from `compute_mouth_motion`.
        is_visible: (B, T, K): whether the row holds a face.
        power: (B, T, bands): a mel spectrogram.
        valid: (B, T): false on padding.
        cuts: (B, T): whether the frame starts a shot.
        fps: The frame rate.
        max_lag_s: The maximum offset between audio and video, in either direction.

    Returns:
        The probability (B, T, K) that each face is the speaker.
    """
    step_count = math.ceil(valid.shape[1] * SYNC_FPS / fps / _FRAMES_PER_STEP)
    mask = valid[..., None].to(mouths)

    def resample(series: Tensor) -> Tensor:
        return resample_series(series, fps / SYNC_FPS, step_count * _FRAMES_PER_STEP)

    def sum_per_step(series: Tensor, dim: int = 1) -> Tensor:
        return series.unflatten(dim, (step_count, _FRAMES_PER_STEP)).sum(dim + 1)

    audio_mask, face_mask = resample(mask)[..., 0] > 0.5, resample(is_visible * mask) > 0.5
    lags = list_lags(max(max_lag_s, _MIN_LAG_RANGE_S), SYNC_FPS, mouths)
    log_ratios = net(resample(mouths * mask[..., None]), face_mask, resample(power * mask), audio_mask, len(lags))
    likelihoods = F.pad(sum_per_step(log_ratios, 2).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), (0, 1)).exp()

    frame_indices = torch.arange(valid.shape[1], device=valid.device)
    step_indices = (frame_indices * (SYNC_FPS / fps / _FRAMES_PER_STEP)).long().clamp_max(step_count - 1)
    cut_counts = mask.new_zeros(len(valid), step_count).index_add(1, step_indices, cuts.to(mask))
    renewal = F.pad(cut_counts[:, 1:].clamp(_FRAMES_PER_STEP / SYNC_FPS / _MEAN_TURN_S, 1), (1, 0), value=1)
    prior = _compute_speaker_prior(sum_per_step(face_mask).to(mask))
    posteriors, log_likelihoods = run_forward_backward(likelihoods, prior[:, None], renewal[:, None])

    lag_posterior = _compute_lag_posterior(log_likelihoods, lags, max_lag_s)
    probabilities = torch.einsum("bl,bltk->btk", lag_posterior, posteriors[..., :-1])[:, step_indices]
    return blur_time(probabilities, _SMOOTHING_S * fps, valid, cuts.cumsum(1)) * is_visible


def _compute_lag_posterior(log_likelihoods: Tensor, lags: Tensor, max_lag_s: float) -> Tensor:
    """Return each lag's probability (B, lags). The remainder to 1 is the probability of unrelated audio."""
    # Some audio, such as speech with long pauses, fits any mouth at any lag, so subtract the chance level.
    chance_level = log_likelihoods.sort(1).values[:, int(_CHANCE_QUANTILE * len(lags)), None].clamp_min(0)
    log_priors = compute_lag_log_priors(lags) + math.log((1 - _UNRELATED_AUDIO_PRIOR) / _UNRELATED_AUDIO_PRIOR)
    is_out_of_range = lags.abs() > max_lag_s + 0.5 / SYNC_FPS
    log_odds = (log_likelihoods - chance_level + log_priors).masked_fill(is_out_of_range, -torch.inf)
    return F.pad(log_odds, (0, 1)).softmax(1)[:, :-1]


def _compute_speaker_prior(visible_counts: Tensor) -> Tensor:
    """Return the prior (B, steps, K + 1) from each face's visible frames per step. The last state is no speaker."""
    total_counts = visible_counts.sum(-1, keepdim=True).clamp_min(_FRAMES_PER_STEP)
    face_priors = (1 - _NO_SPEAKER_PRIOR) * visible_counts / total_counts
    return torch.cat([face_priors, 1 - face_priors.sum(-1, keepdim=True)], -1)
