"""Reading BIDS eye tracking: one `_physio.tsv.gz` per eye, JSON sidecars, and the run's `_events.tsv`."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from avsal_torch.errors import InputError
from avsal_torch.gaze.formats import BIDS
from avsal_torch.gaze.recording import Recording, join_presentations, make_constant_column, sheet_to_dataframe
from avsal_torch.media.file_discovery import MEDIA_SUFFIXES
from avsal_torch.utils.headers import SECONDS_PER_UNIT, convert_to_seconds, match_columns
from avsal_torch.utils.table_reader import NoHeaderError, Sheet, normalize_header

PHYSIO_SUFFIX = "_physio.tsv.gz"

_SAMPLE_ROLES = {"x_coordinate": "x", "y_coordinate": "y", "timestamp": "start"}  # by name in the sidecar's Columns
_EVENT_HEADERS = {"onset": "onset", "duration": "duration", "stimulus": "stim_file"}
_PIXEL_UNITS = ("pixel", "pixels", "px")
_MAX_DIRECTORY_DEPTH = 3  # subject, session and data type


def list_physio_files(directory: Path) -> list[Path]:
    """List the physio files of a BIDS data set, or of one of its subdirectories."""
    patterns = ("sub-*" + "/*" * depth + PHYSIO_SUFFIX for depth in range(_MAX_DIRECTORY_DEPTH + 1))
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def read_physio(paths: list[Path]) -> Recording:
    """Read one run from `paths`, one per eye. Keep the samples within events that have a `stim_file`.

    Times are converted to the clock of the events file.
    """
    required = {"x_coordinate", "y_coordinate"}
    paths = [path for path in paths if required <= set(_read_sidecars(path, "physio").get("Columns", []))]
    if not paths:
        raise NoHeaderError("a _physio.tsv.gz file has no sidecar whose Columns include x_coordinate and y_coordinate")
    path, entities = paths[0], _parse_entities(paths[0])
    rows = pd.concat([_read_samples(file).assign(eye=index) for index, file in enumerate(paths)], ignore_index=True)
    display = _read_sidecars(path, "events").get("StimulusPresentation", _read_sidecars(path, "physio"))
    rows = join_presentations(_convert_to_top_left_origin(rows, display), _read_events(path))
    run = "_".join(f"{name}-{value}" for name, value in entities.items() if name not in ("sub", "recording"))
    for role, label in {"observer": f"sub-{entities.get('sub')}", "recording": run}.items():
        rows[role] = make_constant_column(label, len(rows))
    all_headers = {role: name for name, role in _SAMPLE_ROLES.items()} | _EVENT_HEADERS
    headers = {role: header for role, header in all_headers.items() if role in rows}
    return Recording(path, BIDS, "screen pixels", rows, headers | {"observer": "from the file name"})


def _read_samples(path: Path) -> pd.DataFrame:
    metadata = _read_sidecars(path, "physio")
    columns = metadata["Columns"]
    system, unit = metadata.get("SampleCoordinateSystem"), metadata.get("x_coordinate", {}).get("Units", "pixel")
    if system not in (None, "gaze-on-screen") or unit.lower() not in _PIXEL_UNITS:
        raise InputError(
            f"{path} has SampleCoordinateSystem '{system or 'n/a'}' and Units '{unit}'; "
            "only gaze-on-screen in pixels is supported"
        )
    try:
        selected = [name for name in columns if name in _SAMPLE_ROLES]
        rows = pd.read_csv(path, sep="\t", names=columns, usecols=selected, dtype=float, index_col=False)
        rows = rows.rename(columns=_SAMPLE_ROLES)
        rows["start"] = float(metadata["StartTime"]) + _compute_elapsed_seconds(rows, metadata)
    except KeyError as error:
        raise InputError(f"the sidecar of {path} is missing the key {error}") from None
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a gzip-compressed numeric table without a header: {error}") from None
    return rows


def _compute_elapsed_seconds(rows: pd.DataFrame, metadata: dict[str, Any]) -> np.ndarray:
    """Prefer timestamps with a known unit to the sampling frequency, because they reflect recording pauses."""
    unit = metadata.get("timestamp", {}).get("Units")
    if "start" in rows and unit in SECONDS_PER_UNIT:
        return (rows["start"] - rows["start"].min()).to_numpy() * SECONDS_PER_UNIT[unit]
    return np.arange(len(rows)) / float(metadata["SamplingFrequency"])


def _convert_to_top_left_origin(rows: pd.DataFrame, display: dict[str, Any]) -> pd.DataFrame:
    """Apply `ScreenOrigin` and add the screen size, if `display` has a `ScreenResolution`."""
    if not isinstance(size := display.get("ScreenResolution"), list):
        return rows
    (width, height), origin = size, display.get("ScreenOrigin", ["top", "left"])
    x = rows["x"] if "left" in origin else width - rows["x"] if "right" in origin else width / 2 + rows["x"]
    y = rows["y"] if "top" in origin else height - rows["y"] if "bottom" in origin else height / 2 - rows["y"]
    is_track_loss = (rows["x"] == 0) & (rows["y"] == 0)
    return rows.assign(x=x.mask(is_track_loss), y=y, screen_width=float(width), screen_height=float(height))


def _read_events(physio_path: Path) -> pd.DataFrame:
    def match_header(row: list[str]) -> dict[str, int]:
        indices = match_columns(_EVENT_HEADERS, list(map(normalize_header, row)))
        return indices if "onset" in indices else {}

    if not (paths := _list_inherited_files(physio_path, "events.tsv")):
        raise InputError(f"{physio_path} has no events.tsv with the stimulus onsets")
    sheet = Sheet(paths[-1], match_header, "point").read(with_extra_columns=True)
    events = sheet_to_dataframe(sheet, ["onset", "duration"])
    events = events.assign(**convert_to_seconds(sheet, events)[0])
    if "stimulus" in events:  # An audio event during a visual stimulus must not end that presentation.
        events = events[events["stimulus"].astype(str).map(_is_visual_stimulus)]
    if events.empty:
        raise InputError(f"{paths[-1]} has no event whose stim_file is an image or a video")
    duration = events.pop("duration").replace(0, np.nan) if "duration" in events else np.nan
    return events.assign(offset=events["onset"] + duration)


def _is_visual_stimulus(stim_file: str) -> bool:
    return stim_file not in ("", "n/a") and Path(stim_file).suffix.lower() in {"", *MEDIA_SUFFIXES}


def _read_sidecars(path: Path, suffix: str) -> dict[str, Any]:
    """Merge the `*_SUFFIX.json` files that apply to `path`. More specific files take precedence."""
    metadata: dict[str, Any] = {}
    for file in _list_inherited_files(path, f"{suffix}.json"):
        try:
            metadata |= json.loads(file.read_bytes())
        except (ValueError, TypeError):
            raise InputError(f"{file} is not a valid JSON object") from None
    return metadata


def _list_inherited_files(path: Path, suffix: str) -> list[Path]:
    """List the files that apply to `path` under the BIDS inheritance principle, the most general first."""
    candidates = (
        file
        for directory in reversed(path.absolute().parents[: _MAX_DIRECTORY_DEPTH + 1])
        for file in sorted(directory.glob(f"*_{suffix}"), key=lambda file: len(file.name))
    )
    entities = _parse_entities(path).items()
    return [file for file in candidates if _parse_entities(file) and _parse_entities(file).items() <= entities]


def _parse_entities(path: Path) -> dict[str, str]:
    return dict(part.split("-", 1) for part in path.name.split("_")[:-1] if "-" in part)
