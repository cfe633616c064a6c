"""The result of an evaluation, with its printed tables and its output files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from avsal_torch.evaluation.events import compute_event_time_courses
from avsal_torch.evaluation.figures import plot_areas, plot_comparison, plot_events, plot_groups
from avsal_torch.evaluation.groups import GroupComparison
from avsal_torch.evaluation.scoring import Score
from avsal_torch.evaluation.statistics import Estimate, format_interval, format_p_value, run_t_test, subtract_scores
from avsal_torch.metrics.functional import METRICS
from avsal_torch.metrics.scorer import HUMANS
from avsal_torch.presets.schema import MetricSettings
from avsal_torch.presets.serialization import PROVENANCE_FILE, write_provenance
from avsal_torch.utils.figures import list_figure_names, save_figure
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.log import escape_unprintable
from avsal_torch.utils.output_manifest import Manifest, SourceInfo
from avsal_torch.utils.output_set import OutputSet
from avsal_torch.utils.table_writer import format_table, write_csv, write_dataframe

_TABLES = ("scores", "summary", "tests", "by_fixation", "by_frame", "by_area", "by_group", "group_tests", "by_event")
_FIGURES = ("comparison.png", "by_area.png", "by_group.png", "by_event.png")
_PROVENANCE_NAME = f"scores.{PROVENANCE_FILE}"
_OUTPUT_NAMES = (*(f"{name}.csv" for name in _TABLES), "summary.txt", _PROVENANCE_NAME, *list_figure_names(*_FIGURES))

_PRINTED_TEST_METRICS = ("nss", "auc_judd", "auc_borji", "cc")
# utils/signatures.py recognizes summary.txt by the first sentence.
_GROUP_METHOD = (
    "Means over observers. A paired test uses only those in both groups, and Welch's only those in one,\n"
    "so where groups overlap in part, its difference is not that of the groups' means."
)
_METRIC_CONVENTIONS = (
    "AUC is the exact rank area. AUC-J and AUC-B follow the MIT benchmark, without its random sampling;\n"
    "NSS, sAUC, CC, SIM and KL follow pysaliency. IG is in bits over the centre prior. Lower KL is better."
)


@dataclass(repr=False)
class Summary:
    """The result of `evaluate`. `str(summary)` formats it as tables.

    Attributes:
        scores: One `Score` per model and stimulus.
        settings: The `metrics.*` settings.
        data: The path of the data set.
        unreadable: The number of stimuli that could not be read.
        by_fixation: A DataFrame with one row per model and fixation.
        by_frame: A DataFrame with one row per model and scored frame.
        by_area: A DataFrame with one row per model, area of interest and frame. It is empty without areas.
        groups: The DataFrames `observers`, `means` and `tests`, or None if `by` was empty.
        provenance: All settings, and a hash of each model's weights.
        data_hash: A content hash of the stimuli and the gaze files.
        ablations: Maps the name of each ablation to the name of its full model.
    """

    scores: Sequence[Score]
    settings: MetricSettings
    data: Path
    unreadable: int
    by_fixation: pd.DataFrame
    by_frame: pd.DataFrame
    by_area: pd.DataFrame
    groups: GroupComparison | None
    provenance: dict[str, Any]
    data_hash: str
    ablations: dict[str, str]

    @cached_property
    def by_model(self) -> dict[str, list[Score]]:
        """The scores, grouped by model name."""
        by_model = defaultdict(list)
        for score in self.scores:
            by_model[score.model].append(score)
        return dict(by_model)

    @cached_property
    def estimates(self) -> dict[str, dict[str, Estimate]]:
        """The mean and its 95% confidence interval, by model name and metric."""
        return {
            model: {metric: run_t_test(scores, metric, self.settings.average).estimate for metric in METRICS}
            for model, scores in self.by_model.items()
        }

    def __str__(self) -> str:
        trained_counts = {model: sum(score.trained_on for score in scores) for model, scores in self.by_model.items()}
        rows: list[list[object]] = [["model", *(metric.title for metric in METRICS.values()), "NSS 95% interval"]]
        for model, estimates in self.estimates.items():
            label = f"{model} *" if trained_counts[model] else model
            rows.append([label, *(estimate.mean for estimate in estimates.values()), format_interval(estimates["nss"])])
        stimulus_count = max(map(len, self.by_model.values()))
        sections = [format_table(rows)]
        if trained_count := max(trained_counts.values()):
            sections.append(
                f"* was trained on {trained_count} of these {stimulus_count} stimuli, which inflates its scores."
            )
        if stimulus_count > 1 and (pairs := self._list_printed_pairs()):
            sections.append(self._format_paired_tests(pairs))
        stimuli = f"{stimulus_count} {'stimulus' if stimulus_count == 1 else 'stimuli'}"
        method = f"Means by {self.settings.average} over {stimuli}, with t intervals and paired t-tests."
        if HUMANS in self.by_model:
            method += f" '{HUMANS}' is half of the observers predicting the other half."
        sections.append(f"{method}\n{_METRIC_CONVENTIONS}")
        if self.groups is not None:
            sections.append(_format_groups(self.groups))
        return "\n\n".join(sections)

    def save(self, folder: AnyPath, figures: Iterable[str] = ()) -> list[str]:
        """Write the tables and figures, replacing those of an earlier evaluation of the same data.

        Args:
            folder: The output directory.
            figures: Formats to write in addition to PNG: "svg", "pdf" or both.

        Returns:
            The names of the written files.
        """
        with get_score_outputs(Path(folder)).stage(Manifest(SourceInfo(self.data_hash))) as staging_directory:
            self._write_scores(staging_directory)
            self._write_long_tables_and_figures(staging_directory, list(figures))
            return [name for name in _OUTPUT_NAMES if (staging_directory / name).exists()]

    def _list_printed_pairs(self) -> list[tuple[str, str]]:
        """Pair the first model with each other model, and each model with its ablations."""
        models = [model for model in self.by_model if model != HUMANS and model not in self.ablations]
        first, *others = sorted(models, key="centre".__eq__)
        ablation_pairs = [(model, ablation) for ablation, model in self.ablations.items()]
        return [(first, other) for other in others] + ablation_pairs

    def _format_paired_tests(self, pairs: list[tuple[str, str]]) -> str:
        titles = [METRICS[metric].title for metric in _PRINTED_TEST_METRICS]
        rows: list[list[object]] = [["difference (p)", *titles, "NSS 95% interval"]]
        for first, second in pairs:
            differences = subtract_scores(self.by_model[first], self.by_model[second])
            tests = {metric: run_t_test(differences, metric, self.settings.average) for metric in _PRINTED_TEST_METRICS}
            cells = [f"{estimate.mean:+.3f} ({format_p_value(p_value)})" for estimate, p_value in tests.values()]
            rows.append([f"{first} - {second}", *cells, format_interval(tests["nss"].estimate)])
        return format_table(rows)

    def _write_scores(self, directory: Path) -> None:
        score_rows = (
            [score.model, score.stimulus, score.frames, *score.values.values(), score.trained_on]
            for scores in self.by_model.values()
            for score in scores
        )
        write_csv(directory / "scores.csv", [["model", "stimulus", "frames", *METRICS, "trained_on"], *score_rows])
        mean_rows = (
            [model, metric, *estimate]
            for model, estimates in self.estimates.items()
            for metric, estimate in estimates.items()
        )
        write_csv(directory / "summary.csv", [["model", "metric", "mean", "low", "high"], *mean_rows])
        test_header = ["model", "against", "metric", "difference", "low", "high", "p"]
        write_csv(directory / "tests.csv", [test_header, *self._run_all_paired_tests()])
        (directory / "summary.txt").write_text(f"{escape_unprintable(self)}\n", encoding="utf-8")
        write_provenance(directory / _PROVENANCE_NAME, self.provenance)

    def _write_long_tables_and_figures(self, directory: Path, extra_formats: list[str]) -> None:
        save_figure(plot_comparison(self.by_model, self.estimates), directory / "comparison.png", extra_formats)
        write_dataframe(directory / "by_fixation.csv", self.by_fixation)
        write_dataframe(directory / "by_frame.csv", self.by_frame)
        if not (time_courses := compute_event_time_courses(self.by_frame)).empty:
            write_dataframe(directory / "by_event.csv", time_courses)
            save_figure(plot_events(time_courses), directory / "by_event.png", extra_formats)
        if not self.by_area.empty:
            write_dataframe(directory / "by_area.csv", self.by_area)
            save_figure(plot_areas(self.by_area), directory / "by_area.png", extra_formats)
        if self.groups is not None:
            write_dataframe(directory / "by_group.csv", self.groups.means)
            write_dataframe(directory / "group_tests.csv", self.groups.tests)
            save_figure(plot_groups(self.groups), directory / "by_group.png", extra_formats)

    def _run_all_paired_tests(self) -> list[list[object]]:
        rows: list[list[object]] = []
        for first, second in combinations(self.by_model, 2):
            differences = subtract_scores(self.by_model[first], self.by_model[second])
            for metric in METRICS:
                estimate, p_value = run_t_test(differences, metric, self.settings.average)
                rows.append([first, second, metric, *estimate, p_value])
        return rows


def get_score_outputs(output_directory: Path) -> OutputSet:
    """Describe the files that an evaluation may write.

    Args:
        output_directory: The directory to write to.

    Returns:
        The output set, which checks for conflicts and stages the files.
    """
    return OutputSet(output_directory, "scores", _OUTPUT_NAMES)


def _format_groups(groups: GroupComparison) -> str:
    means, tests = (table[table["metric"] == "nss"].itertuples() for table in (groups.means, groups.tests))
    mean_rows: list[list[object]] = [["model", "group", "observers", "NSS", "95% interval"]]
    for row in means:
        mean_rows.append([row.model, f"{row.column} = {row.value}", row.observers, row.mean, format_interval(row)])
    test_rows: list[list[object]] = [["model", "difference", "observers", "NSS", "95% interval", "test", "p"]]
    for row in tests:
        label = f"{row.column}: ({row.value}) - ({row.against})"
        test_rows.append(
            [row.model, label, row.observers, row.difference, format_interval(row), row.test, format_p_value(row.p)]
        )
    tables = [format_table(rows) for rows in (mean_rows, test_rows) if len(rows) > 1]
    return "\n\n".join([*tables, _GROUP_METHOD])
