"""The defaults in `schema.py`, as nodes of Hydra's config store that the YAML files in `conf/` include."""

from hydra.core.config_store import ConfigStore

from avsal_torch.presets.schema import SECTIONS, SweepSettings
from avsal_torch.utils.validation import get_default_settings

# The store is global, and Hydra would merge a node named `train/default` into an application's file of that name.
_GROUP = "avsal_torch"


def register_default_configs() -> None:
    """Register `avsal_torch/train`, `avsal_torch/metrics`, `avsal_torch/gaze` and `avsal_torch/root`.

    The nodes are untyped. OmegaConf supports neither `Literal` nor ranges, so `validate_settings` checks the values.
    """
    nodes = {name: get_default_settings(section) for name, section in SECTIONS.items()}
    nodes["root"] = {"cache": nodes.pop("cache")} | get_default_settings(SweepSettings)
    for name, node in nodes.items():
        ConfigStore.instance().store(name, node, _GROUP)
