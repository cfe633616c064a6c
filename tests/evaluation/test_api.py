import json
import shutil

import numpy as np
import pandas as pd
import pytest

from avsal_torch import evaluate, load_model, predict, train
from avsal_torch.metrics.functional import METRICS
from tests.evaluation import SMALL_MAPS
from tests.output_files import list_visible_names, read_csv_rows


def test_command_scores_ablations_and_shifted_audio_control(avsal, gaze_directory, tmp_path):
    options = "--model", "mms", "--model", "sr", "--ablate"
    status, stdout, errors = avsal("evaluate", gaze_directory, *options, "-o", tmp_path)
    assert (status, errors) == (0, [])
    assert "4 stimuli, 240 fixations" in stdout and "pysaliency" in stdout
    scores, means = read_csv_rows(tmp_path / "scores.csv"), read_csv_rows(tmp_path / "summary.csv")
    assert list(scores[0]) == ["model", "stimulus", "frames", *METRICS, "trained_on"]
    nss = {row["model"]: float(row["mean"]) for row in means if row["metric"] == "nss"}
    ablations = [f"mms without {name}" for name in ("spatial", "temporal", "audio")]
    assert list(nss) == ["mms", *ablations, "mms with shifted sound", "sr", "centre", "humans"]
    expected = np.mean([float(row["nss"]) for row in scores if row["model"] == "mms"])
    assert nss["mms"] == pytest.approx(expected, abs=1e-4)
    assert nss["mms"] > max(nss["mms without audio"], nss["mms with shifted sound"], nss["centre"])
    assert (tmp_path / "comparison.png").stat().st_size > 5000


def test_command_skips_unreadable_clip_and_escapes_formulas_in_names(avsal, gaze_directory, tmp_path):
    data = shutil.copytree(gaze_directory, tmp_path / "data")
    (data / "clip0.mp4").write_bytes(b"")
    (data / "clip1.mp4").rename(data / "=1+$x$.mp4")
    (data / "fixations.csv").write_text((data / "fixations.csv").read_text().replace("clip1", "=1+$x$"))
    status, _, errors = avsal("evaluate", data, "--model", "centre", "--set", SMALL_MAPS, "-o", tmp_path)
    assert status == 1 and len(errors) == 1
    names = {row["stimulus"] for row in read_csv_rows(tmp_path / "scores.csv")}
    assert names == {"'=1+$x$.mp4", "clip2.mp4", "clip3.mp4"}


def test_output_directory_can_be_the_data_directory(avsal, one_clip_directory, tmp_path):
    data = shutil.copytree(one_clip_directory, tmp_path / "data")
    (data / "fixations.csv").rename(data / "export.csv")
    assert [avsal("evaluate", data, "--model", "centre", "-o", data)[0] for _ in range(2)] == [0, 0]


def test_loaded_model_scores_the_same_as_its_preset_name(gaze_directory):
    estimates = evaluate(gaze_directory, [load_model("sr"), "sr"], overrides=[SMALL_MAPS]).estimates
    assert estimates["model 1"]["nss"] == estimates["sr"]["nss"]


def test_centre_prior_has_zero_information_gain(one_clip_directory):
    assert evaluate(one_clip_directory, ["centre"]).estimates["centre"]["ig"].mean == pytest.approx(0, abs=1e-5)


def test_command_writes_all_tables_and_provenance(avsal, gaze_directory, tmp_path):
    data = shutil.copytree(gaze_directory, tmp_path / "data")
    output_directory, tracks_path = data / "out", tmp_path / "clip1.tracks.csv"
    table = pd.read_csv(data / "fixations.csv").assign(rating=-3, note="=1+1", model="own", sound="$on$")
    table.to_csv(data / "fixations.csv", index=False)
    tracks_path.write_text("time_s,face,x,y,width,height,speaking\n0,1,5,5,50,50,0\n1,1,9,5,50,50,0")
    options = "--model", "mms", "--by", "group", "--by", "sound", "--areas", tracks_path, "--figures", "svg,pdf"
    status, stdout, errors = avsal("evaluate", data, "-o", output_directory, *options, "--set", SMALL_MAPS)
    assert (status, errors) == (0, []) and "group: (control) - (patient)" in stdout and "Welch" in stdout
    expected_names = {f"{name}.{suffix}" for name in ("by_area", "by_group") for suffix in ("csv", "png", "svg", "pdf")}
    assert expected_names < set(list_visible_names(output_directory))
    first_row = read_csv_rows(output_directory / "by_fixation.csv")[0]
    assert [first_row[name] for name in ("model", "own_model", "rating", "note")] == ["mms", "own", "-3", "'=1+1"]
    assert {row["area"] for row in read_csv_rows(output_directory / "by_area.csv")} == {"face 1"}
    provenance = json.loads((output_directory / "scores.provenance.json").read_text())["models"]["mms"]
    assert provenance["weights"] == predict(data / "clip0.mp4", "mms").config["weights"]

    # Without a fixations.csv, every table in the directory is read, except for this package's outputs.
    (data / "fixations.csv").rename(data / "export.csv")
    status, _, warnings = avsal("evaluate", data, "--model", "centre", "--set", SMALL_MAPS, "-o", output_directory)
    assert status == 0 and len(warnings) == 1 and "by_area.csv" in warnings[0] and "moved to" in warnings[0]
    assert "by_group.csv" not in list_visible_names(output_directory)
    assert "did you mean 'group'" in avsal("evaluate", data, "--by", "grop", "-o", tmp_path / "unused")[2][0]


def test_cross_validation_scores_match_evaluation_of_model_trained_on_other_fold(avsal, gaze_directory, tmp_path):
    overrides = "train.epochs=1", "train.steps=4", "train.lr=0.02", "train.holdout=0", "train.size=32", SMALL_MAPS
    model_directory = tmp_path / "model"
    status, stdout, _ = avsal(
        "train", gaze_directory, "-o", model_directory, "--model", "mms", "train.folds=2", *overrides
    )
    folds = pd.read_csv(model_directory / "folds.csv").set_index(["stage", "stimulus"])
    assert status == 0 and "out of fold" in stdout and len(folds) == 8 and not folds["trained_on"].any()
    assert (model_directory / "folds.png").exists()
    provenance = json.loads((model_directory / "provenance.json").read_text())
    assert provenance["data"][0]["trained_on"] == [f"clip{index}.mp4" for index in range(4)]

    # Repeat the training of one fold on a copy of the data that lacks the held-out stimuli.
    held_out = folds.loc["after"].query("fold == 1")
    subset = shutil.copytree(gaze_directory, tmp_path / "subset", ignore=shutil.ignore_patterns(*held_out.index))
    train(subset, tmp_path / "one fold", "mms", overrides)
    summary = evaluate(gaze_directory, [tmp_path / "one fold"], overrides=[SMALL_MAPS])
    scores = {score.stimulus: score for score in summary.scores if score.model.endswith("one fold")}
    assert [scores[name].values["nss"] for name in held_out.index] == pytest.approx(held_out["nss"].tolist(), abs=1e-5)
    assert {name for name, score in scores.items() if not score.trained_on} == set(held_out.index)
    assert "* was trained on 2 of these 4" in str(summary)
