"""Face tracking: detection on keyframes, and optical flow between them."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avsal_torch.features.faces.crops import crop_boxes
from avsal_torch.features.faces.mtcnn import (
    CENTRE,
    FACE_FIELD_COUNT,
    MTCNN,
    ONET_CROP_SIZE,
    SCORE,
    SCORE_THRESHOLD,
    SIZE,
)
from avsal_torch.features.faces.track_lifecycle import (
    IS_MISSED,
    LOW_SCORE_THRESHOLD,
    LOW_SCORE_TTL_COST,
    MAX_MATCH_DISTANCE,
    TRACK_FIELD_COUNT,
    clamp_track_displacement,
    compute_distances,
    compute_occlusion_tolerant_distances,
    create_tracks,
    reject_unconfirmed_detections,
    translate_tracks,
    update_tracks,
)
from avsal_torch.features.keyframes import propagate_keyframe_state, run_on_keyframes
from avsal_torch.features.state import State
from avsal_torch.features.window import Window
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.ops.tensor_cache import get_constant_vector

_CONFIRMATION_CROP_SCALE = 1.1  # relative to the long side of a face's box


class Tracks(NamedTuple):
    """The faces of a window, in K rows. A face keeps its row for as long as it is tracked."""

    faces: Tensor  # (B, T, K, 15), with the fields of `mtcnn`; empty rows are zero
    is_new: Tensor  # (B, T, K): the row does not continue a track of the previous frame
    is_keyframe: Tensor  # (B, T): the detector ran, so the boxes may jump


class _TrackerState(State):
    tracks: Tensor | None = None  # (B, 1, K, TRACK_FIELD_COUNT): the previous frame's
    rows: Tensor | None = None  # (B, 1, K): the row of `tracks` that each output row holds


class FaceTracker(nn.Module):
    """Detects faces on keyframes, and moves them with the optical flow in between.

    The arguments are the settings of `streams.face.FaceTrackingStream`.
    """

    def __init__(
        self, min_face: float, max_faces: int, pyramid_step: float, key_interval_s: float, hold_s: float
    ) -> None:
        super().__init__()
        self.cascade = MTCNN(min_face, max_faces, pyramid_step)
        self.key_interval_s, self.max_misses = key_interval_s, math.ceil(hold_s / key_interval_s)
        self.key = f"faces({min_face},{max_faces},{pyramid_step},{key_interval_s},{hold_s})"

    @property
    def lookback_s(self) -> float:
        """The lookback, in seconds: the age of the oldest keyframe that a frame's tracks can depend on."""
        return (1 + self.max_misses / LOW_SCORE_TTL_COST) * self.key_interval_s

    def forward(self, window: Window) -> Tracks:
        """Return the tracks of `window`. Trackers with equal settings share one cached result."""
        return window.compute_once(self.key, lambda: self._track_faces(window))

    def _track_faces(self, window: Window) -> Tracks:
        min_score = LOW_SCORE_THRESHOLD if self.max_misses else SCORE_THRESHOLD
        is_keyframe, keyframe_detections = run_on_keyframes(
            window, self.key, self.key_interval_s, lambda frames: self.cascade(window.to_float(frames), min_score)
        )
        batch_size, row_count = len(is_keyframe), self.cascade.max_faces
        detections = is_keyframe.new_zeros(*is_keyframe.shape, row_count, FACE_FIELD_COUNT, dtype=window.dtype)
        if keyframe_detections is not None:
            detections = detections.masked_scatter(is_keyframe[..., None, None], keyframe_detections)

        state = window.get_state(self.key, _TrackerState)
        initial_tracks, initial_rows = state.tracks, state.rows
        if initial_tracks is None or initial_rows is None:
            initial_tracks = detections.new_zeros(batch_size, 1, row_count, TRACK_FIELD_COUNT)
            initial_rows = torch.arange(row_count, device=detections.device).expand(batch_size, 1, -1)
        if self.max_misses:
            keyframe_count = 0 if keyframe_detections is None else len(keyframe_detections)
            tracks = self._propagate_across_misses(window, is_keyframe, detections, initial_tracks, keyframe_count)
        else:
            detected = create_tracks(detections, detections[..., SIZE], 0)
            tracks = self._propagate_tracks(window, is_keyframe, detected, initial_tracks)

        # Each keyframe reorders the tracks. Match consecutive frames, so that a face keeps its output row.
        metric = compute_occlusion_tolerant_distances if self.max_misses else compute_distances
        previous = _delay_tracks(tracks, initial_tracks)
        distances = metric(previous, tracks).masked_fill(window.cuts[..., None, None], torch.inf)
        next_rows, is_continued = _match_rows(previous, tracks, distances)
        rows = _compose_permutations(torch.cat([initial_rows, next_rows], 1))
        state.tracks, state.rows = tracks[:, -1:], rows[:, -1:]
        faces = clamp_track_displacement(tracks, tracks[..., IS_MISSED, None])[..., :FACE_FIELD_COUNT]
        return Tracks(faces.take_along_dim(rows[:, 1:, :, None], 2), ~is_continued.gather(2, rows[:, :-1]), is_keyframe)

    def _propagate_tracks(self, window: Window, is_known: Tensor, known: Tensor, initial_tracks: Tensor) -> Tensor:
        """Return every frame's tracks: `known` where `is_known` (B, T), and else moved from the previous frame."""
        step = partial(_move_with_flow, flow=window.flow.forward)
        return propagate_keyframe_state(window, self.key_interval_s, is_known, known, initial_tracks, step)

    def _propagate_across_misses(
        self, window: Window, is_keyframe: Tensor, detections: Tensor, initial_tracks: Tensor, keyframe_count: int
    ) -> Tensor:
        """Return every frame's tracks. Each iteration updates all keyframes, and extends missed tracks by one."""
        speeds = _sample_flow(detections, window.flow.forward).abs() * (self.key_interval_s * window.fps)
        detected = create_tracks(detections, speeds, self.max_misses)
        is_unconfirmed = self._find_unconfirmed(window, detected)
        is_known = is_keyframe | window.delayed((self.key, "is_keyframe"), is_keyframe, 1)

        def predict_tracks(tracks: Tensor) -> Tensor:
            moved = _move_with_flow(_delay_tracks(tracks, initial_tracks), window.flow.forward)
            return reject_unconfirmed_detections(moved, is_unconfirmed[..., None])

        keyframe_indices = is_keyframe.flatten().argsort(descending=True, stable=True)[:keyframe_count]
        detected_on_keyframes, zeros = (
            detected.flatten(0, 1)[keyframe_indices],
            torch.zeros_like(detected).flatten(0, 1),
        )
        tracks, known = torch.zeros_like(detected), None
        for _ in range(1 + min(round(self.max_misses / LOW_SCORE_TTL_COST), keyframe_count, is_keyframe.shape[1] - 1)):
            predicted = predict_tracks(tracks) * ~window.cuts[..., None, None]
            updated = update_tracks(predicted.flatten(0, 1)[keyframe_indices], detected_on_keyframes)
            last_known, known = known, zeros.index_copy(0, keyframe_indices, updated).view_as(detected)
            known = known.where(is_keyframe[..., None, None], predict_tracks(known)) * is_known[..., None, None]
            # On a GPU, testing for convergence would force a synchronization.
            if last_known is not None and known.is_cpu and torch.equal(known, last_known):
                break
            tracks = self._propagate_tracks(window, is_known, known, initial_tracks)
        return tracks

    @torch.no_grad()
    def _find_unconfirmed(self, window: Window, detected: Tensor) -> Tensor:
        """Return which of the previous frame's detections (B, T, K) O-Net rejects in the current frame."""
        previous = window.delayed((self.key, "detected"), detected, 1) * ~window.is_first[:, None, None]
        needs_confirmation = (previous[..., SCORE] > SCORE_THRESHOLD) & window.valid[..., None]
        indices = needs_confirmation.nonzero(as_tuple=True)
        if not len(indices[0]):
            return needs_confirmation
        tracks = _move_with_flow(previous, window.flow.forward)[indices]
        frame_size = get_constant_vector(tracks, *reversed(get_spatial_shape(window.video)))
        sizes = _CONFIRMATION_CROP_SCALE * (tracks[:, SIZE] * frame_size).amax(1, keepdim=True) / frame_size
        crops = crop_boxes(window, indices[:2], tracks[:, CENTRE], sizes, ONET_CROP_SIZE, slice(3))
        return needs_confirmation.index_put(indices, self.cascade.score_crops(crops) < SCORE_THRESHOLD)


def _delay_tracks(tracks: Tensor, initial_tracks: Tensor) -> Tensor:
    return torch.cat([initial_tracks, tracks[:, :-1]], 1)


def _match_rows(previous: Tensor, current: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of `current` that replaces each row (B, T, K) of `previous`, and whether it is the same face."""
    was_present, is_present = previous[..., SCORE] > 0, current[..., SCORE] > 0
    min_distance, nearest = distances.min(-1)
    rows = torch.arange(current.shape[2], device=current.device)
    is_continued = (min_distance < MAX_MATCH_DISTANCE**2) & (distances.argmin(-2).gather(-1, nearest) == rows)
    is_matched = (is_continued[..., None] & (nearest[..., None] == rows)).any(-2)
    # Unmatched rows are paired in sorted order, which assigns new faces to empty rows first.
    previous_order = (2 * is_continued + was_present).argsort(dim=-1, stable=True)
    current_order = (2 * is_matched + ~is_present).argsort(dim=-1, stable=True)
    paired = torch.empty_like(previous_order).scatter(-1, previous_order, current_order)
    return nearest.where(is_continued, paired), is_continued


def _compose_permutations(permutations: Tensor) -> Tensor:
    """Return the cumulative composition of `permutations` (B, T, K), by a parallel scan of log T steps."""
    for power in range((permutations.shape[1] - 1).bit_length()):
        step = 1 << power
        composed = permutations[:, step:].gather(2, permutations[:, :-step])
        permutations = torch.cat([permutations[:, :step], composed], 1)
    return permutations


def _move_with_flow(tracks: Tensor, flow: Tensor) -> Tensor:
    """Translate `tracks` (B, T, K, TRACK_FIELD_COUNT) by `flow` (B, T, 2, h, w)."""
    return translate_tracks(tracks, _sample_flow(tracks, flow))


def _sample_flow(faces: Tensor, flow: Tensor) -> Tensor:
    """Return the flow (B, T, K, 2) at the centres of `faces`, in normalized coordinates."""
    grid = faces[..., CENTRE].flatten(0, 1)[:, None] * 2 - 1
    sampled = F.grid_sample(flow.flatten(0, 1), grid, padding_mode="border", align_corners=False)
    return sampled.view(*flow.shape[:3], -1).mT / get_constant_vector(flow, *reversed(get_spatial_shape(flow)))
