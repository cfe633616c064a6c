"""Learned saliency of motion relative to the camera, at several time scales."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avsal_torch.features.window import FLOW_SIDE, Window, get_ema_duration
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.flow import warp
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import SPATIAL_DIMS, compute_magnitude
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.streams.learned import REACTION_TIME_S, ReactionTime

_LONG_SIDE = 40  # of the features, in pixels
_TIME_CONSTANTS_S = (0.08, 0.35, 1.2)  # of the moving averages, since gaze lags events
_CHANNEL_COUNT = 2 * len(_TIME_CONSTANTS_S)
_SPEED_UNIT = 0.01  # long sides per second
_CHANGE_UNIT = 0.005  # intensity change per frame
_THRESHOLD = 0.2  # in those units, above the frame's mean
_PEAK_EPSILON = 0.5  # added to a frame's peak before normalizing, so that weak motion is not amplified
_SURROUND_SIGMA, _MASK_SIGMA = 2.5, 1.0  # pixels


@dataclass(eq=False)
class MotionStream(Stream):
    """Predict saliency from speed and intensity change, after compensating camera motion. Maps are in 0..1.

    Args:
        reaction_s: How long the previous shot's features are held after a cut, in seconds, to model gaze latency.

    Example:
        >>> MotionStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    former_values: ClassVar = {"reaction_s": 0.0}

    reaction_s: ReactionTime = REACTION_TIME_S

    def __post_init__(self) -> None:
        super().__post_init__()
        self.head = nn.Sequential(
            nn.Conv2d(3 * _CHANNEL_COUNT, 8, 1), nn.SiLU(), nn.Conv2d(8, 1, 3, padding=1, padding_mode="replicate")
        )

    @property
    def reach(self) -> Reach:
        return Reach(get_ema_duration(_TIME_CONSTANTS_S) + self.reaction_s)

    def observe(self, window: Window) -> Tensor:
        intensity = window.intensity(FLOW_SIDE)
        previous = window.delayed((self, "frames"), intensity, 1)
        previous = warp(previous.flatten(0, 1)[:, None], window.camera.flatten(0, 1))
        change = (intensity - previous.view_as(intensity)).abs() * ~window.cuts[..., None, None]
        motion = torch.stack([compute_magnitude(window.object_motion, 2) / _SPEED_UNIT, change / _CHANGE_UNIT], 2)
        motion = resize(motion, window.shape(_LONG_SIDE))
        # Subtract the mean, because noise, flicker and errors in the camera motion affect the whole frame.
        motion = torch.log1p(F.relu(motion - motion.mean(SPATIAL_DIMS, keepdim=True) - _THRESHOLD))
        averages = window.recent(self, motion.flatten(2)[:, :, None], window.cuts[..., None], _TIME_CONSTANTS_S)
        features = averages.view(*window.valid.shape, _CHANNEL_COUNT, *motion.shape[-2:])
        return window.hold_after_cut(self, features, self.reaction_s)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        motion = evidence.flatten(0, 1)
        normalized = motion / (motion.amax(SPATIAL_DIMS, keepdim=True) + _PEAK_EPSILON)
        # The factors scale each input to about unit magnitude.
        inputs = torch.cat([motion / 2, 2 * normalized, 4 * blur(normalized, _SURROUND_SIGMA)], 1)
        saliency = torch.sigmoid(self.head(inputs) - 1)
        motion_mask = torch.tanh(3 * blur(motion.mean(1, keepdim=True), _MASK_SIGMA))
        return resize(saliency * motion_mask, shape).view(*evidence.shape[:2], *shape)
