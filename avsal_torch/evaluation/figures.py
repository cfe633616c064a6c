"""The figures of an evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from avsal_torch.evaluation.groups import GroupComparison
from avsal_torch.evaluation.scoring import Score
from avsal_torch.evaluation.statistics import Estimate
from avsal_torch.metrics.functional import METRICS
from avsal_torch.metrics.scorer import HUMANS
from avsal_torch.utils.log import escape_unprintable

_BASELINE_COLOURS = {HUMANS: "0.2", "centre": "0.6"}
_PLOTTED_METRICS = ("nss", "auc_judd", "cc", "ig")
# These limit only the figures. The tables are complete.
_MAX_PLOTTED_CLIPS = 6
_MAX_PLOTTED_AREAS = 8
_MAX_PLOTTED_MODELS = 4


def plot_comparison(by_model: Mapping[str, Sequence[Score]], estimates: Mapping[str, Mapping[str, Estimate]]) -> Figure:
    """Plot each model's mean, confidence interval and per-stimulus scores, with one panel per metric."""
    figure = Figure((12, 1 + 0.35 * len(estimates)), layout="constrained")
    panels = figure.subplots(1, len(_PLOTTED_METRICS), sharey=True)
    for axes, metric in zip(panels, _PLOTTED_METRICS, strict=True):
        for row, (model, model_estimates) in enumerate(estimates.items()):
            colour, estimate = "0.5" if model in _BASELINE_COLOURS else "C0", model_estimates[metric]
            values = [score.values[metric] for score in by_model[model]]
            alpha = max(0.2, len(values) ** -0.5)
            axes.plot(values, np.full(len(values), row), "|", color=colour, alpha=alpha, markersize=14)
            axes.plot([estimate.low, estimate.high], [row, row], color=colour, linewidth=2.5)
            axes.plot(estimate.mean, row, "o", color=colour)
        axes.set_title(METRICS[metric].title)
        axes.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(len(estimates)), [_escape_label(model) for model in estimates])
    panels[0].set_ylim(len(estimates) - 0.5, -0.5)
    figure.supxlabel("mean, 95% t interval and each stimulus", fontsize=9)
    return figure


def plot_events(time_courses: pd.DataFrame) -> Figure:
    """Plot the time course of NSS, with one panel per type of event that occurs."""
    by_event = time_courses.groupby("event")
    figure = Figure((2 + 4.5 * len(by_event), 3.6), layout="constrained")
    panels = figure.subplots(1, len(by_event), sharey=True, squeeze=False)[0]
    models = list(time_courses["model"].unique())
    for axes, (event, rows) in zip(panels, by_event, strict=True):
        for model, curve in rows.groupby("model", sort=False):
            colour = _BASELINE_COLOURS.get(model, f"C{models.index(model)}")
            axes.plot(curve["lag_s"], curve["nss"], color=colour, label=_escape_label(model))
            axes.fill_between(curve["lag_s"], curve["low"], curve["high"], color=colour, alpha=0.12, linewidth=0)
        axes.axvline(0, color="0.3", linestyle=":")
        title = f"{event}s: {rows['events'].max()} in {rows['stimuli'].max()} stimuli"
        axes.set(title=title, xlabel=f"seconds after a {event}", ylabel="NSS")
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    figure.supxlabel("mean and 95% interval over stimuli", fontsize=9)
    return figure


def plot_groups(groups: GroupComparison) -> Figure:
    """Plot each observer's NSS, with one panel per grouping column and model."""
    observers, means = (table[table["metric"] == "nss"] for table in (groups.observers, groups.means))
    models, columns = observers["model"].unique()[:_MAX_PLOTTED_MODELS], observers["column"].unique()
    figure = Figure((1.5 + 3.4 * len(models), 0.4 + 3 * len(columns)), layout="constrained")
    panels = figure.subplots(len(columns), len(models), sharey="row", squeeze=False)
    for (column_index, model_index), axes in np.ndenumerate(panels):
        column, model = columns[column_index], models[model_index]
        panel_observers, panel_means = (
            table[(table["column"] == column) & (table["model"] == model)] for table in (observers, means)
        )
        scores = panel_observers.pivot(index="value", columns="observer", values="score").loc[panel_means["value"]]
        positions, margins = np.arange(len(panel_means)), panel_means["high"] - panel_means["mean"]
        axes.plot(positions, scores, ".-", color="0.6", alpha=0.5, linewidth=0.6)
        axes.errorbar(positions + 0.08, panel_means["mean"], margins, fmt="o", linewidth=2.5)
        axes.set_xticks(positions, map(_escape_label, panel_means["value"]), rotation=30 * (len(positions) > 3))
        axes.set(title=_escape_label(model), xlabel=_escape_label(column), xlim=(-0.5, len(positions) - 0.5))
        axes.set_ylabel("NSS" if model_index == 0 else "")
    figure.supxlabel("each observer, and the mean with its 95% interval", fontsize=9)
    return figure


def plot_areas(by_area: pd.DataFrame) -> Figure:
    """Plot the first model's predicted and the observed fractions: over time for clips, as a scatter for images."""
    model = by_area["model"].iloc[0]
    rows = by_area[by_area["model"] == model]
    image_rows = rows[rows["time_s"].isna()]
    clips = list(rows.dropna().groupby("stimulus", sort=False))[:_MAX_PLOTTED_CLIPS]
    panel_count = len(clips) + (not image_rows.empty)
    figure = Figure((9, 0.6 + 2.2 * panel_count), layout="constrained")
    panels = figure.subplots(panel_count, 1, squeeze=False)[:, 0]
    for axes, (stimulus, clip_rows) in zip(panels, clips, strict=False):
        for index, area in enumerate(clip_rows.groupby("area")["observed"].sum().nlargest(_MAX_PLOTTED_AREAS).index):
            curve = clip_rows[clip_rows["area"] == area]
            axes.plot(curve["time_s"], curve["observed"], color=f"C{index}", label=_escape_label(area))
            axes.plot(curve["time_s"], curve["predicted"], color=f"C{index}", linestyle="--")
        axes.set(title=_escape_label(stimulus), xlabel="seconds", ylabel="fraction", ylim=(0, 1.02))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    if not image_rows.empty:
        frequent_areas = image_rows["area"].value_counts().index[:_MAX_PLOTTED_AREAS]
        labels = image_rows["area"].astype(str).where(image_rows["area"].isin(frequent_areas), "others")
        for label, points in image_rows.groupby(labels):
            panels[-1].plot(points["predicted"], points["observed"], ".", label=_escape_label(label))
        panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
        panels[-1].axline((0, 0), slope=1, color="0.5", linestyle=":")
        panels[-1].set(title="each area of each image", xlabel="predicted fraction", ylabel="observed fraction")
    figure.supxlabel(f"solid: observed; dashed: predicted by {_escape_label(model)}" if clips else "", fontsize=9)
    return figure


def _escape_label(text: str) -> str:
    """Escape unprintable characters, and the dollar signs that Matplotlib would parse as mathtext."""
    return escape_unprintable(text).replace("$", r"\$")
