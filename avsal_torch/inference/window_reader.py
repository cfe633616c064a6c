"""Reading a source as a model's windows: evenly spaced analysis steps, each with its frame and its audio."""

import math
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from avsal_torch.features.input_batch import allocate_frames
from avsal_torch.features.window import Window
from avsal_torch.media.audio import SAMPLE_RATE, AudioReader
from avsal_torch.media.frame_rate import ConstantFrameRate
from avsal_torch.media.source import TIME_TOLERANCE_S, Frame, Source
from avsal_torch.model import SaliencyModel
from avsal_torch.ops.cepstrum import SILENCE_POWER
from avsal_torch.ops.geometry import limit_long_side
from avsal_torch.ops.resampling import get_audio_frame_length
from avsal_torch.streams.base import Reach
from avsal_torch.utils.memory_budget import MemoryBudget

_MAX_FRAME_DURATION_S = 2.0  # A frame that is displayed for longer is analysed for only this long.
_EXTRA_CONTEXT_STEPS = 8  # beyond the streams' reach: flow and cuts look a few steps back, and durations are rounded


@dataclass
class WindowReader:
    """Reads one source, once.

    Args:
        source: Its frames from `start` up to `end` are the selected ones, which get maps.
        frame_size: Larger frames are downscaled to this long side.
        stride: The number of frames per step.
        window_length: The maximum number of steps per window.
        first_window_length: That of the first window. The length doubles from there.
        reach: The context to read around the selected frames, so that they get the maps of a run over the whole clip.
            With None they are read alone, as a clip of their own.
        reads_audio: Whether to read the audio.
        pin_memory: Whether to page-lock the frames, so that they are copied to a GPU asynchronously.
        audio_time: Maps a frame's time to the time of the audio that goes with it.

    Attributes:
        times: The timestamps of the selected frames that have been read. It is only ever appended to.
        positions: Likewise, their fractional positions among the steps.
        first_frame: The index, in the whole clip, of the first selected frame.
        is_audible: Whether any of the audio so far was above silence.
    """

    source: Source
    frame_size: int
    stride: int
    window_length: int
    first_window_length: int
    reach: Reach | None
    reads_audio: bool = True
    pin_memory: bool = False
    audio_time: Callable[[float], float] = float
    times: list[float] = field(default_factory=list, init=False)
    positions: list[float] = field(default_factory=list, init=False)
    first_frame: int = field(default=0, init=False)
    is_audible: bool = field(default=False, init=False)
    _first_processed_index: int = field(
        default=0, init=False
    )  # the index, in the whole clip, of the first step that is read

    @classmethod
    def for_model(cls, model: SaliencyModel, source: Source, budget: MemoryBudget | None = None) -> "WindowReader":
        """Create the reader of `source` that `model` needs, within `budget` or else the model's own."""
        budget = budget or model.get_memory_budget()
        source.decoder_device = "" if budget.device.type == "cpu" else str(budget.device)
        length, stride, pin_memory = (
            budget.get_window_length(),
            model.get_stride(source.fps),
            budget.device.type == "cuda",
        )
        return cls(source, model.frame_size, stride, length, length, model.reach, model.listens, pin_memory)

    def iterate_windows(self) -> Generator[Window, None, None]:
        """Yield all the steps, in windows of one clip (B = 1)."""
        audio_source = self.source.audio if self.reads_audio else None
        audio = AudioReader(audio_source, self.source.add_warning) if audio_source else None
        try:
            steps: list[Frame] = []
            first_step = 0
            for step in self._read_steps():
                if len(steps) == min(self.window_length, max(first_step, self.first_window_length)):
                    yield self._create_window(steps, audio, first_step, is_last=False)
                    steps, first_step = [], first_step + len(steps)
                steps.append(step)
            if not self.times:
                raise self.source.make_empty_range_error()
            yield self._create_window(steps, audio, first_step, is_last=True)
        finally:
            if audio:
                audio.close()

    def _read_steps(self) -> Iterator[Frame]:
        grid = ConstantFrameRate(self.source.fps, _MAX_FRAME_DURATION_S)
        with_context = replace(self.source, start=self._skip_to_preroll(grid), end=math.inf)
        last_needed_index = -1
        with closing(with_context.read_frames(limit_long_side(self.source.shape, self.frame_size))) as frames:
            for count, (frame, filled) in enumerate(grid.fill_gaps(frames)):
                if count == 0:
                    self._first_processed_index = math.ceil(grid.current_index / self.stride)
                if self.source.is_in_range(frame.time):
                    self.times.append(frame.time)
                    self.positions.append(grid.current_index / self.stride - self._first_processed_index)
                    last_needed_index = grid.current_index + (
                        self._count_context(self.reach.future_s) if self.reach else 0
                    )
                elif frame.time >= self.source.end - TIME_TOLERANCE_S and min(filled, default=0) > last_needed_index:
                    return
                yield from (displayed for index, displayed in filled.items() if index % self.stride == 0)

    def _skip_to_preroll(self, grid: ConstantFrameRate) -> float:
        """Advance `grid` over the frames that no selected map depends on, and return the time to read from."""
        if self.reach is None or self.source.start <= self.source.first_timestamp:
            return self.source.start
        times = self.source.list_times_before(self.source.start)
        self.first_frame = len(times)
        trial_grid = replace(grid)
        indices = [trial_grid.assign_index(time) for time in times]
        first = bisect_right(indices, trial_grid.current_index - self._count_context(self.reach.past_s)) - 1
        if first < 1:
            return -math.inf
        for time in times[:first]:
            grid.assign_index(time)
        return (times[first - 1] + times[first]) / 2

    def _count_context(self, seconds: float) -> int:
        return math.ceil(seconds * self.source.fps) + _EXTRA_CONTEXT_STEPS * self.stride

    def _create_window(self, steps: list[Frame], audio: AudioReader | None, first_step: int, is_last: bool) -> Window:
        fps = self.source.fps / self.stride
        frames = allocate_frames((len(steps), *steps[0].image.shape), self.pin_memory)
        np.stack([step.image for step in steps], out=frames.numpy())
        audio_frames = None
        if audio:
            length = get_audio_frame_length(fps, SAMPLE_RATE)
            first_samples = [round(self.audio_time(step.time) * SAMPLE_RATE) - length // 2 for step in steps]
            samples = np.stack([audio.read(first, length) for first in first_samples])
            self.is_audible = self.is_audible or bool(np.square(samples).mean((1, 2)).max() > SILENCE_POWER)
            audio_frames = torch.from_numpy(samples)[None]
        video, valid = frames.movedim(-1, 1)[None], torch.ones(1, len(steps), dtype=torch.bool)
        times = torch.tensor([[step.time for step in steps]], dtype=torch.float64)
        start = self._first_processed_index + first_step
        return Window(
            video,
            audio_frames,
            valid,
            fps,
            SAMPLE_RATE,
            start,
            is_last,
            times,
            first_processed_index=self._first_processed_index,
        )
