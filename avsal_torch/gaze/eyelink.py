"""Reading EyeLink `.asc` files: samples or fixations, interleaved with Data Viewer messages."""

import math
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from avsal_torch.errors import InputError
from avsal_torch.gaze.formats import EYELINK_ASC
from avsal_torch.gaze.recording import (
    USER_COLUMN_PREFIX,
    Message,
    NoRowsError,
    Recording,
    StimulusPredicate,
    find_presentations,
    join_presentations,
)
from avsal_torch.utils.table_reader import detect_encoding, read_lines

# An integer before the text is the delay in milliseconds between the event and its message.
_MESSAGE = re.compile(r"MSG\s+(?P<time>[\d.]+)\s+((?P<delay>-?\d+)\s+)?(?P<text>.*\S)")
_NUMBER = r"-?[\d.]+"
_SCREEN = re.compile(rf"(DISPLAY|GAZE)_COORDS[\s=]+({_NUMBER})[\s,]+({_NUMBER})[\s,]+({_NUMBER})[\s,]+({_NUMBER})")
_VIDEO_FRAME = re.compile(rf"!V VFRAME\s+(?P<frame>\d+)\s+(?P<left>{_NUMBER})\s+(?P<top>{_NUMBER})\s+(?P<stimulus>.+)")
_IMAGE_LOAD = re.compile(
    rf"!V IMGLOAD\s+(?P<mode>FILL|CENTER|TOP_LEFT)\s+(?P<stimulus>.+?\.\w+)"
    rf"(\s+(?P<left>{_NUMBER})\s+(?P<top>{_NUMBER})(\s+(?P<width>{_NUMBER})\s+(?P<height>{_NUMBER}))?)?$"
)
_TRIAL_VARIABLE = re.compile(r"(?:!V TRIAL_VAR|var)\s+(\S+)\s*(.*)")
# Messages that may mark the stimulus onset, the most reliable first.
_ONSETS = [re.compile(text, re.I) for text in ("(image|stimulus|video)[_ ]onset", "SYNCTIME|DISPLAY[_ ]ON", "START$")]


def read_asc(path: Path, is_stimulus: StimulusPredicate, stimulus_from_variable: bool = False) -> Recording:
    """Read the tracker's fixations or, if the file was converted without events, its samples.

    Args:
        path: The `.asc` file.
        is_stimulus: Tests whether a text names a stimulus file.
        stimulus_from_variable: Whether a trial variable names the stimulus. If so, all messages that name a file are
            ignored, except VFRAME messages.

    Returns:
        The rows that fall within a presentation.
    """
    parser = _AscParser()
    for line_number, line in enumerate(read_lines(path, detect_encoding(path)), 1):
        try:
            parser.parse_line(line)
        except (ValueError, IndexError):
            raise InputError(f"{path} line {line_number} is not valid EDF2ASC output: '{line.strip()[:60]}'") from None
    if parser.fixations:
        rows = pd.DataFrame(parser.fixations, columns=["eye", "start", "duration", "x", "y"])
        rows = rows.astype({"eye": "category"})
    else:
        rows = pd.DataFrame(np.reshape(parser.samples, (-1, 5)), columns=["start", "x", "y", "x2", "y2"])
    if rows.empty:
        raise NoRowsError(f"{path} has no fixations or samples")
    headers = dict.fromkeys(rows, "EFIX lines" if parser.fixations else "sample lines")

    screen_size = _find_screen_size(parser.messages)
    trials = [
        _find_trial_presentations(messages, screen_size, is_stimulus, stimulus_from_variable).assign(trial=str(number))
        for number, messages in enumerate(_split_into_trials(parser.messages), 1)
    ]
    presentations = pd.concat(trials, ignore_index=True)
    if presentations.empty:
        raise NoRowsError(f"{path} has no START line")
    rows = join_presentations(rows, presentations).assign(**screen_size)
    frames = [(time, int(match["frame"])) for time, text in parser.messages if (match := _VIDEO_FRAME.match(text))]
    if frames:
        rows["frame"] = _find_displayed_frames(rows, np.array(sorted(frames)))
    return Recording(path, EYELINK_ASC, "screen pixels", rows, dict.fromkeys(rows, "from the messages") | headers)


class _AscParser:
    """Accumulates the messages, fixations and samples of a file. START and END lines are stored as messages."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.fixations: list[tuple[str, float, float, float, float]] = []  # eye, start, duration, x, y
        self.samples = array("d")  # flattened rows of time, x, y, x2, y2
        self._position_indices = [1, 2, 1, 2]
        self._is_recording = False

    def parse_line(self, line: str) -> None:
        if line[:1].isdigit():
            if self._is_recording and not self.fixations:
                cells = line.split()
                self.samples.extend([float(cells[0]), *(_parse_float(cells[i]) for i in self._position_indices)])
        elif message := _MESSAGE.match(line):
            self.messages.append((float(message["time"]) - int(message["delay"] or 0), message["text"]))
        elif line.startswith("EFIX"):
            _, eye, start, _, duration, x, y, *_ = line.split()
            self.fixations.append((eye, float(start), float(duration), _parse_float(x), _parse_float(y)))
        elif line.startswith(("START", "END")):
            keyword, time, *eyes = line.split()
            self.messages.append((float(time), keyword))
            self._is_recording = keyword == "START"
            self._position_indices = [1, 2, 4, 5] if {"LEFT", "RIGHT"} <= set(eyes) else [1, 2, 1, 2]


def _parse_float(cell: str) -> float:
    return math.nan if cell == "." else float(cell)


def _find_screen_size(messages: list[Message]) -> dict[str, float]:
    match = next(filter(None, (_SCREEN.match(text) for _, text in messages)), None)
    if match is None:
        return {}
    left, top, right, bottom = (round(float(number)) for number in match.groups()[1:])
    # The bounds are inclusive, but some programs write exclusive ones. Rounding down to an even size handles both.
    return {"screen_width": (right - left + 1) // 2 * 2, "screen_height": (bottom - top + 1) // 2 * 2}


def _split_into_trials(messages: list[Message]) -> list[list[Message]]:
    """Split before each TRIALID or, in a file without any, before each START."""
    keyword = "TRIALID" if any(text.startswith("TRIALID") for _, text in messages) else "START"
    starts = [index for index, (_, text) in enumerate(messages) if text.startswith(keyword)] or [0]
    return [messages[start:end] for start, end in zip(starts, [*starts[1:], len(messages)], strict=True)]


def _find_trial_presentations(
    messages: list[Message], screen_size: dict[str, float], is_stimulus: StimulusPredicate, stimulus_from_variable: bool
) -> pd.DataFrame:
    """Use Data Viewer messages, or else any message that names a file, or else the whole trial as one presentation."""
    onsets = [time for pattern in _ONSETS for time, text in messages if pattern.match(text)][:1]
    # Programs often log a file when they load it, before displaying it, so no presentation precedes the trial onset.
    min_onset, candidates = min(onsets, default=0), [] if stimulus_from_variable else messages
    if records := _find_video_presentations(messages) or _find_image_presentations(candidates, screen_size, min_onset):
        presentations = pd.DataFrame(records)
    else:
        presentations = find_presentations(_select_free_text_messages(candidates, min_onset), is_stimulus)
    if presentations.empty:
        presentations = pd.DataFrame({"onset": onsets})
    variables = {
        USER_COLUMN_PREFIX + match[1]: match[2] for _, text in messages if (match := _TRIAL_VARIABLE.match(text))
    }
    end_times = [time for time, text in messages if text == "END"]
    return presentations.assign(offset=max(end_times, default=math.inf), **variables)


def _select_free_text_messages(messages: list[Message], min_onset: float) -> list[Message]:
    return [(max(time, min_onset), text) for time, text in messages if not text.startswith(("!", "TRIAL", "var "))]


def _find_video_presentations(messages: list[Message]) -> list[dict[str, Any]]:
    presentations: list[dict[str, Any]] = []
    previous_name, previous_frame = "", math.inf
    for time, text in messages:
        if match := _VIDEO_FRAME.match(text):
            name, frame = match["stimulus"], int(match["frame"])
            if name != previous_name or frame < previous_frame:
                presentations.append({"onset": time, "stimulus": name, **_parse_groups(match, "left", "top")})
            previous_name, previous_frame = name, frame
    return presentations


def _find_image_presentations(
    messages: list[Message], screen_size: dict[str, float], min_onset: float
) -> list[dict[str, Any]]:
    width, height = screen_size.get("screen_width", math.nan), screen_size.get("screen_height", math.nan)
    presentations = []
    for time, text in messages:
        if match := _IMAGE_LOAD.match(text):
            rectangle = _parse_groups(match, "left", "top", "width", "height")
            if match["mode"] == "FILL":
                rectangle = {"left": 0, "top": 0, "width": width, "height": height}
            elif match["mode"] == "CENTER":
                rectangle = {"left": width / 2, "top": height / 2} | rectangle | {"anchor": 0.5}
            presentations.append({"onset": max(time, min_onset), "stimulus": match["stimulus"], **rectangle})
    if len(presentations) == 1:  # Some programs write IMGLOAD only after the trial has ended.
        presentations[0]["onset"] = min_onset
    return presentations


def _parse_groups(match: re.Match[str], *names: str) -> dict[str, Any]:
    return {name: float(match[name]) for name in names if match[name]}


def _find_displayed_frames(rows: pd.DataFrame, frames: np.ndarray) -> np.ndarray:
    """Return the frame number at each row's start, or NaN. `frames` (N, 2) has the time and number of each VFRAME."""
    times, frame_numbers = frames.T
    latest = np.searchsorted(times, rows["start"], "right") - 1
    # No message marks the end of a video's last frame, so rows after its start get no frame number.
    has_successor = np.r_[np.diff(frame_numbers) > 0, False]
    return np.where(has_successor[latest] & (rows["start"] >= rows["onset"]), frame_numbers[latest], np.nan)
