"""Fixed rules that combine the visual map V and the audio map A into the saliency map S."""

import torch
from torch import Tensor, nn

from avsal_torch.fusion.base import MAX_GAIN, Fusion, Gain
from avsal_torch.ops.normalization import SPATIAL_DIMS, normalize_min_max
from avsal_torch.utils.validation import Positive


class RuleFusion(Fusion):
    """Base class of fixed rules. V is the weighted mean of the visual streams, and A the sum of the audio streams.

    Args:
        gain: Weight of the audio map. It multiplies A.
        weights: Weight of each visual stream in V, by stream name. The default is 1.

    Example:
        >>> fusion = ProductFusion(gain=2)
        >>> fusion.roles = {"voice": "heard"}
        >>> fusion({"face": torch.tensor([[0.0, 1, 1]]), "voice": torch.tensor([[1.0, 0, 0.5]])})
        tensor([[0.0000, 0.5000, 1.0000]], grad_fn=<DivBackward0>)
    """

    def __init__(self, gain: Gain = 1.0, weights: dict[str, Positive] | None = None) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(float(gain)))
        self.weights = weights

    def forward(self, streams: dict[str, Tensor]) -> Tensor:
        zeros = torch.zeros_like(next(iter(streams.values())))
        audio_streams = self.with_role("heard", streams)
        weights = {name: (self.weights or {}).get(name, 1) for name in streams if name not in audio_streams}
        total_weight = sum(weights.values())
        visual = sum((streams[name] * (weight / total_weight) for name, weight in weights.items()), zeros)
        return self.normalize_maps(self.combine_maps(visual, self.gain * sum(audio_streams.values(), zeros)))

    def combine_maps(self, visual: Tensor, audio: Tensor) -> Tensor:
        """Compute S (..., h, w) from V and A of the same shape."""
        raise NotImplementedError

    def normalize_maps(self, maps: Tensor) -> Tensor:
        """Scale each map of S (..., h, w) to [0, 1]."""
        return normalize_min_max(maps)

    @torch.no_grad()
    def constrain(self) -> None:
        self.gain.clamp_(0, MAX_GAIN)


class ProductFusion(RuleFusion):
    """S = (1 + A) V: Eq. 2-3 of the proto-object paper. Audio only amplifies visual saliency."""

    def combine_maps(self, visual: Tensor, audio: Tensor) -> Tensor:
        return (1 + audio) * visual


class SumFusion(RuleFusion):
    """S = V + A."""

    def combine_maps(self, visual: Tensor, audio: Tensor) -> Tensor:
        return visual + audio


class MaxFusion(RuleFusion):
    """S = max(V, A)."""

    def combine_maps(self, visual: Tensor, audio: Tensor) -> Tensor:
        return torch.maximum(visual, audio)


class UnscaledFusion(SumFusion):
    """S = V + A without min-max normalization, so that a prior stays proportional to its density."""

    def normalize_maps(self, maps: Tensor) -> Tensor:
        return maps / maps.amax(SPATIAL_DIMS, keepdim=True).clamp_min(1)
