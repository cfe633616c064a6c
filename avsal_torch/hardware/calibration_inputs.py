"""Synthetic inputs for test vectors and for int8 calibration."""

import torch
from torch import Tensor

from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.streams.convnet.graph import Graph


def generate_calibration_inputs(graph: Graph) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    """Generate deterministic inputs for the cases "scene", "noise" and "saturation".

    Args:
        graph: Gives the input size (H, W) and the output size (h, w).

    Returns:
        For each case, a frame (1, 3, H, W), an earlier frame (1, 3, H, W) and an audio map (1, 1, h, w).
    """
    generator = torch.Generator().manual_seed(0)
    scene = generate_two_discs(0, 1, graph.size).video / 255
    left_half_mask = (torch.arange(graph.output[1]) < graph.output[1] / 2).float().expand(1, 1, *graph.output)
    noise = torch.rand(2, 1, 3, *graph.size, generator=generator)
    return {
        "scene": (scene[None, 15], scene[None, 12], left_half_mask),
        "noise": (noise[0], noise[1], torch.rand(left_half_mask.shape, generator=generator)),
        "saturation": (256 * noise[0] - 128, 256 * noise[1] - 128, 127 * left_half_mask),
    }
