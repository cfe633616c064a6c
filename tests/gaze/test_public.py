"""Loading generated data in the layouts of public data sets. Each stimulus has one fixation, at (X, Y) in frame 3.

Each layout writer returns the names of its two stimuli, and the settings that select only the second.
"""

import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat, wavfile

from avsal_torch import InputError, evaluate
from avsal_torch.gaze.dataset import load_gaze_config, open_dataset

X, Y = 0.75, 0.25


def make_fixation_map(frame):
    fixation_map = np.zeros((48, 64), np.uint8)
    fixation_map[12, 48] = frame == 3
    return fixation_map


def ensure_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_stavis(root, clip, name="AVAD"):
    for stem in ("one", "two"):
        for frame in range(5):
            Image.effect_noise((34, 26), 40).save(
                ensure_parent(root / f"video_frames/{name}/{stem}/img_{frame + 1:05}.jpg")
            )
            savemat(
                ensure_parent(root / f"annotations/{name}/{stem}/fixMap_{frame + 1:05}.mat"),
                {"eyeMap": make_fixation_map(frame)},
            )
        wavfile.write(
            ensure_parent(root / f"video_audio/{name}/{stem}/{stem}.wav"), 22050, np.arange(4410, dtype=np.int16)
        )
    ensure_parent(root / f"fold_lists/{name}_list_train_1_fps.txt").write_text("one 5 25\n")
    ensure_parent(root / f"fold_lists/{name}_list_test_1_fps.txt").write_text("two 5 29.97\n")
    return ["one", "two"], {"split": "test", "fold": 1}


def write_dhf1k(root, clip):
    for number in (1, 601):
        shutil.copy(clip, ensure_parent(root / f"video/{number:03}.AVI"))
        for frame in range(5):
            Image.fromarray(255 * make_fixation_map(frame)).save(
                ensure_parent(root / f"annotation/{number:04}/fixation/{frame + 1:04}.png")
            )
    return ["001.AVI", "601.AVI"], {"split": "validation"}


def write_avimos(root, clip):
    for name in ("0001", "0002"):
        for subdirectory in ("Videos", "Saliency"):
            shutil.copy(clip, ensure_parent(root / subdirectory / f"{name}.mp4"))
        ensure_parent(root / "Fixations" / name / "fixations.json").write_text(json.dumps([[], [], [], [[22, 120]]]))
    (root / "TrainTestSplit.json").write_text(json.dumps({"train": ["0001"], "public_test": ["0002.mp4"]}))
    return ["0001.mp4", "0002.mp4"], {"split": "test"}


def write_coutrot(root, clip):
    trajectories = np.full((2, 50, 2), np.nan)
    trajectories[:, 3, 1] = 160 * X, 90 * Y
    for number in (2, 10):
        shutil.copy(clip, ensure_parent(root / "stimuli" / f"clip_{number}.avi"))
    conditions = {
        "OriginalSounds": {f"clip_{n}": {"data": trajectories} for n in (2, 10)},
        "Muted": {"clip_10": {"data": trajectories}},
    }
    savemat(root / "coutrot_database1.mat", {"Coutrot_Database1": conditions})
    return ["clip_2.avi", "clip_10.avi"], {"dataset": "Muted"}


@pytest.mark.parametrize("write_layout", [write_stavis, write_dhf1k, write_avimos, write_coutrot])
def test_layout_is_detected_and_scored(write_layout, clip, tmp_path):
    names, subset_settings = write_layout(tmp_path, clip)
    stimuli = open_dataset(tmp_path)
    assert [stimulus.name for stimulus in stimuli] == names
    gaze = stimuli[0].read_gaze(np.arange(5) / 25, (90, 160))
    np.testing.assert_allclose(np.c_[gaze.frame, gaze.x, gaze.y], [[3, X, Y]], atol=0.011)
    assert [
        stimulus.name for stimulus in open_dataset(tmp_path, load_gaze_config(tmp_path) | subset_settings)
    ] == names[1:]
    with pytest.raises(InputError, match=r"gaze\.condition does not apply"):
        open_dataset(tmp_path, load_gaze_config(tmp_path) | {"condition": {"sound": "on"}})
    scores = evaluate(tmp_path, ["mms"]).by_model["mms"]
    assert [score.frames for score in scores] == [1, 1] and np.isfinite(scores[0].values["nss"])


def test_stavis_with_several_datasets_requires_dataset_setting(clip, tmp_path):
    for name in ("AVAD", "DIEM"):
        write_stavis(tmp_path, clip, name)
    with pytest.raises(InputError, match="AVAD, DIEM"):
        open_dataset(tmp_path)
    media_input = open_dataset(tmp_path, load_gaze_config(tmp_path) | {"dataset": "DIEM"})[1].input
    assert (media_input.fps, media_input.audio) == (29.97, tmp_path / "video_audio/DIEM/two/two.wav")


def test_stavis_split_with_several_folds_requires_fold_setting(clip, tmp_path):
    write_stavis(tmp_path, clip)
    (tmp_path / "fold_lists/AVAD_list_train_2_fps.txt").write_text("two 5 29.97\n")
    (tmp_path / "fold_lists/AVAD_list_test_2_fps.txt").write_text("one 5 25\n")
    with pytest.raises(InputError, match=r"2 folds.*gaze\.fold"):
        open_dataset(tmp_path, {"split": "test"})
    splits = [open_dataset(tmp_path, {"split": split, "fold": 2}) for split in ("train", "test")]
    names = [[stimulus.name for stimulus in stimuli] for stimuli in splits]
    assert names == [["two"], ["one"]] and len(open_dataset(tmp_path)) == 2


@pytest.mark.parametrize("write_layout", [write_stavis, write_avimos])
def test_supplied_densities_and_frame_counts_are_used(write_layout, clip, tmp_path):
    write_layout(tmp_path, clip)
    y, x = np.mgrid[:90, :160]
    density = np.exp(-((x - 60) ** 2 + (y - 40) ** 2) / 900)  # far from the fixation
    if write_layout is write_stavis:
        (tmp_path / "fold_lists/AVAD_list_test_1_fps.txt").write_text("two 3 25\n")  # ends before frame 3
        for frame in range(5):
            Image.fromarray(np.uint8(255 * density * (frame == 3))).save(
                ensure_parent(tmp_path / f"annotations/AVAD/one/maps/eyeMap_{frame + 1:05}.jpg"), quality=98
            )
    else:
        (tmp_path / "Videos/0002.mp4").unlink()
        with av.open(tmp_path / "Saliency/0001.mp4", "w") as container:
            stream = container.add_stream("libx264", 25, {"crf": "4"}, width=160, height=90, pix_fmt="yuv420p10le")
            for frame in range(5):
                container.mux(
                    stream.encode(av.VideoFrame.from_ndarray(np.uint16(65535 * density * (frame == 3)), "gray16le"))
                )
            container.mux(stream.encode())
    (tmp_path / "maps").mkdir()
    for name, frame_count in (("one", 5), ("two", 5), ("0001", 50)):
        np.save(tmp_path / "maps" / name, np.repeat(density[None], frame_count, 0))
    (score,) = evaluate(tmp_path, [], [tmp_path / "maps"]).by_model["maps"]
    assert [score.values[name] for name in ("cc", "sim", "kl")] == pytest.approx([1, 1, 0], abs=0.03)
