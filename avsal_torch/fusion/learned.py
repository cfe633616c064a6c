"""A mixture-of-experts fusion that is trained on gaze data."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from avsal_torch.fusion.base import MAX_GAIN, Fusion, Gain
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import get_spatial_shape, limit_long_side
from avsal_torch.ops.normalization import SPATIAL_DIMS, normalize_to_density
from avsal_torch.utils.validation import Count, Pixels

_DEFAULT_INPUTS = ("spatial", "face", "temporal")
_LETTERBOX_ATTENUATION = 1e-3  # multiplies the map where a framing stream is zero
_REGION_THRESHOLD = 3e-4  # approximate value of a face map at the edge of its halo
_MIN_LOGIT = -40  # relative to the maximum; lower values would give denormal numbers

# Initialization: expert i starts with a high exponent for input i, and noise breaks the symmetry of the other experts.
_DIAGONAL_POWER, _BASE_POWER, _POWER_NOISE = 0.8, 0.15, 0.1
_INITIAL_LOG_FLOOR = -4.0  # The floor is added to each input, so that one zero factor does not zero the product.
_INITIAL_CONFIDENCE = 0.7
_NEW_INPUT_POWER = 0.05  # for an input added to a trained fusion: it barely changes the maps, but has a gradient


class LearnedFusion(Fusion):
    """S = (1 + gain A) V, where V is a mixture of experts and each expert is a product of powers of the input maps.

    An expert's mixture weight increases with the sum of its map, so the strongest cues dominate each frame. Exponents
    are positive, so an expert is monotonic in every input. A disabled input counts as zero. A visual stream that is
    not in `inputs` multiplies V by one plus its map.

    Args:
        inputs: Names of the visual streams that the experts combine; by default spatial, face and temporal.
        experts: Number of experts.
        gain: Strength of the audio modulation. It multiplies A, the sum of the audio streams' maps.
        side: Long side of the experts' maps, in pixels.
        among: Name of a stream whose region keeps its total saliency under audio modulation. With the face stream,
            audio redistributes saliency among the faces, but moves none to them from the rest of the frame.

    Example:
        >>> maps = {name: torch.rand(1, 4, 9, 16) for name in ("face", "temporal")}
        >>> LearnedFusion(["face", "temporal"])(maps).shape
        torch.Size([1, 4, 9, 16])
    """

    scale = "density"
    former_values: ClassVar = {"among": None}

    def __init__(
        self,
        inputs: list[str] | None = None,
        experts: Count = 6,
        gain: Gain = 2.0,
        side: Pixels = 80,
        among: str | None = None,
    ) -> None:
        super().__init__()
        self.inputs, self.experts, self.side = list(inputs or _DEFAULT_INPUTS), experts, side
        self.among = among
        input_count = len(self.inputs)
        noise = _POWER_NOISE * torch.rand(experts, input_count)
        powers = torch.eye(experts, input_count) * _DIAGONAL_POWER + _BASE_POWER + noise
        self.log_powers = nn.Parameter(powers.log())
        self.log_floors = nn.Parameter(torch.full((input_count,), _INITIAL_LOG_FLOOR))
        self.bias = nn.Parameter(torch.zeros(experts))
        self.confidence = nn.Parameter(torch.full((experts,), _INITIAL_CONFIDENCE))
        self.gain = nn.Parameter(torch.tensor(float(gain)))

    def forward(self, streams: dict[str, Tensor]) -> Tensor:
        expert_maps, mixture_weights = self.compute_mixture(streams)
        output_shape = get_spatial_shape(next(iter(streams.values())))
        visual = resize((mixture_weights[..., None, None] * expert_maps).sum(-3), output_shape)
        audio_streams = self.with_role("heard", streams)
        for name, maps in streams.items():
            if name not in self.inputs and name not in audio_streams:
                visual = visual * (1 + maps)
        for framing in self.with_role("framing", streams).values():
            visual = visual.where(framing > 0, _LETTERBOX_ATTENUATION * visual)
        if not audio_streams:
            return normalize_to_density(visual)
        first, *others = audio_streams.values()
        modulated = visual.addcmul(visual, self.gain * sum(others, first))
        if self.among in streams:
            modulated = _restore_region_mass(visual, modulated, streams[self.among])
        return normalize_to_density(modulated)

    def influence(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = (self.compute_mixture(streams)[1] @ self.log_powers.softmax(1)).unbind(-1)
        return {name: weight for name, weight in zip(self.inputs, weights, strict=True) if name in streams}

    def compute_mixture(self, streams: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Evaluate the experts.

        Args:
            streams: Maps (..., H, W), by stream name.

        Returns:
            The experts' maps (..., experts, h, w), each with mean 1 and a long side of at most `side`, and the mixture
            weights (..., experts).
        """
        reference = next(iter(streams.values()))
        shape = limit_long_side(get_spatial_shape(reference), self.side)
        zeros = reference.new_zeros(*reference.shape[:-2], *shape)
        maps = torch.stack([resize(streams[name], shape) if name in streams else zeros for name in self.inputs], -3)
        logits = self.log_powers.exp() @ torch.log(maps.flatten(-2) + self.log_floors.exp()[:, None])
        max_logit = logits.detach().amax(-1, keepdim=True)
        products = torch.exp((logits - max_logit).clamp_min(_MIN_LOGIT))
        mean = products.mean(-1, keepdim=True)
        log_mean = (mean.log() + max_logit)[..., 0]
        mixture_weights = (self.bias + self.confidence * log_mean).softmax(-1)
        return (products / mean).unflatten(-1, shape), mixture_weights

    @torch.no_grad()
    def constrain(self) -> None:
        self.gain.clamp_(0, MAX_GAIN)

    def adapt_weights(self, weights: dict[str, Tensor], stored_settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """Reorder the per-input weights to match `inputs`, and give each new input a small exponent."""
        stored_inputs = list(stored_settings.get("inputs") or _DEFAULT_INPUTS)
        columns = [stored_inputs.index(name) if name in stored_inputs else len(stored_inputs) for name in self.inputs]
        adapted = dict(weights)
        for name, initial_value in (("log_powers", math.log(_NEW_INPUT_POWER)), ("log_floors", _INITIAL_LOG_FLOOR)):
            if name in weights and weights[name].shape[-1:] == (len(stored_inputs),):
                adapted[name] = nn.functional.pad(weights[name].float(), (0, 1), value=initial_value)[..., columns]
        return adapted


def _restore_region_mass(original: Tensor, modulated: Tensor, region_maps: Tensor) -> Tensor:
    """Rescale `modulated` within the region, so that its sum there equals that of `original`."""
    mask = region_maps / (region_maps + _REGION_THRESHOLD)
    original_mass, modulated_mass = (
        (maps * mask).sum(SPATIAL_DIMS, keepdim=True) + 1e-6 for maps in (original, modulated)
    )
    return modulated.addcmul(modulated * mask, original_mass / modulated_mass - 1)
