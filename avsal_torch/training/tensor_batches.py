"""Parsing and validating the batches of a user's own DataLoader."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avsal_torch.errors import InputError

_FORMAT_MESSAGE = (
    "a batch must be video (B, T, 3, H, W), then any of audio (B, C, N) and gaze (B, T, h, w), or a dict of them"
)
_FIELD_BY_NDIM = {3: "audio", 4: "gaze"}


@dataclass
class TensorBatch:
    """The keyword `arguments` of `SaliencyModel.forward`, and optional `gaze` counts or densities (B, T, h, w)."""

    arguments: dict[str, Any]
    gaze: Tensor | None


def parse_tensor_batch(batch: Any, fps: float, sample_rate: int) -> TensorBatch:
    """Parse a tensor, a tuple or a dict. `fps` and `sample_rate` apply unless the batch has its own."""
    fields = _get_fields(batch)
    arguments = {name: fields.get(name) for name in ("video", "audio", "lengths")}
    for name, default in (("fps", fps), ("sample_rate", sample_rate)):
        rates = torch.as_tensor(
            fields.get(name, default), dtype=torch.float64
        ).unique()  # Collation gives one per clip.
        if len(rates) != 1:
            raise InputError(f"the clips of a batch must have the same {name}, but have {rates.tolist()}")
        arguments[name] = rates.item()
    gaze, video = fields.get("gaze"), fields["video"]
    if gaze is not None and (gaze.ndim != 4 or gaze.shape[:2] != video.shape[:2]):
        raise InputError(f"gaze must be (B, T, h, w) for video {tuple(video.shape)}, not {tuple(gaze.shape)}")
    if gaze is not None and not (gaze >= 0).all():
        raise InputError("gaze must be counts or densities, but has negative or NaN values; is it a log density?")
    return TensorBatch(arguments, gaze)


def _get_fields(batch: Any) -> Mapping[str, Any]:
    if hasattr(batch, "_asdict"):  # a named tuple, such as `read_clip` returns
        batch = batch._asdict()
    if isinstance(batch, Mapping):
        if not isinstance(batch.get("video"), Tensor):
            raise InputError(_FORMAT_MESSAGE)
        return batch
    video, *extras = batch if isinstance(batch, list | tuple) else [batch]
    extras = [tensor for tensor in extras if tensor is not None]
    fields = {_FIELD_BY_NDIM.get(getattr(tensor, "ndim", 0)): tensor for tensor in extras}
    if not isinstance(video, Tensor) or None in fields or len(fields) < len(extras):
        raise InputError(_FORMAT_MESSAGE)
    return {"video": video, **fields}  # type: ignore[dict-item]
