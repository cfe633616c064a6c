"""Saliency as the rarity of a patch's responses to ICA filters learned from natural images."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.features.window import Window, get_ema_duration
from avsal_torch.ops.filters import blur
from avsal_torch.ops.normalization import SPATIAL_DIMS
from avsal_torch.streams.base import Reach, ScaledStream
from avsal_torch.utils.threads import split_on_cpu
from avsal_torch.utils.validation import Seconds

FILTERS_PATH = Path(__file__).parents[2] / "weights" / "comparators.safetensors"

_CPU_CHUNK_FRAMES = 2  # The responses of this many frames fit in the CPU cache.
_STD_FLOOR = 0.01  # Standardization does not amplify an image with a smaller standard deviation.
_ABS_EPSILON = 1e-3  # makes the absolute value of a response differentiable at zero


@dataclass(eq=False)
class _FilterBankStream(ScaledStream):
    """Base class of the streams that apply a filter bank to patches. `recipes.train_comparators` fits the buffers."""

    comes_trained = True

    name: ClassVar[str]  # key prefix in the weights file
    side: ClassVar[int]  # long side of the frames, in pixels
    patch: ClassVar[int]  # filter size, in pixels
    stride: ClassVar[int]  # The original models use a stride of 1.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, values in load_baseline_weights(self.name).items():
            self.register_buffer(name, values)

    def _compute_responses(self, images: Tensor) -> Tensor:
        """Return the response magnitudes (N, filters, h, w) of `images` (N, 3, H, W), padded to cover the borders."""
        padding = [(self.patch - self.stride + extra) // 2 for extra in (0, 1)]
        padded = F.pad(images, [*padding, *padding], mode="replicate")
        padded = F.pad(padded, [0, max(0, self.patch - padded.shape[3]), 0, max(0, self.patch - padded.shape[2])])
        return (F.conv2d(padded, self.get_buffer("filters"), stride=self.stride).square() + _ABS_EPSILON**2).sqrt()


def load_baseline_weights(name: str) -> dict[str, Tensor]:
    """Load the tensors of the baseline `name` from the packaged weights file, without their key prefix."""
    tensors = safetensors.torch.load_file(FILTERS_PATH)
    return {key.partition(".")[2]: values.float() for key, values in tensors.items() if key.startswith(f"{name}.")}


@dataclass(eq=False)
class NaturalStatisticsStream(_FilterBankStream):
    """Compute SUN (Zhang, Tong, Marks, Shan and Cottrell, 2008): self-information under natural image statistics.

    Example:
        >>> NaturalStatisticsStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    name, side, patch, stride = "sun", 480, 11, 7
    noise_floor = 0.01

    def observe(self, window: Window) -> Tensor:
        chunks = split_on_cpu(self.standardize_images(window.frames(self.side).flatten(0, 1)), _CPU_CHUNK_FRAMES)
        scales, powers = (self.get_buffer(name)[:, None, None] for name in ("scales", "powers"))
        # The negative logarithm of a product of generalized Gaussians.
        maps = torch.cat([(powers * (self._compute_responses(chunk) / scales).log()).exp().sum(1) for chunk in chunks])
        return maps.unflatten(0, window.valid.shape)

    @staticmethod
    def standardize_images(images: Tensor) -> Tensor:
        """Divide each image by its standard deviation.

        Args:
            images: (N, 3, H, W).

        Returns:
            The scaled images, of the same shape.
        """
        return images * torch.rsqrt(images.var((1, 2, 3), correction=0, keepdim=True) + _STD_FLOOR**2)


@dataclass(eq=False)
class CodingLengthStream(_FilterBankStream):
    """Compute incremental coding length (ICL; Hou and Zhang, 2008), which weights features by their entropy gain.

    Args:
        memory_s: Time constant of the exponential moving average of the feature activity, in seconds.

    Example:
        >>> CodingLengthStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    name, side, patch, stride = "icl", 120, 8, 2
    noise_floor = 0.005

    memory_s: Seconds = 0.2

    @property
    def reach(self) -> Reach:
        return Reach(get_ema_duration([self.memory_s]))

    def observe(self, window: Window) -> Tensor:
        chunks = split_on_cpu(window.frames(self.side).flatten(0, 1), _CPU_CHUNK_FRAMES)
        responses = torch.cat([self._compute_responses(chunk) for chunk in chunks]).unflatten(0, window.valid.shape)
        restarts = window.is_first.expand_as(window.valid)[..., None]
        activity = window.recent(self, responses.mean(SPATIAL_DIMS)[:, :, None], restarts, [self.memory_s])[:, :, 0, 0]
        activity_ratios = activity / activity.sum(-1, keepdim=True)
        information = activity_ratios * activity_ratios.log2()
        gains = (information.sum(-1, keepdim=True) - activity_ratios - activity_ratios.log2() - information).relu()
        energy = torch.einsum("btf,btfhw->bthw", gains / (gains.sum(-1, keepdim=True) + 1e-6), responses)
        # Each patch spreads its energy over its pixels, so border pixels receive less.
        return blur(energy, self.patch / self.stride / 12**0.5, zero_padding=True).square()
