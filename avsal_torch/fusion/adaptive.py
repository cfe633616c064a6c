"""The adaptive fusion of the four-stream paper."""

from typing import Annotated

import torch
from torch import Tensor, nn

from avsal_torch.fusion.base import Fusion
from avsal_torch.ops.normalization import SPATIAL_DIMS, normalize_min_max
from avsal_torch.utils.validation import ZeroToOne, make_interval

_WEIGHTED_STREAMS = ("spatial", "temporal", "audio")
_AUDIO_THRESHOLD = 0.5  # Eq. 24 averages the temporal map where the audio map exceeds this.
_THRESHOLD_TEMPERATURE = 0.02  # A hard threshold would have no gradient.


class AdaptiveFusion(Fusion):
    """Adaptive weighting of the streams named spatial, temporal and audio (Eq. 20-24).

    A disabled stream counts as zero. Any other visual stream, such as the face stream, is added to the static map. Any
    other audio stream, such as a direction, multiplies the result by one plus its map, so it adds no saliency alone.

    Args:
        tau_s: Mean of the spatial map at which its weight is 0.5.
        tau_t: Mean of the temporal map at which its weight is 0.5.
        tau_a: Mean of the temporal map within the active audio region at which the audio weight is 0.5.
        gain: Slope of the weights' sigmoids. It multiplies each sigmoid's argument; the paper uses 1.

    Example:
        >>> maps = {name: torch.rand(1, 4, 9, 16) for name in ("spatial", "temporal", "audio")}
        >>> AdaptiveFusion(tau_a=0.5)(maps).shape
        torch.Size([1, 4, 9, 16])
    """

    def __init__(
        self,
        tau_s: ZeroToOne = 0.25,
        tau_t: ZeroToOne = 0.2,
        tau_a: ZeroToOne = 0.4,
        gain: Annotated[float, make_interval(-1000, 1000)] = 1.0,
    ) -> None:
        super().__init__()
        self.tau_s, self.tau_t, self.tau_a = (nn.Parameter(torch.tensor(float(t))) for t in (tau_s, tau_t, tau_a))
        self.gain = gain

    def forward(self, streams: dict[str, Tensor]) -> Tensor:
        spatial, temporal, audio = _get_weighted_maps(streams)
        extra = {name: maps for name, maps in streams.items() if name not in _WEIGHTED_STREAMS}
        extra_audio = self.with_role("heard", extra)
        static = sum((maps for name, maps in extra.items() if name not in extra_audio), spatial)  # Eq. 20
        w_s, w_t = self.compute_visual_weight(spatial, self.tau_s), self.compute_visual_weight(temporal, self.tau_t)
        visual = normalize_min_max((w_t + 1 - w_s) * temporal + (w_s + 1 - w_t + temporal) * static)  # Eq. 21
        w_a = self.compute_audio_weight(audio, temporal)
        fused = (1 - w_a) * visual + (w_a + visual / 2) * audio  # Eq. 23
        for maps in extra_audio.values():
            fused = (1 + maps) * fused
        return normalize_min_max(fused)

    def influence(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        spatial, temporal, audio = _get_weighted_maps(streams)
        weights = {
            "spatial": self.compute_visual_weight(spatial, self.tau_s),
            "temporal": self.compute_visual_weight(temporal, self.tau_t),
            "audio": self.compute_audio_weight(audio, temporal),
        }
        return {name: weight[..., 0, 0] for name, weight in weights.items() if name in streams}

    def compute_visual_weight(self, maps: Tensor, tau: Tensor) -> Tensor:
        """Compute the weight (..., 1, 1) of spatial or temporal `maps` (..., h, w) by Eq. 22."""
        return torch.sigmoid(self.gain * (tau - maps.mean(SPATIAL_DIMS, keepdim=True)))

    def compute_audio_weight(self, audio: Tensor, temporal: Tensor) -> Tensor:
        """Compute the weight (..., 1, 1) of the `audio` maps (..., h, w) by Eq. 24.

        The equation is undefined if no pixel exceeds the threshold. The weight then goes to 0 with the map's maximum.
        """
        mask = torch.sigmoid((audio - _AUDIO_THRESHOLD) / _THRESHOLD_TEMPERATURE)
        motion = (temporal * mask).sum(SPATIAL_DIMS, keepdim=True) / mask.sum(SPATIAL_DIMS, keepdim=True)
        presence = (audio.amax(SPATIAL_DIMS, keepdim=True) / _AUDIO_THRESHOLD).clamp_max(1)
        return presence * torch.sigmoid(self.gain * (motion - self.tau_a))

    @torch.no_grad()
    def constrain(self) -> None:
        for tau in self.parameters():
            tau.clamp_(0, 1)


def _get_weighted_maps(streams: dict[str, Tensor]) -> list[Tensor]:
    """Return the spatial, temporal and audio maps, with zeros for a disabled stream."""
    reference = next(iter(streams.values()))
    return [streams[name] if name in streams else torch.zeros_like(reference) for name in _WEIGHTED_STREAMS]
