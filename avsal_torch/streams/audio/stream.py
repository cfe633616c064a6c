"""The audio stream of the `default` preset."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from avsal_torch.features.faces.mtcnn import SCORE
from avsal_torch.features.motion import MOTION_SIDE, SPEED, compute_motion_mask
from avsal_torch.features.window import THUMBNAIL_SIDE, Window
from avsal_torch.ops.cepstrum import compute_audibility
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import get_spatial_shape, scale_to_long_side
from avsal_torch.streams.audio.active_speaker import detect_active_speaker
from avsal_torch.streams.audio.base import MAP_SIDE, AudioSourceStream, render_faces
from avsal_torch.streams.audio.lip_sync import LipSyncNet
from avsal_torch.streams.audio.source_localization import localize_sound_source

LIP_SYNC_WEIGHTS_PATH = Path(__file__).parents[2] / "weights" / "lips_and_voice.safetensors"


@dataclass(eq=False)
class AudioStream(AudioSourceStream):
    """Estimate the probability that each face is the active speaker, or that a moving object is the audio source.

    Its lip-sync network is pretrained, so it can be added to any model. The settings are those of `AudioSourceStream`.

    Example:
        >>> clip = Window.of(torch.rand(1, 4, 3, 90, 160), torch.rand(1, 2, 2560))
        >>> AudioStream(span_s=6).maps(clip, (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    comes_trained = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lips_and_voice = LipSyncNet()
        self.lips_and_voice.load_state_dict(safetensors.torch.load_file(LIP_SYNC_WEIGHTS_PATH))

    def _extract_visual_features(self, window: Window) -> dict[str, Tensor]:
        change = window.prepend_history((self, "intensity"), window.intensity(THUMBNAIL_SIDE), 1).diff(dim=1).abs()
        change = resize(change, window.shape(MOTION_SIDE)) * ~window.cuts[..., None, None]
        return super()._extract_visual_features(window) | {"intensity_change": change}

    def _analyse_segments(
        self,
        power: Tensor,
        cuts: Tensor,
        faces: Tensor,
        mouths: Tensor,
        motion: Tensor,
        intensity_change: Tensor,
        valid: Tensor,
        fps: float,
    ) -> Tensor:
        shape = scale_to_long_side(get_spatial_shape(motion), MAP_SIDE)
        is_visible = faces[..., SCORE] > 0
        # Drop the rows that are always empty, because the HMM's cost is cubic in the number of rows.
        rows = is_visible.flatten(0, 1).any(0).nonzero()[:, 0]
        rows = rows if len(rows) else rows.new_zeros(1)
        faces, mouths, is_visible = (series.index_select(2, rows) for series in (faces, mouths, is_visible))
        speaking = detect_active_speaker(
            self.lips_and_voice, mouths, is_visible, power, valid, cuts, fps, self.max_lag_s
        )
        speaker_maps = render_faces(faces, speaking, shape)

        source_map = resize(localize_sound_source(motion, intensity_change, power, valid, fps, self.max_lag_s), shape)
        object_maps = source_map[:, None] * compute_motion_mask(motion[:, :, SPEED], valid, cuts.cumsum(1), fps, shape)
        no_speaker_probability = (1 - speaking.sum(-1)).clamp_min(0)[..., None, None]
        maps = (speaker_maps + no_speaker_probability * object_maps).clamp_max(1)
        return maps * compute_audibility(power, valid, fps)[..., None, None]
