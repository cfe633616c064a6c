"""Frame-by-frame inference: the `Live` class and `avsal live`."""

import functools
import http.server
import re
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from avsal_torch import InputError, Live, load_model, load_result
from avsal_torch.features.state import State
from avsal_torch.media.synthetic import generate_two_discs
from tests.images import generate_face_scene, measure_correlation, measure_left_fraction
from tests.media.encode import encode_video

SAMPLES_PER_FRAME = 640  # at 16 kHz and 25 frames per second


def push_frames(live, video, audio):
    return [
        live.push(frame.movedim(0, -1).numpy(), samples.numpy())
        for frame, samples in zip(video, audio.split(SAMPLES_PER_FRAME, -1), strict=True)
    ]


def count_state_bytes(live):
    return sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(live._state) if leaf is not None)


@pytest.mark.parametrize("preset", ["default", "paper", "hardware"])
def test_live_maps_are_close_to_offline_maps(preset):
    model, (video, audio) = load_model(preset), generate_face_scene(1.2)
    maps = torch.stack([output.saliency for output in push_frames(Live(model, 25), video[0], 0 * audio[0])])
    expected = model(video).saliency[0]
    assert measure_correlation(maps, expected) > 0.98  # Live keyframe results arrive 0.13 s late.
    assert measure_correlation(maps - maps.mean(0), expected - expected.mean(0)) > 0.95  # A constant map gives 0.


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_state_is_tree_of_tensors_that_another_instance_continues_from(preset):
    video, audio = generate_face_scene(1.6)
    original, restored = Live(load_model(preset), 25), Live(load_model(preset), 25)
    frame_count = 22  # The keyframe at index 20 is still being computed.
    sample_count = frame_count * SAMPLES_PER_FRAME
    push_frames(original, video[0, :frame_count], audio[0, :, :sample_count])
    assert all(isinstance(key, str) and isinstance(node, State) for key, node in original._state.items())
    assert {type(leaf) for leaf in tree_leaves(original._state)} <= {torch.Tensor, type(None)}
    restored._state = tree_map_only(torch.Tensor, torch.clone, original._state)
    for name in ("_frame_count", "_video_shape", "_audio"):
        setattr(restored, name, getattr(original, name))
    actual, expected = (
        push_frames(live, video[0, frame_count:], audio[0, :, sample_count:]) for live in (restored, original)
    )
    torch.testing.assert_close(actual, expected)


def test_audio_map_localizes_source_and_state_size_is_bounded():
    scene = generate_two_discs(0, 10.4, (45, 80))
    live = Live(load_model("default", ["model.streams.appearance=null"]), 25)
    push_frames(live, scene.video[:130], scene.waveforms[1, : 130 * SAMPLES_PER_FRAME])
    byte_count = count_state_bytes(live)
    outputs = push_frames(live, scene.video[130:], scene.waveforms[1, 130 * SAMPLES_PER_FRAME :])
    assert count_state_bytes(live) == byte_count
    assert measure_left_fraction(torch.stack([output.streams["audio"] for output in outputs])) < 0.2


def test_push_rejects_invalid_layout_and_accepts_new_frame_size():
    live = Live("mms")
    with pytest.raises(InputError, match=r"\(H, W, 3\)"):
        live.push(np.zeros((20, 30), np.uint8))
    map_shapes = [live.push(np.zeros((height, 40, 3), np.uint8)).saliency.shape for height in (20, 10)]
    assert map_shapes == [(80, 160), (40, 160)]


def test_slow_model_drops_frames_to_bound_latency(avsal, clip, tmp_path, monkeypatch):
    push = Live.push
    monkeypatch.setattr(Live, "push", lambda *arguments: time.sleep(0.15) or push(*arguments))
    status, stdout, _ = avsal("live", clip, "--model", "centre", "-o", tmp_path)
    result = load_result(next(tmp_path.glob("*.npz")))
    assert status == 0 and result.time[-1] == pytest.approx(49 / 25)
    assert len(result.time) < 20 and int(re.search(r"(\d+) frames dropped", stdout)[1]) == 50 - len(result.time)


def test_skipping_frames_above_max_fps_keeps_all_audio_samples(avsal, tmp_path, monkeypatch):
    scene, sample_counts, push = generate_two_discs(0, 1, (18, 32), fps=60), [], Live.push

    def record_push(live, frame, samples):
        sample_counts.append(samples.shape[1])
        return push(live, frame, samples)

    monkeypatch.setattr(Live, "push", record_push)
    path = encode_video(tmp_path / "a.mp4", scene.video.movedim(1, -1).numpy(), scene.waveforms[0].numpy(), fps=60)
    assert avsal("live", path, "--model", "centre")[0] == 0
    assert len(sample_counts) <= 30 and sum(sample_counts) == pytest.approx(16000 * 58 / 60, abs=2)


def test_missing_file_named_like_camera_is_reported_as_missing(avsal):
    assert "no such file" in avsal("live", "camera_2.mp4", "--model", "centre")[2][0]


def test_url_source_is_read_and_password_is_redacted(avsal, tmp_path):
    scene = generate_two_discs(0, 1, (90, 160))
    encode_video(tmp_path / "a.ts", scene.video.movedim(1, -1).numpy(), scene.waveforms[0].numpy())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://me:secret@127.0.0.1:{server.server_port}"
        status, stdout, _ = avsal("live", f"{base_url}/a.ts", "--model", "mms", "-o", tmp_path / "out")
        failure_status, _, errors = avsal("live", f"{base_url}/b.ts", "--model", "mms")
        server.shutdown()
    path = next((tmp_path / "out").glob("*.npz"))
    assert status == 0 and len(load_result(path).time) > 3
    assert failure_status and "404" in errors[-1]
    assert "secret" not in stdout + errors[-1] and b"secret" not in path.read_bytes()
