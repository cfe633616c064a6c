"""The steps before training: initializing streams without weights, loading features, and computing teacher maps."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import torch

from avsal_torch.errors import InputError
from avsal_torch.evaluation.trials import show_progress
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import ClipFeatures, FeatureCache
from avsal_torch.inference.window_reader import WindowReader
from avsal_torch.media.inputs import Input
from avsal_torch.model import SaliencyModel
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import scale_to_long_side
from avsal_torch.ops.normalization import normalize_min_max
from avsal_torch.training.sampling import TrainingClip

_INIT_STIMULUS_COUNT, _INIT_STEP_COUNT = 60, 12  # enough to fit a projection, and to contain some motion
_MAX_TEACHER_FRAMES_PER_CLIP = 200  # Teacher maps are held in RAM.
_TEACHER_BATCH_SIZE = 32


def prepare_streams(model: SaliencyModel, stimuli: Sequence[Stimulus]) -> None:
    """Run the data-dependent initialization of each stream that has a `prepare` method and no weights yet.

    Args:
        model: Its streams are initialized in place.
        stimuli: The training stimuli. The first steps of an evenly spaced subset are decoded.
    """
    streams = [stream for stream in model.streams.values() if hasattr(stream, "prepare") and not stream.has_weights]
    if not streams:
        return
    first_windows = []
    for stimulus in stimuli[:: max(1, len(stimuli) // _INIT_STIMULUS_COUNT)]:
        with suppress(InputError, FileNotFoundError):  # Feature extraction reports it later.
            reader = WindowReader.for_model(model, stimulus.input.open())
            reader = replace(
                reader, window_length=_INIT_STEP_COUNT, first_window_length=_INIT_STEP_COUNT, pin_memory=False
            )
            with closing(reader.iterate_windows()) as windows:
                first_windows.append(next(windows))
    for stream in streams if first_windows else []:
        stream.prepare(model.prepare_window(window, {}) for window in first_windows)
        stream.has_weights = True


def cache_feature_shard(
    cache: FeatureCache, model: SaliencyModel, inputs: Sequence[Input], stream_names: Iterable[str]
) -> None:
    """Under DDP, cache the features of this process's shard of `inputs`, and wait for the other processes."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        shard = inputs[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        cache.precompute(model, shard, stream_names, shift_audio=False)
        torch.distributed.barrier()


def load_features(cache: FeatureCache, model: SaliencyModel, clip_input: Input) -> ClipFeatures:
    """Load an input's features so that they hold no file descriptors, since training keeps those of every stimulus."""
    features = cache.get_features(model, clip_input)
    if any(isinstance(values, np.memmap) and values.filename is None for values in features.features.values()):
        # The entry had been evicted, and was recomputed into an unnamed temporary file. It is now cached again.
        features = cache.get_features(model, clip_input)
    return replace(features, features={name: _release_descriptor(values) for name, values in features.features.items()})


@torch.no_grad()
def attach_teacher_maps(
    clips: Sequence[TrainingClip], teacher: SaliencyModel, cache: FeatureCache, long_side: int
) -> None:
    """Subsample each clip's `frame_indices`, and set its `teacher_maps` for them.

    Only the teacher's visual streams are used, because the student's only audio input is a direction.
    """
    inputs = [clip.trial.stimulus.input for clip in clips]
    cache_feature_shard(cache, teacher, inputs, teacher.visual_stream_names)
    teacher_features = cache.get_many(teacher, inputs, teacher.visual_stream_names)
    for clip, features in zip(show_progress(clips, "teacher maps"), teacher_features, strict=True):
        if isinstance(features, InputError):
            raise InputError(f"{clip.trial.stimulus.input.path}: {features}")
        shape = scale_to_long_side(features.shape, long_side)
        stride = math.ceil(len(clip.frame_indices) / _MAX_TEACHER_FRAMES_PER_CLIP)
        indices = clip.frame_indices = clip.frame_indices[::stride]
        batches = np.split(indices, range(_TEACHER_BATCH_SIZE, len(indices), _TEACHER_BATCH_SIZE))
        maps = [
            normalize_min_max(resize(features.compute_maps(teacher, batch).saliency, shape), 1e-9) for batch in batches
        ]
        clip.teacher_maps = torch.cat([batch_maps.half().cpu() for batch_maps in maps])


def _release_descriptor(array: np.ndarray) -> np.ndarray:
    """Map a memory-mapped array's file again with torch, which closes the descriptor. Python's mmap keeps it open."""
    if not isinstance(array, np.memmap) or array.filename is None:
        return array
    try:
        buffer = torch.from_file(str(array.filename), shared=False, size=array.offset + array.nbytes, dtype=torch.uint8)
    except RuntimeError:  # For example, another job has just evicted the file.
        return array
    return np.ndarray(array.shape, array.dtype, buffer.numpy(), array.offset, array.strides)
