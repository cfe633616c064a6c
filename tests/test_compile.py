"""The compute-heavy modules compile with `fullgraph=True` and match eager mode."""

import pytest
import torch

from avsal_torch import load_model
from avsal_torch.features.input_batch import InputBatch
from tests.images import generate_face_scene


def assert_compiles(module, *arguments):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")  # It needs no C++ compiler.
    torch.testing.assert_close(compiled(*arguments), module(*arguments), atol=1e-4, rtol=1e-4)


def test_flow_camera_motion_and_autoregression_compile(paper):
    video = generate_face_scene(0.2)[0][..., ::4, ::4]
    assert_compiles(paper.sight.flow, video.mean(2))
    assert_compiles(paper.sight.camera, paper.sight.flow(video.mean(2)))
    assert_compiles(paper.streams["spatial"].autoregression, video)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_stream_rendering_and_fusion_compile(preset):
    model = load_model(preset)
    (features,) = model.observe(
        InputBatch.from_tensors(*generate_face_scene(0.2), 25, 16000, None).iterate_windows(1, 48)
    )
    for name, stream in model.streams.items():
        assert_compiles(stream, features[name], (90, 160))
    assert_compiles(model.fusion, model.fuse(features, (90, 160)).streams)
