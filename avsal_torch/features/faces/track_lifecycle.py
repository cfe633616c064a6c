"""How face tracks start, outlive missed detections, and end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.features.faces.mtcnn import CENTRE, FACE_FIELD_COUNT, SCORE, SCORE_THRESHOLD, SIZE
from avsal_torch.ops.tensor_cache import cache_tensor

# A track is a face's row, followed by these fields.
TTL = FACE_FIELD_COUNT  # time to live: the number of keyframes on which it may still be missed; negative once ended
INHERITED_TTL = TTL + 1  # the time to live that it has if its latest detection is rejected
IS_MISSED = TTL + 2  # It was not detected on the latest keyframe.
LAST_POSITION = slice(TTL + 3, TTL + 5)  # its centre on the latest keyframe
MAX_DISPLACEMENT = slice(TTL + 5, TTL + 7)  # from `LAST_POSITION`, while it is missed
TRACK_FIELD_COUNT = TTL + 7

LOW_SCORE_THRESHOLD = 0.2  # A detection between this and `SCORE_THRESHOLD` can continue a track, but not start one.
LOW_SCORE_TTL_COST = 0.5  # A miss costs 1.
MAX_MATCH_DISTANCE = 0.7  # between a track and its detection, in box sizes

_ZERO_TTL_SCORE, _FULL_TTL_SCORE = 0.8, 0.97  # A detection's time to live rises linearly between these scores.
_SCORE_DECAY = 0.92  # per miss
# Maximum displacement of a missed track = 0.15 * box size + 2 * displacement per keyframe interval.
_DISPLACEMENT_PER_SIZE, _DISPLACEMENT_PER_SPEED = 0.15, 2


def compute_distances(previous: Tensor, current: Tensor, position: slice = CENTRE) -> Tensor:
    """Compute the squared distances between all pairs of tracks, in box sizes of `previous`.

    Args:
        previous: (..., K, fields).
        current: (..., K, fields).
        position: The fields to compare.

    Returns:
        (..., K, K), with `previous` along the rows. Pairs with an empty row are infinite.
    """
    # The arithmetic vectorizes only if the tracks of `current` are the innermost dimension.
    rows, columns = previous.detach().mT.contiguous()[..., None], current.detach().mT.contiguous()[..., None, :]
    offsets = (rows[..., position, :, :] - columns[..., position, :, :]) / (rows[..., SIZE, :, :] + 1e-6)
    are_present = (rows[..., SCORE, :, :] > 0) & (columns[..., SCORE, :, :] > 0)
    return offsets.square().sum(-3).where(are_present, torch.inf)


def compute_occlusion_tolerant_distances(previous: Tensor, current: Tensor) -> Tensor:
    """Return the minimum of `compute_distances` in either track's box size, and between their `LAST_POSITION`s.

    A partly occluded face is detected with too small a box, and the occluder's flow displaces its track.
    """
    symmetric = compute_distances(previous, current).minimum(compute_distances(current, previous).mT)
    return symmetric.minimum(compute_distances(previous, current, LAST_POSITION))


def create_tracks(detections: Tensor, speeds: Tensor, max_misses: int) -> Tensor:
    """Convert detections to tracks. Low-score detections and empty rows get a time to live of -1.

    Args:
        detections: (..., 15).
        speeds: (..., 2): the absolute displacement per keyframe interval.
        max_misses: The time to live of a detection with the highest score.

    Returns:
        (..., TRACK_FIELD_COUNT).
    """
    score = detections[..., SCORE, None]
    confidence = ((score - _ZERO_TTL_SCORE) / (_FULL_TTL_SCORE - _ZERO_TTL_SCORE)).clamp(0, 1)
    ttl = (max_misses * confidence).detach().where(score > SCORE_THRESHOLD, -1)
    max_displacement = _DISPLACEMENT_PER_SIZE * detections[..., SIZE] + _DISPLACEMENT_PER_SPEED * speeds
    return torch.cat([detections, ttl, ttl, torch.zeros_like(ttl), detections[..., CENTRE], max_displacement], -1)


def update_tracks(predicted: Tensor, detected: Tensor) -> Tensor:
    """Merge the tracks that the optical flow predicts on N keyframes with those keyframes' detections.

    Args:
        predicted: (N, K, TRACK_FIELD_COUNT).
        detected: (N, K, TRACK_FIELD_COUNT), from `create_tracks`.

    Returns:
        (N, K, TRACK_FIELD_COUNT). Detections keep their rows, and missed tracks fill the free rows.
    """
    is_near = compute_occlusion_tolerant_distances(predicted, detected) < MAX_MATCH_DISTANCE**2
    is_match = is_near & (is_near.cumsum(2) == 1)  # Detections are sorted, so the first has the highest score.
    ttl = predicted[..., TTL, None].detach()
    inherited_ttl = (ttl - LOW_SCORE_TTL_COST).where(is_match, -1).amax(1)[..., None]
    new_ttl = inherited_ttl.maximum(detected[..., TTL, None])
    scores = detected[..., :1].clamp_min(SCORE_THRESHOLD)
    updated = torch.cat([scores, detected[..., 1:TTL], new_ttl, inherited_ttl, detected[..., IS_MISSED:]], -1)

    is_in_frame = ((predicted[..., CENTRE] - 0.5).abs() < 0.5).all(-1, keepdim=True)
    is_missed = (ttl >= 1) & is_in_frame & ~is_near.any(2, keepdim=True)
    clamped = clamp_track_displacement(predicted, is_missed)
    missed_fields = [
        _SCORE_DECAY * clamped[..., :1],
        clamped[..., 1:TTL],
        ttl - 1,
        ttl - 1,
        is_missed,
        clamped[..., CENTRE],
        clamped[..., MAX_DISPLACEMENT],
    ]
    missed = (torch.cat(missed_fields, -1) * is_missed).take_along_dim((~is_missed).argsort(dim=1, stable=True), 1)
    is_free = new_ttl < 0
    return torch.where(is_free, missed.take_along_dim((is_free.cumsum(1) - 1).clamp_min(0), 1), updated)


def reject_unconfirmed_detections(tracks: Tensor, is_unconfirmed: Tensor) -> Tensor:
    """Reset `TTL` to `INHERITED_TTL` where `is_unconfirmed` (..., 1), and zero the tracks that have ended."""
    ttl = tracks[..., INHERITED_TTL, None].where(is_unconfirmed, tracks[..., TTL, None])
    return torch.cat([tracks[..., :TTL], ttl, tracks[..., INHERITED_TTL:]], -1) * (ttl >= 0)


def clamp_track_displacement(tracks: Tensor, mask: Tensor) -> Tensor:
    """Move the tracks that `mask` (..., 1) selects to within `MAX_DISPLACEMENT` of their `LAST_POSITION`."""
    displacement, limit = tracks[..., CENTRE] - tracks[..., LAST_POSITION], tracks[..., MAX_DISPLACEMENT]
    return translate_tracks(tracks, (displacement.clamp(-limit, limit) - displacement) * mask)


def translate_tracks(tracks: Tensor, offsets: Tensor) -> Tensor:
    """Add `offsets` (..., 2) to the centres and landmarks of `tracks` (..., TRACK_FIELD_COUNT)."""
    return tracks + offsets @ _make_translation_matrix(tracks)


@cache_tensor
def _make_translation_matrix() -> Tensor:
    """Return the matrix (2, TRACK_FIELD_COUNT) that maps an (x, y) offset to the fields that it changes."""
    point_count = (SIZE.start - CENTRE.start) // 2
    identities = torch.eye(2, dtype=torch.float64).repeat(1, point_count)
    return F.pad(identities, (CENTRE.start, TRACK_FIELD_COUNT - SIZE.start))
