"""Fixtures that all test modules share."""

import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

from avsal_torch import load_model
from avsal_torch.cli import main
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.presets import registry

# xdist workers and their subprocesses run in parallel, so more threads would oversubscribe the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Full collections would scan the million objects that importing torch and Lightning creates.


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def isolate_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AVSAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    """The directory of public eye-tracking data sets."""
    if not os.environ.get("AVSAL_DATA"):
        pytest.skip("AVSAL_DATA is not set to a directory of eye-tracking data")
    return Path(os.environ["AVSAL_DATA"])


@pytest.fixture(scope="session")
def paper():
    return load_model("paper")


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """The path of a video with 50 frames and audio."""
    from avsal_torch.media.writer import write_scene  # The tests of tensor code run without PyAV.

    path = tmp_path_factory.mktemp("clip") / "discs.mp4"
    write_scene(path, generate_two_discs(seconds=2, shape=(90, 160)))
    return path


@pytest.fixture
def avsal(capsys):
    """A function that runs the CLI in-process, and returns its exit status, its stdout and the lines of its stderr."""

    def run_cli(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out, captured.err.splitlines()

    return run_cli


@pytest.fixture(scope="session")
def gaze_directory(tmp_path_factory):
    """A data set of four clips, whose observers mostly look at the audio source."""
    from tests.synthetic_gaze import write_gaze_dataset

    return write_gaze_dataset(tmp_path_factory.mktemp("gaze_directory"))


@pytest.fixture
def workspace(gaze_directory, tmp_path, monkeypatch):
    """A working directory that contains `study` and `clip.mp4`, as the manual's examples expect."""
    shutil.copytree(gaze_directory, tmp_path / "study")
    shutil.copy(gaze_directory / "clip0.mp4", tmp_path / "clip.mp4")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    """Discard the streams and fusions that a test registers."""
    monkeypatch.setattr(registry, "_REGISTERED", {"stream": {}, "fusion": {}})
