"""Running a model on one frame at a time."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.features.background import BackgroundExecutor
from avsal_torch.features.input_batch import check_layout, check_range
from avsal_torch.features.state import ClipState
from avsal_torch.features.window import Window
from avsal_torch.model import Output, SaliencyModel
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.ops.resampling import check_fps, get_audio_frame_length
from avsal_torch.presets.factory import load_model
from avsal_torch.utils.threads import limit_torch_threads


class Live:
    """Runs a model frame by frame. Each map depends only on the frames so far, and the state does not grow.

    Args:
        model: A loaded model; or a preset or model directory, which runs on the GPU if there is one.
        fps: The frame rate at which frames will be pushed.
        sample_rate: The audio sample rate, in Hz.

    Example:
        >>> live = Live("mms", fps=25)
        >>> live.push(torch.rand(90, 160, 3), torch.zeros(640)).saliency.shape
        torch.Size([90, 160])
    """

    def __init__(self, model: str | SaliencyModel = "default", fps: float = 30, sample_rate: int = 16000) -> None:
        check_fps(fps)
        self.model = model if isinstance(model, SaliencyModel) else load_model(model, device="auto")
        self.fps, self.sample_rate = fps, sample_rate
        self._frame_count = 0
        self._video_shape: tuple[int, ...] = ()
        self._state: ClipState = {}
        self._executor = BackgroundExecutor()
        self._audio = torch.zeros(2, get_audio_frame_length(fps, sample_rate))

    @torch.inference_mode()
    def push(self, frame: np.ndarray | Tensor, samples: np.ndarray | Tensor | None = None) -> Output:
        """Predict the maps of the next frame. A frame of another size starts a new clip.

        Args:
            frame: RGB, (H, W, 3) or (3, H, W), uint8 or 0..1.
            samples: (N,) or (C, N): the audio since the previous frame. None is silence.

        Returns:
            The final map and each stream's, all (h, w).
        """
        image, audio_length = _to_tensor(frame), self._audio.shape[1]
        if image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]):
            raise InputError(f"frame must be (H, W, 3) or (3, H, W), got {tuple(image.shape)}")
        video = (image.movedim(2, 0) if image.shape[2] == 3 else image)[None, None]
        new_audio = torch.zeros(1, audio_length // 2) if samples is None else torch.atleast_2d(_to_tensor(samples))
        check_layout(video, new_audio[None], self.sample_rate)
        audio = torch.cat([self._audio, new_audio[:2].to(self._audio).expand(2, -1)], 1)[:, -audio_length:]
        check_range(video, audio)
        self._audio = audio
        if video.shape != self._video_shape:
            self._video_shape, self._frame_count, self._state = video.shape, 0, {}
        valid = torch.ones(1, 1, dtype=torch.bool)
        window = Window(
            video,
            audio[None, None],
            valid,
            self.fps,
            self.sample_rate,
            self._frame_count,
            last=False,
            live=True,
            executor=self._executor,
        )
        self._frame_count += 1
        # On one small frame, torch's other threads would only spin on the core that keyframes need.
        with nullcontext() if self.model.is_heavy else limit_torch_threads(1):
            (features,) = self.model.observe([window], state=self._state)
            saliency, streams = self.model.fuse(features, self.model.get_map_shape(get_spatial_shape(video)))
        return Output(saliency[0, 0], {name: maps[0, 0] for name, maps in streams.items()})


def _to_tensor(values: np.ndarray | Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))
