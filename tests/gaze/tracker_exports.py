"""Writers that export one small study in each eye tracker's format.

Two observers watch two 640x360 clips of 4 s, scaled to the width of a 1280x1024 screen. Each writer takes the data
set's directory, and returns the `gaze.*` settings that its format requires.
"""

import gzip
import json

import numpy as np

TIMES, SHAPE, SCREEN = np.arange(100) / 25, (360, 640), [1280, 1024]
CLIPS, OBSERVERS = ("a.mp4", "b c.mp4"), ("p1", "p2")
ONSETS = {(observer, clip): 10 + 3 * i + 6 * j for i, observer in enumerate(OBSERVERS) for j, clip in enumerate(CLIPS)}


def list_fixations(observer, clip):
    """Return each fixation's start (from the clip's onset) and duration in seconds, and x and y in frame pixels."""
    offset = 40 * OBSERVERS.index(observer) + 9 * CLIPS.index(clip)
    return [(0, 0.8, 100 + offset, 80), (1.0, 1.2, 500 - offset, 200), (2.4, 1.6, 300, 250 + offset)]


def list_expected_entries(clip):
    """Return the frame index, observer index, x and y of every `Gaze` entry."""
    return sorted(
        (frame, observer_index, x, y)
        for observer_index, observer in enumerate(OBSERVERS)
        for start, duration, x, y in list_fixations(observer, clip)
        for frame in range(round(25 * start), round(25 * (start + duration)))
    )


def convert_to_screen(x, y):
    return 2 * x, 2 * y + 152


def generate_events(observer, clip):
    """Yield each fixation's ID, start on the recording clock in ms, duration in ms, and x and y in screen pixels."""
    for fixation_id, (start, duration, x, y) in enumerate(list_fixations(observer, clip), 1 + 3 * CLIPS.index(clip)):
        yield (
            fixation_id,
            round(1000 * (ONSETS[observer, clip] + start)),
            round(1000 * duration),
            *convert_to_screen(x, y),
        )


def generate_samples(observer, clip, interval_ms=4):
    """Yield the recording time in ms and the current fixation event, which is None (track loss) between fixations."""
    fixation_events, onset = list(generate_events(observer, clip)), 1000 * ONSETS[observer, clip]
    for time in range(onset, onset + 4000, interval_ms):
        yield time, next((event for event in fixation_events if event[1] <= time < event[1] + event[2]), None)


def get_eye_positions(time, event, loss_value):
    """Return x and y of both eyes, whose mean is the fixation position. The left eye is periodically untracked."""
    if event is None:
        return [loss_value] * 4
    x, y = event[3:]
    return [loss_value, loss_value, x, y] if time % 400 < 100 else [x - 6, y + 2, x + 6, y - 2]


def write_rows(path, rows, separator="\t", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), encoding)


def list_presentations():
    return [(observer, clip) for observer in OBSERVERS for clip in CLIPS]


def write_eyelink_fixation_report(directory):
    """Each video starts with a different delay in its trial, which only the frame numbers reveal."""
    rows = [["RECORDING_SESSION_LABEL", "TRIAL_INDEX", "VIDEO_NAME_START", "VIDEO_FRAME_INDEX_START"]]
    rows[0] += [f"CURRENT_FIX_{name}" for name in ("START", "DURATION", "X", "Y")]
    for trial, (observer, clip) in enumerate(list_presentations()):
        delay_ms = 1600 + 300 * trial
        rows.append([observer, trial, ".", ".", 7, 900, 640, 512])
        for start, duration, x, y in list_fixations(observer, clip):
            video = clip.replace(".mp4", ".xvd"), round(25 * start) + 1
            rows.append(
                [
                    observer,
                    trial,
                    *video,
                    delay_ms + round(1000 * start),
                    round(1000 * duration),
                    *convert_to_screen(x, y),
                ]
            )
    write_rows(directory / "report.xls", rows, encoding="utf-16")
    return {"screen": SCREEN}


def write_eyelink_sample_report(directory):
    rows = [["RECORDING_SESSION_LABEL", "TRIAL_INDEX", "film", "TRIAL_START_TIME", "TIMESTAMP"]]
    rows[0] += [f"{eye}_GAZE_{axis}" for eye in ("LEFT", "RIGHT") for axis in "XY"]
    for trial, (observer, clip) in enumerate(list_presentations()):
        labels = observer, trial, clip, 1000 * ONSETS[observer, clip]
        rows += [
            [*labels, time, *get_eye_positions(time, event, ".")] for time, event in generate_samples(observer, clip)
        ]
    write_rows(directory / "samples.txt", rows)
    return {"screen": SCREEN}


def write_eyelink_asc(directory, with_events=True):
    for observer in OBSERVERS:
        lines = ["** CONVERTED FROM x.edf", "**", "MSG\t100 DISPLAY_COORDS 0 0 1279 1023", "MSG\t200 !CAL", "  1.5 -7"]
        for clip in CLIPS:
            onset = 1000 * ONSETS[observer, clip]
            lines += [f"MSG\t{onset - 900} TRIALID {clip[0]}", f"START\t{onset - 800} \tLEFT\tRIGHT\tSAMPLES\tEVENTS"]
            lines.append("SAMPLES\tGAZE\tLEFT\tRIGHT\tRATE\t 250.00\tTRACKING\tCR\tFILTER\t2")
            for time, event in generate_samples(observer, clip):
                if (time - onset) % 40 == 0:  # The message is logged 3 ms late, and states that delay.
                    lines.append(f"MSG\t{time + 3} 3 !V VFRAME {(time - onset) // 40 + 1} 0 152 ../video/{clip}")
                cells = ["   ." if cell is None else f"{cell:7.1f}" for cell in get_eye_positions(time, event, None)]
                lines.append("\t".join([str(time), *cells[:2], "  778.0", *cells[2:], "  778.0", "....."]))
                if with_events and event and time + 4 == event[1] + event[2]:
                    lines += [
                        f"EFIX {eye}   {event[1]}\t{time}\t{event[2]}\t{event[3]}\t{event[4]}\t791" for eye in "LR"
                    ]
            lines += [f"END\t{onset + 4000} \tSAMPLES\tEVENTS", f"MSG\t{onset + 4010} !V TRIAL_VAR sound on"]
        write_rows(directory / f"{observer}.asc", [[line] for line in lines])
    return {}


def write_eyelink_asc_samples(directory):
    return write_eyelink_asc(directory, with_events=False)


def write_tobii_pro_lab(directory, with_fixations=True):
    header = ["Recording timestamp", "Participant name", "Recording name", "Presented Media name"]
    header += [f"Recording resolution {dimension}" for dimension in ("width", "height")] + [
        "Gaze point X",
        "Gaze point Y",
    ]
    fixation_header = [
        "Eye movement type",
        "Gaze event duration",
        "Eye movement type index",
        "Fixation point X",
        "Fixation point Y",
    ]
    rows = [header + fixation_header * with_fixations]
    for observer, clip in list_presentations():
        for time, event in generate_samples(observer, clip):
            movement = ["Fixation", event[2], event[0], *event[3:]] if event else ["EyesNotFound", 200, 1, "", ""]
            rows.append(
                [1000 * time, observer, f"Rec {observer}", clip, *SCREEN, *movement[3:], *movement * with_fixations]
            )
    write_rows(directory / "Project Data Export.tsv", rows)
    return {}


def write_tobii_pro_lab_samples(directory):
    return write_tobii_pro_lab(directory, with_fixations=False)


def write_tobii_studio(directory):
    rows = [
        ["ParticipantName", "MediaName", "RecordingTimestamp", "FixationIndex", "GazeEventType", "GazeEventDuration"]
    ]
    rows[0] += ["FixationPointX (MCSpx)", "FixationPointY (MCSpx)"]
    for observer, clip in list_presentations():
        for time, event in generate_samples(observer, clip):
            cells = event and [event[0], "Fixation", event[2], event[3] / 2, (event[4] - 152) / 2]
            rows.append([observer, clip, time, *(cells or ["", "Unclassified", 200, "", ""])])
    write_rows(directory / "export.tsv", rows)
    return {}


def write_smi_samples(directory):
    for observer in OBSERVERS:
        rows = [
            ["## [iView]"],
            ["## Sample Rate:", 250],
            ["## Subject:", f"{observer}    "],
            ["## Calibration Area:", *SCREEN],
        ]
        rows.append(["Time", "Type", "Trial", *(f"{eye} POR {axis} [px]" for eye in "LR" for axis in "XY"), "Aux1"])
        for clip in CLIPS:
            rows.append([10**6 * ONSETS[observer, clip], "MSG", 1, f"# Message: {clip.replace('mp4', 'avi')}"])
            for time, event in generate_samples(observer, clip):
                rows.append([1000 * time, "SMP", 1, *get_eye_positions(time, event, "0.00"), ""])
                if time % 1000 == 0:
                    rows.append([1000 * time + 5, "MSG", 1, "# Message: UE-keypress space"])
        write_rows(directory / f"{observer}-eye_data Samples.txt", rows)
    return {}


def write_smi_events(directory):
    for observer in OBSERVERS:
        rows = [["[BeGaze]"], ["Subject:", observer], [], ["Table Header for Fixations:"]]
        rows.append(["Event Type", "Trial", "Number", "Start", "End", "Duration", "Location X", "Location Y", "Plane"])
        rows += [[], ["Table Header for Saccades:"], ["Event Type", "Trial", "Number", "Start", "End", "Duration"]]
        rows[-1] += [f"{endpoint} Loc.{axis}" for endpoint in ("Start", "End") for axis in "XY"]
        for clip in CLIPS:
            rows.append(["UserEvent", 1, 1, 10**6 * ONSETS[observer, clip], f"# Message: {clip.replace('mp4', 'avi')}"])
            for fixation_id, start, duration, x, y in generate_events(observer, clip):
                times = 1000 * start, 1000 * (start + duration), 1000 * duration
                rows += [[f"Fixation {eye}", 1, fixation_id, *times, x, y, -1] for eye in "LR"]
                rows.append(["Saccade L", 1, fixation_id, times[1], times[1] + 40000, 40000, 1, 2, 3, 4])
        write_rows(directory / f"{observer}-eye_data Events.txt", rows)
    return {"screen": SCREEN}


def write_smi_samples_and_events(directory):
    return write_smi_samples(directory) | write_smi_events(directory)


def write_begaze_events(directory):
    rows = [["Trial", "Stimulus", "Participant", "Category", "Event Start Trial Time [ms]", "Event Duration [ms]"]]
    rows[0] += ["Fixation Position X [px]", "Fixation Position Y [px]"]
    for observer, clip in list_presentations():
        for start, duration, x, y in list_fixations(observer, clip):
            rows.append(
                ["Trial001", clip, observer, "Fixation", 1000 * start, 1000 * duration, *convert_to_screen(x, y)]
            )
            rows.append(["Trial001", clip, observer, "Saccade", 1000 * (start + duration), 40, "-", "-"])
    write_rows(directory / "Event Statistics - Single.txt", rows)
    return {"screen": SCREEN}


def write_begaze_raw(directory):
    rows = [["RecordingTime [ms]", "Trial", "Stimulus", "Participant"]]
    rows[0] += [f"Point of Regard {eye} {axis} [px]" for eye in ("Left", "Right") for axis in "XY"]
    for observer, clip in list_presentations():
        rows += [
            [time, clip[0], clip, observer, *get_eye_positions(time, event, 0)]
            for time, event in generate_samples(observer, clip)
        ]
    write_rows(directory / "Raw Data.txt", rows)
    return {"screen": SCREEN}


def write_gazepoint(directory):
    """Write both files. In `_all_gaze.csv`, a fixation's duration and position are final only on its last sample."""
    header = ["MEDIA_ID", "MEDIA_NAME", "CNT", "TIME(2022/06/08 14:27:04.215)", "FPOGX", "FPOGY", "FPOGS", "FPOGD"]
    for observer in OBSERVERS:
        sample_rows, fixation_rows = ([[*header, "FPOGID", "FPOGV", ""]] for _ in range(2))
        for clip in CLIPS:
            onset = 1000 * ONSETS[observer, clip]
            for time, event in generate_samples(observer, clip):
                fixation_id, start, duration, x, y = event or (sample_rows[-1][-3], time, 0, 9, 9)
                is_last = time + 4 == start + duration
                position = [(value + 20 * (not is_last)) / size for value, size in zip((x, y), SCREEN, strict=True)]
                times = (start - onset) / 1000, (time + 4 - start) / 1000
                sample_rows.append(
                    [0, clip, 0, (time - onset) / 1000, *position, *times, fixation_id, int(bool(event)), ""]
                )
                fixation_rows += sample_rows[-1:] * is_last
        write_rows(directory / f"{observer}_all_gaze.csv", sample_rows, ",")
        write_rows(directory / f"{observer}_fixations.csv", fixation_rows, ",")
    return {"screen": SCREEN}


def write_pupil_core_surfaces(directory):
    """The surface is the screen. Pupil Core exports no stimulus, observer or onset, so those columns are added."""
    rows = [["stimulus", "observer", "video onset", "gaze_timestamp", "x_norm", "y_norm", "on_surf", "confidence"]]
    for observer, clip in list_presentations():
        for time, event in generate_samples(observer, clip):
            cells = event and [event[3] / SCREEN[0], 1 - event[4] / SCREEN[1], True, 0.98]
            rows.append([clip, observer, ONSETS[observer, clip], time / 1000, *(cells or [0.3, 0.4, True, 0.2])])
    write_rows(directory / "gaze_positions_on_surface_Screen.csv", rows, ",")
    return {"screen": SCREEN}


def write_pupil_core_fixations(directory):
    rows = [["video", "subject", "id", "start_timestamp", "duration", "start_frame_index", "norm_pos_x", "norm_pos_y"]]
    for observer, clip in list_presentations():
        for fixation_id, (start, duration, x, y) in enumerate(list_fixations(observer, clip)):
            timing = 5731.25 + ONSETS[observer, clip] + start, 1000 * duration, round(25 * start)
            rows.append([clip, observer, fixation_id, *timing, x / 640, 1 - y / 360])
    write_rows(directory / "fixations.csv", rows, ",")
    return {}


def write_neon(directory):
    """Write one enrichment export per clip, and a sections.csv with the onsets and the observers."""
    epoch, sections = 1_700_000_000 * 10**9, [["section id", "recording id", "wearer name", "section start time [ns]"]]
    for clip in CLIPS:
        rows = [["section id", "recording id", "fixation id", "start timestamp [ns]", "duration [ms]"]]
        rows[0] += ["fixation detected on surface", "fixation x [normalized]", "fixation y [normalized]"]
        for observer in OBSERVERS:
            sections.append([f"s{len(sections)}", f"r-{observer}", observer, epoch + 10**9 * ONSETS[observer, clip]])
            for fixation_id, start, duration, x, y in generate_events(observer, clip):
                rows.append(
                    [*sections[-1][:2], fixation_id, epoch + 10**6 * start, duration, "True", x / 1280, y / 1024]
                )
        write_rows(directory / clip.replace(".mp4", ".csv"), rows, ",")
    write_rows(directory / "sections.csv", sections, ",")
    return {"screen": SCREEN}


def write_imotions(directory, with_fixations=True):
    header = ["Row", "Timestamp", "EventSource", "SlideEvent", "Duration", "SourceStimuliName", "EventSource"]
    header += [f"ET_Gaze{eye}{axis}" for eye in ("Left", "Right") for axis in "xy"] + ["GSR Raw"]
    header += ["Fixation Index", "Fixation X", "Fixation Y", "Fixation Duration"] * with_fixations
    for observer in OBSERVERS:
        rows = [["#INFO"], ["#Respondent Name", observer], ["#Respondent Age", 31], ["#DATA"], header]
        for clip in CLIPS:
            name, onset = clip.removesuffix(".mp4"), 1000 * ONSETS[observer, clip]
            rows += [[0, onset - 300, 1, "StartSlide", 4000, name], [0, onset, 1, "StartMedia", 4000, name]]
            for time, event in generate_samples(observer, clip):
                fixation = [event[0], *event[3:], event[2]] * with_fixations if event else []
                rows.append([0, time, "", "", "", name, 1, *get_eye_positions(time, event, -1), "", *fixation])
                rows.append([0, time + 0.5, "", "", "", name, *[""] * 5, 3.2])  # a row from another sensor
        write_rows(directory / f"00{observer[1]}_export.csv", rows, ",", "utf-8-sig")
    return {"screen": SCREEN}


def write_imotions_samples(directory):
    return write_imotions(directory, with_fixations=False)


def write_bids(directory):
    """The origin is at the bottom left, and the recording starts before time 0 of the events file."""
    presentation = {"ScreenResolution": SCREEN, "ScreenOrigin": ["bottom", "left"]}
    (directory / "task-films_events.json").write_text(json.dumps({"StimulusPresentation": presentation}))
    sidecar = {"Columns": ["timestamp", "x_coordinate", "y_coordinate", "pupil_size"], "SamplingFrequency": 250}
    (directory / "task-films_physio.json").write_text(json.dumps(sidecar | {"timestamp": {"Units": "ms"}}))
    write_rows(
        directory / "participants.tsv", [["participant_id", "group"], ["sub-p1", "patient"], ["sub-p2", "control"]]
    )
    (directory / "stimuli" / "films").mkdir(parents=True)
    for clip in CLIPS:
        (directory / clip).rename(directory / "stimuli" / "films" / clip)
    for observer in OBSERVERS:
        run = directory / f"sub-{observer}" / "beh" / f"sub-{observer}_task-films"
        event_rows = [[ONSETS[observer, clip] - 12, 4, f"films/{clip}"] for clip in CLIPS]
        event_rows.append([event_rows[0][0] + 0.5, 0.2, "sounds/beep.wav"])
        write_rows(
            run.with_name(f"{run.name}_events.tsv"), [["onset", "duration", "stim_file"], *event_rows, [0.5, 0, "n/a"]]
        )
        for eye_number, columns in ((1, slice(2)), (2, slice(2, 4))):
            eye_samples = [
                (time, *get_eye_positions(time, event, np.nan)[columns])
                for clip in CLIPS
                for time, event in generate_samples(observer, clip)
            ]
            text = "".join(f"{time}\t{x}\t{SCREEN[1] - y}\t800\n" for time, x, y in eye_samples).replace("nan", "n/a")
            stem = f"{run.name}_recording-eye{eye_number}_physio"
            run.with_name(f"{stem}.tsv.gz").write_bytes(gzip.compress(text.encode()))
            start = {"StartTime": ONSETS[observer, CLIPS[0]] - 12}
            run.with_name(f"{stem}.json").write_text(json.dumps(start))
    return {}


WRITERS = [
    *(write_eyelink_fixation_report, write_eyelink_sample_report, write_eyelink_asc, write_eyelink_asc_samples),
    *(write_tobii_pro_lab, write_tobii_pro_lab_samples, write_tobii_studio),
    *(write_smi_samples, write_smi_events, write_smi_samples_and_events, write_begaze_events, write_begaze_raw),
    *(
        write_gazepoint,
        write_pupil_core_surfaces,
        write_pupil_core_fixations,
        write_neon,
        write_imotions,
        write_imotions_samples,
        write_bids,
    ),
]
