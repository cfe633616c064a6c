"""Helpers that serve the viewer and read back what its pages render."""

import base64
import io
import json
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from avsal_torch import load_model
from avsal_torch.outputs.visualization.heatmap import get_palette, to_heatmap_levels
from avsal_torch.viewer.api import PredictionOptions, serve_viewer
from avsal_torch.viewer.media_source import ViewOptions

SPECIAL_CHARACTER_NAME = "<img src=x onerror=alert(1)> \"&'#%"  # needs escaping in HTML, URLs and CSV


def require_executable(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"this test requires {names[0]} on PATH")


def serve_paths(*paths, models=(), output=None, **view_options):
    prediction_options = PredictionOptions(
        lambda: [load_model(name) for name in models], ["--model"] if models else [], output_directory=output
    )
    return serve_viewer(list(map(Path, paths)), prediction_options, ViewOptions(**view_options))


def fetch_json(url):
    return json.load(urllib.request.urlopen(url))


def fetch_block(url):
    return json.loads(urllib.request.urlopen(url).read().decode().partition("(")[2][:-2])


def seek_to(page, seconds):
    page.eval_on_selector("#scrubber", "(scrubber, time) => { scrubber.value = time; scrubber.oninput() }", seconds)


def decode_alpha(data_url):
    """Return the alpha channel of an image in [0, 1], resized to the map shape (90, 160)."""
    image = Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1])))
    return np.array(image.getchannel("A").resize((160, 90))) / 255


def read_overlay_alpha(page, render_key, panel_index=0):
    """Wait until a panel has rendered `render_key` ("<layer> <frame> <query>"), and return its overlay's alpha."""
    overlay = page.locator(".overlay").nth(panel_index)
    expect(overlay).to_have_attribute("data-rendered", render_key)
    return decode_alpha(overlay.evaluate("canvas => canvas.toDataURL()"))


def compute_expected_alpha(maps, scale="unit"):
    return get_palette()[to_heatmap_levels(maps, scale), 3]


def hide_markers(page):
    page.fill("#points", "0")
    if page.is_visible("#gaze"):
        page.uncheck("#gaze")
