import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from avsal_torch import load_model
from avsal_torch.evaluation.events import compute_event_time_courses, detect_clip_events
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.media.inputs import Input


def test_cuts_and_audio_onsets_are_detected_and_time_courses_align_to_them(tmp_path):
    for index in range(60):
        Image.new("RGB", (64, 36), "white" if 20 <= index < 45 else "black").save(tmp_path / f"{index:02}.png")
    waveform = np.zeros(38400, "f")
    waveform[16000:24000] = 0.1 * np.sin(np.arange(8000))
    wavfile.write(tmp_path / "audio.wav", 16000, np.c_[waveform, waveform])
    item = Input(tmp_path, audio=tmp_path / "audio.wav", fps=25)
    events = detect_clip_events(item, FeatureCache().get_features(load_model("centre"), item))
    assert [events.index[events[column]].tolist() for column in ("is_cut", "is_sound_onset")] == [[20, 45], [25]]
    assert events.loc[30, ["since_cut_s", "loudness_db"]].tolist() == pytest.approx([0.4, -23], abs=0.05)

    by_frame = events.assign(model="m", stimulus="s", nss=np.where(events["since_cut_s"] < 0.19, 1.0, 3.0))
    time_course = compute_event_time_courses(by_frame).query("event == 'cut'").set_index("lag_s")["nss"]
    assert time_course[[-0.08, 0, 0.16, 0.24]].tolist() == [3, 1, 1, 3]
