"""Learned face saliency, which concentrates on the eyes and the mouth, and favours the speaking face."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from avsal_torch.features.faces.mouths import BROW_CHANGE, JAW, MOUTH_CHANGE, compute_mouth_motion
from avsal_torch.features.faces.mtcnn import CENTRE, FACE_FIELD_COUNT, LANDMARKS, SCORE, SIZE
from avsal_torch.features.window import Window
from avsal_torch.ops.gaussian import render_gaussians
from avsal_torch.ops.geometry import Shape
from avsal_torch.streams.base import Reach
from avsal_torch.streams.face import FaceMapStream
from avsal_torch.streams.learned import REACTION_TIME_S, ReactionTime

_TIME_CONSTANTS_S = (0.15, 0.5, 1.5)  # of the activities' moving averages, since gaze lags a change of speaker
_ACTIVITY_COUNT = 3 * len(_TIME_CONSTANTS_S)
_REFERENCE_FACE_HEIGHT = 0.1  # as a fraction of the long side
_CHANGE_SCALE, _JAW_SCALE = 0.1, 0.05  # of the log1p compression of the mouth motion
_PROFILE_NOSE_OFFSET = 0.1  # the squared offset of the nose from the eyes, in face widths, in a profile view
_NOVELTY_DURATION_S = 8  # A new face's novelty is exp(-age), which is negligible after this time.


@dataclass(eq=False)
class LearnedFaceStream(FaceMapStream):
    """Render Gaussians of learned position, size and weight on each face.

    It infers the speaker from mouth motion alone, so it needs no audio.

    Args:
        reaction_s: How long the previous shot's features are held after a cut, in seconds, to model gaze latency.

    Example:
        >>> LearnedFaceStream(max_faces=4).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    former_values: ClassVar = FaceMapStream.former_values | {"reaction_s": 0.0}

    reaction_s: ReactionTime = REACTION_TIME_S

    def __post_init__(self) -> None:
        super().__post_init__()
        self.head = _FaceHead()

    @property
    def reach(self) -> Reach:
        return Reach(_NOVELTY_DURATION_S + self.tracker.lookback_s + self.reaction_s)

    def observe(self, window: Window) -> Tensor:
        """Return each face's fields, activities and age (B, T, 2, K, 25): first held after cuts, then current."""
        faces, is_new, _ = self.tracker(window)
        rates = compute_mouth_motion(window, self.tracker)
        mouth, brow = (torch.log1p(rates[..., index] / _CHANGE_SCALE) for index in (MOUTH_CHANGE, BROW_CHANGE))
        jaw = torch.log1p(rates[..., JAW].abs() / _JAW_SCALE)
        activities = torch.stack([3 * (mouth - brow), jaw, brow / 2], -1)  # each scaled to about unit magnitude
        averages = window.recent(self, activities, is_new, _TIME_CONSTANTS_S).flatten(-2)
        features = torch.cat([faces, averages, window.get_time_since((self, "age"), is_new)[..., None]], -1)
        return torch.stack([window.hold_after_cut(self, features, self.reaction_s), features], 2)

    def get_tracks(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features[:, :, 1, :, :FACE_FIELD_COUNT], features[:, :, 1, :, -1] == 0

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        return self.head(evidence[:, :, 0], shape)


class _FaceHead(nn.Module):
    """Weights each face relative to the others, and renders it as one narrow and one wide Gaussian."""

    def __init__(self) -> None:
        super().__init__()
        # The activities, log size, x and y eccentricity, yaw, and detection uncertainty.
        face_feature_count = _ACTIVITY_COUNT + 5
        # Those, their differences from the mean face's, the log face count, the novelty, and whether the face is new.
        input_size = 2 * face_feature_count + 3
        self.linear = nn.Linear(input_size, 1)
        self.hidden = nn.Sequential(nn.Linear(input_size, 8), nn.Tanh(), nn.Linear(8, 1))
        nn.init.zeros_(self.linear.weight)
        # These have one row per Gaussian.
        self.placing = nn.Parameter(torch.zeros(2, 3))  # the logits of the eyes, nose and lips in its centre
        self.log_width = nn.Parameter(torch.tensor([[0.015, 0.02], [0.035, 0.045]]).log())  # its x and y sigmas
        self.growth = nn.Parameter(torch.full((2, 1), 0.6))  # the exponent of the face's size in those sigmas
        self.log_height = nn.Parameter(torch.tensor([0.0, -2.5]))  # the logit of its amplitude

    def forward(self, features: Tensor, shape: Shape) -> Tensor:
        faces, activities, age = features.split([FACE_FIELD_COUNT, _ACTIVITY_COUNT, 1], -1)
        is_present = faces[..., SCORE, None] > 0
        height, width = (size / max(shape) for size in shape)
        log_size = torch.log(faces[..., SIZE][..., 1:] * (height / _REFERENCE_FACE_HEIGHT) + 1e-3) * is_present
        landmarks = faces[..., LANDMARKS].unflatten(-1, (5, 2))
        eyes, nose, lips = landmarks[..., :2, :].mean(-2), landmarks[..., 2, :], landmarks[..., 3:, :].mean(-2)

        # The factors scale each feature to about unit magnitude.
        nose_offset = (nose - eyes)[..., :1] / (faces[..., SIZE][..., :1] + 1e-4)
        yaw = nose_offset.square().clamp_max(_PROFILE_NOSE_OFFSET) / _PROFILE_NOSE_OFFSET
        uncertainty = torch.log1p((1 - faces[..., SCORE, None]) * 100) / 3
        eccentricity = 4 * (faces[..., CENTRE] - 0.5).abs()
        absolute = torch.cat([activities, log_size, eccentricity, yaw, uncertainty], -1)
        face_count = is_present.sum(-2, keepdim=True).clamp_min(1).to(absolute)
        relative = absolute - (absolute * is_present).sum(-2, keepdim=True) / face_count
        inputs = torch.cat([absolute, relative, face_count.log().expand_as(age), torch.exp(-age), age == 0], -1)
        weights = torch.sigmoid(self.linear(inputs) + self.hidden(inputs) - 1) * is_present

        centres = self.placing.softmax(1) @ torch.stack([eyes, nose, lips], -2)
        x_sigmas, y_sigmas = torch.exp(self.log_width + self.growth * log_size[..., None]).unbind(-1)
        sigmas = torch.stack([x_sigmas / width, y_sigmas / height], -1)
        amplitudes = weights * self.log_height.softmax(0)
        return render_gaussians(centres.flatten(2, 3), sigmas.flatten(2, 3), amplitudes.flatten(2), shape)
