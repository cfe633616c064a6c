"""Comparing groups or conditions, with the observer as the sampling unit."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.evaluation.long_tables import get_user_column_header
from avsal_torch.gaze.recording import USER_COLUMN_PREFIX
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.utils.table_reader import normalize_header, unify_case

_MAX_GROUP_COUNT = 24  # per column, because every pair of groups is tested
# For each metric, the column of `by_fixation` that it averages, and the factor that scales that column.
_METRIC_COLUMNS = {"nss": ("saliency_z", 1), "auc": ("saliency_percentile", 0.01)}
_KEY_COLUMNS = ["model", "column", "metric"]
_TEST_COLUMNS = [*_KEY_COLUMNS, "value", "against", "test", "observers", "difference", "low", "high", "t", "df", "p"]
_MISSING_STATISTICS = [np.nan] * 5  # low, high, t, df and p


class GroupComparison(NamedTuple):
    """The result of `compare_groups`. docs/statistics.md lists the columns.

    Attributes:
        observers: Each observer's score for each value of each column.
        means: The table of by_group.csv.
        tests: The table of group_tests.csv.
    """

    observers: pd.DataFrame
    means: pd.DataFrame
    tests: pd.DataFrame


def resolve_group_columns(requested: Sequence[str], stimuli: Sequence[Stimulus]) -> list[str]:
    """Validate the columns of `--by`, so that errors are reported before any model runs.

    Args:
        requested: Column names as the user typed them.
        stimuli: The stimuli, with their rows of the fixation tables.

    Returns:
        The headers of those columns in `by_fixation`, without duplicates.
    """
    rows = stimuli[0].gaze_table
    if not requested:
        return []
    if rows is None:
        raise InputError("--by needs tables with your own columns, which this data set's layout does not have")
    if all((stimulus.gaze_table["observer"] == "").all() for stimulus in stimuli):  # type: ignore[index]
        raise InputError("--by compares observers, but the table names none; set gaze.columns.observer")
    columns = {name.removeprefix(USER_COLUMN_PREFIX): name for name in rows if name.startswith(USER_COLUMN_PREFIX)}
    columns["stimulus"] = "stimulus"
    headers = []
    for name in requested:
        matches = [column for header, column in columns.items() if normalize_header(header) == normalize_header(name)]
        if not matches:
            raise make_unknown_name_error("column for --by", name, columns)
        column = matches[0]
        values = [value for stimulus in stimuli for value in stimulus.gaze_table[column].unique()]  # type: ignore[index]
        if not (group_count := _normalize_labels(pd.Series(values, dtype=object)).nunique()):
            raise InputError(f"--by {name}: that column is empty for all fixations")
        if group_count > _MAX_GROUP_COUNT:
            raise InputError(
                f"--by takes up to {_MAX_GROUP_COUNT} values, and {name} has {group_count}; use by_fixation.csv"
            )
        headers.append(get_user_column_header(column) if column.startswith(USER_COLUMN_PREFIX) else column)
    return list(dict.fromkeys(headers))


def compare_groups(by_fixation: pd.DataFrame, columns: Sequence[str]) -> GroupComparison:
    """Compute each group's mean with its 95% t interval, and a t-test for each pair of groups.

    Args:
        by_fixation: The table of by_fixation.csv.
        columns: Its columns whose values define the groups.

    Returns:
        The scores per observer, the means and the tests.
    """
    observers = pd.concat([_compute_observer_scores(by_fixation, column) for column in columns], ignore_index=True)
    means = observers.groupby([*_KEY_COLUMNS, "value"], sort=False)["score"].agg(["count", "mean", "sem"]).reset_index()
    margin = stats.t.ppf(0.975, means["count"] - 1) * means.pop("sem")
    means = means.rename(columns={"count": "observers"}).assign(low=means["mean"] - margin, high=means["mean"] + margin)
    return GroupComparison(observers, means, pd.DataFrame(list(_run_pairwise_tests(observers)), columns=_TEST_COLUMNS))


def _compute_observer_scores(by_fixation: pd.DataFrame, column: str) -> pd.DataFrame:
    """Average the fixations of each stimulus, weighted by their frame counts, and then the stimuli, unweighted."""
    labels, frame_counts = _normalize_labels(by_fixation[column]).rename("value"), by_fixation["frames"]
    weighted = {metric: by_fixation[name] * frame_counts * scale for metric, (name, scale) in _METRIC_COLUMNS.items()}
    keys = [by_fixation["model"], labels, by_fixation["observer"], by_fixation["stimulus"]]
    sums = pd.DataFrame(weighted | {"frames": frame_counts}).groupby(keys, sort=False).sum()
    scores = sums.div(sums.pop("frames"), axis=0).groupby(level=[0, 1, 2], sort=False).mean()
    long_table = scores.reset_index().melt(["model", "value", "observer"], var_name="metric", value_name="score")
    return long_table.assign(column=column).sort_values("value", kind="stable")


def _normalize_labels(values: pd.Series) -> pd.Series:
    """Merge values that differ only in case, as `gaze.condition` does. Empty values become NaN, and join no group."""
    return values.astype(object).map(unify_case(filter(None, values.dropna().unique())))


def _run_pairwise_tests(observers: pd.DataFrame) -> Iterator[list[object]]:
    for key, rows in observers.groupby(_KEY_COLUMNS, sort=False):
        scores = rows.pivot(index="observer", columns="value", values="score")
        for first, second in combinations(scores, 2):
            yield [*key, first, second, *_run_two_sample_test(scores[first], scores[second])]


def _run_two_sample_test(first: pd.Series, second: pd.Series) -> list[object]:
    """Run a paired t-test on the observers in both groups, or Welch's t-test on those in only one.

    The applicable test with more observers is used. If neither applies, the test's name in the row gives the reason.
    """
    has_both = first.notna() & second.notna()
    only_first, only_second = first[~has_both].dropna(), second[~has_both].dropna()
    paired_count = has_both.sum() if has_both.sum() > 1 else 0
    unpaired_count = len(only_first) + len(only_second) if min(len(only_first), len(only_second)) > 1 else 0
    if not (paired_count or unpaired_count):
        observer_count = (first.notna() | second.notna()).sum()
        return ["none: too few observers", observer_count, first.mean() - second.mean(), *_MISSING_STATISTICS]
    is_paired = paired_count > unpaired_count
    first, second = (first[has_both], second[has_both]) if is_paired else (only_first, only_second)
    observer_count, difference = max(paired_count, unpaired_count), first.mean() - second.mean()
    if not ((first - second).std() if is_paired else first.std() + second.std()) > 0:
        return ["none: no variance", observer_count, difference, *_MISSING_STATISTICS]
    result = stats.ttest_rel(first, second) if is_paired else stats.ttest_ind(first, second, equal_var=False)
    name = "paired t" if is_paired else "Welch's t"
    return [name, observer_count, difference, *result.confidence_interval(), result.statistic, result.df, result.pvalue]
