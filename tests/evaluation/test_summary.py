import numpy as np
from scipy import stats

from avsal_torch import evaluate
from tests.evaluation import SMALL_MAPS


def test_summary_tests_each_model_against_its_ablations_with_signed_differences(gaze_directory):
    summary = evaluate(gaze_directory, ["sr", "mms"], ablate=True, overrides=["metrics.average=frame", SMALL_MAPS])
    rows = {line.split("  ")[0]: line for line in str(summary).splitlines() if " - " in line}
    ablations = [f"mms without {name}" for name in ("spatial", "temporal", "audio")] + ["mms with shifted sound"]
    assert list(rows) == ["sr - mms", "sr - centre", *(f"mms - {name}" for name in ablations)]
    for metric in ("nss", "auc_judd", "auc_borji", "cc"):
        first, second = ([score.values[metric] for score in summary.by_model[name]] for name in ("sr", "mms"))
        difference, p_value = np.mean(first) - np.mean(second), stats.ttest_rel(first, second).pvalue
        assert f"{difference:+.3f} ({p_value:.2g})" in rows["sr - mms"]
