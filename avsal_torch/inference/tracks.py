"""The table of face tracks: per face and frame, its box, speaking probability and fraction of the saliency."""

import numpy as np
import torch
from torch import Tensor

from avsal_torch.features.faces.mtcnn import CENTRE, SCORE, SIZE
from avsal_torch.model import Features, Output, SaliencyModel
from avsal_torch.ops.geometry import Shape, get_spatial_shape
from avsal_torch.ops.normalization import SPATIAL_DIMS
from avsal_torch.ops.segmentation import sum_within_boxes
from avsal_torch.streams.face import FaceMapStream, FaceTrackingStream

TRACK_DTYPE = np.dtype(
    [("time_s", "f8"), ("face", "i4"), *((name, "f4") for name in ("x", "y", "width", "height", "speaking", "share"))]
)

_IS_PRESENT, _IS_NEW, _BOX, _VALUES = 0, 1, slice(2, 6), slice(6, 8)  # the fields that `measure_faces` returns
_SPEAKING_BOX_SCALE = 0.2  # The audio map is averaged over a central box of this fraction of the face's size.


def find_face_stream(model: SaliencyModel) -> str | None:
    """Return the name of the first `FaceMapStream` of `model`, or None if it has none."""
    return next((name for name, stream in model.streams.items() if isinstance(stream, FaceMapStream)), None)


def measure_faces(model: SaliencyModel, stream_name: str, features: Features, output: Output) -> Tensor:
    """Measure the audio map and the saliency map within each face's box.

    Args:
        model: The model that computed `features` and `output`.
        stream_name: The result of `find_face_stream`.
        features: Each stream's features (B, T, ...).
        output: The maps of the same frames.

    Returns:
        (B, T, K, 8): is present, is new, x, y, width, height, speaking probability, and fraction of the saliency.
        The box is in normalized coordinates. The probability is NaN unless a stream matches audio to faces.
    """
    faces, is_new = model.streams[stream_name].get_tracks(features[stream_name])
    centres, sizes = faces[..., CENTRE], faces[..., SIZE]
    total_saliency = output.saliency.sum(SPATIAL_DIMS)[..., None].clamp_min(1e-12)
    saliency_fraction = sum_within_boxes(output.saliency, centres, sizes) / total_saliency
    speaking = torch.full_like(saliency_fraction, torch.nan)
    if speaker_stream_name := _find_speaker_stream(model):
        height, width = get_spatial_shape(output.saliency)
        inner_sizes = _SPEAKING_BOX_SCALE * sizes
        areas = (inner_sizes.prod(-1) * height * width).clamp_min(1e-12)
        speaking = (sum_within_boxes(output.streams[speaker_stream_name], centres, inner_sizes) / areas).clamp_max(1)
    flags = torch.stack([faces[..., SCORE] > 0, is_new], -1)
    return torch.cat([flags, centres - sizes / 2, sizes, torch.stack([speaking, saliency_fraction], -1)], -1).float()


def _find_speaker_stream(model: SaliencyModel) -> str | None:
    streams = model.streams.items()
    return next((name for name, stream in streams if stream.listens and isinstance(stream, FaceTrackingStream)), None)


class TrackTable:
    """Accumulates the face tracks of one clip. Face IDs start at 1, in order of appearance.

    Args:
        shape: The displayed frame's height and width, in pixels.
    """

    def __init__(self, shape: Shape) -> None:
        self._box_scale = np.tile(shape[::-1], 2)
        self._step_count, self._face_count = 0, 0
        self._latest_ids = np.zeros(1, int)  # the ID of the latest face in each of the K rows
        self._chunks = [np.empty(0, TRACK_DTYPE)]  # In these, `time_s` holds the step index.

    def add(self, steps: np.ndarray) -> None:
        """Append the model's next steps.

        Args:
            steps: (T, K, 8): one clip of the result of `measure_faces`.
        """
        is_present = steps[..., _IS_PRESENT] > 0
        starts_track = is_present & (steps[..., _IS_NEW] > 0)
        new_ids = starts_track * (self._face_count + starts_track.cumsum().reshape(starts_track.shape))
        face_ids = np.maximum(self._latest_ids, np.maximum.accumulate(new_ids))
        step_indices, rows = is_present.nonzero()
        columns = [
            self._step_count + step_indices,
            face_ids[step_indices, rows],
            *(steps[step_indices, rows, _BOX] * self._box_scale).T,
            *steps[step_indices, rows, _VALUES].T,
        ]
        self._chunks.append(np.rec.fromarrays(columns, TRACK_DTYPE))
        self._step_count += len(steps)
        self._face_count += starts_track.sum()
        self._latest_ids = face_ids[-1]

    def resample_to_frames(self, times: list[float], positions: list[float], has_audio: bool) -> np.ndarray:
        """Resample the tracks to the video's frames. Each frame takes the rows of the latest step at or before it.

        Args:
            times: Each frame's timestamp, in seconds.
            positions: Each frame's fractional step index.
            has_audio: If false, `speaking` is NaN.

        Returns:
            A structured array of `TRACK_DTYPE`, sorted by time and face ID.
        """
        rows = np.concatenate(self._chunks).view(TRACK_DTYPE, np.ndarray)
        step_indices = np.floor(positions).clip(max=self._step_count - 1)
        starts = np.searchsorted(rows["time_s"], step_indices)
        counts = np.searchsorted(rows["time_s"], step_indices, "right") - starts
        table = rows[np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())]
        table["time_s"] = np.repeat(times, counts)
        # Renumber, because some faces may occur only in an excerpt's pre-roll.
        table["face"] = np.unique(table["face"], return_inverse=True)[1] + 1
        if not has_audio:
            table["speaking"] = np.nan
        return np.sort(table, order=["time_s", "face"])
