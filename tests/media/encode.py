"""Encoding of test videos with configurable codecs, containers and timestamps."""

from fractions import Fraction

import av
import numpy as np


def encode_video(
    path,
    frames,
    waveform=None,
    *,
    times=None,
    fps=25,
    codec="libx264",
    pixels="yuv420p",
    size=None,
    options=None,
    prepare=lambda stream: None,
    audio_codec="aac",
    sample_rate=48000,
    layout="stereo",
    audio_start=0.0,
    muxer_options=None,
):
    """Encode `frames` (T, H, W, 3) uint8 and a mono 16 kHz `waveform`, and return `path`.

    `pixels` is the pixel format, and `prepare` is called with the video stream before encoding.
    """
    times = np.arange(len(frames)) / fps if times is None else times
    with av.open(str(path), "w", options=muxer_options) as container:
        video = container.add_stream(codec, fps, options or {"crf": "12", "preset": "veryfast"})
        video.codec_context.width, video.codec_context.height = size or frames.shape[2:0:-1]
        video.codec_context.pix_fmt = pixels
        prepare(video)
        audio = None if waveform is None else container.add_stream(audio_codec, sample_rate, layout=layout)
        packets = []
        for image, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts, frame.time_base = round(time * fps), 1 / Fraction(fps)
            packets += video.encode(frame)
        packets += video.encode()
        if audio:
            samples = av.AudioFrame.from_ndarray(np.array(waveform, np.float32)[None], "flt", "mono")
            samples.sample_rate, samples.time_base = 16000, Fraction(1, 16000)
            samples.pts = round(audio_start * 16000)
            packets += audio.encode(samples) + audio.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path
