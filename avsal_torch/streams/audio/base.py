"""The base class of streams that localize the audio source among faces and moving objects."""

from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor

from avsal_torch.features.audio import MelSpectrum
from avsal_torch.features.faces.mouths import compute_mouth_motion
from avsal_torch.features.faces.mtcnn import CENTRE, SIZE
from avsal_torch.features.motion import compute_motion_features
from avsal_torch.features.overlap_add import run_overlap_add
from avsal_torch.features.window import Window
from avsal_torch.ops.gaussian import render_gaussians
from avsal_torch.ops.geometry import Shape
from avsal_torch.streams.base import Reach
from avsal_torch.streams.face import FaceTrackingStream
from avsal_torch.utils.validation import Seconds, make_interval

MAP_SIDE = 64  # the long side of the features, in pixels

_FACE_SIGMA = 0.6  # as a fraction of the face's box


@dataclass(eq=False)
class AudioSourceStream(FaceTrackingStream):
    """The base class of streams that compare the audio with mouth motion and object motion, segment by segment.

    Args:
        span_s: Duration of an analysis segment, in seconds. Segments overlap by half.
        max_lag_s: Maximum offset between audio and video, in seconds, in either direction.
    """

    listens = True

    span_s: Seconds = 10.0
    max_lag_s: Annotated[float, make_interval(0, 5)] = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spectrum = MelSpectrum()

    @property
    def reach(self) -> Reach:
        return Reach(self.span_s + self.tracker.lookback_s, self.span_s)

    def observe(self, window: Window) -> Tensor | None:
        if window.sound is None:
            return window.valid.new_zeros(*window.valid.shape, *window.shape(MAP_SIDE), dtype=window.dtype)
        power = self.spectrum(window.sound, window.sample_rate)
        visual_features = self._extract_visual_features(window)
        return run_overlap_add(window, self, self._analyse_segments, self.span_s, power=power, **visual_features)

    def _extract_visual_features(self, window: Window) -> dict[str, Tensor]:
        """Return the keyword arguments (B, T, ...) of `_analyse_segments`, other than `power`, `valid` and `fps`."""
        return {
            "cuts": window.cuts,
            "faces": self.tracker(window).faces,
            "mouths": compute_mouth_motion(window, self.tracker),
            "motion": compute_motion_features(window),
        }

    def _analyse_segments(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the maps (N, T, h, w) of N segments."""
        raise NotImplementedError


def render_faces(faces: Tensor, amplitudes: Tensor, shape: Shape) -> Tensor:
    """Return maps (B, T, *shape) with a Gaussian of peak `amplitudes` (B, T, K) on each of `faces` (B, T, K, 15)."""
    sigmas = (_FACE_SIGMA * faces[..., SIZE]).clamp_min(1 / MAP_SIDE)
    return render_gaussians(faces[..., CENTRE], sigmas, amplitudes, shape)
