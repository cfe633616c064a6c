import csv
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

from avsal_torch import InputError, export, load_model, train
from avsal_torch.presets.components import get_stored_config
from avsal_torch.presets.serialization import get_stored_weights
from avsal_torch.training.module import SaliencyModule
from tests.output_files import list_visible_names
from tests.synthetic_gaze import write_gaze_dataset

SHORT_RUN = ["train.epochs=3", "train.steps=5", "train.batch=8", "train.size=40"]


def test_train_command_fits_taus_and_writes_reports(avsal, gaze_directory, tmp_path):
    status, out, errors = avsal("train", gaze_directory, "-o", tmp_path, "--model", "mms", *SHORT_RUN, "train.lr=0.1")
    assert (status, errors) == (0, []) and "before" in out and "fusion.tau_a" in out
    assert set(list_visible_names(tmp_path)) == {
        "config.yaml",
        "weights.safetensors",
        "losses.csv",
        "losses.png",
        "provenance.json",
    }
    with (tmp_path / "losses.csv").open() as file:
        losses = [float(row["validation"]) for row in csv.DictReader(file)]
    assert len(losses) == 4 and min(losses) < losses[0]
    taus = [tau.item() for tau in load_model(tmp_path).fusion.parameters()]
    assert all(0 <= tau <= 1 for tau in taus) and taus != pytest.approx([0.25, 0.2, 0.4], abs=0.01)
    assert load_model(tmp_path, ["model.fusion.tau_a=0.75"]).fusion.tau_a == 0.75


def test_unreadable_stimulus_gives_status_1_but_training_completes(avsal, gaze_directory, tmp_path):
    data = shutil.copytree(gaze_directory, tmp_path / "data")
    (broken := min(data.glob("*.mp4"))).write_bytes(b"no video")
    status, _, errors = avsal("train", data, "-o", tmp_path / "model", "--model", "mms", *SHORT_RUN)
    assert status == 1 and len(errors) == 1 and broken.name in errors[0]
    assert len((tmp_path / "model/losses.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(("follow_sound", "should_rise"), [(1.0, True), (0.5, False)])
def test_audio_gain_rises_only_if_gaze_follows_sound_source(follow_sound, should_rise, tmp_path):
    data = write_gaze_dataset(tmp_path / "data", clips=4, seconds=5, follow_sound=follow_sound)
    overrides = ["train.epochs=2", "train.steps=20", "train.batch=16", "train.size=40"]
    overrides.append("train.freeze=[streams]")  # With so few clips, the heads could memorize the sound source.
    change = (train([data], tmp_path / "model", overrides=overrides).fusion.gain - load_model().fusion.gain).item()
    assert change > 0.1 if should_rise else change < -0.1


def test_interrupted_run_resumes_to_same_weights(gaze_directory, tmp_path, monkeypatch):
    overrides = [*SHORT_RUN, "train.holdout=0"]
    uninterrupted = get_stored_weights(train([gaze_directory], tmp_path / "uninterrupted", overrides=overrides))
    training_step, steps, interrupt_steps = SaliencyModule.training_step, [], [12]

    def interrupt_once(self, batch, batch_idx):
        if self.global_step in interrupt_steps:
            raise KeyboardInterrupt(interrupt_steps.pop())
        steps.append(self.global_step)
        return training_step(self, batch, batch_idx)

    monkeypatch.setattr(SaliencyModule, "training_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train([gaze_directory], tmp_path / "resumed", overrides=overrides)
    resumed = get_stored_weights(train([gaze_directory], tmp_path / "resumed", overrides=overrides))
    assert steps == [*range(12), *range(10, 15)]
    torch.testing.assert_close(resumed, uninterrupted)
    assert not torch.equal(uninterrupted["fusion.bias"], get_stored_weights(load_model())["fusion.bias"])


@pytest.fixture(scope="module")
def interrupted_directory(gaze_directory, tmp_path_factory):
    """The output directory of a run that was interrupted after two epochs."""
    directory, training_step = tmp_path_factory.mktemp("interrupted"), SaliencyModule.training_step

    def interrupt_third_epoch(self, batch, batch_idx):
        if self.current_epoch == 2:
            raise KeyboardInterrupt
        return training_step(self, batch, batch_idx)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SaliencyModule, "training_step", interrupt_third_epoch)
        train([gaze_directory], directory, "mms", SHORT_RUN)
    return directory


@pytest.fixture(scope="module")
def completed_directory(gaze_directory, tmp_path_factory):
    """The output directory of the same run without the interruption."""
    train([gaze_directory], directory := tmp_path_factory.mktemp("completed"), "mms", SHORT_RUN)
    return directory


@pytest.mark.parametrize("change", ["nothing", "gaze", "video", "truncated_checkpoint"])
def test_only_identical_run_resumes(
    change, avsal, gaze_directory, interrupted_directory, completed_directory, tmp_path
):
    data = shutil.copytree(gaze_directory, tmp_path / "data")
    output_directory, expected_directory = (
        shutil.copytree(interrupted_directory, tmp_path / "model"),
        completed_directory,
    )
    if change == "gaze":
        pd.read_csv(data / "fixations.csv").assign(y=45).to_csv(data / "fixations.csv", index=False)
    elif change == "video":
        shutil.copy(data / "clip0.mp4", data / "clip1.mp4")
    elif change == "truncated_checkpoint":
        os.truncate(next(output_directory.glob("resume-*/latest.ckpt")), 999)
    status, out, warnings = avsal("train", data, "-o", output_directory, "--model", "mms", *SHORT_RUN)
    assert status == 0 and ("Resuming" in out) == (change == "nothing")
    assert ["is damaged" in line for line in warnings] == [True] * (change == "truncated_checkpoint")
    if change in ("gaze", "video"):
        train([data], expected_directory := tmp_path / "expected", "mms", SHORT_RUN)
    for name in ("config.yaml", "losses.csv"):
        assert (output_directory / name).read_text() == (expected_directory / name).read_text()


def test_checkpoint_contains_loss_history(interrupted_directory, completed_directory):
    (checkpoint_directory,) = interrupted_directory.glob("resume-*")
    assert {path.suffix for path in checkpoint_directory.iterdir()} == {".ckpt"}
    checkpoint = torch.load(checkpoint_directory / "latest.ckpt", weights_only=True)
    expected = pd.read_csv(completed_directory / "losses.csv").to_numpy()[1:3]
    np.testing.assert_allclose(checkpoint["callbacks"]["LossHistory"]["losses"], expected, rtol=1e-4)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_train_restores_log_levels_and_sigint_handler(is_interrupted, gaze_directory, tmp_path, monkeypatch, caplog):
    def handle_sigint(*_):
        raise KeyboardInterrupt

    levels = {"pytorch_lightning": logging.WARNING, "lightning_fabric": logging.DEBUG}
    for name, level in levels.items():
        caplog.set_level(level, name)
    if is_interrupted:
        monkeypatch.setattr(SaliencyModule, "training_step", handle_sigint)
    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
            train(gaze_directory, tmp_path, "mms", ["train.epochs=1", "train.steps=1", "train.holdout=0"])
        assert signal.getsignal(signal.SIGINT) is handle_sigint
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert {name: logging.getLogger(name).level for name in levels} == levels


@pytest.mark.parametrize(("losses", "best_epoch"), [([5, 4, 2, 3, 4, 1], 2), ([1, 4, 5, 6, 0], 0)])
def test_early_stopping_keeps_best_weights(losses, best_epoch, gaze_directory, tmp_path, monkeypatch):
    validated_taus = []

    def log_scripted_loss(self, batch, batch_idx):
        self.log("val_loss", float(losses[len(validated_taus)]), batch_size=1)
        validated_taus.append(self.model.fusion.tau_a.item())

    monkeypatch.setattr(SaliencyModule, "validation_step", log_scripted_loss)
    overrides = ["train.epochs=30", "train.steps=2", "train.patience=2", "train.size=40"]
    returned = train([gaze_directory], tmp_path, "mms", overrides)
    assert len(set(validated_taus)) == len(losses) - 1
    assert returned.fusion.tau_a.item() == load_model(tmp_path).fusion.tau_a.item() == validated_taus[best_epoch]


def test_end_to_end_training_updates_backbone(gaze_directory, tmp_path):
    overrides = ["train.epochs=1", "train.steps=2", "train.batch=1", "train.end_to_end=true", "train.holdout=0"]
    train([gaze_directory], tmp_path, overrides=overrides)
    name = "streams.appearance.network.layers.0.0.weight"
    assert not torch.equal(get_stored_weights(load_model(tmp_path))[name], get_stored_weights(load_model())[name])


def test_end_to_end_training_has_enough_audio_context_to_raise_gain(tmp_path):
    data = write_gaze_dataset(tmp_path / "data", clips=2, seconds=5, follow_sound=1.0)
    overrides = ["train.epochs=1", "train.steps=3", "train.batch=1", "train.end_to_end=true", "train.holdout=0"]
    tuned = train([data], tmp_path / "model", overrides=[*overrides, "train.freeze=[streams]", "train.weight_decay=0"])
    assert tuned.fusion.gain > load_model().fusion.gain + 0.005


def test_distilled_convnet_exports(gaze_directory, tmp_path):
    train([gaze_directory], tmp_path / "net", "hardware", [*SHORT_RUN, "train.teacher=mms", "train.holdout=0"])
    for name, model in (("tuned", tmp_path / "net"), ("bundled", "hardware")):
        export(load_model(model), tmp_path / name, "q8.8")
    assert (tmp_path / "tuned/weights.bin").read_bytes() != (tmp_path / "bundled/weights.bin").read_bytes()


# The `avsal` command, printing each input that a process decodes.
TRACING_SCRIPT = """
import os
from avsal_torch.cli import main
from avsal_torch.media.inputs import Input

def trace_open(self, *args, open_input=Input.open, **kwargs):
    print(f"rank {os.environ.get('LOCAL_RANK', 0)} decodes {self.path.name}", flush=True)
    return open_input(self, *args, **kwargs)

Input.open = trace_open
raise SystemExit(main())
"""


def test_two_processes_match_one_process(gaze_directory, tmp_path):
    overrides = [*SHORT_RUN, "train.lr=0.02"]
    single_process = train([gaze_directory], tmp_path / "one", "mms", overrides)
    (tmp_path / "tracing.py").write_text(TRACING_SCRIPT)
    command = [sys.executable, tmp_path / "tracing.py", "train", gaze_directory, "--model", "mms", "--device", "cpu"]
    overrides += ["train.devices=2", f"cache.dir={tmp_path / 'cache'}"]
    process = subprocess.run(
        [*command, "-o", tmp_path / "two", *overrides], check=True, timeout=200, capture_output=True
    )
    ranks, clips = zip(*re.findall(rb"rank (\d) decodes (\w+)", process.stdout), strict=True)
    assert sorted(ranks) == [b"0", b"0", b"1", b"1"] and len(set(clips)) == 4
    torch.testing.assert_close(
        load_model(tmp_path / "two").fusion.state_dict(), single_process.fusion.state_dict(), atol=1e-4, rtol=0
    )


def test_convnet_initializes_from_imagenet_filters_within_fixed_point_range(gaze_directory, tmp_path):
    overrides = ["train.epochs=1", "train.steps=2", "train.batch=4", "train.holdout=0", "model.weights=null"]
    try:
        trained = train([gaze_directory], tmp_path / "net", "hardware", overrides)
    except InputError as error:
        if "needs a network" in str(error):
            pytest.skip(str(error))
        raise
    initialized, bundled = (
        model.streams["convnet"].head.convolutions["trunk1"]["weight"].flatten(1)
        for model in (trained, load_model("hardware"))
    )
    assert torch.cosine_similarity(initialized, bundled).median() > 0.95
    assert "frames per second" in export(load_model(tmp_path / "net"), tmp_path / "export", "q8.8")


def test_sigterm_gives_status_143_and_same_command_resumes(avsal, gaze_directory, tmp_path, monkeypatch, capsys):
    def terminate_in_second_epoch(module):
        if module.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)

    command = "train", gaze_directory, "-o", tmp_path, "--model", "mms", *SHORT_RUN
    previous_handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(SaliencyModule, "on_train_epoch_start", terminate_in_second_epoch)
        avsal(*command)
    assert signal.getsignal(signal.SIGTERM) == previous_handler
    assert (
        exit_info.value.code == 143
        and "SIGTERM" in capsys.readouterr().err
        and "config.yaml" not in list_visible_names(tmp_path)
    )
    status, text, _ = avsal(*command)
    assert status == 0 and "Resuming" in text


def test_slurm_checkpoint_in_working_directory_is_ignored(workspace, completed_directory, monkeypatch):
    expected = get_stored_config(load_model(completed_directory))
    assert expected != get_stored_config(load_model("mms"))
    (workspace / "hpc_ckpt_1.ckpt").write_bytes(b"another job's checkpoint")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert get_stored_config(train("study", "slurm", "mms", SHORT_RUN)) == expected


def test_cross_validation_reports_folds_that_kept_starting_weights(avsal, gaze_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(SaliencyModule, "validation_step", lambda self, *_: self.log("val_loss", 1.0, batch_size=1))
    overrides = "train.epochs=1", "train.steps=1", "train.folds=2", "train.holdout=0.5"
    status, text, _ = avsal("train", gaze_directory, "-o", tmp_path, "--model", "mms", *overrides)
    assert status == 0 and "In 2 of 2 folds, no epoch improved" in text
