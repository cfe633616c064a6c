import numpy as np
import pandas as pd
import pytest
from scipy import stats

from avsal_torch import evaluate
from avsal_torch.evaluation.groups import compare_groups
from tests.evaluation import SMALL_MAPS


@pytest.mark.parametrize("is_paired", [False, True])
def test_group_tests_over_observers_match_statsmodels(is_paired):
    weightstats = pytest.importorskip("statsmodels.stats.weightstats")
    scores = np.random.default_rng(0).normal([[1], [1.6]], 0.5, (2, 9))
    rows = [
        {"observer": f"{observer}{'' if is_paired else value}", "audio": label, "saliency_z": score + noise}
        for value, group_scores in zip(("off", "on"), scores, strict=True)
        for observer, score in enumerate(group_scores)
        for noise, label in ((-2, value), (2, value.upper()))
    ]
    table = pd.DataFrame(rows).assign(model="m", stimulus="s", frames=1, saliency_percentile=50)
    _, means, tests = compare_groups(table, ["audio"])
    off, on = map(weightstats.DescrStatsW, scores)
    assert set(means["observers"]) == {9}
    nss = means[means["metric"] == "nss"].set_index("value")
    assert nss.loc["on", ["low", "high"]].tolist() == pytest.approx(on.tconfint_mean())
    if is_paired:
        expected = weightstats.DescrStatsW(scores[0] - scores[1]).ttest_mean()
    else:
        expected = weightstats.CompareMeans(off, on).ttest_ind(usevar="unequal")
    assert tests[tests["metric"] == "nss"][["t", "p", "df"]].to_numpy()[0] == pytest.approx(expected)


def test_groups_named_na_or_dash_are_kept_and_observer_names_ignore_case(workspace):
    table = pd.read_csv("study/fixations.csv")
    table["observer"] = np.where(table["stimulus"] == "clip0.mp4", "P", "p") + table["observer"].astype(str)
    table.assign(group=table["group"].map({"control": "NA", "patient": "-"})).to_csv("study/fixations.csv", index=False)
    groups = evaluate("study", ["centre"], overrides=[SMALL_MAPS], by=["group"]).groups
    assert set(zip(groups.means["value"], groups.means["observers"], strict=True)) == {("NA", 3), ("-", 3)}
    assert groups.tests["p"].notna().all()


@pytest.mark.parametrize(("subset_size", "test_name"), [(3, "paired t"), (1, "none: too few observers")])
def test_group_that_is_a_subset_of_the_other_gets_paired_test_or_reason(subset_size, test_name):
    scores = np.random.default_rng(0).normal(1, 0.3, 8 + subset_size)
    observers, conditions = [*range(8), *range(subset_size)], ["all"] * 8 + ["some"] * subset_size
    table = pd.DataFrame({"observer": observers, "condition": conditions, "saliency_z": scores})
    table = table.assign(model="m", stimulus="s", frames=1, saliency_percentile=50 * scores)
    row = compare_groups(table, ["condition"]).tests.query("metric == 'nss'").iloc[0]
    expected = stats.ttest_rel(scores[:3], scores[8:]).pvalue if subset_size > 1 else np.nan
    assert row["test"] == test_name and row["p"] == pytest.approx(expected, nan_ok=True)
