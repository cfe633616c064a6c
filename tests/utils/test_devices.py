"""Device selection on mocked machines."""

import pytest
import torch

from avsal_torch import InputError
from avsal_torch.utils.devices import resolve_device, select_device


@pytest.fixture
def mock_machine(monkeypatch):
    def configure(gpu_count=0, has_mps=False, has_driver=False, cuda_version="13.0", **environment):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr("shutil.which", lambda name: "/bin/nvidia-smi" if has_driver else None)
        for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_LOCALID"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return configure


@pytest.mark.parametrize(
    ("machine_options", "reason"),
    [
        ({}, None),
        ({"has_driver": True, "cuda_version": None}, "built without CUDA"),
        ({"has_driver": True}, "needs a driver for CUDA 13.0"),
        ({"has_driver": True, "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_command_logs_device_and_reason_for_unused_gpu(machine_options, reason, mock_machine, avsal, clip, tmp_path):
    mock_machine(**machine_options)
    status, stdout, warnings = avsal("predict", clip, "-o", tmp_path, "--model", "centre", "--save", "maps")
    assert status == 0 and stdout.startswith("Running on cpu\n")
    assert [reason in warning for warning in warnings] == [True] * bool(reason)
    with pytest.raises(InputError, match=reason or "choose from auto, cpu"):
        resolve_device("cuda")


def test_auto_skips_gpu_without_compatible_kernels(mock_machine, monkeypatch, caplog):
    def raise_cuda_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nand advice on debugging")

    mock_machine(gpu_count=1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert select_device("auto") == "cpu" and "no kernel image is available)" in caplog.text


def test_auto_selects_mps(mock_machine):
    mock_machine(has_mps=True)
    assert resolve_device("auto").type == resolve_device("mps").type == "mps"


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID"])
def test_each_process_selects_gpu_of_its_local_rank(variable, mock_machine):
    mock_machine(gpu_count=4, **{variable: "2"})
    assert (
        select_device("auto", is_multiprocess=True) == "cuda:2" and select_device("cpu", is_multiprocess=True) == "cpu"
    )
