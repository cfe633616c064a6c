"""Batches of clips: validating the tensors that a user passes, splitting them into windows, and collating windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from avsal_torch.errors import InputError
from avsal_torch.features.window import Window
from avsal_torch.ops.resampling import check_fps, extract_audio_frames
from avsal_torch.utils.devices import upload

_MAX_CHANNELS = 32
_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE = 1000, 768_000
_RANGE_TOLERANCE = 0.25  # Resampled or generated images leave 0..1 by a little; standardized ones by far more.
_MAX_AMPLITUDE = 100  # Audio may exceed 1 too, but not as far as unscaled 16-bit samples.


@dataclass
class InputBatch:
    """The arguments of `SaliencyModel.forward`. `lengths` (B,) is on the CPU."""

    video: Tensor
    audio: Tensor | None
    fps: float
    sample_rate: int
    lengths: Tensor

    @classmethod
    def from_tensors(
        cls, video: Tensor, audio: Tensor | None, fps: float, sample_rate: int, lengths: Tensor | Sequence[int] | None
    ) -> "InputBatch":
        """Validate the types and shapes of the arguments of `SaliencyModel.forward`. `windows` checks their values."""
        check_layout(video, audio, sample_rate)
        check_fps(float(fps))
        clip_count, frame_count = video.shape[:2]
        counts = torch.as_tensor([frame_count] * clip_count if lengths is None else lengths).cpu()
        if (
            counts.shape != (clip_count,)
            or counts.is_floating_point()
            or counts.min() < 1
            or counts.max() > frame_count
        ):
            raise InputError(f"lengths must be {clip_count} integers from 1 to {frame_count}, got {counts.tolist()}")
        has_samples = audio is not None and audio.shape[-1] > 0
        return cls(video, audio if has_samples else None, float(fps), int(sample_rate), counts.long())

    @property
    def valid(self) -> Tensor:
        """(B, T): false on padding."""
        return torch.arange(self.video.shape[1]) < self.lengths[:, None]

    def split(self, max_clips: int) -> Iterator["InputBatch"]:
        """Yield the clips in batches of at most `max_clips`."""
        for first in range(0, len(self.video), max_clips):
            part = slice(first, first + max_clips)
            audio = None if self.audio is None else self.audio[part]
            yield replace(self, video=self.video[part], audio=audio, lengths=self.lengths[part])

    def get_step_positions(self, stride: int) -> Tensor:
        """Return each frame's fractional position (B, T) among the steps, which are every `stride`-th frame."""
        return torch.minimum(torch.arange(self.video.shape[1]).double() / stride, self._get_last_steps(stride))

    def iterate_windows(self, stride: int, length: int) -> Iterator[Window]:
        """Yield every `stride`-th frame, `length` at a time. Padding becomes a clip's last frame, and silence."""
        video, audio, last_steps = self.video[:, ::stride], self._mask_audio_padding(), self._get_last_steps(stride)
        fps = self.fps / stride
        for start in range(0, video.shape[1], length):
            end = min(start + length, video.shape[1])
            frames, index = video[:, start:end], torch.arange(start, end)
            if end - 1 > last_steps.min():
                ends = last_steps[:, 0].tolist()
                clips = [clip[min(start, last) : min(end, last + 1)] for clip, last in zip(video, ends, strict=True)]
                frames = _pad_clips(clips, torch.empty_like(frames))
            sound = None if audio is None else extract_audio_frames(audio, index, fps, self.sample_rate)
            check_range(frames, sound)
            yield Window(frames, sound, index <= last_steps, fps, self.sample_rate, start, end == video.shape[1])

    def _get_last_steps(self, stride: int) -> Tensor:
        return (self.lengths[:, None] - 1) // stride

    def _mask_audio_padding(self) -> Tensor | None:
        if self.audio is None:
            return None
        ends = upload((self.lengths.double() * self.sample_rate / self.fps).round().long(), self.audio.device)
        return self.audio.where(torch.arange(self.audio.shape[-1], device=ends.device) < ends[:, None, None], 0)


def collate_windows(windows: Sequence[Window], pin_memory: bool) -> Window:
    """Combine whole clips into one window, padded as by `InputBatch.windows`.

    Args:
        windows: One uint8 clip each, of one frame shape and rate, with the longest first.
        pin_memory: Whether the frames are page-locked.
    """
    first = windows[0]
    if len(windows) == 1:
        return first
    buffer = allocate_frames((len(windows), first.video.shape[1], *first.video.shape[-2:], 3), pin_memory)
    video = _pad_clips([window.video[0] for window in windows], buffer.movedim(-1, 2))

    def pad_field(name: str) -> Tensor:
        return pad_sequence([getattr(window, name)[0] for window in windows], batch_first=True)

    sound = None if first.sound is None else pad_field("sound")
    return replace(first, video=video, sound=sound, valid=pad_field("valid"), times=pad_field("times"))


def allocate_frames(shape: tuple[int, ...], pin_memory: bool) -> Tensor:
    """Return an uninitialized uint8 tensor on the host, which is page-locked if `pin_memory` is set."""
    if pin_memory:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
    return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy requests huge pages, which saves page faults.


def check_layout(video: Tensor, audio: Tensor | None, sample_rate: int) -> None:
    """Raise `InputError` unless `video` is (B, T, 3, H, W) and `audio` is (B, C, N), in dtypes that a model takes."""
    if not isinstance(video, Tensor) or not isinstance(audio, Tensor | None):
        raise InputError("video and audio must be torch tensors; use avsal_torch.read_clip or predict for files")
    if video.ndim != 5 or video.shape[2] != 3 or 0 in video.shape:
        hint = "; one clip is a batch as video[None]" if video.ndim == 4 else ""
        raise InputError(f"video must be (B, T, 3, H, W), got {tuple(video.shape)}{hint}")
    if video.dtype != torch.uint8 and not video.is_floating_point():
        raise InputError(f"video must be uint8 or floating point, got {video.dtype}")
    if audio is None:
        return
    if audio.ndim != 3 or len(audio) != len(video) or not 0 < audio.shape[1] <= _MAX_CHANNELS:
        raise InputError(f"audio must be (B, C, N) with B = {len(video)}, got {tuple(audio.shape)}")
    if not audio.is_floating_point():
        raise InputError(f"audio must be floating point in -1..1, got {audio.dtype}")
    if not _MIN_SAMPLE_RATE <= sample_rate <= _MAX_SAMPLE_RATE:
        raise InputError(f"sample_rate must be from {_MIN_SAMPLE_RATE} to {_MAX_SAMPLE_RATE} Hz, got {sample_rate}")


def check_range(video: Tensor, audio: Tensor | None) -> None:
    """Raise `InputError` for NaN, for floating-point `video` far outside 0..1, and for `audio` far outside -1..1."""
    if video.is_floating_point():
        low, high = torch.stack(video.detach().aminmax()).tolist()
        if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
            raise InputError(f"floating-point video must be in 0..1, got values from {low:.3g} to {high:.3g}")
    if audio is not None and not (peak := audio.detach().abs().max().item()) <= _MAX_AMPLITUDE:
        raise InputError(f"audio must be in -1..1, got an amplitude of {peak:.3g}")


def _pad_clips(clips: Sequence[Tensor], output: Tensor) -> Tensor:
    """Copy clips (frames, 3, H, W) into `output` (B, T, 3, H, W), and repeat each one's last frame up to T."""
    for index, clip in enumerate(clips):
        output[index, : len(clip)], output[index, len(clip) :] = clip, clip[-1]
    return output
