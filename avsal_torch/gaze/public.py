"""Loaders for the directory layouts of public data sets. Each returns None if the directory has another layout."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.stimulus import Gaze, GazeValidationError, Stimulus
from avsal_torch.media.file_discovery import VIDEO_SUFFIXES, list_files, sort_naturally
from avsal_torch.media.grayscale import read_grayscale_frames
from avsal_torch.media.inputs import Input
from avsal_torch.ops.geometry import Shape
from avsal_torch.presets.schema import GazeSettings
from avsal_torch.utils.signatures import is_output

_DHF1K_SPLITS = {"train": range(1, 601), "validation": range(601, 701), "test": range(701, 1001)}
_MAX_SEARCH_DEPTH = 2  # subdirectory levels


def load_stavis(directory: Path, settings: GazeSettings) -> list[Stimulus] | None:
    """Load AVAD, Coutrot_db1, Coutrot_db2, DIEM, ETMD_av or SumMe, as distributed with STAViS."""
    if not (directory / "video_frames").is_dir() or not (directory / "annotations").is_dir():
        return None
    available = [path.name for path in (directory / "annotations").iterdir() if path.is_dir()]
    dataset = _select_dataset(available, settings.dataset)
    if settings.fold and not settings.split:
        raise InputError(f"gaze.fold={settings.fold} requires gaze.split=train or gaze.split=test")
    pattern = f"{dataset}_list_{settings.split or ''}{f'_{settings.fold}_' if settings.fold else '*'}fps.txt"
    fold_lists, clips = sorted((directory / "fold_lists").glob(pattern)), {}
    if settings.split and len(fold_lists) > 1:
        raise InputError(
            f"{dataset} has {len(fold_lists)} folds, whose {settings.split} splits together contain every clip; "
            "set gaze.fold"
        )
    for path in fold_lists:
        for line in filter(str.strip, path.read_text("utf-8-sig").splitlines()):
            if not (match := re.fullmatch(r"\s*(.+?)\s+(\d+)\s+(\d+(?:\.\d*)?)\s*", line)):
                raise InputError(f"{path}: expected a line of the form NAME FRAMES FPS, got '{line}'")
            clips[match[1]] = int(match[2]), float(match[3])
    if not clips:
        raise InputError(f"{directory / 'fold_lists'} has no clip list that matches {pattern}")
    return [_create_stavis_stimulus(directory, dataset, clip, *metadata) for clip, metadata in sorted(clips.items())]


def load_dhf1k(directory: Path, settings: GazeSettings) -> list[Stimulus] | None:
    """Load DHF1K: numbered videos, with one binary fixation map per frame."""
    if not (directory / "video").is_dir() or not (directory / "annotation").is_dir():
        return None
    stimuli = []
    for video in list_files(directory / "video", VIDEO_SUFFIXES):
        map_paths = sorted((directory / "annotation" / video.stem.zfill(4) / "fixation").glob("[!.]*.png"))
        if map_paths and (not settings.split or int(video.stem) in _DHF1K_SPLITS[settings.split]):
            read_gaze = partial(_read_fixation_maps, map_paths, _read_binary_image)
            stimuli.append(Stimulus(video.name, Input(video, video.stem), read_gaze))
    return stimuli


def load_avimos(directory: Path, settings: GazeSettings) -> list[Stimulus] | None:
    """Load AViMoS: videos, with a JSON list of the fixated pixels of each frame."""
    gaze_paths = _find_files(directory, "*/fixations.json")
    if not gaze_paths:
        return None
    if settings.split:
        split_path = next(iter(_find_files(directory, "TrainTestSplit.json")), directory / "TrainTestSplit.json")
        splits = [names for split, names in _read_json(split_path).items() if settings.split in split.lower()]
        selected = {name.removesuffix(".mp4") for names in splits for name in names}
        gaze_paths = [path for path in gaze_paths if path.parent.name in selected]
    # A density video has the same file name as its stimulus, so only the directory distinguishes them.
    files = _find_files(directory, "*.mp4")
    densities = {path.stem: path for path in files if "salien" in str(path.relative_to(directory).parent).lower()}
    videos = [path for path in files if densities.get(path.stem) != path]
    stimuli = _create_stimuli(videos, {path.parent.name: partial(_read_fixation_lists, path) for path in gaze_paths})
    for stimulus in stimuli:
        if stimulus.input.name in densities:
            stimulus.read_densities = partial(read_grayscale_frames, densities[stimulus.input.name])
    return stimuli


def load_coutrot(directory: Path, settings: GazeSettings) -> list[Stimulus] | None:
    """Load one of Coutrot's databases as published: a MATLAB file with every observer's gaze trajectory."""
    files = [path for path in list_files(directory, {".mat"}) if path.name.lower().startswith("coutrot_database")]
    if not files:
        return None
    if len(files) > 1:
        raise InputError(f"{directory} contains both Coutrot databases, whose clip names collide; use two directories")
    conditions = _read_matlab_variable(files[0], "Coutrot_Database")
    original_audio = next((name for name in ("OriginalSounds", "AudioVisual") if name in conditions), None)
    clips = conditions[_select_dataset(conditions, settings.dataset or original_audio)]
    videos = [path for path in _find_files(directory, "*") if path.suffix.lower() in VIDEO_SUFFIXES]
    return _create_stimuli(videos, {name: partial(_convert_trajectories, clip["data"]) for name, clip in clips.items()})


# Each loader, in detection order, with the `gaze.*` settings that it supports.
LAYOUT_SETTINGS = {
    load_stavis: ("dataset", "split", "fold"),
    load_dhf1k: ("split",),
    load_avimos: ("split",),
    load_coutrot: ("dataset",),
}


def _create_stavis_stimulus(directory: Path, dataset: str, clip: str, frame_count: int, fps: float) -> Stimulus:
    """Use only the first `frame_count` frames, as the STAViS benchmark does."""
    audio_path = directory / "video_audio" / dataset / clip / f"{clip}.wav"
    annotations = directory / "annotations" / dataset / clip
    map_paths = [path for path in sorted(annotations.glob("fixMap_*.mat")) if _parse_frame_number(path) <= frame_count]
    density_paths = [annotations / "maps" / f"eyeMap_{number:05}.jpg" for number in range(1, frame_count + 1)]
    has_densities = (annotations / "maps").is_dir()
    return Stimulus(
        clip,
        Input(directory / "video_frames" / dataset / clip, clip, audio_path, fps),
        partial(_read_fixation_maps, map_paths, partial(_read_matlab_variable, prefix="eyeMap")),
        read_densities=(lambda: (_read_grayscale_image(path) for path in density_paths)) if has_densities else None,
    )


def _create_stimuli(videos: list[Path], gaze_readers: dict[str, Any]) -> list[Stimulus]:
    """Create a stimulus for each video whose stem is a key of `gaze_readers`."""
    stimuli: dict[str, Stimulus] = {}
    for video in sort_naturally(videos):
        if video.stem in stimuli:
            raise InputError(
                f"stimulus '{video.stem}' matches both {video} and {stimuli[video.stem].input.path}; keep one"
            )
        if video.stem in gaze_readers:
            stimuli[video.stem] = Stimulus(video.name, Input(video, video.stem), gaze_readers[video.stem])
    return list(stimuli.values())


def _find_files(directory: Path, pattern: str) -> list[Path]:
    matches = (path for depth in range(_MAX_SEARCH_DEPTH + 1) for path in directory.glob("*/" * depth + pattern))
    return sorted(path for path in matches if not is_output(path))


def _select_dataset(available: Iterable[str], requested: str | None) -> str:
    available = sorted(available)
    if requested is None and len(available) != 1:
        raise InputError(f"set gaze.dataset to one of {', '.join(available)}")
    if requested is not None and requested not in available:
        raise make_unknown_name_error("gaze.dataset", requested, available)
    return requested or available[0]


def _read_matlab_variable(path: Path, prefix: str) -> Any:
    try:
        return next(value for name, value in loadmat(path, simplify_cells=True).items() if name.startswith(prefix))
    except (MatReadError, ValueError, NotImplementedError, StopIteration):
        raise InputError(f"{path} is not a MATLAB file up to version 7 with a variable {prefix}") from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _read_grayscale_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"))


def _read_binary_image(path: Path) -> np.ndarray:
    return _read_grayscale_image(path) > 127


def _parse_frame_number(path: Path) -> int:
    return int(path.stem.rpartition("_")[2])


def _read_fixation_maps(
    paths: list[Path], read_map: Callable[[Path], np.ndarray], times: np.ndarray, shape: Shape
) -> Gaze:
    """Read one binary map per frame, at any resolution. File names end in the 1-based frame number."""
    points = [np.empty((0, 3))]
    for path in paths:
        fixation_map = read_map(path)
        normalized = (np.argwhere(fixation_map) + 0.5) / fixation_map.shape
        points.append(np.insert(normalized, 0, _parse_frame_number(path) - 1, axis=1))
    frame, y, x = np.concatenate(points).T
    return _create_gaze(frame.astype(int), x, y, times)


def _read_fixation_lists(path: Path, times: np.ndarray, shape: Shape) -> Gaze:
    points = [(frame, *point) for frame, frame_points in enumerate(_read_json(path)) for point in frame_points]
    frame, row, column = np.array(points, float).reshape(-1, 3).T
    return _create_gaze(frame.astype(int), (column + 0.5) / shape[1], (row + 0.5) / shape[0], times)


def _convert_trajectories(trajectories: np.ndarray, times: np.ndarray, shape: Shape) -> Gaze:
    """Convert pixel positions (2, frames, observers)."""
    x, y = np.atleast_3d(trajectories)
    frame, observer = np.indices(x.shape).reshape(2, -1)
    return _create_gaze(frame, x.ravel() / shape[1], y.ravel() / shape[0], times, (observer + 1).astype(str))


def _create_gaze(frame: np.ndarray, x: np.ndarray, y: np.ndarray, times: np.ndarray, observer: Any = "") -> Gaze:
    """Treat each normalized position as a fixation that lasts one frame."""
    start, duration = times[frame.clip(0, len(times) - 1)], np.ptp(times) / max(1, len(times) - 1)
    timing = {"start": start, "duration": duration, "first": frame, "end": np.minimum(frame + 1, len(times))}
    gaze = Gaze.from_fixations(pd.DataFrame({"observer": observer, "x": x, "y": y} | timing))
    counts = gaze.status_counts
    if counts["used"] < (outside_count := counts["off-screen"] + counts["on no frame"]):
        raise GazeValidationError(
            f"{outside_count} of {counts.total()} gaze positions lie outside the video's duration or frame area; "
            "is it the original video?",
            gaze,
        )
    return gaze
