"""Builders of the network graphs and their initial weights. Layer names are keys of weights files and of net.json."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.streams.convnet.graph import Graph, Layer

Weights = dict[str, tuple[Tensor, Tensor]]  # kernel and bias of each convolution, by layer name

_STRIDED_LAYER_COUNT = 3  # The first layers each downsample by 2.
_PHASES = 2  # The target cannot upsample, so a map is output as 2x2 sub-pixel phases in four channels.
# Output channels, kernel size and stride of the first layers of MobileNetV4.
_BACKBONE_LAYERS = ((32, 3, 2), (32, 3, 2), (32, 1, 1), (96, 3, 2), (64, 1, 1))
_MOTION_CHANNELS = 16


@dataclass
class _GraphBuilder:
    """Accumulates layers and their initial weights. The `add_` methods that return a string return the output name."""

    smooth: bool  # whether each head is followed by a fixed blur
    layers: list[Layer] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    channel_counts: dict[str, int] = field(default_factory=lambda: {"frame": 3, "earlier": 3})

    def add_conv_block(self, name: str, inputs: list[str], channels: int, kernel_size: int, stride: int = 1) -> str:
        """Add a He-initialized convolution followed by a clipped ReLU."""
        input_channels = sum(self.channel_counts[input_name] for input_name in inputs)
        output_name = f"features{len(self.channel_counts) - 1}"
        self.layers += [
            Layer(name, "conv", inputs, channels, kernel_size, stride),
            Layer(output_name, "map", [name], function="clip"),
        ]
        std = math.sqrt(2 / (input_channels * kernel_size**2))
        kernel = torch.randn(channels, input_channels, kernel_size, kernel_size) * std
        self.weights[name] = kernel, torch.zeros(channels)
        self.channel_counts[output_name] = channels
        return output_name

    def get_kernel_sizes(self, layer_count: int, kernel_size: int) -> list[int]:
        """Return each layer's kernel size. With `smooth` the last is 1 smaller, to keep the receptive field's size."""
        return [kernel_size] * (layer_count - 1) + [max(1, kernel_size - self.smooth)] if layer_count else []

    def add_subpixel_conv(self, name: str, input_name: str, kernel: Tensor, bias: float = 0) -> str:
        """Add a convolution with one output channel per sub-pixel phase."""
        self.layers.append(Layer(name, "conv", [input_name], _PHASES**2, kernel.shape[-1]))
        self.weights[name] = kernel.expand(_PHASES**2, -1, -1, -1).clone(), torch.full((_PHASES**2,), float(bias))
        return name

    def add_head(self, name: str, input_name: str, kernel: Tensor, bias: float = 0) -> str:
        """Add a sub-pixel convolution and, if `smooth` is set, the blur that removes its checkerboard artifacts."""
        self.add_subpixel_conv(name, input_name, kernel, bias)
        if not self.smooth:
            return name
        output_name = f"smooth_{name}"
        self.layers.append(Layer(output_name, "conv", [name], _PHASES**2, 2, is_fixed=True))
        self.weights[output_name] = _make_binomial_kernel(), torch.zeros(_PHASES**2)
        return output_name

    def add_exponential_head(self, input_name: str, output_name: str, bias: float = 0) -> None:
        """Add exp(head(`input_name`) + prior), where the prior is a linear function of the input `position`."""
        kernel = 0.05 * torch.randn(1, self.channel_counts[input_name], 1, 1)
        head = self.add_head("evidence", input_name, kernel, bias)
        self.add_subpixel_conv("prior", "position", torch.eye(_PHASES**2)[..., None, None])
        self.layers += [Layer("logit", "add", [head, "prior"]), Layer(output_name, "map", ["logit"], function="exp")]

    def build_graph(self, input_shape: tuple[int, int], margin: int, dropout_layer: str = "") -> tuple[Graph, Weights]:
        """Append the audio gain to the layer `visual`, and return the graph with its weights."""
        output_shape = input_shape[0] // 4, input_shape[1] // 4
        layers = self.layers + _make_audio_gain_layers("visual")
        return Graph(input_shape, margin, output_shape, layers, _PHASES, dropout_layer), self.weights


def build_two_path_graph(
    input_shape: tuple[int, int], widths: Sequence[int], kernel_size: int, smooth: bool
) -> tuple[Graph, Weights]:
    """Build V as the sum of two maps: one from pretrained and motion features, and one from motion features alone.

    The motion path is independent of object appearance, so it generalizes to video outside the training distribution.
    """
    builder, appearance = _GraphBuilder(smooth), "frame"
    for index, layer_sizes in enumerate(_BACKBONE_LAYERS, 1):
        appearance = builder.add_conv_block(f"trunk{index}", [appearance], *layer_sizes)
    motion = builder.add_conv_block("change1", ["frame", "earlier"], _MOTION_CHANNELS, 4, 4)
    motion = builder.add_conv_block("change2", [motion], _MOTION_CHANNELS, 4, 2)
    builder.weights["change1"] = _make_frame_difference_kernel(), torch.zeros(_MOTION_CHANNELS)
    # Bias half of the channel pairs toward positive weights, so that the layer initially sums the differences.
    kernel = builder.weights["change2"][0]
    kernel += 2 * kernel.abs() * (torch.rand(_MOTION_CHANNELS, _MOTION_CHANNELS, 1, 1) > 0.5)

    inputs, kernel_sizes = [appearance, motion], builder.get_kernel_sizes(len(widths), kernel_size)
    for index, (channels, size) in enumerate(zip(widths, kernel_sizes, strict=True), 1):
        inputs = [builder.add_conv_block(f"conv{index}", inputs, channels, size)]
    builder.add_exponential_head(inputs[0], "things", bias=-2)
    # Unpadded convolutions shrink the feature map by this much. The motion head must shrink it equally.
    shrinkage = sum(kernel_sizes) - len(kernel_sizes)
    padding = [shrinkage // 2 - 1, (shrinkage + 1) // 2 - 1] * 2
    box_kernel = F.pad(torch.full((1, _MOTION_CHANNELS, 3, 3), 0.01), padding)
    motion_head = builder.add_head("moving", motion, box_kernel, bias=-2)
    builder.layers += [
        Layer("moving_logit", "add", [motion_head, "prior"]),
        Layer("motion", "map", ["moving_logit"], function="exp"),
        Layer("visual", "add", ["things", "motion"]),
    ]
    return builder.build_graph(input_shape, 4 + 4 * (shrinkage + smooth), dropout_layer="things")


def build_sequential_graph(
    input_shape: tuple[int, int], widths: Sequence[int], kernel_size: int, smooth: bool
) -> tuple[Graph, Weights]:
    """Build three stride-2 convolutions, then stride-1 ones, then an exponential. No layer is pretrained."""
    builder, inputs = _GraphBuilder(smooth), ["frame", "earlier"]
    kernel_sizes = builder.get_kernel_sizes(len(widths) - _STRIDED_LAYER_COUNT, kernel_size)
    sizes_and_strides = [(4, 2)] * _STRIDED_LAYER_COUNT + [(size, 1) for size in kernel_sizes]
    for index, (channels, (size, stride)) in enumerate(zip(widths, sizes_and_strides, strict=True), 1):
        inputs = [builder.add_conv_block(f"conv{index}", inputs, channels, size, stride)]
    builder.weights["conv1"] = _initialize_first_layer(builder.weights["conv1"][0])
    builder.add_exponential_head(inputs[0], "visual")
    return builder.build_graph(input_shape, 7 + 4 * (sum(kernel_sizes) - len(kernel_sizes) + smooth))


def build_attention_graph() -> tuple[Graph, Weights]:
    """Build the fixed features of NeuFlow's attention demo: frame difference, edges, two color contrasts and luma."""
    luma = torch.tensor([0.299, 0.587, 0.114])
    identity = torch.tensor([[0.0, 0, 0], [0, 1, 0], [0, 0, 0]])
    laplacian = torch.tensor([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])

    def make_kernel(channel_weights: Tensor, taps: Tensor = identity) -> Tensor:
        return channel_weights[None, :, None, None] * taps

    zero, one = torch.zeros(1), torch.ones(1)
    weights = {
        "difference": (make_kernel(torch.cat([luma, -luma])), zero),
        "laplacian": (make_kernel(luma, laplacian), zero),
        "opponency": (make_kernel(torch.tensor([0.5, -1.5, 1.0])), zero),  # (R - G) + (B - (R + G) / 2)
        "luma_plus_one": (make_kernel(luma), one),
        "total": (torch.tensor([0.4, 0.3, 0.1, 0.1]).view(1, 4, 1, 1), -0.1 * one),
    }
    layers = [
        Layer("difference", "conv", ["frame", "earlier"], 1, 3),
        *(Layer(name, "conv", ["frame"], 1, 3) for name in ("laplacian", "opponency", "luma_plus_one")),
        Layer("change", "map", ["difference"], function="abs"),
        Layer("edges", "map", ["laplacian"], function="abs"),
        Layer("colour", "divide", ["opponency", "luma_plus_one"]),
        Layer("total", "conv", ["change", "edges", "colour", "luma_plus_one"], 1),
        Layer("visual", "map", ["total"], function="rectify"),
    ]
    return Graph((380, 380), 1, (380, 380), layers + _make_audio_gain_layers("visual")), weights


def _make_audio_gain_layers(visual_name: str) -> list[Layer]:
    """Return the layers of S = V + A V, Eq. 3 of the proto-object paper."""
    return [Layer("boost", "multiply", ["sound", visual_name]), Layer("saliency", "add", [visual_name, "boost"])]


def _make_binomial_kernel() -> Tensor:
    """Return the separable [1, 2, 1] blur of a map, as a 2x2 kernel on its four sub-pixel phases."""
    taps = torch.tensor([[1.0, 2, 1, 0], [0, 1, 2, 1]]) / 4  # one row per phase, over four consecutive output pixels
    return F.pixel_unshuffle(torch.einsum("ry,cx->rcyx", taps, taps).reshape(_PHASES**2, 1, 4, 4), _PHASES)


def _make_frame_difference_kernel() -> Tensor:
    """Return 4x4 filters of `frame - earlier` with both signs: four quadrant sums and four random filters."""
    quadrants = torch.eye(4).view(4, 1, 2, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
    gray = torch.cat([quadrants, torch.randn(4, 1, 4, 4)]).expand(-1, 3, -1, -1)
    difference = torch.cat([gray, -gray], 1)
    return torch.cat([difference, -difference])


def _initialize_first_layer(random_kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Return a kernel and bias with four frame-difference filters, and random filters of the current frame only."""
    kernel = 3 * random_kernel
    kernel[:, 3:] = 0
    kernel[4:10] -= kernel[4:10].mean((2, 3), keepdim=True)
    difference = torch.zeros(2, *kernel.shape[1:])
    difference[0, :3], difference[1, :3, 1:3, 1:3] = 0.4, 2.0
    difference[:, 3:] = -difference[:, :3]
    kernel[:4] = torch.cat([difference, -difference])[: len(kernel)]
    return kernel, -0.45 * kernel.sum((1, 2, 3))
