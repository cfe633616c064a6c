"""Execution of a `Graph` as a trainable module, in floating point or in simulated Q8.8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avsal_torch.ops.gaussian import render_log_centre_gaussian
from avsal_torch.ops.tensor_cache import get_constant_vector
from avsal_torch.streams.convnet.architectures import Weights
from avsal_torch.streams.convnet.exact import convolve_exactly
from avsal_torch.streams.convnet.graph import (
    ACTIVATION_MAX,
    FIXED_POINT_SCALE,
    FUNCTIONS,
    INT16_MAX,
    INT16_MIN,
    Graph,
    Layer,
)
from avsal_torch.utils.devices import to_float64

_ELEMENTWISE_FUNCTIONS: dict[str, Any] = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul}
_DROPOUT_PROBABILITY = 0.2  # per training example, of zeroing the graph's `dropout_layer`
PRIOR_SPREAD = 1 / 4  # sigmas of the log-Gaussian input `position`, as a fraction of the height and width


class _Quantize(torch.autograd.Function):
    """Round and saturate to Q8.8, with a straight-through gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return (
            torch.add(get_constant_vector(values, 0.5), values, alpha=FIXED_POINT_SCALE)
            .floor_()
            .clamp_(INT16_MIN, INT16_MAX)
            .mul_(1 / FIXED_POINT_SCALE)
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def quantize(values: Tensor) -> Tensor:
    """Round and saturate to Q8.8, with a straight-through gradient.

    Args:
        values: A floating-point tensor of any shape.

    Returns:
        The nearest representable values, with the same shape and dtype.
    """
    return _Quantize.apply(values)


class ConvNet(nn.Module):
    """A module that executes a `Graph`.

    Args:
        graph: The layers.
        weights: Initial kernel and bias of each convolution, by layer name.
        fixed_point: Whether to round to Q8.8. In eval mode the output is then bit-identical to the target's.
    """

    position: Tensor

    def __init__(self, graph: Graph, weights: Weights, fixed_point: bool = True) -> None:
        super().__init__()
        self.graph, self.fixed_point = graph, fixed_point
        self.convolutions: Any = nn.ModuleDict(
            {name: nn.ParameterDict({"weight": kernel, "bias": bias}) for name, (kernel, bias) in weights.items()}
        )
        position = quantize(render_log_centre_gaussian(graph.output, torch.zeros(()), PRIOR_SPREAD))[None, None]
        self.register_buffer("position", F.pixel_unshuffle(position, graph.phases), persistent=False)

    def forward(self, frame: Tensor, earlier: Tensor, sound: Tensor | None = None) -> Tensor:
        """Compute the saliency map S.

        Args:
            frame: The current frames (N, 3, H, W) in 0..1, of shape `graph.size`.
            earlier: The delayed frames, of the same shape.
            sound: The auditory map A (N, 1, h, w), of shape `graph.output`. None means zeros.

        Returns:
            S, (N, 1, h, w).
        """
        tensor = self.compute_activations(frame, earlier, sound)[self.graph.layers[-1].name]
        return F.pixel_shuffle(tensor, self.graph.phases).to(frame.dtype)

    def compute_activations(self, frame: Tensor, earlier: Tensor, sound: Tensor | None = None) -> dict[str, Tensor]:
        """Run the graph and keep all intermediate tensors.

        Args:
            frame: The current frames (N, 3, H, W) in 0..1, of shape `graph.size`.
            earlier: The delayed frames, of the same shape.
            sound: The auditory map A (N, 1, h, w), of shape `graph.output`. None means zeros.

        Returns:
            Every padded input and every layer's output, (N, C, H, W), by name.
        """
        position = self.position.expand(len(frame), -1, -1, -1)
        inputs = {
            "frame": frame,
            "earlier": earlier,
            "position": position,
            "sound": 0 * position if sound is None else F.pixel_unshuffle(sound, self.graph.phases),
        }
        values = {name: self._quantize_if_enabled(tensor.to(frame.dtype)) for name, tensor in inputs.items()}
        for name in ("frame", "earlier"):
            values[name] = F.pad(values[name].contiguous(memory_format=torch.channels_last), [self.graph.margin] * 4)
        for layer in self.graph.layers:
            values[layer.name] = self._apply_layer(layer, [values[name] for name in layer.inputs])
            if self.training and layer.name == self.graph.dropout_layer:
                keep_mask = torch.rand_like(position[:, :1, :1, :1]) > _DROPOUT_PROBABILITY
                values[layer.name] = values[layer.name] * keep_mask
        return values

    @property
    def _is_bit_exact(self) -> bool:
        return self.fixed_point and not self.training

    def _quantize_if_enabled(self, values: Tensor) -> Tensor:
        return quantize(values) if self.fixed_point else values

    def _apply_layer(self, layer: Layer, inputs: list[Tensor]) -> Tensor:
        if layer.op == "map" and layer.function == "clip":
            return F.hardtanh(inputs[0], 0, ACTIVATION_MAX)  # equal to the piecewise function, and much faster
        if layer.op == "conv":
            result = self._apply_convolution(layer, torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0])
        else:
            # Q8.8 values are exact in float32, but their products may not be. Training tolerates that error.
            operands = [to_float64(tensor) for tensor in inputs] if self._is_bit_exact else inputs
            result = _apply_parameterless_layer(layer, operands)
        return self._quantize_if_enabled(result).to(inputs[0].dtype).to(inputs[0].device)

    def _apply_convolution(self, layer: Layer, tensor: Tensor) -> Tensor:
        kernel, bias = (
            self._quantize_if_enabled(self.convolutions[layer.name][key]).to(tensor) for key in ("weight", "bias")
        )
        if layer.is_fixed:
            kernel, bias = kernel.detach(), bias.detach()
        convolve = convolve_exactly if self._is_bit_exact else F.conv2d
        return convolve(tensor.contiguous(memory_format=torch.channels_last), kernel, bias, layer.stride)


def _apply_parameterless_layer(layer: Layer, inputs: list[Tensor]) -> Tensor:
    match layer.op, inputs:
        case "pool", [tensor]:
            return F.avg_pool2d(tensor, layer.kernel)
        case "map", [tensor]:
            thresholds, slopes, intercepts = (
                get_constant_vector(tensor, *row) / FIXED_POINT_SCALE for row in FUNCTIONS[layer.function]
            )
            segment = torch.bucketize(tensor.detach().contiguous(), thresholds, right=True)
            return slopes[segment] * tensor + intercepts[segment]
        case "divide", [numerator, denominator]:
            return numerator / denominator.where(denominator != 0, 1e-9)
    return _ELEMENTWISE_FUNCTIONS[layer.op](*inputs)
