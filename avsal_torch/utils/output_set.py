"""Writing a set of output files as one transaction. Every command writes through `OutputSet`.

- Inputs, and files that this package did not write, are never replaced or deleted.
- An output is deleted only when a new one of the same name, for the same input, replaces it.
- Any other output that is superseded moves to `earlier/`.
"""

import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from avsal_torch.errors import InputError
from avsal_torch.utils.files import check_writable, generate_numbered_paths, remove_path, write_atomically
from avsal_torch.utils.log import log
from avsal_torch.utils.output_manifest import Manifest, get_manifest_path
from avsal_torch.utils.signatures import ARCHIVE_DIRECTORY, has_signature, has_signed_companion


class ProtectedPaths:
    """A command's inputs and their ancestor directories, which no output may replace.

    Args:
        inputs: Files or directories. Symbolic links are resolved.
    """

    def __init__(self, inputs: Iterable[Path] = ()) -> None:
        self._paths: set[Path] = set()
        for path in inputs:
            resolved = path.resolve()
            self._paths.update([resolved, *resolved.parents])

    def __contains__(self, path: Path) -> bool:
        return path.resolve() in self._paths


class OutputSet:
    """The files and directories in `directory` that one job writes together.

    Args:
        directory: The output directory. It is created if necessary.
        name: Distinguishes this set from the directory's others.
        output_names: The names of all the outputs that such a set may have.
        inputs: The paths that the job reads, which must not be overwritten.

    Example:
        >>> outputs = OutputSet(Path("out"), "greeting", ["hello.txt"])
        >>> outputs.check()  # Fail before running the job.
        >>> with outputs.stage() as staging_directory:
        ...     _ = (staging_directory / "hello.txt").write_text("Hello")
    """

    def __init__(
        self, directory: Path, name: str, output_names: Collection[str], inputs: ProtectedPaths | None = None
    ) -> None:
        self.directory, self.output_names = directory, output_names
        self._inputs = inputs or ProtectedPaths()
        self._manifest_path = get_manifest_path(directory, name)
        self._transaction_directory = self._manifest_path.with_suffix(".draft")

    def read_manifest(self) -> Manifest | None:
        """Return the manifest of the set that was last written under this name, if any."""
        return Manifest.read(self._manifest_path)

    def is_unedited(self, name: str, manifest: Manifest | None) -> bool:
        """Check that no file of an output was added or modified. Files may have been deleted.

        Args:
            name: The output's file or directory name.
            manifest: From `read_manifest`.

        Returns:
            Whether the output exists and contains only files that `manifest` lists.
        """
        if manifest is None or name not in manifest.outputs or not (self.directory / name).exists():
            return False
        return set(manifest.hash_output(self.directory / name)) <= set(manifest.outputs[name])

    def is_intact(self, name: str, manifest: Manifest) -> bool:
        """Check that no file of an output was added, modified or deleted.

        Args:
            name: The output's file or directory name.
            manifest: From `read_manifest`.

        Returns:
            Whether the output is exactly as `manifest` lists it.
        """
        path = self.directory / name
        return path.exists() and manifest.hash_output(path) == manifest.outputs.get(name)

    def check(self, names: Collection[str] | None = None) -> None:
        """Raise `InputError` if writing would overwrite an input, or a file that this package did not write.

        Args:
            names: The outputs to be written; by default, all of `output_names`.
        """
        check_writable(self.directory)
        manifest, names = self.read_manifest(), self.output_names if names is None else names
        for name in self._list_existing(names, manifest):
            path = self.directory / name
            if path in self._inputs and (name in names or self._is_managed(name, manifest)):
                raise InputError(f"{path} is an input and would be overwritten; choose another output directory")
            if name in names and not self._is_recognized(name, manifest):
                raise InputError(
                    f"{path} would be overwritten, but this command did not write it, or it has changed since; "
                    "move it, or choose another output directory"
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock on this set, across processes and threads. Block until it is available."""
        check_writable(self._manifest_path.parent)
        try:
            self._file_lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another command that is writing the same files in %s", self.directory)
            self._file_lock.acquire()
        try:
            yield
        finally:
            self._file_lock.release()

    @contextmanager
    def stage(
        self, manifest: Manifest | None = None, keep: Collection[str] = (), archive: Collection[str] = ()
    ) -> Iterator[Path]:
        """Stage a new set, which supersedes the existing one if the block succeeds.

        Args:
            manifest: Describes the new set. Its `outputs` are filled in here.
            keep: Names of existing outputs that remain part of the set, unless they are staged too.
            archive: Names of existing outputs that contain more than their replacements, and so move to `earlier/`.

        Yields:
            An empty staging directory, in which to write the outputs.
        """
        with self.lock():
            self.clean_up()  # The lock is held, so any content was left by a killed process.
            transaction = self._transaction_directory
            try:
                (transaction / "new").mkdir(parents=True)
                yield transaction / "new"
                self._commit(transaction, manifest or Manifest(), keep, archive)
            finally:
                self.clean_up()

    def update_manifest(self, manifest: Manifest) -> None:
        """Store `manifest` for the outputs as they are, for example after their input has moved."""
        with self.lock(), write_atomically(self._manifest_path) as temporary_path:
            replace(manifest, outputs=(self.read_manifest() or manifest).outputs).write(temporary_path)

    @cached_property
    def _file_lock(self) -> FileLock:
        return FileLock(self._manifest_path.with_suffix(".lock"))

    def _list_existing(self, names: Iterable[str], manifest: Manifest | None) -> list[str]:
        candidates = dict.fromkeys([*names, *self.output_names, *(manifest.outputs if manifest else [])])
        return [name for name in candidates if os.path.lexists(self.directory / name)]

    def _is_recognized(self, name: str, manifest: Manifest | None) -> bool:
        """Return whether the current content of `name` is this package's output."""
        path = self.directory / name
        # A manifest lists all the companions of a signed file, so a user's file is not mistaken for one.
        return has_signature(path) or (self.is_unedited(name, manifest) if manifest else has_signed_companion(path))

    def _is_managed(self, name: str, manifest: Manifest | None) -> bool:
        """Return whether `name` was this package's output, even if it has been edited since."""
        return (manifest is not None and name in manifest.outputs) or self._is_recognized(name, manifest)

    def _commit(self, transaction: Path, manifest: Manifest, keep: Collection[str], archive: Collection[str]) -> None:
        staged = {path.name: manifest.hash_output(path) for path in sorted((transaction / "new").iterdir())}
        self.check(staged)  # Check again, because the job may have taken hours.
        previous = self.read_manifest()
        kept = {name: previous.outputs[name] for name in keep if name not in staged} if previous else {}
        superseded = [name for name in self._list_existing(staged, previous) if name not in kept]
        superseded = [name for name in superseded if self._is_managed(name, previous)]
        is_same_input = previous is not None and previous.has_same_input(manifest)
        replaced = [name for name in staged.keys() - archive if is_same_input and self.is_unedited(name, previous)]

        replace(manifest, outputs=kept | staged).write(transaction / "new.json")
        (transaction / "old").mkdir()
        # Move all old files out before any new one in, so that the directory never mixes two jobs' outputs.
        _rename_all(
            [
                *((self.directory / name, transaction / "old" / name) for name in superseded),
                *[(self._manifest_path, transaction / "old.json")] * self._manifest_path.exists(),
                (transaction / "new.json", self._manifest_path),
                *((transaction / "new" / name, self.directory / name) for name in staged),
            ]
        )
        for name in replaced:
            remove_path(transaction / "old" / name)

    def clean_up(self) -> None:
        """Move the superseded outputs of the last transaction to `earlier/`, and delete its rest. Hold the lock."""
        transaction = self._transaction_directory
        if names := sorted(path.name for path in (transaction / "old").glob("*")):
            candidates = generate_numbered_paths(self.directory / ARCHIVE_DIRECTORY / time.strftime("%Y%m%d-%H%M%S"))
            archive = next(path for path in candidates if not any(os.path.lexists(path / name) for name in names))
            check_writable(archive)
            for name in names:
                (transaction / "old" / name).rename(archive / name)
            log.warning("%s: superseded, and moved to %s", ", ".join(names), archive)
        shutil.rmtree(transaction, ignore_errors=True)


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename each source to its target. If one fails, as for an open file on Windows, undo the others."""
    completed_moves = []
    try:
        for source, target in moves:
            source.rename(target)
            completed_moves.append((source, target))
    except BaseException:
        for source, target in reversed(completed_moves):
            target.rename(source)
        raise
