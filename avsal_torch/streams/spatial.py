"""Spatial saliency: the surprisal of the residual of an autoregressive image model."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.autoregression import Autoregression, Solver
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.histogram import compute_surprisal
from avsal_torch.ops.normalization import normalize_min_max
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.utils.validation import Fraction, Pixels, Positive

_MAX_RESIDUAL_LEVEL = 255  # The residual histogram has one bin per 8-bit level, from -255 to 255.
_MIN_ENTROPY_RANGE_NATS = 0.5  # A channel with a smaller entropy range contains only noise.


@dataclass(eq=False)
class SpatialStream(Stream):
    """Compute the surprisal of each pixel given its eight neighbours (Eq. 1-7). Maps are in 0..1.

    Args:
        side: Long side of the analysed frames, in pixels.
        patch: Width of the square patch over which each pixel's predictor is fitted, in those pixels.
        ridge: L2 penalty on the predictor's weights, which keeps the fit well-conditioned in uniform regions.
        blur: Sigma of the blur of Eq. 7, as a fraction of the long side.
        solver: "elimination" is fastest; "linalg" computes the same result with `torch.linalg`.

    Example:
        >>> SpatialStream(patch=7).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    side: Pixels = 64
    patch: Literal[3, 5, 7, 9, 11] = 5
    ridge: Positive = 1e-4
    blur: Fraction = 0.03
    solver: Solver = "elimination"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.autoregression = Autoregression()

    @property
    def reach(self) -> Reach:
        return Reach()

    def observe(self, window: Window) -> Tensor:
        residual = self.autoregression(window.frames(self.side), self.patch, self.ridge, self.solver)
        entropy = compute_surprisal((residual + 1) * _MAX_RESIDUAL_LEVEL, 2 * _MAX_RESIDUAL_LEVEL + 1)  # Eq. 6
        return normalize_min_max(blur(entropy, self.blur * self.side), _MIN_ENTROPY_RANGE_NATS).sum(2)  # Eq. 7

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        return normalize_min_max(resize(evidence, shape), floor=1)
