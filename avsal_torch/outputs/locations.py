"""Assignment of a file stem in the output directory to each input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import chain, count
from operator import itemgetter
from pathlib import Path, PurePosixPath

from avsal_torch.media.file_discovery import list_name_candidates
from avsal_torch.media.inputs import Input
from avsal_torch.outputs.kinds import IMAGE_OUTPUT_SUFFIXES, OUTPUT_SUFFIXES
from avsal_torch.utils.files import write_atomically
from avsal_torch.utils.hashing import hash_values
from avsal_torch.utils.output_manifest import MANIFEST_DIRECTORY, SourceInfo, get_relative_path, get_result_set_name
from avsal_torch.utils.output_set import OutputSet, ProtectedPaths

_SUFFIXES = tuple(dict.fromkeys([*OUTPUT_SUFFIXES.values(), *IMAGE_OUTPUT_SUFFIXES.values()]))


class OutputLocation(OutputSet):
    """The prediction outputs of one input.

    Args:
        directory: The directory that contains the outputs.
        stem: Their file name without the suffix.
        inputs: Paths that must not be overwritten.
    """

    def __init__(self, directory: Path, stem: str, inputs: ProtectedPaths | None = None) -> None:
        super().__init__(directory, get_result_set_name(stem), [stem + suffix for suffix in _SUFFIXES], inputs)
        self.stem = stem

    def is_occupied(self) -> bool:
        """Return whether a file exists under any of the output names."""
        return any((self.directory / name).exists() for name in self.output_names)


class Match(IntEnum):
    """How closely an input matches the input that a manifest records."""

    NONE = 0
    PATH = 1  # The file at that path has been edited or replaced.
    CONTENT = 2


class OutputLocator:
    """Finds an input's outputs in O(1) file operations, regardless of how many inputs have the same stem.

    Args:
        root: The output directory.
        inputs: All inputs of the command.
    """

    def __init__(self, root: Path, inputs: Sequence[Input] = ()) -> None:
        self._root = root
        self._protected = ProtectedPaths(path for item in inputs for path in (item.path, item.audio) if path)
        self._input_paths = {get_relative_path(item.path, root) for item in inputs}
        self._assigned_names = {item.name.casefold() for item in inputs}
        self._counters: dict[str, Iterator[int]] = {}

    def find_location(self, item: Input) -> OutputLocation | None:
        """Find the existing outputs of an input.

        Args:
            item: The input.

        Returns:
            The location whose manifest matches the content of `item`, else one that matches its path, else None.
        """
        stems = [PurePosixPath(item.name).name, *list_name_candidates(item.path)]
        with suppress(FileNotFoundError, NotADirectoryError):
            alias = self._get_alias_path(item, item.hash_content()).read_text("utf-8", "surrogateescape")
            stems.insert(1, Path(alias).name)
        candidates = (self._create_location(item, stem) for stem in dict.fromkeys(stems))
        matches = ((self.match_input(item, candidate), candidate) for candidate in candidates)
        best_match, location = max(matches, key=itemgetter(0))
        return location if best_match else None

    def match_input(self, item: Input, location: OutputLocation) -> Match:
        """Compare an input with the input that a manifest records.

        Args:
            item: The input.
            location: The outputs whose manifest is read.

        Returns:
            The closest match that applies.
        """
        manifest = location.read_manifest()
        if manifest is None or manifest.source is None or not location.is_occupied():
            return Match.NONE
        recorded_path = get_relative_path(location.directory.resolve() / manifest.source.relative_path, self._root)
        has_same_path = manifest.source.has_same_path(SourceInfo.from_path(item.path, location.directory, ""))
        # Identical inputs of one command each get separate outputs.
        if manifest.is_for_files(item.list_frame_files()) and (has_same_path or recorded_path not in self._input_paths):
            return Match.CONTENT
        return Match.PATH if has_same_path else Match.NONE

    def list_candidates(self, item: Input) -> Iterator[OutputLocation]:
        """Generate locations for an input that has no outputs yet.

        Args:
            item: The input.

        Yields:
            An infinite sequence of locations, starting with `item.name`. They may be occupied.
        """
        name, (stem, *longer_forms) = PurePosixPath(item.name), list_name_candidates(item.path)
        yield self._create_location(item, name.name)
        counter = self._counters.setdefault((name.parent / stem).as_posix().casefold(), count(1))
        for candidate in chain(longer_forms, (f"{stem}_{index}" for index in counter)):
            if (name.parent / candidate).as_posix().casefold() not in self._assigned_names:
                yield self._create_location(item, candidate)

    def register_alias(self, item: Input, content_hash: str, location: OutputLocation) -> None:
        """Write an alias file for `location` if `find_location` could not derive its stem from the input's path.

        Args:
            item: The input.
            content_hash: Its content hash, which is the key of the alias.
            location: The location of its outputs.
        """
        if location.stem != list_name_candidates(item.path)[0]:
            with write_atomically(self._get_alias_path(item, content_hash)) as temporary_path:
                temporary_path.write_text(location.stem, "utf-8", "surrogateescape")

    def _create_location(self, item: Input, stem: str) -> OutputLocation:
        return OutputLocation(self._root / PurePosixPath(item.name).parent, stem, self._protected)

    def _get_alias_path(self, item: Input, content_hash: str) -> Path:
        key = hash_values(content_hash, list_name_candidates(item.path)[0].casefold())
        return self._root / PurePosixPath(item.name).parent / MANIFEST_DIRECTORY / f"{key}.alias"
