"""`SaliencyModule` and `GazeData` with a user's own trainer."""

import os

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from avsal_torch import InputError, evaluate, load_model, load_result, predict, read_clip
from avsal_torch.presets.serialization import get_own_weights
from avsal_torch.training import ClipFolder, GazeData, ResultWriter, SaliencyModule
from tests.images import generate_face_scene
from tests.output_files import read_csv_rows


def create_trainer(**options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", **defaults | {"enable_checkpointing": "callbacks" in options} | options)


@pytest.fixture(scope="module")
def tensors():
    """Two clips whose gaze is on the half of the frame that contains the sound source."""
    video, audio = (
        torch.cat(batch_tensors)
        for batch_tensors in zip(*(generate_face_scene(0.4, seed) for seed in range(2)), strict=True)
    )
    gaze = torch.zeros(2, 10, 45, 80)
    gaze[:, 1:, 22, 20] = 3
    return video, audio, gaze


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_fit_validate_and_test_use_custom_logger_and_precision(precision, gaze_directory, tmp_path):
    module, data = SaliencyModule("paper", lr=0.05), GazeData(gaze_directory, steps=4, batch=8)
    trainer = create_trainer(max_epochs=2, precision=precision, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    (before,) = trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    (after,) = trainer.test(module, data, verbose=False)
    assert after["test_loss"] < before["val_loss"] and not any(
        parameter.requires_grad for parameter in module.parameters()
    )
    rows = read_csv_rows(tmp_path / "lightning_logs/version_0/metrics.csv")
    assert [sum(bool(row[name]) for row in rows) for name in ("train_loss", "val_nss", "test_cc")] == [2, 3, 1]


def test_logged_scores_match_evaluate(gaze_directory):
    (logged,) = create_trainer().test(
        SaliencyModule("mms"), GazeData(gaze_directory, test=gaze_directory, size=160), verbose=False
    )
    expected = evaluate(gaze_directory, ["mms"]).estimates["mms"]
    assert [logged["test_nss"], logged["test_cc"]] == pytest.approx(
        [expected[name].mean for name in ("nss", "cc")], rel=0.03
    )


def test_true_half_precision_is_rejected(gaze_directory):
    with pytest.raises(InputError, match="bfloat16"):
        create_trainer(max_steps=1, precision="bf16-true").fit(SaliencyModule("mms"), GazeData(gaze_directory))


@pytest.mark.parametrize("batch_format", ["tuple", "without_audio", "dict"])
def test_fit_accepts_plain_dataloader(batch_format, tensors):
    video, audio, gaze = tensors
    dataset = {
        "tuple": TensorDataset(video, audio, gaze),
        "without_audio": TensorDataset(video, gaze),
        "dict": [
            {"video": video[i], "audio": audio[i], "gaze": gaze[i], "fps": 25.0, "lengths": 10 - i} for i in (0, 1)
        ],
    }[batch_format]
    module, loader, trainer = (
        SaliencyModule("default", lr=0.02),
        DataLoader(dataset, batch_size=2),
        create_trainer(max_epochs=5),
    )
    (before,) = trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader)
    (after,) = trainer.validate(module, loader, verbose=False)
    assert after["val_loss"] < before["val_loss"] - 0.5 and after["val_nss"] > before["val_nss"]


def test_loss_is_negative_log_likelihood_in_bits(tensors):
    video, audio, _ = tensors
    gaze = torch.zeros(2, 10, 90, 160)
    gaze[0, 4, 30, 50] = gaze[1, 2, 60, 110] = gaze[1, 9, 0, 0] = 1  # The last one is in the padding.
    batch = {"video": video, "audio": audio, "gaze": gaze, "lengths": torch.tensor([10, 5])}
    (logged,) = create_trainer().validate(SaliencyModule("default"), DataLoader([batch], None), verbose=False)
    maps = load_model()(video, audio, lengths=[10, 5]).saliency
    expected = -np.log2(0.998 * 90 * 160 * np.array([maps[0, 4, 30, 50], maps[1, 2, 60, 110]]) + 0.002).mean()
    assert logged["val_loss"] == pytest.approx(expected, rel=1e-4)


def test_malformed_batch_is_rejected(tensors):
    video, audio, gaze = tensors
    for batch_tensors, message in [
        ((video, audio), "needs gaze"),
        ((video, gaze[:, :3]), "gaze must be"),
        ((video, gaze, gaze), "a batch must be"),
    ]:
        with pytest.raises(InputError, match=message):
            create_trainer().validate(SaliencyModule("sr"), DataLoader(TensorDataset(*batch_tensors)))


def test_fit_updates_only_unfrozen_parameters(gaze_directory):
    model = load_model()
    model.fusion.bias.requires_grad_(True)
    create_trainer(max_steps=2).fit(SaliencyModule(model), GazeData(gaze_directory, batch=4, holdout=0))
    initial_weights = get_own_weights(load_model())
    assert [
        name for name, tensor in get_own_weights(model).items() if not torch.equal(tensor, initial_weights[name])
    ] == ["fusion.bias"]
    assert model.fusion.bias.requires_grad and not model.training


@pytest.mark.parametrize("name", ["paper", "default"])
def test_load_from_checkpoint_restores_tuned_model(name, gaze_directory, tensors, tmp_path):
    module = SaliencyModule(load_model(name, ["model.size=40"]), lr=0.05, fps=30)
    create_trainer(max_epochs=1, callbacks=[callback := ModelCheckpoint(tmp_path)]).fit(
        module, GazeData(gaze_directory, steps=3, batch=4)
    )
    loaded, scene = SaliencyModule.load_from_checkpoint(callback.best_model_path), tensors[:2]
    torch.testing.assert_close(loaded(*scene), module(*scene), rtol=0, atol=0)
    assert not torch.equal(loaded(*scene).saliency, load_model(name, ["model.size=40"])(*scene).saliency)
    assert (loaded.hparams.lr, loaded.hparams.fps) == (0.05, 30)


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def create_marker(*_):
    os.mkdir("marker")  # noqa: PTH102


def test_load_from_checkpoint_executes_no_code(workspace, tensors):
    trainer = create_trainer(max_steps=1)
    trainer.fit(SaliencyModule("mms"), DataLoader(TensorDataset(*tensors)))
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    checkpoint = torch.load("a.ckpt")
    torch.save(checkpoint | {"extra": PicklePayload()}, "pickled.ckpt")
    with pytest.raises(InputError, match="damaged"):
        SaliencyModule.load_from_checkpoint("pickled.ckpt", weights_only=False)
    checkpoint["hyper_parameters"]["_instantiator"] = f"{__name__}.create_marker"
    torch.save(checkpoint, "instantiator.ckpt")
    assert list(SaliencyModule.load_from_checkpoint("instantiator.ckpt").model.streams) == [
        "spatial",
        "temporal",
        "audio",
    ]
    assert not (workspace / "marker").exists()


def test_fit_does_not_reseed_global_generator(gaze_directory):
    samples = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        create_trainer(max_steps=2).fit(SaliencyModule("default"), GazeData(gaze_directory, batch=2, holdout=0))
        samples.append((torch.initial_seed(), torch.rand(()).item()))
    assert [seed for seed, _ in samples] == [1, 2] and samples[0][1] != samples[1][1]


def test_predict_accepts_tensor_and_clip_batches(tensors, clip, paper):
    video, audio, _ = tensors
    (output,) = create_trainer().predict(
        SaliencyModule(paper, fps=50), DataLoader(TensorDataset(video, audio), batch_size=2)
    )
    torch.testing.assert_close(output, paper(video, audio, fps=50))
    (output,) = create_trainer().predict(SaliencyModule(paper), DataLoader([read_clip(clip)] * 2, batch_size=2))
    np.testing.assert_allclose(output.saliency[1], predict(clip, paper).saliency, atol=0.02)


def test_result_writer_saves_returned_results(gaze_directory, tmp_path):
    results = create_trainer(callbacks=[ResultWriter(tmp_path, ["maps", "points"])]).predict(
        SaliencyModule("sr"), ClipFolder(gaze_directory)
    )
    np.testing.assert_array_equal(load_result(tmp_path / "clip3.npz").saliency, results[3].saliency)
    assert len(list(tmp_path.glob("*.points.csv"))) == 4


def test_trainer_rejects_checkpoint_with_different_settings(tensors, tmp_path):
    loader, trainer = DataLoader(TensorDataset(*tensors)), create_trainer(max_steps=1)
    trainer.fit(SaliencyModule("mms"), loader)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    create_trainer().test(module := SaliencyModule("mms"), loader, ckpt_path=path, verbose=False)
    assert module.model.fusion.tau_a == trainer.lightning_module.model.fusion.tau_a != 0.4
    with pytest.raises(InputError, match=r"differs from this one in streams.spatial;"):
        create_trainer().test(
            SaliencyModule(load_model("mms", ["model.streams.spatial.blur=0.2"])), loader, ckpt_path=path
        )


def test_validation_scores_each_dataloader_separately(tensors):
    loaders = [DataLoader(TensorDataset(*(tensor[index, None] for tensor in tensors))) for index in (0, 1)]
    combined = create_trainer().validate(SaliencyModule("mms"), loaders, verbose=False)
    for index, loader in enumerate(loaders):
        (separate,) = create_trainer().validate(SaliencyModule("mms"), loader, verbose=False)
        assert combined[index][f"val_loss/dataloader_idx_{index}"] == pytest.approx(separate["val_loss"])


def test_predict_writes_two_dataloaders_in_double_precision(gaze_directory, tmp_path):
    loaders = [ClipFolder(gaze_directory / f"clip{index}.mp4").predict_dataloader() for index in (0, 1)]
    written = create_trainer(precision="64-true").predict(SaliencyModule("sr", tmp_path, "maps"), loaders)
    assert written == [[[tmp_path / "clip0.npz"]], [[tmp_path / "clip1.npz"]]]
