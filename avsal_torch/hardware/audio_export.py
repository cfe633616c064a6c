"""The ONNX graph from stereo samples to the audio map A, traced from the direction stream."""

import warnings
from dataclasses import astuple
from functools import lru_cache

import torch
from onnxscript import optimizer
from torch import Tensor, nn

from avsal_torch.features.window import Window
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.resampling import get_audio_frame_length, seconds_to_frames
from avsal_torch.streams.direction import DirectionStream
from avsal_torch.utils.log import disable_logged_warnings

SAMPLE_RATE, FPS = 16000, 25  # The audio is analysed at this frame rate, independently of the video's.
HOP_LENGTH = SAMPLE_RATE // FPS  # also the lookahead past a frame's timestamp, in samples

_RENDER_WIDTH = 640  # wide enough that the stream renders its map without resizing it


def get_input_sample_count(stream: DirectionStream) -> int:
    """Return the number of samples per channel that the graph of `stream` needs for one map."""
    return (seconds_to_frames(stream.reach.past_s, FPS) + 2) * HOP_LENGTH


def export_audio_graph(stream: DirectionStream, shape: Shape) -> bytes:
    """Trace a direction stream to ONNX.

    Args:
        stream: Provides the settings.
        shape: The height and width (h, w) of the map.

    Returns:
        A serialized model from `samples` (1, 2, `get_input_sample_count`) to `sound` (1, 1, h, w).
    """
    return _trace_audio_graph(astuple(stream), shape)


class _DirectionEstimator(nn.Module):
    """A direction stream as a module from samples to the map of their last audio frame."""

    def __init__(self, stream: DirectionStream, shape: Shape) -> None:
        super().__init__()
        self.stream, self.shape = stream, shape
        # Precomputed, because ONNX Runtime cannot run the operations by which `resize` builds its matrices.
        self.resize_matrix = resize(torch.eye(_RENDER_WIDTH)[:, None], (1, shape[1]))[:, 0]

    def forward(self, samples: Tensor) -> Tensor:
        length = get_audio_frame_length(FPS, SAMPLE_RATE)
        starts = range(0, samples.shape[-1] - HOP_LENGTH, HOP_LENGTH)
        audio_frames = torch.stack([samples[..., start : start + length] for start in starts], 1)
        dummy_video = samples.new_zeros(*audio_frames.shape[:2], 3, 1, 1)
        valid = torch.ones(audio_frames.shape[:2], dtype=torch.bool)
        features = self.stream.observe(Window(dummy_video, audio_frames, valid, FPS, SAMPLE_RATE))
        return (self.stream.draw(features[:, -1:], (1, _RENDER_WIDTH)) @ self.resize_matrix).expand(1, 1, *self.shape)


@lru_cache(maxsize=4)  # Tracing takes seconds.
def _trace_audio_graph(settings: tuple, shape: Shape) -> bytes:
    estimator = _DirectionEstimator(DirectionStream(*settings), shape).eval()
    samples = torch.zeros(1, 2, get_input_sample_count(estimator.stream))
    # The exporter warns about operators of other libraries, which this graph does not use.
    with disable_logged_warnings(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            estimator, (samples,), input_names=["samples"], output_names=["sound"], optimize=False, verbose=False
        )
    assert program is not None
    # The full optimizer treats adding 1e-10 as adding 0, which removes the guards against division by zero.
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    model.producer_name = "avsal_torch"
    for proto in (model.graph, *model.graph.node):  # The metadata contains local source file paths.
        del proto.metadata_props[:]
    return model.SerializeToString()
