"""Encoding of a result as panel metadata, timeline and blocks. Reports store these keys, so they must not change."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from avsal_torch.fusion import Fusion
from avsal_torch.inference.results import Result
from avsal_torch.ops.peaks import attention_points
from avsal_torch.outputs.visualization.heatmap import get_palette_bytes, get_stream_display_max, to_heatmap_levels
from avsal_torch.presets.factory import build_fusion
from avsal_torch.viewer.fusion_display import get_influence_label
from avsal_torch.viewer.pages import BLOCK_FRAME_COUNT, encode_data_url, to_data_script
from avsal_torch.viewer.summaries import describe_model

_MAX_ATTENTION_POINTS = 10
_MAX_TIMELINE_SAMPLES = 1500  # about one per pixel of screen width
_DISPLAY_MAX_SAMPLES = 50  # frames from which a stream's maximum is estimated
_AUDIO_PEAK_LABEL = "localization confidence"


@dataclass
class PanelData:
    """Encodes a result for the page. Layer 0 is the fused map, and layer i is the map of stream i - 1.

    Attributes:
        result: The result.
    """

    result: Result

    @cached_property
    def fusion(self) -> Fusion:
        """The fusion module that produced the result."""
        return build_fusion(self.result.config["model"], self.result.config["fusion_state"])

    def build_metadata(self) -> dict[str, Any]:
        """Return the data that the page needs before it loads any block."""
        result = self.result
        return describe_model(result.config) | {
            "config": result.config["model"],
            "shape": result.saliency.shape[1:],
            "time": result.time.round(4).tolist(),
            "firstFrame": result.first_frame,
            "cuts": result.cuts.tolist(),
            "layers": ["saliency", *result.streams],
            "hasFaces": self._has_faces,
            "notes": list(result.notes),
            "timeline": self.compute_timeline(),
        }

    @torch.inference_mode()
    def compute_timeline(self, fusion: Fusion | None = None) -> dict[str, Any]:
        """Compute each stream's fusion weight and each audio map's maximum, at evenly spaced frames.

        Args:
            fusion: A fusion to use instead of the stored one.

        Returns:
            The sampled timestamps under "time", and the series under "lines", with values in [0, 1].
        """
        frame_count = len(self.result.time)
        indices = np.unique(np.linspace(0, frame_count - 1, min(frame_count, _MAX_TIMELINE_SAMPLES)).astype(int))
        series: dict[tuple[str, bool, str], list[Tensor]] = {}
        for block in np.array_split(indices, -(-len(indices) // BLOCK_FRAME_COUNT)) if self.result.streams else []:
            streams, fusion = self._get_stream_maps(block), fusion or self.fusion
            for name, weights in fusion.influence(streams).items():
                series.setdefault((name, False, get_influence_label(fusion)), []).append(weights[0])
            for name, maps in fusion.with_role("heard", streams).items():
                series.setdefault((name, True, _AUDIO_PEAK_LABEL), []).append(maps[0].amax((1, 2)))
        lines = [
            {"name": name, "isSound": is_audio, "meaning": label, "values": _to_rounded_list(torch.cat(values))}
            for (name, is_audio, label), values in series.items()
        ]
        return {"time": self.result.time[indices].round(4).tolist(), "lines": lines}

    @torch.inference_mode()
    def encode_block(self, layer: int, block_index: int, fusion: Fusion | None = None) -> str | None:
        """Return a block's script, or None if an index is out of range. With `fusion`, layer 0 is recomputed."""
        start = block_index * BLOCK_FRAME_COUNT
        indices = np.arange(start, min(start + BLOCK_FRAME_COUNT, len(self.result.time)))
        if not len(indices) or layer > len(self.result.streams):
            return None
        if layer:
            name = list(self.result.streams)[layer - 1]
            content = encode_maps(self.result.streams[name][indices] / self._display_maxima[name], "unit")
        elif fusion is None:
            content = encode_maps(self.result.saliency[indices], self.result.scale)
        else:
            content = encode_maps(fusion(self._get_stream_maps(indices))[0].numpy(), fusion.scale)
        return to_data_script(content | {"faces": self._encode_faces(indices)})

    @cached_property
    def _display_maxima(self) -> dict[str, float]:
        step, roles = max(1, len(self.result.time) // _DISPLAY_MAX_SAMPLES), self.result.roles
        return {name: get_stream_display_max(roles[name], maps[::step]) for name, maps in self.result.streams.items()}

    @property
    def _has_faces(self) -> bool:
        return self.result.tracks is not None and len(self.result.tracks) > 0 and "picture" in self.result.config

    @cached_property
    def _track_times(self) -> np.ndarray:
        assert self.result.tracks is not None
        return np.ascontiguousarray(self.result.tracks["time_s"])

    def _get_stream_maps(self, indices: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.from_numpy(maps[indices])[None] for name, maps in self.result.streams.items()}

    def _encode_faces(self, indices: np.ndarray) -> list[Any]:
        """Return per frame and face: track ID, normalized x, y, width and height, and speaking probability or -1."""
        if (tracks := self.result.tracks) is None or not self._has_faces:
            return []
        times, (height, width) = self.result.time[indices], self.result.config["picture"]
        offsets = [*self._track_times.searchsorted(times), self._track_times.searchsorted(times[-1], "right")]
        rows = tracks[offsets[0] : offsets[-1]]
        boxes = np.c_[rows["x"], rows["y"], rows["width"], rows["height"]] / [width, height, width, height]
        table = np.c_[rows["face"], boxes, np.nan_to_num(rows["speaking"], nan=-1)].round(3).tolist()
        return [table[start - offsets[0] : stop - offsets[0]] for start, stop in pairwise(offsets)]


def encode_maps(maps: np.ndarray, scale: str) -> dict[str, Any]:
    """Encode `maps` (T, h, w) as one (T * h, w) heatmap PNG, and normalized attention points padded with -1."""
    points = attention_points(torch.from_numpy(np.array(maps)), _MAX_ATTENTION_POINTS)[..., :2].nan_to_num(-1)
    return {"heat": _encode_heatmap(to_heatmap_levels(maps, scale)), "points": _to_rounded_list(points)}


def encode_colorbar() -> str:
    """Return the data URL of an image of all 256 heatmap levels."""
    return _encode_heatmap(np.arange(256, dtype=np.uint8))


def _encode_heatmap(levels: np.ndarray) -> str:
    image = Image.fromarray(levels.reshape(-1, levels.shape[-1]))
    image.putpalette(get_palette_bytes().tobytes(), "RGBA")
    return encode_data_url(image, "png", compress_level=1)


def _to_rounded_list(values: Tensor) -> list[Any]:
    return values.double().round(decimals=3).tolist()
