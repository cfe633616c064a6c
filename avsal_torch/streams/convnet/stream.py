"""The stream that computes the visual map V with the hardware target's convnet."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.features.window import Window
from avsal_torch.ops.filters import resize, resize_images
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import normalize_min_max
from avsal_torch.ops.resampling import seconds_to_frames
from avsal_torch.streams.base import Reach, Stream
from avsal_torch.streams.convnet import architectures
from avsal_torch.streams.convnet.initialization import initialize_weights
from avsal_torch.streams.convnet.net import ConvNet
from avsal_torch.utils.threads import map_over_cores
from avsal_torch.utils.validation import Count, Pixels, Seconds

_TOTAL_STRIDE = 8  # The networks downsample by 2 three times.
_CPU_CHUNK_PIXELS = 190_000  # A chunk of this size fits in the CPU cache.
_HEAD_WIDTHS, _SEQUENTIAL_WIDTHS = [48, 48], [16, 24, 40, 40, 32]


@dataclass(eq=False)
class ConvNetStream(Stream):
    """Apply a small convnet to each frame and a delayed frame. Maps are in 0..1.

    Args:
        net: "pretrained" has an ImageNet backbone, "trained" is a sequential stack, and "attention" has fixed weights.
        arithmetic: "q8.8" is bit-identical to the hardware target.
        lag_s: Time between the two frames, in seconds.
        height: Input height, a multiple of 8. The output has a quarter of the input's resolution.
        width: Input width, a multiple of 8.
        widths: Number of channels of each randomly initialized layer.
        kernel: Kernel size of those layers.
        smooth: Blur the output by one output pixel, which removes checkerboard artifacts.

    Example:
        >>> ConvNetStream().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    shows_pictures = True
    fixed_settings = ("net", "arithmetic", "height", "width", "widths", "kernel", "smooth")
    former_values: ClassVar = {"smooth": False}

    net: Literal["pretrained", "trained", "attention"] = "pretrained"
    arithmetic: Literal["float", "q8.8"] = "float"
    lag_s: Seconds = 0.12
    height: Pixels = 96
    width: Pixels = 160
    widths: list[Count] | None = None
    kernel: Count = 3
    smooth: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.height % _TOTAL_STRIDE or self.width % _TOTAL_STRIDE:
            raise InputError(f"height and width must be divisible by {_TOTAL_STRIDE}, got {self.height}x{self.width}")
        size = self.height, self.width
        if self.net == "pretrained":
            graph_and_weights = architectures.build_two_path_graph(
                size, self.widths or _HEAD_WIDTHS, self.kernel, self.smooth
            )
        elif self.net == "attention":
            graph_and_weights = architectures.build_attention_graph()
        elif len(widths := self.widths or _SEQUENTIAL_WIDTHS) >= 3:
            graph_and_weights = architectures.build_sequential_graph(size, widths, self.kernel, self.smooth)
        else:
            raise InputError(f"net=trained needs at least three widths, got {widths}")
        self.head = ConvNet(*graph_and_weights, fixed_point=self.arithmetic == "q8.8")

    @property
    def reach(self) -> Reach:
        return Reach(self.lag_s)

    def observe(self, window: Window) -> Tensor:
        frames = window.to_float(resize_images(window.video, self.head.graph.size))
        return torch.cat([frames, window.delayed(self, frames, seconds_to_frames(self.lag_s, window.fps))], 2)

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        pairs = evidence.flatten(0, 1)
        is_chunked = pairs.is_cpu and not self.training
        chunk_size = max(1, _CPU_CHUNK_PIXELS // pairs[0, 0].numel()) if is_chunked else len(pairs)
        visual = torch.cat(map_over_cores(lambda batch: self.head(*batch.chunk(2, 1)), pairs.split(chunk_size))).relu()
        return normalize_min_max(resize(visual, shape)).view(*evidence.shape[:2], *shape)

    def with_input_shape(self, shape: Shape) -> "ConvNetStream":
        """Copy the stream for another input shape. The network is fully convolutional, so the weights are reused.

        Args:
            shape: Input height and width, in multiples of 8.

        Returns:
            A new stream with the same weights.
        """
        if self.net == "attention":
            raise InputError(f"net=attention has the fixed input shape {self.head.graph.size}, got {shape}")
        with torch.random.fork_rng([]):
            resized = replace(self, height=shape[0], width=shape[1])
        resized.load_state_dict(self.state_dict())
        return resized

    def prepare(self, windows: Iterable[Window]) -> None:
        """Initialize the weights for training from scratch: load the backbone, and scale the layers to sample frames.

        Args:
            windows: Sample windows, of which the last frames are used.
        """
        if self.net == "pretrained":
            pairs = torch.cat([self.observe(window)[:, -1] for window in windows])
            initialize_weights(self.head, *pairs.chunk(2, 1))
