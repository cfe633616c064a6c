"""sweep.png: the main effect of each swept setting, and the interaction of the two largest."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from avsal_torch.evaluation.scoring import Score
from avsal_torch.evaluation.statistics import Estimate, compute_mean, run_t_test, subtract_scores
from avsal_torch.metrics.functional import METRICS
from avsal_torch.sweeps.jobs import SweepResult
from avsal_torch.sweeps.ranking import try_parse_float
from avsal_torch.utils.figures import save_figure

_MAX_LEVEL_COUNT = 8  # A numeric setting with more values, as from Optuna, is binned by quantiles.
_BIN_COUNT = 4
_PANELS_PER_ROW = 4
_MAX_UNROTATED_LABEL_LENGTH = 28  # characters, over all tick labels of a panel

Levels = dict[str, list[SweepResult]]  # the results for each value of one setting, in ascending order of value


def save_effects_figure(
    results: Sequence[SweepResult], metric: str, average: str, path: Path, extra_formats: Sequence[str] = ()
) -> None:
    """Plot one panel per swept setting, and one for the interaction of the two with the largest effects.

    Args:
        results: The results of all jobs, with the best one first.
        metric: The sweep's metric.
        average: "clip" or "frame".
        path: The PNG file to write.
        extra_formats: Formats to write in addition to PNG.
    """
    levels = {key: group_by_level(results, key) for key in results[0].settings}
    effects = {key: estimate_main_effects(levels[key], metric, average) for key in levels}
    panel_count = len(levels) + (len(levels) > 1)
    row_count, column_count = -(-panel_count // _PANELS_PER_ROW), min(panel_count, _PANELS_PER_ROW)
    figure = Figure((max(7, 0.6 + 3.4 * column_count), 0.5 + 3.2 * row_count), layout="constrained")
    panels: list[Axes] = []
    for index in range(panel_count):
        panels.append(figure.add_subplot(row_count, column_count, index + 1, sharey=panels[0] if panels else None))
        panels[-1].grid(axis="y", alpha=0.3)
    for axes, key in zip(panels, levels, strict=False):
        _plot_main_effect(axes, key, levels[key], effects[key], results[0])
    if len(levels) > 1:
        first, second, *_ = sorted(levels, key=lambda key: -np.ptp([effect.mean for effect in effects[key]]))
        _plot_interaction(panels[-1], first, levels[first], second, levels[second])
    panels[0].set_ylabel(METRICS[metric].title)
    caption = (
        "Blue: the mean over the other settings, with a 95% interval over stimuli for its difference\n"
        "from the dotted mean of all values. Grey: each job. Star: the best job."
    )
    figure.supxlabel(caption, fontsize=9)
    save_figure(figure, path, extra_formats)


def group_by_level(results: Sequence[SweepResult], key: str) -> Levels:
    """Group `results` by their value of the setting `key`, or by quantile bins if it has many numeric values."""
    values = [try_parse_float(result.settings[key]) for result in results]
    if not all(isinstance(value, float) for value in values):
        labelled = sorted(((result.settings[key], result) for result in results), key=lambda pair: pair[0])
    elif len(set(values)) <= _MAX_LEVEL_COUNT:
        labelled = [(f"{values[index]:.3g}", results[index]) for index in np.argsort(values)]
    else:
        edges = np.quantile(values, np.linspace(0, 1, _BIN_COUNT + 1))
        labels = [f"{edges[index]:.2g} to {edges[index + 1]:.2g}" for index in np.searchsorted(edges[1:-1], values)]
        labelled = [(labels[index], results[index]) for index in np.argsort(values)]
    levels = defaultdict(list)
    for label, result in labelled:
        levels[label].append(result)
    return levels


def estimate_main_effects(levels: Levels, metric: str, average: str) -> list[Estimate]:
    """Return each level's mean, with the interval of its paired difference from the grand mean.

    Pairing removes the variance between stimuli, which is much larger than that between settings.
    """
    level_scores = [_average_scores([result.scores for result in results], metric) for results in levels.values()]
    grand_scores = _average_scores(level_scores, metric)
    grand_mean = compute_mean(grand_scores, metric, average)
    differences = [run_t_test(subtract_scores(scores, grand_scores), metric, average) for scores in level_scores]
    return [Estimate(*(grand_mean + value for value in difference.estimate)) for difference in differences]


def _average_scores(score_lists: Sequence[Sequence[Score]], metric: str) -> list[Score]:
    """Return the mean per stimulus over several lists that have the same stimuli in the same order."""
    means = np.mean([[score.values[metric] for score in scores] for scores in score_lists], 0)
    return [
        Score("", score.stimulus, score.frames, {metric: mean})
        for score, mean in zip(score_lists[0], means, strict=True)
    ]


def _plot_main_effect(axes: Axes, key: str, levels: Levels, effects: list[Estimate], best: SweepResult) -> None:
    for position, (results, effect) in enumerate(zip(levels.values(), effects, strict=True)):
        axes.plot(np.full(len(results), position + 0.15), [result.value for result in results], "_", color="0.6")
        axes.plot([position, position], [effect.low, effect.high], color="C0", linewidth=2.5)
        if any(result is best for result in results):
            axes.plot(position + 0.15, best.value, "*", color="C3", markersize=12)
    means = [effect.mean for effect in effects]
    axes.plot(means, "o-", color="C0", linewidth=1)
    axes.axhline(float(np.mean(means)), color="0.4", linestyle=":", linewidth=1)
    _label_x_axis(axes, key, levels)


def _plot_interaction(axes: Axes, key: str, levels: Levels, other_key: str, other_levels: Levels) -> None:
    """Plot one line per level of `other_key`. Lines that are not parallel indicate an interaction."""
    for label, other_results in other_levels.items():
        result_ids = {id(result) for result in other_results}
        cells = [[result.value for result in results if id(result) in result_ids] for results in levels.values()]
        axes.plot([float(np.mean(cell)) if cell else np.nan for cell in cells], "o-", label=_escape_mathtext(label))
    axes.legend(title=other_key.removeprefix("model."), fontsize=8, title_fontsize=8)
    axes.set_title("interaction", fontsize=10)
    _label_x_axis(axes, key, levels)


def _label_x_axis(axes: Axes, key: str, levels: Levels) -> None:
    rotation, alignment = (30, "right") if sum(map(len, levels)) > _MAX_UNROTATED_LABEL_LENGTH else (0, "center")
    axes.set_xticks(range(len(levels)), map(_escape_mathtext, levels), rotation=rotation, ha=alignment)
    axes.set(xlabel=key, xlim=(-0.4, len(levels) - 0.5))


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")
