"""Model directories, weights files and provenance. None of these formats can contain code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml
from torch import Tensor

from avsal_torch import __version__
from avsal_torch.errors import InputError
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.components import get_stored_config, resolve_model_config
from avsal_torch.presets.migrations import list_optional_weight_prefixes, migrate_stored_config, migrate_weights
from avsal_torch.presets.user_files import Config, read_yaml
from avsal_torch.utils.figures import list_figure_names
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.hashing import hash_weights
from avsal_torch.utils.output_manifest import Manifest
from avsal_torch.utils.output_set import OutputSet, ProtectedPaths
from avsal_torch.utils.validation import get_default_settings

Weights = dict[str, Tensor]

FORMAT_VERSION = 1
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
CONFIG_FILE, WEIGHTS_FILE, PROVENANCE_FILE = "config.yaml", "weights.safetensors", "provenance.json"
LOSSES_TABLE, LOSSES_FIGURE = "losses.csv", "losses.png"
FOLDS_TABLE, FOLDS_FIGURE = "folds.csv", "folds.png"
TRAINED_JOB = "trained"  # the manifest's `job` for a model that a command has trained

_TRAINED_ON_KEY = "trained_on"  # in the safetensors metadata
_OVERRIDE_VALUE = re.compile(r"""[=:,\[]\s*(?:(["'])(.*?)\1|([^,{}\[\]]+))""")  # quoted, or up to a delimiter


def save_model(model: SaliencyModel, folder: AnyPath, overwrite: bool = False) -> None:
    """Save a model's current settings and weights to a directory that `load_model` and `--model` accept.

    Args:
        model: Its streams and its fusion must be of registered kinds.
        folder: The output directory. Unrelated files in it are kept, and a previously saved model is replaced.
        overwrite: Whether to also replace a model that `avsal train` wrote.

    Example:
        >>> model = avsal_torch.load_model("paper")
        >>> model.streams["spatial"].blur = 0.1
        >>> save_model(model, "blurred")
        >>> avsal_torch.load_model("blurred").streams["spatial"].blur
        0.1
    """
    outputs = get_model_outputs(Path(folder))
    manifest = outputs.read_manifest()
    if manifest and manifest.job == TRAINED_JOB and outputs.is_unedited(CONFIG_FILE, manifest) and not overwrite:
        raise InputError(f"{folder} holds a trained model; choose another directory, or pass overwrite=True")
    with outputs.stage(Manifest(job="saved")) as staging_directory:
        write_model(model, staging_directory)


def get_model_outputs(directory: Path, inputs: ProtectedPaths | None = None) -> OutputSet:
    """Describe the files of a model directory.

    Args:
        directory: The model directory.
        inputs: Paths that must not be overwritten.

    Returns:
        The output set of the config, the weights and the training reports.
    """
    reports = (PROVENANCE_FILE, LOSSES_TABLE, FOLDS_TABLE, *list_figure_names(LOSSES_FIGURE, FOLDS_FIGURE))
    return OutputSet(directory, "model", (CONFIG_FILE, WEIGHTS_FILE, *reports), inputs)


def write_model(model: SaliencyModel, directory: Path) -> None:
    """Write a model's config and weights, without checking for existing files.

    Args:
        model: Its settings must be valid and its weights finite.
        directory: A staging or temporary directory. It is created if necessary.
    """
    check_finite(get_own_weights(model), "the model")
    config = get_stored_config(model)
    resolve_model_config(config)  # Never save a config that would fail to load.
    directory.mkdir(exist_ok=True)
    text = yaml.safe_dump({"format_version": FORMAT_VERSION, "model": config}, sort_keys=False)
    (directory / CONFIG_FILE).write_text(text, encoding="utf-8", newline="")
    (directory / WEIGHTS_FILE).write_bytes(serialize_weights(model))


def read_config(path: Path) -> Config:
    """Read and migrate a model directory's config file, and set `weights` to the adjacent weights file."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a model directory: it has no {path.name}")
    content = read_yaml(path)
    if not isinstance(content.get("format_version"), int) or not isinstance(content.get("model"), dict):
        raise InputError(f"{path} is not a model's config: it needs format_version and model")
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path.parent} has format {content['format_version']}; upgrade avsal_torch to read it")
    return migrate_stored_config(content["model"]) | {"weights": str(path.with_name(WEIGHTS_FILE).absolute())}


def get_own_weights(model: SaliencyModel) -> Weights:
    """Get a model's state dict without the modules marked `stored_elsewhere`, such as MTCNN and DINOv2.

    Args:
        model: Any model.

    Returns:
        The parameters and buffers themselves, neither copied nor detached.
    """
    external_prefixes = tuple(
        f"{name}." for name, module in model.named_modules() if getattr(module, "stored_elsewhere", False)
    )
    state = model.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in state.items() if not key.startswith(external_prefixes)}


def get_stored_weights(model: SaliencyModel) -> Weights:
    """Return the entries of a weights file: `get_own_weights`, without those that are settings, such as the taus."""
    setting_keys = {f"fusion.{name}" for name in get_default_settings(type(model.fusion))}
    return {key: tensor for key, tensor in get_own_weights(model).items() if key not in setting_keys}


def serialize_weights(model: SaliencyModel) -> bytes:
    """Serialize `get_stored_weights(model)`, in float16 for each tensor where that is lossless.

    Args:
        model: Its `trained_on` goes into the metadata.

    Returns:
        The content of a safetensors file.
    """
    weights = {key: tensor.detach().cpu().contiguous() for key, tensor in get_stored_weights(model).items()}
    halved = {key: tensor.half() for key, tensor in weights.items() if torch.equal(tensor.half().to(tensor), tensor)}
    return safetensors.torch.save(weights | halved, {_TRAINED_ON_KEY: " ".join(sorted(model.trained_on))})


def read_weights(path: Path) -> Weights:
    """Read the tensors in a safetensors file."""
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise InputError(f"the weights {path} are missing or damaged") from None


def read_trained_on(path: Path) -> frozenset[str]:
    """Read the content hashes of the stimuli that a weights file was trained on."""
    with safetensors.safe_open(path, "pt") as file:
        return frozenset((file.metadata() or {}).get(_TRAINED_ON_KEY, "").split())


def check_finite(weights: Mapping[str, Tensor], source: object) -> None:
    """Raise an `InputError` if any weight is NaN or infinite, which would make every map NaN.

    Args:
        weights: Tensors of any shape, by name.
        source: Their origin, for the error message.
    """
    for key, tensor in weights.items():
        if not tensor.isfinite().all():
            raise InputError(f"{source}: {key} holds NaN or infinity; training may have diverged")


def load_weights(model: SaliencyModel, weights: Weights, source_config: Config, source: object) -> None:
    """Load stored weights into a model.

    Args:
        model: It may differ from the model that they were saved from. An added stream keeps its initial weights.
        weights: With the keys of `get_stored_weights`.
        source_config: The config of the model that they were saved from. Empty if it is unknown.
        source: Their origin, for error messages.
    """
    weights = migrate_weights(model, weights, source_config)
    optional_prefixes = list_optional_weight_prefixes(model, source_config)
    matched = {}
    for key, tensor in get_stored_weights(model).items():
        if key in weights and weights[key].shape == tensor.shape:
            matched[key] = weights[key]
        elif not key.startswith(optional_prefixes):
            raise InputError(f"{source} has no weights that fit {key}; train with model.weights=null")
    check_finite(matched, source)
    model.load_state_dict(matched, strict=False)
    for name, stream in model.streams.items():
        stream.has_weights = any(key.startswith(f"streams.{name}.") for key in matched)


def get_provenance(model: SaliencyModel) -> dict[str, Any]:
    """Identify a model by its current settings and weights.

    Args:
        model: Any model.

    Returns:
        Its stored config under "model", and under "weights" the hash that its results also record.
    """
    return {"model": get_stored_config(model), "weights": hash_weights(get_own_weights(model))}


def write_provenance(path: Path, metadata: dict[str, Any]) -> None:
    """Write the package version and `metadata` as JSON.

    Args:
        path: The output file.
        metadata: Plain data. Absolute paths in it are reduced to file names.
    """
    content = {"avsal_torch": __version__} | redact_paths(metadata)
    text = json.dumps(content, indent=2, ensure_ascii=False, default=str)
    path.write_text(f"{text}\n", encoding="utf-8", errors="backslashreplace")


def redact_paths(value: Any) -> Any:
    """Reduce each absolute path in a config to its file name, so that the config can be published.

    Args:
        value: Nested dicts, lists and scalars.

    Returns:
        A redacted copy.
    """
    if isinstance(value, dict):
        return {redact_paths(key): redact_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_paths(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def find_absolute_paths(override: str) -> list[str]:
    """Find the absolute paths among the values of an override.

    Args:
        override: In Hydra's grammar.

    Returns:
        The paths, as substrings of `override`.
    """
    values = (quoted or bare for _, quoted, bare in _OVERRIDE_VALUE.findall(override))
    return [value for value in values if Path(value).is_absolute()]


def redact_override(override: str) -> str:
    """Reduce each absolute path in an override to its file name.

    Args:
        override: In Hydra's grammar.

    Returns:
        The redacted override.
    """
    for path in find_absolute_paths(override):
        override = override.replace(path, Path(path).name)
    return override
