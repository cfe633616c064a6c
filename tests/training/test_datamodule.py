import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer

from avsal_torch import load_model
from avsal_torch.evaluation.trials import prepare_trials
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.inference import cache as cache_module
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.media.inputs import find_inputs
from avsal_torch.training import GazeData, SaliencyModule
from avsal_torch.training.preparation import load_features

OPEN_FILE_LIMIT = 1024


@pytest.fixture
def mapping_cache(tmp_path, monkeypatch):
    """A cache that memory-maps every entry, as it does those of long videos."""
    monkeypatch.setattr(cache_module, "_MIN_MAPPED_BYTES", 0)
    return FeatureCache(str(tmp_path / "cache"))


@pytest.fixture
def limited_resource_module():
    """The `resource` module, with the soft limit on open files lowered to `OPEN_FILE_LIMIT`."""
    resource = pytest.importorskip("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILE_LIMIT, previous_limits[1]))
    yield resource
    resource.setrlimit(resource.RLIMIT_NOFILE, previous_limits)


def test_thousands_of_stimuli_train_without_raising_open_file_limit(limited_resource_module, mapping_cache, tmp_path):
    (data_directory := tmp_path / "data").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(data_directory / "image.png")
    rows = [f"image.png,{observer},{12 + 4 * observer},16" for observer in range(3)]
    (data_directory / "fixations.csv").write_text("\n".join(["stimulus,observer,x,y", *rows]))
    model = load_model("mms", [f"model.streams.{name}=null" for name in ("temporal", "audio")])
    (trial,), _ = prepare_trials(open_dataset(data_directory), model, mapping_cache)
    # For speed, the stimuli share their gaze and their cache entry. Each still maps that entry separately.
    template, stimulus_count = replace(trial.stimulus, read_gaze=lambda *_: trial.gaze, study=None), 2000
    stimuli = [replace(template, input=replace(template.input, name=str(index))) for index in range(stimulus_count)]
    data = GazeData(stimuli, cache=mapping_cache, steps=2, batch=8, holdout=0)
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(SaliencyModule(model), data)
    assert (len(data.training), trainer.global_step) == (stimulus_count, 2)
    assert limited_resource_module.getrlimit(limited_resource_module.RLIMIT_NOFILE)[0] == OPEN_FILE_LIMIT


def test_loaded_features_match_cache_and_survive_eviction(mapping_cache, clip, tmp_path):
    model, (clip_input,) = load_model("sr"), find_inputs([clip])
    expected = mapping_cache.get_features(model, clip_input).features
    features = load_features(mapping_cache, model, clip_input).features
    assert not any(isinstance(values, np.memmap) for values in features.values())
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # Windows cannot delete a mapped file.
    torch.testing.assert_close(features, expected, rtol=0, atol=0)
