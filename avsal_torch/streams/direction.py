"""The auditory map of the proto-object paper: a vertical stripe at the azimuth of the sound source."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from avsal_torch.errors import InputError
from avsal_torch.features.window import Window, get_ema_duration
from avsal_torch.ops.cepstrum import SILENCE_POWER
from avsal_torch.ops.filters import resize
from avsal_torch.ops.gaussian import MAX_SQUARED_DISTANCE, get_pixel_centres
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.sound_localization import compute_cross_spectra, estimate_direction
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.utils.devices import upload
from avsal_torch.utils.validation import Fraction, Positive, ZeroToOne, make_interval

SECTOR_COUNT = 8

_TIME_CONSTANT_S = 0.1  # of the cross-spectra's moving average
# The confidence rises from 0 to 1 over each of these ranges.
_PURITY_RANGE = (0.4, 0.75)
_STEREO_WIDTH_RANGE = (10**-3.2, 10**-2.5)  # Lossy codecs make identical channels differ slightly.
_POWER_RANGE = (SILENCE_POWER, 10 * SILENCE_POWER)
_DELAY_TOLERANCE = 0.04  # as the sine of the azimuth; a smaller time difference is taken as amplitude panning
_MIN_SAMPLES_PER_SECTOR = 20  # The stripe is rendered at this resolution or higher, then resized.
_MAX_TIME_S = 1e12  # fits in int64 as microseconds
_MAX_AZIMUTH = 89.9  # degrees; the pinhole projection diverges at 90


@dataclass(eq=False)
class DirectionStream(Stream):
    """Render a vertical stripe at the direction of the sound source (Eq. 1). Maps are in 0..1.

    Set at most one of `sector`, `azimuth` and `table`. With none, the direction is estimated from stereo audio.

    Args:
        sector: The source's direction as one of eight sectors of equal width, numbered from the left.
        azimuth: The source's direction, in degrees to the right of the camera's axis.
        table: Path of a table that gives a sector or an azimuth over time. `load_model` reads it.
        width: Width of the stripe, as a fraction of the frame width.
        reliability: Peak value of the stripe.
        alpha: Shape parameter of the stripe's Gaussian window. A larger value falls off faster.
        field_of_view: Horizontal field of view of the camera, in degrees.
        spacing_m: Distance between the two microphones, in metres.

    Example:
        >>> DirectionStream(sector=3).maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    role = "heard"
    fixed_settings = ("sector", "azimuth", "table", "field_of_view")

    sector: Annotated[int, make_interval(1, SECTOR_COUNT)] | None = None
    azimuth: Annotated[float, make_interval(-180, 180)] | None = None
    table: str | None = None
    width: Fraction = 1 / SECTOR_COUNT
    reliability: ZeroToOne = 1.0
    alpha: Positive = 2.5
    field_of_view: Annotated[float, make_interval(1, 179)] = 90.0
    spacing_m: Annotated[float, make_interval(0.005, 2)] = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = {"sector": self.sector, "azimuth": self.azimuth, "table": self.table}
        specified = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
        if len(specified) > 1:
            raise InputError(
                f"the direction stream accepts only one of sector, azimuth and table, got {', '.join(specified)}"
            )
        self.listens = not specified  # type: ignore[misc]
        if specified and self.table is None:
            self.set_directions(np.array([-_MAX_TIME_S]), self.sector, self.azimuth, np.ones(1))

    def set_directions(
        self, times: np.ndarray, sectors: ArrayLike | None, azimuths: ArrayLike | None, reliabilities: np.ndarray
    ) -> None:
        """Set the direction as a step function of time. Each row holds until the next, and NaN means silence.

        Args:
            times: (N,): each row's start time in seconds, ascending.
            sectors: (N,), from 1 to `SECTOR_COUNT`, or None to use `azimuths`.
            azimuths: (N,), in degrees.
            reliabilities: (N,), in 0..1: factors on the stripe's peak value.
        """
        if sectors is not None:
            positions = (np.array(sectors, float, ndmin=1) - 0.5) / SECTOR_COUNT
        else:
            degrees = np.array(azimuths, float, ndmin=1).clip(-_MAX_AZIMUTH, _MAX_AZIMUTH)
            positions = 0.5 + np.tan(np.radians(degrees)) / self._image_plane_width
        self.course = _DirectionTable(times, positions, reliabilities)

    @property
    def reach(self) -> Reach:
        return Reach(get_ema_duration([_TIME_CONSTANT_S]))

    def observe(self, window: Window) -> Tensor:
        """Return the source's normalized x coordinate and its confidence, as (B, T, 2)."""
        if not self.listens:
            return self.course(window.time).to(window.dtype)
        if window.sound is None or window.sound.shape[2] < 2:
            return window.valid.new_zeros(*window.valid.shape, 2, dtype=window.dtype)
        spectra, frequencies = compute_cross_spectra(window.sound[:, :, :2], window.sample_rate)
        restarts = window.is_first.expand_as(window.valid)[..., None]
        spectra = window.recent(self, spectra.flatten(2)[:, :, None], restarts, [_TIME_CONSTANT_S]).view_as(spectra)
        sine, pan, purity, stereo_width = estimate_direction(spectra, frequencies, self.spacing_m)
        delay_position = 0.5 + sine * torch.rsqrt(1.001 - sine.square()) / self._image_plane_width
        # The larger the level difference, the larger the time difference that is needed to override it.
        tolerance = _DELAY_TOLERANCE + (pan - 0.5).abs() / 2
        pan_weight = torch.exp(-(sine / tolerance).square().clamp_max(MAX_SQUARED_DISTANCE))
        position = torch.lerp(delay_position, pan, pan_weight)
        position = position.clamp(
            0.5 / SECTOR_COUNT, 1 - 0.5 / SECTOR_COUNT
        )  # An off-screen source maps to the nearest edge.
        confidence = (
            _apply_ramp(purity, *_PURITY_RANGE)
            * _apply_ramp(stereo_width, *_STEREO_WIDTH_RANGE)
            * _apply_ramp(spectra[:, :, :2].sum((2, 3)), *_POWER_RANGE)
        )
        return torch.stack([position, confidence], -1)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        position, confidence = evidence[..., :1], evidence[..., 1:]
        x = get_pixel_centres(evidence, max(shape[1], _MIN_SAMPLES_PER_SECTOR * SECTOR_COUNT))
        offset = ((x - position) / (self.width / 2)).clamp(-1, 1)
        profile = torch.exp(-0.5 * (self.alpha * offset).square()) * (offset.abs() < 1)
        row = resize((self.reliability * confidence * profile)[..., None, :], (1, shape[1]))
        return row.expand(-1, -1, *shape)

    @property
    def _image_plane_width(self) -> float:
        """The frame's width for a pinhole camera with a focal length of 1."""
        return 2 * math.tan(math.radians(self.field_of_view / 2))


class _DirectionTable(nn.Module):
    """A step function from time to (position, confidence). The confidence is 0 where the position is NaN."""

    stored_elsewhere = True  # It is rebuilt from the settings, and is not part of the weights file.
    starts: Tensor
    rows: Tensor

    def __init__(self, times: np.ndarray, positions: np.ndarray, confidences: np.ndarray) -> None:
        super().__init__()
        rows = np.c_[np.nan_to_num(positions), confidences * ~np.isnan(positions)]
        rows = np.r_[[[0, 0]], rows]  # silence, before the first start time
        self.register_buffer("starts", _to_microseconds(torch.tensor(times)))
        self.register_buffer("rows", torch.tensor(rows, dtype=torch.float32))

    def forward(self, times: Tensor) -> Tensor:
        microseconds = upload(_to_microseconds(times) + 1, self.starts.device)
        return self.rows[torch.searchsorted(self.starts, microseconds, right=True)]


def _to_microseconds(seconds: Tensor) -> Tensor:
    """Convert to int64, because float32 is too coarse for timestamps and some GPUs lack float64."""
    return (1e6 * seconds.double().clamp(-_MAX_TIME_S, _MAX_TIME_S)).round().long().contiguous()


def _apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)
