"""Random walk with restart for video saliency (RWRV), Kim, Kim, Sim and Kim (2015)."""

from dataclasses import dataclass

import torch
from kornia.color import rgb_to_lab
from torch import Tensor

from avsal_torch.features.window import Window, get_ema_duration
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.gaussian import MAX_SQUARED_DISTANCE
from avsal_torch.ops.normalization import compute_magnitude
from avsal_torch.streams.base import Reach, ScaledStream
from avsal_torch.streams.classical.gbvs import build_grid_graph

_GRAPH_SIDE = 24  # nodes along the long side
_SPATIAL_SIGMA = 0.15  # fraction of the long side
_COLOR_SIGMA = 0.1  # fraction of CIELAB's lightness range
_MIN_COLOR_DISTANCE = 0.01  # in the same unit; keeps uniform regions connected
_COMPACTNESS_SCALE = 0.25  # A color with this spatial deviation, as a fraction of the long side, has weight 1/e.
_RESTART_PROBABILITY, _ITERATIONS = 0.2, 16  # 3% of the probability mass has not converged after these iterations.
_CONSISTENCY_S = 0.2  # time constant of the temporal consistency
_BLUR_SIGMA = 0.03  # fraction of the long side
_SPEED_NOISE_FLOOR = 0.005  # long sides per second
_CHANGE_NOISE_FLOOR = 0.005  # intensity in 0..1
_CPU_CHUNK_GRAPHS, _GPU_CHUNK_GRAPHS = 2, 256  # Each graph has an edge for every pair of nodes.


@dataclass(eq=False)
class RandomWalkStream(ScaledStream):
    """Compute the stationary distribution of a random walk with restart on a graph of patches.

    Edge weight = color contrast * spatial affinity * compactness of the target. The restart distribution averages
    motion distinctiveness, its temporal consistency and abrupt change, and is uniform without motion.

    Example:
        >>> RandomWalkStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    @property
    def reach(self) -> Reach:
        return Reach(get_ema_duration([_CONSISTENCY_S]) + 1)

    def observe(self, window: Window) -> Tensor:
        shape = window.shape(_GRAPH_SIDE)
        colors = (rgb_to_lab(window.frames(_GRAPH_SIDE)) / 100).flatten(0, 1).flatten(2).mT
        positions, affinity = build_grid_graph(colors, shape, _SPATIAL_SIGMA)
        restarts = self._compute_restart_distribution(window).flatten(0, 1)
        chunk_size = _CPU_CHUNK_GRAPHS if colors.is_cpu else _GPU_CHUNK_GRAPHS
        chunks = zip(colors.split(chunk_size), restarts.split(chunk_size), strict=True)
        distribution = torch.cat(
            [
                compute_stationary_distribution(_compute_edge_weights(chunk, positions, affinity), restart)
                for chunk, restart in chunks
            ]
        )
        return blur(distribution.view(*window.valid.shape, *shape), _BLUR_SIGMA * _GRAPH_SIDE)

    def _compute_restart_distribution(self, window: Window) -> Tensor:
        """Return the restart distribution (B, T, nodes)."""
        shape = window.shape(_GRAPH_SIDE)
        distinct = resize(compute_magnitude(window.object_motion, 2), shape).flatten(2) / _SPEED_NOISE_FLOOR
        consistent = window.recent(self, distinct[:, :, None], window.cuts[..., None], [_CONSISTENCY_S])[:, :, 0, 0]
        brightness = window.prepend_history((self, "brightness"), window.intensity(_GRAPH_SIDE), 2).flatten(2)
        abrupt = brightness.diff(2, 1).abs() * ~window.cuts[..., None] / _CHANGE_NOISE_FLOOR
        weights = torch.stack([distinct, consistent, abrupt]) + 1
        return (weights / weights.sum(-1, keepdim=True)).mean(0)


def _compute_edge_weights(colors: Tensor, positions: Tensor, affinity: Tensor) -> Tensor:
    """Return the edge weights (N, source, target) for `colors` (N, nodes, 3) at `positions` (nodes, 2)."""
    lightness, red_green, blue_yellow = (
        (channel[:, None] - channel[..., None]).square() for channel in colors.unbind(2)
    )
    squared_distance = lightness + red_green + blue_yellow
    similarity = (squared_distance / (-2 * _COLOR_SIGMA**2)).clamp_min(-MAX_SQUARED_DISTANCE).softmax(-1)
    spatial_variance = similarity @ positions.square().sum(1) - (similarity @ positions).square().sum(-1)
    return (
        (squared_distance + _MIN_COLOR_DISTANCE**2).sqrt()
        * affinity
        * torch.exp(-spatial_variance / _COMPACTNESS_SCALE**2)[:, None]
    )


def compute_stationary_distribution(edges: Tensor, restart: Tensor) -> Tensor:
    """Return the stationary distribution (N, nodes) for `edges` (N, source, target) and `restart` (N, nodes)."""
    out_degree, distribution = edges.sum(-1), restart
    for _ in range(_ITERATIONS):
        distribution = torch.lerp(((distribution / out_degree)[:, None] @ edges)[:, 0], restart, _RESTART_PROBABILITY)
    return distribution
