"""Content hashes, for detecting changes."""

import hashlib
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # FAT's, the coarsest in use


def hash_values(*parts: object) -> str:
    """Hash values by their `repr`.

    Args:
        parts: Plain values, such as numbers, strings and lists of them.

    Returns:
        32 hexadecimal digits.
    """
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def hash_weights(weights: Mapping[str, "Tensor"]) -> str:
    """Hash the names and bytes of tensors.

    Args:
        weights: A state dict, on any device.

    Returns:
        16 hexadecimal digits.
    """
    from avsal_torch.utils.devices import download  # Imported lazily, because it imports torch.

    digest = hashlib.sha256()
    for name, values in sorted(download(weights).items()):
        digest.update(name.encode() + values.numpy().tobytes())
    return digest.hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Hash a whole file. Within a process, an unchanged file is read only once.

    Args:
        path: The file.

    Returns:
        The hexadecimal SHA-256.
    """
    file_stat = path.stat()
    # A recently modified file may change again within the resolution of its timestamps.
    if time.time_ns() - max(file_stat.st_mtime_ns, file_stat.st_ctime_ns) < _TIMESTAMP_RESOLUTION_NS:
        return _hash_file(path)
    cache_key = (file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
    return _hash_file_cached(path.absolute(), cache_key)


def hash_files(files: Iterable[Path]) -> str:
    """Hash the content of several files. Their names and timestamps are ignored.

    Args:
        files: Their order matters.

    Returns:
        32 hexadecimal digits.
    """
    return hash_values([hash_file(file) for file in files])


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1 << 18)
def _hash_file_cached(path: Path, cache_key: object) -> str:
    return _hash_file(path)
