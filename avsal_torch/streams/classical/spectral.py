"""Frequency-domain models, which whiten the amplitude spectrum and preserve the phase."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_grayscale
from kornia.filters import box_blur, gaussian_blur2d
from torch import Tensor

from avsal_torch.features.window import THUMBNAIL_SIDE, Window
from avsal_torch.ops.early_vision import compute_colour_opponency
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.gaussian import render_log_centre_gaussian
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.ops.histogram import compute_surprisal
from avsal_torch.ops.normalization import SPATIAL_DIMS, normalize_min_max, normalize_to_density
from avsal_torch.ops.resampling import seconds_to_frames
from avsal_torch.streams.base import Reach, ScaledStream

_FFT_SIDE = 64  # pixels, for the spectral residual and the phase spectrum
_LAG_S = 0.12  # between the two frames of the motion channel
_AMPLITUDE_FLOOR = 0.01  # keeps whitening from amplifying frequencies that contain only noise
_PHASE_BLUR_SIGMA = 2.0  # sigma, in pixels

_SCALE_SPACE_SIDE, _CANDIDATE_SIDE = 128, 64
_SCALE_COUNT = 8
_ENTROPY_SIGMA, _OUTPUT_SIGMA, _CENTRE_SIGMA = 0.01, 0.05, 0.25  # fractions of the side
_GRAY_LEVELS = 256


@dataclass(eq=False)
class SpectralResidualStream(ScaledStream):
    """Compute the spectral residual (SR; Hou and Zhang, 2007), with OpenCV's sizes and filters.

    Example:
        >>> SpectralResidualStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    noise_floor = 2e-4

    def observe(self, window: Window) -> Tensor:
        gray = rgb_to_grayscale(window.to_float(window.video)).flatten(0, 1)
        spectrum = torch.fft.fft2(F.interpolate(255 * gray, (_FFT_SIDE, _FFT_SIDE), mode="bilinear"))
        log_amplitude = torch.log1p(_compute_power(spectrum).add(1e-12).sqrt())
        # The residual's exponential is the amplitude divided by its local geometric mean.
        whitened = spectrum * torch.exp(-box_blur(log_amplitude, 3))
        magnitude = _compute_power(torch.fft.ifft2(whitened)).add(1e-12).sqrt()
        return gaussian_blur2d(magnitude, 5, (8.0, 8.0)).square().view(*window.valid.shape, _FFT_SIDE, _FFT_SIDE)


@dataclass(eq=False)
class PhaseStream(ScaledStream):
    """Compute PQFT (Guo, Ma and Zhang, 2008): the quaternion phase spectrum of motion, color and intensity.

    Example:
        >>> PhaseStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    @property
    def reach(self) -> Reach:
        return Reach(_LAG_S)

    def observe(self, window: Window) -> Tensor:
        intensity = window.intensity(_FFT_SIDE)
        motion = (intensity - window.delayed(self, intensity, seconds_to_frames(_LAG_S, window.fps))).abs()
        red_green, blue_yellow = compute_colour_opponency(window.frames(_FFT_SIDE)).unbind(2)
        spectrum, amplitude = _compute_quaternion_fft(motion, red_green, blue_yellow, intensity)
        return blur(_reconstruct_power(spectrum, 1 / (amplitude + _AMPLITUDE_FLOOR)), _PHASE_BLUR_SIGMA)


@dataclass(eq=False)
class ScaleSpaceStream(ScaledStream):
    """Compute HFT (Li, Levine, An, Xu and He, 2013): the amplitude spectrum smoothed at the minimum-entropy scale.

    Example:
        >>> ScaleSpaceStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    noise_floor = 0.01

    def observe(self, window: Window) -> Tensor:
        frames = resize(window.frames(THUMBNAIL_SIDE), (_SCALE_SPACE_SIDE, _SCALE_SPACE_SIDE))
        # The model takes the logarithm of a unitary transform of 8-bit values.
        frames = frames * (255 / _SCALE_SPACE_SIDE)
        colors = (0.25 * compute_colour_opponency(frames)).unbind(2)
        spectrum, amplitude = _compute_quaternion_fft(torch.zeros_like(colors[0]), 0.5 * frames.mean(2), *colors)
        centred = torch.fft.fftshift(amplitude.log1p(), SPATIAL_DIMS)
        candidates = []
        for scale in range(_SCALE_COUNT):
            smoothed = torch.fft.ifftshift(blur(centred, 0.5 * 2**scale, zero_padding=True), SPATIAL_DIMS).expm1()
            power = _reconstruct_power(spectrum, smoothed / amplitude)
            candidates.append(blur(power, _ENTROPY_SIGMA * _SCALE_SPACE_SIDE, (_CANDIDATE_SIDE, _CANDIDATE_SIDE)))
        maps = normalize_min_max(torch.stack(candidates, 2), 1e-12)
        entropy = compute_surprisal(((_GRAY_LEVELS - 1) * maps.detach()).round(), _GRAY_LEVELS).mean(SPATIAL_DIMS)
        # Penalize candidates whose mass is near the border.
        centre_weight = render_log_centre_gaussian(get_spatial_shape(maps), maps, _CENTRE_SIGMA).exp()
        best_index = (entropy / (normalize_to_density(maps) * centre_weight).sum(SPATIAL_DIMS)).argmin(2)
        selected = maps.take_along_dim(best_index[..., None, None, None], 2)[:, :, 0]
        return blur(selected, _OUTPUT_SIGMA * _CANDIDATE_SIDE, zero_padding=True)


def _compute_power(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square()


def _compute_quaternion_fft(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
    """Return the FFT of a + bi + cj + dk as two complex spectra (2, ..., H, W), and its amplitude."""
    spectrum = torch.fft.fft2(torch.stack([torch.complex(a, b), torch.complex(c, d)]))
    return spectrum, _compute_power(spectrum).sum(0).add(1e-8).sqrt()


def _reconstruct_power(spectrum: Tensor, gain: Tensor) -> Tensor:
    """Return the squared magnitude of the inverse quaternion FFT of `spectrum * gain`."""
    return _compute_power(torch.fft.ifft2(spectrum * gain)).sum(0)
