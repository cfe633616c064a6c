"""Cross-validation: each stimulus is scored by the initial model, and by a model trained on the other folds."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from avsal_torch.errors import InputError
from avsal_torch.evaluation.map_sources import ModelMapSource
from avsal_torch.evaluation.scoring import Score, Scorer
from avsal_torch.evaluation.statistics import compute_mean, format_interval, format_p_value, run_t_test, subtract_scores
from avsal_torch.gaze.dataset import assign_folds
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.metrics.functional import METRICS
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.serialization import FOLDS_FIGURE, FOLDS_TABLE, get_provenance
from avsal_torch.training.reporting import REPORTED_METRICS
from avsal_torch.utils.figures import save_figure
from avsal_torch.utils.log import log
from avsal_torch.utils.table_writer import format_table, write_csv

Datasets = Sequence[Sequence[Stimulus]]


class OutOfFoldScores(NamedTuple):
    """The result of a cross-validation. The first three lists have one entry per stimulus, in the same order."""

    folds: list[int]  # numbered from 1
    before: list[Score]
    after: list[Score]
    unchanged_folds: list[int]  # the folds whose training kept the initial weights


def check_fold_count(datasets: Datasets, fold_count: int) -> None:
    """Raise an `InputError` if no data set has `fold_count` independent stimuli."""
    max_fold_count = max(len({stimulus.split_group for stimulus in stimuli}) for stimuli in datasets)
    if fold_count > max_fold_count:
        raise InputError(f"train.folds is {fold_count}, but there are only {max_fold_count} stimuli to split")


def cross_validate(
    model: SaliencyModel,
    datasets: Datasets,
    scorer: Scorer,
    fold_count: int,
    seed: int,
    fit_fold: Callable[[SaliencyModel, Datasets, int], None],
) -> OutOfFoldScores:
    """Train a copy of `model` for each fold, and score it on that fold's stimuli.

    Args:
        model: The initial model. It is not modified.
        datasets: The stimuli of each data set. Each data set is split separately.
        scorer: Holds the trials of all the stimuli.
        fold_count: The number of folds.
        seed: The seed of the fold assignment.
        fit_fold: Trains in place. It is called with the copy, the other folds' stimuli, and the fold index.

    Returns:
        The scores before and after training.
    """
    fold_by_input = {
        stimulus.input: fold_index
        for stimuli in datasets
        for stimulus, fold_index in zip(stimuli, assign_folds(stimuli, fold_count, seed), strict=True)
    }
    result = OutOfFoldScores([], [], [], [])
    for fold_index in range(fold_count):
        log.info("Fold %d of %d", fold_index + 1, fold_count)
        fold_model = copy.deepcopy(model)
        training_datasets = [
            [stimulus for stimulus in stimuli if fold_by_input[stimulus.input] != fold_index] for stimuli in datasets
        ]
        fit_fold(fold_model, training_datasets, fold_index)
        if get_provenance(fold_model) == get_provenance(model):
            result.unchanged_folds.append(fold_index + 1)
        test_trials = [trial for trial in scorer.trials if fold_by_input[trial.stimulus.input] == fold_index]
        map_sources = {"before": ModelMapSource(model, scorer.cache), "after": ModelMapSource(fold_model, scorer.cache)}
        scores = scorer.score(map_sources, trials=test_trials)
        result.folds.extend([fold_index + 1] * len(test_trials))
        result.before.extend(scores[::2])
        result.after.extend(scores[1::2])
    return result


def log_fold_scores(result: OutOfFoldScores, average: str) -> None:
    """Log the scores pooled over all folds, with a paired t-test. `average` is `metrics.average`."""
    gains = [subtract_scores([after], [before])[0] for before, after in zip(result.before, result.after, strict=True)]
    rows: list[list[object]] = [["out of fold", "before", "after", "gain", "95% interval", "p"]]
    for metric in REPORTED_METRICS:
        gain, p_value = run_t_test(gains, metric, average)
        means = (compute_mean(scores, metric, average) for scores in (result.before, result.after))
        rows.append([METRICS[metric].title, *means, gain.mean, format_interval(gain), format_p_value(p_value)])
    log.info("\n%s\n", format_table(rows))
    log.info("Each of the %d stimuli was scored by a model that was neither trained nor validated on it.", len(gains))
    if result.unchanged_folds:
        log.info(
            "In %d of %d folds, no epoch improved the validation loss, so training kept the starting weights.",
            len(result.unchanged_folds),
            len(set(result.folds)),
        )
    if leaked_count := sum(score.trained_on for score in result.before):
        log.info("The starting model had been trained on %d of them, which inflates both columns.", leaked_count)


def write_fold_scores(result: OutOfFoldScores, directory: Path, figure_formats: Iterable[str]) -> None:
    """Write folds.csv and folds.png, and the figure in each of `figure_formats` too."""
    rows = (
        [fold, score.stimulus, score.model, score.frames, *score.values.values(), score.trained_on]
        for fold, *scores in zip(result.folds, result.before, result.after, strict=True)
        for score in scores
    )
    write_csv(directory / FOLDS_TABLE, [["fold", "stimulus", "stage", "frames", *METRICS, "trained_on"], *rows])
    figure = Figure((3.1 * len(REPORTED_METRICS), 3.5), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(REPORTED_METRICS)), REPORTED_METRICS, strict=True):
        before, after = ([score.values[metric] for score in scores] for scores in (result.before, result.after))
        axes.scatter(before, after, 14, [f"C{(fold - 1) % 10}" for fold in result.folds])
        axes.axline((before[0], before[0]), slope=1, color="0.5", linestyle=":")
        axes.set(title=METRICS[metric].title, xlabel="before", ylabel="after")
    figure.supxlabel("out-of-fold score per stimulus, coloured by fold; points above the line improved", fontsize=9)
    save_figure(figure, directory / FOLDS_FIGURE, figure_formats)
