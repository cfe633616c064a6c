"""The Q8.8 export: graph, weights, test vectors and a report."""

import copy
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.hardware.calibration_inputs import generate_calibration_inputs
from avsal_torch.hardware.simulator import FORMAT_VERSION
from avsal_torch.streams.convnet.graph import FIXED_POINT_SCALE, FUNCTIONS, INT16_MAX, Graph
from avsal_torch.streams.convnet.net import ConvNet, quantize
from avsal_torch.utils.table_writer import format_table

OUTPUT_NAMES: tuple[str, ...] = ("net.json", "weights.bin", "vectors", "report.txt")

_CONVOLVER_COUNT, _CLOCK_HZ = 4, 200e6  # of NeuFlow's FPGA implementation


def write_fixed_point(net: ConvNet, output_directory: Path, lag_s: float) -> str:
    """Write the Q8.8 export: the files in `OUTPUT_NAMES`.

    Args:
        net: The convnet, on the CPU. It is not modified.
        output_directory: An empty directory.
        lag_s: The time between the two input frames.

    Returns:
        The text of report.txt.
    """
    net.graph.validate()
    net = copy.deepcopy(net).eval()
    net.fixed_point = True
    weight_blocks: list[np.ndarray] = []

    def store_block(values: Tensor) -> dict[str, Any]:
        block = {"offset": sum(part.size for part in weight_blocks), "shape": list(values.shape)}
        weight_blocks.append(_quantize_to_int16(values).ravel())
        return block

    shapes, layers = net.graph.infer_shapes(), []
    for layer in net.graph.layers:
        keys = {"conv": ("kernel", "stride"), "pool": ("kernel",), "map": ("function",)}.get(layer.op, ())
        entry = {key: asdict(layer)[key] for key in ("name", "op", "inputs", *keys)} | {"shape": shapes[layer.name]}
        for key, values in net.convolutions[layer.name].items() if layer.op == "conv" else []:
            if not values.abs().max() <= INT16_MAX / FIXED_POINT_SCALE:
                raise InputError(f"the target cannot run the layer '{layer.name}': a {key} lies outside Q8.8's range")
            entry[key] = store_block(values)
        layers.append(entry)
    description = {
        "format": "avsal-q8.8",
        "format_version": FORMAT_VERSION,
        "picture": {"size": net.graph.size, "margin": net.graph.margin, "lag_s": lag_s},
        "phases": net.graph.phases,
        "inputs": net.graph.inputs,
        "position": store_block(net.position[0]),
        "functions": {
            layer.function: FUNCTIONS[layer.function]._asdict() for layer in net.graph.layers if layer.function
        },
        "layers": layers,
    }
    (output_directory / "net.json").write_text(json.dumps(description, indent=1))
    # `write_bytes` reports a full disk as such, which `ndarray.tofile` does not.
    (output_directory / "weights.bin").write_bytes(np.concatenate(weight_blocks).tobytes())
    for case, inputs in generate_calibration_inputs(net.graph).items():
        (case_directory := output_directory / "vectors" / case).mkdir(parents=True)
        for name, activations in net.compute_activations(*inputs).items():
            (case_directory / f"{name}.bin").write_bytes(_quantize_to_int16(activations).tobytes())
    report = _format_report(net.graph, sum(part.nbytes for part in weight_blocks))
    (output_directory / "report.txt").write_text(report)
    return report


def _format_report(graph: Graph, weight_bytes: int) -> str:
    """Tabulate each layer's operations, cycles and memory traffic, and estimate the frame rate."""
    shapes = graph.infer_shapes()
    rows: list[list[Any]] = []
    for layer in graph.layers:
        output_count = math.prod(shapes[layer.name])
        input_count = sum(math.prod(shapes[name]) for name in layer.inputs)
        operations, cycles = max(output_count, input_count // len(layer.inputs)), input_count // len(layer.inputs)
        if layer.op == "conv":
            operations = 2 * output_count * layer.kernel**2 * sum(shapes[name][0] for name in layer.inputs)
            cycles = math.ceil(input_count * layer.channels / _CONVOLVER_COUNT)
        output_shape = "x".join(map(str, shapes[layer.name]))
        rows.append([layer.name, layer.op, output_shape, operations, cycles, 2 * (input_count + output_count)])
    operations, cycles = (sum(row[column] for row in rows) for column in (3, 4))
    return (
        f"{format_table([['layer', 'operator', 'output', 'operations', 'cycles', 'bytes in and out'], *rows])}\n\n"
        f"{operations / 1e6:.1f} million operations per frame; {weight_bytes / 1e3:.1f} kB of weights; "
        f"at most {max(row[5] for row in rows) / 1e3:.0f} kB of activations for one layer.\n"
        f"Estimate: {_CLOCK_HZ / cycles:.0f} frames per second, if each of {_CONVOLVER_COUNT} convolvers processes one "
        f"pixel for one kernel per cycle at {_CLOCK_HZ / 1e6:.0f} MHz\n"
        "and memory bandwidth is sufficient. "
        "No physical NeuFlow has run this net.\n"
    )


def _quantize_to_int16(values: Tensor) -> np.ndarray:
    return (quantize(values.detach().double()) * FIXED_POINT_SCALE).to(torch.int16).contiguous().numpy().astype("<i2")
