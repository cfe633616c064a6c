import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from avsal_torch import load_model, load_result, register
from avsal_torch.streams import Stream
from tests.images import generate_face_scene, measure_correlation


@dataclass(eq=False)
class Tint(Stream):
    def __post_init__(self):
        super().__post_init__()
        self.head = torch.nn.Linear(3, 1)

    def observe(self, window):
        return window.frames(40)

    def draw(self, features, shape):
        return super().draw(self.head(features.movedim(2, -1))[..., 0].sigmoid(), shape)


TINT_OVERRIDES = ["model.streams.tint.kind=tint", "model.fusion.inputs=[face,appearance,temporal,spatial,centre,tint]"]


def test_plugin_stream_is_added_to_bundled_fusion_and_trained(gaze_directory, tmp_path):
    from avsal_torch import train

    register("tint")(Tint)
    extended, scene = load_model("default", TINT_OVERRIDES), generate_face_scene(0.2)
    assert measure_correlation(extended(*scene).saliency, load_model()(*scene).saliency) > 0.999
    train(gaze_directory, tmp_path, overrides=[*TINT_OVERRIDES, "train.epochs=1", "train.steps=3", "train.holdout=0"])
    trained = load_model(tmp_path)
    assert not torch.equal(trained.streams["tint"].head.weight, extended.streams["tint"].head.weight)
    assert (trained.fusion.log_powers[:, -1] != extended.fusion.log_powers[:, -1]).all()
    assert torch.equal(
        trained.streams["appearance"].projection.weight, extended.streams["appearance"].projection.weight
    )


def test_entry_point_stream_is_available_to_worker_processes(gaze_directory, tmp_path):
    (dist_info := tmp_path / "tints-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: tints\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(f"[avsal_torch.streams]\ntint = {__name__}:Tint\n")
    command = [sys.executable, "-m", "avsal_torch", "predict", gaze_directory, "-o", tmp_path / "out", "--jobs", "2"]
    command += ["--model", "sr", "--set", "model.streams.tint.kind=tint", "--save", "streams"]
    paths = os.pathsep.join(map(str, [tmp_path, Path(__file__).parents[2]]))
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=200)
    assert load_result(tmp_path / "out" / "clip3.npz").streams["tint"].std() > 0
