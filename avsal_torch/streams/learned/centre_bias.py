"""A learned centre bias over the part of the frame that is not black bars."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from avsal_torch.features.window import THUMBNAIL_SIDE, Window
from avsal_torch.ops.gaussian import get_pixel_centres
from avsal_torch.ops.geometry import Shape
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.streams.learned import REACTION_TIME_S, ReactionTime

_BLACK_THRESHOLD = 0.07  # Encoded black is slightly above zero.
_MAX_BAR_FRACTION = 0.4  # of the frame; a larger black area is a dark scene
_INITIAL_SHARPNESS = 8  # 1 / (2 sigma^2), for a sigma of a quarter of each side
_SHIFT_SCALE = 0.1  # the centre's shift, as a fraction of the frame, per unit of the head's output
_MIN_EXPONENT = -20  # keeps the map positive outside the bars
_DECAY_TIME_S = 0.6  # the time constant of the additional centre bias after a cut
_LOOKBACK_S = 10 * _DECAY_TIME_S


@dataclass(eq=False)
class CentreBiasStream(Stream):
    """Render a learned centre bias that is zero on letterbox and pillarbox bars. Maps are in 0..1.

    Args:
        reaction_s: How long the previous shot's features are held after a cut, in seconds, to model gaze latency.

    Example:
        >>> CentreBiasStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    role = "framing"
    former_values: ClassVar = {"reaction_s": 0.0}

    reaction_s: ReactionTime = REACTION_TIME_S

    def __post_init__(self) -> None:
        super().__post_init__()
        self.head = nn.Linear(2, 4)  # from the shot's age to the Gaussian's shift and log sharpness, in x and y
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    @property
    def reach(self) -> Reach:
        return Reach(_LOOKBACK_S + self.reaction_s)

    def observe(self, window: Window) -> Tensor:
        """Return (B, T, 3): one bar's fraction of the width and of the height, and the seconds since the last cut."""
        is_bright = (window.intensity(THUMBNAIL_SIDE).detach() > _BLACK_THRESHOLD).to(window.dtype)
        bar_fractions = [_measure_bar(is_bright.mean(2)), _measure_bar(is_bright.mean(3))]
        features = torch.stack([*bar_fractions, window.get_time_since(self, window.cuts)], -1)
        return window.hold_after_cut(self, features, self.reaction_s)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        bar_fractions, age = evidence[..., :2], evidence[..., 2]
        shift, log_sharpness = self.head(torch.stack([torch.exp(-age / _DECAY_TIME_S), age == 0], -1)).chunk(2, -1)

        def render_profile(axis: int, size: int) -> Tensor:
            # -0.5 and 0.5 are the inner edges of the bars.
            position = (get_pixel_centres(age, size) - 0.5) / (1 - 2 * bar_fractions[..., axis, None])
            offset = position - _SHIFT_SCALE * shift[..., axis, None]
            distance = offset.square() * torch.exp(log_sharpness[..., axis, None])
            return torch.exp((-_INITIAL_SHARPNESS * distance).clamp_min(_MIN_EXPONENT)) * (position.abs() < 0.5)

        return render_profile(1, shape[0])[..., None] * render_profile(0, shape[1])[..., None, :]


def _measure_bar(bright_fractions: Tensor) -> Tensor:
    """Return the fraction (B, T) of an axis that each of two equal black bars covers.

    `bright_fractions` (B, T, n) is each row's or column's fraction of non-black pixels. A bar must end in a straight
    edge, which distinguishes it from a dark background.
    """
    size = bright_fractions.shape[-1]
    symmetric = torch.maximum(bright_fractions, bright_fractions.flip(-1))
    line_count = (symmetric.cummax(-1).values == 0).sum(-1, keepdim=True)
    has_edge = symmetric.gather(-1, (line_count + 1).clamp_max(size - 1)) > 0.5
    return (line_count * (has_edge & (line_count < _MAX_BAR_FRACTION * size)))[..., 0].to(bright_fractions) / size
