"""A synthetic scene for the demo and the tests: two discs with similar motion, each with its own waveform."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.ops.filters import blur
from avsal_torch.ops.geometry import Shape

_DISC_RADIUS = 0.06  # fraction of the frame width
_ORBIT_RADIUS = 0.1  # fraction of the frame width


class Scene(NamedTuple):
    """A synthetic clip with its ground truth."""

    video: Tensor  # (T, 3, H, W), uint8
    waveforms: Tensor  # (2, N): the waveforms of the left and the right disc
    centres: Tensor  # (T, 2, 2): each disc's x and y, in pixels
    fps: float
    sample_rate: int


def generate_two_discs(
    seed: int = 0, seconds: float = 6, shape: Shape = (180, 320), fps: float = 25, sample_rate: int = 16000
) -> Scene:
    """Generate two discs that orbit at random speeds, each with a tone whose amplitude is proportional to its speed.

    Args:
        seed: Seed of the speeds, pitches, colors and background.
        seconds: Duration of the clip.
        shape: Frame height and width.
        fps: Frame rate.
        sample_rate: Audio sample rate, in Hz.

    Returns:
        The video, and each disc's waveform and trajectory.
    """
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(*size: int) -> Tensor:
        return torch.rand(*size, generator=generator)

    sample_count = round(seconds * sample_rate)
    knots = (1.6 * sample_uniform(1, 2, max(2, round(4 * seconds))) - 0.5).clamp_min(0)
    speed = F.interpolate(knots, sample_count, mode="linear", align_corners=True)[0]
    speed = speed / speed.mean(1, keepdim=True).clamp_min(0.05)

    time = torch.arange(sample_count) / sample_rate
    pitch = 200 + 400 * sample_uniform(2, 1)
    tone = sum(torch.sin(2 * torch.pi * harmonic * pitch * time) / harmonic for harmonic in (1, 2, 3))
    waveforms = 0.08 * speed * (tone + sample_uniform(2, sample_count) - 0.5) + 0.004 * (
        sample_uniform(2, sample_count) - 0.5
    )

    height, width = shape
    frame_sample_indices = (torch.arange(round(seconds * fps)) * sample_rate / fps).long()
    angle = (2 * torch.pi * sample_uniform(2, 1) + 2 * speed.cumsum(1)[:, frame_sample_indices] / sample_rate).T
    orbit_centres = torch.tensor([[0.25 * width, 0.5 * height], [0.75 * width, 0.5 * height]])
    centres = orbit_centres + _ORBIT_RADIUS * width * torch.stack([angle.cos(), angle.sin()], -1)

    background = blur(sample_uniform(1, 18, 32), 0.5, shape) * 0.2 + 0.1 + 0.1 * sample_uniform(3, 1, 1)
    colors = 0.5 + 0.5 * sample_uniform(2, 3, 1, 1)
    video = torch.cat([_render_discs(background, chunk, colors) for chunk in centres.split(32)])
    return Scene(video, waveforms, centres, fps, sample_rate)


def _render_discs(background: Tensor, centres: Tensor, colors: Tensor) -> Tensor:
    height, width = background.shape[-2:]
    radius = _DISC_RADIUS * width
    frames = background
    for centre, color in zip(centres.unbind(1), colors, strict=True):
        x = torch.arange(width) + 0.5 - centre[:, 0, None, None, None]
        y = torch.arange(height)[:, None] + 0.5 - centre[:, 1, None, None, None]
        alpha = (radius + 0.5 - torch.hypot(x, y)).clamp(0, 1)
        texture = 0.85 + 0.15 * torch.cos(4 * x / radius) * torch.cos(4 * y / radius)
        frames = torch.lerp(frames, color * texture, alpha)
    return (frames * 255).round().to(torch.uint8)
