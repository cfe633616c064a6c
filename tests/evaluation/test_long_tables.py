import numpy as np
import pandas as pd
import pytest
from scipy import stats

from avsal_torch import evaluate, predict, read_clip


@pytest.fixture(scope="module")
def summary(gaze_directory):
    return evaluate(gaze_directory, ["mms"], by=["Group"])


def test_fixation_rows_hold_map_values_averaged_over_their_frames(summary, gaze_directory):
    result = predict(gaze_directory / "clip1.mp4", "mms")
    waveform = read_clip(gaze_directory / "clip1.mp4").audio.numpy()
    table, recorded = summary.by_fixation, pd.read_csv(gaze_directory / "fixations.csv")
    columns = ["stimulus", "start_s", "x", "y", "group"]
    pd.testing.assert_frame_equal(*(rows[columns].astype({"group": str}).round(6) for rows in (table, recorded)))
    is_off_pixel_border = (recorded["x"] % 1 > 0) & (recorded["y"] % 1 > 0)
    for row in table[(table["stimulus"] == "clip1.mp4") & is_off_pixel_border].iloc[::5].itertuples():
        frames, y, x = slice(round(25 * row.start_s), round(25 * row.start_s) + 5), int(row.y), int(row.x)
        maps = result.saliency[frames].astype(float)
        expected = [
            maps[:, y, x].mean(),
            np.mean([stats.zscore(saliency, None)[y, x] for saliency in maps]),
            np.mean([stats.percentileofscore(saliency.ravel(), saliency[y, x], "mean") for saliency in maps]),
            result.streams["audio"][frames, y, x].mean(),
        ]
        actual = [row.saliency, row.saliency_z, row.saliency_percentile, row.stream_audio]
        assert actual == pytest.approx(expected, abs=0.02)
        power = np.square(waveform[:, 640 * row.frame : 640 * (row.frame + 1)]).mean()
        assert (row.since_cut_s, row.loudness_db) == pytest.approx((row.start_s, 10 * np.log10(power + 1e-10)), abs=0.2)


def test_frame_rows_average_to_stimulus_scores(summary):
    means = summary.by_frame.groupby(["model", "stimulus"]).mean()
    for score in summary.scores:
        assert means.loc[score.model, score.stimulus][list(score.values)].to_dict() == pytest.approx(score.values)
