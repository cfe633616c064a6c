"""Semantic saliency: a small head on the features of a pretrained backbone, which runs on keyframes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avsal_torch.features.keyframes import propagate_keyframe_state, run_on_keyframes
from avsal_torch.features.state import State
from avsal_torch.features.window import Window, get_ema_duration
from avsal_torch.ops.filters import blur, resize_images
from avsal_torch.ops.flow import resize_flow, warp
from avsal_torch.ops.geometry import Shape, get_spatial_shape
from avsal_torch.ops.normalization import SPATIAL_DIMS
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.streams.learned import REACTION_TIME_S, ReactionTime
from avsal_torch.streams.learned.backbones import IMAGENET_MEAN, IMAGENET_STD, Dino, MobileNet
from avsal_torch.utils.validation import Count, Pixels, Seconds

_LIVE_PHASE = 1 / 3  # of a keyframe interval, after face detection
_OUTPUT_BLUR_SIGMA = 0.5  # in the head's output pixels, whose edges would otherwise be visible
_DROPOUT = 0.2
_LOGIT_BIAS = -3  # Most pixels are not fixated, so an untrained map starts low.


class _AppearanceState(State):
    keyframe_features: Tensor | None = None  # (B, C, h, w): the latest keyframe's
    displacement: Tensor | None = None  # (B, 1, 2, h, w): from the previous frame back to that keyframe


@dataclass(eq=False)
class AppearanceStream(Stream):
    """Predict saliency from the features of a pretrained image backbone. Maps are in 0..1. It needs trained weights.

    Args:
        backbone: "mobilenet" is stored with the model's weights, and "dinov2" is downloaded from the model hub.
        side: Long side of the backbone's input, in pixels.
        key_interval_s: Time between two runs of the backbone, in seconds. Optical flow warps its features in between.
        components: Number of principal components of the backbone's features that are kept. Fewer make caches smaller.
        fade_s: Time constant of the moving average that blends successive keyframes' features, in seconds.
        reaction_s: How long the previous shot's features are held after a cut, in seconds, to model gaze latency.

    Example:
        >>> AppearanceStream(side=64).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    fixed_settings = ("backbone", "components")
    former_values: ClassVar = {"fade_s": 0.1, "reaction_s": 0.0}

    backbone: Literal["mobilenet", "dinov2"] = "mobilenet"
    side: Pixels = 320
    key_interval_s: Seconds = 0.5
    components: Count = 96
    fade_s: Seconds = 0.25
    reaction_s: ReactionTime = REACTION_TIME_S

    def __post_init__(self) -> None:
        super().__post_init__()
        self.network = MobileNet() if self.backbone == "mobilenet" else Dino()
        self.is_heavy = self.backbone == "dinov2"  # type: ignore[misc]
        self.projection = nn.Conv2d(self.network.out_channels, self.components, 1)
        self.head = _AppearanceHead(self.components)

    @property
    def reach(self) -> Reach:
        return Reach(self.key_interval_s + get_ema_duration([self.fade_s]) + self.reaction_s)

    def observe(self, window: Window) -> Tensor:
        def extract_features(frames: Tensor) -> Tensor:
            return self.projection(self._run_backbone(window, frames))

        is_keyframe, new_features = run_on_keyframes(window, self, self.key_interval_s, extract_features, _LIVE_PHASE)
        state = window.get_state(self, _AppearanceState)
        # Row b of the table is clip b's last keyframe before this window. This window's keyframes follow.
        table = torch.cat([part for part in (state.keyframe_features, new_features) if part is not None])
        stored_count = 0 if state.keyframe_features is None else len(is_keyframe)
        new_rows = is_keyframe.flatten().cumsum(0).view_as(is_keyframe) + stored_count - 1
        stored_rows = torch.arange(len(is_keyframe), device=is_keyframe.device)[:, None]
        features = table[new_rows.where(is_keyframe.cumsum(1) > 0, stored_rows)]
        state.keyframe_features = features[:, -1]
        features = self._warp_features(window, state, features, is_keyframe)
        smoothed = window.recent(self, features.flatten(2)[:, :, None], window.cuts[..., None], [self.fade_s])
        return window.hold_after_cut(self, smoothed.view(features.shape), self.reaction_s)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        return blur(self.head(evidence.flatten(0, 1)), _OUTPUT_BLUR_SIGMA, shape).view(*evidence.shape[:2], *shape)

    @torch.no_grad()
    def prepare(self, windows: Iterable[Window]) -> None:
        """Initialize the stream for training from scratch: load the backbone's weights, and fit the projection by PCA.

        Args:
            windows: Samples of the training data. Only the first frame of each clip is used.
        """
        self.network.load_pretrained_weights()
        features = (self._run_backbone(window, window.video[:, 0]) for window in windows)
        samples = torch.cat([batch.movedim(1, -1).flatten(0, 2) for batch in features]).cpu().double()
        mean, std = samples.mean(0), samples.std(0) + 1e-6
        variances, axes = torch.linalg.eigh(torch.corrcoef(samples.T))
        variances, axes = variances[-self.components :], axes[:, -self.components :]
        weight = (axes / std[:, None] / variances.sqrt()).T
        self.projection.load_state_dict({"weight": weight[..., None, None], "bias": -weight @ mean})

    def _warp_features(self, window: Window, state: _AppearanceState, features: Tensor, is_keyframe: Tensor) -> Tensor:
        """Warp `features` (B, T, C, h, w) from each frame's latest keyframe to that frame."""
        flow = resize_flow(window.flow.backward, get_spatial_shape(features))

        def compose_flow(previous: Tensor) -> Tensor:
            return flow + warp(previous.flatten(0, 1), flow.flatten(0, 1)).view_as(flow)

        zeros = torch.zeros_like(flow)
        initial = zeros[:, :1] if state.displacement is None else state.displacement
        displacement = propagate_keyframe_state(window, self.key_interval_s, is_keyframe, zeros, initial, compose_flow)
        state.displacement = displacement[:, -1:]
        return warp(features.flatten(0, 1), displacement.flatten(0, 1)).view_as(features)

    def _run_backbone(self, window: Window, frames: Tensor) -> Tensor:
        divisor = self.network.size_divisor
        height, width = (max(1, round(size / divisor)) * divisor for size in window.shape(self.side))
        channels = window.to_float(resize_images(frames, (height, width))).unbind(1)
        normalized = [(x - mean) / std for x, mean, std in zip(channels, IMAGENET_MEAN, IMAGENET_STD, strict=True)]
        # These networks tolerate half precision, which is faster only on a GPU.
        with torch.autocast("cuda", torch.float16, enabled=frames.is_cuda and not torch.is_grad_enabled()):
            return self.network(torch.stack(normalized, 1)).to(window.dtype)


class _AppearanceHead(nn.Module):
    """Maps features (N, C, h, w) to saliency (N, 1, 2 h, 2 w) in 0..1."""

    def __init__(self, in_channels: int, hidden_channels: int = 24) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(in_channels, hidden_channels, 1)
        self.context = nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, padding_mode="replicate")
        self.competition = nn.Conv2d(hidden_channels, hidden_channels, 1, bias=False)  # global context
        self.out = nn.Conv2d(hidden_channels, 4, 1)

    def forward(self, features: Tensor) -> Tensor:
        reduced = F.silu(self.narrow(F.dropout(features, _DROPOUT, self.training)))
        hidden = F.silu(reduced + self.context(reduced) + self.competition(reduced.mean(SPATIAL_DIMS, keepdim=True)))
        return torch.sigmoid(F.pixel_shuffle(self.out(hidden), 2) + _LOGIT_BIAS)
