"""The package's configs in a user's own Hydra application."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir, initialize_config_module

import avsal_torch
from avsal_torch.presets.composition import ConfigRequest

MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "hydra.md"


@pytest.fixture
def application_script(tmp_path):
    """The manual's last YAML and Python examples."""
    for name, language in (("app.yaml", "yaml"), ("app.py", "python")):
        (tmp_path / name).write_text(re.findall(rf"```{language}\n(.*?)```", MANUAL_PAGE.read_text("utf-8"), re.S)[-1])
    return tmp_path / "app.py"


def test_hydra_main_script_loads_model_from_package_search_path_without_warnings(application_script):
    # A new process, because in this one the defaults are already in Hydra's config store.
    command = [sys.executable, application_script, "model=mms", "model.fusion.tau_a=0.5"]
    environment = os.environ | {"PYTHONPATH": str(Path(avsal_torch.__file__).parents[1])}
    process = subprocess.run(
        command, cwd=application_script.parent, env=environment, capture_output=True, text=True, timeout=200
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout == "['spatial', 'temporal', 'audio'] 0.5 0.003\n"


@pytest.mark.filterwarnings("error")
def test_root_config_composes_from_package():
    with initialize_config_module("avsal_torch.conf", version_base="1.3"):
        config = compose("config", ["train=end_to_end"])
    assert (config.train.batch, config.train.lr, config.cache.max_gb, config.metric) == (4, 0.003, 20, "nss")


@pytest.mark.filterwarnings("error")
def test_registered_defaults_do_not_leak_into_application_group_of_same_name(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/default.yaml").write_text("momentum: 0.9")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose(overrides=["+train=default"]) == {"train": {"momentum": 0.9}}


def test_option_in_config_dir_extends_group_default(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/fast.yaml").write_text("defaults: [default, _self_]\nlr: 0.1")
    config = ConfigRequest(None, ["train=fast"], config_dir=tmp_path).compose(["train"])
    assert config == ConfigRequest(None, ["train.lr=0.1"]).compose(["train"])
