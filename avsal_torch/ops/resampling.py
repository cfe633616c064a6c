"""Conversion between seconds, video frames, audio samples and a model's time steps.

Steps are evenly spaced. A frame's position is its time in units of steps, and is fractional between two steps.
"""

import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.utils.devices import upload

MIN_FPS, MAX_FPS = 0.001, 10_000

_MAX_AUDIO_FRAME_S = 0.5


def check_fps(fps: float) -> None:
    """Raise `InputError` if `fps` is NaN or outside `MIN_FPS`..`MAX_FPS`."""
    if not MIN_FPS <= fps <= MAX_FPS:
        raise InputError(f"fps must be from {MIN_FPS} to {MAX_FPS}, got {fps}")


def seconds_to_frames(seconds: float, fps: float, min_frames: int = 1) -> int:
    """Convert a duration to a frame count.

    Args:
        seconds: The duration.
        fps: Frame rate.
        min_frames: Lower bound on the result.

    Returns:
        The nearest integer, with halves rounded up.
    """
    return max(min_frames, int(seconds * fps + 0.5))


def get_audio_frame_length(fps: float, sample_rate: int) -> int:
    """Return the length of an audio frame: two video frame intervals, for 50% overlap, and at most 0.5 s.

    Args:
        fps: Video frame rate.
        sample_rate: In Hz.

    Returns:
        An even number of samples.
    """
    return 2 * max(1, round(sample_rate * min(1 / fps, _MAX_AUDIO_FRAME_S / 2)))


def extract_audio_frames(audio: Tensor, frame_indices: Tensor, fps: float, sample_rate: int) -> Tensor:
    """Extract the audio frame that is centred on each video frame.

    Args:
        audio: Waveform (B, C, N). It is zero-padded at both ends.
        frame_indices: (T,). Video frame 0 is at sample 0.
        fps: Video frame rate.
        sample_rate: In Hz.

    Returns:
        (B, T, C, L), where L is `get_audio_frame_length`.
    """
    length = get_audio_frame_length(fps, sample_rate)
    centres = upload((frame_indices.double() * sample_rate / fps).round().long(), audio.device)
    index = centres[:, None] + torch.arange(length, device=audio.device) - length // 2
    is_in_range = (index >= 0) & (index < audio.shape[-1])
    return (audio[..., index.clamp(0, audio.shape[-1] - 1)] * is_in_range).transpose(1, 2)


def get_neighbouring_steps(positions: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
    """Find the steps on either side of each position.

    Args:
        positions: Of any shape, in units of steps. They are clamped to the first and last step.
        step_count: Number of steps.

    Returns:
        The floor and the ceiling of `positions`, as int64.
    """
    positions = positions.clamp(0, step_count - 1)
    return positions.floor().long(), positions.ceil().long()


def interpolate_steps(maps: Tensor, positions: Tensor) -> Tensor:
    """Interpolate maps linearly from steps to frames.

    Args:
        maps: (B, steps, H, W).
        positions: (B, T) on the CPU. Each frame's time in units of steps.

    Returns:
        (B, T, H, W), or `maps` itself if the frames coincide with the steps.
    """
    if positions.shape[1] == maps.shape[1] and (positions == torch.arange(maps.shape[1])).all():
        return maps
    batch_index = torch.arange(len(maps), device=maps.device)[:, None]
    before, after = (
        maps[batch_index, upload(steps, maps.device)] for steps in get_neighbouring_steps(positions, maps.shape[1])
    )
    return torch.lerp(before, after, upload(positions.frac().to(maps.dtype), maps.device)[..., None, None])


def resample_series(series: Tensor, stride: float, output_length: int) -> Tensor:
    """Resample a time series by linear interpolation, starting at its first frame.

    Args:
        series: (B, T, ...). It is zero-padded at the end.
        stride: Distance between output samples, in input frames.
        output_length: Number of output samples.

    Returns:
        (B, output_length, ...).
    """
    positions = torch.arange(output_length, device=series.device, dtype=series.dtype) * stride
    frame_indices = torch.arange(series.shape[1], device=series.device, dtype=series.dtype)
    weights = (1 - (positions[:, None] - frame_indices).abs()).clamp_min(0)
    return (weights @ series.flatten(2)).unflatten(2, series.shape[2:])
