"""A window of consecutive frames, with the features that streams share and access to their state."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from avsal_torch.features.background import BackgroundExecutor
from avsal_torch.features.motion import MotionAnalyzer
from avsal_torch.features.state import ClipState, History, S, State
from avsal_torch.ops.filters import resize, resize_images
from avsal_torch.ops.flow import Flow
from avsal_torch.ops.geometry import Shape, get_spatial_shape, scale_to_long_side
from avsal_torch.ops.resampling import extract_audio_frames, seconds_to_frames

T = TypeVar("T")

# Long sides, in pixels.
THUMBNAIL_SIDE = 160
FLOW_SIDE = 80
_INTERMEDIATE_SIDE = 64  # Smaller frames are resized from this size, which most models need anyway.
_CUT_SIDE = 32

_EMA_TIME_CONSTANTS = 2.5  # The moving average is truncated here; older frames would weigh under 0.1.
_MAX_EXPONENT = 30  # Larger ones give denormal numbers, which are slow on a CPU.


def get_ema_duration(time_constants_s: Sequence[float]) -> float:
    """Return how many seconds `Window.recent` looks back with these time constants."""
    return _EMA_TIME_CONSTANTS * max(time_constants_s)


class _EventState(State):
    latest_index: Tensor | None = None  # (B, 1, ...): the frame index of the latest event


@dataclass
class Window:
    """The next frames of a batch of clips.

    A model processes a clip as consecutive windows that share one `memory`. A stream reaches earlier frames only
    through it, so the maps do not depend on where the windows begin.

    Attributes:
        video: (B, T, 3, H, W), uint8 or 0..1.
        sound: (B, T, C, L): the audio samples around each frame's time, or None.
        valid: (B, T): false on padding, which repeats a clip's last frame.
        fps: The rate of these frames. For video above `model.max_fps`, it is an integer fraction of the video's rate.
        sample_rate: The audio sample rate, in Hz.
        start: The first frame's index in the clip.
        last: Whether no window follows.
        live: Whether `observe` must return every frame's features at once, without lookahead.
        memory: A dict that persists from window to window. Prefer `get_state`, which keeps the streams' keys apart.
    """

    video: Tensor
    sound: Tensor | None
    valid: Tensor
    fps: float
    sample_rate: int
    start: int = 0
    last: bool = True
    times: Tensor | None = None  # (B, T) float64 on the CPU, if the frames come from a file
    live: bool = False
    first_processed_index: int = (
        0  # the index of the first frame that the model processes, which in an excerpt is not 0
    )
    dtype: torch.dtype = torch.float32
    memory: ClipState = field(default_factory=dict)
    motion_analyzer: MotionAnalyzer = field(default_factory=MotionAnalyzer)
    stream_names: Mapping[nn.Module, str] = field(default_factory=dict)  # each stream's key prefix in `memory`
    executor: BackgroundExecutor | None = None  # for live windows
    _results: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _locks: dict[Hashable, threading.Lock] = field(default_factory=dict, init=False)
    _call_counts: dict[str, int] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, video: Tensor, audio: Tensor | None = None, fps: float = 25, sample_rate: int = 16000) -> "Window":
        """Create one window of whole clips, to try a stream on its own.

        Args:
            video: (B, T, 3, H, W), uint8 or 0..1.
            audio: (B, C, N), or None.
            fps: The frame rate.
            sample_rate: The audio sample rate, in Hz.
        """
        sound = None if audio is None else extract_audio_frames(audio, torch.arange(video.shape[1]), fps, sample_rate)
        valid = torch.ones(video.shape[:2], dtype=torch.bool, device=video.device)
        return cls(video, sound, valid, fps, sample_rate, dtype=video.dtype if video.is_floating_point() else cls.dtype)

    def shape(self, side: int) -> Shape:
        """Return the frames' height and width when scaled to a long side of `side` pixels."""
        return scale_to_long_side(get_spatial_shape(self.video), side)

    def compute_once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which runs only once per window and `key`, whichever stream asks first."""
        with self._locks.setdefault(key, threading.Lock()):  # Streams may run in parallel threads.
            if key not in self._results:
                self._results[key] = compute()
            return self._results[key]

    def get_state(self, key: Hashable, state_class: type[S]) -> S:
        """Return the mutable state of one call site, which starts as `state_class()` in a clip's first window.

        The n-th call with one `key` in a window returns the n-th state of that key. So call it once per window and
        keep the instance, and make the calls in the same order in every window.

        Args:
            key: A stream, a string, or a tuple of those.
            state_class: A subclass of `State`.
        """
        name = f"{self._format_key(key)}/{state_class.__name__}"
        index = self._call_counts[name] = self._call_counts.get(name, -1) + 1
        if (name := f"{name}{index}") not in self.memory:
            self.memory[name] = state_class()
        return self.memory[name]

    def prepend_history(self, key: Hashable, series: Tensor, frames: int) -> Tensor:
        """Return `series` (B, T, ...) preceded by its last `frames` values from earlier windows.

        Before a clip starts, its first value is repeated. `key` is as for `get_state`.
        """
        return self.get_state((key, frames), History).prepend_to(series, frames)

    def with_context(self, key: Hashable, series: Tensor, frames: int) -> Tensor:
        """Return the frames whose next `frames` values are now known, with `frames` of context on either side.

        A clip's first and last values are repeated beyond its ends. A live window cannot look ahead, so its result
        is `frames` late.

        Args:
            key: Identifies the caller, such as `self`.
            series: (B, T, ...).
            frames: The context's length on each side.
        """
        extended = self.prepend_history(key, series, 2 * frames)
        if self.live:
            return extended
        if self.last:
            extended = torch.cat([extended, series[:, -1:].expand(-1, frames, *series.shape[2:])], 1)
        return extended[:, max(0, frames - (self.start - self.first_processed_index)) :]

    def delayed(self, key: Hashable, series: Tensor, frames: int) -> Tensor:
        """Return a series as it was `frames` earlier. Before a clip starts, its first value is repeated.

        Args:
            key: Identifies the caller, such as `self`.
            series: (B, T, ...).
            frames: The delay, 0 or more.
        """
        return self.prepend_history(key, series, frames)[:, : series.shape[1]]

    def recent(self, key: Hashable, series: Tensor, restart: Tensor, memories_s: Sequence[float]) -> Tensor:
        """Return exponentially weighted means (B, T, K, M, F) of a series.

        The weights are truncated after 2.5 times the longest time constant. For a recursive average, use `get_state`.

        Args:
            key: Identifies the caller, such as `self`.
            series: (B, T, K, F): K series that restart independently, each of F values.
            restart: (B, T, K): true where the average discards all earlier frames, as at a cut.
            memories_s: The M time constants, in seconds.
        """
        frame_count = seconds_to_frames(get_ema_duration(memories_s), self.fps)
        past = self.prepend_history((key, "series"), series, frame_count).unfold(1, frame_count + 1, 1)
        segments = self.prepend_history((key, "restart"), restart, frame_count).unfold(1, frame_count + 1, 1).cumsum(-1)
        ages = torch.arange(frame_count, -1, -1, device=series.device, dtype=series.dtype) / self.fps
        decay = torch.stack([torch.exp(-(ages / seconds).clamp_max(_MAX_EXPONENT)) for seconds in memories_s])
        weights = decay * (segments == segments[..., -1:]).unsqueeze(-2)
        return (weights / weights.sum(-1, keepdim=True)) @ past.mT

    def get_time_since(self, key: Hashable, events: Tensor) -> Tensor:
        """Return the seconds (B, T, ...) since `events` (B, T, ...) was last true, as it must be in the first frame."""
        state, index = self.get_state(key, _EventState), self.index.view(-1, *[1] * (events.ndim - 2))
        latest = (index * events).cummax(1).values
        latest = latest if state.latest_index is None else latest.maximum(state.latest_index)
        state.latest_index = latest[:, -1:]
        return (index - latest).to(self.dtype) / self.fps

    def hold_after_cut(self, key: Hashable, series: Tensor, seconds: float) -> Tensor:
        """Return `series` (B, T, ...) with its last value before each cut held for `seconds` after the cut."""
        if not (frame_count := seconds_to_frames(seconds, self.fps, 0)):
            return series

        def compute_source_indices() -> Tensor:
            cuts = self.prepend_history("held_cuts", self.cuts & ~self.is_first, frame_count)
            index = torch.arange(cuts.shape[1], device=cuts.device)
            latest_cut = (index * cuts).cummax(1).values
            return (latest_cut - 1).where((latest_cut > 0) & (index - latest_cut < frame_count), index)[:, frame_count:]

        clips = torch.arange(len(series), device=series.device)[:, None]
        sources = self.compute_once(("hold_after_cut", frame_count), compute_source_indices)
        return self.prepend_history((key, "held"), series, frame_count)[clips, sources]

    def to_float(self, images: Tensor) -> Tensor:
        """Convert any part of `video` to the model's dtype, in 0..1."""
        converted = images.to(self.dtype, memory_format=torch.contiguous_format)
        return converted if images.is_floating_point() else converted.div_(255)

    def frames(self, side: int) -> Tensor:
        """Return the frames (B, T, 3, h, w) in 0..1, with a long side of `side` pixels."""

        def compute() -> Tensor:
            if side < THUMBNAIL_SIDE:
                source_side = _INTERMEDIATE_SIDE if side < _INTERMEDIATE_SIDE else THUMBNAIL_SIDE
                return resize(self.frames(source_side), self.shape(side))
            return self.to_float(resize_images(self.video, self.shape(side)))

        return self.compute_once(("frames", side), compute)

    def intensity(self, side: int) -> Tensor:
        """Return the mean (B, T, h, w) of red, green and blue, with a long side of `side` pixels."""

        def compute() -> Tensor:
            if side < THUMBNAIL_SIDE:
                return resize(self.intensity(THUMBNAIL_SIDE), self.shape(side))
            red, green, blue = self.frames(side).unbind(2)
            return (red + green + blue) / 3

        return self.compute_once(("intensity", side), compute)

    @property
    def flow(self) -> Flow:
        """The optical flow between each frame and the previous one, at `FLOW_SIDE` pixels."""

        def compute() -> Flow:
            return self.motion_analyzer.flow(self.prepend_history("flow", self.intensity(FLOW_SIDE), 1))

        return self.compute_once("flow", compute)

    @property
    def camera(self) -> Tensor:
        """The part (B, T, 2, h, w) of the backward flow that the camera's motion explains."""
        return self.compute_once("camera", lambda: self.motion_analyzer.camera(self.flow))

    @property
    def object_motion(self) -> Tensor:
        """The velocity (B, T, 2, h, w) relative to the camera, in long sides per second. It is zero at a cut."""

        def compute() -> Tensor:
            velocity = (self.camera - self.flow.backward) * (self.fps / FLOW_SIDE)
            return velocity * ~self.cuts[..., None, None, None]

        return self.compute_once("object_motion", compute)

    @property
    def cuts(self) -> Tensor:
        """Whether each frame (B, T) starts a shot, as the first one does."""

        def compute() -> Tensor:
            detector = self.motion_analyzer.cuts
            return (
                detector(self.prepend_history("cuts", self.frames(_CUT_SIDE).detach(), detector.history_length))
                | self.is_first
            )

        return self.compute_once("cuts", compute)

    @property
    def is_first(self) -> Tensor:
        """Whether each frame (T,) is the first of its clip that the model processes."""
        return self.index == self.first_processed_index

    @property
    def time(self) -> Tensor:
        """Each frame's time (B, T), in float64 on the CPU: its timestamp in the file, or else from the first frame."""
        if self.times is not None:
            return self.times
        index = torch.arange(self.start, self.start + self.video.shape[1], dtype=torch.float64, device="cpu")
        return (index / self.fps).expand(self.valid.shape)

    @property
    def index(self) -> Tensor:
        """Each frame's index (T,) in the clip."""
        return torch.arange(self.start, self.start + self.video.shape[1], device=self.video.device)

    def _format_key(self, key: Hashable) -> str:
        if isinstance(key, tuple):
            return "/".join(map(self._format_key, key))
        if isinstance(key, nn.Module):  # Modules other than the model's streams have no name, so their identity serves.
            return self.stream_names.get(key) or f"{type(key).__name__}@{id(key):x}"
        return str(key)
