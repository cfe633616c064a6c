"""Reading user-supplied YAML files. They are parsed as plain data, and never construct objects."""

import re
from pathlib import Path
from typing import Any

import yaml

from avsal_torch.errors import InputError
from avsal_torch.utils.files import make_missing_path_error

Config = dict[str, Any]


class _Loader(yaml.SafeLoader):
    """A safe loader that reads 012 as a string and 1e-3 as a float. YAML 1.1 reads them as octal and as a string."""

    def construct_int_or_label(self, node: yaml.ScalarNode) -> int | str:
        return node.value if len(node.value) > 1 and node.value[0] == "0" else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int_or_label)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # Dates are labels.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def read_yaml(path: Path) -> Config:
    """Read a YAML file whose top level is a mapping."""
    if not path.exists():
        raise InputError(f"{path}: {make_missing_path_error(path)}")
    try:
        content = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold KEY: VALUE lines")
    return content


def read_dataset_settings(data_path: Path) -> Config:
    """Read the `gaze.*` settings in a data set's dataset.yaml.

    Args:
        data_path: A data directory, or a fixation table in one.

    Returns:
        The settings, unvalidated. If `data_path` is a file, `table` is set to its name.
    """
    if not data_path.exists():
        raise InputError(f"{data_path}: {make_missing_path_error(data_path)}")
    path = (data_path if data_path.is_dir() else data_path.parent) / "dataset.yaml"
    content = read_yaml(path) if path.is_file() else {}
    settings = content.get("gaze", content) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold KEY: VALUE lines under gaze")
    return settings if data_path.is_dir() else settings | {"table": data_path.name}
