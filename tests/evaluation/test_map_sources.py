import shutil

import numpy as np
import pytest

from avsal_torch import InputError, evaluate, load_result
from avsal_torch.metrics.functional import METRICS
from benchmarks.harness import import_external_tool
from tests.evaluation import SMALL_MAPS


def test_saved_maps_score_the_same_as_the_model(avsal, one_clip_directory, tmp_path):
    directories = {name: tmp_path / name for name in ("npz", "npy", "png")}
    status, _, _ = avsal("predict", one_clip_directory, "-o", tmp_path / "npz", "--model", "mms", "--save", "maps,png")
    assert status == 0
    for name in ("npy", "png"):
        directories[name].mkdir()
    np.save(tmp_path / "npy" / "clip0", 7 * load_result(tmp_path / "npz" / "clip0.npz").saliency - 1)
    (tmp_path / "npz" / "clip0.maps").rename(tmp_path / "png" / "clip0")
    estimates = evaluate(one_clip_directory, ["mms"], directories.values()).estimates
    for name in directories:
        assert estimates[name]["nss"].mean == pytest.approx(estimates["mms"]["nss"].mean, abs=2e-3)
    np.save(tmp_path / "npy" / "clip0", np.ones((49, 9, 16)))
    status, _, errors = avsal("evaluate", one_clip_directory, "--maps", tmp_path / "npy", "-o", tmp_path)
    assert status and "has 49 maps, but clip0.mp4 has 50 frames" in errors[0]


def test_scores_of_saved_maps_match_independent_scorer_on_real_clip(avsal, data, tmp_path):
    if not (data.parent / "tools" / "score.py").exists():
        pytest.skip("there is no tools/score.py beside AVSAL_DATA")
    name, lines = "012.mp4", (data / "conversations" / "fixations.csv").read_text().splitlines()
    (tmp_path / "fixations.csv").write_text("\n".join(line for line in lines if line.startswith(("stimulus", name))))
    (tmp_path / name).symlink_to(data / "conversations" / name)
    assert avsal("predict", tmp_path, "-o", tmp_path / "maps", "--model", "sr", "--save", "maps")[0] == 0
    expected = import_external_tool("score").score_folder(tmp_path, tmp_path / "maps")
    (score,) = evaluate(tmp_path, [], [tmp_path / "maps"]).by_model["maps"]
    assert [score.values[key] for key in ("nss", "auc", "cc")] == pytest.approx(expected[name], rel=0.005)


def test_log_densities_are_converted_and_transposed_maps_and_logits_are_rejected(gaze_directory, tmp_path):
    y, x = np.mgrid[:90, :160]
    density = np.exp(-((x - 60) ** 2 + (y - 45) ** 2) / 800) + 1e-3
    density /= density.sum()
    variants = {"density": density, "log": np.log(density), "transposed": density.T, "logit": np.log(density) - 5}
    for name, saliency in variants.items():
        (tmp_path / name).mkdir()
        for index in range(4):
            np.save(tmp_path / name / f"clip{index}", np.repeat(saliency[None], 50, 0).astype("f4"))
    estimates = evaluate(gaze_directory, [], [tmp_path / "density", tmp_path / "log"], overrides=[SMALL_MAPS]).estimates
    for metric in METRICS:
        assert estimates["log"][metric].mean == pytest.approx(estimates["density"][metric].mean, abs=1e-3)
    for name, message in (("transposed", "look transposed"), ("logit", "logarithms")):
        with pytest.raises(InputError, match=message):
            evaluate(gaze_directory, [], [tmp_path / name])


def test_saved_maps_of_another_input_with_the_same_stem_are_not_used(
    avsal, gaze_directory, one_clip_directory, tmp_path
):
    same_stem_clip = shutil.copy(gaze_directory / "clip1.mp4", tmp_path / "clip0.mp4")
    for source in (same_stem_clip, one_clip_directory):
        assert avsal("predict", source, "-o", tmp_path / "maps", "--model", "sr", "--save", "maps")[0] == 0
    by_model = evaluate(one_clip_directory, ["sr"], [tmp_path / "maps"]).by_model
    actual, expected = ([score.values["nss"] for score in by_model[name]] for name in ("maps", "sr"))
    assert actual == pytest.approx(expected, abs=1e-3)
