"""Discovery of the results in an output directory, and of the inputs and models that produced them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from avsal_torch.media.file_discovery import list_subdirectories, sort_naturally
from avsal_torch.media.inputs import Input
from avsal_torch.model import Origin
from avsal_torch.outputs.kinds import OUTPUT_SUFFIXES, RESULT_KINDS
from avsal_torch.outputs.locations import OutputLocation
from avsal_torch.presets.search_path import list_presets
from avsal_torch.presets.serialization import find_absolute_paths
from avsal_torch.utils.output_manifest import Manifest, get_relative_path
from avsal_torch.utils.signatures import has_signature

SUMMARY_FILE_NAME = "card.json"  # in a report directory: the summary that an index page shows


@dataclass
class StoredOutputs:
    """The outputs of one input on disk: a result, a report, or both.

    Attributes:
        directory: The directory that contains them.
        name: Their stem, prefixed with the subdirectory relative to the searched directory.
        maps_path: The result file, if it exists.
        report_path: The report directory, if it exists.
    """

    directory: Path
    name: str
    maps_path: Path | None
    report_path: Path | None

    @classmethod
    def from_path(cls, path: Path, name_prefix: Path = Path()) -> "StoredOutputs":
        """Collect the outputs that belong to a result or a report.

        Args:
            path: A result file or a report directory.
            name_prefix: The subdirectory to prefix `name` with.

        Returns:
            `path`, together with the report of the same stem if there is one.
        """
        stem = _get_stem(path)
        report_path = path.with_name(stem + OUTPUT_SUFFIXES["report"])
        return cls(
            path.parent,
            (name_prefix / stem).as_posix(),
            path if path.is_file() else None,
            report_path if report_path.is_dir() else None,
        )

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest of the outputs, or an empty one if it is missing."""
        return OutputLocation(self.directory, Path(self.name).name).read_manifest() or Manifest()

    @property
    def model_path(self) -> Path | None:
        """The model directory or YAML file, if the model was loaded from one."""
        return self._get_argument_path("model")

    def find_input(self, file_name: str = "", content_hash: str | None = None) -> Input | None:
        """Find the input at the path in the manifest, or else under `file_name` in `directory`.

        Args:
            file_name: The input's name, as stored in the result.
            content_hash: The input's hash, as stored in the result. It is used if the manifest is missing.

        Returns:
            The input, or None if it is missing or its content has changed.
        """
        source, audio = self.manifest.source, self._get_argument_path("audio")
        options = [self._arguments.get(name) for name in ("fps", "start", "end")]
        for path in filter(None, [source.relative_path if source else "", Path(file_name).name]):
            item = Input(self._resolve_path(path), self.name, audio if audio and audio.is_file() else None, *options)
            if not (item.path.is_file() or (item.fps and item.path.is_dir())):
                continue
            if source is None and content_hash in (None, item.hash_content()):
                return item
            if self.manifest.is_for_files(item.list_frame_files()):
                return item
        return None

    def restore_paths(self, override: str) -> str:
        """Restore the directories of the files in an override, which only the manifest stores.

        Args:
            override: One of the result's overrides, with bare file names.

        Returns:
            The override with paths that are valid in the working directory.
        """
        for path in map(self._resolve_path, self._arguments.get("override_files", [])):
            before, name, after = override.rpartition(path.name)
            override = before + (str(path) if name and before[-1:] in "=:,['\" " else name) + after
        return override

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.manifest.details.get("arguments", {})

    def _get_argument_path(self, argument: str) -> Path | None:
        return self._resolve_path(relative_path) if (relative_path := self._arguments.get(argument)) else None

    def _resolve_path(self, relative_path: str) -> Path:
        """Resolve a path from the manifest. The result is relative if it is inside the working directory."""
        path = Path(os.path.normpath(self.directory.resolve() / relative_path))
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def is_stored_output(path: Path) -> bool:
    """Check whether the viewer can open a path as a stored output.

    Args:
        path: A file or directory.

    Returns:
        True for a result file, and for a report directory that can be displayed without its result.
    """
    if path.name.endswith(OUTPUT_SUFFIXES["report"]):
        return (path / SUMMARY_FILE_NAME).is_file()
    return path.suffix in (".npz", ".mkv") and has_signature(path)


def list_stored_outputs(directory: Path, name_prefix: Path = Path()) -> Iterator[StoredOutputs]:
    """Search a directory recursively for results and reports.

    Args:
        directory: The directory to search. Symbolic links to directories are not followed.
        name_prefix: The subdirectory to prefix each `StoredOutputs.name` with.

    Yields:
        The outputs of each input, in natural sort order.
    """
    paths = [path for path in directory.iterdir() if not path.name.startswith(".") and is_stored_output(path)]
    # The last path of each stem wins: .npz is preferred to .mkv, and .mkv to a report.
    by_stem = {_get_stem(path): path for path in sorted(paths, key=lambda p: (p.is_file(), p.suffix == ".npz"))}
    yield from (StoredOutputs.from_path(path, name_prefix) for path in sort_naturally(by_stem.values()))
    for subdirectory in list_subdirectories(directory):
        if not subdirectory.is_symlink() and os.access(subdirectory, os.R_OK):
            yield from list_stored_outputs(subdirectory, name_prefix / subdirectory.name)


def describe_arguments(item: Input, origin: Origin | None, directory: Path) -> dict[str, Any]:
    """Collect the command arguments that a manifest stores in addition to the input path.

    Args:
        item: The input.
        origin: The name and overrides that the model was loaded with, if known.
        directory: The output directory.

    Returns:
        JSON-serializable arguments, with paths relative to `directory`.
    """
    is_path = origin is not None and origin.name not in list_presets()
    paths = [path for override in (origin.overrides if origin else []) for path in find_absolute_paths(override)]
    return {
        "model": get_relative_path(Path(origin.name), directory) if origin and is_path else None,
        "audio": item.audio and get_relative_path(item.audio, directory),
        "override_files": [get_relative_path(Path(path), directory) for path in paths],
        **{name: getattr(item, name) for name in ("fps", "start", "end")},
    }


def get_model_name(config: Mapping[str, Any]) -> str:
    """Get the display name of a result's model.

    Args:
        config: The `Result.config`.

    Returns:
        The name that the model was loaded with or, if that is unknown, its stream names joined by " + ".
    """
    return str(config.get("name") or " + ".join(config["model"]["streams"]))


def _get_stem(path: Path) -> str:
    suffixes = [OUTPUT_SUFFIXES[kind] for kind in (*RESULT_KINDS, "report")]
    return next((path.name.removesuffix(suffix) for suffix in suffixes if path.name.endswith(suffix)), path.stem)
