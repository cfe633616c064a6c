"""Converting a table's gaze positions to normalized frame coordinates."""

import numpy as np
import pandas as pd

from avsal_torch.ops.geometry import Shape
from avsal_torch.presets.schema import GazeSettings

XY = np.ndarray  # (2, N), or (2, 1) to broadcast: horizontal and vertical components

_FULL_SCALE = {"shares": 1, "percent": 100}  # by value of `gaze.units`
_MAX_NORMALIZED_SIZE = 2  # A `gaze.picture` up to this size is in normalized coordinates, not pixels.
_ASPECT_RATIO_TOLERANCE = 0.02


def convert_to_frame_coordinates(rows: pd.DataFrame, settings: GazeSettings, shape: Shape) -> XY:
    """Convert gaze positions to fractions of the frame's width and height, from its top left corner.

    Args:
        rows: N rows from `preprocess_recording`.
        settings: The `gaze.*` settings.
        shape: Frame height and width in pixels.

    Returns:
        x and y, (2, N). They are in [0, 1) inside the frame, and NaN for track loss.
    """
    normalized, frame_size = np.empty((2, len(rows))), np.array(shape[::-1], float)[:, None]
    for (space, y_upward), indices in rows.groupby(["space", "y_upward"], observed=True).indices.items():
        normalized[:, indices] = _normalize_positions(rows.iloc[indices], space, y_upward, settings, frame_size)
    return normalized


def is_display_geometry_missing(rows: pd.DataFrame, settings: GazeSettings) -> bool:
    """Return whether any row has screen coordinates while neither it nor `settings` locates the frame on the screen."""
    has_screen_position = rows["space"].isin(["screen pixels", "screen normalized"]) & rows["x"].notna()
    has_geometry = np.isfinite(_get_columns(rows, "screen_width", "left")).any(0)
    return settings.screen is None and settings.picture is None and (has_screen_position & ~has_geometry).any()


def _normalize_positions(rows: pd.DataFrame, space: str, y_upward: bool, settings: GazeSettings, frame_size: XY) -> XY:
    position = settings.scale * _get_columns(rows, "x", "y")[:: -1 if settings.swap_axes else 1]
    if space.startswith("frame"):
        screen_size, corner, displayed_size = frame_size, np.zeros((2, 1)), frame_size
    else:
        screen_size, corner, displayed_size = _resolve_display_geometry(rows, space, settings, frame_size)
    units = settings.units or ("shares" if space.endswith("normalized") else "pixels")
    x, y = position * (screen_size / _FULL_SCALE[units] if units in _FULL_SCALE else 1)
    origin = "bottom_left" if y_upward and settings.origin == "top_left" else settings.origin
    if origin == "bottom_left":
        y = screen_size[1] - y
    elif origin == "centre":
        x, y = screen_size[0] / 2 + x, screen_size[1] / 2 - y
    with np.errstate(divide="ignore", invalid="ignore"):
        normalized = (np.array([x, y]) - corner) / displayed_size
    return np.where([[axis in (settings.mirror or "")] for axis in "xy"], 1 - normalized, normalized)


def _resolve_display_geometry(
    rows: pd.DataFrame, space: str, settings: GazeSettings, frame_size: XY
) -> tuple[XY, XY, XY]:
    """Return the screen size, and the top left corner and size of the displayed frame."""
    recorded_screen_size = _get_columns(rows, "screen_width", "screen_height")
    screen_size = np.array(settings.screen, float)[:, None] if settings.screen else recorded_screen_size
    if settings.picture:
        corner, size = np.array(settings.picture, float).reshape(2, 2, 1)
        is_normalized = size.max() <= _MAX_NORMALIZED_SIZE
        # Without a screen size, assume that the frame was centred.
        inferred = np.ones((2, 1)) if space.endswith("normalized") else size + 2 * corner * space.startswith("screen")
        return inferred if is_normalized else _fill_nan(screen_size, inferred), corner, size
    screen_size = _fill_nan(screen_size, frame_size)
    scale = (screen_size / frame_size).min(0) if settings.fit == "contain" else 1
    fitted_size = screen_size if settings.fit == "stretch" else scale * frame_size
    corner, size = _get_recorded_rectangle(rows, screen_size, frame_size)
    is_recorded = np.isfinite(corner).all(0)
    corner = np.where(is_recorded, corner, (screen_size - fitted_size) / 2)
    return screen_size, corner, np.where(is_recorded, size, fitted_size)


def _get_recorded_rectangle(rows: pd.DataFrame, screen_size: XY, frame_size: XY) -> tuple[XY, XY]:
    """Return the displayed frame's corner (NaN if not recorded) and size. `anchor` is 0.5 if the centre is recorded."""
    point, (anchor,) = _get_columns(rows, "left", "top"), np.nan_to_num(_get_columns(rows, "anchor"))
    # Given only a corner, assume a centred frame if that preserves the aspect ratio, and otherwise the native size.
    centred_size = (screen_size - 2 * point).clip(1)
    scale = centred_size / frame_size
    is_centred = (anchor == 0) & (np.abs(scale[0] / scale[1] - 1) < _ASPECT_RATIO_TOLERANCE)
    size = _fill_nan(_get_columns(rows, "width", "height"), np.where(is_centred, centred_size, frame_size))
    return point - anchor * size, size


def _get_columns(rows: pd.DataFrame, *roles: str) -> np.ndarray:
    """Return the values (len(roles), N), with NaN for absent columns."""
    return rows.reindex(columns=list(roles)).to_numpy(float).T


def _fill_nan(values: np.ndarray, defaults: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), defaults, values)
