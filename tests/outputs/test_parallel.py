"""`avsal predict` across worker processes, and sharded across the ranks of torchrun and SLURM."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from avsal_torch import load_result, predict
from avsal_torch.utils.cluster import get_shard
from tests.output_files import list_visible_names

IMAGE_COUNT = 7
ALL_RESULTS = [f"image{index}.npz" for index in range(IMAGE_COUNT)]


def make_torchrun_environment(rank, devices, nodes):
    return {
        "TORCHELASTIC_RUN_ID": "none",
        "RANK": rank,
        "WORLD_SIZE": devices * nodes,
        "LOCAL_RANK": rank % devices,
        "LOCAL_WORLD_SIZE": devices,
        "GROUP_RANK": rank // devices,
    }


def make_sbatch_environment(task_count):
    """A batch script runs once, as task 0, however many tasks its job has requested."""
    return {"SLURM_JOB_ID": 1, "SLURM_NTASKS": task_count, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}


def make_srun_environment(rank, devices, nodes):
    return make_sbatch_environment(devices * nodes) | {
        "SLURM_STEP_NUM_TASKS": devices * nodes,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank % devices,
        "SLURM_NODEID": rank // devices,
    }


def make_srun_torchrun_environment(rank, devices, nodes):
    """srun starts one torchrun per node, whose processes all inherit that task's variables."""
    return make_srun_environment(rank // devices, 1, nodes) | make_torchrun_environment(rank, devices, nodes)


@pytest.fixture(autouse=True)
def clear_launcher_environment(monkeypatch):
    """The tests may themselves run under a launcher."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")) or name == "NODE_RANK":
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index in range(IMAGE_COUNT):
        Image.new("L", (16, 8), 30 * index).save(directory / f"image{index}.png")
    return directory


@pytest.fixture
def run_rank(avsal, image_directory):
    """A function that runs `avsal predict` on the images in this process, with a launcher's environment variables."""

    def run(environment, output_directory, devices=1, nodes=1):
        options = ["--model", "centre", "--device", "cpu", "--save", "maps", "--devices", devices, "--nodes", nodes]
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            return avsal("predict", image_directory, "-o", output_directory, "--jobs", 1, *options)

    return run


@pytest.fixture(scope="module")
def single_process_maps(gaze_directory):
    return [predict(gaze_directory / f"clip{index}.mp4", "mms").saliency for index in range(4)]


@pytest.mark.parametrize("option", ["--jobs", "--devices"])
def test_two_workers_write_each_clip_once_with_single_process_maps(
    option, gaze_directory, single_process_maps, tmp_path
):
    directory = shutil.copytree(gaze_directory, tmp_path / "clips")
    shutil.copy(directory / "clip0.mp4", directory / "clip4.mp4")
    (directory / "clip5.mp4").touch()
    options = ["--model", "mms", "--device", "cpu", "--save", "maps", option, "2"]
    process = subprocess.run(
        [sys.executable, "-m", "avsal_torch", "predict", directory, "-o", tmp_path, *options],
        env=os.environ | {"SLURM_NTASKS": "1", "SLURM_PROCID": "0"},  # A batch script must process every shard.
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 1 and process.stderr.count("the file is empty") == 1
    for index, expected in enumerate([*single_process_maps, single_process_maps[0]]):
        assert process.stdout.count(f"clip{index}.npz") == 1
        np.testing.assert_allclose(load_result(tmp_path / f"clip{index}.npz").saliency, expected, atol=1e-3)


@pytest.mark.parametrize(
    "make_environment", [make_torchrun_environment, make_srun_environment, make_srun_torchrun_environment]
)
@pytest.mark.parametrize(
    ("devices", "nodes", "expected_counts"),
    [(2, 1, [4, 3]), (1, 3, [3, 2, 2]), (2, 2, [2, 2, 2, 1]), (4, 2, [1, 1, 1, 1, 1, 1, 1, 0])],
)
def test_each_input_is_written_by_exactly_one_rank(
    make_environment, devices, nodes, expected_counts, run_rank, tmp_path
):
    names_by_rank = []
    for rank in range(devices * nodes):
        # In a shared output directory, a rank would skip as up to date what another rank has also been assigned.
        (output_directory := tmp_path / f"rank{rank}").mkdir()
        assert run_rank(make_environment(rank, devices, nodes), output_directory, devices, nodes)[0] == 0
        names_by_rank.append(list_visible_names(output_directory))
    assert sorted(name for names in names_by_rank for name in names) == ALL_RESULTS
    assert [len(names) for names in names_by_rank] == expected_counts


def test_node_ranks_fill_shared_output_directory_without_overlap(run_rank, tmp_path):
    for rank, expected_count in ((2, 2), (0, 5), (1, 7)):
        status, stdout, _ = run_rank({"NODE_RANK": rank}, tmp_path, nodes=3)
        assert status == 0 and "up to date" not in stdout and len(list_visible_names(tmp_path)) == expected_count
    assert list_visible_names(tmp_path) == ALL_RESULTS


@pytest.mark.parametrize(
    "environment",
    [{}, make_sbatch_environment(1), make_sbatch_environment(4), make_srun_environment(3, 4, 1), {"NODE_RANK": 1}],
    ids=["no_launcher", "sbatch_1_task", "sbatch_4_tasks", "independent_srun_task", "unrelated_node_rank"],
)
def test_process_without_devices_or_nodes_writes_all_inputs(environment, run_rank, tmp_path):
    assert run_rank(environment, tmp_path)[0] == 0
    assert list_visible_names(tmp_path) == ALL_RESULTS


@pytest.mark.parametrize("task_count", [1, 4])
def test_sbatch_script_gets_all_inputs_and_devices(task_count, monkeypatch):
    for name, value in make_sbatch_environment(task_count).items():
        monkeypatch.setenv(name, str(value))
    assert get_shard(devices=4)._asdict() == {"shard_index": 0, "shard_count": 1, "device_count": 4}


@pytest.mark.parametrize(
    ("environment", "nodes", "message"),
    [
        ({"SLURM_NTASKS": 2}, 2, "--ntasks-per-node=4"),
        ({"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}, 1, "--ntasks-per-node=4"),
        (make_torchrun_environment(0, 2, 1), 1, "torchrun started 2"),
        ({}, 2, "NODE_RANK from 0 to 1"),
        ({"NODE_RANK": 2}, 2, "NODE_RANK from 0 to 1"),
    ],
)
def test_launch_that_would_skip_inputs_is_rejected(environment, nodes, message, run_rank, tmp_path):
    status, _, errors = run_rank(environment, tmp_path / "out", 4, nodes)
    assert status == 2 and len(errors) == 1 and message in errors[0]


def test_sbatch_script_on_several_nodes_without_srun_is_rejected(run_rank, tmp_path):
    status, _, errors = run_rank(make_sbatch_environment(4), tmp_path / "out", devices=2, nodes=2)
    assert status == 2 and len(errors) == 1 and "srun" in errors[0]
