"""Sound source localization from the time and level differences of stereo audio."""

from typing import NamedTuple

import torch
from torch import Tensor

_SPEED_OF_SOUND = 343.0  # in metres per second
_BAND_HZ = (250, 7500)  # Below this band, even a diffuse field is coherent between the microphones.
_CANDIDATE_DIRECTION_COUNT = 121
_INVERSE_TEMPERATURE = 60.0  # of the softmax that replaces the argmax over directions


class DirectionEstimate(NamedTuple):
    """The direction of the sound source in each audio frame. All fields are (..., T).

    Attributes:
        sine: Sine of the azimuth, from the time difference. It is positive to the right.
        pan: From the level difference: 0 is left and 1 is right.
        coherence: 1 for a single source, and 0 for a diffuse field.
        width: Stereo width: the power of the channels' difference divided by the power of their sum.
    """

    sine: Tensor
    pan: Tensor
    coherence: Tensor
    width: Tensor


def compute_cross_spectra(audio_frames: Tensor, sample_rate: int) -> tuple[Tensor, Tensor]:
    """Compute the power spectra and the cross-spectrum of stereo audio frames under a Hann window.

    Args:
        audio_frames: (..., 2, L).
        sample_rate: In Hz.

    Returns:
        The spectra (..., 4, F): left power, right power, and the real and imaginary parts of the cross-spectrum.
        Then the frequencies (F,) in Hz.
    """
    length = audio_frames.shape[-1]
    low, high = (min(round(frequency * length / sample_rate), length // 2) for frequency in _BAND_HZ)
    window = torch.hann_window(length, device=audio_frames.device, dtype=audio_frames.dtype)
    spectra = torch.view_as_real(torch.fft.rfft(audio_frames * window))[..., low : high + 1, :] / length
    # right * conj(left), in real arithmetic because ONNX has no complex numbers.
    (left_real, left_imaginary), (right_real, right_imaginary) = (part.unbind(-1) for part in spectra.unbind(-3))
    real = right_real * left_real + right_imaginary * left_imaginary
    imaginary = right_imaginary * left_real - right_real * left_imaginary
    frequencies = torch.arange(low, high + 1, device=window.device, dtype=window.dtype) * (sample_rate / length)
    return torch.stack([*spectra.square().sum(-1).unbind(-2), real, imaginary], -2), frequencies


def estimate_direction(spectra: Tensor, frequencies: Tensor, spacing_m: float) -> DirectionEstimate:
    """Estimate the direction of the dominant source.

    Args:
        spectra: (..., T, 4, F), from `compute_cross_spectra`, averaged over a few frames.
        frequencies: (F,), in Hz.
        spacing_m: Distance between the microphones.

    Returns:
        The estimate for each frame.
    """
    mean_power = spectra[..., :2, :].mean((-2, -1), keepdim=True) + 1e-15  # makes the epsilons below relative
    left, right, real, imaginary = (spectra / mean_power).unbind(-2)
    sines = torch.linspace(-1, 1, _CANDIDATE_DIRECTION_COUNT, device=spectra.device, dtype=spectra.dtype)
    phases = frequencies[:, None] * sines * (2 * torch.pi * spacing_m / _SPEED_OF_SOUND)

    def compute_steered_response(weights: Tensor | float) -> Tensor:
        return (real * weights) @ phases.cos() + (imaginary * weights) @ phases.sin()

    # GCC-PHAT. Bins below the mean magnitude are attenuated, so that noise-only bins do not outweigh a tone.
    magnitude = (real.square() + imaginary.square() + 1e-10).sqrt()
    weights = magnitude / (magnitude + magnitude.mean(-1, keepdim=True)).square()
    correlation = compute_steered_response(weights) / (magnitude * weights).sum(-1, keepdim=True)
    probabilities = (_INVERSE_TEMPERATURE * correlation).softmax(-1)

    cross_power = (probabilities * compute_steered_response(1.0)).sum(-1).clamp_min(0) + 1e-5
    total, imbalance = (left + right).sum(-1) + 1e-3, (left - right).sum(-1)
    # The principal axis of the channels' covariance, which is invariant to equal noise in both.
    pan = torch.atan2(2 * cross_power / total, imbalance / total) / torch.pi
    in_phase = 2 * real.sum(-1)
    coherence = (4 * cross_power.square() + imbalance.square()).sqrt() / total
    sine = probabilities @ sines
    return DirectionEstimate(sine, pan, coherence, (total - in_phase) / (total + in_phase).clamp_min(1e-3))
