"""Hydra configs. Add them to an application's search path as `pkg://avsal_torch.conf`."""

from avsal_torch.presets.config_store import register_default_configs

# Hydra imports this package before it reads the YAML files, which include the registered configs.
register_default_configs()
