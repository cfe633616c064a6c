"""Sampling batches of frames and their gaze from the training clips."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.evaluation.trials import Trial
from avsal_torch.features.window import Window
from avsal_torch.inference.cache import ClipFeatures, to_feature_tensor
from avsal_torch.inference.window_reader import WindowReader
from avsal_torch.metrics.functional import Target
from avsal_torch.model import Features, SaliencyModel
from avsal_torch.ops.geometry import Shape, scale_to_long_side
from avsal_torch.presets.schema import MetricSettings
from avsal_torch.streams.base import Reach

# The temporal context that end-to-end training decodes around each frame. Audio streams also need lookahead.
_VISUAL_CONTEXT, _AUDIO_CONTEXT = Reach(past_s=4), Reach(past_s=5, future_s=2.5)
_VALIDATION_FRAMES_PER_CLIP, _END_TO_END_VALIDATION_FRAMES_PER_CLIP = 24, 2
_VALIDATION_BATCH_SIZE = 64
_FRAMES_PER_BUCKET = 8  # sampled together from clips of one shape
_DATASET_SIZE_EXPONENT = 1 / 4


@dataclass
class FrameGroup:
    """N frames of one shape: either their cached `features`, or for N = 1 the decoded `windows` around the frame."""

    target: Target
    weights: Tensor  # (N,): each frame's weight in the batch loss
    features: Features | None = None  # each (1, N, ...)
    windows: list[Window] | None = None
    step_index: int = 0  # of the frame, among the steps of `windows`
    teacher_maps: Tensor | None = None  # (N, h, w)


@dataclass
class FrameBatch:
    """One batch of `GazeData`."""

    groups: list[FrameGroup]


@dataclass
class TrainingClip:
    """A stimulus with its gaze and features. `frame_indices` lists the frames that have enough fixations."""

    trial: Trial
    features: ClipFeatures
    weight: float  # in the loss; the weights of a subset sum to 1
    teacher_maps: Tensor | None = None  # (len(frame_indices), h, w)

    def __post_init__(self) -> None:
        self.frame_indices = self.trial.gaze.find_frames_with_fixations(MetricSettings.min_fixations)

    def get_frame_features(self, frame_index: int) -> dict[str, np.ndarray]:
        """Return each stream's features at the last step that is not after the frame."""
        (step_index,), _ = self.features.get_neighbouring_steps(np.array([frame_index]))
        return {name: values[step_index] for name, values in self.features.features.items()}


class Sample(NamedTuple):
    """One frame of a clip, and its weight in the loss."""

    clip: TrainingClip
    frame_index: int
    weight: float


def create_weighted_clips(datasets: Sequence[Sequence[tuple[Trial, ClipFeatures]]]) -> list[TrainingClip]:
    """Weight each data set by the fourth root of its size, so that many images do not outweigh a few videos."""
    total_weight = sum(len(dataset) ** _DATASET_SIZE_EXPONENT for dataset in datasets)
    return [
        TrainingClip(trial, features, len(dataset) ** (_DATASET_SIZE_EXPONENT - 1) / total_weight)
        for dataset in datasets
        for trial, features in dataset
    ]


@dataclass
class FrameSampler:
    """Samples batches as a function of `seed` and the batch index alone, so that a resumed run gets the same ones.

    Each of `world_size` processes gets its shard of the same training batch.
    """

    clips: Sequence[TrainingClip]
    model: SaliencyModel
    long_side: int  # of the maps in the loss
    batch_size: int
    seed: int
    end_to_end: bool = False
    rank: int = 0
    world_size: int = 1

    def sample_batch(self, batch_index: int) -> FrameBatch:
        """Sample a random training batch, and load this process's shard of it."""
        rng = np.random.default_rng([self.seed, batch_index])
        # Each shape needs its own forward pass, so clips are sampled from a few buckets of equal shape.
        weights, bucket_ids = self._weights_and_bucket_ids
        bucket_count = math.ceil(self.batch_size / _FRAMES_PER_BUCKET)
        clip_indices: list[int] = []
        for bucket_id in bucket_ids[rng.choice(len(weights), bucket_count, p=weights)]:
            bucket_weights = weights * (bucket_ids == bucket_id)
            clip_indices.extend(rng.choice(len(weights), _FRAMES_PER_BUCKET, p=bucket_weights / bucket_weights.sum()))
        clips = [self.clips[index] for index in clip_indices[: self.batch_size]]
        samples = [Sample(clip, rng.choice(clip.frame_indices), self.world_size / self.batch_size) for clip in clips]
        return self.load_batch(samples[self.rank :: self.world_size])

    def sample_uniformly(self) -> list[list[Sample]]:
        """Return validation batches of evenly spaced frames from every clip. The weights of all samples sum to 1."""
        count = _END_TO_END_VALIDATION_FRAMES_PER_CLIP if self.end_to_end else _VALIDATION_FRAMES_PER_CLIP
        samples = []
        for clip in self.clips:
            positions = np.unique(((np.arange(count) + 0.5) * len(clip.frame_indices) / count).astype(int))
            samples += [Sample(clip, index, clip.weight / len(positions)) for index in clip.frame_indices[positions]]
        starts = range(0, len(samples), _VALIDATION_BATCH_SIZE)
        return [samples[start : start + _VALIDATION_BATCH_SIZE] for start in starts]

    def load_batch(self, samples: Sequence[Sample]) -> FrameBatch:
        """Load the cached features of `samples` or, with `end_to_end`, decode the video around each."""
        if self.end_to_end:
            return FrameBatch([self._decode_sample(sample) for sample in samples])
        buckets = defaultdict(list)
        for sample in samples:
            buckets[self._get_bucket_key(sample.clip)].append(sample)
        return FrameBatch([_collate_samples(bucket, map_shape) for (map_shape, *_), bucket in buckets.items()])

    @cached_property
    def _weights_and_bucket_ids(self) -> tuple[np.ndarray, np.ndarray]:
        id_by_key: dict[tuple, int] = {}
        bucket_ids = [id_by_key.setdefault(self._get_bucket_key(clip), len(id_by_key)) for clip in self.clips]
        return np.array([clip.weight for clip in self.clips]), np.array(bucket_ids)

    def _get_bucket_key(self, clip: TrainingClip) -> tuple:
        """Return the map shape, followed by the shape of each stream's features."""
        feature_shapes = (values.shape[1:] for values in clip.features.features.values())
        return scale_to_long_side(clip.features.shape, self.long_side), *feature_shapes

    def _decode_sample(self, sample: Sample) -> FrameGroup:
        clip = sample.clip
        time = clip.features.times[sample.frame_index]
        source = replace(clip.trial.stimulus.input, start=time, end=time + 1e-4).open()
        target = _collate_targets([sample], scale_to_long_side(clip.features.shape, self.long_side))
        context = _AUDIO_CONTEXT if self.model.listens and source.audio is not None else _VISUAL_CONTEXT
        reader = replace(WindowReader.for_model(self.model, source), reach=context)
        windows = list(reader.iterate_windows())
        return FrameGroup(target, torch.tensor([sample.weight]), windows=windows, step_index=int(reader.positions[0]))


def _collate_samples(samples: Sequence[Sample], map_shape: Shape) -> FrameGroup:
    rows = [clip.get_frame_features(frame_index) for clip, frame_index, _ in samples]
    features = {name: to_feature_tensor(np.stack([row[name] for row in rows])) for name in rows[0]}
    teacher_maps = [
        clip.teacher_maps[clip.frame_indices.searchsorted(frame_index)]
        for clip, frame_index, _ in samples
        if clip.teacher_maps is not None
    ]
    return FrameGroup(
        _collate_targets(samples, map_shape),
        torch.tensor([sample.weight for sample in samples]),
        features,
        teacher_maps=torch.stack(teacher_maps) if teacher_maps else None,
    )


def _collate_targets(samples: Sequence[Sample], map_shape: Shape) -> Target:
    """Concatenate the samples' fixations, padded with zero weights to the same count."""
    fixations = [
        clip.trial.gaze.get_fixated_cells(np.array([frame_index]), map_shape) for clip, frame_index, _ in samples
    ]
    max_count = max(cells.shape[1] for cells, _ in fixations)
    cells, weights = (
        torch.cat([F.pad(tensor, (0, max_count - tensor.shape[1])) for tensor in column])
        for column in zip(*fixations, strict=True)
    )
    return Target(cells, weights, map_shape)
