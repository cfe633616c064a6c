"""Backward compatibility: files of every format version must load in later releases. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from avsal_torch import InputError, evaluate, load_model, load_result, predict, save_model
from avsal_torch.hardware.simulator import Simulator
from avsal_torch.media.inputs import find_inputs
from avsal_torch.outputs.stored import list_stored_outputs
from avsal_torch.presets.migrations import migrate_stored_config
from avsal_torch.presets.registry import get_component_class, list_kinds
from avsal_torch.utils.validation import get_default_settings
from avsal_torch.viewer.panel_data import PanelData
from tests.images import measure_correlation
from tests.output_files import list_visible_names, read_archive, read_files

STORED = Path(__file__).parent / "stored"
# Generated: two faces, of which one speaks and the other is absent for 0.6 s, and a cut at 2 s.
FACES_CLIP = STORED / "faces.mp4"
# Each was saved, and run on FACES_CLIP, by the release that its directory names. The result of 0.3.0/ser is from
# 0.5.0, which changed that comparator's maps in stored models too.
RELEASED_MODELS = [f"0.3.0/{name}" for name in ("default", "paper", "ser")] + [
    f"0.5.0/{name}" for name in ("default", "paper", "ser", "hardware")
]
MAP_TOLERANCE = 0.01  # fraction of a map's maximum

# A stored model that lacks the settings in each kind's `former_values`, if it is not 0.3.0/default.
MODELS_BEFORE_MIGRATION = {"face": "0.3.0/paper", "ser": "0.3.0/ser", "convnet": "pretrained-1"}
COMPONENT_CLASSES = {
    kind: get_component_class(group, kind) for group in ("stream", "fusion") for kind in list_kinds(group)
}
# Kinds that only inherit the face tracker's entries are covered by "face".
MIGRATIONS = [
    (kind, setting)
    for kind, component_class in COMPONENT_CLASSES.items()
    if kind == "face" or component_class.former_values is not COMPONENT_CLASSES["face"].former_values
    for setting in component_class.former_values
]


def measure_map_error(model_name):
    """Return the largest difference from the stored maps, over all streams, as a fraction of their maximum."""
    expected, actual = load_result(STORED / f"{model_name}.npz"), predict(FACES_CLIP, STORED / model_name, device="cpu")
    pairs = [(actual.saliency, expected.saliency), *((actual.streams[n], m) for n, m in expected.streams.items())]
    return max(np.abs(maps - stored).max() / max(stored.max(), 1e-6) for maps, stored in pairs)


@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_stored_model_reproduces_maps_on_clip_with_faces_speech_and_cut(name):
    assert load_result(STORED / f"{name}.npz").cuts.tolist() == [2.0]
    assert measure_map_error(name) < MAP_TOLERANCE


def test_stored_model_reproduces_face_tracks():
    expected, actual = (
        load_result(STORED / "0.5.0/default.npz").tracks,
        predict(FACES_CLIP, STORED / "0.5.0/default").tracks,
    )
    assert set(expected["face"]) == {1, 2, 3, 4} and expected["speaking"].max() > 0.9
    for column in expected.dtype.names:
        np.testing.assert_allclose(actual[column], expected[column], atol=0.02, rtol=0.01)


@pytest.mark.parametrize(("kind", "setting"), MIGRATIONS)
def test_wrong_former_value_breaks_stored_model(kind, setting, monkeypatch):
    component_class, name = COMPONENT_CLASSES[kind], MODELS_BEFORE_MIGRATION.get(kind, "0.3.0/default")
    wrong_value = "face" if setting == "among" else get_default_settings(component_class)[setting]
    monkeypatch.setattr(component_class, "former_values", component_class.former_values | {setting: wrong_value})
    if kind == "convnet":  # The setting adds a layer.
        with pytest.raises(InputError, match="no weights that fit"):
            load_model(STORED / name)
    else:
        assert measure_map_error(name) > 10 * MAP_TOLERANCE


@pytest.mark.parametrize("name", ["adaptive-1", "learned-1", "convnet-1", "pretrained-1", "roles-1"])
def test_stored_model_reproduces_stored_result(name):
    stored = load_result(STORED / f"{name}.npz")
    assert stored.saliency.shape == (12, 14, 24) and stored.config["input"] == "clip.mp4"
    is_product = stored.config["model"]["fusion"]["kind"] == "product"
    assert any(not line["isSound"] for line in PanelData(stored).compute_timeline()["lines"]) != is_product
    actual = predict(STORED / "clip.mp4", load_model(STORED / name))
    assert list(actual.streams) == list(stored.streams) and actual.scale == stored.scale
    np.testing.assert_allclose(actual.time, stored.time)
    assert measure_correlation(actual.saliency, stored.saliency) > 0.99
    assert migrate_stored_config(actual.config["model"]) == migrate_stored_config(stored.config["model"])
    assert actual.config["weights"] == stored.config["weights"]


def test_stored_stream_keeps_role_inferred_from_its_name(tmp_path):
    """Its direction stream is named "mic", so its role is "seen", and its fusion refers to disabled streams."""
    stored = load_result(STORED / "roles-1.npz")
    save_model(load_model(STORED / "roles-1"), tmp_path)
    np.testing.assert_allclose(predict(STORED / "clip.mp4", tmp_path).saliency, stored.saliency, rtol=0.02, atol=1e-4)
    streams = {name: torch.from_numpy(np.array(maps))[None] for name, maps in stored.streams.items()}
    np.testing.assert_allclose(PanelData(stored).fusion(streams)[0], stored.saliency, rtol=1e-4)


def test_stored_export_reproduces_test_vectors():
    simulator = Simulator(STORED / "q8.8-1")
    vectors = {path.stem: np.fromfile(path, "<i2") for path in (STORED / "q8.8-1/vectors/scene").iterdir()}
    computed = simulator.run(*(vectors[n].reshape(simulator.net["inputs"][n]) for n in ("frame", "earlier", "sound")))
    assert vectors["saliency"].any() and all(np.array_equal(computed[name].ravel(), vectors[name]) for name in vectors)


def test_outputs_without_manifest_are_moved_and_never_deleted(avsal, tmp_path):
    output_directory = shutil.copytree(STORED / "outputs-1", tmp_path / "out")
    status, _, warnings = avsal(
        "predict", STORED / "clip.mp4", "-o", output_directory, "--model", "sr", "--save", "maps"
    )
    assert status == 0 and len(warnings) == 1 and list_visible_names(output_directory) == ["clip.npz", "earlier"]
    assert read_files(next((output_directory / "earlier").iterdir())) == read_files(STORED / "outputs-1")


def test_stored_map_video_matches_stored_npz():
    compressed, exact = (load_result(STORED / f"learned-1{suffix}") for suffix in (".maps.mkv", ".npz"))
    assert measure_correlation(compressed.saliency, exact.saliency) > 0.998 and compressed.saliency.min() > 0
    assert np.array_equal(compressed.time, exact.time) and (compressed.scale, compressed.config) == (
        exact.scale,
        exact.config,
    )


@pytest.fixture
def stored_project(tmp_path, monkeypatch):
    """A working directory with the clip, and the models and the output directory that 0.5.0 wrote for it."""
    shutil.copytree(STORED / "0.5.0", tmp_path / "0.5.0")
    shutil.copy(FACES_CLIP, tmp_path)
    rows = (f"faces.mp4,{observer},0,3.6,{60 + observer},60" for observer in range(3))
    (tmp_path / "fixations.csv").write_text("\n".join(["stimulus,observer,start_s,duration_s,x,y", *rows]))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_version_1_manifest_resolves_input_and_model(stored_project):
    (stored,) = list_stored_outputs(Path("0.5.0/outputs"))
    assert stored.find_input().path == Path("faces.mp4") and stored.model_path == Path("0.5.0/paper")
    assert not find_inputs(["0.5.0/outputs"])[0].path.is_file()


def test_version_1_maps_are_scored_unless_their_input_has_changed(stored_project, caplog):
    summary = evaluate(".", ["0.5.0/trained", "0.5.0/ser"], ["0.5.0/outputs"])
    assert summary.estimates["outputs"]["nss"].mean > 1 and "has no input hash" in caplog.text
    assert [summary.by_model[name][0].trained_on for name in ("0.5.0/trained", "0.5.0/ser")] == [True, False]
    Path("faces.mp4").write_bytes(FACES_CLIP.read_bytes().replace(b"x264 - core", b"x264 - CORE"))
    with pytest.raises(InputError, match="other content"):
        evaluate(".", [], ["0.5.0/outputs"])


def test_outputs_of_version_1_manifest_are_moved_and_never_deleted(avsal, stored_project):
    before = read_files(Path("0.5.0/outputs"))
    assert avsal("predict", "faces.mp4", "-o", "0.5.0/outputs", "--model", "sr", "--save", "maps,points")[0] == 0
    assert list_visible_names(Path("0.5.0/outputs")) == ["earlier", "faces.npz", "faces.points.csv"]
    assert read_archive(Path("0.5.0/outputs")) == before


def test_version_1_manifest_protects_trained_model(stored_project, paper):
    with pytest.raises(InputError, match="overwrite=True"):
        save_model(paper, "0.5.0/trained")
