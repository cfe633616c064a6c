"""Rerunning `avsal predict`: finished inputs are skipped, and changed ones are recomputed."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.output_files import list_visible_names

PREDICT = ["predict", "--model", "mms", "--device", "cpu"]


@pytest.fixture
def input_directory(gaze_directory, tmp_path):
    """Five clips."""
    directory = shutil.copytree(gaze_directory, tmp_path / "clips")
    shutil.copy(directory / "clip0.mp4", directory / "clip4.mp4")
    return directory


def is_writing_after_two_results(output_directory):
    with suppress(FileNotFoundError):  # A staging directory may be removed during the search.
        result_count = len(list(output_directory.glob("*.npz")))
        return result_count >= 2 and any(output_directory.glob(".avsal/*/new/*.overlay.mp4"))


def test_killed_batch_resumes_at_first_unfinished_input(avsal, input_directory, tmp_path):
    output_directory = tmp_path / "out"
    arguments = [*PREDICT, input_directory, "-o", output_directory]
    with subprocess.Popen([sys.executable, "-m", "avsal_torch", *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not is_writing_after_two_results(output_directory):
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    finished_count = len(list(output_directory.glob("clip*.npz")))
    status, stdout, _ = avsal(*arguments)
    assert status == 0 and 2 <= stdout.count("up to date") == finished_count < 5
    assert not list(output_directory.glob(".avsal/*.draft"))
    expected_names = [f"clip{index}{suffix}" for index in range(5) for suffix in (".npz", ".overlay.mp4")]
    assert list_visible_names(output_directory) == expected_names


def test_changed_settings_outputs_or_input_trigger_recomputation(avsal, input_directory, tmp_path):
    def is_recomputed(*arguments):
        return "up to date" not in avsal(*PREDICT, input_directory / "clip0.mp4", "-o", tmp_path, *arguments)[1]

    assert is_recomputed() and not is_recomputed()
    assert is_recomputed("--set", "model.fusion.tau_a=0.5") and is_recomputed()
    assert is_recomputed("--save", "overlay", "--end", "1") and is_recomputed()
    (tmp_path / "clip0.overlay.mp4").unlink()
    assert is_recomputed()
    shutil.copy(input_directory / "clip1.mp4", input_directory / "clip0.mp4")
    assert is_recomputed() and not is_recomputed()


def test_changed_input_with_same_size_and_mtime_is_recomputed(avsal, input_directory, tmp_path):
    path = input_directory / "clip0.mp4"
    arguments = [*PREDICT, path, "-o", tmp_path, "--save", "maps"]
    assert ["up to date" in avsal(*arguments)[1] for _ in range(2)] == [False, True]
    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"x264 - core", b"x264 - CORE"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "up to date" not in avsal(*arguments)[1]


def test_rerun_on_real_clip_skips_it_and_repeats_warnings(avsal, data, tmp_path):
    arguments = ["predict", data / "conversations" / "071.mp4", "-o", tmp_path]
    (status, stdout, warnings), (rerun_status, rerun_stdout, rerun_warnings) = avsal(*arguments), avsal(*arguments)
    assert (status, rerun_status) == (0, 0) and "up to date" not in stdout and "up to date" in rerun_stdout
    assert warnings == rerun_warnings and "using the visual streams alone" in warnings[0]
