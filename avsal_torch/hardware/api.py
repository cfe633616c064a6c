"""The entry point of `avsal export`."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.fusion.rules import ProductFusion, RuleFusion
from avsal_torch.hardware import EXPORT_FORMATS
from avsal_torch.model import SaliencyModel
from avsal_torch.ops.geometry import Shape
from avsal_torch.presets.serialization import PROVENANCE_FILE, check_finite, get_provenance, write_provenance
from avsal_torch.streams.convnet.graph import Layer
from avsal_torch.streams.convnet.net import ConvNet
from avsal_torch.streams.convnet.stream import ConvNetStream
from avsal_torch.streams.direction import DirectionStream
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.hashing import hash_values
from avsal_torch.utils.output_manifest import Manifest, SourceInfo
from avsal_torch.utils.output_set import OutputSet
from avsal_torch.utils.validation import validate_settings


def export(model: SaliencyModel, folder: AnyPath, format: str = EXPORT_FORMATS[0], shape: Shape | None = None) -> str:
    """Export a model's convnet, including the fusion's audio gain.

    Args:
        model: Its only visual stream must be a convnet. It is not modified.
        folder: The output directory. An earlier export of that format is replaced; another model's is archived.
        format: "onnx-int8" or "q8.8".
        shape: The input height and width, in multiples of 8; by default, those that the convnet was trained at.

    Returns:
        A description of the export: the inputs and outputs for ONNX, or the cost of each layer for Q8.8.

    Example:
        >>> "Estimate" in export(avsal_torch.load_model("hardware"), "net", "q8.8")
        True
    """
    if format not in EXPORT_FORMATS:
        raise make_unknown_name_error("format", format, EXPORT_FORMATS)
    streams = [model.streams[name] for name in model.visual_stream_names]
    if len(streams) != 1 or not isinstance(stream := streams[0], ConvNetStream):
        raise InputError(
            "only a convnet can be exported; distil this model into one with "
            "`avsal train DATA -o DIRECTORY --model hardware train.teacher=MODEL`, then export DIRECTORY"
        )
    if shape is not None:
        validate_settings(ConvNetStream, {"height": shape[0], "width": shape[1]}, "")
        stream = stream.with_input_shape(shape)
    net = _copy_with_audio_gain(stream.head, _get_audio_gain(model))
    check_finite(net.state_dict(), "the convnet")
    if format == "q8.8":
        from avsal_torch.hardware.fixed_export import OUTPUT_NAMES
        from avsal_torch.hardware.fixed_export import write_fixed_point as write
    else:  # ONNX is slow to import, so each format's module is imported lazily.
        from avsal_torch.hardware.onnx_export import OUTPUT_NAMES, write_onnx

        candidates = (other for other in model.streams.values() if isinstance(other, DirectionStream) and other.listens)
        write = partial(write_onnx, direction_stream=next(candidates, None))
    provenance_name = f"{format}.{PROVENANCE_FILE}"
    outputs = OutputSet(Path(folder), f"export {format}", (*OUTPUT_NAMES, provenance_name))
    outputs.check()
    provenance = get_provenance(model)
    source = SourceInfo(hash_values(provenance["model"], provenance["weights"]))
    with outputs.stage(Manifest(source)) as staging_directory:
        write_provenance(staging_directory / provenance_name, provenance)
        return write(net, staging_directory, stream.lag_s)


def _get_audio_gain(model: SaliencyModel) -> float:
    """Return the gain in the exported (1 + gain A) V. Without an audio stream, every fixed fusion rule gives V."""
    if isinstance(model.fusion, ProductFusion):
        return model.fusion.gain.item()
    if isinstance(model.fusion, RuleFusion) and "heard" not in model.roles.values():
        return 1.0
    raise InputError(
        f"an export fuses audio and visual maps by the product rule, got {type(model.fusion).__name__}; "
        "set model.fusion.kind=product"
    )


def _copy_with_audio_gain(net: ConvNet, gain: float) -> ConvNet:
    """Return a CPU copy of `net` in which a 1x1 convolution scales the input `sound`, unless `gain` is 1."""
    net = copy.deepcopy(net).cpu().float().eval()
    if gain != 1:
        channel_count = net.graph.inputs["sound"][0]
        kernel, bias = gain * torch.eye(channel_count)[..., None, None], torch.zeros(channel_count)
        net.convolutions["gain"] = nn.ParameterDict({"weight": kernel, "bias": bias})
        layers = [
            replace(layer, inputs=["gain" if name == "sound" else name for name in layer.inputs])
            for layer in net.graph.layers
        ]
        net.graph = replace(net.graph, layers=[Layer("gain", "conv", ["sound"], channel_count), *layers])
    return net.requires_grad_(False)
