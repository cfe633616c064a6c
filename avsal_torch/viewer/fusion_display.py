"""Slider ranges and legend labels for fusion classes.

A plugin fusion may declare its own in the class attributes `sliders` and `influence_is`. These and the built-in
values are both inherited: the first class in the method resolution order that has a value provides it.
"""

from collections.abc import Mapping
from typing import Any

from avsal_torch.fusion import Fusion
from avsal_torch.fusion.adaptive import AdaptiveFusion
from avsal_torch.fusion.learned import LearnedFusion
from avsal_torch.fusion.rules import RuleFusion

SliderRanges = Mapping[str, tuple[float, float]]

_SLIDER_RANGES: dict[type, SliderRanges] = {
    Fusion: {},
    AdaptiveFusion: {"tau_s": (0, 1), "tau_t": (0, 1), "tau_a": (0, 1), "gain": (-30, 30)},
    LearnedFusion: {"gain": (0, 20)},
    RuleFusion: {"gain": (0, 20)},
}
_INFLUENCE_LABELS: dict[type, str] = {Fusion: "fusion weight", LearnedFusion: "mixture weight"}


def get_slider_ranges(fusion_class: type) -> SliderRanges:
    """Return the (minimum, maximum) of each setting of `fusion_class` that has a slider, by setting name."""
    return _resolve_attribute(fusion_class, fusion_class, "sliders", _SLIDER_RANGES)


def get_influence_label(fusion: Fusion) -> str:
    """Return the legend label for the values of `fusion.influence`."""
    return _resolve_attribute(fusion, type(fusion), "influence_is", _INFLUENCE_LABELS)


def _resolve_attribute(owner: object, fusion_class: type, name: str, built_in_values: Mapping[type, Any]) -> Any:
    """Look up `owner.name` as if each class in `built_in_values` declared the attribute."""
    for base in fusion_class.__mro__:
        if name in vars(owner) or name in vars(base):
            break
        if base in built_in_values:
            return built_in_values[base]
    return getattr(owner, name)
