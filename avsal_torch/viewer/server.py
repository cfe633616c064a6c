"""A loopback HTTP server for the viewer."""

import io
import json
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from mimetypes import guess_type
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from avsal_torch.errors import InputError

Query = dict[str, str]
# Maps a URL path relative to the root, and a query, to the response: text, a file, or None for 404.
Handler = Callable[[str, Query], str | Path | None]

_HEARTBEAT_PATH = "heartbeat.json"  # Pages poll it to detect that the server has stopped.
_CHUNK_BYTES = 1 << 20
_SHUTDOWN_POLL_INTERVAL_S = 0.05


@contextmanager
def run_server(handler: Handler, port: int = 0) -> Iterator[str]:
    """Serve `handler` on the loopback interface in a background thread, and yield the root URL.

    The URL contains a random token, which excludes other local users and any web page that guesses the port.
    """
    root = f"/{secrets.token_urlsafe(12)}/"

    class RequestHandler(_ContentRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            path = url.path.removeprefix(root) or "index.html"
            with suppress(ConnectionError):
                if not url.path.startswith(root):
                    return self.send_content(path, None)
                try:
                    content = "true" if path.endswith(_HEARTBEAT_PATH) else handler(path, dict(parse_qsl(url.query)))
                except (InputError, OSError) as error:
                    return self.send_content("error.json", json.dumps(str(error)), HTTPStatus.BAD_REQUEST)
                return self.send_content(path, content)

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), RequestHandler)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot serve on port {port}: {getattr(error, 'strerror', error)}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[_SHUTDOWN_POLL_INTERVAL_S], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{root}"
        finally:
            server.shutdown()


class _ContentRequestHandler(BaseHTTPRequestHandler):
    def send_content(self, path: str, content: str | Path | None, status: HTTPStatus = HTTPStatus.OK) -> None:
        """Send `content` with the MIME type of `path`. Range requests are supported, because video seeks use them."""
        if content is None:
            return self.send_error(HTTPStatus.NOT_FOUND)
        headers = {"Content-Type": guess_type(path)[0] or "text/plain", "Cache-Control": "no-store"}
        with io.BytesIO(content.encode()) if isinstance(content, str) else content.open("rb") as file:
            start, stop = 0, (size := file.seek(0, io.SEEK_END))
            if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                start, stop = int(byte_range[1]), min(int(byte_range[2] or size) + 1, size)
                if stop <= start:
                    return self.send_error(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
                status, headers["Content-Range"] = HTTPStatus.PARTIAL_CONTENT, f"bytes {start}-{stop - 1}/{size}"
            self.send_response(status)
            for key, value in (headers | {"Content-Length": str(stop - start)}).items():
                self.send_header(key, value)
            self.end_headers()
            for offset in range(file.seek(start), stop, _CHUNK_BYTES):
                self.wfile.write(file.read(min(_CHUNK_BYTES, stop - offset)))
        return None

    def log_message(self, *_: Any) -> None:
        pass
