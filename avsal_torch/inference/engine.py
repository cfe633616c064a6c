"""The engine that runs a model on files, as a pipeline: decode, collate, extract, fuse, write.

Each stage is a generator that keeps its own state and passes immutable items to the next, so stages can run in
separate threads. The only signal that travels upstream is `InferenceJob.cancelled`.
"""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from avsal_torch.features.state import ClipState
from avsal_torch.features.window import Window
from avsal_torch.inference.collation import Batch, collate
from avsal_torch.inference.decoding import decode
from avsal_torch.inference.jobs import INPUT_ERRORS, InferenceJob, describe_error, restore_order
from avsal_torch.model import Features, SaliencyModel
from avsal_torch.utils.devices import download
from avsal_torch.utils.memory_budget import MemoryBudget, retry_after_oom
from avsal_torch.utils.threads import CORES_PER_CLIP, call_in_inference_mode, create_thread_pool, prefetch

J = TypeVar("J", bound=InferenceJob)
T = TypeVar("T")

_MAX_STREAM_WORKERS = 3  # More threads gained nothing.
_BATCH_PREFETCH_DEPTH = 2
_CHUNK_PREFETCH_DEPTH = 4  # Streams with lookahead finish several chunks at once, and go on while those are fused.


class _Chunk(NamedTuple):
    """The next steps of a batch's clips: features after `_extract`, and the jobs' outputs after `_fuse`."""

    batch: Batch
    first_step: int
    tensors: dict[str, Tensor]  # each (B, T, ...)


class _End(NamedTuple):
    """The last item for some jobs."""

    jobs: tuple[InferenceJob, ...]
    error: str = ""
    cuts: list[list[float]] | None = None  # for each job that has been processed, the times at which its shots start


@dataclass
class _Extraction:
    """What `_extract` keeps for one batch's clips from window to window."""

    state: ClipState = field(default_factory=dict)
    step_count: int = 0
    cuts: list[Tensor] = field(default_factory=list)
    times: list[Tensor] = field(default_factory=list)

    def record_cuts(self, window: Window) -> None:
        self.cuts.append(window.cuts)
        self.times.append(window.time)

    def list_cut_times(self) -> list[list[float]]:
        cuts, times = torch.cat(self.cuts, 1).cpu(), torch.cat(self.times, 1)
        return [time[is_cut].tolist() for time, is_cut in zip(times, cuts, strict=True)]


def run_jobs(model: SaliencyModel, jobs: Iterable[J]) -> Generator[J, None, None]:
    """Run `jobs`, consuming the iterable lazily.

    If memory runs out, the unfinished jobs start again with smaller batches.

    Yields:
        A job each time that it has made progress, and once when it `is_done`. Jobs need not end in their order.
    """
    budget, unfinished = model.get_memory_budget(), dict[int, InferenceJob]()

    def register(index: int, job: InferenceJob) -> InferenceJob:
        job.index, unfinished[index] = index, job
        return job

    new_jobs = (register(index, job) for index, job in enumerate(jobs))
    updates = retry_after_oom(lambda: _run_pipeline(model, chain(list(unfinished.values()), new_jobs), budget))
    with closing(updates):
        for job, is_done in updates:
            job.is_done = is_done  # Only here, since the stages are ahead of what has been yielded.
            if is_done:
                del unfinished[job.index]
            yield cast(J, job)


def run_jobs_in_order(model: SaliencyModel, jobs: Iterable[J]) -> Generator[J, None, None]:
    """Run `jobs` as `run_jobs` does, but yield each only when it is done, and in the order given."""
    with closing(run_jobs(model, jobs)) as updates:
        yield from restore_order((job.index, job) for job in updates if job.is_done)


def _run_pipeline(
    model: SaliencyModel, jobs: Iterator[InferenceJob], budget: MemoryBudget
) -> Generator[tuple[InferenceJob, bool], None, None]:
    core_count, on_cpu = torch.get_num_threads(), budget.device.type == "cpu"
    with ExitStack() as stack:

        def run_in_thread(stage: Generator[T, None, None], depth: int, torch_threads: int = 1) -> Iterator[T]:
            return stack.enter_context(closing(prefetch(stage, depth, torch_threads)))

        decoder_count = max(1, core_count // CORES_PER_CLIP) if on_cpu else core_count
        windows = stack.enter_context(closing(decode(jobs, budget, decoder_count)))
        batches = run_in_thread(collate(windows, budget), _BATCH_PREFETCH_DEPTH)
        if not on_cpu or model.is_heavy:  # One thread feeds a GPU, and a heavy stream uses every core itself.
            yield from _write(_fuse(_extract(model, batches, budget, map), budget))
            return
        worker_count = min(_MAX_STREAM_WORKERS, core_count)
        threads_per_worker = core_count // worker_count
        pool = stack.enter_context(create_thread_pool(worker_count, threads_per_worker))
        extraction = _extract(model, batches, budget, partial(_map_in_pool, pool))
        chunks = run_in_thread(extraction, _CHUNK_PREFETCH_DEPTH, threads_per_worker)
        # With few streams, fusing is most of the work.
        fusion_threads = threads_per_worker if len(model.streams) >= _MAX_STREAM_WORKERS else core_count
        yield from run_in_thread(_write(_fuse(chunks, budget)), _CHUNK_PREFETCH_DEPTH, fusion_threads)


@torch.inference_mode()
def _extract(
    model: SaliencyModel, batches: Iterable[Batch], budget: MemoryBudget, map_streams: Callable
) -> Generator[_Chunk | _End, None, None]:
    """Run the streams on each window, and yield their features in chunks of at most a window's length."""
    extractions: dict[tuple[InferenceJob, ...], _Extraction | None] = {}  # None after a failure
    for batch in batches:
        extraction = extractions.pop(batch.jobs, _Extraction())
        if (window := batch.window) is None:
            yield _End(batch.jobs, batch.error)
            continue
        try:
            if extraction is not None:
                with budget.reduce_on_oom(window.valid.numel()):
                    names, state = batch.jobs[0].stream_names, extraction.state
                    extracted = list(model.observe([window], names, state, extraction.record_cuts, map_streams))
                for chunk in (
                    chunk for features in extracted for chunk in _split_steps(features, budget.get_window_length())
                ):
                    yield _Chunk(batch, extraction.step_count, chunk)
                    extraction.step_count += next(iter(chunk.values())).shape[1]
                if window.last:
                    yield _End(batch.jobs, cuts=extraction.list_cut_times())
        except INPUT_ERRORS as error:
            extraction = None
            yield _End(batch.jobs, describe_error(error))
        if not window.last:
            extractions[batch.jobs] = extraction


@torch.inference_mode()
def _fuse(items: Iterable[_Chunk | _End], budget: MemoryBudget) -> Generator[_Chunk | _End, None, None]:
    """Turn each chunk of features into its jobs' outputs, on the host."""
    for item in items:
        if isinstance(item, _Chunk):
            batch = item.batch
            assert batch.window is not None
            try:
                # A long file's last window may be shorter than the chunk that it completes.
                frame_count = max(batch.window.valid.numel(), next(iter(item.tensors.values())).shape[:2].numel())
                with budget.reduce_on_oom(frame_count):
                    item = item._replace(tensors=download(batch.jobs[0].fuse(item.tensors, budget)))
            except INPUT_ERRORS as error:
                item = _End(batch.jobs, describe_error(error))
        yield item


@torch.inference_mode()
def _write(items: Iterable[_Chunk | _End]) -> Generator[tuple[InferenceJob, bool], None, None]:
    """Give each job its part of each chunk. Yield it each time, with whether it has ended."""
    for item in items:
        for row, job in enumerate(item.jobs if isinstance(item, _End) else item.batch.jobs):
            if job.cancelled.is_set():
                continue
            try:
                if isinstance(item, _Chunk):
                    _write_row(item, row)
                elif item.cuts is not None:
                    job.finish(item.cuts[row])
                else:
                    job.error = item.error
            except INPUT_ERRORS as error:
                job.error = describe_error(error)
            if job.error:
                job.cancelled.set()
            yield job, isinstance(item, _End) or bool(job.error)


def _write_row(chunk: _Chunk, row: int) -> None:
    jobs, window, _ = chunk.batch
    assert window is not None
    unpadded_length = int(window.valid[row].sum()) if len(jobs) > 1 else sys.maxsize
    if (step_count := unpadded_length - chunk.first_step) > 0:
        jobs[row].write({name: values[row, None, :step_count] for name, values in chunk.tensors.items()})


def _split_steps(features: Features, length: int) -> Iterator[Features]:
    for parts in zip(*(values.split(length, 1) for values in features.values()), strict=True):
        yield dict(zip(features, parts, strict=True))


def _map_in_pool(pool: ThreadPoolExecutor, function: Callable, streams: Iterable) -> Iterable:
    return pool.map(partial(call_in_inference_mode, function), streams)
