"""Selecting a device, moving tensors to and from it, and controlling its floating-point precision."""

import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.utils.log import log

_WITHOUT_FLOAT64 = ("mps",)  # device types


def resolve_device(name: str) -> torch.device:
    """Validate a device name.

    Args:
        name: A torch device name, or "auto" for a GPU if this build of torch can use one, and otherwise the CPU.

    Returns:
        The device.
    """
    if name == "cpu":
        return torch.device(name)
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        has_cuda = torch.cuda.is_available() and not get_cuda_unavailable_reason()
        return torch.device("cuda" if has_cuda else "mps" if has_mps else "cpu")
    choices = ["cpu", *["mps"] * has_mps]
    if torch.cuda.is_available():
        choices += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if str(name) not in choices:
        reason = get_cuda_unavailable_reason() if str(name).startswith("cuda") else None
        raise InputError(f"no device '{name}' on this machine; {reason or 'choose from auto, ' + ', '.join(choices)}")
    return torch.device(name)


def select_device(name: str, is_multiprocess: bool = False) -> str:
    """Select and log a command's device. If "auto" cannot use an NVIDIA GPU that is present, log the reason.

    Args:
        name: As for `resolve_device`.
        is_multiprocess: Several processes share the machine. Each then selects the GPU of its local rank, so that
            none allocates memory on another's.

    Returns:
        The device's name.
    """
    if is_multiprocess and torch.cuda.is_available() and (name == "auto" or name.startswith("cuda")):
        rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        name = f"cuda:{rank % torch.cuda.device_count()}"
    device = resolve_device(name)
    log.info("Running on %s", device)
    if name == "auto" and device.type == "cpu" and (reason := get_cuda_unavailable_reason()):
        log.warning("not using the GPU: %s", reason)
    return str(device)


def get_cuda_unavailable_reason() -> str | None:
    """Return the reason and the remedy if the machine has an NVIDIA GPU that torch cannot use, and otherwise None."""
    torch_version, remedy = f"torch {torch.__version__}", "the README says how to install another build"
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda")
        except RuntimeError as error:
            detail = str(error).splitlines()[0]
            return f"{torch_version} cannot run on the GPU ({detail}); if the GPU is too old or too new, {remedy}"
        return None
    if not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda is None:
        return f"{torch_version} was built without CUDA; {remedy}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES='{visible}' hides the GPU"
    return f"{torch_version} needs a driver for CUDA {torch.version.cuda}; if nvidia-smi shows an older one, {remedy}"


def get_free_memory(device: torch.device) -> int | None:
    """Return the bytes that this process can still allocate on `device`, counting torch's cache, or None for a CPU."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    if device.type == "mps":  # Only half, because the host shares this memory.
        return torch.mps.recommended_max_memory() // 2 - torch.mps.current_allocated_memory()
    return None


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device, asynchronously where that is safe, which is to a CUDA device.

    Args:
        values: Of any shape.
        device: The destination.

    Returns:
        The tensor on `device`, or `values` itself if it is already there.
    """
    return values.to(device, non_blocking=device.type == "cuda")


def download(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to the CPU, with one transfer per dtype.

    Args:
        tensors: Of any shapes, by name.

    Returns:
        The detached CPU tensors, by name.
    """
    result = {name: values.detach() for name, values in tensors.items()}
    names_by_dtype = defaultdict(list)
    for name, values in result.items():
        if not values.is_cpu:
            names_by_dtype[values.dtype].append(name)
    for names in names_by_dtype.values():
        flat = torch.cat([result[name].flatten() for name in names]).cpu()
        for name, part in zip(names, flat.split([result[name].numel() for name in names]), strict=True):
            result[name] = part.view(result[name].shape)
    return result


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU if `device` does not support float64, as on Apple GPUs."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def to_float64(values: Tensor) -> Tensor:
    """Return `values` as float64, on the device that `get_float64_device` gives."""
    return values.to(get_float64_device(values.device)).double()


class _FullPrecisionContext:
    """Disables TF32, and bfloat16 on a CPU. The flags are process-wide, so the last thread to exit restores them."""

    def __init__(self, *backends: Any) -> None:
        self._backends = backends
        self._lock, self._entry_count = threading.Lock(), 0
        self._saved_precisions: list[str] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._saved_precisions = [backend.fp32_precision for backend in self._backends]
                self._set_precisions(["ieee"] * len(self._backends))
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._set_precisions(self._saved_precisions)

    def _set_precisions(self, precisions: list[str]) -> None:
        for backend, precision in zip(self._backends, precisions, strict=True):
            backend.fp32_precision = precision


_BACKENDS: Any = torch.backends
_CUDA_CONTEXT = _FullPrecisionContext(_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv)
_CPU_CONTEXT = _FullPrecisionContext(_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32 within the block.

    Least-squares fits and optical flow subtract nearly equal numbers, which reduced precision cannot resolve.

    Args:
        device: The device whose backend is affected.
    """
    with _CUDA_CONTEXT if device.type == "cuda" else _CPU_CONTEXT, torch.autocast(device.type, enabled=False):
        yield
