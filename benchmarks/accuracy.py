"""Compute the accuracy tables: python -m benchmarks.accuracy {unseen,folds} FOLDS

FOLDS is the directory that `recipes.rebuild_weights --folds` wrote. `unseen` scores each data set with the models
trained on the other data sets, and `folds` scores each stimulus with the models trained on the other folds.
"""

import argparse
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import yaml

from avsal_torch import evaluate, load_model
from avsal_torch.evaluation.map_sources import ModelMapSource
from avsal_torch.evaluation.scoring import Score, Scorer
from avsal_torch.evaluation.statistics import compute_mean
from avsal_torch.evaluation.trials import prepare_trials
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.presets.schema import MetricSettings
from benchmarks.harness import print_table
from recipes.public_sets import (
    DATASET_NAMES,
    FOLD_COUNT,
    PUBLISHED_NAMES,
    Datasets,
    assign_fixed_folds,
    get_data_directory,
    open_datasets,
)

METRICS = ("nss", "cc", "auc", "ig")
RATIO_METRICS = ("nss", "cc")  # reported relative to the peer
LEARNED_MODELS = ("default", "accurate")
RECORDED_SCORES_PATH = Path(__file__).with_name("unisal_scores.yaml")

MeanScores = dict[str, list[float]]  # by metric, one mean per data set


def score_models(
    stimuli: Sequence[Stimulus],
    models: Mapping[str, str | Path],
    metrics: Sequence[str] = METRICS,
    with_inter_observer: bool = False,
) -> list[Score]:
    """Score models on stimuli. The learned models' audio stream is disabled: the gaze was recorded without audio.

    Args:
        stimuli: The stimuli of one data set.
        models: The preset or model directory for each row name.
        metrics: The metrics to compute.
        with_inter_observer: Also score the inter-observer baseline.

    Returns:
        One score per model and stimulus.
    """
    cache = FeatureCache()
    loaded = {
        name: load_model(path, ["model.streams.audio=null"] if name in LEARNED_MODELS else [], "auto")
        for name, path in models.items()
    }
    first_model = next(iter(loaded.values()))
    scorer = Scorer(prepare_trials(stimuli, first_model, cache)[0], cache, first_model, MetricSettings())
    map_sources = {name: ModelMapSource(model, cache) for name, model in loaded.items()}
    return scorer.score(map_sources, metrics, with_inter_observer)


def score_held_out_stimuli(
    protocol: str, datasets: Datasets, folds_directory: Path, models: Sequence[str]
) -> Iterator[tuple[str, Score]]:
    """Yield each data set's name with each score on it, from the models that were trained without the stimulus."""
    for dataset_name, stimuli in datasets.items():
        folds = assign_fixed_folds(dataset_name, stimuli)
        splits = defaultdict(list)
        for stimulus in stimuli:
            if folds[stimulus.name] is not None:
                splits[dataset_name if protocol == "unseen" else folds[stimulus.name]].append(stimulus)
        for held_out in [dataset_name] if protocol == "unseen" else range(FOLD_COUNT):
            for score in score_models(
                splits[held_out], {name: folds_directory / f"{name}-{held_out}" for name in models}
            ):
                yield dataset_name, score


def average_scores(scores_by_dataset: Mapping[str, Sequence[Score]]) -> MeanScores:
    return {
        metric: [compute_mean(scores, metric, "clip") for scores in scores_by_dataset.values()] for metric in METRICS
    }


def score_peer_maps(maps_directory: Path, datasets: Datasets) -> MeanScores:
    """Score the saved maps in one subdirectory per data set, on the stimuli that the models are scored on."""
    if missing := [name for name in datasets if not (maps_directory / name).is_dir()]:
        raise SystemExit(f"--peer-maps {maps_directory} needs a subdirectory of maps for each of {', '.join(missing)}")
    scores_by_dataset = {}
    for name, stimuli in datasets.items():
        folds = assign_fixed_folds(name, stimuli)
        summary = evaluate(get_data_directory() / name, models=[], maps=[maps_directory / name])
        (scores,) = (scores for row, scores in summary.by_model.items() if row not in ("centre", "humans"))
        scores_by_dataset[name] = [score for score in scores if folds[score.stimulus] is not None]
    return average_scores(scores_by_dataset)


def load_recorded_scores() -> tuple[str, MeanScores]:
    """Return the recorded peer's row name and scores."""
    recorded = yaml.safe_load(RECORDED_SCORES_PATH.read_text("utf-8"))
    means = {
        metric: [row[PUBLISHED_NAMES[name]] for name in DATASET_NAMES] for metric, row in recorded["scores"].items()
    }
    return f"{recorded['name']} (recorded)", means


def print_comparison(model_means: dict[str, MeanScores], peer_name: str, peer_means: MeanScores) -> None:
    for metric in METRICS:
        rows = [
            [name, *means[metric], float(np.mean(means[metric]))]
            for name, means in [*model_means.items(), (peer_name, peer_means)]
            if metric in means
        ]
        print_table(metric.upper(), [["", *(PUBLISHED_NAMES[name] for name in DATASET_NAMES), "mean"], *rows])
        if metric in RATIO_METRICS:
            for name, means in model_means.items():
                ratio = np.exp(np.log(np.divide(means[metric], peer_means[metric])).mean())
                print(f"{name} relative to {peer_name}, geometric mean: {ratio:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=["unseen", "folds"])
    parser.add_argument("folds", type=Path)
    parser.add_argument("--model", action="append", help=f"repeatable; by default {' and '.join(LEARNED_MODELS)}")
    parser.add_argument(
        "--peer-maps",
        type=Path,
        metavar="DIR",
        help="a peer model's saved maps of every stimulus, in subdirectories named as in AVSAL_DATA; "
        f"by default the scores in {RECORDED_SCORES_PATH.name} are used",
    )
    arguments = parser.parse_args()
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)

    datasets = open_datasets()
    if arguments.peer_maps:
        peer_name, peer_means = arguments.peer_maps.resolve().name, score_peer_maps(arguments.peer_maps, datasets)
    else:
        peer_name, peer_means = load_recorded_scores()
    scores = defaultdict(lambda: defaultdict(list))
    models = arguments.model or LEARNED_MODELS
    for dataset_name, score in score_held_out_stimuli(arguments.protocol, datasets, arguments.folds, models):
        scores[score.model][dataset_name].append(score)
    print_comparison({name: average_scores(by_dataset) for name, by_dataset in scores.items()}, peer_name, peer_means)


if __name__ == "__main__":
    main()
