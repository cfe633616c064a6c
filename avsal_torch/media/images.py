"""Reading of images, directories of frames and animated images."""

import io
import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener

from avsal_torch.errors import InputError
from avsal_torch.media.source import MAX_PIXELS, Frame, Source, check_frame_size
from avsal_torch.ops.geometry import Shape

register_heif_opener()

_BACKGROUND_COLOR = (128, 128, 128, 255)  # Mid-gray keeps both dark and light content visible.
# An allowlist, because Pillow also identifies formats that it cannot decode, such as MPEG video.
_PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "PPM", "JPEG2000")
_MJPEG_SUFFIXES = (".mjpeg", ".mjpg")  # videos whose header is that of a JPEG image
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_DEFAULT_FRAME_DURATION_MS = 100  # the default in browsers


@dataclass
class ImageSequenceSource(Source):
    """A single image, or a sequence of image files as the frames of a clip."""

    files: Sequence[Path] = ()
    white_level: float | None = None  # of high-bit-depth grayscale; shared by all frames to avoid flicker

    @classmethod
    def open(cls, path: Path, files: Sequence[Path], fps: float) -> "ImageSequenceSource":
        """Read the shape of the first of `files`. `path` is the file or directory that the user named."""
        with _open_image(files[0]) as image, warnings.catch_warnings(action="ignore"):  # malformed EXIF data
            if image.format != "JPEG":  # Other formats may expose their orientation only after decoding.
                ImageOps.exif_transpose(image, in_place=True)
            is_transposed = (
                image.format == "JPEG" and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
            )
            shape = (image.width, image.height) if is_transposed else (image.height, image.width)
            is_high_bit_depth = image.mode[0] in "IF"
        # All frames are scanned, because a clip may fade in from black.
        white_level = max(map(_read_white_level, files)) if is_high_bit_depth else None
        return cls(path, shape, fps, 0.0, len(files), is_image=len(files) == 1, files=files, white_level=white_level)

    def read_frames(self, shape: Shape) -> Generator[Frame, None, None]:
        for index, file in enumerate(self.files):
            if self.is_in_range(index / self.fps):
                resized = read_image(file, self.white_level).resize(shape[::-1], Image.Resampling.BILINEAR)
                yield Frame(index / self.fps, np.asarray(resized))

    def list_times_before(self, end_time: float) -> list[float]:
        preceding = replace(self, start=-math.inf, end=end_time)
        return [index / self.fps for index in range(len(self.files)) if preceding.is_in_range(index / self.fps)]


@dataclass
class AnimationSource(Source):
    """An animated WebP, PNG or AVIF, or the pages of a TIFF at a given frame rate."""

    has_durations: bool = True

    @classmethod
    def open(cls, path: Path, fps: float | None = None) -> "AnimationSource":
        """Read the first frame. If `fps` is given, it replaces the frame durations in the file."""
        with _open_image(path) as animation:
            first_frame = next(_iterate_animation_frames(animation))
            shape, frame_count = (first_frame.height, first_frame.width), getattr(first_frame, "n_frames", None)
            effective_fps = fps or 1 / _get_frame_duration(first_frame)
            return cls(path, shape, effective_fps, 0.0, frame_count, has_durations=fps is None)

    def read_frames(self, shape: Shape) -> Generator[Frame, None, None]:
        time = 0.0
        with _open_image(self.path) as animation:
            white_level = None
            if animation.mode[0] in "IF":
                white_level = max(map(_infer_white_level, _iterate_animation_frames(animation)))
            for image in _iterate_animation_frames(animation):
                if self.is_in_range(time):
                    resized = _convert_to_rgb(image, white_level).resize(shape[::-1], Image.Resampling.BILINEAR)
                    yield Frame(time, np.asarray(resized))
                time += _get_frame_duration(image) if self.has_durations else 1 / self.fps


def detect_image_kind(path: Path) -> Literal["single", "animation", "multipage"] | None:
    """Classify an image file by its content. Return None for files that FFmpeg decodes, including animated GIFs."""
    if path.suffix.lower() in _MJPEG_SUFFIXES:
        return None
    try:
        with _open_image(path) as image:
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                return "multipage"
            # Additional images in a JPEG or HEIC file are previews, not frames.
            if image.format not in ("PNG", "WEBP", "AVIF", "GIF") or not getattr(image, "is_animated", False):
                return "single"
            return None if image.format == "GIF" else "animation"
    except InputError as error:
        # A damaged or oversized image raises its error again when it is opened.
        return None if isinstance(error.__cause__, UnidentifiedImageError) else "single"


def read_image(path: Path, white_level: float | None = None) -> Image.Image:
    """Read an image as upright 8-bit RGB. `white_level` is the high-bit-depth grayscale value that maps to 255."""
    with _open_image(path) as image, warnings.catch_warnings(action="ignore"):  # malformed EXIF data
        ImageOps.exif_transpose(image, in_place=True)
        return _convert_to_rgb(image, white_level)


def composite_over_gray(image: Image.Image) -> Image.Image:
    """Alpha-composite `image` over mid-gray, and return it as RGB."""
    background = Image.new("RGBA", image.size, _BACKGROUND_COLOR)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's size warning; the size is checked below.
            image = Image.open(path, formats=_PILLOW_FORMATS)
        with image:
            check_frame_size(image.height, image.width)
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path.name} exceeds the limit of {MAX_PIXELS // 10**6} million pixels") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path.name} is not a readable image ({error})") from error


def _iterate_animation_frames(animation: Image.Image) -> Iterator[Image.Image]:
    """Yield the loaded frames, skipping the default image that an APNG may have for decoders without animation."""
    has_default_image = bool(animation.info.get("default_image"))
    for image in islice(ImageSequence.Iterator(animation), has_default_image, None):
        image.load()
        yield image


def _get_frame_duration(image: Image.Image) -> float:
    return (image.info.get("duration") or _DEFAULT_FRAME_DURATION_MS) / 1000


def _read_white_level(path: Path) -> float:
    with _open_image(path) as image:
        return _infer_white_level(image)


def _infer_white_level(image: Image.Image) -> float:
    """Return the maximum value of the smallest bit depth that fits `image`: cameras store 10 or 12 bits in 16."""
    max_value = int(np.nan_to_num(np.asarray(image)).max())
    return 1.0 if image.mode == "F" and max_value <= 1 else 2.0 ** max(8, max_value.bit_length()) - 1


def _convert_to_rgb(image: Image.Image, white_level: float | None = None) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip high-bit-depth grayscale to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        scale = 255 / (white_level or _infer_white_level(image))
        image = Image.fromarray((values * scale).clip(0, 255).round().astype(np.uint8))
    if image.mode in ("RGB", "RGBA", "CMYK") and image.info.get("icc_profile"):
        image = _convert_to_srgb(image.convert("RGBA") if image.has_transparency_data else image)
    return composite_over_gray(image) if image.has_transparency_data else image.convert("RGB")


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the ICC profile. Wide-gamut images, such as Display P3 photos, would otherwise look desaturated."""
    with suppress(OSError, ImageCms.PyCMSError):  # Image viewers also ignore an invalid or mismatched profile.
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if "sRGB" not in (profile.profile.profile_description or ""):
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    return image
