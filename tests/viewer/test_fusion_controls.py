"""Slider ranges and legend labels of built-in and plugin fusions, and validation of slider queries."""

from typing import ClassVar

import pytest
import torch

from avsal_torch import InputError, predict, register
from avsal_torch.fusion import Fusion
from avsal_torch.fusion.adaptive import AdaptiveFusion
from avsal_torch.fusion.learned import LearnedFusion
from avsal_torch.fusion.rules import MaxFusion, ProductFusion, SumFusion, UnscaledFusion
from avsal_torch.viewer.fusion_display import get_influence_label, get_slider_ranges
from avsal_torch.viewer.panels import ResultPanel

BUILT_IN_DISPLAY = [
    (Fusion, {}, "fusion weight"),
    (AdaptiveFusion, {"tau_s": (0, 1), "tau_t": (0, 1), "tau_a": (0, 1), "gain": (-30, 30)}, "fusion weight"),
    (LearnedFusion, {"gain": (0, 20)}, "mixture weight"),
    *((rule, {"gain": (0, 20)}, "fusion weight") for rule in (ProductFusion, SumFusion, MaxFusion, UnscaledFusion)),
]


class PowerFusion(Fusion):
    """A plugin that declares its own sliders and label.

    Args:
        exponent: Exponent of the mean map.
    """

    sliders: ClassVar = {"exponent": (1, 4)}
    influence_is = "mean value"

    def __init__(self, exponent: float = 2.0):
        super().__init__()
        self.exponent = exponent

    def forward(self, streams):
        return torch.stack(list(streams.values())).mean(0) ** self.exponent

    def influence(self, streams):
        return {name: maps.mean((-2, -1)) for name, maps in streams.items()}


@pytest.fixture
def plugin_panel(clip):
    register("power")(PowerFusion)
    return ResultPanel(predict(clip, "centre", overrides=["model.fusion={kind:power}"], end=0.1), None, "centre", [])


@pytest.mark.parametrize(("fusion_class", "ranges", "label"), BUILT_IN_DISPLAY)
def test_built_in_fusion_declares_nothing_and_subclass_inherits_its_display(fusion_class, ranges, label):
    assert not hasattr(fusion_class, "sliders") and not hasattr(fusion_class, "influence_is")
    for cls in (fusion_class, type("Subclass", (fusion_class,), {})):
        assert (get_slider_ranges(cls), get_influence_label(cls())) == (ranges, label)


def test_declared_attribute_overrides_only_its_own_built_in_value_and_is_inherited():
    with_sliders = type("WithSliders", (LearnedFusion,), {"sliders": {}})
    with_label = type("WithLabel", (LearnedFusion,), {"influence_is": property(lambda self: "custom")})
    for base, expected in ((with_sliders, ({}, "mixture weight")), (with_label, ({"gain": (0, 20)}, "custom"))):
        for cls in (base, type("Subclass", (base,), {})):
            assert (get_slider_ranges(cls), get_influence_label(cls())) == expected


def test_built_in_value_precedes_later_base_class():
    cls = type("Subclass", (ProductFusion, PowerFusion), {})
    assert (get_slider_ranges(cls), get_influence_label(cls())) == ({"gain": (0, 20)}, "mean value")


def test_panel_serves_sliders_and_label_that_plugin_declares(plugin_panel):
    metadata = plugin_panel.build_metadata()
    expected = {"name": "exponent", "min": 1, "max": 4, "initial": 2.0, "help": "Exponent of the mean map."}
    assert metadata["slidersByKind"]["power"] == [expected]
    assert [line["meaning"] for line in metadata["timeline"]["lines"]] == ["mean value"]
    query = {"kind": "power", "exponent": "3"}
    assert "--set model.fusion.exponent=3.0" in plugin_panel("command.json", query)
    assert plugin_panel("blocks/0-0.js", query) != plugin_panel("blocks/0-0.js", {})


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"kind": "learned"}, "fusion kind 'learned' is not available"),
        ({"kind": "sum", "gain": "abc"}, "fusion setting 'gain' must be a float, got 'abc'"),
    ],
)
def test_invalid_query_error_names_parameter_and_value(query, message, plugin_panel):
    with pytest.raises(InputError, match=message):
        plugin_panel("command.json", query)
