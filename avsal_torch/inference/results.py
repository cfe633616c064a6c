"""Results and their two kinds of file. docs/formats.md describes them."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from avsal_torch.errors import InputError
from avsal_torch.presets.components import RESERVED_NAMES
from avsal_torch.presets.migrations import get_stored_roles
from avsal_torch.streams.base import Role
from avsal_torch.utils.arrays import CORRUPT_ARCHIVE_ERRORS, open_array, write_npy
from avsal_torch.utils.files import AnyPath, write_atomically
from avsal_torch.utils.signatures import has_signature

FORMAT_VERSION = 1
TRACKS_KEY = "face-tracks"  # No stream can have this name.


@dataclass
class Result:
    """The maps of one clip or image.

    Attributes:
        saliency: (frames, h, w), float32.
        time: (frames,): the frames' timestamps in the file, in seconds.
        streams: Each stream's maps, like `saliency`, by name.
        scale: "unit" if the maps run from 0 to 1, or "density" if each sums to 1.
        config: The model's settings, name and weights hash, and the input's file name and content hash.
        notes: Warnings about the input.
        cuts: The times at which a new shot starts.
        tracks: A record per face and frame, with the columns of `STEM.tracks.csv`, which `pandas.DataFrame`
            accepts. None if the model has no face stream.
        path: The input's path, as it was given. None for a stored or live result.
    """

    saliency: np.ndarray
    time: np.ndarray
    streams: dict[str, np.ndarray]
    scale: str
    config: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    cuts: np.ndarray = field(default_factory=lambda: np.empty(0))
    tracks: np.ndarray | None = None
    path: Path | None = None

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each of the model's streams, by name."""
        return get_stored_roles(self.config["model"])

    @property
    def first_frame(self) -> int:
        """The index, in the whole clip, of the frame that the first map belongs to. It is 0 except in an excerpt."""
        return self.config.get("first_frame", 0)

    def save(self, path: AnyPath, streams: bool = True) -> None:
        """Write the result atomically. It may replace another result, but no other file.

        Args:
            path: An `.npz` file. One that ends in `.mkv` gets the final maps only, as compact grayscale video.
            streams: Whether an `.npz` file gets the streams' maps too.
        """
        path = Path(path)
        suffix = ".mkv" if _is_video(path) else ".npz"
        if path.exists() and path.stat().st_size and not has_signature(path, as_suffix=suffix):
            raise InputError(f"{path} is not a result of avsal_torch and would be overwritten; choose another name")
        config = json.dumps(self.config | {"notes": self.notes})
        metadata: dict[str, Any] = {"format_version": FORMAT_VERSION, "scale": self.scale, "config": config}
        times = {"time": self.time, "cuts": self.cuts}
        with write_atomically(path) as temporary_path:
            if _is_video(path):
                from avsal_torch.inference.map_video import write_maps  # Only these files need PyAV.

                np.savez_compressed(header := io.BytesIO(), allow_pickle=False, **times, **metadata)
                write_maps(temporary_path, self.saliency, self.time, self.scale, header.getvalue())
            else:
                arrays = {"saliency": self.saliency, **times, **(self.streams if streams else {})}
                _write_archive(
                    temporary_path, arrays | ({} if self.tracks is None else {TRACKS_KEY: self.tracks}), metadata
                )


class Header(NamedTuple):
    """The small parts of a stored result."""

    time: np.ndarray
    config: dict[str, Any]


def load_result(path: AnyPath) -> Result:
    """Open a saved result.

    Args:
        path: An `.npz` file, whose maps are memory-mapped and read-only, or a `.maps.mkv` file, which is decoded.

    Example:
        >>> avsal_torch.predict("clip.mp4", "mms").save("clip.npz")
        >>> load_result("clip.npz").saliency.shape
        (50, 90, 160)
    """
    path = Path(path)
    with _open_archive(path) as stored:
        config, scale = json.loads(str(stored["config"])), str(stored["scale"])
        names = [name for name in stored if name not in (*RESERVED_NAMES, TRACKS_KEY)]
        streams = {name: open_array(path, name) for name in names}
        if _is_video(path):
            from avsal_torch.inference.map_video import read_maps

            saliency = read_maps(path, scale)
        else:
            saliency = open_array(path, "saliency")
        notes, tracks = list(config.pop("notes")), stored.get(TRACKS_KEY)
        result = Result(saliency, stored["time"], streams, scale, config, notes, stored["cuts"], tracks)
        _check_consistency(result)
    return result


def read_header(path: Path) -> Header:
    """Read the timestamps and the config of the result at `path`, without its maps."""
    with _open_archive(path) as stored:
        return Header(stored["time"], json.loads(str(stored["config"])))


@contextmanager
def _open_archive(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Open a result's archive, which a video has as an attachment. Corruption in the block raises `InputError`."""
    try:
        archive: Path | IO[bytes] = path
        if _is_video(path):
            from avsal_torch.inference.map_video import read_attachment

            archive = io.BytesIO(read_attachment(path))
        with np.load(archive) as stored:
            if (version := int(stored["format_version"])) > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}; upgrade avsal_torch to read it")
            yield stored
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except (*CORRUPT_ARCHIVE_ERRORS, OSError):
        raise InputError(f"{path} is not a result of avsal_torch, or is damaged") from None


def _is_video(path: Path) -> bool:
    return path.suffix.lower() == ".mkv"


def _write_archive(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)
        for name, value in metadata.items():
            with archive.open(f"{name}.npy", "w") as member:
                npy.write_array(member, np.array(value))


def _check_consistency(result: Result) -> None:
    stacks = [result.saliency, *result.streams.values()]
    shapes_match = all(maps.shape == result.saliency.shape and maps.dtype.kind == "f" for maps in stacks)
    has_frames = result.saliency.ndim == 3 and result.saliency.size and result.time.shape == result.saliency.shape[:1]
    if not (
        shapes_match
        and has_frames
        and result.cuts.ndim == 1
        and result.config.keys() >= {"model", "fusion_state", "input"}
    ):
        raise ValueError("the result's arrays are inconsistent")
