"""`avsal live --view`, on a file and on a real RTSP server."""

import queue
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from avsal_torch import InputError, load_model, load_result
from avsal_torch.media import live_source
from avsal_torch.viewer.live import run_live
from tests.viewer.helpers import read_overlay_alpha, require_executable

TIMEOUT_MS = 30_000


@contextmanager
def open_live_page(page, source, **options):
    """Start `run_live`, open its page before the first frame, and yield the future of the call."""
    urls, page_opened = queue.Queue(), threading.Event()

    def on_server_start(url):
        urls.put(url)
        page_opened.wait(30)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_live, load_model("mms"), source, on_server_start=on_server_start, **options)
        page.goto(urls.get(timeout=30))
        expect(page.locator("#banner")).to_have_text("Waiting for the first frame.")
        page_opened.set()
        yield future


def test_controls_work_after_source_has_ended(page, gaze_directory):
    with open_live_page(page, str(gaze_directory / "clip0.mp4")) as future:
        expect(page.locator("#banner")).to_have_text("The source has ended.", timeout=TIMEOUT_MS)
        future.result()
    expect(page.locator("figcaption")).to_contain_text("mms")
    page.fill("#points", "0")
    saliency_alpha = read_overlay_alpha(page, "saliency")
    page.check("input[value=spatial]")
    assert np.abs(read_overlay_alpha(page, "spatial") - saliency_alpha).max() > 0.1
    page.fill("#opacity", "0")
    assert not read_overlay_alpha(page, "spatial").any()


@pytest.fixture
def rtsp_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    disabled_protocols = "".join(f"{protocol}: false\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
    settings = (
        f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\nreadTimeout: 60s\n"
        f"{disabled_protocols}paths: {{camera: {{}}}}"
    )
    (tmp_path / "server.yml").write_text(settings)
    with subprocess.Popen(
        [require_executable("mediamtx"), tmp_path / "server.yml"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            next(line for line in server.stdout if "[RTSP]" in line)
            yield f"rtsp://127.0.0.1:{port}/camera"
        finally:
            server.kill()


@contextmanager
def publish_rtsp_stream(url):
    """Publish a video of a moving square, and yield an event. No frame is sent while the event is clear."""
    sending, started, stopping = threading.Event(), threading.Event(), threading.Event()

    def publish_frames():
        with av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream("libx264", 25, {"tune": "zerolatency", "g": "5"}, width=160, height=90)
            start_time = time.monotonic()
            while not stopping.wait(0.04):
                if sending.is_set():
                    index = round(25 * (time.monotonic() - start_time))
                    image = np.full((90, 160, 3), 60, np.uint8)
                    image[30:50, 2 * index % 140 :][:, :20] = 250
                    frame = av.VideoFrame.from_ndarray(image, "rgb24")
                    frame.pts = index
                    container.mux(stream.encode(frame))
                    started.set()

    sending.set()
    with ThreadPoolExecutor(1) as pool:
        publisher = pool.submit(publish_frames)
        try:
            assert started.wait(30)
            yield sending
        finally:
            stopping.set()
        publisher.result()


def test_rtsp_stream_stalls_resumes_and_ends(page, rtsp_url, tmp_path):
    with ExitStack() as stack:
        with publish_rtsp_stream(rtsp_url) as sending:
            future = stack.enter_context(open_live_page(page, rtsp_url, output_directory=tmp_path / "out"))
            assert read_overlay_alpha(page, "saliency").any()
            sending.clear()
            expect(page.locator("#banner")).to_contain_text("has stalled", timeout=TIMEOUT_MS)
            page.check("input[value=temporal]")
            read_overlay_alpha(page, "temporal")
            sending.set()
            expect(page.locator("#banner")).to_be_hidden(timeout=TIMEOUT_MS)
        expect(page.locator("#banner")).to_have_text("The source has ended.", timeout=TIMEOUT_MS)
        future.result()
    (path,) = (tmp_path / "out").glob("*.npz")
    assert np.diff(load_result(path).time).max() > 2


def test_rtsp_stream_without_data_times_out(page, rtsp_url, monkeypatch):
    monkeypatch.setattr(live_source, "_TIMEOUT_S", 3)
    with publish_rtsp_stream(rtsp_url) as sending, open_live_page(page, rtsp_url) as future:
        read_overlay_alpha(page, "saliency")
        sending.clear()
        expect(page.locator("#banner")).to_have_text(
            "The source disconnected: no data arrived for 3 s.", timeout=TIMEOUT_MS
        )
        with pytest.raises(InputError, match="no data arrived"):
            future.result()
