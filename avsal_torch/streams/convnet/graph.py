"""A framework-independent description of a network, and the constraints of the hardware target."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from avsal_torch.errors import InputError

FIXED_POINT_SCALE = 256  # Q8.8: a signed 16-bit integer with 8 fractional bits
INT16_MIN, INT16_MAX = -32768, 32767
SEGMENT_COUNT = 8
MAX_KERNEL_SIZE = 10
ELEMENTWISE_OPS = ("add", "subtract", "multiply", "divide")

TensorShape = tuple[int, int, int]  # channels, height, width


class Piecewise(NamedTuple):
    """A piecewise-linear function in Q8.8. The segment index of x is the number of thresholds that are <= x."""

    thresholds: list[int]
    slopes: list[int]
    intercepts: list[int]

    @classmethod
    def from_points(
        cls, points: list[tuple[float, float]], left_slope: float = 0, right_slope: float = 0
    ) -> "Piecewise":
        """Interpolate linearly between `points`, and extrapolate with `left_slope` and `right_slope`."""
        inner_slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in pairwise(points)]
        slopes = [to_fixed_point(slope) for slope in (left_slope, *inner_slopes, right_slope)]
        intercepts = [
            to_fixed_point(y - slope * x / FIXED_POINT_SCALE)
            for slope, (x, y) in zip(slopes, [points[0], *points], strict=True)
        ]
        unused_count = SEGMENT_COUNT - len(slopes)
        thresholds = [to_fixed_point(x) for x, _ in points] + [INT16_MAX] * unused_count
        return cls(thresholds, slopes + slopes[-1:] * unused_count, intercepts + intercepts[-1:] * unused_count)


def to_fixed_point(value: float) -> int:
    """Round `value` to its Q8.8 integer representation."""
    return math.floor(FIXED_POINT_SCALE * value + 0.5)


ACTIVATION_MAX = 6
FUNCTIONS = {
    "clip": Piecewise.from_points([(0, 0), (ACTIVATION_MAX, ACTIVATION_MAX)]),
    "rectify": Piecewise.from_points([(0, 0)], right_slope=1),
    "abs": Piecewise.from_points([(0, 0)], left_slope=-1, right_slope=1),
    "exp": Piecewise.from_points(
        [(-6, 0), (-2.5, 0.055), (-1, 0.35), (0.25, 1.25), (1.5, 4.4), (2.75, 15), (4, 54)], right_slope=8
    ),
}


@dataclass(frozen=True)
class Layer:
    """One operation of a `Graph`.

    Attributes:
        name: Name of the layer and of its output.
        op: "conv", "pool" (the mean of `kernel` x `kernel` blocks), "map", or one of `ELEMENTWISE_OPS`.
        inputs: Names of graph inputs or earlier layers. "conv" concatenates their channels, and does not pad.
        channels: Number of output channels of a "conv".
        kernel: Kernel size of a "conv" or "pool".
        stride: Stride of a "conv".
        function: The key in `FUNCTIONS` that a "map" applies to each element.
        is_fixed: Whether the weights are frozen in training.
    """

    name: str
    op: str
    inputs: list[str]
    channels: int = 0
    kernel: int = 1
    stride: int = 1
    function: str = ""
    is_fixed: bool = False


@dataclass(frozen=True)
class Graph:
    """A network with the inputs `frame`, `earlier`, `sound` and `position`.

    Attributes:
        size: Height and width of the input frames, before padding.
        margin: Zero padding on each side of `frame` and `earlier`, in pixels.
        output: Height and width of the output, and of the inputs `sound` and `position`.
        layers: The layers in execution order. The last one is the output.
        phases: Maps of shape `output` are stored pixel-unshuffled by this factor, as `phases`^2 channels.
        dropout_layer: Name of a layer whose output is zeroed for random training examples, or "".
    """

    size: tuple[int, int]
    margin: int
    output: tuple[int, int]
    layers: list[Layer]
    phases: int = 1
    dropout_layer: str = ""

    @property
    def inputs(self) -> dict[str, TensorShape]:
        """The shape (C, H, W) of each input, by name."""
        frame_shape = (3, self.size[0] + 2 * self.margin, self.size[1] + 2 * self.margin)
        map_shape = (self.phases**2, self.output[0] // self.phases, self.output[1] // self.phases)
        return {"frame": frame_shape, "earlier": frame_shape, "sound": map_shape, "position": map_shape}

    def infer_shapes(self) -> dict[str, TensorShape]:
        """Return the shape (C, H, W) of every input and every layer's output, by name."""
        shapes = self.inputs
        for layer in self.layers:
            channels, height, width = shapes[layer.inputs[0]]
            if layer.op in ("conv", "pool"):
                stride = layer.stride if layer.op == "conv" else layer.kernel
                height, width = ((size - layer.kernel) // stride + 1 for size in (height, width))
            shapes[layer.name] = (layer.channels or channels, height, width)
        return shapes

    def validate(self) -> None:
        """Raise `InputError`, naming the layer, if the target cannot run this graph."""
        shapes = self.infer_shapes()
        for layer in self.layers:
            if reason := _get_unsupported_reason(layer, shapes):
                raise InputError(f"the target cannot run the layer '{layer.name}': {reason}")


def _get_unsupported_reason(layer: Layer, shapes: dict[str, TensorShape]) -> str:
    """Return the reason that the target cannot run `layer`, or "" if it can."""
    if layer.op not in ("conv", "pool", "map", *ELEMENTWISE_OPS):
        return f"it has no operator '{layer.op}'"
    if layer.op == "conv" and layer.kernel > MAX_KERNEL_SIZE:
        return f"its kernel is {layer.kernel}x{layer.kernel}, and the maximum is {MAX_KERNEL_SIZE}x{MAX_KERNEL_SIZE}"
    if layer.op == "map" and layer.function not in FUNCTIONS:
        return f"'{layer.function}' is not one of the piecewise-linear functions {list(FUNCTIONS)}"
    if len({shapes[name][layer.op == "conv" :] for name in layer.inputs}) > 1:
        return f"its inputs {layer.inputs} differ in shape"
    return "" if min(shapes[layer.name]) > 0 else "its input is smaller than its kernel"
