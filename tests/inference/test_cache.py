"""The feature cache: its keys, its invalidation and its size limit."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from avsal_torch import load_model, predict
from avsal_torch.inference import cache_keys
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.inference.jobs import FeatureExtractionJob
from avsal_torch.media.inputs import Input
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene
from tests.media.encode import encode_video

ALL_STREAMS = ["spatial", "face", "temporal", "audio"]


@pytest.fixture(scope="module")
def short_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("short_clip") / "discs.mp4"
    write_scene(path, generate_two_discs(seconds=0.2, shape=(90, 160)))
    return path


@pytest.fixture
def get_cache_misses(paper, tmp_path, monkeypatch):
    """A function that requests a clip's features from a cache, and returns the streams that had to be computed."""
    computed_streams, open_reader = [], FeatureExtractionJob.open_reader

    def record_open(self, budget):
        computed_streams.extend(self.stream_names)
        return open_reader(self, budget)

    def request_features(path, *overrides, model=paper, **options):
        computed_streams.clear()
        model = load_model("paper", overrides) if overrides else model
        FeatureCache(str(tmp_path / "cache")).get_features(model, Input(path), **options)
        return list(computed_streams)

    monkeypatch.setattr(FeatureExtractionJob, "open_reader", record_open)
    return request_features


def test_only_invalidated_streams_are_recomputed(get_cache_misses, short_clip, tmp_path, monkeypatch):
    assert get_cache_misses(short_clip) == ALL_STREAMS
    renamed_clip = shutil.copy(short_clip, tmp_path / "renamed.mp4")
    assert get_cache_misses(renamed_clip, "model.fusion.tau_s=0.9", "model.size=80") == []
    assert get_cache_misses(short_clip, "model.streams.spatial.patch=7") == ["spatial"]
    assert get_cache_misses(short_clip, shift_audio=True) == ["audio"]
    retrained = load_model("paper")
    retrained.streams["face"].tracker.cascade.onet.conv1.bias += 0.1
    assert get_cache_misses(short_clip, model=retrained) == ["face"]
    assert get_cache_misses(short_clip, "model.frame_size=100") == ALL_STREAMS
    assert get_cache_misses(short_clip, model=load_model("paper").double()) == ALL_STREAMS
    monkeypatch.setattr(cache_keys, "compute_code_key", lambda: "a later release")
    assert get_cache_misses(short_clip) == ALL_STREAMS


def test_changed_content_with_same_name_size_and_mtime_is_recomputed(get_cache_misses, short_clip, tmp_path):
    path = shutil.copy(short_clip, tmp_path / "a.mp4")
    get_cache_misses(path)
    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"x264 - core", b"x264 - CORE"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert get_cache_misses(path) == ALL_STREAMS


def test_truncated_entries_are_recomputed(get_cache_misses, short_clip, tmp_path):
    get_cache_misses(short_clip)
    for entry in (tmp_path / "cache").iterdir():
        os.truncate(entry, entry.stat().st_size // 2)
    assert get_cache_misses(short_clip) == ALL_STREAMS


@pytest.fixture(scope="module")
def noise_prediction(paper, tmp_path_factory):
    """The result of `predict` for 61 frames of noise at 60 frames per second."""
    frames = np.random.default_rng(0).integers(0, 255, (61, 18, 32, 3), np.uint8)
    return predict(encode_video(tmp_path_factory.mktemp("noise") / "a.mp4", frames, fps=60), paper)


@pytest.mark.parametrize("max_gb", [0, 0.0008, 20])
def test_concurrent_requests_match_predict_and_respect_max_gb(max_gb, paper, noise_prediction, tmp_path):
    def compute_maps(_):
        features = FeatureCache(str(tmp_path / "cache"), max_gb).get_features(paper, Input(noise_prediction.path))
        return features.compute_maps(paper, np.arange(61)).saliency

    with ThreadPoolExecutor(3) as pool:
        for maps in [*pool.map(compute_maps, range(3)), compute_maps(None)]:
            np.testing.assert_allclose(maps, noise_prediction.saliency, atol=1e-5)
    assert sum(entry.stat().st_size for entry in (tmp_path / "cache").iterdir()) <= max_gb * 1e9


def test_stream_key_depends_on_device_type(paper):
    cpu_key = cache_keys.compute_stream_key(paper, "spatial")
    model = load_model("paper")
    assert cache_keys.compute_stream_key(model, "spatial") == cpu_key
    model.anchor = model.anchor.to("meta")
    assert cache_keys.compute_stream_key(model, "spatial") != cpu_key


def test_code_key_changes_only_with_upstream_source_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_keys, "_PACKAGE", tmp_path)
    keys = []
    for name in ("ops/a.py", "brand/new/b.py", "cli/c.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
        keys.append(cache_keys.compute_code_key.__wrapped__())
    assert keys[0] != keys[1] == keys[2]


@pytest.mark.parametrize(("max_gb", "warning_count"), [(0.001, 1), (20, 0)])
def test_sweep_that_exceeds_max_gb_warns_once(max_gb, warning_count, avsal, gaze_directory, tmp_path):
    grid = ["model=mms", "model.fusion.tau_a=0.2,0.6", f"cache.max_gb={max_gb}", f"cache.dir={tmp_path / 'cache'}"]
    status, _, errors = avsal("sweep", gaze_directory, *grid, "-o", tmp_path / "out")
    assert status == 0 and ["raise cache.max_gb" in line for line in errors] == [True] * warning_count
