"""The jobs that the engine runs: extracting an input's features, or predicting its maps."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from avsal_torch import __version__
from avsal_torch.errors import InputError
from avsal_torch.inference.results import TRACKS_KEY, Result
from avsal_torch.inference.timeline import Timeline
from avsal_torch.inference.tracks import TrackTable, find_face_stream, measure_faces
from avsal_torch.inference.window_reader import WindowReader
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import Source
from avsal_torch.model import Features, SaliencyModel
from avsal_torch.ops.resampling import interpolate_steps
from avsal_torch.presets.components import get_stored_config
from avsal_torch.presets.serialization import get_own_weights, redact_override, redact_paths
from avsal_torch.utils.arrays import ArrayBuffer, create_array_buffers
from avsal_torch.utils.devices import download
from avsal_torch.utils.files import check_writable
from avsal_torch.utils.hashing import hash_values, hash_weights
from avsal_torch.utils.memory_budget import OOM_ERRORS, MemoryBudget

T = TypeVar("T")

INPUT_ERRORS = (InputError, OSError, *OOM_ERRORS)  # Each fails one input; any other exception is a bug.
TIMELINE = ""  # the name of the timeline among a clip's cache entries, which no stream can have

_MIN_CORES_FOR_THREADED_DECODING = 3  # With fewer, the model leaves no core idle.


class InferenceJob:
    """One input to process. The engine's stages call a subclass's methods in the order in which they are listed.

    Args:
        model: The model whose streams process the input.
        item: The input.
        stream_names: The streams to run.

    Attributes:
        index: Its position among the jobs that the engine was given.
        is_done: Whether it has ended, with or without an error.
        error: Why it failed, in one line that does not name the input.
        cancelled: Is set when it has failed, so that decoding stops.
    """

    def __init__(self, model: SaliencyModel, item: Input, stream_names: Sequence[str]) -> None:
        self.model, self.item, self.stream_names = model, item, tuple(stream_names)
        self.index, self.is_done, self.error = 0, False, ""
        self.cancelled = threading.Event()

    def open_reader(self, budget: MemoryBudget) -> WindowReader | None:
        """Open the input, or return None if nothing has to be computed. It is called again after memory runs out."""
        raise NotImplementedError

    def fuse(self, features: Features, budget: MemoryBudget) -> dict[str, Tensor]:
        """Return the tensors (B, T, ...) to copy to the host. A batch's first job does this for all of its jobs."""
        raise NotImplementedError

    def write(self, steps: dict[str, Tensor]) -> None:
        """Store this input's part (1, T, ...) of the result of `fuse`."""
        raise NotImplementedError

    def finish(self, cuts: list[float]) -> None:
        """Complete the job after its last `write`. `cuts` are the times of the steps that start a shot."""
        raise NotImplementedError


class FeatureExtractionJob(InferenceJob):
    """Extracts one input's features for the cache.

    Args:
        model: The model whose streams process the input.
        item: The input.
        keys: The cache key for `TIMELINE` and for each stream to run.
        audio_time: Maps a frame's time to the time of the audio that goes with it.
        temporary_directory: Where long features are buffered.

    Attributes:
        entries: After success, the array for each of `keys`. A stream's is (steps, ...).
    """

    def __init__(
        self,
        model: SaliencyModel,
        item: Input,
        keys: dict[str, str],
        audio_time: Callable[[float], float],
        temporary_directory: Path,
    ) -> None:
        super().__init__(model, item, [name for name in keys if name != TIMELINE])
        self.keys, self._audio_time, self._temporary_directory = keys, audio_time, temporary_directory
        self.entries: dict[str, np.ndarray] = {}

    def open_reader(self, budget: MemoryBudget) -> WindowReader:
        self._buffers = create_array_buffers(check_writable(self._temporary_directory))
        self._reader = WindowReader.for_model(self.model, self.item.open(), budget)
        self._reader.reads_audio = any(self.model.streams[name].listens for name in self.stream_names)
        self._reader.audio_time = self._audio_time
        return self._reader

    def fuse(self, features: Features, budget: MemoryBudget) -> dict[str, Tensor]:
        return {
            name: (255 * values).round().byte() if self.model.streams[name].shows_pictures else values.float()
            for name, values in features.items()
        }

    def write(self, steps: dict[str, Tensor]) -> None:
        for name, values in steps.items():
            self._buffers[name].append(values[0].numpy())

    def finish(self, cuts: list[float]) -> None:
        reader, source = self._reader, self._reader.source
        timeline = Timeline(
            source.shape, np.array(reader.times), source.warnings, np.array(reader.positions), np.array(cuts)
        )
        self.entries = {name: buffer.finish() for name, buffer in self._buffers.items()}
        self.entries[TIMELINE] = timeline.to_array()
        del self._reader  # Thousands of finished jobs may be kept.


class Predictor:
    """What the prediction jobs of one call share.

    Args:
        model: The model.
        streams: Whether results keep each stream's maps too.
        temporary_directory: Where long maps are buffered; by default, the system's.

    Attributes:
        provenance: What a result records of its model, which is enough to fuse its streams again.
        origin: What the model was loaded with, unless it has been changed since.
    """

    def __init__(self, model: SaliencyModel, streams: bool = True, temporary_directory: Path | None = None) -> None:
        self.model, self.streams, self.temporary_directory = model, streams, temporary_directory
        has_few_cores = torch.get_num_threads() < _MIN_CORES_FOR_THREADED_DECODING
        self.is_cpu_saturated = model.anchor.is_cpu and not model.is_heavy and has_few_cores
        weights = download(get_own_weights(model))
        state = {"model": get_stored_config(model), "weights": hash_weights(weights)}
        self.origin = model.origin if model.origin and model.origin.provenance_hash == hash_values(state) else None
        self.provenance: dict[str, Any] = redact_paths(state) | {
            "fusion_state": {name: weights[f"fusion.{name}"].tolist() for name in model.fusion.state_dict()},
            "version": __version__,
        }

    @property
    def config(self) -> dict[str, Any]:
        """The provenance, with the model's name and overrides. Directories are left out, so results can be shared."""
        if self.origin is None:
            return self.provenance
        overrides = [redact_override(override) for override in self.origin.overrides]
        return self.provenance | {"name": Path(self.origin.name).absolute().name, "overrides": overrides}

    def build_result(
        self, buffers: dict[str, ArrayBuffer], times: list[float], name: str, notes: list[str], cuts: list[float]
    ) -> Result:
        """Assemble a result.

        Args:
            buffers: The maps (frames, h, w) under "saliency", and each stream's under its name.
            times: The frames' timestamps.
            name: The input's file name.
            notes: Warnings about the input.
            cuts: The times at which a new shot starts.
        """
        arrays = {key: buffer.finish() for key, buffer in buffers.items()}
        config, scale = self.config | {"input": name}, self.model.fusion.scale
        return Result(arrays.pop("saliency"), np.array(times), arrays, scale, config, notes, np.array(cuts))


class PredictionJob(InferenceJob):
    """Predicts one map for each frame of an input.

    Attributes:
        source: The input, once it is open.
        content_hash: The hash of its content at that time.
        frames_done: How many of its frames have their maps.
        result: After success, the result.
    """

    def __init__(self, predictor: Predictor, item: Input) -> None:
        super().__init__(predictor.model, item, list(predictor.model.streams))
        self._predictor = predictor
        self.source: Source | None = None
        self.frames_done = 0
        self.result: Result | None = None

    def open_reader(self, budget: MemoryBudget) -> WindowReader | None:
        self.source = self.item.open()
        self.content_hash, self._audio_hash = self.item.hash_content(), self.item.hash_audio()
        self.source.is_cpu_saturated = self._predictor.is_cpu_saturated
        self._reader = WindowReader.for_model(self.model, self.source, budget)
        self._buffers = create_array_buffers(self._predictor.temporary_directory)
        self.frames_done, self._steps_done = 0, 0
        self._tracks = TrackTable(self.source.shape)
        self._last_step: dict[str, Tensor] = {}
        return self._reader

    def fuse(self, features: Features, budget: MemoryBudget) -> dict[str, Tensor]:
        output = self.model.fuse(features, self.model.get_map_shape(self._reader.source.shape), budget)
        tensors = {"saliency": output.saliency} | (output.streams if self._predictor.streams else {})
        if name := find_face_stream(self.model):
            tensors[TRACKS_KEY] = measure_faces(self.model, name, features, output)
        return {name: values.float() for name, values in tensors.items()}

    def write(self, steps: dict[str, Tensor]) -> None:
        if TRACKS_KEY in steps:
            self._tracks.add(steps.pop(TRACKS_KEY)[0].numpy())
        positions, first_step = self._reader.positions, self._steps_done  # The reader only ever appends positions.
        self._steps_done += steps["saliency"].shape[1]
        end = bisect_right(positions, self._steps_done - 1, self.frames_done)
        if end > self.frames_done and positions[self.frames_done] < first_step:  # A frame lies between two chunks.
            steps = {name: torch.cat([self._last_step[name], maps], 1) for name, maps in steps.items()}
            first_step -= 1
        self._append_frames(steps, first_step, end)
        self._last_step = {name: maps[:, -1:].clone() for name, maps in steps.items()}

    def finish(self, cuts: list[float]) -> None:
        reader, source = self._reader, self._reader.source
        self._append_frames(self._last_step, self._steps_done - 1, len(reader.positions))
        if self.model.listens and not reader.is_audible and not source.is_image:
            source.add_warning(
                f"{'the audio is silent' if source.audio else 'no audio'}; using the visual streams alone"
            )
        cuts = [cut for cut in cuts if reader.times[0] < cut <= reader.times[-1]]
        result = self._predictor.build_result(self._buffers, reader.times, source.path.name, source.warnings, cuts)
        result.config |= {
            "picture": list(source.shape),
            "input_hash": self.content_hash,
            "audio_hash": self._audio_hash,
        }
        result.config["first_frame"], result.path = reader.first_frame, self.item.path
        if find_face_stream(self.model):
            has_audio = reader.is_audible and not source.is_image
            result.tracks = self._tracks.resample_to_frames(reader.times, reader.positions, has_audio)
        self.result = result

    def _append_frames(self, steps: dict[str, Tensor], first_step: int, end: int) -> None:
        """Interpolate the maps of the frames before index `end` from `steps`, which start at `first_step`."""
        if end > self.frames_done:
            positions = torch.tensor([self._reader.positions[self.frames_done : end]], dtype=torch.float64) - first_step
            for name, maps in steps.items():
                self._buffers[name].append(interpolate_steps(maps, positions)[0].numpy())
            self.frames_done = end


def describe_error(error: BaseException) -> str:
    """Return one line for one of `INPUT_ERRORS`, without the input's name."""
    if isinstance(error, OOM_ERRORS):
        return "out of memory, even for one frame at a time"
    return getattr(error, "strerror", None) or str(error)


def restore_order(indexed_values: Iterable[tuple[int, T]]) -> Iterator[T]:
    """Yield values that are indexed from 0 in the order of their indices, each as early as possible."""
    pending: dict[int, T] = {}
    next_index = 0
    for index, value in indexed_values:
        pending[index] = value
        while next_index in pending:
            yield pending.pop(next_index)
            next_index += 1
