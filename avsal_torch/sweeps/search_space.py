"""Parsing a sweep's arguments into fixed settings, swept settings and Hydra's own settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.override_parser.types import Override

from avsal_torch.errors import InputError
from avsal_torch.presets import search_path
from avsal_torch.presets.composition import SWEEP_KEYS, ConfigRequest, parse_override
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.presets.user_files import Config
from avsal_torch.utils.validation import get_default_settings

# These keys change which stimuli are scored, or start more processes.
_UNSWEEPABLE_KEYS = ("train.holdout", "train.devices", "train.nodes")


@dataclass
class SearchSpace:
    """The parsed arguments of a sweep.

    Attributes:
        start_request: The request for the starting config: the first model, with the overrides that have one value.
        models: The names of the models if there are several, and else empty.
        swept_overrides: The overrides that have several values, from the command line and from an experiment.
        hydra_overrides: The overrides of Hydra's own settings, such as the sweeper and the launcher.
        sweeper_config: The `hydra.sweeper` node.
    """

    start_request: ConfigRequest
    models: list[str]
    swept_overrides: list[Override]
    hydra_overrides: list[str]
    sweeper_config: Any

    @classmethod
    def from_arguments(cls, data: Path, arguments: Sequence[str], config_dir: Path | None) -> "SearchSpace":
        """Parse the command line of a sweep.

        Args:
            data: The data set, whose dataset.yaml is read.
            arguments: Overrides in Hydra's multirun grammar. `model=` also takes paths.
            config_dir: A directory with more options for the config groups, such as experiments.

        Returns:
            The search space, including the `hydra.sweeper.params` of an experiment.
        """
        models, hydra_overrides, overrides = [], [], []
        for argument in arguments:
            key, _, value = argument.partition("=")
            if key == "model":  # A path need not be valid in Hydra's grammar.
                models = [value] if Path(value).exists() else value.split(",")
            elif key.lstrip("+~").startswith(("hydra.", "hydra/")):
                hydra_overrides.append(argument)
            else:
                overrides.append(parse_override(argument))
        fixed_overrides = [str(override.input_line) for override in overrides if not override.is_sweep_override()]
        start = ConfigRequest(models[0] if models else None, fixed_overrides, data, config_dir)
        with search_path.isolate_hydra():
            config = compose(
                search_path.ROOT_CONFIG, [*start.get_group_overrides(), *hydra_overrides], return_hydra_config=True
            )
            sweeper_config = config.hydra.sweeper
        if params := sweeper_config.get("params"):
            # Treat an experiment's parameters as arguments, except for the keys that the command line sets.
            given_keys = {override.key_or_group for override in overrides} | ({"model"} if models else set())
            extra_arguments = [f"{key}={value}" for key, value in params.items() if key.lstrip("+") not in given_keys]
            return cls.from_arguments(data, [*extra_arguments, *arguments, "hydra.sweeper.params=null"], config_dir)
        swept = [override for override in overrides if override.is_sweep_override()]
        return cls(start, models if len(models) > 1 else [], swept, hydra_overrides, sweeper_config)

    @cached_property
    def start_config(self) -> Config:
        """The starting config, composed and validated."""
        return self.start_request.compose(SWEEP_KEYS)

    @property
    def swept_keys(self) -> list[str]:
        """The keys that vary between jobs, starting with "model" if there are several models."""
        return (["model"] if self.models else []) + [override.key_or_group for override in self.swept_overrides]

    @property
    def includes_training(self) -> bool:
        """Whether each job trains its model. It does if an override or an experiment sets any `train` key."""
        fixed_keys = [override.lstrip("+").split("=")[0] for override in self.start_request.overrides]
        has_train_key = any(key.split(".")[0] == "train" for key in (*self.swept_keys, *fixed_keys))
        return has_train_key or self.start_config["train"] != get_default_settings(TrainSettings)

    def list_covering_overrides(self) -> list[list[str]]:
        """List the overrides of a small set of jobs that is enough to validate the sweep.

        Returns:
            Jobs that combine every swept value, or both bounds of an interval, with every model and every kind.

        Raises:
            InputError: If nothing is swept, or if the scores of the jobs would not be comparable.
        """
        if not self.swept_keys:
            raise InputError("nothing to sweep; give several values, as in model.fusion.tau_s=0.1,0.25,0.4")
        for key in self.swept_keys:
            if key.split(".")[0] not in ("model", "train") or key in _UNSWEEPABLE_KEYS:
                raise InputError(
                    f"only model and train settings can be swept: scores under different {key} are not comparable"
                )
        axes = {override.key_or_group: _expand_override(override) for override in self.swept_overrides}
        structure_axes = [axis for key, axis in axes.items() if key.endswith(".kind")]
        structure_axes += [[f"model={name}" for name in self.models]] if self.models else []
        value_axes = [axis for key, axis in axes.items() if not key.endswith(".kind")]
        return [
            [*structure, *(axis[index % len(axis)] for axis in value_axes)]
            for structure in product(*structure_axes)
            for index in range(max(map(len, value_axes), default=1))
        ]


def _expand_override(override: Override) -> list[str]:
    """Return one override per swept value, or per bound of an interval."""
    if override.is_interval_sweep():
        values = [override.value().start, override.value().end]  # type: ignore[union-attr]
    else:
        values = list(override.sweep_string_iterator())
    return [f"{override.key_or_group}={value}" for value in values]
