"""The paper's face stream, and the base classes of streams that track faces."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from avsal_torch.features.faces.mtcnn import CENTRE, SCORE, SIZE
from avsal_torch.features.faces.tracking import FaceTracker
from avsal_torch.features.window import Window
from avsal_torch.ops.gaussian import render_gaussians
from avsal_torch.ops.geometry import Shape
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.utils.validation import Count, Positive, Seconds, make_interval


@dataclass(eq=False)
class FaceTrackingStream(Stream):
    """The base class of streams that use face tracks. Streams with equal tracker settings share one detection pass.

    Args:
        min_face: Minimum size of a detected face, as a fraction of the square root of the frame area.
        max_faces: Maximum number of faces that are tracked at once.
        pyramid_step: Scale factor between the levels of the detector's image pyramid. Smaller is faster.
        key_interval_s: Time between two runs of the detector, in seconds. Optical flow moves the boxes in between.
        hold_s: How long a track continues without a detection, in seconds, or twice as long with low-confidence
            detections. A new track ends unless the next frame confirms it. 0 disables both rules.
    """

    fixed_settings = ("min_face", "max_faces", "pyramid_step", "key_interval_s", "hold_s")
    former_values: ClassVar = {"pyramid_step": 0.709, "hold_s": 0.0}

    min_face: Annotated[float, make_interval(0.005, 1)] = 0.044
    max_faces: Count = 32
    key_interval_s: Seconds = 0.5
    pyramid_step: Annotated[float, make_interval(0.3, 0.95)] = field(default=0.5, kw_only=True)
    hold_s: Annotated[float, make_interval(0, 10)] = field(default=2.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tracker = FaceTracker(self.min_face, self.max_faces, self.pyramid_step, self.key_interval_s, self.hold_s)


@dataclass(eq=False)
class FaceMapStream(FaceTrackingStream):
    """The base class of streams that render the faces themselves. `Result.tracks` is read from their features."""

    def get_tracks(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the face tracks that the features contain.

        Args:
            features: (B, T, ...), from `observe`.

        Returns:
            The faces (B, T, K, 15), and whether each (B, T, K) starts a new track.
        """
        raise NotImplementedError


@dataclass(eq=False)
class FaceStream(FaceMapStream):
    """Render a Gaussian on each face, and take the minimum with the previous frame's map (Eq. 20). Maps are in 0..1.

    Args:
        spread: Sigmas of the Gaussian, as a fraction of the width and height of the face's box.

    Example:
        >>> FaceStream(max_faces=4).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    spread: Positive = 0.4

    @property
    def reach(self) -> Reach:
        return Reach(self.tracker.lookback_s)

    def observe(self, window: Window) -> Tensor:
        """Return the current and the previous frame's faces (B, T, 2, K, 16). The last field is `Tracks.is_new`."""
        faces, is_new, _ = self.tracker(window)
        faces = torch.cat([faces, is_new[..., None]], -1)
        return torch.stack([faces, window.delayed(self, faces, 1)], 2)

    def get_tracks(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features[:, :, 0, :, :-1], features[:, :, 0, :, -1] > 0

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        sigmas = self.spread * evidence[..., SIZE]
        current, previous = render_gaussians(evidence[..., CENTRE], sigmas, evidence[..., SCORE], shape).unbind(2)
        return torch.minimum(current, previous).clamp_max(1)
