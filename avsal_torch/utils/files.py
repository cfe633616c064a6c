"""File system helpers."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from avsal_torch.errors import InputError

AnyPath = str | PathLike[str]

_CHUNK_BYTES = 64 << 10


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace a file atomically, so that a reader sees either the old content or all of the new.

    A command's outputs go through `output_set.OutputSet` instead.

    Args:
        path: The destination. Its directory is created if necessary.

    Yields:
        A hidden temporary path in the same directory, which is renamed to `path` if the block succeeds.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.part{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(directory: Path) -> Path:
    """Create an output directory, and raise `InputError` if it is not writable, so that a job fails before it runs.

    Args:
        directory: It may already exist.

    Returns:
        `directory`.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Avoid tempfile: on Windows it retries two billion names in a directory that denies access.
        (probe := directory / f".{secrets.token_hex(8)}.probe").touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        cause = "it is a file" if directory.is_file() else error.strerror
        raise InputError(f"cannot write to the directory {directory}: {cause}") from None
    return directory


def list_files_recursively(path: Path) -> list[Path]:
    """Return the files under the directory `path`, except file managers' metadata, or `[path]` for a file."""
    if not path.is_dir():
        return [path]
    return [file for file in path.rglob("*") if not file.is_dir() and file.name not in (".DS_Store", "Thumbs.db")]


def read_head_and_tail(path: Path) -> bytes:
    """Return the first and the last 64 KiB of the file at `path`, or all of a smaller file."""
    with path.open("rb") as file:
        head = file.read(_CHUNK_BYTES)
        file.seek(max(len(head), file.seek(0, os.SEEK_END) - _CHUNK_BYTES))
        return head + file.read()


def make_missing_path_error(path: Path) -> InputError:
    """Make the error for a path that does not exist.

    Args:
        path: The missing path. The caller adds it to the message.

    Returns:
        An error that names a broken link's target, or suggests the closest name in the parent directory.
    """
    if path.is_symlink():
        return InputError(f"it is a symbolic link to {path.readlink()}, which does not exist")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    matches = get_close_matches(path.name, siblings, n=1)
    hint = f"; did you mean '{path.parent / matches[0]}'?" if matches else ""
    return InputError(f"no such file or directory{hint}")


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then `path` with _1, _2 and so on appended to its stem, without end."""
    yield path
    yield from (path.with_stem(f"{path.stem}_{number}") for number in count(1))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, and raise `InputError` if the file is malformed.

    Args:
        path: The JSON file.

    Returns:
        The parsed object.
    """
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged") from None
