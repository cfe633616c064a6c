"""The paper's audio stream: the moving regions that kernel CCA correlates with the audio."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from avsal_torch.features.audio import MFCC, MelSpectrum
from avsal_torch.features.overlap_add import run_overlap_add
from avsal_torch.features.window import FLOW_SIDE, Window
from avsal_torch.ops.cepstrum import MEL_BANDS, compute_audibility
from avsal_torch.ops.filters import blur, blur_time, resize
from avsal_torch.ops.kcca import KernelCCA
from avsal_torch.ops.normalization import (
    SPATIAL_DIMS,
    compute_magnitude,
    compute_temporal_mean,
    standardize_series,
    subtract_temporal_mean,
)
from avsal_torch.ops.segmentation import compute_region_means, segment_video
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.utils.devices import to_float64
from avsal_torch.utils.validation import Count, Fraction, Positive, Seconds, make_interval

_LONG_SIDE = 40  # of the segmented frames, in pixels
_SPEED_NOISE_FLOOR = 0.005  # long sides per second


@dataclass(eq=False)
class KccaStream(Stream):
    """Highlight the moving regions whose motion correlates with the audio (Eq. 11-18). Maps are in 0..1.

    Args:
        span_s: Duration of an analysis segment, in seconds. Segments overlap by half.
        regions: Approximate number of regions into which each segment's pixels are clustered, by color and position.
        candidates: Number of regions whose speed, and whose acceleration, are analysed: m1 and m2 of Eq. 13.
        cepstra: Number of MFCCs: N / 2 of Eq. 14.
        kernel_width: Sigma of Eq. 15, in units of the typical distance between two frames' features.
        eta: Ridge regularization of Eq. 18, per frame of a segment.
        pairs: Number of canonical pairs that score the regions.
        contrast: Exponent of the regions' scores. A larger value favours the best region.
        blur: Sigma of the maps' spatial blur, as a fraction of the long side.
        smoothing_s: Sigma of the maps' temporal blur, in seconds.

    Example:
        >>> clip = Window.of(torch.rand(1, 4, 3, 90, 160), torch.rand(1, 2, 2560))
        >>> KccaStream(regions=12).maps(clip, (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    listens = True

    span_s: Seconds = 10.0
    regions: Count = 24
    candidates: Count = 5
    cepstra: Annotated[int, make_interval(1, MEL_BANDS)] = 10
    kernel_width: Positive = 1.0
    eta: Positive = 0.2
    pairs: Count = 3
    contrast: Annotated[float, make_interval(1, 16)] = 3.0
    blur: Fraction = 0.03
    smoothing_s: Seconds = 0.12

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spectrum, self.mfcc, self.kcca = MelSpectrum(), MFCC(), KernelCCA()

    @property
    def reach(self) -> Reach:
        return Reach(self.span_s, self.span_s)

    def observe(self, window: Window) -> Tensor | None:
        shape = window.shape(_LONG_SIDE)
        if window.sound is None:
            return window.valid.new_zeros(*window.valid.shape, *shape, dtype=window.dtype)
        forward_flow, backward_flow = (resize(flow, shape) * (window.fps / FLOW_SIDE) for flow in window.flow[:2])
        return run_overlap_add(
            window,
            self,
            self._analyse_segments,
            self.span_s,
            frames=window.frames(_LONG_SIDE),
            incoming_flow=forward_flow,
            backward_flow=backward_flow,
            power=self.spectrum(window.sound, window.sample_rate),
        )

    def _analyse_segments(
        self, frames: Tensor, incoming_flow: Tensor, backward_flow: Tensor, power: Tensor, valid: Tensor, fps: float
    ) -> Tensor:
        motion = _compute_speed_and_acceleration(incoming_flow, backward_flow, valid)
        membership = segment_video(frames, valid, self.regions)
        scores = self._score_regions(compute_region_means(motion, membership), power, valid)
        correlation = (scores[:, None, None] @ membership).view_as(motion[:, :, 0])
        maps = blur(correlation * motion[:, :, 0], self.blur * _LONG_SIDE)
        maps = blur_time(maps, self.smoothing_s * fps, valid)
        # Normalizing by each frame's own peak would amplify unrelated motion while the source is at rest.
        peaks = maps.amax(SPATIAL_DIMS, keepdim=True)
        maps = maps / torch.maximum(peaks, compute_temporal_mean(peaks, valid)).clamp_min(_SPEED_NOISE_FLOOR)
        return maps * compute_audibility(power, valid, fps)[..., None, None]

    def _score_regions(self, motion: Tensor, power: Tensor, valid: Tensor) -> Tensor:
        """Return how strongly `motion` (B, T, 2, regions) correlates with the audio: (B, regions), in 0..1."""
        dtype, device = motion.dtype, motion.device
        motion, power = to_float64(motion), to_float64(power)
        series, valid = motion.flatten(2), valid.to(motion.device)
        variance = subtract_temporal_mean(series, valid).square().sum(1).view_as(motion[:, 0])
        candidate_indices = variance.topk(min(self.candidates, motion.shape[-1])).indices
        series = standardize_series(series, valid, _SPEED_NOISE_FLOOR / 10)
        visual = series.view_as(motion).take_along_dim(candidate_indices[:, None], -1).flatten(2)  # Eq. 13
        audio = self.mfcc(power, valid, self.cepstra)
        canonical = self.kcca(visual, audio, valid, self.kernel_width, self.eta, self.pairs)
        # Use the audio variates. The visual ones are functions of `series`, and correlate with it for any audio.
        variates = standardize_series(canonical.second, valid, 1e-4)
        correlations = compute_temporal_mean(series[..., None] * variates[:, :, None], valid)[:, 0]
        strength = (compute_magnitude(correlations[None], 0) * canonical.correlation[:, None]).mean(-1)
        scores = strength.view_as(variance).amax(1)
        return ((scores / (scores.amax(1, keepdim=True) + 1e-4)) ** self.contrast).to(dtype).to(device)


def _compute_speed_and_acceleration(incoming_flow: Tensor, backward_flow: Tensor, valid: Tensor) -> Tensor:
    """Return the magnitudes (B, T, 2, h, w) of Eq. 11 and 12.

    A frame's forward flow is the next frame's `incoming_flow`. The velocity is taken as constant at either end.
    """
    has_next = valid.roll(-1, 1)
    has_next[:, -1] = False
    forward_flow = torch.where(has_next[..., None, None, None], incoming_flow.roll(-1, 1), -backward_flow)
    backward_flow = torch.cat([-forward_flow[:, :1], backward_flow[:, 1:]], 1)
    return compute_magnitude(torch.stack([forward_flow, forward_flow + backward_flow], 2), 3)
