"""Motion analysis that streams share: optical flow, camera motion, cuts, and per-pixel motion features."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from avsal_torch.ops.filters import blur, blur_time, resize
from avsal_torch.ops.flow import Flow, estimate_camera_flow, estimate_dense_flow, warp
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import SPATIAL_DIMS, compute_magnitude, compute_temporal_mean

if TYPE_CHECKING:
    from avsal_torch.features.window import Window

MOTION_SIDE = 40  # the long side of the motion features, in pixels
SPEED, SPEED_CHANGE, ACCELERATION, VERTICAL_ACCELERATION = range(4)  # their channels

# A frame is a cut if its mean absolute change exceeds 0.05 + 2 * the largest change in the previous 3 frames.
_CUT_BASE_THRESHOLD, _CUT_HISTORY_FACTOR, _CUT_HISTORY_FRAMES = 0.05, 2, 3

_SPEED_BLUR_SIGMA = 0.02  # as a fraction of the long side
_SPEED_SMOOTHING_S = 0.12
# The motion mask saturates at a speed of 0.5 * the temporal mean of the frames' peak speeds + 0.005.
_SATURATION_FRACTION, _MIN_SATURATION_SPEED = 0.5, 0.005


class OpticalFlow(nn.Module):
    """Estimates the `Flow` between consecutive grayscale frames (B, T + 1, H, W) in 0..1."""

    def forward(self, frames: Tensor) -> Flow:
        return estimate_dense_flow(frames)


class CameraMotion(nn.Module):
    """Estimates the component (B, T, 2, H, W) of the backward flow that one affine motion explains."""

    def forward(self, flow: Flow) -> Tensor:
        return estimate_camera_flow(flow)


class CutDetector(nn.Module):
    """Detects shot cuts (B, T) in the last T of the downscaled frames (B, past + T, 3, h, w)."""

    history_length = _CUT_HISTORY_FRAMES + 1

    def forward(self, frames: Tensor) -> Tensor:
        changes = torch.diff(frames.detach(), dim=1).abs().mean((2, 3, 4))
        max_recent_change = changes[:, :-1].unfold(1, _CUT_HISTORY_FRAMES, 1).amax(-1)
        return changes[:, _CUT_HISTORY_FRAMES:] > _CUT_BASE_THRESHOLD + _CUT_HISTORY_FACTOR * max_recent_change


class MotionAnalyzer(nn.Module):
    """The container `model.sight`, which exposes the flow, camera motion and cut modules to forward hooks."""

    def __init__(self) -> None:
        super().__init__()
        self.flow, self.camera, self.cuts = OpticalFlow(), CameraMotion(), CutDetector()


def compute_motion_features(window: "Window") -> Tensor:
    """Compute each pixel's speed and acceleration relative to the camera. The result is cached per window.

    Args:
        window: The frames.

    Returns:
        (B, T, 4, h, w), with the channels `SPEED`, `SPEED_CHANGE`, `ACCELERATION` (its magnitude) and
        `VERTICAL_ACCELERATION` (positive downward). The last three are differences along each pixel's trajectory.
    """

    def compute() -> Tensor:
        shape = window.shape(MOTION_SIDE)
        velocity = resize(window.object_motion, shape)
        backward_flow = resize(window.flow.backward, shape) * (MOTION_SIDE / max(window.flow.backward.shape[-2:]))
        previous = window.delayed("velocity", velocity, 1)
        previous = warp(previous.flatten(0, 1), backward_flow.flatten(0, 1)).view_as(velocity)
        speed, acceleration = compute_magnitude(velocity, 2), velocity - previous
        is_defined = ~(window.cuts | window.delayed("previous_cuts", window.cuts, 1))[..., None, None, None]
        changes = [speed - compute_magnitude(previous, 2), compute_magnitude(acceleration, 2), acceleration[:, :, 1]]
        return torch.cat([speed[:, :, None], torch.stack(changes, 2) * is_defined], 2)

    return window.compute_once("motion_features", compute)


def compute_motion_mask(speed: Tensor, valid: Tensor, shots: Tensor, fps: float, shape: Shape) -> Tensor:
    """Compute a soft mask of the moving pixels of one analysis segment.

    Args:
        speed: (B, T, h, w).
        valid: (B, T): false on padding.
        shots: (B, T): each frame's shot index. Smoothing does not cross shots.
        fps: The frame rate.
        shape: The mask's height and width.

    Returns:
        (B, T, *shape), in 0..1.
    """
    speed = blur_time(blur(speed, _SPEED_BLUR_SIGMA * MOTION_SIDE, shape), _SPEED_SMOOTHING_S * fps, valid, shots)
    mean_peak_speed = compute_temporal_mean(speed.amax(SPATIAL_DIMS, keepdim=True), valid)
    return torch.tanh(speed / (_SATURATION_FRACTION * mean_peak_speed + _MIN_SATURATION_SPEED))
