"""Resolution of user-supplied paths to input clips and images."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from avsal_torch.errors import InputError
from avsal_torch.media.audio import read_audio_duration
from avsal_torch.media.file_discovery import (
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    list_files,
    list_subdirectories,
    make_unique_names,
)
from avsal_torch.media.images import AnimationSource, ImageSequenceSource, detect_image_kind
from avsal_torch.media.source import AudioSource, Source
from avsal_torch.media.video import VideoSource
from avsal_torch.ops.resampling import check_fps
from avsal_torch.utils.files import AnyPath, make_missing_path_error
from avsal_torch.utils.hashing import hash_file, hash_files, hash_values
from avsal_torch.utils.log import log

_SINGLE_IMAGE_FPS = 25.0
# External audio that is shorter than the video by more than either tolerance causes a warning.
_AUDIO_DURATION_TOLERANCE_S, _AUDIO_DURATION_RELATIVE_TOLERANCE = 1.0, 0.25


@dataclass(unsafe_hash=True)  # Never mutated, but Lightning rejects a frozen dataclass in a batch.
class Input:
    """The specification of one clip or image. Creating it reads no file.

    Args:
        path: A video, an image, or a directory of frames.
        name: The stem of its outputs. With a recursive search it includes their relative directory.
        audio: An audio file that starts at the first frame.
        fps: Frame rate of a directory of frames.
        start: Frames whose timestamp is before this time, in seconds, get no maps.
        end: Frames whose timestamp is at or after this time, in seconds, get no maps.
    """

    path: Path
    name: str = ""
    audio: Path | None = None
    fps: float | None = None
    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        start, end = -math.inf if self.start is None else self.start, math.inf if self.end is None else self.end
        if not start < end:
            raise InputError(f"start ({start:g} s) must come before end ({end:g} s)")

    def open(self) -> Source:
        """Read the headers and apply the time range.

        Returns:
            The source, from which frames can be decoded.

        Raises:
            InputError: The input is missing or cannot be decoded.
        """
        source = self._open_frame_source()
        if self.audio is not None:
            _attach_audio(source, self.audio)
        if self.start is not None or self.end is not None:
            source.start = -math.inf if self.start is None else self.start
            source.end = math.inf if self.end is None else self.end
            if source.expected_frame_count:
                end = min(source.end, source.first_timestamp + source.expected_frame_count / source.fps)
                source.expected_frame_count = max(
                    0, round((end - max(source.start, source.first_timestamp)) * source.fps)
                )
        return source

    def list_files(self) -> list[Path]:
        """List all files that this input reads, including the external audio file."""
        return self.list_frame_files() + ([self.audio] if self.audio else [])

    def hash_content(self) -> str:
        """Return the hash of the full content of the video or image files, which identifies this input."""
        return hash_files(self.list_frame_files())

    def hash_audio(self) -> str | None:
        """Return the hash of the external audio file, or None if there is none."""
        return hash_file(self.audio) if self.audio else None

    def hash_selection(self) -> str:
        """Return a hash of the time range, frame rate and external audio, or "" if none of them is set."""
        numbers = [None if value is None else float(value) for value in (self.fps, self.start, self.end)]
        audio_hash = self.hash_audio()
        return hash_values(numbers, audio_hash) if audio_hash or numbers != [None] * 3 else ""

    def list_frame_files(self) -> list[Path]:
        """List the video or image file, or the images in the directory of frames."""
        return list_files(self.path, IMAGE_SUFFIXES) if self.path.is_dir() else [self.path]

    def _open_frame_source(self) -> Source:
        if not self.path.exists():
            raise make_missing_path_error(self.path)
        if self.path.is_dir():
            files = self.list_frame_files()
            if not files:
                expected = "videos or images" if self.fps is None else "images, which --fps requires"
                raise InputError(f"the directory contains no {expected}; use --recursive to search subdirectories")
            if self.fps is None:
                raise InputError("a directory of frames needs a frame rate (--fps)")
            check_fps(self.fps)
            return ImageSequenceSource.open(self.path, files, self.fps)
        match detect_image_kind(self.path):
            case "single":
                return ImageSequenceSource.open(self.path, [self.path], _SINGLE_IMAGE_FPS)
            case "multipage" if self.fps is not None:
                check_fps(self.fps)
                return AnimationSource.open(self.path, self.fps)
            case "multipage":
                source = ImageSequenceSource.open(self.path, [self.path], _SINGLE_IMAGE_FPS)
                source.add_warning("only the first of its pages is read; --fps reads them all as the frames of a clip")
                return source
            case "animation":
                return AnimationSource.open(self.path)
        if self.fps is not None:
            raise InputError("--fps is for directories of frames; a video's timestamps set its frame rate")
        return VideoSource.open(self.path)


def find_inputs(
    paths: Iterable[AnyPath],
    audio: Path | None = None,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    recursive: bool = False,
) -> list[Input]:
    """Expand paths to inputs, without duplicates and with unique names.

    Args:
        paths: Files and directories. Without `fps`, each video and image in a directory is an input.
        audio: An audio file that starts at the first frame. It requires exactly one input.
        fps: Read each directory as one clip of frames at this frame rate.
        start: Start of every input's time range, in seconds.
        end: End of every input's time range, in seconds, exclusive.
        recursive: Also search subdirectories. The names then include the relative directory.

    Returns:
        The inputs, in the order of `paths` and in natural order within a directory.
    """
    found: dict[str, tuple[Path, Path]] = {}
    for path in map(Path, paths):
        entries = list(_search_directory(path, fps is not None, recursive)) if path.is_dir() else []
        files = [file for file, _ in entries]
        if audio is not None and len(files) > 1 and all(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
            raise InputError(f"{path}: a directory of frames with --audio also needs --fps")
        for file, subdirectory in entries or [(path, Path())]:  # An empty directory raises an error when it is opened.
            # Symbolic links are not resolved, so that each is a separate input.
            found.setdefault(os.path.abspath(file), (file, subdirectory))  # noqa: PTH100
    if audio is not None and len(found) > 1:
        raise InputError(f"--audio applies to one clip, but there are {len(found)} inputs")
    files_by_subdirectory = defaultdict(list)
    for file, subdirectory in found.values():
        files_by_subdirectory[subdirectory].append(file)
    names = {
        file: (subdirectory / name).as_posix()
        for subdirectory, files in files_by_subdirectory.items()
        for file, name in zip(files, make_unique_names(files), strict=True)
    }
    return [Input(file, names[file], audio, fps, start, end) for file, _ in found.values()]


def create_named_inputs(paths: Sequence[Path]) -> list[Input]:
    """Create one input per path, without expanding directories.

    Args:
        paths: Videos, images or directories of frames.

    Returns:
        The inputs, with unique names.
    """
    return [Input(path, name) for path, name in zip(paths, make_unique_names(paths), strict=True)]


def _search_directory(
    directory: Path, as_frames: bool, recursive: bool, subdirectory: Path = Path(), ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[Path, Path]]:
    """Yield each input path in `directory`, with the relative directory of its outputs."""
    files = list_files(directory, IMAGE_SUFFIXES if as_frames else MEDIA_SUFFIXES)
    if not as_frames:
        yield from ((file, subdirectory) for file in files)
    elif files:
        yield directory, subdirectory.parent
    children = list_subdirectories(directory)
    if recursive:
        ancestors = (*ancestors, directory.resolve())
        for path in children:
            if any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
                log.warning("%s is skipped: it is a symbolic link to a directory that contains it", path)
            else:
                yield from _search_directory(path, as_frames, recursive, subdirectory / path.name, ancestors)
    elif files and (skipped := [path.name for path in children if _contains_media(path)]):
        listed_names = ", ".join(skipped[:3]) + ", ..." * (len(skipped) > 3)
        log.warning(
            "%s: skipping the videos and images in subdirectories (%s); use --recursive", directory, listed_names
        )


def _contains_media(directory: Path) -> bool:
    try:
        return next(_search_directory(directory, as_frames=False, recursive=True), None) is not None
    except PermissionError:
        return False


def _attach_audio(source: Source, audio: Path) -> None:
    source.audio = AudioSource(audio, source.first_timestamp)
    source.warnings = source.warnings if source.is_image else []  # A video's warnings concern its embedded audio.
    try:
        audio_duration = read_audio_duration(audio)
    except (InputError, FileNotFoundError) as error:
        raise InputError(f"{audio}: {getattr(error, 'strerror', error)}") from None
    video_duration = (source.expected_frame_count or 0) / source.fps
    tolerance = min(_AUDIO_DURATION_TOLERANCE_S, _AUDIO_DURATION_RELATIVE_TOLERANCE * video_duration)
    if audio_duration and not source.is_image and video_duration - audio_duration > tolerance:
        source.add_warning(
            f"{audio.name} lasts {audio_duration:.1f} s and the video {video_duration:.1f} s; "
            "the audio is padded with silence"
        )
