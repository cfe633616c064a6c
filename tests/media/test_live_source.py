import errno

import av

from avsal_torch.media import live_source


class MockAvfoundationCamera:
    """A mock of FFmpeg's AVFoundation input, which raises EAGAIN whenever no frame is available."""

    def __init__(self, container):
        self.container, self.streams, self.packets = container, container.streams, container.demux(video=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.container.close()

    def demux(self, streams):
        for packet in self.packets:
            yield packet
            raise av.error.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")


def test_macos_camera_is_opened_with_frame_rate_and_retried_on_eagain(clip, monkeypatch):
    def open_camera(address, mode, format, options, original_open=av.open):
        if (address, format, options) != ("0:none", "avfoundation", {"framerate": "30"}):
            raise av.error.OSError(errno.EIO, "Input/output error")
        return MockAvfoundationCamera(original_open(str(clip)))

    monkeypatch.setattr(live_source.sys, "platform", "darwin")
    monkeypatch.setattr(av, "open", open_camera)
    camera = live_source.LiveSource("camera:0", 80)
    assert len(list(camera.read_captures())) + camera.dropped_frame_count == 50
