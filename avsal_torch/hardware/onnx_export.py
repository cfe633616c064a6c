"""The ONNX export: a floating-point graph, and an int8 graph from ONNX Runtime's static quantizer."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from avsal_torch import __version__
from avsal_torch.hardware.audio_export import HOP_LENGTH, SAMPLE_RATE, export_audio_graph, get_input_sample_count
from avsal_torch.hardware.calibration_inputs import generate_calibration_inputs
from avsal_torch.streams.convnet.graph import ACTIVATION_MAX, FIXED_POINT_SCALE, FUNCTIONS, Graph, Layer
from avsal_torch.streams.convnet.net import ConvNet
from avsal_torch.streams.direction import DirectionStream
from avsal_torch.utils.log import disable_logged_warnings

INT8_FILE, FLOAT_FILE, AUDIO_FILE = "saliency.int8.onnx", "saliency.float.onnx", "saliency.sound.onnx"
OUTPUT_NAMES: tuple[str, ...] = (INT8_FILE, FLOAT_FILE, AUDIO_FILE, "README.txt")

_OPSET = 17
_MAX_QUANTIZED_WEIGHT = 64  # in the reduced range of 7 bits
_FRAME_INPUTS = ("frame", "earlier")
_CHANNEL_ALIGNMENT = 4  # The fast int8 kernels need a multiple of this, so zero-weight channels are added.
_ELEMENTWISE_OPS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "abs": "Abs",
    "rectify": "Relu",
}


def write_onnx(
    net: ConvNet, output_directory: Path, lag_s: float, direction_stream: DirectionStream | None = None
) -> str:
    """Write the ONNX export: the files in `OUTPUT_NAMES`.

    Args:
        net: The convnet, on the CPU.
        output_directory: An empty directory.
        lag_s: The time between the two input frames.
        direction_stream: Computes the audio map A. Without it, `AUDIO_FILE` is not written.

    Returns:
        The text of README.txt, which describes the inputs and outputs.
    """
    model = _GraphBuilder(net).build_model(lag_s)
    onnx.save(model, output_directory / FLOAT_FILE)

    input_names = [tensor.name for tensor in model.graph.input]
    cases = [case for name, case in generate_calibration_inputs(net.graph).items() if name != "saturation"]
    feeds = iter([{name: part.numpy() for name, part in zip(input_names, case, strict=True)} for case in cases])

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    ranges = _get_activation_ranges(net.graph, model)
    with disable_logged_warnings():  # The quantizer recommends preprocessing, which this small graph does not need.
        quantization.quantize_static(
            output_directory / FLOAT_FILE,
            output_directory / INT8_FILE,
            CalibrationReader(),
            op_types_to_quantize=["Conv", "Clip", "Concat", "Slice"],
            # The convolutions after the clipped layers stay in float: they are cheap, and their range is unbounded.
            nodes_to_quantize=[*ranges] if any(layer.function == "clip" for layer in net.graph.layers) else None,
            per_channel=True,
            reduce_range=True,  # x86 without VNNI saturates on products of two full-range 8-bit values
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"TensorQuantOverrides": ranges},
        )
    _requantize_with_error_diffusion(output_directory / INT8_FILE, model)
    (height, width), (map_height, map_width) = net.graph.size, net.graph.output
    description = (
        f"{INT8_FILE} and {FLOAT_FILE} take float32 inputs, for any batch size N:\n"
        f"  frame     (N, 3, {height}, {width})  RGB in 0..1, resized with antialiasing, ignoring the aspect ratio\n"
        f"  earlier   (N, 3, {height}, {width})  the frame {lag_s:g} s earlier; for an image, the same as `frame`\n"
        f"  sound     (N, 1, {map_height}, {map_width})  the direction map A in 0..1; zeros without one\n"
        f"They return saliency (N, 1, {map_height}, {map_width}), which is (1 + gain A) V and has no fixed scale.\n"
    )
    if direction_stream is not None:
        (output_directory / AUDIO_FILE).write_bytes(export_audio_graph(direction_stream, net.graph.output))
        sample_count = get_input_sample_count(direction_stream)
        description += (
            f"{AUDIO_FILE} computes `sound` for one frame, from one float32 input:\n"
            f"  samples   (1, 2, {sample_count})  left and right in -1..1 at {SAMPLE_RATE} Hz, "
            f"ending {HOP_LENGTH} samples after the frame's timestamp\n"
        )
    (output_directory / "README.txt").write_text(description)
    return description


def _get_activation_ranges(graph: Graph, model: onnx.ModelProto) -> dict[str, list[dict[str, Any]]]:
    """Return the exact ranges of the frames and the clipped layers, which synthetic calibration inputs may not span."""
    maxima = dict.fromkeys(_FRAME_INPUTS, 1)
    maxima |= {
        name: ACTIVATION_MAX
        for layer in graph.layers
        if layer.function == "clip"
        for name in (layer.name, *layer.inputs)
    }
    for node in model.graph.node:
        if node.op_type in ("Concat", "Slice") and node.input[0] in maxima:
            maxima[node.name] = maxima[node.input[0]]
    return {name: [{"rmin": np.float32(0), "rmax": np.float32(maximum)}] for name, maximum in maxima.items()}


def _requantize_with_error_diffusion(path: Path, float_model: onnx.ModelProto) -> None:
    """Round the kernels in the file at `path` again, adding each weight's rounding error to the next weight.

    Neighbouring pixels are correlated, so errors that accumulate would bias a filter's output. Diffused errors cancel.
    """
    model = onnx.load(path)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for original in float_model.graph.initializer:
        if len(original.dims) == 4 and (tensor := initializers.get(f"{original.name}_quantized")):
            scaled = numpy_helper.to_array(original).reshape(original.dims[0], -1).astype(float)
            scaled /= numpy_helper.to_array(initializers[f"{original.name}_scale"]).reshape(-1, 1)
            rounded = np.diff(scaled.cumsum(1).round(), prepend=0)
            rounded = rounded.clip(-_MAX_QUANTIZED_WEIGHT, _MAX_QUANTIZED_WEIGHT).astype(np.int8)
            tensor.CopyFrom(numpy_helper.from_array(rounded.reshape(original.dims), tensor.name))
    onnx.save(model, path)


class _GraphBuilder:
    """Translates the layers of a convnet to ONNX nodes."""

    def __init__(self, net: ConvNet) -> None:
        self.net = net
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def build_model(self, lag_s: float) -> onnx.ModelProto:
        graph = self.net.graph
        if any("position" in layer.inputs for layer in graph.layers):
            self.constants.append(numpy_helper.from_array(self.net.position.float().numpy(), "position"))
        for layer in graph.layers:
            self._add_layer(layer)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_FRAME_INPUTS, (3, *graph.size))
        shapes |= dict.fromkeys(("sound", "saliency"), (1, *graph.output))
        *inputs, output = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape]) for name, shape in shapes.items()
        )
        model = helper.make_model_gen_version(
            helper.make_graph(self.nodes, "avsal", inputs, [output], self.constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            producer_name="avsal_torch",
            producer_version=__version__,
        )
        helper.set_model_props(model, {"lag_s": str(lag_s)})
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)

    def _add_node(self, op: str, inputs: list[str], name: str = "", **attributes: Any) -> str:
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _add_constant(self, values: Any, dtype: type = np.float32) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def _add_convolution(self, layer: Layer) -> None:
        kernel, bias = (self.net.convolutions[layer.name][key].detach().numpy() for key in ("weight", "bias"))
        inputs, reads_frame = list(layer.inputs), layer.inputs[0] in _FRAME_INPUTS
        if reads_frame and layer.channels > 1 and (padding_channels := -kernel.shape[1] % _CHANNEL_ALIGNMENT):
            starts_ends_axes = [self._add_constant([value], np.int64) for value in (0, padding_channels, 1)]
            inputs.append(self._add_node("Slice", [inputs[0], *starts_ends_axes]))
            kernel = np.pad(kernel, [(0, 0), (0, padding_channels), (0, 0), (0, 0)])
        source = self._add_node("Concat", inputs, axis=1) if len(inputs) > 1 else inputs[0]
        weights, pads = map(self._add_constant, (kernel, bias)), [self.net.graph.margin * reads_frame] * 4
        self._add_node("Conv", [source, *weights], layer.name, strides=[layer.stride] * 2, pads=pads)

    def _add_layer(self, layer: Layer) -> None:
        first = layer.inputs[0]
        if layer.op == "conv" and first == "sound":  # The audio gain. In ONNX, `sound` has one channel.
            gain = self.net.convolutions[layer.name]["weight"].flatten()[0].item()
            self._add_node("Mul", [first, self._add_constant(gain)], layer.name)
        elif layer.op == "conv":
            self._add_convolution(layer)
        elif layer.op == "pool":
            self._add_node(
                "AveragePool", [first], layer.name, kernel_shape=[layer.kernel] * 2, strides=[layer.kernel] * 2
            )
        elif layer.function == "clip":
            self._add_node("Clip", [first, self._add_constant(0), self._add_constant(ACTIVATION_MAX)], layer.name)
        elif layer.function == "exp":
            # The function is zero below its first threshold, so it is a sum of one ReLU per threshold.
            thresholds, slopes, _ = (np.array(row) / FIXED_POINT_SCALE for row in FUNCTIONS["exp"])
            # All later layers are elementwise, so the phases can be interleaved here.
            first = self._add_node("DepthToSpace", [first], blocksize=self.net.graph.phases)
            shifted = self._add_node("Sub", [first, self._add_constant(thresholds[:, None, None])])
            rectified = self._add_node("Relu", [shifted])
            self._add_node("Conv", [rectified, self._add_constant(np.diff(slopes)[None, :, None, None])], layer.name)
        else:
            self._add_node(_ELEMENTWISE_OPS[layer.function or layer.op], layer.inputs, layer.name)
