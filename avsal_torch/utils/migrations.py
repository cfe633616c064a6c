"""The partial hashes in version 1 manifests and in the `trained_on` lists of models from before 0.6.0.

They cover a file's size and its first and last 64 kB, so they are only compared with stored values, never written.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from avsal_torch.utils.files import read_head_and_tail
from avsal_torch.utils.hashing import hash_file, hash_values

_TEXT_SUFFIXES = (".csv", ".html", ".json", ".txt", ".yaml")  # Outputs with these were hashed whole.


def hash_files_v1(files: Sequence[Path]) -> str:
    """Return the version 1 equivalent of `hashing.hash_files` for an input's `files`."""
    return hash_values([_hash_head_and_tail(file) for file in files])


def hash_output_file_v1(file: Path) -> str:
    """Return the hash that a version 1 manifest holds of an output `file`."""
    return hash_file(file) if file.suffix in _TEXT_SUFFIXES else _hash_head_and_tail(file)


def _hash_head_and_tail(file: Path) -> str:
    return hash_values(file.stat().st_size, hashlib.sha256(read_head_and_tail(file)).digest())
