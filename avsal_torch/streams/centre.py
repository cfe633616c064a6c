"""The centre prior: gaze is biased toward the centre of the screen, independent of the content."""

from dataclasses import dataclass

from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.gaussian import render_centre_prior
from avsal_torch.ops.geometry import Shape
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.utils.validation import Fraction


@dataclass(eq=False)
class CentreStream(Stream):
    """Render the same centred Gaussian for every frame.

    Args:
        spread: The Gaussian's sigmas, as a fraction of the height and of the width.

    Example:
        >>> CentreStream(spread=0.25).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    spread: Fraction = 1 / 6

    @property
    def reach(self) -> Reach:
        return Reach()

    def observe(self, window: Window) -> Tensor:
        return window.valid[..., None].to(window.dtype)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        return render_centre_prior(shape, evidence, self.spread).expand(*evidence.shape[:2], *shape)
