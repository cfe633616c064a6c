"""`start` and `end` select frames without changing their maps."""

import numpy as np
import pytest

from avsal_torch import InputError, load_model, predict
from tests.images import generate_face_scene
from tests.media.encode import encode_video

SHORT_SEGMENT_OVERRIDES = ["model.streams.audio.span_s=1.2", "model.size=40"]


def assert_excerpt_matches(full_result, excerpt, start, end, tolerance):
    selected = (full_result.time >= start - 1e-6) & (full_result.time < end - 1e-6)
    np.testing.assert_array_equal(excerpt.time, full_result.time[selected])
    expected_cuts = [cut for cut in full_result.cuts if excerpt.time[0] < cut <= excerpt.time[-1]]
    np.testing.assert_array_equal(excerpt.cuts, expected_cuts)
    for name, maps in (full_result.streams | {"saliency": full_result.saliency}).items():
        actual = excerpt.streams.get(name, excerpt.saliency)
        assert maps[selected].any(), name
        np.testing.assert_allclose(actual, maps[selected], atol=tolerance * maps.max(), err_msg=name)


@pytest.mark.parametrize(
    ("preset", "fps", "gap_s"), [("paper", 25, 0), ("default", 25, 0), ("mms", 60, 0), ("mms", 25, 4)]
)
def test_excerpt_matches_full_prediction(preset, fps, gap_s, tmp_path):
    seconds = 13 if preset == "default" else 7
    video, audio = generate_face_scene(seconds, fps=fps)
    frames = video[0].movedim(1, -1).mul(255).byte().numpy()
    frames[round((seconds - 2.5) * fps) :] //= 2  # a cut
    times = np.arange(len(frames)) / fps
    waveform = np.insert(audio[0, 0].numpy(), 16000, np.zeros(16000 * gap_s))
    path = encode_video(tmp_path / "a.mp4", frames, waveform, fps=fps, times=times + gap_s * (times > 1))
    model = load_model(preset, SHORT_SEGMENT_OVERRIDES)
    full_result = predict(path, model)
    for start, end in ((seconds - 3.03 + gap_s, seconds - 2.2 + gap_s), (0, 0.5), (seconds - 0.5 + gap_s, 99)):
        assert_excerpt_matches(full_result, predict(path, model, start=start, end=end), start, end, 2e-3)
    with pytest.raises(InputError, match="no frame lies"):
        predict(path, model, start=50)


def test_excerpt_of_real_conversation_keeps_audio_map(data):
    path, model = data / "conversations" / "012.mp4", load_model("default", ["model.size=40"])
    excerpt = predict(path, model, start=4, end=8)
    assert excerpt.streams["audio"].max() > 0.5
    assert_excerpt_matches(predict(path, model), excerpt, 4, 8, 2e-3)
