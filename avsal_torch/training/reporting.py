"""The loss curves and the score comparison that `avsal train` reports."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avsal_torch.evaluation.map_sources import ModelMapSource
from avsal_torch.evaluation.scoring import Scorer
from avsal_torch.evaluation.statistics import compute_mean
from avsal_torch.metrics.functional import METRICS
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.components import get_module_settings
from avsal_torch.presets.serialization import LOSSES_FIGURE, LOSSES_TABLE
from avsal_torch.presets.user_files import Config
from avsal_torch.training.callbacks import EpochLosses
from avsal_torch.utils.figures import save_figure
from avsal_torch.utils.log import log
from avsal_torch.utils.table_writer import format_table, write_csv

REPORTED_METRICS = ("nss", "auc_judd", "cc", "ig")


class ModelSummary(NamedTuple):
    """A model's mean validation scores, which are empty without validation stimuli, and its fusion settings."""

    scores: dict[str, float]
    fusion_settings: Config


def summarize_model(model: SaliencyModel, scorer: Scorer) -> ModelSummary:
    """Score `model` on the trials of `scorer`, and record its current fusion settings."""
    scores = scorer.score({"": ModelMapSource(model, scorer.cache)}, REPORTED_METRICS)
    means = {metric: compute_mean(scores, metric, scorer.settings.average) for metric in REPORTED_METRICS}
    return ModelSummary(means if scores else {}, get_module_settings(model.fusion))


def write_losses(losses: Sequence[EpochLosses], directory: Path, figure_formats: Iterable[str]) -> None:
    """Write losses.csv and losses.png, and the figure in each of `figure_formats` too."""
    write_csv(directory / LOSSES_TABLE, [EpochLosses._fields, *losses])
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([row.epoch for row in losses], [row[1:] for row in losses], ".-", label=EpochLosses._fields[1:])
    axes.set(xlabel="epoch", ylabel="bits per fixation (0 is a uniform map)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    save_figure(figure, directory / LOSSES_FIGURE, figure_formats)


def log_comparison(before: ModelSummary, after: ModelSummary, validation_count: int) -> None:
    """Log the scores on `validation_count` stimuli before and after training, and the fusion settings that changed."""
    rows: list[list[object]] = [["", "before", "after"]]
    rows += [[METRICS[metric].title, before.scores[metric], value] for metric, value in after.scores.items()]
    rows += [
        [f"fusion.{name}", value, after.fusion_settings[name]]
        for name, value in before.fusion_settings.items()
        if value != after.fusion_settings[name]
    ]
    log.info("\n%s\n", format_table(rows))
    if not validation_count:
        log.info("No stimulus was held out, so there are no scores.")
    elif before == after:
        log.info(
            "Training did not improve on the %d validation stimuli, so the weights are unchanged.", validation_count
        )
    else:
        log.info("Scores are on %d validation stimuli, which also chose when to stop.", validation_count)
