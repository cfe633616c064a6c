"""HTML rendering of the viewer's pages, and encoding of the data that they load."""

import base64
import io
import json
from functools import cache
from pathlib import Path
from typing import Any, Literal

from PIL import Image

BLOCK_FRAME_COUNT = 32  # frames per data block that a page loads

_ASSET_DIRECTORY = Path(__file__).parent / "assets"
_LAYOUTS = {"clip": "clip", "live": "clip", "study": "study"}
_SCRIPTS = {
    "clip": ["common", "panel", "block_cache", "clip_panel", "timeline", "fusion", "player", "clip"],
    "live": ["common", "panel", "live"],
    "study": ["common", "study"],
}


def render_page(page: Literal["clip", "live", "study"], metadata: dict[str, Any] | None) -> str:
    """Return a self-contained HTML page with `metadata` embedded. If that is None, the page fetches it."""
    before, _, after = _load_template(page).partition("/*metadata*/")
    # Escaping "<" prevents a file name from closing the script element.
    return before + json.dumps(metadata).replace("<", "\\u003c") + after


def to_data_script(content: object) -> str:
    """Wrap JSON-serializable `content` in a script. Unlike `fetch`, a script element also loads from file: URLs."""
    return f"document.currentScript.deliver({json.dumps(content)});"


def encode_data_url(image: Image.Image, image_format: str, **options: Any) -> str:
    """Encode an image as a data URL.

    Args:
        image: The image.
        image_format: "png" or "jpeg".
        **options: Encoder options for `Image.save`.

    Returns:
        A base64 `data:` URL.
    """
    image.save(buffer := io.BytesIO(), image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@cache
def _load_template(page: str) -> str:
    def read_asset(name: str) -> str:
        return (_ASSET_DIRECTORY / name).read_text("utf-8")

    substitutions = {
        "<!--body-->": read_asset(f"{_LAYOUTS[page]}.html"),
        "/*style*/": read_asset("viewer.css"),
        "/*scripts*/": "\n".join(read_asset(f"{name}.js") for name in _SCRIPTS[page]),
    }
    template = read_asset("base.html")
    for placeholder, text in substitutions.items():
        template = template.replace(placeholder, text)
    return template
