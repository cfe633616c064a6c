"""The loop that scores saliency maps against the gaze of one stimulus, a block of frames at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from avsal_torch.gaze.stimulus import Gaze
from avsal_torch.metrics.functional import DENSITY_BLUR, Comparison, Target
from avsal_torch.model import Output
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import Shape

HUMANS = "humans"  # the name of the inter-observer baseline

_CPU = torch.device("cpu")
_CPU_BLOCK_PIXELS = 400_000  # A block of this size stays in the CPU cache.
_GPU_BLOCK_PIXELS = 32 * _CPU_BLOCK_PIXELS
_HUMANS_UNIFORM_WEIGHT = 0.1  # The density of a few observers is zero at most pixels, so a uniform one is mixed in.

MapReader = Callable[[np.ndarray], Output]  # from ascending frame indices (N,) to their maps (N, h, w)


class ScoredBlock(NamedTuple):
    """The scores of one map reader on N frames.

    Attributes:
        name: The reader's name, or `HUMANS`.
        frames: Frame indices (N,).
        comparison: The resized maps and their target.
        streams: Maps (N, h, w) of each stream, if the reader returns them.
        scores: Scores (N, metrics).
    """

    name: str
    frames: np.ndarray
    comparison: Comparison
    streams: dict[str, Tensor]
    scores: np.ndarray


def score_frames(
    readers: Mapping[str, MapReader],
    gaze: Gaze,
    frames: np.ndarray,
    shape: Shape,
    metrics: Sequence[str],
    *,
    blur: float = DENSITY_BLUR,
    negatives: Tensor | None = None,
    dataset_densities: Iterator[Tensor] | None = None,
    include_humans: bool = False,
    device: torch.device = _CPU,
) -> Iterator[ScoredBlock]:
    """Score each reader's maps against the gaze of one stimulus. Memory use does not grow with the frame count.

    Args:
        readers: The functions that return the maps, by name.
        gaze: The fixations on the stimulus.
        frames: Ascending indices (T,) of the frames to score.
        shape: Height and width (H, W) to which the maps are resized.
        metrics: Keys of `METRICS`.
        blur: Sigma of the fixation density, as a fraction of the long side.
        negatives: Fixation mass (H, W) of the other stimuli, for the shuffled AUC.
        dataset_densities: One density (H, W) for each of `frames`, to replace the blurred fixations.
        include_humans: Also score half of the observers as a predictor of the other half, if there are at least two.
        device: The device to score on. It must support float64.

    Yields:
        For each block of frames, one `ScoredBlock` per reader, and then one for `HUMANS`.
    """
    negatives = None if negatives is None else negatives.to(device)
    can_split = include_humans and gaze.observer.max() > 0
    halves = [gaze.select_entries(gaze.observer % 2 == parity) for parity in (0, 1)] if can_split else []

    def create_target(target_gaze: Gaze, block_frames: np.ndarray) -> Target:
        pixel_indices, weights = target_gaze.get_fixated_cells(block_frames, shape)
        return Target(pixel_indices.to(device), weights.to(device), shape, negatives, blur)

    def score_block(name: str, block_frames: np.ndarray, output: Output, target: Target) -> ScoredBlock:
        comparison = Comparison(resize(output.saliency.to(device).double(), shape), target)
        scores = torch.stack([comparison.score(metric) for metric in metrics], 1).cpu().numpy()
        return ScoredBlock(name, block_frames, comparison, output.streams, scores)

    block_pixels = _CPU_BLOCK_PIXELS if device.type == "cpu" else _GPU_BLOCK_PIXELS
    block_size = max(1, block_pixels // (shape[0] * shape[1]))
    for start in range(0, len(frames), block_size):
        block_frames = frames[start : start + block_size]
        target = create_target(gaze, block_frames)
        if dataset_densities is not None:
            target.dataset_density = torch.stack([next(dataset_densities) for _ in block_frames]).to(device)
        for name, read_maps in readers.items():
            yield score_block(name, block_frames, read_maps(block_frames), target)
        if halves:
            predictor, held_out = (create_target(half, block_frames) for half in halves)
            uniform_term = _HUMANS_UNIFORM_WEIGHT / predictor.density.shape[1]
            density = (1 - _HUMANS_UNIFORM_WEIGHT) * predictor.density + uniform_term
            yield score_block(HUMANS, block_frames, Output(density.unflatten(1, shape), {}), held_out)
