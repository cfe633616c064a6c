import numpy as np
import pytest
import safetensors.torch
import torch
import yaml

from avsal_torch import InputError, load_model, save_model
from tests.images import generate_face_scene


def test_saved_model_gives_identical_maps(tmp_path):
    model, scene = load_model("default", ["model.streams.spatial.patch=7"]), generate_face_scene(0.2)
    model.fusion.gain += 1
    model.fusion.bias += torch.rand(6)
    save_model(model, tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path)(*scene).saliency, model(*scene).saliency)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda stored: stored | {"format_version": 99}, "upgrade"),
        (lambda stored: stored | {"model": stored["model"] | {"size": "${oc.env:HOME}"}}, r"not '\$\{oc.env"),
        (lambda stored: stored | {"model": stored["model"] | {"_target_": "os.system"}}, "unknown setting"),
        (lambda stored: stored | {"model": print}, "not valid YAML"),
    ],
)
def test_load_model_executes_no_code_from_model_directory(corrupt, message, paper, tmp_path):
    save_model(paper, tmp_path)
    (tmp_path / "config.yaml").write_text(yaml.dump(corrupt(yaml.safe_load((tmp_path / "config.yaml").read_text()))))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_save_model_stores_current_settings(tmp_path):
    model, scene = load_model("paper"), generate_face_scene(0.2)
    model.streams["spatial"].blur, model.size, model.fusion.gain = 0.1, 40, 5.0
    del model.streams["face"]
    model.streams["prior"] = load_model("centre").streams["centre"]
    save_model(model, tmp_path)
    torch.testing.assert_close(load_model(tmp_path)(*scene), model(*scene), rtol=0, atol=0)


def test_immutable_or_invalid_setting_is_rejected(paper, tmp_path):
    with pytest.raises(InputError, match="'max_faces' is fixed"):
        paper.streams["face"].max_faces = 2
    model = load_model("mms")
    model.streams["spatial"].blur = -1
    with pytest.raises(InputError, match=r"spatial\.blur"):
        save_model(model, tmp_path)


def test_scientific_notation_loads_as_float(paper, tmp_path):
    save_model(paper, tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("gain: 1.0", "gain: 1e-3"))
    assert load_model(tmp_path).fusion.gain == 0.001


def test_nan_weights_are_neither_loaded_nor_saved(tmp_path):
    save_model(model := load_model(), tmp_path)
    weights = safetensors.torch.load((tmp_path / "weights.safetensors").read_bytes())
    weights["fusion.bias"][2] = model.fusion.bias[2] = torch.nan
    safetensors.torch.save_file(weights, tmp_path / "weights.safetensors")
    for load_or_save in (lambda: load_model(tmp_path), lambda: save_model(model, tmp_path / "other")):
        with pytest.raises(InputError, match=r"fusion\.bias holds NaN"):
            load_or_save()


def test_downloaded_backbone_matches_bundled_weights():
    downloaded, bundled = (
        load_model("default", overrides).streams["appearance"].network for overrides in (["model.weights=null"], [])
    )
    try:
        downloaded.load_pretrained_weights()
    except InputError as error:
        if "cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    torch.testing.assert_close(downloaded.state_dict(), bundled.state_dict(), rtol=2e-3, atol=1e-6)
