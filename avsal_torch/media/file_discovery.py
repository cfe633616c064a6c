"""Directory listing in natural sort order, and unique output names for inputs."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path

from avsal_torch.media.images import detect_image_kind
from avsal_torch.utils.signatures import is_output

# fmt: off
IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm",
    ".png", ".ppm", ".tif", ".tiff", ".webp",
}
VIDEO_SUFFIXES = {
    ".3g2", ".3gp", ".asf", ".avi", ".dv", ".f4v", ".flv", ".gif", ".h264", ".hevc", ".m2ts", ".m4v", ".mkv",
    ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m",
}
# fmt: on
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

_INTEGER_PATTERN, _DECIMAL_PATTERN = r"(\d+)", r"(\d+(?:[.,]\d+)?)"


def list_files(directory: Path, suffixes: set[str]) -> list[Path]:
    """List the files in a directory, except hidden files and this package's outputs.

    Args:
        directory: The directory, which is not searched recursively.
        suffixes: Lowercase suffixes to include. If they cover `IMAGE_SUFFIXES`, images without a suffix match too.

    Returns:
        The paths, in natural order.
    """

    def is_selected(path: Path) -> bool:
        if path.name.startswith("."):
            return False
        if not path.suffix:
            return suffixes >= IMAGE_SUFFIXES and path.is_file() and detect_image_kind(path) is not None
        # A broken symbolic link is listed, so that opening it reports the cause.
        is_file = path.is_file() or (path.is_symlink() and not path.exists())
        return is_file and path.suffix.lower() in suffixes and not is_output(path)

    return sort_naturally(filter(is_selected, directory.iterdir()))


def list_subdirectories(directory: Path) -> list[Path]:
    """List the immediate subdirectories, except hidden ones and this package's outputs.

    Args:
        directory: The parent directory.

    Returns:
        The paths, in natural order.
    """
    subdirectories = (path for path in directory.iterdir() if path.is_dir() and not path.name.startswith("."))
    return sort_naturally(path for path in subdirectories if not is_output(path))


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort paths by name, ignoring case and comparing embedded numbers by value.

    Args:
        paths: The paths to sort.

    Returns:
        The paths, with frame2 before frame10, t0.25 before t0.5, and shot1.9 before shot1.10.
    """
    paths = sorted(paths)
    pattern = _INTEGER_PATTERN if _has_counter_after_separator(paths) else _DECIMAL_PATTERN

    def make_sort_key(path: Path) -> list[str | tuple[int, str]]:
        parts = re.split(pattern, path.name.casefold(), flags=re.ASCII)
        return [_parse_decimal(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(paths, key=make_sort_key)


def _parse_decimal(number: str) -> tuple[int, str]:
    """Split `number` into its integer part and decimal digits, which sort exactly at any precision."""
    integer_part, _, decimals = number.replace(",", ".").partition(".")
    return int(integer_part), decimals.rstrip("0")


def _has_counter_after_separator(paths: list[Path]) -> bool:
    """Return whether the digits after the decimal separator are a consecutive counter rather than a fraction."""
    counters = defaultdict(set)
    for path in paths:
        if match := re.match(r"(.*\d)[.,](\d+)", path.stem, re.ASCII):
            counters[match[1]].add(match[2])
    for group in counters.values():
        # A counter is zero-padded to a fixed width or unpadded; decimals such as 0.05 and 0.1 are neither.
        if len({len(digits) for digits in group}) > 1 and any(digits != str(int(digits)) for digits in group):
            return False
    steps = [b - a for group in counters.values() for a, b in pairwise(sorted(map(int, group)))]
    return steps.count(1) > len(steps) / 2


def make_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return a case-insensitively unique name per path: its stem, with its directory, suffix or a number if needed."""
    all_candidates = [list_name_candidates(path) for path in paths]
    name_counts = [Counter(name.casefold() for name in column) for column in zip(*all_candidates, strict=True)]
    assigned_names = {stem.casefold() for stem, *_ in all_candidates if name_counts[0][stem.casefold()] == 1}
    counters: dict[str, Iterator[int]] = {}
    names = []
    for candidates in all_candidates:
        name = stem = candidates[0]
        if name_counts[0][stem.casefold()] > 1:
            unique = (
                candidate
                for candidate, counts in zip(candidates, name_counts, strict=True)
                if counts[candidate.casefold()] == 1
            )
            name = next(unique, "")
            while not name or name.casefold() in assigned_names:
                name = f"{stem}_{next(counters.setdefault(stem.casefold(), count(1)))}"
        assigned_names.add(name.casefold())
        names.append(name)
    return names


def list_name_candidates(path: Path) -> tuple[str, str, str]:
    """List the candidate output names of an input, in order of preference.

    Args:
        path: The input file or directory.

    Returns:
        `STEM`, `PARENT_STEM` and `STEM_SUFFIX`.
    """
    path = Path(os.path.normpath(path.absolute()))
    stem = path.name if path.is_dir() else path.stem
    return stem, f"{path.parent.name}_{stem}", f"{stem}_{path.suffix[1:]}"
