"""Server side of the fusion sliders: builds the adjusted fusion module and the equivalent command line."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from avsal_torch.errors import InputError
from avsal_torch.fusion import Fusion
from avsal_torch.inference.results import Result
from avsal_torch.media.inputs import Input
from avsal_torch.presets.factory import build_fusion
from avsal_torch.presets.registry import get_component_class
from avsal_torch.presets.user_files import Config
from avsal_torch.utils.docstrings import get_argument_descriptions
from avsal_torch.utils.validation import get_default_settings
from avsal_torch.viewer.fusion_display import get_slider_ranges
from avsal_torch.viewer.server import Query

# These need no trained weights, so they can be applied to any result.
_UNTRAINED_KINDS = ("adaptive", "product", "sum", "max")


@dataclass
class FusionControls:
    """The fusion controls of one result. A query holds a fusion `kind` and any of its slider settings.

    Attributes:
        result: The result. A non-empty query requires its stream maps.
        item: Its input.
        model: Its model, as the value of `--model`.
        overrides: Its model's overrides, as values of `--set`.
    """

    result: Result
    item: Input
    model: str
    overrides: Sequence[str]

    def list_sliders(self) -> dict[str, list[dict[str, Any]]]:
        """Return the sliders of each available fusion kind, starting with the result's stored kind."""
        stored, sliders = self._stored_settings, {}
        for kind in dict.fromkeys([stored["kind"], *_UNTRAINED_KINDS]):
            fusion_class = get_component_class("fusion", kind)
            values = stored if kind == stored["kind"] else get_default_settings(fusion_class)
            descriptions = get_argument_descriptions(fusion_class)
            sliders[kind] = [
                {"name": name, "min": low, "max": high, "initial": values[name], "help": descriptions.get(name, "")}
                for name, (low, high) in get_slider_ranges(fusion_class).items()
            ]
        return sliders

    def build_fusion(self, query: Query) -> Fusion | None:
        """Build the fusion that `query` specifies, or return None if `query` is empty."""
        if not query:
            return None
        settings, config = self._parse_query(query), self.result.config
        base = self._stored_settings if settings["kind"] == self._stored_settings["kind"] else {}
        return build_fusion(config["model"], config["fusion_state"], base | settings)

    def format_command(self, query: Query) -> str:
        """Return the `avsal predict` command line that reproduces the maps for `query`."""
        arguments = ["avsal", "predict", _format_path_argument(self.item.path), "-o", "adjusted", "--model", self.model]
        for option in ("audio", "fps", "start", "end"):
            if (value := getattr(self.item, option)) is not None:
                arguments.append(f"--{option}={value}")
        for override in (*self.overrides, *self._format_overrides(query)):
            arguments += ["--set", override]
        return shlex.join(arguments)

    @property
    def _stored_settings(self) -> Config:
        return self.result.config["model"]["fusion"]

    def _parse_query(self, query: Query) -> Config:
        kind, sliders = query.get("kind", ""), self.list_sliders() if self.result.streams else {}
        if kind not in sliders:
            raise InputError(f"fusion kind {kind!r} is not available for this result")
        settings: Config = {"kind": kind}
        for name in (slider["name"] for slider in sliders[kind] if slider["name"] in query):
            try:
                settings[name] = float(query[name])
            except ValueError:
                raise InputError(f"fusion setting {name!r} must be a float, got {query[name]!r}") from None
        return settings

    def _format_overrides(self, query: Query) -> list[str]:
        stored = self._stored_settings
        settings = self._parse_query(query) if query else stored
        if settings["kind"] == stored["kind"]:
            return [f"model.fusion.{name}={value}" for name, value in settings.items() if value != stored[name]]
        # A mapping replaces all fusion settings from the model and from earlier overrides.
        return [f"model.fusion={{{','.join(f'{name}:{value}' for name, value in settings.items())}}}"]


def _format_path_argument(path: object) -> str:
    """Prefix a path that would be parsed as an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)
