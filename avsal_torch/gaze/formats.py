"""Declarations of eye tracker export formats. A format maps column roles to headers, and defines their units.

Roles:
    Identity: `stimulus`, `observer`, `recording` and `trial`.
    Timing: `start`, `duration`, `end`, the stimulus `onset`, and the video `frame` number.
    Position: `x` and `y`, with `x2` and `y2` for a second eye, or `eye` if each eye has separate rows.
    Confidence: `valid` and `valid2`.
    Events: `movement` is the eye movement type, `fixation` a fixation ID, and `event` a presentation event.
    Display geometry: the frame's `left`, `top`, `width` and `height`, on a screen of `screen_width` by `screen_height`.
"""

from dataclasses import dataclass, field
from typing import Literal

# The reference area and the unit of positions. "unspecified" and "normalized" positions refer to the frame, unless
# the settings describe a screen.
CoordinateSpace = Literal[
    "unspecified", "normalized", "frame pixels", "frame normalized", "screen pixels", "screen normalized"
]


@dataclass(frozen=True)
class PositionHeaders:
    """Header templates for a gaze position. In `header` and `second_eye`, {} is replaced with x or y."""

    header: str
    space: CoordinateSpace = "screen pixels"
    second_eye: str = ""


@dataclass(frozen=True)
class Format:
    """An export format.

    Args:
        name: Display name.
        positions: Candidate position columns, in order of preference.
        headers: Comma-separated candidate headers for each other role, in order of preference.
        required_roles: Roles besides `x` and `y` that a table must have to match this format.
        time_unit: Unit of time columns whose header states none.
        duration_unit: Unit of `duration`, if it differs from `time_unit`.
        uses_recording_clock: Whether times are continuous over a recording. If so, the onset of a presentation
            defaults to the time of its first row.
        onset_event: Value of the `event` column that marks the onset instead.
        y_upward: Whether the origin is at the bottom left.
        first_frame_number: Number of a video's first frame.
        data_row_prefix: If gaze rows are mixed with others, a column index and the prefix of that cell in gaze rows.
        message_pattern: Regex with the groups `time` and `text`, matched against the other rows, joined by tabs.
        preamble_patterns: Regexes with the groups `observer`, `screen_width` or `screen_height`, searched for in the
            rows above the header, joined by tabs.
        stem_suffix_pattern: Regex for the text that follows the observer's name in the file's stem.
    """

    name: str
    positions: tuple[PositionHeaders, ...] = ()
    headers: dict[str, str] = field(default_factory=dict)
    required_roles: tuple[str, ...] = ()
    time_unit: str | None = None
    duration_unit: str | None = None
    uses_recording_clock: bool = False
    onset_event: str = ""
    y_upward: bool = False
    first_frame_number: int = 1
    data_row_prefix: tuple[int, str] | None = None
    message_pattern: str = ""
    preamble_patterns: tuple[str, ...] = ()
    stem_suffix_pattern: str = ""


# Headers that every format accepts, with lower priority than its own.
COMMON_HEADERS = {
    "stimulus": "stimulus, video, clip, image, file, file name, video name, image name, media, media name, "
    "stimulus name, presented media name, presented stimulus name",
    "observer": "observer, participant, subject, viewer, participant id, subject id, observer id, "
    "recording session label, participant name, respondent name, recording name",
    "onset": "stimulus onset, video onset",
    "trial": "trial, trial index, trial number, trial id",
    "eye": "eye, eye l/r",
}

_EYELINK_FIXATIONS = Format(
    "EyeLink Data Viewer fixation report",
    (PositionHeaders("current fix {}"),),
    {
        "stimulus": f"{COMMON_HEADERS['stimulus']}, video name start, video name end",
        "start": "current fix start",
        "duration": "current fix duration",
        "end": "current fix end",
        "frame": "video frame index start",
    },
    time_unit="ms",
)
_EYELINK_SAMPLES = Format(
    "EyeLink Data Viewer sample report",
    (
        PositionHeaders("left gaze {}", second_eye="right gaze {}"),
        PositionHeaders("right gaze {}"),
        PositionHeaders("average gaze {}"),
    ),
    {
        "recording": "recording session label",
        "start": "timestamp",
        "onset": "stimulus onset, video onset, trial start time",
        "frame": "video frame index",
    },
    required_roles=("start", "recording"),
    time_unit="ms",
    uses_recording_clock=True,
)

_TOBII_HEADERS = {
    "start": "recording timestamp",
    "recording": "recording name",
    "left": "presented media position x, media pos x adcspx",
    "top": "presented media position y, media pos y adcspx",
    "width": "presented media width, media width",
    "height": "presented media height, media height",
    "screen_width": "recording resolution width",
    "screen_height": "recording resolution height",
}
_TOBII_FIXATIONS = Format(
    "Tobii Pro Lab or Studio fixations",
    (
        PositionHeaders("fixation point {} mcsnorm", "frame normalized"),
        PositionHeaders("fixation point {} mcspx", "frame pixels"),
        PositionHeaders("fixation point {}"),
    ),
    _TOBII_HEADERS
    | {
        "duration": "gaze event duration, eye movement event duration",
        "movement": "eye movement type, gaze event type",
        "fixation": "eye movement type index, fixation index",
    },
    duration_unit="ms",
    uses_recording_clock=True,
)
_TOBII_SAMPLES = Format(
    "Tobii Pro Lab or Studio samples",
    (
        PositionHeaders("gaze point {} mcsnorm", "frame normalized"),
        PositionHeaders("gaze point {} mcspx", "frame pixels"),
        PositionHeaders("gaze point {}"),
        PositionHeaders("gaze point left {}", second_eye="gaze point right {}"),
    ),
    _TOBII_HEADERS,
    required_roles=("start",),
    uses_recording_clock=True,
)

_SMI_PREAMBLE_PATTERNS = (
    r"Subject:\t(?P<observer>[^\t\n]+)",
    r"Calibration Area:\t(?P<screen_width>\d+)\t(?P<screen_height>\d+)",
)
_SMI_SAMPLES = Format(
    "SMI samples",
    (PositionHeaders("b por {}"), PositionHeaders("l por {}", second_eye="r por {}"), PositionHeaders("r por {}")),
    {"start": "time"},
    time_unit="us",
    uses_recording_clock=True,
    data_row_prefix=(1, "SMP"),
    message_pattern=r"(?P<time>\d+)\tMSG\t\d+\t(# Message:)?(?P<text>[^\t]*)",
    preamble_patterns=_SMI_PREAMBLE_PATTERNS,
    stem_suffix_pattern=r"[ _]Samples",
)
_SMI_EVENTS = Format(
    "SMI events",
    (PositionHeaders("location {}"),),
    {"start": "start", "duration": "duration", "eye": "event type"},
    required_roles=("eye", "start"),
    time_unit="us",
    uses_recording_clock=True,
    data_row_prefix=(0, "Fixation"),
    message_pattern=r"UserEvent\t\d+\t\d+\t(?P<time>\d+)\t(# Message:)?(?P<text>[^\t]*)",
    preamble_patterns=_SMI_PREAMBLE_PATTERNS,
    stem_suffix_pattern=r"[ _]Events",
)
_BEGAZE_EVENTS = Format(
    "SMI BeGaze event statistics",
    (PositionHeaders("fixation position {}"), PositionHeaders("visual intake position {}")),
    {"start": "event start trial time", "duration": "event duration", "end": "event end trial time"},
    required_roles=("start",),
)
_BEGAZE_SAMPLES = Format(
    "SMI BeGaze raw data",
    (
        PositionHeaders("point of regard binocular {}"),
        PositionHeaders("point of regard left {}", second_eye="point of regard right {}"),
        PositionHeaders("point of regard right {}"),
    ),
    {"start": "recording time"},
    uses_recording_clock=True,
)

# Every sample of a fixation updates that fixation's duration and position.
_GAZEPOINT = Format(
    "Gazepoint Analysis",
    (PositionHeaders("fpog{}", "screen normalized"),),
    {"start": "fpogs", "duration": "fpogd", "fixation": "fpogid", "valid": "fpogv"},
    time_unit="s",
    stem_suffix_pattern=r"_(all_gaze|fixations)",
)

_PUPIL_CORE_FIXATIONS = Format(
    "Pupil Core fixations",
    (PositionHeaders("norm pos {}", "normalized"),),
    {"start": "start timestamp", "duration": "duration", "fixation": "fixation id, id", "frame": "start frame index"},
    required_roles=("start", "duration"),
    time_unit="s",
    duration_unit="ms",
    y_upward=True,
    first_frame_number=0,
)
_PUPIL_CORE_SAMPLES = Format(
    "Pupil Core gaze",
    (PositionHeaders("norm pos {}", "normalized"),),
    {"start": "gaze timestamp", "valid": "confidence", "frame": "world index"},
    required_roles=("start",),
    time_unit="s",
    y_upward=True,
    first_frame_number=0,
)
# No `frame` role: the file's frame indices refer to the scene camera, not to the video on the surface.
_PUPIL_CORE_SURFACE = Format(
    "Pupil Core gaze on a surface",
    (PositionHeaders("{} norm", "normalized"),),
    {"start": "gaze timestamp", "valid": "confidence"},
    required_roles=("start",),
    time_unit="s",
    y_upward=True,
)

_NEON_HEADERS = {"observer": "recording id", "trial": "section id"}
_NEON_FIXATIONS = Format(
    "Pupil Cloud (Neon) fixations",
    (PositionHeaders("fixation {} normalized", "normalized"), PositionHeaders("fixation {} px", "frame pixels")),
    _NEON_HEADERS | {"start": "start timestamp ns", "duration": "duration ms", "end": "end timestamp ns"},
    required_roles=("start",),
)
_NEON_SAMPLES = Format(
    "Pupil Cloud (Neon) gaze",
    (
        PositionHeaders("gaze position on surface {} normalized", "normalized"),
        PositionHeaders("gaze position in reference image {} px", "frame pixels"),
        PositionHeaders("gaze {} px", "frame pixels"),
    ),
    _NEON_HEADERS | {"start": "timestamp ns", "valid": "worn"},
    required_roles=("start",),
)

_IMOTIONS_HEADERS = {"stimulus": "source stimuli name, stimulus name", "start": "timestamp", "event": "slide event"}
_IMOTIONS_PREAMBLE_PATTERNS = (r"#Respondent Name\t(?P<observer>[^\t\n]+)",)
_IMOTIONS_FIXATIONS = Format(
    "iMotions fixations",
    (PositionHeaders("fixation {}"),),
    _IMOTIONS_HEADERS | {"duration": "fixation duration", "fixation": "fixation index"},
    required_roles=("start", "event", "fixation"),
    time_unit="ms",
    uses_recording_clock=True,
    onset_event="StartMedia",
    preamble_patterns=_IMOTIONS_PREAMBLE_PATTERNS,
)
_IMOTIONS_SAMPLES = Format(
    "iMotions samples",
    (PositionHeaders("et gaze left{}", second_eye="et gaze right{}"), PositionHeaders("gaze {}")),
    _IMOTIONS_HEADERS,
    required_roles=("start", "event"),
    time_unit="ms",
    uses_recording_clock=True,
    onset_event="StartMedia",
    preamble_patterns=_IMOTIONS_PREAMBLE_PATTERNS,
)

# This package's native table, and any table with generic headers.
PLAIN = Format(
    "plain table",
    (
        *(PositionHeaders(header, "unspecified") for header in ("{}", "fixation {}", "fix {}", "gaze {}")),
        *(
            PositionHeaders(header.replace("EYE", "left"), "unspecified", header.replace("EYE", "right"))
            for header in ("EYE {}", "{} EYE", "EYE gaze {}", "gaze EYE {}", "gaze {} EYE")
        ),
    ),
    {
        "start": "start, start time, fixation start, fix start, recording timestamp, time, timestamp",
        "duration": "duration, fixation duration, fix duration, fix dur, dur, gaze event duration",
        "end": "end, end time, fixation end, fix end",
        "movement": "eye movement type",
        "fixation": "fixation index, fixation id, fix index",
        "valid": "valid",
    },
)

# The first match wins, so each tracker's fixation format precedes its sample format.
FORMATS = (
    _EYELINK_FIXATIONS,
    _EYELINK_SAMPLES,
    _TOBII_FIXATIONS,
    _TOBII_SAMPLES,
    _SMI_SAMPLES,
    _SMI_EVENTS,
    _BEGAZE_EVENTS,
    _BEGAZE_SAMPLES,
    _GAZEPOINT,
    _PUPIL_CORE_FIXATIONS,
    _PUPIL_CORE_SAMPLES,
    _PUPIL_CORE_SURFACE,
    _NEON_FIXATIONS,
    _NEON_SAMPLES,
    _IMOTIONS_FIXATIONS,
    _IMOTIONS_SAMPLES,
    PLAIN,
)

# These formats have no header row, and are read by eyelink.py and bids.py.
EYELINK_ASC = Format("EyeLink ASC", time_unit="ms")
BIDS = Format("BIDS eye tracking", time_unit="s")
