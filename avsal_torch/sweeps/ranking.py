"""The text reports of a sweep: ranking.csv and held_out.txt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avsal_torch.evaluation.scoring import Score
from avsal_torch.evaluation.statistics import (
    SIGNIFICANCE_LEVEL,
    compute_mean,
    format_interval,
    run_t_test,
    subtract_scores,
)
from avsal_torch.metrics.functional import METRICS
from avsal_torch.sweeps.jobs import SweepResult
from avsal_torch.utils.log import escape_unprintable, log
from avsal_torch.utils.table_writer import format_table, write_csv

_MAX_LOGGED_ROWS = 15


def report_ranking(results: Sequence[SweepResult], metric: str, path: Path) -> None:
    """Write `results`, which must be sorted best first, to the CSV file `path`, and log the top rows."""
    keys = list(results[0].settings)
    rows = [[rank, *map(result.settings.get, keys), result.value] for rank, result in enumerate(results, 1)]
    write_csv(path, [["rank", *keys, metric], *([rank, *map(try_parse_float, cells)] for rank, *cells in rows)])
    log.info("\n%s", format_table([["rank", *keys, METRICS[metric].title], *rows[:_MAX_LOGGED_ROWS]]))


def report_held_out_test(
    best_scores: Sequence[Score], start_scores: Sequence[Score], metric: str, average: str, path: Path
) -> None:
    """Log a paired t-test of the best config against the starting config, and write it to `path`.

    Args:
        best_scores: The best config's score on each held-out stimulus.
        start_scores: The starting config's scores on the same stimuli.
        metric: The sweep's metric.
        average: "clip" or "frame".
        path: The text file to write.
    """
    text = "Fewer than two stimuli were held out, too few for a test; the best config's advantage may be noise."
    if len(best_scores) > 1:
        change, p_value = run_t_test(subtract_scores(best_scores, start_scores), metric, average)
        conclusion = "is not significant"
        if p_value < SIGNIFICANCE_LEVEL:
            conclusion = "is a gain" if (change.mean > 0) == METRICS[metric].higher_is_better else "is a loss"
        best_mean, start_mean = (compute_mean(scores, metric, average) for scores in (best_scores, start_scores))
        text = (
            f"On {len(best_scores)} held-out stimuli, {METRICS[metric].title} is {best_mean:.3f} for the best config "
            f"and {start_mean:.3f} for the starting config.\n"
            f"The change, {change.mean:+.3f} (95% interval {format_interval(change)}, p = {p_value:.2g}), {conclusion}."
        )
    log.info("%s", text)
    names = ", ".join(score.stimulus for score in best_scores)
    # utils/signatures.py recognizes the file by "Held out: ".
    path.write_text(escape_unprintable(f"{text}\nHeld out: {names}\n"), encoding="utf-8")


def try_parse_float(value: Any) -> Any:
    """Return `value` as a float if it is numeric, and else unchanged."""
    try:
        return float(value)
    except ValueError:
        return value
