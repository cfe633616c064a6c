"""The config loader with which Hydra composes each job of a sweep."""

from collections.abc import Sequence

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from omegaconf import DictConfig, OmegaConf

from avsal_torch.presets import search_path
from avsal_torch.presets.composition import format_value_overrides, parse_override
from avsal_torch.presets.user_files import Config


class JobConfigLoader(ConfigLoaderImpl):
    """Composes job configs under the same override rules as `ConfigRequest`.

    Hydra only merges. A component that gets another `kind`, and a key that gets a mapping, must therefore be set to
    null first. Those resets cannot be arguments of the multirun: they depend on the job's model and kinds, and sweepers
    reorder their arguments and keep one per key.

    Args:
        config_search_path: Hydra's search path.
        fixed_overrides: The overrides that all jobs have, in the user's order.
        swept_keys: The keys that vary between jobs. Their overrides are applied last.
    """

    def __init__(
        self, config_search_path: ConfigSearchPath, fixed_overrides: Sequence[str], swept_keys: Sequence[str]
    ) -> None:
        super().__init__(config_search_path)
        self._fixed_overrides, self._swept_keys = fixed_overrides, swept_keys
        self._base_configs: dict[tuple[str, ...], Config] = {}  # by group choices, without any value override

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Compose the config of the job for which the sweeper chose `sweep_overrides`."""
        job_overrides = {override.key_or_group: override for override in map(parse_override, sweep_overrides)}
        overrides = [*map(parse_override, self._fixed_overrides), *(job_overrides[key] for key in self._swept_keys)]
        value_overrides = [override for override in overrides if override.key_or_group not in search_path.GROUPS]
        value_keys = {override.key_or_group for override in value_overrides}
        arguments = [str(override.input_line) for key, override in job_overrides.items() if key not in value_keys]
        formatted = format_value_overrides(value_overrides, lambda: self._get_base_config(master_config, arguments))
        return super().load_sweep_config(master_config, [*arguments, *formatted])

    def _get_base_config(self, master_config: DictConfig, arguments: list[str]) -> Config:
        if (key := tuple(arguments)) not in self._base_configs:
            model_config = super().load_sweep_config(master_config, arguments).model
            self._base_configs[key] = {"model": OmegaConf.to_container(model_config)}
        return self._base_configs[key]
