"""Reading each eye tracker's export format."""

import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest

from avsal_torch import InputError, evaluate
from avsal_torch.gaze.dataset import load_gaze_config, open_dataset
from avsal_torch.gaze.eyelink import read_asc
from tests.gaze import tracker_exports
from tests.gaze.tracker_exports import CLIPS, SHAPE, TIMES, WRITERS, list_expected_entries, write_rows


@pytest.fixture
def directory(tmp_path):
    for clip in CLIPS:
        (tmp_path / clip).touch()
    return tmp_path


def load_gazes(directory, times=TIMES, **settings):
    stimuli = open_dataset(directory, load_gaze_config(directory) | settings)
    return {stimulus.input.path.name: stimulus.read_gaze(times, SHAPE) for stimulus in stimuli}


def list_entries(gaze):
    return sorted(zip(gaze.frame, gaze.observer, (640 * gaze.x).round(3), (360 * gaze.y).round(3), strict=True))


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_every_format_yields_identical_gaze(writer, directory, caplog):
    gazes = load_gazes(directory, **writer(directory))
    assert list(gazes) == list(CLIPS)
    for clip, gaze in gazes.items():
        assert list_entries(gaze) == list_expected_entries(clip)
        assert {name[-2:] for name in gaze.fixations["observer"]} == {"p1", "p2"}
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "writer",
    [tracker_exports.write_gazepoint, tracker_exports.write_eyelink_fixation_report, tracker_exports.write_imotions],
)
def test_missing_screen_size_raises(writer, directory):
    writer(directory)
    with pytest.raises(InputError, match=r"gaze\.screen"):
        load_gazes(directory)


def test_fixation_repeated_on_many_rows_counts_once(directory):
    for gaze in load_gazes(directory, **tracker_exports.write_gazepoint(directory)).values():
        assert +gaze.status_counts == {"used": 6}


def test_trial_variables_and_participant_metadata_become_user_columns(directory):
    tracker_exports.write_eyelink_asc(directory)
    write_rows(directory / "Participants.csv", [["Subject", "group"], ["P1", "patient"], ["P2", "control"]], ";")
    fixations = load_gazes(directory)["a.mp4"].fixations
    assert fixations[["observer", "user sound", "user group"]].drop_duplicates().to_numpy().tolist() == [
        ["p1", "on", "patient"],
        ["p2", "on", "control"],
    ]
    assert set(load_gazes(directory, condition={"group": "control"})["a.mp4"].fixations["observer"]) == {"p2"}


@pytest.mark.parametrize(
    ("message", "expected_position"),
    [
        ("FILL img/a.png", (0.25, 0.25)),
        ("CENTER img/a.png", (0, 4 / 360 - 80 / 360)),
        ("CENTER img/a.png 640 512 1280 720", (0.25, 104 / 720)),
        ("TOP_LEFT img/a.png 100 100", (220 / 640, 156 / 360)),
    ],
)
def test_asc_imgload_message_sets_image_rectangle(message, expected_position, tmp_path):
    (tmp_path / "a.png").touch()
    lines = ["MSG 1 DISPLAY_COORDS 0 0 1279 1023", "MSG 5 TRIALID 1", "START 10 LEFT", "EFIX L 20 420 400 640 512 1"]
    lines += ["EFIX L 450 700 250 320 256 1", "END 900", f"MSG 910 !V IMGLOAD {message}"]
    write_rows(tmp_path / "s1.asc", [[line] for line in lines])
    fixations = load_gazes(tmp_path, TIMES[:1])["a.png"].fixations
    assert fixations.loc[1, ["x", "y"]].tolist() == pytest.approx(expected_position)


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (["6 video_file a.mp4", "1800 SYNCTIME"], {}),
        (["20 loading a.mp4", "800 DISPLAY_ONSET_FIXCROSS", "1800 video_onset"], {}),
        (["800 SYNCTIME", "1800 play a.mp4"], {}),
        (["1800 SYNCTIME", "3100 var video a.mp4"], {}),
        (
            ["20 !V IMGLOAD CENTER cross.png", "1800 SYNCTIME", "3100 !V TRIAL_VAR film a.mp4"],
            {"columns": {"stimulus": "film"}},
        ),
    ],
)
def test_asc_video_onset_is_display_time_not_load_time(messages, settings, directory):
    lines = ["MSG 1 DISPLAY_COORDS 0 0 639 359", "MSG 5 TRIALID 1", "START 10 LEFT", "EFIX L 2200 2600 400 320 90 1"]
    write_rows(directory / "s1.asc", [[line] for line in [*lines, "END 3000", *(f"MSG {text}" for text in messages)]])
    gaze = load_gazes(directory, **settings)["a.mp4"]
    assert gaze.frame.tolist() == list(range(10, 20)) and set(gaze.y) == {0.25}


def test_generic_file_name_takes_observer_from_directory(directory):
    for observer in ("p01", "p02"):
        fixations = [["video", "start_timestamp", "duration", "start_frame_index", "norm_pos_x", "norm_pos_y"]]
        write_rows(directory / observer / "fixations.csv", [*fixations, ["a.mp4", 70.4, 400, 10, 0.5, 0.5]], ",")
        samples = [["a.mp4", 70 + frame / 25, frame, 0.2, 0.2] for frame in range(30)]
        header = ["video", "gaze_timestamp", "world_index", "norm_pos_x", "norm_pos_y"]
        write_rows(directory / observer / "gaze_positions.csv", [header, *samples], ",")
    write_rows(directory / "participants.csv", [["subject", "group"], ["P1", "patient"], ["P2", "control"]], ",")
    fixations = load_gazes(directory)["a.mp4"].fixations
    assert fixations[["observer", "user group", "x"]].to_numpy().tolist() == [
        ["p01", "patient", 0.5],
        ["p02", "control", 0.5],
    ]


def test_frame_numbers_without_times_raise(directory):
    write_rows(directory / "fixations.csv", [["stimulus", "frame", "x", "y"], ["a.mp4", 3, 100, 100]], ",")
    with pytest.raises(InputError, match="frame numbers but no times"):
        load_gazes(directory, columns={"frame": "frame"})


def test_frame_numbers_compensate_for_playback_stall(directory):
    rows = [["Video", "CURRENT_FIX_START", "CURRENT_FIX_DURATION", "CURRENT_FIX_X", "CURRENT_FIX_Y"]]
    rows[0].append("VIDEO_FRAME_INDEX_START")
    rows += [["a.mp4", 700 + 200 * i + 300 * (i >= 10), 40, 10 * i + 5, 9, 5 * i + 1] for i in range(20)]
    write_rows(directory / "report.txt", rows)
    gaze = load_gazes(directory, screen=[640, 360])["a.mp4"]
    assert np.abs(gaze.frame - 5 * np.arange(20)).max() <= 1
    with pytest.raises(InputError, match=r"23\.2 frames per second, but the file has 50"):
        load_gazes(directory, np.arange(200) / 50, screen=[640, 360])


def test_bids_event_headers_may_state_a_time_unit(directory):
    tracker_exports.write_bids(directory)
    for path in directory.glob("sub-*/beh/*_events.tsv"):
        _, *rows = (line.split("\t") for line in path.read_text().splitlines())
        rows_ms = [[1000 * float(onset), 1000 * float(duration), name] for onset, duration, name in rows]
        write_rows(path, [["Onset (ms)", "Duration", "stim_file"], *rows_ms])
    gazes = load_gazes(directory)
    assert [list_entries(gazes[clip]) for clip in CLIPS] == [list_expected_entries(clip) for clip in CLIPS]


def test_asc_samples_match_pymovements(directory):
    pymovements = pytest.importorskip("pymovements")
    tracker_exports.write_eyelink_asc_samples(directory)
    actual = read_asc(directory / "p1.asc", lambda _: False).rows
    expected = pymovements.gaze.from_asc(directory / "p1.asc").samples["pixel"].to_list()
    np.testing.assert_allclose(actual[["x", "y", "x2", "y2"]], np.array(expected, float)[:, :4])


@pytest.mark.parametrize("rate", [30, 60, 250, 2000])
@pytest.mark.parametrize("loss_value", ["", "NaN", 0, -1, 1e8, -32768])
def test_track_loss_is_detected_for_any_sample_rate_and_sentinel(rate, loss_value, directory):
    rng = np.random.default_rng(rate)
    times = (np.arange(4 * rate) + rng.uniform(-0.1, 0.1, 4 * rate)) / rate
    rows = [["a.mp4", time, *([loss_value] * 2 if 1 <= round(time, 2) < 2 else [200, 100])] for time in times]
    write_rows(directory / "fixations.csv", [["stimulus", "time", "x", "y"], *rows], ",")
    gaze = load_gazes(directory)["a.mp4"]
    assert set(gaze.frame) ^ {*range(25), *range(50, 100)} <= {24, 25, 49, 50} and np.bincount(gaze.frame).max() == 1
    assert (+gaze.status_counts).keys() == {"used", "missing"} and (gaze.x == 200 / 640).all()


def test_real_smi_study_scores_match_independent_conversion(data, tmp_path):
    for path in [*sorted((data / "words").glob("*.mp4"))[::4], data / "words/smi", data / "words/fixations.csv"]:
        (tmp_path / path.name).symlink_to(path)
    actual, expected = (
        evaluate(tmp_path, ["centre"], overrides=settings).estimates
        for settings in (["gaze.table=smi", "metrics.size=64"], ["metrics.size=64"])
    )
    for model in ("centre", "humans"):
        assert actual[model]["nss"].mean == pytest.approx(expected[model]["nss"].mean, rel=0.02)


@pytest.fixture(scope="module")
def field_cases_directory(data, tmp_path_factory):
    """One data set per irregularity that has occurred in users' exports."""
    directory, script = tmp_path_factory.mktemp("cases"), data.parent / "tools" / "field_cases.py"
    if not script.exists() or not shutil.which("ffmpeg"):
        pytest.skip("requires ffmpeg, and tools/field_cases.py in the parent directory of AVSAL_DATA")
    subprocess.run([sys.executable, script, directory], check=True)
    return directory


def test_irregular_field_exports_are_read_correctly(field_cases_directory):
    def evaluate_case(case, *overrides):
        # Positions and times do not depend on `metrics.size`, and small maps are faster.
        return evaluate(field_cases_directory / case, ["centre"], overrides=["metrics.size=32", *overrides]).by_fixation

    with pytest.raises(InputError, match=r"gaze\.units=shares"):
        evaluate_case("shares")
    assert evaluate_case("shares", "gaze.units=shares")["x"].tolist() == pytest.approx([80, 83.2, 78.4])
    assert set(evaluate_case("track_loss")["x"]) == {80} and len(evaluate_case("fast_samples")) == 50
    for case in ("sample_rows", "repeated_rows"):
        assert evaluate_case(case)[["start_s", "duration_s", "x"]].to_numpy().tolist() == [[0, 1, 20], [1, 1, 80]]
    assert evaluate_case("late_video", "gaze.screen=[160,90]")["frame"].tolist() == list(range(0, 150, 10))
    assert evaluate_case("media_pixels")["x"].tolist() == pytest.approx([400, 401, 402, 403])
    for case in ("empty_stimulus", "near_name"):
        assert evaluate_case(case).groupby("stimulus").size().to_dict() == {"a.mp4": 16}
    assert evaluate_case("odd_duration")["duration_s"].tolist() == pytest.approx([0.12] * 16)
    for case, onset, duration, y in (("mixed_units", 500, 0.3505, 54), ("nanoseconds", 17 * 10**8, 0.3, 36)):
        fixations = evaluate_case(case, f"gaze.onsets={onset}")[["start_s", "duration_s", "x", "y"]]
        np.testing.assert_allclose(fixations, [[index / 2, duration, 80, y] for index in range(4)], atol=1e-5)
