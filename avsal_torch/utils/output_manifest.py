"""The JSON file that lists one set of outputs, and identifies their input by its content."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from avsal_torch.utils.files import list_files_recursively
from avsal_torch.utils.hashing import hash_file, hash_files, hash_values
from avsal_torch.utils.migrations import hash_files_v1, hash_output_file_v1

MANIFEST_DIRECTORY = ".avsal"
FORMAT_VERSION = 2


def get_manifest_path(directory: Path, set_name: str) -> Path:
    """Return the path of an output set's manifest.

    Args:
        directory: The output directory.
        set_name: The set's name. Its case is ignored, as on some file systems.

    Returns:
        A path under `MANIFEST_DIRECTORY`, which may not exist.
    """
    return directory / MANIFEST_DIRECTORY / f"{hash_values(set_name.casefold())}.json"


def get_result_set_name(stem: str) -> str:
    """Return the name of the output set that holds the prediction outputs called `stem`."""
    return f"result {stem}"


def get_relative_path(path: Path, directory: Path) -> str:
    """Make a path relative, so that it stays valid when `path` and `directory` are moved together.

    Args:
        path: The target. If it is a symbolic link, the result names the link.
        directory: The base directory.

    Returns:
        The relative path, or the absolute one if the two are on different drives.
    """
    path, directory = _resolve_parent(path), directory.resolve()
    return os.path.relpath(path, directory) if path.drive == directory.drive else str(path)


@dataclass(frozen=True)
class SourceInfo:
    """The input of a set of outputs. Its identity is `content_hash` and `selection`; the paths are only hints.

    Attributes:
        content_hash: The `hash_files` of its video or image files.
        selection: A hash of the time range, frame rate and external audio, or "" if there are none.
        relative_path: Its path from the output directory.
        path_hash: A hash of its absolute path, which a shared output directory must not reveal.
    """

    content_hash: str
    selection: str = ""
    relative_path: str = ""
    path_hash: str = ""

    @classmethod
    def from_path(cls, path: Path, directory: Path, content_hash: str, selection: str = "") -> "SourceInfo":
        """Describe an input for a manifest.

        Args:
            path: The input.
            directory: The output directory.
            content_hash: Stored unchanged.
            selection: Stored unchanged.

        Returns:
            The description, with `relative_path` and `path_hash` filled in.
        """
        return cls(content_hash, selection, get_relative_path(path, directory), hash_values(str(_resolve_parent(path))))

    def has_same_path(self, other: "SourceInfo") -> bool:
        """Return whether this input and `other` have the same absolute or relative path."""
        return self.path_hash == other.path_hash or self.relative_path == other.relative_path


@dataclass
class Manifest:
    """One set of outputs.

    Attributes:
        source: Their input, or None for a set that has none, such as a saved model.
        job: Identifies the settings that produced them.
        details: Metadata that their command reads back later.
        outputs: For each file or directory name, the `hash_output` at the time of writing.
        format_version: Version 1 hashed only the size and the first and last 64 kB of most files.
    """

    source: SourceInfo | None = None
    job: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, list[str]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> "Manifest | None":
        """Read a manifest, migrating an older format version.

        Args:
            path: From `get_manifest_path`.

        Returns:
            The manifest, or None if it is absent, corrupt or of a newer format version.
        """
        try:
            stored = json.loads(path.read_bytes())
            if "format_version" not in stored:
                stored = _migrate_v1(stored)
            if stored["format_version"] > FORMAT_VERSION:
                return None
            source = SourceInfo(**stored["source"]) if stored["source"] else None
            # An untrusted manifest must not name files outside its directory.
            outputs = {name: list(hashes) for name, hashes in stored["outputs"].items() if _is_plain_name(name)}
            return cls(source, stored["job"], dict(stored["details"]), outputs, stored["format_version"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def write(self, path: Path) -> None:
        """Write the manifest to `path` as JSON."""
        path.write_text(json.dumps(asdict(self)))

    def is_for_files(self, files: Sequence[Path]) -> bool:
        """Return whether the input had the content of `files`, as far as this format version can tell."""
        hash_source = hash_files if self.format_version > 1 else hash_files_v1
        return self.source is not None and self.source.content_hash == hash_source(files)

    def has_same_input(self, other: "Manifest") -> bool:
        """Return whether `other` has the same input content and selection. Two sets without an input count as equal."""
        if self.source is None or other.source is None:
            return self.source is other.source
        return (self.source.content_hash, self.source.selection) == (other.source.content_hash, other.source.selection)

    def hash_output(self, output: Path) -> list[str]:
        """Return the sorted hashes, one per file in `output`, of the file's relative path and content."""
        hash_member = hash_file if self.format_version > 1 else hash_output_file_v1
        return sorted(
            hash_values(file.relative_to(output).as_posix(), hash_member(file))
            for file in list_files_recursively(output)
        )


def _migrate_v1(stored: dict[str, Any]) -> dict[str, Any]:
    v1 = stored["subject"]
    source = v1 and {"content_hash": v1["content"], "relative_path": v1["way"], "path_hash": v1["place"]}
    return stored | {"source": source, "format_version": 1}


def _resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()


def _is_plain_name(name: str) -> bool:
    return Path(name).name == name and name not in ("", "..", MANIFEST_DIRECTORY)
