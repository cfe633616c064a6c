"""The sources of the maps that are scored: a model, an ablation of a model, or saved maps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.special import logsumexp

from avsal_torch.errors import InputError
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import ClipFeatures, FeatureCache
from avsal_torch.inference.results import load_result, read_header
from avsal_torch.media.file_discovery import IMAGE_SUFFIXES, list_files
from avsal_torch.media.inputs import Input
from avsal_torch.metrics.scorer import MapReader
from avsal_torch.model import Output, SaliencyModel
from avsal_torch.ops.geometry import Shape, get_spatial_shape
from avsal_torch.outputs.kinds import OUTPUT_SUFFIXES
from avsal_torch.outputs.locations import OutputLocation, OutputLocator
from avsal_torch.outputs.map_images import read_map_image
from avsal_torch.utils.arrays import CORRUPT_ARCHIVE_ERRORS, open_array
from avsal_torch.utils.files import read_json
from avsal_torch.utils.log import log
from avsal_torch.utils.signatures import has_signature, has_signed_companion

_MAP_SUFFIXES = (".npz", ".maps.mkv", ".npy", ".maps", "", ".png", ".jpg")  # in order of preference
_LOG_SUM_TOLERANCE = 0.05  # Maps count as log densities if their logsumexp is this close to 0.
_LOG_ASPECT_TOLERANCE = 0.1  # Maps count as transposed if their log aspect ratio is this close to minus the frame's.

MapSource = Callable[[Stimulus, ClipFeatures], MapReader]


@dataclass
class ModelMapSource:
    """Renders a model's maps from cached features.

    Attributes:
        model: The model.
        cache: The feature cache.
        ablated_stream: Name of a stream to ablate.
        shift_audio: Shift the audio in time relative to the video, as a control condition.
        include_streams: Also return the maps of the individual streams.
    """

    model: SaliencyModel
    cache: FeatureCache
    ablated_stream: str | None = None
    shift_audio: bool = False
    include_streams: bool = False

    def extract_features(self, stimuli: Sequence[Stimulus]) -> None:
        """Extract, in batches, the features of `stimuli` that are not cached yet."""
        self.cache.precompute(
            self.model, [stimulus.input for stimulus in stimuli], self._stream_names, self.shift_audio
        )

    @property
    def _stream_names(self) -> list[str]:
        return [name for name in self.model.streams if name != self.ablated_stream]

    def __call__(self, stimulus: Stimulus, timeline: ClipFeatures) -> MapReader:
        features = self.cache.get_features(self.model, stimulus.input, self._stream_names, self.shift_audio)
        return lambda frames: features.compute_maps(self.model, frames, self.include_streams)


def create_ablations(name: str, model: SaliencyModel, cache: FeatureCache) -> dict[str, MapSource]:
    """Return a source for the model without each stream, and one with shifted audio, by their names in the tables."""
    stream_names = model.streams if len(model.streams) > 1 else []
    sources: dict[str, MapSource] = {
        f"{name} without {stream_name}": ModelMapSource(model, cache, ablated_stream=stream_name)
        for stream_name in stream_names
    }
    if model.listens:
        sources[f"{name} with shifted sound"] = ModelMapSource(model, cache, shift_audio=True)
    return sources


def was_trained_on(source: MapSource, stimulus: Stimulus) -> bool:
    """Return whether `source` is a model that was trained or tuned on `stimulus`."""
    return isinstance(source, ModelMapSource) and stimulus.is_listed_in(source.model.trained_on)


@dataclass
class SavedMapSource:
    """Reads maps from files.

    Attributes:
        directory: Holds a result, an `.npy` file, an image or a directory of images under each stimulus's stem.
    """

    directory: Path
    _paths: dict[str, Path] = field(default_factory=dict, init=False)
    _warnings: set[str] = field(default_factory=set, init=False)

    def __call__(self, stimulus: Stimulus, timeline: ClipFeatures) -> MapReader:
        path = self.find_path(stimulus)
        try:
            stored = _open_maps(path)
        except InputError:
            raise
        except CORRUPT_ARCHIVE_ERRORS:
            raise InputError(f"{path} is not an array of numbers; in an .npz it must be called 'saliency'") from None
        if len(stored) != (frame_count := len(timeline.times)):
            hint = "; they must be stored as (frames, height, width)" if isinstance(stored, np.ndarray) else ""
            hint = "; it may be an excerpt, or from a live run. Predict the whole clip" if has_signature(path) else hint
            raise InputError(f"{path} has {len(stored)} maps, but {stimulus.name} has {frame_count} frames{hint}")

        def read_maps(frames: np.ndarray) -> Output:
            arrays = [read_map_image(stored[index]) if isinstance(stored, list) else stored[index] for index in frames]
            maps = np.stack(arrays).astype(float)
            if maps.ndim != 3 or not (maps < np.inf).all():
                raise InputError(f"{path} must hold finite maps as (frames, height, width)")
            _check_not_transposed(get_spatial_shape(maps), timeline.shape, path)
            return Output(torch.from_numpy(_convert_log_densities(maps, path)), {})

        return read_maps

    def find_path(self, stimulus: Stimulus) -> Path:
        """Return the path of the maps for `stimulus`. Manifests, if present, distinguish inputs with the same stem."""
        if stimulus.name not in self._paths:
            self._paths[stimulus.name] = self._search_directory(stimulus)
        return self._paths[stimulus.name]

    def _search_directory(self, stimulus: Stimulus) -> Path:
        location = self._locator.find_location(stimulus.input)
        stem = location.stem if location else stimulus.input.name
        for suffix in _MAP_SUFFIXES:
            path = self.directory / (stem + suffix)
            if path.exists() and path.resolve() != stimulus.input.path.resolve():
                if (warning := _verify_input(path, stem, stimulus.input)) and warning not in self._warnings:
                    self._warnings.add(warning)
                    log.warning("%s %s. Other maps there may be affected too", path, warning)
                return path
        expected = f"{stem}.npz, .maps.mkv, .npy, .png or {stem}/"
        raise InputError(f"{self.directory} has no maps for {stimulus.name}: expected {expected}")

    @cached_property
    def _locator(self) -> OutputLocator:
        return OutputLocator(self.directory)


def _verify_input(path: Path, stem: str, item: Input) -> str:
    """Reject maps that this package predicted from other content than `item` has. Return a warning if in doubt."""
    provenance_path = path.with_name(Path(stem).name + OUTPUT_SUFFIXES["provenance"])
    if has_signature(path):
        config = read_header(path).config
    elif has_signed_companion(path) and has_signature(provenance_path):
        config = read_json(provenance_path)
    else:
        config = {}
    if input_hash := config.get("input_hash"):
        is_stale = input_hash != item.hash_content()
    else:
        manifest = OutputLocation(path.parent, Path(stem).name).read_manifest()
        is_stale = bool(
            manifest and path.name in manifest.outputs and not manifest.is_for_files(item.list_frame_files())
        )
    audio_hash = config.get("audio_hash")
    if is_stale or (audio_hash and item.audio and audio_hash != item.hash_audio()):
        raise InputError(f"{path} was predicted from other content than {item.path} has now; predict it again")
    if audio_hash and not item.audio:
        return "was predicted with an audio file that is not part of the stimulus"
    return "has no input hash, so its stimulus may have been edited since" if config and not input_hash else ""


def _open_maps(path: Path) -> np.ndarray | list[Path]:
    """Return an array (T, h, w), or the path of each frame's image."""
    if path.suffix == ".mkv":
        return load_result(path).saliency
    if path.suffix not in (".npz", ".npy"):
        return list_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
    array = open_array(path, "saliency") if path.suffix == ".npz" else np.load(path, mmap_mode="r")
    return array[None] if array.ndim == 2 else array


def _check_not_transposed(map_shape: Shape, frame_shape: Shape, path: Path) -> None:
    # Many models stretch every frame to a fixed shape, so only the inverse of the frame's aspect ratio is rejected.
    map_log_aspect, frame_log_aspect = (math.log(width / height) for height, width in (map_shape, frame_shape))
    if abs(map_log_aspect + frame_log_aspect) < _LOG_ASPECT_TOLERANCE < abs(frame_log_aspect):
        raise InputError(
            f"{path} has maps of {map_shape[1]}x{map_shape[0]} for frames of {frame_shape[1]}x{frame_shape[0]}; "
            "they look transposed, or ignore the file's rotation. Store them as (frames, height, width)"
        )


def _convert_log_densities(maps: np.ndarray, path: Path) -> np.ndarray:
    """Exponentiate log densities, and return other maps unchanged. All-negative maps are ambiguous, and rejected."""
    if (maps.max((1, 2)) >= 0).all() and np.isfinite(maps).all():
        return maps
    if (np.abs(logsumexp(maps, (1, 2))) < _LOG_SUM_TOLERANCE).all():
        return np.exp(maps)
    if maps.max() >= 0 and np.isfinite(maps).all():  # Signed maps may be negative everywhere in a few frames.
        return maps
    raise InputError(f"{path} holds negative or infinite maps; if they are logarithms, save their exponentials")
