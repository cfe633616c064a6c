"""Weight initialization: an ImageNet backbone, and data-dependent scaling of all layers to the fixed-point range."""

import torch
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

from avsal_torch.streams.convnet.net import ConvNet
from avsal_torch.utils.hub import HubModel

_BACKBONE = HubModel(
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "331fb803779522b685cf942e15f914fb6741c1eb",
    "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
)
_IMAGENET_MEAN, _IMAGENET_STD = 0.45, 0.226  # for all three color channels
_TARGET_MAX_ACTIVATION = 8  # slightly above ACTIVATION_MAX: clipping is rare, and int8 resolves the rest well
_MAX_ACTIVATION_STD = 4  # Without this limit, a channel that is almost always negative would need huge weights.
_MAX_WEIGHT = 64  # applies even to low-contrast samples; Q8.8 saturates at 128
_NON_CHANNEL_DIMS = (0, 2, 3)


@torch.no_grad()
def initialize_weights(net: ConvNet, frame: Tensor, previous_frame: Tensor) -> None:
    """Initialize a `build_two_path_graph` network in place, from sample frame pairs, each (N, 3, H, W)."""
    _load_backbone_weights(net, frame)
    for layer in net.graph.layers:
        if layer.name.startswith(("change", "conv")):
            outputs = net.compute_activations(frame, previous_frame)[layer.name]
            weights = net.convolutions[layer.name]
            weights["bias"].sub_(outputs.mean(_NON_CHANNEL_DIMS))
            scale = outputs.std(_NON_CHANNEL_DIMS).maximum(_compute_min_scale(weights["weight"], weights["bias"]))
            weights["bias"].div_(scale)
            weights["weight"].div_(scale[:, None, None, None])


def _load_backbone_weights(net: ConvNet, frame: Tensor) -> None:
    backbone = _BACKBONE.load()
    # Only the first two stages are used: later ones have depthwise convolutions, which the target lacks.
    conv_norm_pairs = [
        (backbone.conv_stem, backbone.bn1),
        *((block.conv, block.bn1) for stage in backbone.blocks[:2] for block in stage),
    ]
    outputs, scale = frame, frame.new_ones(3)
    backbone_layers = [layer for layer in net.graph.layers if layer.name.startswith("trunk")]
    for layer, (conv, norm) in zip(backbone_layers, conv_norm_pairs, strict=True):
        folded = fuse_conv_bn_eval(conv, norm)
        kernel, bias = folded.weight.to(frame), folded.bias.to(frame)
        if conv is backbone.conv_stem:
            kernel = kernel / _IMAGENET_STD
            bias = bias - _IMAGENET_MEAN * kernel.sum((1, 2, 3))
        # ReLU commutes with positive scaling, so each layer can undo the channel scales of the previous one.
        kernel = kernel * scale[:, None, None]
        outputs = torch.conv2d(outputs, kernel, bias, layer.stride)
        scale = torch.maximum(
            outputs.amax(_NON_CHANNEL_DIMS) / _TARGET_MAX_ACTIVATION,
            outputs.std(_NON_CHANNEL_DIMS) / _MAX_ACTIVATION_STD,
        )
        scale = scale.maximum(_compute_min_scale(kernel, bias))
        outputs = outputs.relu() / scale[:, None, None]
        net.convolutions[layer.name].load_state_dict(
            {"weight": kernel / scale[:, None, None, None], "bias": bias / scale}
        )


def _compute_min_scale(kernel: Tensor, bias: Tensor) -> Tensor:
    """Return the smallest divisor per output channel that keeps its weights within `_MAX_WEIGHT`."""
    return kernel.abs().amax((1, 2, 3)).maximum(bias.abs()).clamp_min(1e-6) / _MAX_WEIGHT
