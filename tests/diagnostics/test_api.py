"""`avsal check`, and the validation that it shares with the other commands."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from avsal_torch import InputError, evaluate
from avsal_torch.diagnostics.loaded_gaze import load_all_gaze
from avsal_torch.evaluation.trials import validate_studies
from avsal_torch.gaze.dataset import open_dataset
from benchmarks.gaze import check_corruptions
from recipes.public_sets import DATASET_NAMES


@pytest.fixture
def dataset_directory(gaze_directory, tmp_path):
    return shutil.copytree(gaze_directory, tmp_path / "study")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Four 800x600 images. Tests share them, and therefore also their cached features."""
    directory = tmp_path_factory.mktemp("images")
    for index in range(4):
        Image.new("L", (800, 600), 100 + index).save(directory / f"{index}.png")
    return directory


def rewrite_columns(directory, **columns):
    path = directory / "fixations.csv"
    pd.read_csv(path).assign(**columns).to_csv(path, index=False)


def evaluate_positions(directory, overrides=()):
    """Return the x and y that `evaluate` reports. They do not depend on `metrics.size`, and small maps are faster."""
    return evaluate(directory, ["centre"], overrides=["metrics.size=32", *overrides]).by_fixation[["x", "y"]]


def test_report_shows_format_counts_and_previews_with_escaped_labels(avsal, dataset_directory, tmp_path):
    rewrite_columns(
        dataset_directory,
        observer=lambda table: table["observer"].map("<b>{}".format),
        x=lambda table: table["x"].mask(table.index < 3),
    )
    status, stdout, errors = avsal("check", dataset_directory, "-o", tmp_path / "out")
    html = (tmp_path / "out" / "check.html").read_text()
    assert (status, errors) == (0, []) and "plain table: 4 stimuli, 237 fixations" in stdout
    assert "<b>" not in html and html.count("<figure>") == 16 and "<td>duration<td>duration_s" in html
    assert re.findall(r"\d+", re.search(r"&lt;b&gt;0(.*?)<tr", html)[1]) == ["4", "37", "3", "0", "0"]


def test_suggested_setting_corrects_flipped_gaze(avsal, dataset_directory, tmp_path):
    expected = evaluate_positions(dataset_directory)
    rewrite_columns(dataset_directory, y=lambda table: 90 - table["y"])
    status, _, (warning,) = avsal("check", dataset_directory, "-o", tmp_path / "out")
    assert status == 1 and "upside down" in warning
    actual = evaluate_positions(dataset_directory, re.findall(r"--set (\S+)", warning))
    np.testing.assert_allclose(actual, expected)


def test_report_is_written_for_gaze_that_fails_validation(avsal, dataset_directory, tmp_path):
    rewrite_columns(dataset_directory, x=lambda table: 12 * table["x"], y=lambda table: 12 * table["y"])
    (dataset_directory / "clip3.mp4").write_bytes(b"")
    status, _, warnings = avsal("check", dataset_directory, "-o", tmp_path / "out")
    assert status == 1 and "outside the 160x90 frame" in warnings[0] and "clip3.mp4" in warnings[-2]
    assert "gaze.screen=[1920,1080]" in warnings[-1] and "gaze.screen" in (tmp_path / "out" / "check.html").read_text()


@pytest.mark.parametrize(
    ("scale", "offset", "remedy"),
    [
        ((1 / 8, 1 / 6), (0, 0), {"units": "percent"}),
        ((1 / 800, 1 / 600), (0, 0), {"units": "shares"}),
        ((1, 1), (240, 212), {"screen": "[1280,1024]", "fit": "centre"}),
        ((0.5, 0.5), (0, 0), {"screen": "[400,300]"}),
    ],
)
def test_evaluate_rejects_positions_that_are_not_frame_pixels(scale, offset, remedy, image_directory, tmp_path):
    expected = np.random.default_rng(0).normal([400, 300], [130, 100], (200, 2)).clip(1, 599)
    shutil.copytree(image_directory, tmp_path, dirs_exist_ok=True)
    table = pd.DataFrame(expected * scale + offset, columns=["x", "y"]).assign(stimulus=np.repeat(range(4), 50))
    table.to_csv(tmp_path / "fixations.csv", index=False)
    with pytest.raises(InputError, match=rf"gaze\.{next(iter(remedy))}"):
        evaluate_positions(tmp_path)
    actual = evaluate_positions(tmp_path, [f"gaze.{name}={value}" for name, value in remedy.items()])
    np.testing.assert_allclose(actual, expected)


def test_corruptions_of_real_gaze_are_detected(data, tmp_path):
    table = pd.read_csv(data / "sequences" / "fixations.csv")
    names = table.groupby("stimulus")["start_s"].max().nsmallest(4).index
    (source_directory := tmp_path / "source").mkdir()
    table[table["stimulus"].isin(names)].to_csv(source_directory / "fixations.csv", index=False)
    for name in names:
        (source_directory / name).symlink_to(data / "sequences" / name)
    actual = check_corruptions(source_directory, tmp_path / "damaged", only=("clean", "swapped", "1.6 s late"))
    assert actual == {"clean": "no finding", "swapped": "correct", "1.6 s late": "correct"}


@pytest.mark.parametrize("name", [*DATASET_NAMES, "words"])
def test_public_datasets_pass_validation(name, data):
    loaded_gazes, errors = load_all_gaze(open_dataset(data / name)[::3])
    assert loaded_gazes and not errors and not validate_studies(loaded_gazes)
