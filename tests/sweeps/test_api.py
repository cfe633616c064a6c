import numpy as np
import pytest
import yaml

from avsal_torch import evaluate, load_model
from tests.evaluation import SMALL_MAPS
from tests.output_files import read_csv_rows


@pytest.fixture
def skip_figure(monkeypatch):
    """Skips sweep.png, which takes longer to draw than a job takes to run."""
    monkeypatch.setattr("avsal_torch.sweeps.api.save_effects_figure", lambda *_: None)


def read_job_configs(output_directory):
    """Return the config that Hydra recorded for each job, in order of job number."""
    return [yaml.safe_load(path.read_text()) for path in sorted(output_directory.glob("jobs-*/*/.hydra/config.yaml"))]


def test_grid_sweep_ranks_jobs_and_saves_best_model(avsal, gaze_directory, tmp_path):
    output_directory = tmp_path / "a, [b]"
    grid = ["model=mms", "model.fusion.gain=20", "model.fusion.tau_a=0.1,0.9", "model.streams.temporal.lag_s=0.04,0.2"]
    status, stdout, errors = avsal(
        "sweep", gaze_directory, *grid, "metric=kl", "holdout=0.5", SMALL_MAPS, "-o", output_directory
    )
    assert (status, errors) == (0, [])
    ranking = read_csv_rows(output_directory / "ranking.csv")
    objectives = [float(row["kl"]) for row in ranking]
    assert len(set(objectives)) == 4 and objectives == sorted(objectives)
    best = load_model(output_directory / "best")
    assert (best.fusion.tau_a.item(), best.fusion.gain) == pytest.approx((float(ranking[0]["model.fusion.tau_a"]), 20))
    held_out = (output_directory / "held_out.txt").read_text().split("Held out: ")[1].strip().split(", ")
    (scores, *_) = evaluate(gaze_directory, [output_directory / "best"], overrides=[SMALL_MAPS]).by_model.values()
    validation_mean = np.mean([score.values["kl"] for score in scores if score.stimulus not in held_out])
    held_out_mean = np.mean([score.values["kl"] for score in scores if score.stimulus in held_out])
    assert f"{objectives[0]:.3f}" in stdout and validation_mean == pytest.approx(objectives[0], abs=1e-4)
    assert f"is {held_out_mean:.3f} for the best config" in stdout


def test_optuna_sweeps_models_and_its_verbosity_is_restored(avsal, gaze_directory, tmp_path):
    import optuna

    verbosity = optuna.logging.get_verbosity()
    assert verbosity != optuna.logging.WARNING
    model_file = tmp_path / "visual.yaml"
    model_file.write_text("defaults: [mms, _self_]\nstreams: {audio: null}\n")
    space = [f"model=mms,{model_file}", "model.fusion.tau_a=interval(0,1)"]
    sweeper = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=6",
        f"hydra.sweeper.storage=sqlite:///{tmp_path}/trials.db",
    ]
    assert avsal("sweep", gaze_directory, *space, *sweeper, SMALL_MAPS, "-o", tmp_path)[0] == 0
    ranking = read_csv_rows(tmp_path / "ranking.csv")
    assert len({row["model.fusion.tau_a"] for row in ranking}) == 6
    assert {row["model"] for row in ranking} == {"mms", str(model_file)} and (tmp_path / "trials.db").exists()
    assert optuna.logging.get_verbosity() == verbosity


@pytest.mark.usefixtures("skip_figure")
def test_optuna_job_config_applies_swept_value_after_fixed_mapping_and_deletion(avsal, gaze_directory, tmp_path):
    space = [
        "model=mms",
        "model.fusion={kind:sum,gain:2}",
        "~model.streams.temporal",
        "model.fusion.gain=interval(3,9)",
    ]
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1"]
    assert avsal("sweep", gaze_directory, *space, *sweeper, SMALL_MAPS, "-o", tmp_path)[0] == 0
    (row,), (config,) = read_csv_rows(tmp_path / "ranking.csv"), read_job_configs(tmp_path)
    assert config["model"]["fusion"] == {
        "kind": "sum",
        "gain": pytest.approx(float(row["model.fusion.gain"]), abs=1e-4),
    }
    assert list(load_model(tmp_path / "best").streams) == ["spatial", "audio"]


def test_swept_kind_drops_settings_of_previous_kind(avsal, gaze_directory, tmp_path):
    grid = ["model=mms", "model.fusion.kind=adaptive,sum,max"]
    assert avsal("sweep", gaze_directory, *grid, SMALL_MAPS, "-o", tmp_path)[0] == 0
    assert len({row["nss"] for row in read_csv_rows(tmp_path / "ranking.csv")}) == 3
    unchanged, *changed = (config["model"]["fusion"] for config in read_job_configs(tmp_path))
    assert unchanged["tau_a"] == 0.4 and changed == [{"kind": "sum"}, {"kind": "max"}]


@pytest.mark.usefixtures("skip_figure")
def test_submitit_launcher_gives_same_ranking(avsal, gaze_directory, tmp_path):
    command = ["sweep", gaze_directory, "model=mms", "model.fusion.tau_a=0.1,0.9", SMALL_MAPS]
    assert avsal(*command, "-o", tmp_path / "basic")[0] == 0
    assert avsal(*command, "hydra/launcher=submitit_local", "-o", tmp_path / "submitit")[0] == 0
    assert read_csv_rows(tmp_path / "basic" / "ranking.csv") == read_csv_rows(tmp_path / "submitit" / "ranking.csv")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.fusion.tau=0.1,0.2"], "did you mean"),
        (["model.fusion.tau_s=0.1,2"], "less than or equal to 1"),
        (["model.fusion.tau_s=0.1"], "nothing to sweep"),
        (["model.fusion.tau_s=0.1,0.2", "metric=nns"], "did you mean 'nss'"),
        (["metrics.blur=0.1,0.2"], "only model and train settings"),
        (["model.fusion.tau_s=0.1,0.2", "hydra/sweeper=nonexistent"], "Hydra"),
    ],
)
def test_invalid_sweep_fails_with_one_line_error(overrides, message, avsal, gaze_directory, tmp_path):
    status, _, errors = avsal("sweep", gaze_directory, "model=mms", *overrides, "-o", tmp_path)
    assert status and len(errors) == 1 and message in errors[0]


@pytest.mark.usefixtures("skip_figure")
def test_setting_takes_effect_whether_it_precedes_or_follows_swept_kind(avsal, gaze_directory, tmp_path):
    def run_sweep(name, *overrides):
        assert avsal("sweep", gaze_directory, "model=mms", *overrides, SMALL_MAPS, "-o", tmp_path / name)[0] == 0
        rows = read_csv_rows(tmp_path / name / "ranking.csv")
        return {(row["model.fusion.kind"], row.get("model.fusion.gain")): row["nss"] for row in rows}

    gains, kinds = "model.fusion.gain=0,50", "model.fusion.kind=product,sum"
    nss = run_sweep("gain first", gains, kinds)
    assert nss == run_sweep("kind first", kinds, gains)
    assert len(set(nss.values())) == 3  # With a gain of 0, both kinds give the same maps.
    fixed_gain_nss = run_sweep("fixed gain", "model.fusion.gain=50", kinds)
    assert set(fixed_gain_nss.values()) == {nss[kind, "50"] for kind in ("sum", "product")}


@pytest.mark.usefixtures("skip_figure")
def test_training_sweep_saves_best_trained_model(avsal, gaze_directory, tmp_path):
    # tau_a=1 nearly disables the audio stream. The observers follow the audio, so training has something to learn.
    model_overrides = ["model.fusion.gain=5", "model.fusion.tau_a=1"]
    train_overrides = ["train.lr=1e-9,0.02", "train.epochs=2", "train.steps=5", "train.size=40", "holdout=0.25"]
    arguments = ["model=mms", *model_overrides, *train_overrides, "metric=ig", SMALL_MAPS]
    status, _, errors = avsal("sweep", gaze_directory, *arguments, "-o", tmp_path)
    assert (status, errors) == (0, [])
    best, worst = read_csv_rows(tmp_path / "ranking.csv")
    assert (best["train.lr"], worst["train.lr"]) == ("0.02", "1e-09") and float(best["ig"]) > float(worst["ig"])
    scores = evaluate(gaze_directory, [tmp_path / "best"], overrides=[SMALL_MAPS]).by_model[str(tmp_path / "best")]
    assert sum(score.values["ig"] == pytest.approx(float(best["ig"]), abs=1e-5) for score in scores) == 1
    trained, initial = load_model(tmp_path / "best").fusion, load_model("mms", model_overrides).fusion
    changes = [abs(after - before) for after, before in zip(trained.parameters(), initial.parameters(), strict=True)]
    assert max(changes) > 0.01


@pytest.mark.usefixtures("skip_figure")
def test_experiment_from_config_dir_sets_model_metric_and_swept_values(avsal, gaze_directory, tmp_path):
    config_directory, output_directory = tmp_path / "my configs, 'a'", tmp_path / "out"
    (config_directory / "experiment").mkdir(parents=True)
    (config_directory / "experiment" / "custom.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: mms\nmetric: cc\nmodel: {fusion: {gain: 9}}\n"
        "hydra: {sweeper: {params: {model.fusion.tau_a: '0.1,0.9', model.streams.spatial.ridge: '0.1,0.2'}}}\n"
    )
    overrides = ["+experiment=custom", "model.streams.spatial.ridge=0.3", SMALL_MAPS]
    command = ["sweep", gaze_directory, "--config-dir", config_directory, *overrides, "-o", output_directory]
    status, stdout, _ = avsal(*command, "--cfg", "job")
    config = yaml.safe_load(stdout)
    assert status == 0 and not output_directory.exists() and "swept: model.fusion.tau_a=0.1,0.9" in stdout
    assert (config["metric"], config["model"]["fusion"]["gain"], len(config["model"]["streams"])) == ("cc", 9, 3)
    status, _, errors = avsal(*command)
    assert (status, errors) == (0, [])
    ranking = read_csv_rows(output_directory / "ranking.csv")
    assert [list(row) for row in ranking] == [["rank", "model.fusion.tau_a", "cc"]] * 2
    best = load_model(output_directory / "best")
    assert (best.fusion.gain, best.streams["spatial"].ridge) == (9, 0.3)
