"""`Result.path`, and how `predict_many` searches directories."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from avsal_torch import InputError, load_model, load_result, predict, predict_many
from tests.media.encode import encode_video

# Each image has its own height, so the shape of a result's maps identifies the file that they were computed from.
IMAGE_HEIGHTS = {"study/a.png": 8, "study/b.png": 12, "study/x/a.png": 16, "study/x/y/c.png": 20, "study/z/a.png": 24}
IMAGE_WIDTH = 32


@pytest.fixture(scope="module")
def model():
    return load_model("centre", [f"model.size={IMAGE_WIDTH}"])


@pytest.fixture(autouse=True)
def write_image_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, height in IMAGE_HEIGHTS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (IMAGE_WIDTH, height), "gray").save(name)


def list_paths_and_heights(results):
    return [(result.path.as_posix(), result.saliency.shape[1]) for result in results]


def test_predict_returns_path_as_given(model, tmp_path):
    encode_video(tmp_path / "clip.mp4", np.zeros((3, 16, 32, 3), np.uint8))
    Path("link.png").symlink_to("study/a.png")
    for path in ("study/a.png", "study/x/../b.png", "link.png", "clip.mp4", tmp_path / "study/a.png"):
        assert predict(path, model).path == Path(path)
    assert predict("study/z", model, fps=25).path == Path("study/z")


def test_predict_many_returns_path_of_each_result_and_error(model):
    Path("empty.mp4").touch()
    paths = ["study/z/a.png", "empty.mp4", "study/a.png", "missing.png", "study/x/a.png"]
    results = list(predict_many(paths, model))
    assert [result.path for result in results] == [Path(path) for path in paths]
    assert [isinstance(result, InputError) for result in results] == [False, True, False, True, False]
    assert [result.saliency.shape[1] for result in results[::2]] == [24, 8, 16]


@pytest.mark.parametrize("name", ["result.npz", "result.maps.mkv"])
def test_path_is_not_stored_with_result(name, model):
    result = predict("study/x/a.png", model)
    result.save(name)
    loaded = load_result(name)
    assert result.path == Path("study/x/a.png") and loaded.path is None
    assert loaded.config["input"] == "a.png" and "study" not in str(loaded.config)


def test_predict_many_skips_subdirectories_by_default(model):
    assert list_paths_and_heights(predict_many("study", model)) == [("study/a.png", 8), ("study/b.png", 12)]


def test_recursive_predict_many_returns_every_nested_file_once(model):
    assert list_paths_and_heights(predict_many("study", model, recursive=True)) == list(IMAGE_HEIGHTS.items())


def test_recursive_applies_to_each_directory_among_paths(model):
    results = predict_many(["study/b.png", "study/x", "study/z"], model, recursive=True)
    expected = [("study/b.png", 12), ("study/x/a.png", 16), ("study/x/y/c.png", 20), ("study/z/a.png", 24)]
    assert list_paths_and_heights(results) == expected
