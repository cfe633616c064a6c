import numpy as np
import pandas as pd
import pytest

from avsal_torch import InputError, evaluate, predict
from avsal_torch.evaluation.areas import read_areas
from avsal_torch.gaze.dataset import open_dataset
from tests.evaluation import SMALL_MAPS


@pytest.fixture(scope="module")
def stimuli(gaze_directory):
    return open_dataset(gaze_directory)


def test_static_and_moving_areas_get_predicted_and_observed_fractions(gaze_directory, tmp_path):
    lines = ["stimulus;area;time_s;x;y;width;height", ";left half;;0;0;80;90"]
    lines += ["clip0;moving;0,4;0;0;40;90", "clip0;moving;1,4;100;0;40;90"]
    (tmp_path / "areas.csv").write_text("\n".join(lines))
    summary = evaluate(gaze_directory, ["sr"], areas=[tmp_path / "areas.csv"])
    table, maps = summary.by_area.query("stimulus == 'clip0.mp4'"), predict(gaze_directory / "clip0.mp4", "sr").saliency
    static, moving = (table[table["area"] == name].set_index("frame") for name in ("left half", "moving"))
    np.testing.assert_allclose(static["predicted"], maps[..., :80].sum((1, 2)) / maps.sum((1, 2)), atol=1e-4)
    assert moving.index.tolist() == list(range(10, 36)) and summary.by_area["stimulus"].nunique() == 4
    assert moving.loc[20, "predicted"] == pytest.approx(maps[20, :, 40:80].sum() / maps[20].sum(), abs=1e-4)
    gaze = pd.read_csv(gaze_directory / "fixations.csv").query("stimulus == 'clip0.mp4' and start_s == 0.8")
    assert moving.loc[20, "observed"] == gaze["x"].between(40, 80).mean()
    assert ((summary.by_fixation["area"] != "") >= (summary.by_fixation["x"] < 80)).all()


def test_area_with_several_intervals_has_rows_only_during_them(gaze_directory, tmp_path):
    (tmp_path / "clip0.csv").write_text("area,start_s,end_s,x,y,w,h\nlogo,0.2,0.4,0,0,80,90\nlogo,1,1.2,0,0,80,90")
    by_area = evaluate(gaze_directory, ["centre"], overrides=[SMALL_MAPS], areas=[tmp_path / "clip0.csv"]).by_area
    assert by_area["frame"].tolist() == [*range(5, 10), *range(25, 30)]
    np.testing.assert_allclose(by_area["predicted"], 0.5, atol=1e-4)


@pytest.mark.parametrize(
    ("headers", "cells", "end_frame"),
    [
        ("onset_s,offset_s", "0.4,1.2", 30),
        ("start_s,duration_s", "0.4,0.8", 30),
        ("Onset (ms),Duration", "400,800", 30),
        ("start,end [ms]", "400,1200", 30),
        ("StartMs,EndMs", "400,1200", 30),
        ("from,to", "0.4,1.2", 30),
        ("start_s,end_s", "0.4,", 50),
        ("start_s", "0.4", 50),
    ],
)
def test_interval_is_read_from_each_header_variant(headers, cells, end_frame, stimuli, tmp_path):
    (tmp_path / "clip0.csv").write_text(f"area,{headers},x,y,w,h\nlogo,{cells},0,0,80,90")
    areas = read_areas([tmp_path / "clip0.csv"], stimuli)["clip0.mp4"]
    is_present = ~np.isnan(areas.compute_boxes(np.arange(50) / 25, (90, 160))[:, 0, 0])
    assert is_present.nonzero()[0].tolist() == list(range(10, end_frame))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("area,start,end,x,y,w,h\na,0,1200,1,1,5,5", "state their unit"),
        ("area,start_s,end_s,x,y,w,h\na,400,1200,1,1,5,5", "starts after the clip's end"),
        ("area,start_frame,end_frame,x,y,w,h\na,10,30,1,1,5,5", "'start_frame' is not a known time"),
        ("area,duration_s,x,y,w,h\na,1,1,1,5,5", "a start before its end"),
        ("area,x,y\na,1,1", "needs the columns"),
        ("area,x,y,w,h\na,1,1,5,5\n,9,9,5,5", "line 3 needs a name"),
        ("area,x,y,width,height\na,1,1,,5", "line 2 needs"),
        ("area,x,y,width,height\na,0.1,0.1,0.5,0.5", "normalized coordinates"),
        ("area,x,y,width,height\na,1,1,5,5\na,9,9,5,5", "a distinct time_s"),
        ("area,x,y,width,height\na,900,500,50,50", "outside the frame"),
        ("area,end_s,x,y,width,height\na,2,1,1,5,5", "a start before its end"),
    ],
)
def test_invalid_area_table_is_rejected(text, message, stimuli, tmp_path):
    (tmp_path / "areas.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_areas([tmp_path / "areas.csv"], stimuli)


def test_names_that_differ_only_in_encoding_are_one_area(stimuli, tmp_path):
    text = "area,start_s,end_s,x,y,w,h\nle caf\xe9,0,0.5,1,1,5,5\nle\xa0cafe\u0301,1,1.5,1,1,5,5"
    (tmp_path / "areas.csv").write_text(text, "utf-8")
    assert read_areas([tmp_path / "areas.csv"], stimuli)[stimuli[0].name].names == ["le caf\xe9"]
