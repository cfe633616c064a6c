"""Writing the outputs of many inputs, sharded across worker processes, devices and machines."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, suppress
from itertools import cycle

import safetensors.torch
import torch
from tqdm import tqdm

from avsal_torch.errors import InputError
from avsal_torch.media.inputs import Input
from avsal_torch.model import Origin, SaliencyModel
from avsal_torch.outputs.output_writer import Outcome, OutputWriter
from avsal_torch.presets.components import get_stored_config
from avsal_torch.presets.factory import restore_model
from avsal_torch.presets.serialization import serialize_weights
from avsal_torch.presets.user_files import Config
from avsal_torch.utils.cluster import Shard
from avsal_torch.utils.devices import get_free_memory
from avsal_torch.utils.threads import CORES_PER_CLIP

WriterFactory = Callable[[SaliencyModel], OutputWriter]  # It must be picklable.

_GPU_BYTES_PER_WORKER = 4 << 30  # for its own CUDA context, and windows of a useful length
_CHUNKS_PER_WORKER = 4  # so that a worker that gets long files does not end long after the others
_MAX_CHUNK_SIZE = 1024  # files: a few batches of images

_worker_writer: OutputWriter


def predict_shard(
    model: SaliencyModel, inputs: Sequence[Input], create_writer: WriterFactory, shard: Shard, jobs: int | None = None
) -> int:
    """Write the outputs of this process's part of `inputs`, log each outcome, and go on past bad inputs.

    Args:
        model: The model. Each worker process gets a copy.
        inputs: All of the job's inputs, in the same order on every machine.
        create_writer: Returns the writer for the model or a copy.
        shard: This process's part.
        jobs: The number of worker processes; by default, as many as the machine's cores and memory allow.

    Returns:
        The number of inputs that failed.
    """
    inputs, writer = inputs[shard.shard_index :: shard.shard_count], create_writer(model)  # This checks the settings.
    devices = _list_devices(model.anchor.device, shard.device_count)
    if jobs is None:
        jobs = min(torch.get_num_threads() // CORES_PER_CLIP, len(inputs) // 2)
        if (free_bytes := get_free_memory(model.anchor.device)) is not None:
            jobs = min(jobs, len(devices) * free_bytes // _GPU_BYTES_PER_WORKER)
    jobs = min(max(jobs, len(devices)), len(inputs))
    outcomes = _run_workers(model, inputs, create_writer, devices, jobs) if jobs > 1 else writer.write_all(inputs)
    with closing(outcomes):
        bar = tqdm(outcomes, total=len(inputs), unit="file", leave=False, disable=True if len(inputs) == 1 else None)
        return sum(not outcome.report() for outcome in bar)


def _list_devices(device: torch.device, count: int) -> list[str]:
    if device.type != "cuda" or count == 1:
        return [str(device)] * count
    if count > torch.cuda.device_count():
        raise InputError(f"--devices is {count}, but this machine has {torch.cuda.device_count()} GPU(s)")
    return [f"cuda:{index}" for index in range(count)]


def _run_workers(
    model: SaliencyModel, inputs: Sequence[Input], create_writer: WriterFactory, devices: list[str], worker_count: int
) -> Generator[Outcome, None, None]:
    thread_count, workers_per_device = (
        max(1, torch.get_num_threads() // worker_count),
        worker_count // len(devices) or 1,
    )
    arguments = get_stored_config(model), serialize_weights(model), model.origin, create_writer, thread_count
    size = min(math.ceil(len(inputs) / (worker_count * _CHUNKS_PER_WORKER)), _MAX_CHUNK_SIZE)
    chunks = [inputs[first : first + size] for first in range(0, len(inputs), size)]
    with ExitStack() as stack:
        pools = []
        for device in devices:
            setup = (*arguments, device, 1 / workers_per_device)
            pools.append(
                ProcessPoolExecutor(workers_per_device, multiprocessing.get_context("spawn"), _start_worker, setup)
            )
            stack.callback(pools[-1].shutdown, cancel_futures=True)
        try:
            futures = [pool.submit(_write_chunk, chunk) for pool, chunk in zip(cycle(pools), chunks)]
            for future in as_completed(futures):
                yield from future.result()
        except BrokenProcessPool:
            raise InputError("a worker died, most likely for lack of memory; run again with fewer --jobs") from None
        except KeyboardInterrupt:
            for worker in multiprocessing.active_children():  # Only a terminal's Ctrl-C has reached them too.
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, signal.SIGINT)  # type: ignore[arg-type]
            raise


def _start_worker(
    config: Config,
    weights: bytes,
    origin: Origin | None,
    create_writer: WriterFactory,
    thread_count: int,
    device: str,
    memory_fraction: float,
) -> None:
    global _worker_writer
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # An idle worker has nothing to save, so it exits silently.
    tqdm.set_lock(threading.RLock())  # tqdm's own lock is a semaphore, which such an exit would leak.
    torch.set_num_threads(thread_count)
    model = restore_model(config, safetensors.torch.load(weights), "the model", device)
    model.origin, model.memory_fraction = origin, memory_fraction
    _worker_writer = create_writer(model)
    _worker_writer.show_progress = False
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _write_chunk(inputs: Sequence[Input]) -> list[Outcome]:
    try:
        signal.signal(signal.SIGINT, _interrupt_once)
        return list(_worker_writer.write_all(inputs))
    except KeyboardInterrupt:  # The parent reports it.
        os._exit(1)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt
