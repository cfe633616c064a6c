"""Audio saliency without learned weights, from the correlation of mouth and object motion with the audio."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.features.audio import VOWEL_BANDS, compute_loudness_change
from avsal_torch.features.faces.mouths import DARKENING, DARKENING_NOISE_FLOOR, JAW, JAW_NOISE_FLOOR
from avsal_torch.features.faces.mtcnn import SCORE
from avsal_torch.features.motion import ACCELERATION, MOTION_SIDE, SPEED, SPEED_CHANGE, compute_motion_mask
from avsal_torch.ops.cepstrum import compute_audibility
from avsal_torch.ops.cross_correlation import measure_synchrony, soft_clip
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.geometry import Shape, get_spatial_shape, scale_to_long_side
from avsal_torch.streams.audio.base import MAP_SIDE, AudioSourceStream, render_faces
from avsal_torch.utils.validation import make_interval

_TEMPERATURE = 0.22  # of the sigmoid that thresholds a z-score

_DARKENING_WEIGHT = 0.5  # in the mouth's opening rate, relative to the jaw's velocity
_LOCAL_Z_WEIGHT = 1.5  # in a face's logit for one frame
# A second speaker is tested only at the known lag, where a chance match is less likely, so its threshold is lower.
_SECOND_SPEAKER_THRESHOLD, _SECOND_SPEAKER_TEMPERATURE = 1.8, 0.3
_EMPTY_ROW_LOGIT = -30

_GRID_SIDE = 20  # cells along the long side
_POOLING_SIGMAS = (0.04, 0.1)  # as fractions of the long side: the scales of an object and of its trajectory
_OBJECT_MARGIN = 1.6  # added to the threshold for multiple comparisons, since cells far outnumber faces
_MOTION_NOISE_FLOOR = 2e-4
_PEAK_FRACTION = 0.7  # Cells with this fraction of the best cell's z-score also count as the source.


@dataclass(eq=False)
class SynchronyStream(AudioSourceStream):
    """Highlight the faces and objects that move in synchrony with the audio. Maps are in 0..1, and mostly 0.

    Args:
        threshold: Minimum z-score of the audio-visual correlation that some face must reach within a segment.

    Example:
        >>> from avsal_torch.streams import Window
        >>> clip = Window.of(torch.rand(1, 4, 3, 90, 160), torch.rand(1, 2, 2560))
        >>> SynchronyStream(threshold=2).maps(clip, (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    threshold: Annotated[float, make_interval(0, 50)] = 2.8

    def _analyse_segments(
        self, power: Tensor, cuts: Tensor, faces: Tensor, mouths: Tensor, motion: Tensor, valid: Tensor, fps: float
    ) -> Tensor:
        shots, shape = cuts.cumsum(1), scale_to_long_side(get_spatial_shape(motion), MAP_SIDE)
        vowel_change = compute_loudness_change(power[..., VOWEL_BANDS], valid)
        speaker_maps = self._localize_speakers(faces, mouths, vowel_change, valid, shots, fps, shape)
        object_maps = self._localize_objects(motion, compute_loudness_change(power, valid), valid, shots, fps, shape)
        maps = torch.maximum(speaker_maps, object_maps).clamp_max(1)
        return maps * compute_audibility(power, valid, fps)[..., None, None]

    def _localize_speakers(
        self, faces: Tensor, mouths: Tensor, audio: Tensor, valid: Tensor, shots: Tensor, fps: float, shape: Shape
    ) -> Tensor:
        jaw = soft_clip(mouths[..., JAW], valid, JAW_NOISE_FLOOR)
        opening = jaw + _DARKENING_WEIGHT * soft_clip(mouths[..., DARKENING], valid, DARKENING_NOISE_FLOOR)
        synchrony = measure_synchrony(opening, audio, valid, shots, fps, self.max_lag_s)
        log_priors = F.logsigmoid((synchrony.z_scores - _SECOND_SPEAKER_THRESHOLD) / _SECOND_SPEAKER_TEMPERATURE)
        logits = (
            _LOCAL_Z_WEIGHT * synchrony.local_z_scores
            + log_priors[:, None]
            + _EMPTY_ROW_LOGIT * (faces[..., SCORE] == 0)
        )
        probabilities = F.pad(logits, (0, 1)).softmax(-1)[..., :-1]  # The padded logit stands for no speaker.
        gate = torch.sigmoid((synchrony.max_z_score - self.threshold) / _TEMPERATURE)[:, None, None]
        return render_faces(faces, probabilities * gate, shape)

    def _localize_objects(
        self, motion: Tensor, audio: Tensor, valid: Tensor, shots: Tensor, fps: float, shape: Shape
    ) -> Tensor:
        grid_shape = scale_to_long_side(shape, _GRID_SIDE)
        accelerations = motion[:, :, SPEED_CHANGE : ACCELERATION + 1]
        cells = torch.stack([blur(accelerations, sigma * MOTION_SIDE, grid_shape) for sigma in _POOLING_SIGMAS], 3)
        series = soft_clip(cells.flatten(2), valid, _MOTION_NOISE_FLOOR)
        synchrony = measure_synchrony(series, audio, valid, shots, fps, self.max_lag_s)
        cell_threshold = (_PEAK_FRACTION * synchrony.max_z_score).clamp_min(self.threshold)[:, None]
        segment_scores = torch.sigmoid((synchrony.z_scores - cell_threshold) / (3 * _TEMPERATURE))[:, None]
        frame_scores = torch.sigmoid(2 * synchrony.local_z_scores - 1)
        gate = torch.sigmoid((synchrony.max_z_score - self.threshold - _OBJECT_MARGIN) / _TEMPERATURE)[
            :, None, None, None
        ]
        scores = (segment_scores * frame_scores).unflatten(2, (-1, *grid_shape)).amax(2) * gate
        return resize(scores, shape) * compute_motion_mask(motion[:, :, SPEED], valid, shots, fps, shape)
