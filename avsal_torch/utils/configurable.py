"""The base class of modules whose constructor arguments are their settings."""

from typing import Any, Self

from torch import nn


class ConfigurableModule(nn.Module):
    """A module that records its constructor's keyword arguments.

    Attributes:
        init_arguments: Those arguments. Saving a model uses them for settings that are not plain attributes.
    """

    init_arguments: dict[str, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        module = super().__new__(cls)
        module.init_arguments = keywords
        return module
