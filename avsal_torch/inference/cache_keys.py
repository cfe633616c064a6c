"""The keys of cached features: hashes of everything that they depend on, so that no entry can be stale."""

import inspect
import secrets
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import nn

from avsal_torch.fusion import Fusion
from avsal_torch.inference.jobs import TIMELINE
from avsal_torch.media.inputs import Input
from avsal_torch.model import SaliencyModel
from avsal_torch.streams.base import Stream
from avsal_torch.utils.hashing import hash_files, hash_values, hash_weights

_PACKAGE = Path(__file__).parents[1]
# All source files count except those in these packages, so a new or moved file cannot drop out of the hash.
_DOWNSTREAM_PACKAGES = (
    "gaze", "metrics", "outputs", "viewer", "hardware", "evaluation", "diagnostics", "training", "sweeps", "cli",
)  # fmt: skip
_LIBRARIES = ("av", "kornia", "pillow", "pillow-heif", "timm", "torch", "torchaudio", "torchvision")
_PROCESS_TOKEN = secrets.token_hex(16)

# For each stream, its weights' identities and versions, and their hash. Hashing megabytes again for each of
# thousands of images would cost more than reading their features.
_WEIGHT_HASHES: WeakKeyDictionary[Stream, tuple[list[tuple[int, int]], str]] = WeakKeyDictionary()


class FeatureRequest:
    """A request for the features of the streams `names`, with the audio out of sync if `shift_audio` is set."""

    def __init__(self, model: SaliencyModel, names: Iterable[str], shift_audio: bool) -> None:
        self.model, self.shift_audio = model, shift_audio
        self._streams = {
            name: (compute_stream_key(model, name), shift_audio and model.streams[name].listens) for name in names
        }

    def compute_keys(self, item: Input) -> dict[str, str]:
        """Return the keys of the timeline of `item` and of each stream's features, by name."""
        clip_key = compute_clip_key(self.model, item)
        return {TIMELINE: clip_key} | {name: hash_values(clip_key, *parts) for name, parts in self._streams.items()}


def compute_clip_key(model: SaliencyModel, item: Input) -> str:
    """Return a hash of everything that determines the frames and the analysis steps of `item`."""
    excerpt = (item.start, item.end, model.reach) if (item.start, item.end) != (None, None) else None
    return hash_values(hash_files(item.list_files()), item.fps, excerpt, model.max_fps, compute_code_key())


def compute_stream_key(model: SaliencyModel, name: str) -> str:
    """Return a hash of everything but the clip that determines the features of the stream `name`."""
    stream = model.streams[name]
    settings = {setting.name: getattr(stream, setting.name) for setting in fields(stream)}
    arithmetic = model.anchor.device.type, str(model.anchor.dtype)  # A GPU runs the backbones in half precision.
    # The stream's own hooks, and its head, act only when it renders maps.
    submodules = [module for path, module in stream.named_modules() if path.split(".")[0] not in ("", "head")]
    code = _compute_class_key(stream.__class__), compute_user_code_key([*model.sight.modules(), *submodules])
    return hash_values(code, settings, model.frame_size, arithmetic, _hash_weights_without_head(stream))


def compute_user_code_key(modules: Iterable[nn.Module]) -> str:
    """Return a hash of the source of the user's streams and fusions among `modules`, and of the hooks on any of them.

    A hook's effect cannot be hashed, so with hooks the key is valid in this process only.
    """
    classes, hooks = set(), []
    for module in modules:
        if isinstance(module, Stream | Fusion) and not type(module).__module__.startswith("avsal_torch."):
            classes.add(_compute_class_key(module.__class__))  # type: ignore[arg-type]
        hooks += [*module._forward_hooks, *module._forward_pre_hooks]
    return hash_values(sorted(classes), hooks and (_PROCESS_TOKEN, hooks))


@cache
def compute_code_key() -> str:
    """Return a hash of the source files and the library versions that features depend on."""
    files = [file for file in _PACKAGE.rglob("*.py") if file.relative_to(_PACKAGE).parts[0] not in _DOWNSTREAM_PACKAGES]
    return hash_values(hash_files(sorted(files)), [version(library) for library in _LIBRARIES])


@cache
def _compute_class_key(component_class: type) -> str:
    """Return a hash of the class's name, and of the source of the modules that define it and its bases."""
    modules = {inspect.getmodule(base) for base in component_class.__mro__ if base not in nn.Module.__mro__}
    try:
        sources = sorted(inspect.getsource(module) for module in modules)  # type: ignore[arg-type]
    except (OSError, TypeError):  # It was defined in a notebook, so the key is valid in this process only.
        return secrets.token_hex(16)
    return hash_values(component_class.__qualname__, sources)


def _hash_weights_without_head(stream: Stream) -> str:
    weights = {key: value for key, value in stream.state_dict(keep_vars=True).items() if not key.startswith("head.")}
    versions = [(id(value), value._version) for value in weights.values()]
    if stream not in _WEIGHT_HASHES or _WEIGHT_HASHES[stream][0] != versions:
        _WEIGHT_HASHES[stream] = versions, hash_weights(weights)
    return _WEIGHT_HASHES[stream][1]
