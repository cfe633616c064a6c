"""Loading gaze tables: file variants, settings and validation errors."""

import numpy as np
import pytest
from openpyxl import Workbook

from avsal_torch import InputError
from avsal_torch.gaze.dataset import load_gaze_config, open_dataset, split_stimuli

TIMES, SHAPE = np.arange(100) / 25, (720, 1280)
HEADER = ["stimulus", "observer", "start_s", "duration_s", "x", "y"]
ROWS = [
    ["012.mp4", "p1", 0.0, 0.2, 320.5, 180],
    ["012.mp4", "p1", 1.2, 0.4, 1100, 540.25],
    ["012.mp4", "p2", 3.0, 0.12, 640, 360],
    ["café.mp4", "p2", 0.4, 0.08, 10, 20],
    ["café.mp4", "p2", 2.4, 0.08, 30, 40],
]
# The frame index, x and y of every entry.
EXPECTED = {
    "012.mp4": [(frame, 320.5, 180) for frame in range(5)]
    + [(frame, 1100, 540.25) for frame in range(30, 40)]
    + [(frame, 640, 360) for frame in range(75, 78)],
    "café.mp4": [(10, 10, 20), (11, 10, 20), (60, 30, 40), (61, 30, 40)],
}


def format_table(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header, *rows])


@pytest.fixture
def directory(tmp_path):
    for name in EXPECTED:
        (tmp_path / name).touch()
    return tmp_path


def load_gazes(directory, content=None, times=TIMES, **settings):
    if content is not None:
        (directory / "fixations.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    stimuli = open_dataset(directory, load_gaze_config(directory) | settings)
    return {stimulus.name: stimulus.read_gaze(times, SHAPE) for stimulus in stimuli}


def assert_expected(gazes, expected=EXPECTED):
    assert list(gazes) == list(expected)
    for name, gaze in gazes.items():
        np.testing.assert_allclose(np.c_[gaze.frame, gaze.x * 1280, gaze.y * 720], expected[name], atol=1e-6)


def convert_to_decimal_commas(text):
    return text.replace(".", ",").replace(",mp4", ".mp4")


def convert_to_milliseconds(rows=ROWS, offset=0):
    return [
        [name, observer, round(1000 * start) + offset, round(1000 * duration), x, y]
        for name, observer, start, duration, x, y in rows
    ]


TABLE_VARIANTS = {
    "clean": format_table(),
    "semicolons": convert_to_decimal_commas(format_table(separator=";")),
    "thousands separator": convert_to_decimal_commas(format_table(separator=";")).replace("1100", "1.100"),
    "quoted commas": convert_to_decimal_commas('"' + format_table(separator='","').replace("\n", '"\n"')[:-1]),
    "tabs in UTF-16": format_table(separator="\t").encode("utf-16"),
    "Windows": format_table().replace("\n", "\r\n").encode("cp1252"),
    "byte order mark": format_table().encode("utf-8-sig"),
    "CR line endings": format_table().replace("\n", "\r"),
    "title and empty rows": "Study 3, x and y in pixels\n\n" + format_table().replace("\n", "\n,,,,,\n\n"),
    "spaces and capitals": format_table(separator=" , ").upper(),
    "comments": format_table().replace("p1", "#1").replace("\n", "\n# a note\n", 2),
    "hash in first column": format_table(
        [[f"#{observer}", name, *rest] for name, observer, *rest in ROWS], [HEADER[1], HEADER[0], *HEADER[2:]]
    ),
    "with saccades": format_table(
        [[*row, "Fixation"] for row in ROWS] + [[*ROWS[0], "Saccade"]], [*HEADER, "Eye movement type"]
    ),
    "concatenated exports": format_table(ROWS[:2]) + format_table(ROWS[2:]),
    "reversed columns": format_table([[i, *row[::-1]] for i, row in enumerate(ROWS)], ["", *HEADER[::-1]]),
    "units in the header": format_table(
        convert_to_milliseconds(), ["Video", "Participant", "Start (ms)", "Duration [ms]", "X px", "Y px"]
    ),
    "end times": format_table(
        [[name, observer, start, start + duration, x, y] for name, observer, start, duration, x, y in ROWS],
        [*HEADER[:2], "start", "end", "x", "y"],
    ),
    "stems and paths": format_table().replace("012.mp4", "12").replace("café.mp4", "C:\\clips\\café.avi"),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_yield_identical_gaze(variant, directory):
    assert_expected(load_gazes(directory, TABLE_VARIANTS[variant]))


def test_table_is_found_on_any_excel_sheet(directory):
    workbook = Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in [["Title"], [], HEADER, *ROWS]:
        sheet.append(row)
    workbook.save(directory / "gaze.xlsx")
    assert_expected(load_gazes(directory))


def test_per_stimulus_and_per_observer_tables_are_merged(directory):
    (directory / "README.txt").write_text("Recorded in 2020.")
    for name in EXPECTED:
        (directory / name).with_suffix(".csv").write_text(
            format_table([row[1:] for row in ROWS if row[0] == name], HEADER[1:])
        )
    assert_expected(load_gazes(directory))
    (directory / "observers").mkdir()
    for observer in ("p1", "p2"):
        rows = [[row[0], *row[2:]] for row in ROWS if row[1] == observer]
        (directory / "observers" / f"{observer}.tsv").write_text(
            format_table(rows, [HEADER[0], *HEADER[2:]], "\t"), "utf-8"
        )
    assert_expected(gazes := load_gazes(directory, table="observers"))
    assert gazes["012.mp4"].observer.tolist() == [0] * 15 + [1] * 3


def test_dataset_yaml_sets_columns_condition_and_onsets(directory):
    rows = [
        [name, observer, start + (5 if name == "012.mp4" else 9), duration, x, y, "On"]
        for name, observer, start, duration, x, y in ROWS
    ]
    rows += [["012.mp4", "p3", 6, 1, 5, 5, "off"]]
    (directory / "dataset.yaml").write_text(
        "gaze:\n  columns: {stimulus: film, start: t0, duration: dt, x: px, y: py}\n"
        "  condition: {sound: on}\n  onsets: {012: 5, café: 9}\n",
        "utf-8",
    )
    assert_expected(load_gazes(directory, format_table(rows, ["film", "subject", "t0", "dt", "px", "py", "Sound"])))


@pytest.mark.parametrize(
    ("settings", "convert_position"),
    [
        ({"screen": [1920, 1200]}, lambda x, y: (1.5 * x, 1.5 * y + 60)),
        ({"screen": [1920, 1200], "fit": "centre"}, lambda x, y: (x + 320, y + 240)),
        ({"screen": [640, 720], "fit": "stretch"}, lambda x, y: (x / 2, y)),
        ({"picture": [0, 0, 1, 1]}, lambda x, y: (x / 1280, y / 720)),
        ({"origin": "centre"}, lambda x, y: (x - 640, 360 - y)),
        ({"origin": "bottom_left"}, lambda x, y: (x, 720 - y)),
    ],
)
def test_screen_coordinates_are_converted_to_frame_coordinates(settings, convert_position, directory):
    assert_expected(
        load_gazes(directory, format_table([[*row[:4], *convert_position(*row[4:])] for row in ROWS]), **settings)
    )


EYELINK_REPORT = format_table(
    [
        [name, observer, start + 500, start + 500 + duration - 1, duration, x + 320, y + 180, 500]
        for name, observer, start, duration, x, y in convert_to_milliseconds()
    ]
    + [["012.mp4", "p1", 900, 999, 100, ".", ".", 500]],
    [
        "video",
        "RECORDING_SESSION_LABEL",
        *(f"CURRENT_FIX_{suffix}" for suffix in ("START", "END", "DURATION", "X", "Y")),
        "ON",
    ],
    "\t",
).encode("utf-16")


def test_eyelink_fixation_report_is_read_given_screen_and_clock(directory):
    settings = {"screen": [1920, 1080], "fit": "centre", "columns": {"onset": "ON"}}
    assert_expected(gazes := load_gazes(directory, EYELINK_REPORT, **settings))
    assert +gazes["012.mp4"].status_counts == {"used": 3, "missing": 1}
    with pytest.raises(InputError, match=r"gaze\.screen"):
        load_gazes(directory)
    with pytest.raises(InputError, match=r"gaze\.clock"):
        load_gazes(directory, times=TIMES + 2, **settings)
    assert_expected(load_gazes(directory, times=TIMES + 2, clock="first_frame", **settings))


@pytest.mark.parametrize("ticks_per_second", [1000, 1_000_000])
def test_tobii_sample_rows_collapse_to_fixations_in_either_time_unit(ticks_per_second, directory):
    header = ["Recording timestamp", "Participant name", "Recording name", "Presented Stimulus name"]
    header += ["Presented Media name", "Presented Media width", "Presented Media height"]
    header += ["Presented Media position X (DACSpx)", "Presented Media position Y (DACSpx)", "Eye movement type"]
    header += ["Gaze event duration", "Eye movement type index", "Fixation point X", "Fixation point Y"]
    rows = []
    for observer in ("p1", "p2"):
        for name, onset in (("012.mp4", 31), ("", 35), ("café.mp4", 39)):
            for sample in range(400):
                media_cells = [name[:-4], name, 640, 360, 100, 50] if name else [""] * 6
                movement = ["Saccade", 20, sample, "", ""]
                for index, (*labels, start, duration, x, y) in enumerate(ROWS):
                    if labels == [name, observer] and round(100 * start) <= sample < round(100 * (start + duration)):
                        movement = ["Fixation", round(1000 * duration), index, 100 + x / 2, 50 + y / 2]
                timestamp = round((onset + sample / 100) * ticks_per_second)
                rows.append([timestamp, observer, f"Rec {observer}", *media_cells, *movement])
                if sample == 130:  # An event row interrupts a fixation.
                    rows.append([*rows[-1][:3], *[""] * 6, *movement])
    assert_expected(gazes := load_gazes(directory, format_table(rows, header, "\t")))
    assert +gazes["012.mp4"].status_counts == {"used": 3}


def test_native_table_uses_file_clock(directory):
    rows = [[name, observer, start + 2, *rest] for name, observer, start, *rest in ROWS]
    assert_expected(load_gazes(directory, format_table(rows), TIMES + 2))


def test_sample_durations_are_computed_per_observer(directory):
    rows = [
        ["012.mp4", observer, round(i / 25 + observer / 1000, 3), 9, 9] for i in range(100) for observer in range(5)
    ]
    gaze = load_gazes(directory, format_table(rows, ["stimulus", "observer", "time", "x", "y"]))["012.mp4"]
    assert np.bincount(gaze.frame).tolist() == [5] * 100


def test_between_subjects_condition_skips_files_without_matching_rows(directory):
    (directory / "p1.csv").write_text(format_table([[*row, "sound"] for row in ROWS], [*HEADER, "group"]), "utf-8")
    (directory / "p2.csv").write_text(format_table([[*row, "mute"] for row in ROWS], [*HEADER, "group"]), "utf-8")
    (directory / "p3.csv").write_text(format_table([], [*HEADER, "group"]))
    assert_expected(load_gazes(directory, condition={"group": "sound"}))


@pytest.mark.parametrize(("header", "key"), [("Sound Level", "sound_level"), ("#", "#")])
def test_condition_key_matches_normalized_or_literal_header(header, key, directory):
    rows = [[*row, "a"] for row in ROWS] + [["012.mp4", "p3", 1, 1, 5, 5, "b"]]
    assert_expected(load_gazes(directory, format_table(rows, [*HEADER, header]), condition={key: "a"}))


def test_equal_file_names_in_different_directories_are_distinct_stimuli(tmp_path):
    (tmp_path / "fixations.csv").write_text(
        format_table([[f"{subdirectory}/a.mp4", *ROWS[0][1:]] for subdirectory in ("mute", "sound")])
    )
    for subdirectory in ("mute", "sound"):
        (tmp_path / subdirectory).mkdir()
        (tmp_path / subdirectory / "a.mp4").touch()
    assert [stimulus.input.name for stimulus in open_dataset(tmp_path)] == ["mute_a", "sound_a"]
    (tmp_path / "mute" / "a.mp4").unlink()
    with pytest.raises(InputError, match="is one missing"):
        open_dataset(tmp_path)


def test_warning_lists_unrecognised_columns(directory, caplog):
    assert_expected(load_gazes(directory, format_table(header=[HEADER[0], "Test person", *HEADER[2:]])))
    assert "no column for observer" in caplog.text and "'Test person'" in caplog.text


def test_dropped_fixations_are_counted_by_status(directory):
    extra = [["012.mp4", "p1", 1, 1, -5, 9], ["012.mp4", "p1", 1, 1, "", "NaN"], ["012.mp4", "p1", 9, 1, 5, 5]]
    assert_expected(gazes := load_gazes(directory, format_table(ROWS + extra)))
    assert gazes["012.mp4"].status_counts == {"used": 3, "off-screen": 1, "missing": 1, "on no frame": 1}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (format_table(convert_to_milliseconds()), {}, "gaze.time_unit=ms"),
        (format_table(), {"time_unit": "ms"}, "gaze.time_unit=s"),
        (
            format_table([[name, observer, start + 500, *rest] for name, observer, start, *rest in ROWS]),
            {},
            "gaze.onsets",
        ),
        (format_table([[*row[:4], row[4] + 1000, row[5]] for row in ROWS]), {}, "gaze.screen"),
        (format_table([[*row[:4], row[4] / 1280, row[5] / 720] for row in ROWS]), {}, "fractions of the frame"),
        (format_table([["012.mp4", 1, "1,200", 1, 5, 5]], separator=";"), {}, "line 2: start_s '1,200' is ambiguous"),
        (format_table().replace("1100", "11oo"), {}, "line 3: x '11oo' is not a number"),
        (format_table().replace("320.5", "320,5"), {}, "line 2 has more cells"),
        (format_table(header=[*HEADER[:4], "px", "py"]), {}, "gaze.columns.x"),
        (format_table(), {"columns": {"start": "strat_s"}}, "did you mean 'start_s'"),
        (format_table(), {"condition": {"observer": "p11"}}, "did you mean 'p1'"),
        (format_table().replace("012", "a").replace("café", "b"), {}, "such as 'a.mp4'"),
        (format_table([]), {}, "no fixations"),
    ],
)
def test_invalid_table_error_names_cause_or_setting(content, settings, message, directory):
    with pytest.raises(InputError, match=message):
        load_gazes(directory, content, **settings)


def test_split_keeps_same_footage_together(directory):
    for name in "abcd":
        (directory / f"{name}.mp4").touch()
    (directory / "fixations.csv").write_text(format_table([[name, *ROWS[0][1:]] for name in "abcd"]))
    stimuli = open_dataset(directory, load_gaze_config(directory) | {"same_footage": [["a", "c.mp4"]]})
    held_out_groups = [
        {stimulus.split_group for stimulus in split_stimuli(stimuli, 0.33, seed)[1]} for seed in range(20)
    ]
    masks = [[stimulus.split_group in groups for stimulus in stimuli] for groups in held_out_groups]
    assert all(mask[0] == mask[2] and any(mask) and not all(mask) for mask in masks)
    assert len(set(map(tuple, masks))) == 3
