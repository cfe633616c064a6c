"""Judd, Ehinger, Durand and Torralba (2009): a linear classifier on low, middle and high-level features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from avsal_torch.features.faces.mtcnn import CENTRE, SCORE, SIZE
from avsal_torch.features.window import THUMBNAIL_SIDE, Window
from avsal_torch.ops.early_vision import ORIENTATIONS
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.gaussian import get_pixel_centres, render_gaussians
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.histogram import compute_surprisal
from avsal_torch.ops.normalization import SPATIAL_DIMS, compute_magnitude, normalize_min_max
from avsal_torch.streams.base import Reach, ScaledStream
from avsal_torch.streams.classical.itti import PYRAMID_LEVELS, build_feature_pyramid, compute_conspicuity_maps
from avsal_torch.streams.classical.sparse_codes import load_baseline_weights
from avsal_torch.streams.face import FaceTrackingStream

_LONG_SIDE = 80  # pixels, of the features
_ENERGY_BLUR_SIGMA = 0.01  # sigma, as a fraction of the long side
# These approximate the paper's median filters of 0 to 16 pixels in a 200-pixel image.
_COLOR_BLUR_SIGMAS = (0, 0.003, 0.006, 0.012, 0.024)
_MARGINAL_BINS, _JOINT_BINS = 100, 10
_FEATURE_FLOOR = 1e-3  # Normalization does not amplify a weaker feature.
_FACE_SIGMA = 0.4  # as a fraction of the face box


@dataclass(eq=False)
class JuddStream(FaceTrackingStream, ScaledStream):
    """Compute a weighted sum of 31 feature maps, with the weights that `recipes.train_comparators` fits.

    The settings are those of `FaceTrackingStream`.

    Example:
        >>> JuddStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    comes_trained = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.register_buffer("weights", load_baseline_weights("judd")["weights"])

    @property
    def reach(self) -> Reach:
        return Reach(self.tracker.lookback_s)

    def observe(self, window: Window) -> Tensor:
        return torch.einsum("f,btfhw->bthw", self.get_buffer("weights"), self.compute_features(window))

    def compute_features(self, window: Window) -> Tensor:
        """Compute the paper's feature maps, except for its person and car detectors.

        Args:
            window: The frames.

        Returns:
            The feature maps, (B, T, 31, h, w).
        """
        shape, frames = window.shape(_LONG_SIDE), window.frames(_LONG_SIDE)
        pyramid = build_feature_pyramid(window.frames(THUMBNAIL_SIDE), PYRAMID_LEVELS)
        faces = self.tracker(window).faces
        face_map = render_gaussians(faces[..., CENTRE], _FACE_SIGMA * faces[..., SIZE], faces[..., SCORE], shape)
        groups = [
            _compute_subband_features(pyramid, shape),
            compute_conspicuity_maps(pyramid),
            frames,
            _compute_color_surprisal(frames),
            face_map[:, :, None],
            _compute_position_features(frames, shape).expand(*window.valid.shape, -1, -1, -1),
        ]
        return torch.cat([resize(group, shape) for group in groups], 2)


def _compute_subband_features(pyramid: list[Tensor], shape: Shape) -> Tensor:
    """Return the energies of the high-pass band and of four orientations at three scales, and Torralba's saliency."""
    intensity = pyramid[0][:, :, :1]
    high_pass = compute_magnitude((intensity - blur(intensity, 1))[None], 0)
    oriented = [resize(level[:, :, -ORIENTATIONS:], shape) for level in pyramid[:4]]
    energies = blur(torch.cat([resize(high_pass, shape), *oriented[:-1]], 2), _ENERGY_BLUR_SIGMA * _LONG_SIDE)
    surprisal = _compute_marginal_surprisal(normalize_min_max(torch.cat(oriented, 2), _FEATURE_FLOOR)).mean(
        2, keepdim=True
    )
    return torch.cat(
        [energies / (energies.mean(SPATIAL_DIMS, keepdim=True) + _FEATURE_FLOOR), normalize_min_max(surprisal)], 2
    )


def _compute_color_surprisal(frames: Tensor) -> Tensor:
    """Return the surprisal of each RGB channel, and of the joint color at five blur levels."""
    blurred = torch.stack([blur(frames.detach(), sigma * _LONG_SIDE) for sigma in _COLOR_BLUR_SIGMAS], 2)
    red, green, blue = (blurred * _JOINT_BINS).floor().clamp(0, _JOINT_BINS - 1).unbind(3)
    joint = compute_surprisal((red * _JOINT_BINS + green) * _JOINT_BINS + blue, _JOINT_BINS**3)
    return normalize_min_max(torch.cat([_compute_marginal_surprisal(frames), joint], 2))


def _compute_marginal_surprisal(values: Tensor) -> Tensor:
    return compute_surprisal((_MARGINAL_BINS - 1) * values, _MARGINAL_BINS)


def _compute_position_features(like: Tensor, shape: Shape) -> Tensor:
    """Return the distances (2, h, w) from the middle row, which approximates the horizon, and from the centre."""
    y, x = ((get_pixel_centres(like, size) - 0.5) * size for size in shape)
    distance = torch.hypot(y[:, None], x)
    return torch.stack([(y.abs() / shape[0])[:, None].expand(shape), distance / distance.max().clamp_min(1)])
