"""A small network that scores, per frame, whether mouth motion matches speech audio."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avsal_torch.features.audio import VOWEL_BANDS, compute_log_level, compute_loudness_change
from avsal_torch.features.faces.mouths import DARKENING, DARKENING_NOISE_FLOOR, JAW, JAW_NOISE_FLOOR, MOUTH_CHANGE
from avsal_torch.ops.cepstrum import MEL_BANDS
from avsal_torch.ops.cross_correlation import soft_clip, stack_lagged
from avsal_torch.ops.normalization import compute_temporal_mean, subtract_temporal_mean

SYNC_FPS = 25  # the network's frame rate; clips at other rates are resampled

_EMBEDDING_SIZE = 8
_TIMBRE_COUNT = 8  # linear projections of the log mel spectrum
_CHANGE_SCALE = 0.1  # of the log1p compression
_BAND_FLOOR = 1e-3  # relative to the mean power of all bands; weaker bands hold only codec noise
_LAG_MEAN_S, _LAG_STD_S = 0.02, 0.08  # the prior of the audio's delay after the lips
_MAX_LAG_PENALTY = 4.0  # in nats, so that desynchronized audio remains possible


def compute_lag_log_priors(lags: Tensor) -> Tensor:
    """Compute the prior distribution of the audio lag.

    Args:
        lags: (L,): the candidate delays of the audio after the video, in seconds.

    Returns:
        Their log probabilities (L,).
    """
    return (-0.5 * ((lags - _LAG_MEAN_S) / _LAG_STD_S).square()).clamp_min(-_MAX_LAG_PENALTY).log_softmax(0)


class LipSyncNet(nn.Module):
    """A mouth encoder and an audio encoder, each with a receptive field of about 0.25 s.

    `recipes.train_listening` trains it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lips, self.voice = _Encoder(4), _Encoder(_TIMBRE_COUNT + 1)
        self.timbres = nn.Linear(MEL_BANDS, _TIMBRE_COUNT, bias=False)
        self.log_weight, self.bias = nn.Parameter(torch.tensor(-1.5)), nn.Parameter(torch.tensor(-0.03))

    def forward(self, mouths: Tensor, face_mask: Tensor, power: Tensor, audio_mask: Tensor, lag_count: int) -> Tensor:
        """Score each face against the audio at each lag.

        Args:
            mouths: (B, T, K, 4), from `compute_mouth_motion`.
            face_mask: (B, T, K): whether the row holds a face.
            power: (B, T, bands): a mel spectrogram.
            audio_mask: (B, T): false on padding.
            lag_count: The number of lags, which are whole frames centred on 0.

        Returns:
            Log-likelihood ratios (B, lag_count, T, K). Their sum over time is the log odds that a face is the speaker.
        """
        mouth_embeddings = self.encode_mouths(mouths.transpose(1, 2).flatten(0, 1), face_mask.mT.flatten(0, 1))
        audio_embeddings = stack_lagged(self.encode_audio(power, audio_mask), lag_count)
        similarity = torch.einsum("bkct,bclt->bltk", mouth_embeddings.unflatten(0, (len(mouths), -1)), audio_embeddings)
        return self.compute_log_ratio(similarity) * face_mask[:, None]

    def encode_mouths(self, mouths: Tensor, valid: Tensor) -> Tensor:
        """Encode the mouth motion of N faces.

        Args:
            mouths: (N, T, 4), from `compute_mouth_motion`.
            valid: (N, T): whether the face is visible.

        Returns:
            Embeddings (N, 8, T).
        """
        signed_rates = [
            soft_clip(mouths[..., [index]], valid, noise_floor)
            for index, noise_floor in ((JAW, JAW_NOISE_FLOOR), (DARKENING, DARKENING_NOISE_FLOOR))
        ]
        rms_changes = torch.log1p(mouths[..., MOUTH_CHANGE:] / _CHANGE_SCALE)
        return self.lips(torch.cat([2 * torch.cat(signed_rates, -1), rms_changes], -1), valid)

    def encode_audio(self, power: Tensor, valid: Tensor) -> Tensor:
        """Encode audio, independently of the recording's gain and frequency response.

        Args:
            power: (N, T, bands): mel spectrograms.
            valid: (N, T): false on padding.

        Returns:
            Embeddings (N, 8, T).
        """
        power_floor = _BAND_FLOOR * compute_temporal_mean(power, valid).mean(-1, keepdim=True)
        levels = compute_log_level(power + power_floor, valid)
        features = [
            self.timbres(subtract_temporal_mean(levels, valid)),
            2 * compute_loudness_change(power[..., VOWEL_BANDS], valid),
        ]
        return self.voice(torch.cat(features, -1), valid)

    def compute_log_ratio(self, similarity: Tensor) -> Tensor:
        """Convert dot products of mouth and audio embeddings, of any shape, to log-likelihood ratios."""
        return self.log_weight.exp() * similarity + self.bias


class _Encoder(nn.Module):
    def __init__(self, in_channels: int, hidden_channels: int = 32) -> None:
        super().__init__()
        self.first = nn.Conv1d(in_channels, hidden_channels, 5, padding=2)
        self.second = nn.Conv1d(hidden_channels, _EMBEDDING_SIZE, 3, padding=1)

    def forward(self, features: Tensor, valid: Tensor) -> Tensor:
        hidden = F.silu(self.first(subtract_temporal_mean(features, valid).mT)) * valid[:, None]
        return torch.tanh(self.second(hidden)) * valid[:, None]
