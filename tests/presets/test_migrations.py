from dataclasses import dataclass
from typing import ClassVar

import torch

import avsal_torch
from avsal_torch import load_model, save_model
from avsal_torch.streams import Stream
from tests.images import generate_face_scene


def test_fusion_weights_follow_reordered_inputs():
    scene, reordered_inputs = generate_face_scene(0.2), "model.fusion.inputs=[centre,spatial,temporal,appearance,face]"
    torch.testing.assert_close(
        load_model("default", [reordered_inputs])(*scene).saliency, load_model()(*scene).saliency
    )


def test_plugin_former_values_apply_to_stored_model(tmp_path):
    @avsal_torch.register("tinted")
    @dataclass(eq=False)
    class Tinted(Stream):
        former_values: ClassVar = {"channel": 0}
        channel: int = 2

    save_model(load_model("sr", ["model.streams.tinted.kind=tinted"]), tmp_path)
    config = tmp_path / "config.yaml"
    assert load_model(tmp_path).streams["tinted"].channel == 2
    config.write_text(config.read_text().replace("      channel: 2\n", ""))
    assert load_model(tmp_path).streams["tinted"].channel == 0
