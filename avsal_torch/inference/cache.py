"""The streams' features for whole clips, cached on disk so that only what changed is computed again."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.inference.cache_keys import FeatureRequest
from avsal_torch.inference.engine import run_jobs_in_order
from avsal_torch.inference.jobs import INPUT_ERRORS, TIMELINE, FeatureExtractionJob, describe_error
from avsal_torch.inference.timeline import Timeline
from avsal_torch.media.inputs import Input
from avsal_torch.model import Features, Output, SaliencyModel
from avsal_torch.ops.resampling import get_neighbouring_steps, interpolate_steps
from avsal_torch.presets.schema import CacheSettings
from avsal_torch.utils.arrays import write_npy
from avsal_torch.utils.files import write_atomically
from avsal_torch.utils.log import log

_SUFFIX = ".evidence"  # as in all releases, so that their entries count toward the limit and are evicted
_STALE_TEMPORARY_FILE_S = 3600  # An older one was left by a killed process.
_SIZE_CHECKS_PER_FILL = 100  # The size is checked each time that this fraction of the limit has been written.
_MIN_MAPPED_BYTES = 4 << 20  # Smaller entries are read whole, so that thousands of images keep no files open.


@dataclass
class ClipFeatures(Timeline):
    """A clip's timeline, with each stream's features (steps, ...) by name."""

    features: dict[str, np.ndarray]

    def select_steps(self, steps: np.ndarray, like: Tensor) -> Features:
        """Return the features (1, len(steps), ...) of `steps`, on the device and in the dtype of `like`."""
        return {name: to_feature_tensor(values[steps]).to(like) for name, values in self.features.items()}

    def get_neighbouring_steps(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the step before and the step after each of `frames`. They are equal where the frame is a step."""
        step_count = len(next(iter(self.features.values())))
        before, after = get_neighbouring_steps(torch.from_numpy(self.positions[frames]), step_count)
        return before.numpy(), after.numpy()

    def compute_maps(self, model: SaliencyModel, frames: np.ndarray, with_streams: bool = False) -> Output:
        """Fuse the streams that are present.

        Args:
            model: The model that extracted the features, or one that differs only in its fusion and heads.
            frames: (N,): ascending frame indices.
            with_streams: Whether to return each stream's maps too.

        Returns:
            Maps (N, h, w).
        """
        steps = np.union1d(*self.get_neighbouring_steps(frames))
        saliency, streams = model.fuse(self.select_steps(steps, model.anchor), model.get_map_shape(self.shape))
        positions = torch.from_numpy(np.interp(self.positions[frames], steps, np.arange(len(steps))))[None]
        streams = {name: interpolate_steps(maps, positions)[0] for name, maps in streams.items() if with_streams}
        return Output(interpolate_steps(saliency, positions)[0], streams)


class FeatureCache:
    """Entries are written atomically, and the least recently used are evicted.

    Args:
        dir: The directory; by default $AVSAL_CACHE, or else ~/.cache/avsal_torch.
        max_gb: The size limit.
    """

    def __init__(self, dir: str | None = None, max_gb: float = CacheSettings.max_gb) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "avsal_torch"
        self.directory = Path(dir or os.environ.get("AVSAL_CACHE") or default).expanduser()
        self._max_bytes = max_gb * 1e9
        self._bytes_since_check = float("inf")
        self._requested_keys: set[str] = set()
        self._requested_bytes = 0

    def get_features(
        self, model: SaliencyModel, item: Input, names: Iterable[str] | None = None, shift_audio: bool = False
    ) -> ClipFeatures:
        """Return one input's features, and compute those that are not cached.

        Args:
            model: The model whose streams extract them.
            item: The input.
            names: The streams; by default, all.
            shift_audio: Rotate the audio by half the clip's length, so that it is out of sync.
        """
        (features,) = self.get_many(model, [item], names, shift_audio)
        if isinstance(features, InputError):
            raise features
        return features

    def get_many(
        self,
        model: SaliencyModel,
        items: Sequence[Input],
        names: Iterable[str] | None = None,
        shift_audio: bool = False,
    ) -> Generator[ClipFeatures | InputError, None, None]:
        """Yield each input's features or error, as for `get_features`. What is not cached is computed in batches."""
        request = FeatureRequest(model, model.streams if names is None else names, shift_audio)
        jobs = self._create_jobs(request, items)
        with closing(run_jobs_in_order(model, list(jobs.values()))) as finished:  # It starts only if there is a job.
            for index, item in enumerate(items):
                yield self._load(request, item, next(finished) if jobs.pop(index, None) else None)

    def precompute(self, model: SaliencyModel, items: Sequence[Input], names: Iterable[str], shift_audio: bool) -> None:
        """Compute in batches the missing features. A bad input is left for `get_features` to report."""
        if jobs := self._create_jobs(FeatureRequest(model, names, shift_audio), items):
            for job in run_jobs_in_order(model, jobs.values()):
                self._store(job)

    def _create_jobs(self, request: FeatureRequest, items: Sequence[Input]) -> dict[int, FeatureExtractionJob]:
        """Return a job for each input with missing entries, by its index."""
        jobs = {}
        for index, item in enumerate(items):
            with suppress(*INPUT_ERRORS):  # `_load` reports it.
                if job := self._create_job(request, item, lambda key: self._get_path(key).exists()):
                    jobs[index] = job
        return jobs

    def _create_job(
        self, request: FeatureRequest, item: Input, is_cached: Callable[[str], bool]
    ) -> FeatureExtractionJob | None:
        keys, model = request.compute_keys(item), request.model
        if not (missing := {name: key for name, key in keys.items() if not is_cached(key)}):
            return None
        audio_time = _make_time_rotation(self.get_features(model, item, []).times) if request.shift_audio else float
        return FeatureExtractionJob(model, item, missing | {TIMELINE: keys[TIMELINE]}, audio_time, self.directory)

    def _load(
        self, request: FeatureRequest, item: Input, job: FeatureExtractionJob | None
    ) -> ClipFeatures | InputError:
        try:
            keys, computed = request.compute_keys(item), self._store(job) if job else {}
            if job and job.error:
                return InputError(job.error)
            entries = {name: computed[name] if name in computed else self._read(key) for name, key in keys.items()}
            readable = {keys[name] for name, values in entries.items() if values is not None}
            if retry := self._create_job(request, item, readable.__contains__):  # An entry was damaged or evicted.
                entries |= self._store(*run_jobs_in_order(request.model, [retry]))
                if retry.error:
                    return InputError(retry.error)
        except INPUT_ERRORS as error:
            return InputError(describe_error(error))
        features = {name: values for name, values in entries.items() if values is not None}
        timeline = features.pop(TIMELINE)
        for name, values in features.items():
            self._count_request(keys[name], values.nbytes)
        return ClipFeatures.from_array(timeline, features=features)

    def _store(self, job: FeatureExtractionJob) -> dict[str, np.ndarray]:
        """Write a job's entries, and move them out of the job."""
        entries, job.entries = job.entries, {}
        for name, values in entries.items():
            self._write(job.keys[name], values)
        return entries

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}{_SUFFIX}"

    def _read(self, key: str) -> np.ndarray | None:
        path = self._get_path(key)
        try:
            values = np.load(path, mmap_mode="r" if path.stat().st_size > _MIN_MAPPED_BYTES else None)
        except (FileNotFoundError, ValueError, EOFError):
            return None
        with suppress(OSError):
            os.utime(path)
        return values

    def _write(self, key: str, values: np.ndarray) -> None:
        with write_atomically(self._get_path(key)) as temporary_path, temporary_path.open("wb") as file:
            write_npy(file, values)
        self._bytes_since_check += values.nbytes
        if self._bytes_since_check > self._max_bytes / _SIZE_CHECKS_PER_FILL:
            self._bytes_since_check = 0
            self._evict()

    def _count_request(self, key: str, byte_count: int) -> None:
        if key in self._requested_keys:
            return
        self._requested_keys.add(key)
        if self._requested_bytes <= self._max_bytes < self._requested_bytes + byte_count:
            log.warning(
                "this job's features exceed the cache's %g GB, so some are computed again each time they are needed, "
                "which is far slower; raise cache.max_gb",
                self._max_bytes / 1e9,
            )
        self._requested_bytes += byte_count

    def _evict(self) -> None:
        entries = []
        for path in self.directory.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # Another process may be evicting too.
                entries.append(((status := path.stat()).st_mtime, status.st_size, path))
        total_bytes = 0
        for last_used, byte_count, path in sorted(entries, reverse=True):
            is_temporary = path.name.startswith(".")
            total_bytes += 0 if is_temporary else byte_count
            if time.time() - last_used > _STALE_TEMPORARY_FILE_S if is_temporary else total_bytes > self._max_bytes:
                with suppress(OSError):
                    path.unlink()


def to_feature_tensor(rows: np.ndarray) -> Tensor:
    """Convert cached features (T, ...) to a batch of one clip (1, T, ...). Images are scaled from uint8 to 0..1."""
    values = torch.from_numpy(rows)[None]
    return values / 255 if rows.dtype == np.uint8 else values


def _make_time_rotation(times: np.ndarray) -> Callable[[float], float]:
    first, duration = times[0], max(times[-1] - times[0], 1e-3)
    return lambda seconds: first + (seconds - first + duration / 2) % duration
