"""Temporal saliency: the difference between frames."""

from dataclasses import dataclass

from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import normalize_min_max
from avsal_torch.ops.resampling import seconds_to_frames
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.utils.validation import Fraction, Pixels, Seconds


@dataclass(eq=False)
class TemporalStream(Stream):
    """Compute the absolute intensity difference from an earlier frame (Eq. 8-10). Maps are in 0..1.

    Args:
        side: Long side of the compared frames, in pixels.
        lag_s: Time between the two frames, in seconds.
        blur: Sigma of the blur, as a fraction of the long side.
        noise_floor: Lower bound of the normalization range, so that weaker differences are not scaled up to 1.

    Example:
        >>> TemporalStream(lag_s=0.04).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    side: Pixels = 160
    lag_s: Seconds = 0.12
    blur: Fraction = 0.03
    noise_floor: Fraction = 0.02

    @property
    def reach(self) -> Reach:
        return Reach(self.lag_s)

    def observe(self, window: Window) -> Tensor:
        intensity = window.intensity(self.side)
        delayed_intensity = window.delayed(self, intensity, seconds_to_frames(self.lag_s, window.fps))
        # Two samples per sigma represent the blurred map without aliasing.
        shape = window.shape(min(self.side, round(2 / self.blur)))
        return blur((intensity - delayed_intensity).abs(), self.blur * self.side, shape)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        return normalize_min_max(resize(evidence, shape), self.noise_floor)
