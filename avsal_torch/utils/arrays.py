"""Reading, writing and appending to arrays that may be larger than memory."""

import mmap
import struct
import sys
import tempfile
import tokenize
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

# Raised when reading an archive that is truncated, corrupt or of another format.
CORRUPT_ARCHIVE_ERRORS = (
    KeyError,
    ValueError,
    TypeError,
    AttributeError,
    EOFError,
    RuntimeError,  # zipfile's error for an unknown compression method or the encryption flag
    struct.error,
    zlib.error,
    zipfile.BadZipFile,
    tokenize.TokenError,
)

_IN_MEMORY_BYTES = 32 << 20  # Larger arrays stay on disk.
_MAX_SPOOLED_BYTES = 1 << 20  # A single image's maps need no temporary file.
_CAN_RENAME_MAPPED_FILES = sys.platform != "win32"
_BLOCK_BYTES = 8 << 20
_ZIP_HEADER_BYTES = 30  # the fixed part of a member's local header
_ZIP_LENGTHS_OFFSET = 26  # in that header, of the lengths of the file name and the extra field


def open_array(path: Path, name: str) -> np.ndarray:
    """Open one array of an `.npz` archive. `np.load` can memory-map only `.npy` files.

    Args:
        path: The archive.
        name: The array's key.

    Returns:
        The array, memory-mapped unless it is compressed. On Windows a temporary copy is mapped, because a mapped
        file cannot be renamed or replaced there.
    """
    with zipfile.ZipFile(path) as archive, archive.open(entry := archive.getinfo(f"{name}.npy")) as member:
        if entry.compress_type != zipfile.ZIP_STORED or npy.read_magic(member) != (1, 0):
            member.seek(0)
            return npy.read_array(member)
        shape, is_fortran_order, dtype = npy.read_array_header_1_0(member)
        header_bytes = member.tell()
    if dtype.hasobject:
        raise ValueError(f"array '{name}' has dtype object, and pickled data is never loaded")
    with path.open("rb") as file:
        file.seek(entry.header_offset + _ZIP_LENGTHS_OFFSET)
        offset = entry.header_offset + _ZIP_HEADER_BYTES + sum(struct.unpack("<HH", file.read(4))) + header_bytes
    mapped = np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran_order else "C")
    if _CAN_RENAME_MAPPED_FILES or not mapped.ndim or not mapped.size:
        return mapped
    copy = ArrayBuffer()
    for block in iterate_blocks(mapped):
        copy.append(block)
    return copy.finish()


def write_npy(file: IO[bytes], array: np.ndarray) -> None:
    """Write an array like `np.save`, but in blocks, so that a memory-mapped array is never fully resident.

    Args:
        file: Open for binary writing.
        array: Of at least one dimension.
    """
    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array) | {"fortran_order": False})
    for block in iterate_blocks(array):
        file.write(block.tobytes())


def iterate_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Iterate over an array in blocks, releasing the pages of a read-only memory map after each.

    Args:
        array: (N, ...).

    Yields:
        Copies (n, ...) of consecutive rows, of about 8 MiB each.
    """
    rows_per_block = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows_per_block):
        yield np.array(array[start : start + rows_per_block])
        if isinstance(array.base, mmap.mmap) and not array.flags.writeable and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)


class ArrayBuffer:
    """An array that grows along its first axis, backed by an anonymous temporary file that a crash cannot leak.

    Args:
        temporary_directory: Where the file is created; by default, the system's temporary directory.
    """

    def __init__(self, temporary_directory: Path | None = None) -> None:
        directory = None if temporary_directory is None else str(temporary_directory)
        self._file = tempfile.SpooledTemporaryFile(_MAX_SPOOLED_BYTES, dir=directory)  # noqa: SIM115
        self._row_template = np.empty(1)

    def append(self, rows: np.ndarray) -> None:
        """Append `rows` (n, ...), whose trailing shape and dtype must match those of the previous rows."""
        self._row_template = np.empty(rows.shape[1:], rows.dtype)
        self._file.write(np.ascontiguousarray(rows).data)

    def finish(self) -> np.ndarray:
        """Close the buffer and return all rows (N, ...). The result is memory-mapped if it exceeds 32 MiB."""
        with self._file as file:
            byte_count = file.tell()
            file.seek(0)
            shape = (byte_count // self._row_template.nbytes, *self._row_template.shape)
            if byte_count <= _IN_MEMORY_BYTES:
                file.readinto((rows := np.empty(shape, self._row_template.dtype)).data)
                return rows
            return np.memmap(file, self._row_template.dtype, "r", shape=shape)


def create_array_buffers(temporary_directory: Path | None) -> dict[str, ArrayBuffer]:
    """Create a dictionary of array buffers.

    Args:
        temporary_directory: As for `ArrayBuffer`.

    Returns:
        A `defaultdict` that creates an empty `ArrayBuffer` for each new key.
    """
    return defaultdict(lambda: ArrayBuffer(temporary_directory))
