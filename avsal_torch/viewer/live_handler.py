"""Request handler for `avsal live --view`."""

import json
import threading
import time
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from avsal_torch.inference.jobs import Predictor
from avsal_torch.ops.geometry import limit_long_side
from avsal_torch.outputs.visualization.heatmap import get_stream_display_max
from avsal_torch.viewer.pages import encode_data_url, render_page
from avsal_torch.viewer.panel_data import encode_colorbar, encode_maps
from avsal_torch.viewer.server import Query
from avsal_torch.viewer.summaries import describe_model

_MAX_LONG_SIDE = 640  # pixels
_STALL_TIMEOUT_S = 2.0
_POLL_TIMEOUT_S = 2.0  # Browsers throttle a hidden tab to one request per second.


class _LiveFrame(NamedTuple):
    image: np.ndarray
    maps: dict[str, np.ndarray]  # by layer name
    status: str
    publish_time: float


class LiveHandler:
    """Serves the latest frame, its maps, and the state of the source.

    Args:
        name: The page title.
        predictor: Provides the model and its config.
    """

    def __init__(self, name: str, predictor: Predictor) -> None:
        self._name, self._config = name, predictor.config
        self._roles, self._scale = predictor.model.roles, predictor.model.fusion.scale
        self._latest_frame: _LiveFrame | None = None
        self._end_message, self._end_acknowledged = "", threading.Event()
        self._last_poll_time = -np.inf

    def publish_frame(self, image: np.ndarray, maps: dict[str, np.ndarray], status: str) -> None:
        """Replace the latest frame with `image` (H, W, 3), its `maps` (h, w) by layer name, and a `status` line."""
        self._latest_frame = _LiveFrame(image, maps, status, time.monotonic())

    def publish_end(self, message: str) -> None:
        """Mark the source as ended. If a page is polling, wait until it acknowledges `message`, or time out."""
        self._end_message = message
        if time.monotonic() - self._last_poll_time < _POLL_TIMEOUT_S:
            self._end_acknowledged.wait(_POLL_TIMEOUT_S)

    def __call__(self, path: str, query: Query) -> str | None:
        layers = ["saliency", *self._roles]
        if path == "index.html":
            panel = describe_model(self._config) | {"config": self._config["model"], "layers": layers}
            return render_page("live", {"name": self._name, "panel": panel, "colorbar": encode_colorbar()})
        if path == "acknowledge.json":
            self._end_acknowledged.set()
            return "true"
        if path != "latest.json" or (layer := query.get("layer", "saliency")) not in layers:
            return None
        self._last_poll_time, frame, end_message = time.monotonic(), self._latest_frame, self._end_message
        message = end_message or _get_stall_message(frame)
        # After a stall or the end, send every layer, so that the page can switch layers without the server.
        encoded = self._encode_frame(frame, layers if message else [layer]) if frame else None
        return json.dumps({"message": message, "hasEnded": bool(end_message), "frame": encoded})

    def _encode_frame(self, frame: _LiveFrame, layers: list[str]) -> dict[str, Any]:
        def encode_layer(name: str) -> dict[str, Any]:
            maps = frame.maps[name][None]
            if name == "saliency":
                return encode_maps(maps, self._scale)
            return encode_maps(maps / get_stream_display_max(self._roles[name], maps), "unit")

        size = limit_long_side(frame.image.shape[:2], _MAX_LONG_SIDE)[::-1]
        image_url = encode_data_url(Image.fromarray(frame.image).resize(size, Image.Resampling.BILINEAR), "jpeg")
        return {"image": image_url, "status": frame.status, "layers": {name: encode_layer(name) for name in layers}}


def _get_stall_message(frame: _LiveFrame | None) -> str:
    if frame is None:
        return "Waiting for the first frame."
    elapsed = time.monotonic() - frame.publish_time
    return f"The source has stalled: no frame received for {elapsed:.0f} s." if elapsed > _STALL_TIMEOUT_S else ""
