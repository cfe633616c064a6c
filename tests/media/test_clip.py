"""`read_clip`, and the display metadata of containers and codecs: crop, alpha and color matrix."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from avsal_torch import InputError, predict, read_clip
from avsal_torch.media import clip as clip_module
from tests.images import generate_face_scene
from tests.media.encode import encode_video

FRAMES = generate_face_scene(0.2)[0][0].movedim(1, -1).mul(255).byte().numpy()


def read_pixels(path, **options):
    return read_clip(path, **options).video.movedim(1, -1).numpy().astype(float)


def add_clean_aperture(path, width, height, x_offset, y_offset):
    """Add a `clap` box: the size of the displayed region, and the offset of its centre from the frame's."""
    data = bytearray(path.read_bytes())
    offset = data.rfind(b"moov")
    end = data.find(b"avcC", offset) - 4
    end += int.from_bytes(data[end : end + 4])
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, x_offset, 1, y_offset, 1)
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = data.find(parent, offset)
        data[offset - 4 : offset] = (int.from_bytes(data[offset - 4 : offset]) + len(box)).to_bytes(4)
    path.write_bytes(data[:end] + box + data[end:])
    return path


@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_frames_are_cropped_to_clean_aperture(quarter_turns, tmp_path):
    path = encode_video(
        tmp_path / "a.mov", FRAMES, prepare=lambda stream: stream.set_display_rotation(90 * quarter_turns)
    )
    add_clean_aperture(path, 80, 60, 20, -5)
    expected = np.rot90(FRAMES[:, 10:70, 60:140], quarter_turns, (1, 2))
    assert np.abs(read_pixels(path) - expected).mean() < 3
    downsampled = expected.reshape(5, -1, 2, expected.shape[2] // 2, 2, 3).mean((2, 4))
    assert np.abs(read_pixels(path, side=40) - downsampled).mean() < 5  # A shift of one pixel would give nearly 7.


@pytest.mark.parametrize("name", ["single.gif", "animated.gif", "a.mov"])
@pytest.mark.parametrize("gray_level", [0, 255])
def test_transparency_is_composited_as_for_png(name, gray_level, tmp_path):
    frames = np.zeros((2, 30, 40, 4), np.uint8)
    frames[0, 5:15, 5:15] = frames[1, 5:15, 5:25] = (gray_level, gray_level, gray_level, 255)
    first, second = map(Image.fromarray, frames)
    first.save(tmp_path / "reference.png")
    if name == "a.mov":
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream("qtrle", 25, width=40, height=30, pix_fmt="argb")
            for frame in (*(av.VideoFrame.from_ndarray(rgba, "rgba") for rgba in frames), None):
                container.mux(stream.encode(frame))
    else:
        first.save(tmp_path / name, save_all=True, append_images=[second] * (name == "animated.gif"), duration=40)
    np.testing.assert_array_equal(read_pixels(tmp_path / name)[0], read_pixels(tmp_path / "reference.png")[0])


def test_unsupported_color_matrix_is_named_in_error(tmp_path):
    path = encode_video(tmp_path / "a.mp4", FRAMES, options={"x264-params": "colormatrix=bt2020c"})
    with pytest.raises(InputError, match=r"BT\.2020 constant luminance"):
        read_clip(path)


def test_forward_on_read_clip_matches_predict(paper, tmp_path):
    """The video has a delayed first frame and a gap in its timestamps."""
    video, audio = generate_face_scene(1.6)
    indices = np.r_[5:20, 26:40]
    frames = video[0, indices].movedim(1, -1).mul(255).byte().numpy()
    path = encode_video(tmp_path / "a.mkv", frames, audio[0, 0].numpy(), times=indices / 25, audio_codec="flac")
    clip = read_clip(path)
    assert clip.video.shape == (35, 3, 90, 160) and clip.audio.shape == (2, 35 * 640)
    np.testing.assert_allclose(clip.time, np.arange(5, 40) / 25, atol=1e-3)
    maps = paper(clip.video[None], clip.audio[None], clip.fps, clip.sample_rate).saliency[0]
    np.testing.assert_allclose(maps[indices - 5], predict(path, paper).saliency, atol=0.05)


def test_read_clip_rejects_clip_over_memory_limit(clip, monkeypatch):
    monkeypatch.setattr(clip_module, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="pass side"):
        read_clip(clip)
    assert len(read_clip(clip, side=80).video) == 50


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_webm_transparency_is_composited_over_gray(codec, tmp_path):
    image = np.full((48, 64, 4), (250, 20, 20, 255), np.uint8)
    image[:, 32:, 3] = 0
    with av.open(tmp_path / "a.webm", "w") as container:
        stream = container.add_stream(codec, 25, {"auto-alt-ref": "0"}, width=64, height=48, pix_fmt="yuva420p")
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgba")))
        container.mux(stream.encode())
    clip = read_clip(tmp_path / "a.webm")
    assert clip.time.tolist() == pytest.approx([0, 0.04, 0.08])
    colors = clip.video[:, :, 24, [8, 56]].mT.float()
    np.testing.assert_allclose(colors, [[(250, 20, 20), (128, 128, 128)]] * 3, atol=8)


@pytest.mark.parametrize(
    ("size", "red_weight", "blue_weight"),
    [((1280, 720), 0.2126, 0.0722), ((1280, 536), 0.2126, 0.0722), ((720, 576), 0.299, 0.114)],
)
def test_untagged_video_uses_bt709_for_hd_and_bt601_otherwise(size, red_weight, blue_weight, tmp_path):
    red, green, blue = expected = np.array([200, 60, 30])
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = [(blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)]
    levels = np.rint([16 + luma * 219 / 255, *(128 + value * 224 / 255 for value in chroma)]).astype(np.uint8)
    planes = np.repeat(levels, np.array([4, 1, 1]) * np.prod(size) // 4).tobytes()
    (tmp_path / "a.y4m").write_bytes(f"YUV4MPEG2 W{size[0]} H{size[1]} F25:1 Ip C420\nFRAME\n".encode() + planes)
    np.testing.assert_allclose(read_pixels(tmp_path / "a.y4m")[0, 8, 8], expected, atol=3)


def test_multipage_tiff_warns_without_fps_and_is_clip_with_fps(tmp_path):
    first, *remaining = (Image.new("L", (32, 24), 20 * index) for index in range(10))
    first.save(path := tmp_path / "stack.tif", save_all=True, append_images=remaining)
    result = predict(path, "centre")
    assert len(result.time) == 1 and "only the first of its pages" in result.notes[0]
    clip = read_clip(path, fps=5)
    assert clip.video[:, 0, 0, 0].tolist() == list(range(0, 200, 20))
    assert clip.time.tolist() == pytest.approx(np.arange(10) / 5)
