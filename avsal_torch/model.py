"""The saliency model: named streams and a fusion, applied to a clip window by window."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from operator import methodcaller
from typing import Annotated, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from avsal_torch.errors import InputError
from avsal_torch.features.input_batch import InputBatch
from avsal_torch.features.motion import MotionAnalyzer
from avsal_torch.features.state import ClipState, State
from avsal_torch.features.window import Window
from avsal_torch.fusion import Fusion
from avsal_torch.ops.filters import resize_images
from avsal_torch.ops.geometry import Shape, get_spatial_shape, limit_long_side, scale_to_long_side
from avsal_torch.ops.resampling import interpolate_steps
from avsal_torch.streams.base import Reach, Role, Stream
from avsal_torch.utils.devices import upload, use_full_precision
from avsal_torch.utils.memory_budget import MemoryBudget, retry_after_oom, translate_oom_errors
from avsal_torch.utils.validation import Pixels, make_interval

Features = dict[str, Tensor]  # each stream's (B, T, ...), by name


class Output(NamedTuple):
    """A model's result: the final maps and each stream's, all (B, T, h, w)."""

    saliency: Tensor
    streams: dict[str, Tensor]


class Origin(NamedTuple):
    """The arguments that a model was loaded with, so that a command can load it again."""

    name: str  # a preset, or the path of a model directory or a YAML file
    overrides: list[str]
    provenance_hash: str  # a hash of its settings and weights at that time


class _FeatureQueue(State):
    """Features that wait for the streams with lookahead to reach the same frames."""

    pending: dict[str, list[Tensor]] = field(default_factory=dict)

    def push(self, features: Mapping[str, Tensor | None]) -> Features | None:
        """Append each stream's new features, and return those of the frames that all streams have reached."""
        for name, values in features.items():
            self.pending[name] = self.pending.get(name, []) + ([] if values is None else [values])
        ready = min((sum(part.shape[1] for part in parts) for parts in self.pending.values()), default=0)
        if not ready:
            return None
        joined = {name: _concatenate(parts, 1) for name, parts in self.pending.items()}
        self.pending = {name: [values[:, ready:]] * (values.shape[1] > ready) for name, values in joined.items()}
        return {name: values[:, :ready] for name, values in joined.items()}


class _RoleView(Mapping[str, Role]):
    """Each stream's role by name. It follows changes to `streams`, so the fusion never has to be updated."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self._streams = streams

    def __getitem__(self, name: str) -> Role:
        return self._streams[name].role

    def __iter__(self) -> Iterator[str]:
        return iter(self._streams)

    def __len__(self) -> int:
        return len(self._streams)


class SaliencyModel(nn.Module):
    """Streams that each compute a map per frame, and a fusion that combines those maps. `load_model` builds it.

    Args:
        streams: The streams, by name.
        fusion: The module that combines their maps.
        size: The maps' long side, in pixels.
        frame_size: Larger frames are downscaled to this long side, in pixels.
        max_fps: Faster video is analysed at every n-th frame, and the maps in between are interpolated.
        window: How many frames are processed at once. It changes speed and memory use, not the maps.

    Example:
        >>> model = avsal_torch.load_model("paper")
        >>> model(torch.rand(2, 5, 3, 90, 160), torch.rand(2, 1, 3200), fps=25).saliency.shape
        torch.Size([2, 5, 90, 160])
    """

    anchor: Tensor  # has the model's device and dtype, even if there are no parameters

    def __init__(
        self,
        streams: dict[str, Stream],
        fusion: Fusion,
        size: Pixels = 160,
        frame_size: Pixels = 480,
        max_fps: Annotated[float, make_interval(1, 240)] = 40.0,
        window: Annotated[int, make_interval(1, 100_000)] | None = None,
    ) -> None:
        super().__init__()
        self.sight = MotionAnalyzer()
        self.streams: Any = nn.ModuleDict(streams)
        self.fusion = fusion
        self.size, self.frame_size, self.max_fps, self.window = size, frame_size, max_fps, window
        self.trained_on: frozenset[str] = frozenset()  # content hashes of the stimuli that it was trained or tuned on
        self.origin: Origin | None = None
        self.memory_fraction = 1.0  # of a GPU's free memory; less where several processes share it
        self.register_buffer("anchor", torch.zeros(()), persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("streams", "fusion") and hasattr(self, "fusion"):
            self.fusion.roles = _RoleView(self.streams)

    def forward(
        self,
        video: Tensor,
        audio: Tensor | None = None,
        fps: float = 25,
        sample_rate: int = 16000,
        lengths: Tensor | Sequence[int] | None = None,
    ) -> Output:
        """Predict the maps of a batch of clips.

        Args:
            video: (B, T, 3, H, W), uint8 or 0..1.
            audio: (B, C, N) in -1..1, whose sample 0 is at frame 0.
            fps: The frame rate.
            sample_rate: The audio sample rate, in Hz.
            lengths: Each clip's number of real frames. The padding after them is ignored, and its maps are zero.

        Returns:
            The final maps and each stream's, all (B, T, h, w).
        """
        batch, budget = InputBatch.from_tensors(video, audio, fps, sample_rate, lengths), self.get_memory_budget()
        (steps,) = retry_after_oom(lambda: [self._predict_steps(batch, budget)])
        positions, valid = batch.get_step_positions(self.get_stride(batch.fps)), upload(batch.valid, self.anchor.device)

        def to_frames(maps: Tensor) -> Tensor:
            maps = interpolate_steps(maps, positions)
            return maps if lengths is None else maps * valid[..., None, None]

        return Output(to_frames(steps.saliency), {name: to_frames(maps) for name, maps in steps.streams.items()})

    def observe(
        self,
        windows: Iterable[Window],
        names: Iterable[str] | None = None,
        state: ClipState | None = None,
        on_window: Callable[[Window], None] | None = None,
        map_streams: Callable[..., Iterable[Tensor | None]] = map,
    ) -> Generator[Features, None, None]:
        """Extract the streams' features from consecutive windows.

        Args:
            windows: A batch of clips, some frames at a time.
            names: The streams to run; by default, all.
            state: The state that an earlier call left, to continue its clips. It is updated in place.
            on_window: Is called with each prepared window, after the streams.
            map_streams: Like `map`, but free to call the streams in parallel.

        Yields:
            The features of the next frames that all streams have finished. Lookahead delays them.
        """
        state = {} if state is None else state
        streams = {name: self.streams[name] for name in (self.streams if names is None else names)}
        for window in windows:
            with use_full_precision(self.anchor.device), translate_oom_errors():
                window = self.prepare_window(window, state)
                features = dict(
                    zip(streams, map_streams(methodcaller("observe", window), streams.values()), strict=True)
                )
                if on_window:
                    on_window(window)
                ready = window.get_state("model", _FeatureQueue).push(features)
            if ready:
                yield ready

    def fuse(self, features: Features, shape: Shape, budget: MemoryBudget | None = None) -> Output:
        """Render each stream's maps from its features, and fuse them.

        Args:
            features: (B, T, ...) by stream name. A stream that is absent counts as switched off.
            shape: The maps' height and width.
            budget: Limits how many frames are rendered at once; by default, `get_memory_budget`.

        Returns:
            The final maps and each stream's, all (B, T, *shape).
        """
        length = (budget or self.get_memory_budget()).get_window_length(len(next(iter(features.values()))))
        with use_full_precision(self.anchor.device), translate_oom_errors():
            maps = {name: self.streams[name](values, shape, length) for name, values in features.items()}
            chunks = zip(*(values.split(length, 1) for values in maps.values()), strict=True)
            return Output(_concatenate([self.fusion(dict(zip(maps, chunk, strict=True))) for chunk in chunks], 1), maps)

    def prepare_window(self, window: Window, state: ClipState) -> Window:
        """Return `window` on the model's device, in its dtype and at its `frame_size`, with `state` as its memory."""
        device, dtype = self.anchor.device, self.anchor.dtype
        return replace(
            window,
            video=self._prepare_frames(window.video),
            sound=None if window.sound is None else upload(window.sound.to(dtype), device),
            valid=upload(window.valid, device),
            dtype=dtype,
            memory=state,
            motion_analyzer=self.sight,
            stream_names={stream: f"streams.{name}" for name, stream in self.streams.items()},
        )

    @property
    def listens(self) -> bool:
        """Whether any stream needs the audio."""
        return any(stream.listens for stream in self.streams.values())

    @property
    def is_heavy(self) -> bool:
        """Whether any stream uses all CPU cores by itself."""
        return any(stream.is_heavy for stream in self.streams.values())

    @property
    def roles(self) -> dict[str, Role]:
        """Each stream's role, by name."""
        return dict(_RoleView(self.streams))

    @property
    def visual_stream_names(self) -> list[str]:
        """The names of the streams that make up the visual map."""
        return [name for name, role in self.roles.items() if role != "heard"]

    @property
    def reach(self) -> Reach:
        """The longest lookback and lookahead of any stream."""
        return Reach(*map(max, zip(*(stream.reach for stream in self.streams.values()), strict=True)))

    def get_map_shape(self, frame_shape: Shape) -> Shape:
        """Return the maps' height and width for frames of `frame_shape`."""
        return scale_to_long_side(frame_shape, self.size)

    def get_stride(self, fps: float) -> int:
        """Return the number of frames per analysis step, which keeps the step rate within `max_fps`."""
        return math.ceil(fps / self.max_fps)

    def get_memory_budget(self) -> MemoryBudget:
        """Return the limits on a batch for the memory that is free on the model's device now."""
        return MemoryBudget.from_device(self.anchor.device, self.frame_size, self.window, self.memory_fraction)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but leave frozen streams and a frozen fusion in eval mode.

        A model that serves as a loss must stay deterministic when the module that holds it starts to train.
        """
        super().train(mode)
        for component in (*self.streams.values(), self.fusion):
            component.train(mode and any(parameter.requires_grad for parameter in component.parameters()))
        return self

    def _predict_steps(self, batch: InputBatch, budget: MemoryBudget) -> Output:
        clip_count = min(len(batch.video), budget.max_clips)
        with budget.reduce_on_oom(clip_count * min(batch.video.shape[1], budget.get_window_length(clip_count))):
            groups = []
            for group in batch.split(clip_count):
                windows = group.iterate_windows(self.get_stride(batch.fps), budget.get_window_length(len(group.video)))
                runs = list(self.observe(windows))
                groups.append({name: _concatenate([run[name] for run in runs], 1) for name in self.streams})
            features = {name: _concatenate([group[name] for group in groups]) for name in self.streams}
            return self.fuse(features, self.get_map_shape(get_spatial_shape(batch.video)), budget)

    def _prepare_frames(self, video: Tensor) -> Tensor:
        input_shape = get_spatial_shape(video)
        shape = limit_long_side(input_shape, self.frame_size)

        def convert(frames: Tensor) -> Tensor:
            frames = upload(frames, self.anchor.device)
            return resize_images(frames.to(self.anchor.dtype) if frames.is_floating_point() else frames, shape)

        if shape == input_shape and video.device == self.anchor.device:
            return convert(video)
        # Only one clip's part of a window is contiguous, which a direct transfer to the GPU needs. Large frames are
        # converted in chunks, so that they never take more memory than the downscaled window.
        chunk_length = max(1, video.shape[:2].numel() * self.frame_size**2 // math.prod(input_shape))
        chunks = [convert(chunk) for clip in video for chunk in clip.split(chunk_length)]
        return _concatenate(chunks).unflatten(0, video.shape[:2])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every change of device or dtype passes through here, also from a module that holds this one."""
        if (dtype := fn(self.anchor.clone()).dtype) not in (torch.float32, torch.float64):
            raise InputError(
                f"the model cannot run in {dtype}: its optical flow and least-squares fits need float32. "
                "Leave it as it is: it takes half-precision input, and works under autocast and mixed precision"
            )
        return super()._apply(fn, recurse)


def _concatenate(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Like `torch.cat`, but a single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
