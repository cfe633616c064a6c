import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from avsal_torch import InputError, read_clip
from avsal_torch.media.file_discovery import sort_naturally
from avsal_torch.media.images import read_image
from avsal_torch.media.inputs import Input, find_inputs
from tests.images import load_portrait

IMAGE = Image.fromarray(load_portrait(64)[:, :48].mul(255).byte().permute(1, 2, 0).numpy())


def measure_read_error(path, expected=IMAGE):
    return np.abs(np.array(read_image(path), float) - np.array(expected.convert("RGB"))).mean()


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=98)
    assert measure_read_error(tmp_path / "a.jpg") < 4


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("CMYK", "a.tif"), ("P", "a.png"), ("L", "a.bmp")])
def test_color_modes_are_converted_to_rgb(mode, name, tmp_path):
    IMAGE.convert(mode).save(tmp_path / name)
    assert measure_read_error(tmp_path / name, IMAGE.convert(mode)) < 1


def test_16_bit_grayscale_is_not_clipped(tmp_path):
    gray = np.array(IMAGE.convert("L"))
    gray[0, 0] = 255
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert measure_read_error(tmp_path / "a.png", Image.fromarray(gray)) < 0.1


def test_fully_transparent_image_is_uniform(tmp_path):
    transparent = IMAGE.copy()
    transparent.putalpha(0)
    transparent.save(tmp_path / "a.png")
    assert np.ptp(np.array(read_image(tmp_path / "a.png"))) == 0


def test_truncated_image_is_rejected(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:999])
    with pytest.raises(InputError, match="not a readable image"):
        read_image(tmp_path / "a.png")


def test_input_names_are_unique():
    rng = np.random.default_rng(0)
    parts = [["a", "b", "a/b"], ["x", "X", "a_x", "x_1", "x_mp4"], [".mp4", ".avi"]]
    for _ in range(200):
        paths = ["{}/{}{}".format(*map(rng.choice, parts)) for _ in range(8)]
        names = [item.name.casefold() for item in find_inputs(paths)]
        assert len(set(names)) == len(set(map(Path, paths)))
    assert [item.name for item in find_inputs(["a/x.mp4", "b/x.mp4", "y.mp4"])] == ["a_x", "b_x", "y"]


def test_heic_image_is_decoded(tmp_path):
    IMAGE.resize((1280, 960)).save(tmp_path / "a.HEIC", "HEIF", quality=90, enc_params={"preset": "ultrafast"})
    (item,) = find_inputs([tmp_path])
    assert item.open().shape == (960, 1280)
    assert np.abs(next(item.open().read_frames((48, 64))).image - np.array(IMAGE, float)).mean() < 8


@pytest.mark.parametrize("name", ["a.webp", "a.png"])
def test_animation_frames_have_timestamps_from_durations(name, tmp_path):
    first, *remaining = (Image.new("RGB", (8, 8), (level,) * 3) for level in (0, 100, 200))
    first.save(tmp_path / name, save_all=True, append_images=remaining, duration=[50, 150, 50], lossless=True)
    frames = list(find_inputs([tmp_path])[0].open().read_frames((4, 4)))
    assert [(round(time, 3), image.mean()) for time, image in frames] == [(0, 0), (0.05, 100), (0.2, 200)]


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("a.pgm", b"P5 900000 900000 255\n", "limit of 134 million"),
        ("a.y4m", b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n", "limit is 134 million"),
        ("a.y4m", b"YUV4MPEG2 W16 H16 F1:100000 C420\nFRAME\n", "fps must be"),
    ],
)
def test_out_of_range_header_is_rejected_before_decoding(name, header, message, tmp_path):
    (tmp_path / name).write_bytes(header + bytes(384))
    with pytest.raises(InputError, match=message):
        find_inputs([tmp_path])[0].open()


def test_high_bit_depth_frames_use_one_white_level(tmp_path):
    frames = np.full((2, 4, 4), 2100, np.uint16)
    frames[1, 0, 0] = 4095
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    assert [image[3, 3, 0] for _, image in find_inputs([tmp_path], fps=25)[0].open().read_frames((4, 4))] == [131, 131]


@pytest.mark.parametrize(("is_corrupt", "expected"), [(False, (200, 40, 90)), (True, (40, 200, 90))])
def test_icc_profile_is_applied_unless_corrupt(is_corrupt, expected, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")  # primaries
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))
    Image.new("RGB", (8, 8), (40, 200, 90)).save(
        tmp_path / "a.png", icc_profile=swapped[:50] if is_corrupt else swapped
    )
    np.testing.assert_allclose(read_image(tmp_path / "a.png").getpixel((0, 0)), expected, atol=2)


@pytest.mark.parametrize("name", ["a.HIF", "a.mp4", "a.jpg", "a"])
def test_tiled_heif_is_detected_by_content_and_fully_decoded(name, tmp_path):
    large = IMAGE.resize((512, 256))
    large.save(tmp_path / name, "HEIF", quality=95, tile_size=128)
    source = find_inputs([tmp_path])[0].open()
    assert source.is_image and source.shape == (256, 512)
    assert np.abs(next(source.read_frames(source.shape)).image - np.array(large, float)).mean() < 4


def test_video_with_image_suffix_is_decoded_as_video(clip, tmp_path):
    assert len(read_clip(shutil.copy(clip, tmp_path / "a.jpg")).video) == 50


def test_apng_default_image_is_skipped(tmp_path):
    default_image, *frames = (Image.new("RGB", (8, 8), (level,) * 3) for level in (10, 100, 200))
    default_image.save(tmp_path / "a.png", save_all=True, default_image=True, append_images=frames, duration=500)
    clip = read_clip(tmp_path / "a.png")
    assert (clip.fps, clip.time.tolist(), clip.video[:, 0, 0, 0].tolist()) == (2, [0, 0.5], [100, 200])


@pytest.mark.parametrize(
    "stems",
    [
        ["f2", "f10", "f100"],
        ["t0.25", "t0.5"],
        ["t0", "t0.25", "t0.5", "t0.75", "t1", "t1.25", "t10"],
        ["t0,04", "t0,08", "t0,1", "t0,12"],
        [f"{round(step / 100, 2)}" for step in range(120)],
        [f"{round(step / 30, 3)}" for step in range(70)],
        [f"shot{shot}.{frame}" for shot in (1, 2) for frame in range(12)],
        [f"v1.2_{frame}" for frame in range(12)],
        ["1700000000000000001.5", "1700000000000000002.25"],
    ],
)
def test_sort_naturally_orders_integers_decimals_and_counters(stems):
    paths = [Path(f"{stem}.png") for stem in stems]
    assert sort_naturally(np.random.default_rng(0).permutation(paths)) == paths


def test_high_bit_depth_fade_in_is_not_clipped(tmp_path):
    for index, level in enumerate([0, 1000, 4095]):
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / f"{index}.png")
    frames = Input(tmp_path, fps=25).open().read_frames((8, 8))
    assert [frame.image.max() for frame in frames] == [0, 62, 255]
