"""Scoring several map sources on the trials of a data set."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.evaluation.map_sources import MapSource, ModelMapSource, was_trained_on
from avsal_torch.evaluation.trials import Trial, show_progress
from avsal_torch.gaze.stimulus import Gaze, Stimulus, get_cell_indices
from avsal_torch.inference.cache import ClipFeatures, FeatureCache
from avsal_torch.metrics.functional import METRICS
from avsal_torch.metrics.scorer import ScoredBlock, score_frames
from avsal_torch.model import SaliencyModel
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import Shape, scale_to_long_side
from avsal_torch.presets.schema import MetricSettings
from avsal_torch.utils.devices import get_float64_device

# Enough stimuli to fill batches, and few enough that their features are still cached when they are scored.
_PREFETCH_STIMULUS_COUNT = 512

BlockHook = Callable[[Trial, ClipFeatures, Iterator[ScoredBlock]], Iterator[ScoredBlock]]


@dataclass
class Score:
    """The scores of one model on one stimulus: a row of scores.csv.

    Attributes:
        model: Name of the map source.
        stimulus: Name of the stimulus.
        frames: Number of scored frames.
        values: Mean over those frames, by metric.
        trained_on: Whether the model was trained or tuned on this stimulus, which biases the scores upward.
    """

    model: str
    stimulus: str
    frames: int
    values: dict[str, float]
    trained_on: bool = False


@dataclass
class Scorer:
    """Scores map sources on a data set.

    Attributes:
        trials: All trials of the data set. The shuffled AUC draws its negatives from them.
        cache: The feature cache.
        reference_model: Any model whose features for `trials` were extracted. It sets the timestamps and the device.
        settings: The `metrics.*` settings.
    """

    trials: Sequence[Trial]
    cache: FeatureCache
    reference_model: SaliencyModel
    settings: MetricSettings

    def __post_init__(self) -> None:
        self._pooled_histograms: dict[Shape, np.ndarray] = {}

    @torch.inference_mode()
    def score(
        self,
        sources: Mapping[str, MapSource],
        metrics: Sequence[str] = tuple(METRICS),
        include_humans: bool = False,
        trials: Sequence[Trial] | None = None,
        block_hook: BlockHook | None = None,
    ) -> list[Score]:
        """Score each source on each trial.

        Args:
            sources: The map sources, by name.
            metrics: Keys of `METRICS`.
            include_humans: Also score half of the observers as a predictor of the other half, where they are known.
            trials: The trials to score. The default is all of them.
            block_hook: Wraps the iterator over each trial's blocks. It receives every frame that has gaze, with NaN
                scores for those that have fewer than `settings.min_fixations`.

        Returns:
            One `Score` per trial and source, ordered by trial.
        """
        scores = []
        trials = self.trials if trials is None else trials
        for index, trial in enumerate(show_progress(trials, "scoring")):
            if index % _PREFETCH_STIMULUS_COUNT == 0:
                _prefetch_features(sources, trials[index : index + _PREFETCH_STIMULUS_COUNT])
            stimulus, timeline = trial.stimulus, self.cache.get_features(self.reference_model, trial.stimulus.input, [])
            # The benchmarks that provide densities score every frame that has any gaze.
            scored_frames = trial.gaze.find_frames_with_fixations(
                1 if stimulus.read_densities else self.settings.min_fixations
            )
            frames = trial.gaze.find_frames_with_fixations(1) if block_hook else scored_frames
            blocks = self._score_trial(trial, timeline, frames, sources, metrics, include_humans)
            if block_hook:
                blocks = block_hook(trial, timeline, (_mask_scores(block, scored_frames) for block in blocks))
            block_scores = defaultdict(list)
            for block in blocks:
                block_scores[block.name].append(block.scores)
            for name, arrays in block_scores.items():
                means = dict(zip(metrics, torch.from_numpy(np.concatenate(arrays)).nanmean(0).tolist(), strict=True))
                trained_on = name in sources and was_trained_on(sources[name], stimulus)
                scores.append(Score(name, stimulus.name, len(scored_frames), means, trained_on))
        return scores

    def _score_trial(
        self,
        trial: Trial,
        timeline: ClipFeatures,
        frames: np.ndarray,
        sources: Mapping[str, MapSource],
        metrics: Sequence[str],
        include_humans: bool,
    ) -> Iterator[ScoredBlock]:
        shape = scale_to_long_side(timeline.shape, self.settings.size)
        with closing(_read_dataset_densities(trial.stimulus, frames, shape)) as densities:
            yield from score_frames(
                {name: source(trial.stimulus, timeline) for name, source in sources.items()},
                trial.gaze,
                frames,
                shape,
                metrics,
                blur=self.settings.blur,
                negatives=self._compute_negatives(trial, shape) if "sauc" in metrics else None,
                dataset_densities=densities if trial.stimulus.read_densities else None,
                include_humans=include_humans,
                device=get_float64_device(self.reference_model.anchor.device),
            )

    def _compute_negatives(self, trial: Trial, shape: Shape) -> Tensor:
        """Return the fixation mass (H, W) of all other trials, each with a total weight of 1."""

        def compute_histogram(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.bincount(get_cell_indices(x, y, shape), weights, shape[0] * shape[1]).reshape(shape)

        if shape not in self._pooled_histograms:
            self._pooled_histograms[shape] = compute_histogram(*self._pooled_positions)
        negatives = self._pooled_histograms[shape] - compute_histogram(*_stack_weighted_positions(trial.gaze))
        return torch.from_numpy(negatives * (negatives > 1e-12))

    @cached_property
    def _pooled_positions(self) -> np.ndarray:
        """The weighted positions of all trials, concatenated so that each map shape needs only one `bincount`."""
        return np.concatenate([_stack_weighted_positions(trial.gaze) for trial in self.trials], 1)


def _prefetch_features(sources: Mapping[str, MapSource], trials: Sequence[Trial]) -> None:
    for source in sources.values():
        if isinstance(source, ModelMapSource):
            source.extract_features([trial.stimulus for trial in trials])


def _stack_weighted_positions(gaze: Gaze) -> np.ndarray:
    """Return (3, entries): x, y, and uniform weights that sum to 1."""
    return np.array([gaze.x, gaze.y, np.full(len(gaze.x), 1 / len(gaze.x))])


def _mask_scores(block: ScoredBlock, scored_frames: np.ndarray) -> ScoredBlock:
    """Return `block` with NaN scores for the frames that are not in the sorted array `scored_frames`."""
    indices = np.searchsorted(scored_frames, block.frames).clip(max=len(scored_frames) - 1)
    is_scored = scored_frames[indices] == block.frames
    return block._replace(scores=np.where(is_scored[:, None], block.scores, np.nan))


def _read_dataset_densities(stimulus: Stimulus, frames: np.ndarray, shape: Shape) -> Generator[Tensor, None, None]:
    """Yield the data set's density for each of `frames`, resized to `shape`."""
    assert stimulus.read_densities is not None
    requested_frames = set(frames.tolist())
    with closing(stimulus.read_densities()) as densities:
        for frame_index, density in enumerate(densities):
            if frame_index in requested_frames:
                yield resize(torch.from_numpy(density.astype(np.float32)), shape).double()
    raise InputError(f"{stimulus.name}: the data set's densities end before frame {frames[-1]}, which has gaze")
