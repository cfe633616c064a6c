import sys
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image
from scipy.io import wavfile

from avsal_torch import InputError, load_model, predict
from avsal_torch.inference.window_reader import WindowReader
from avsal_torch.media.inputs import Input
from tests.images import generate_face_scene, measure_correlation
from tests.media.encode import encode_video

VIDEO, AUDIO = generate_face_scene(2.4)
FRAMES, WAVEFORM = VIDEO[0].mul(255).round().byte().movedim(1, -1).numpy(), AUDIO[0, 0].numpy()
TIMES = np.arange(60) / 25


def make_rotation_setter(degrees, **flips):
    return lambda stream: stream.set_display_rotation(degrees, **flips)


def set_anamorphic_aspect_ratio(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(4, 3)


EQUIVALENT_ENCODINGS = {
    "clean.mp4": {},
    "café, take=2 [final]: a.mp4": {},
    "rotated_90.MOV": {"frames": np.rot90(FRAMES, -1, (1, 2)), "prepare": make_rotation_setter(90)},
    "rotated_180.mp4": {"frames": np.rot90(FRAMES, 2, (1, 2)), "prepare": make_rotation_setter(180)},
    "rotated_270.mp4": {"frames": np.rot90(FRAMES, 1, (1, 2)), "prepare": make_rotation_setter(-90)},
    "mirrored.mp4": {"frames": FRAMES[:, :, ::-1], "prepare": make_rotation_setter(0, hflip=True)},
    "anamorphic.mp4": {"size": (240, 180), "prepare": set_anamorphic_aspect_ratio},
    "timestamp_offset.ts": {"times": TIMES + 600, "audio_start": 600},
    "delayed_video.mp4": {"times": TIMES + 2, "waveform": np.r_[WAVEFORM[:32000][::-1], WAVEFORM]},
    "reordered.avi": {"options": {"crf": "12", "bf": "3"}, "audio_codec": "pcm_s16le"},
    "no_duration.webm": {
        "codec": "libvpx-vp9",
        "options": {"crf": "10", "b": "0", "deadline": "realtime"},
        "audio_codec": "libopus",
        "muxer_options": {"live": "1"},
    },
    "ten_bit.mov": {"pixels": "yuv422p10le", "audio_codec": "pcm_s24le", "sample_rate": 96000},
    "full_range.avi": {
        "codec": "mjpeg",
        "pixels": "yuvj420p",
        "options": {"qmax": "2"},
        "audio_codec": "pcm_u8",
        "sample_rate": 22050,
        "layout": "mono",
    },
    "surround.mkv": {"audio_codec": "ac3", "layout": "5.1"},
    "quiet.mkv": {"waveform": WAVEFORM / 32, "audio_codec": "flac"},
    "doubled_frames.mp4": {"frames": FRAMES.repeat(2, 0), "fps": 50},
    "large.mp4": {"size": (1920, 1080), "options": {"preset": "ultrafast"}},
    "variable_rate.mp4": {"frames": FRAMES[np.arange(60) % 10 < 8], "times": TIMES[np.arange(60) % 10 < 8]},
}


@pytest.fixture(scope="module")
def tensor_output(paper):
    return paper(VIDEO, AUDIO)


@pytest.fixture(scope="module")
def spectral_residual():
    """A fast model whose maps depend on the frames, for tests of decoding alone."""
    return load_model("sr")


@pytest.mark.parametrize("name", EQUIVALENT_ENCODINGS)
def test_predict_on_encoded_file_matches_forward_on_tensors(name, paper, tensor_output, tmp_path):
    arguments = {"frames": FRAMES, "waveform": WAVEFORM} | EQUIVALENT_ENCODINGS[name]
    result = predict(encode_video(tmp_path / name, **arguments), paper)
    assert result.saliency.shape == (len(arguments["frames"]), 90, 160)
    assert np.all(np.diff(result.time) > 0)
    assert result.time[0] == pytest.approx(arguments.get("times", TIMES)[0], abs=0.1)
    assert result.notes == []
    indices = ((result.time - result.time[0]) * 25 + 0.1).astype(int)
    assert measure_correlation(result.saliency, tensor_output.saliency[0, indices]) > 0.93
    assert measure_correlation(result.streams["audio"], tensor_output.streams["audio"][0, indices]) > 0.85


EDGE_CASES = {
    "one_frame.mp4": {"frames": FRAMES[:1]},
    "three_frames.mp4": {"frames": FRAMES[:3]},
    "portrait_odd.mp4": {"frames": FRAMES[:9, :89, :51], "pixels": "yuv444p"},
    "tiny.mp4": {"frames": FRAMES[:9], "size": (16, 10)},
    "one_fps.mp4": {"frames": FRAMES[::25], "fps": 1},
    "slow_motion.mp4": {"frames": FRAMES, "fps": 240},
    "black.mp4": {"frames": 0 * FRAMES[:9]},
    "letterbox.mp4": {"frames": np.pad(FRAMES[:9], ((0, 0), (35, 35), (0, 0), (0, 0)))},
    "short_audio.mp4": {"frames": FRAMES, "waveform": WAVEFORM[:8000]},
    "one_hour_gap.mkv": {"frames": FRAMES[:9], "times": TIMES[:9] + 3600 * (TIMES[:9] > 0.2)},
    "animated.gif": {"frames": FRAMES[:9], "codec": "gif", "pixels": "rgb8", "waveform": None, "fps": 10},
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_predict_returns_one_finite_map_per_frame(name, paper, tmp_path):
    result = predict(encode_video(tmp_path / name, **{"waveform": WAVEFORM} | EDGE_CASES[name]), paper)
    assert len(result.saliency) == len(result.time) == len(EDGE_CASES[name]["frames"])
    assert np.isfinite(result.saliency).all() and result.saliency.min() >= 0


@pytest.mark.parametrize(("video_start", "audio_start"), [(0, 0), (2, 0), (0, 0.48), (600, 599)])
@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "aac"), (".mkv", "flac"), (".ts", "ac3")])
def test_audio_stays_synchronized_with_video(video_start, audio_start, suffix, codec, paper, tmp_path):
    frames, waveform = np.zeros((40, 16, 16, 3), np.uint8), np.zeros(80000)
    frames[30] = 255
    click_index = round((video_start + 30 / 25 - audio_start) * 16000)
    waveform[click_index - 16 : click_index + 16] = 0.8
    times = video_start + np.arange(40) / 25
    path = encode_video(
        tmp_path / f"a{suffix}", frames, waveform, times=times, audio_start=audio_start, audio_codec=codec
    )
    windows = list(WindowReader.for_model(paper, Input(path).open()).iterate_windows())
    assert torch.cat([window.video[0] for window in windows]).float().mean((1, 2, 3)).argmax() == 30
    assert abs(torch.cat([window.sound[0] for window in windows])[30, 0].argmax() - 640) < 50


@pytest.mark.parametrize(("waveform", "warning"), [(None, "no audio"), (0 * WAVEFORM, "the audio is silent")])
def test_missing_or_silent_audio_matches_visual_only_model(waveform, warning, paper, tmp_path):
    path = encode_video(tmp_path / "a.mp4", FRAMES[:20], waveform)
    result = predict(path, paper)
    assert len(result.notes) == 1 and result.notes[0].startswith(warning)
    visual = predict(path, "paper", overrides=["model.streams.audio=null"])
    np.testing.assert_allclose(result.saliency, visual.saliency, atol=1e-6)


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.avi", "a.mp4"])
def test_truncated_file_returns_preceding_frames_with_warning(name, spectral_residual, tmp_path):
    muxer_options = {"movflags": "+faststart"} if name == "a.mp4" else None
    path = encode_video(tmp_path / name, FRAMES, muxer_options=muxer_options, options={"crf": "2", "bf": "0"})
    complete = predict(path, spectral_residual)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5 | 1])
    result = predict(path, spectral_residual)
    assert 15 < len(result.time) < 55
    np.testing.assert_allclose(result.saliency[:14], complete.saliency[:14], atol=1e-4)
    assert any("damaged" in warning for warning in result.notes)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv"])
def test_truncated_packet_gives_same_frame_count_with_and_without_threads(suffix, tmp_path):
    path = encode_video(
        tmp_path / f"a{suffix}", FRAMES, muxer_options={"movflags": "+faststart"} if suffix == ".mp4" else None
    )
    with av.open(str(path)) as container:
        truncated_packet = list(container.demux())[55]
    path.write_bytes(path.read_bytes()[: truncated_packet.pos + truncated_packet.size // 2])
    for is_cpu_saturated in (False, True):
        source = replace(Input(path).open(), is_cpu_saturated=is_cpu_saturated)
        assert len(list(source.read_frames((9, 16)))) == 55
        assert source.warnings or suffix == ".mkv"  # The Matroska demuxer silently drops the partial packet.


@pytest.mark.parametrize("second_start", [11.2, 10, 0])
def test_concatenated_files_of_different_sizes_have_continuous_timestamps(second_start, spectral_residual, tmp_path):
    times = TIMES[:30] + 10
    first = encode_video(tmp_path / "a.ts", FRAMES[:30], times=times).read_bytes()
    second = encode_video(tmp_path / "b.ts", FRAMES[30:], times=times - 10 + second_start, size=(80, 44)).read_bytes()
    (tmp_path / "concatenated.ts").write_bytes(first + second)
    result = predict(tmp_path / "concatenated.ts", spectral_residual)
    np.testing.assert_allclose(np.diff(result.time), [0.04] * 59, atol=1e-4)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.avi", "a.h264"])
def test_start_and_end_select_frames_by_file_timestamp(name, tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (400, 16, 16, 3), np.uint8)
    path = encode_video(tmp_path / name, frames, options={"g": "30"})
    model = load_model("mms", ["model.streams.temporal=null", "model.streams.spatial.side=16", "model.size=16"])
    complete = predict(path, model)
    excerpt = predict(path, model, start=complete.time[300], end=complete.time[325])
    np.testing.assert_allclose(excerpt.time, complete.time[300:325])
    np.testing.assert_allclose(excerpt.saliency, complete.saliency[300:325], atol=1e-4)
    with pytest.raises(InputError, match="no frame lies in the requested range"):
        predict(path, model, start=100)


def test_permuted_timestamps_are_sorted_without_reordering_frames(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 240, 8, dtype=np.uint8)[:, None, None, None], (30, 16, 16, 3))
    path = encode_video(tmp_path / "a.avi", ramp, options={"x264-params": "bframes=3:b-adapt=0:scenecut=0"})
    with av.open(str(path)) as container:
        assert np.any(np.diff([frame.time for frame in container.decode(video=0)]) < 0)
    frames = list(Input(path).open().read_frames((16, 16)))
    assert np.all(np.diff([frame.image.mean() for frame in frames]) > 0)
    np.testing.assert_allclose(np.diff([frame.time for frame in frames]), 0.04)


def write_wav(path, waveform):
    wavfile.write(path, 16000, waveform)
    return path


def test_invalid_file_errors_name_the_cause(tmp_path, paper):
    write_wav(tmp_path / "audio_only.wav", WAVEFORM)
    complete = encode_video(tmp_path / "whole.mp4", FRAMES).read_bytes()
    for name, content in {
        "no_index": complete[: len(complete) // 2],
        "empty": b"",
        "page": b"<html>404</html>",
    }.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    expected_messages = {
        "audio_only.wav": "no video stream",
        "no_index.mp4": "index is missing",
        "empty.mp4": "is empty",
        "page.mp4": "web page",
        "wholee.mp4": "did you mean",
    }
    for name, message in expected_messages.items():
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            predict(tmp_path / name, paper)


def test_predict_on_frame_directory_with_audio_matches_forward(paper, tmp_path):
    (tmp_path / "frames").mkdir()
    for index, image in enumerate(FRAMES):
        Image.fromarray(image).save(tmp_path / "frames" / f"Frame{index}.PNG")
    (tmp_path / "frames" / "._Frame0.PNG").write_bytes(b"a resource fork")
    result = predict(tmp_path / "frames", paper, fps=25, audio=write_wav(tmp_path / "a.wav", WAVEFORM))
    expected = paper(torch.from_numpy(FRAMES).movedim(-1, 1)[None], AUDIO)
    np.testing.assert_allclose(result.time, TIMES)
    np.testing.assert_allclose(result.saliency, expected.saliency[0], atol=2e-3)


@pytest.mark.parametrize("transfer", [ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084])
def test_hdr_is_tone_mapped_to_original_sdr_colors(transfer, tmp_path):
    colors = np.random.default_rng(0).integers(40, 220, (6, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    frame = av.VideoFrame.from_ndarray(colors, "rgb24")
    frame.color_trc, frame.color_primaries = ColorTrc.BT709, ColorPrimaries.BT709
    hdr_image = frame.reformat(dst_color_trc=transfer, dst_color_primaries=ColorPrimaries.BT2020).to_ndarray()

    def set_hdr_metadata(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, ColorPrimaries.BT2020

    path = encode_video(tmp_path / "hdr.mov", np.stack([hdr_image] * 3), pixels="yuv420p10le", prepare=set_hdr_metadata)
    decoded = next(Input(path).open().read_frames((48, 64))).image[4::8, 4::8]
    error_without_tone_mapping, error = (
        np.abs(actual - colors[::16, ::16].astype(int)).mean() for actual in (hdr_image[::16, ::16], decoded)
    )
    assert error < 8 < error_without_tone_mapping / 2


def test_interlaced_video_uses_top_field(tmp_path):
    frames = np.zeros((3, 192, 256, 3), np.uint8)
    frames[:, ::2, 64:128] = frames[:, 1::2, 96:160] = 255  # The bar moves between the two fields.
    path = encode_video(tmp_path / "camcorder.mts", frames, options={"crf": "5", "x264-params": "tff=1"})
    decoded = next(Input(path).open().read_frames((48, 64))).image
    assert np.abs(decoded - frames[0, ::4, ::4].astype(int)).mean() < 3


def test_unavailable_gpu_decoder_falls_back_to_software(clip, monkeypatch):
    monkeypatch.setattr("avsal_torch.media.video._MIN_PIXELS_FOR_GPU_DECODING", 0)
    source = Input(clip).open()
    expected = [frame.image for frame in source.read_frames((45, 80))]
    for source.decoder_device in ("cuda:99", "mps" if sys.platform != "darwin" else "cuda"):
        np.testing.assert_array_equal([frame.image for frame in source.read_frames((45, 80))], expected)
