"""The base class of fusion modules."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from torch import Tensor

from avsal_torch.streams.base import Role
from avsal_torch.utils.configurable import ConfigurableModule
from avsal_torch.utils.validation import make_interval

MAX_GAIN = 100

Gain = Annotated[float, make_interval(0, MAX_GAIN)]
Scale = Literal["unit", "density"]


class Fusion(ConfigurableModule):
    """Base class of modules that combine the streams' maps into one saliency map per frame.

    The constructor arguments of a subclass are its settings. It stores each in an attribute or parameter of the same
    name, from which `save_model` reads the current value.

    Attributes:
        scale: "unit" if the output maps are in [0, 1], or "density" if each sums to 1.
        roles: The role of each stream, by stream name. The model sets it.
        former_values: For each setting that a stored model may lack, the value that reproduces its original behaviour.
    """

    scale: ClassVar[Scale] = "unit"
    former_values: ClassVar[dict[str, Any]] = {}
    roles: Mapping[str, Role] = {}

    def forward(self, streams: dict[str, Tensor]) -> Tensor:
        """Fuse the maps of the enabled streams.

        Args:
            streams: Maps (B, T, h, w), by stream name.

        Returns:
            The fused maps (B, T, h, w).
        """
        raise NotImplementedError

    def with_role(self, role: Role, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        """Filter `streams` by role.

        Args:
            role: "seen", "heard" or "framing". A stream that is not in `roles` counts as "seen".
            streams: Maps (B, T, h, w), by stream name.

        Returns:
            The entries of `streams` that have this role.
        """
        return {name: maps for name, maps in streams.items() if self.roles.get(name, "seen") == role}

    def influence(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute the weight of each stream in each frame.

        Args:
            streams: Maps (B, T, h, w), by stream name.

        Returns:
            Weights (B, T), by stream name. The base class returns none.
        """
        return {}

    def constrain(self) -> None:
        """Clamp the parameters to their valid ranges, in place. Call it after each optimizer step."""

    def adapt_weights(self, weights: dict[str, Tensor], stored_settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """Convert a state dict that was trained with other settings.

        Args:
            weights: The stored state dict of the fusion.
            stored_settings: The fusion settings that `weights` was trained with.

        Returns:
            A state dict for this module's settings.
        """
        return weights
