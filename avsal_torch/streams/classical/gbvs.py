"""Graph-based visual saliency (GBVS), Harel, Koch and Perona (2006)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from avsal_torch.features.window import Window
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import normalize_to_density
from avsal_torch.streams.base import ScaledStream
from avsal_torch.streams.classical.itti import CHANNEL_SIZES, build_feature_pyramid

_FEATURE_SIDE, _GRAPH_SIDE = 160, 32  # pixels
_PYRAMID_LEVELS = 3
_BLUR_SIGMA = 0.02  # sigma, as a fraction of the long side
_CPU_CHUNK_GRAPHS, _GPU_CHUNK_GRAPHS = 4, 512  # Each graph has an edge for every pair of nodes.
_ACTIVATION_SIGMA, _CONCENTRATION_SIGMA = 0.15, 0.06  # fractions of the long side
_CONTRAST_FLOOR = 1e-3  # Feature maps with less contrast are suppressed.


def build_grid_graph(like: Tensor, shape: Shape, sigma: float) -> tuple[Tensor, Tensor]:
    """Return the node positions (nodes, 2) in units of the long side, and their Gaussian affinities (nodes, nodes)."""
    nodes = torch.cartesian_prod(*(torch.arange(n, device=like.device, dtype=like.dtype) for n in shape)) / max(shape)
    return nodes, torch.exp(-(nodes[:, None] - nodes).square().sum(-1) / (2 * sigma**2))


@dataclass(eq=False)
class GraphStream(ScaledStream):
    """Compute graph-based saliency. Both Markov chains are reversible, so their equilibria have closed forms.

    Example:
        >>> GraphStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    def observe(self, window: Window) -> Tensor:
        shape = window.shape(_GRAPH_SIDE)
        pyramid = build_feature_pyramid(window.frames(_FEATURE_SIDE), _PYRAMID_LEVELS)
        features = torch.stack([resize(level, shape) for level in pyramid], 3)
        nodes, affinity = build_grid_graph(features, shape, _ACTIVATION_SIGMA)
        # Edge weight = dissimilarity * affinity. It is symmetric, so the equilibrium is proportional to the degree.
        chunks = features.reshape(-1, len(nodes)).split(_CPU_CHUNK_GRAPHS if features.is_cpu else _GPU_CHUNK_GRAPHS)
        degree = torch.cat([((chunk[:, None] - chunk[..., None]).abs() * affinity).mean(-1) for chunk in chunks])
        activation = degree.view_as(features)
        # Edge weight = activation of the target node * affinity.
        concentrated = normalize_to_density(
            activation * blur(activation, _CONCENTRATION_SIGMA * _GRAPH_SIDE, zero_padding=True)
        )
        contrast = activation.amax((-2, -1), keepdim=True)
        channels = (concentrated * contrast / (contrast + _CONTRAST_FLOOR)).mean(3).split(CHANNEL_SIZES, 2)
        return blur(torch.stack([channel.mean(2) for channel in channels]).sum(0), _BLUR_SIGMA * _GRAPH_SIDE)
