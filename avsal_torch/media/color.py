"""Conversion of decoded frames to resized 8-bit SDR RGB."""

from functools import cache

import av
import numpy as np
from av.video.reformatter import ColorRange, ColorTrc, VideoReformatter
from PIL import Image, ImageFilter

from avsal_torch.errors import InputError
from avsal_torch.media.images import composite_over_gray
from avsal_torch.ops.geometry import Shape

_REFERENCE_WHITE_NITS = 203  # HDR reference white (ITU-R BT.2408)
_KNEE_POINT = 0.8  # relative to reference white; higher luminance is compressed to preserve highlight detail
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_LUT_SIZE = 33  # samples per axis, the common size of a 3D LUT

_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
BT709, BT601 = 1, 6  # color matrix codes of ITU-T H.273
_UNSPECIFIED = 2
_STANDARD_MATRICES = (BT709, _UNSPECIFIED, 5, BT601)  # FFmpeg treats unspecified as BT.601; 5 is also BT.601.
_HD_HEIGHT, _HD_WIDTH = 720, 1280

# Color matrices that FFmpeg's scaler cannot convert, by ITU-T H.273 code.
_UNSUPPORTED_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
}


class FrameConverter:
    """Convert and resize decoded frames. It caches FFmpeg's scaler contexts, so use one instance per stream."""

    def __init__(self) -> None:
        self._scaler, self._rgb_reformatter, self._rgba_reformatter = (
            VideoReformatter(),
            VideoReformatter(),
            VideoReformatter(),
        )

    def convert_to_rgb(self, frame: av.VideoFrame, shape: Shape) -> np.ndarray:
        """Return `frame` as a uint8 RGB array (*shape, 3)."""
        _infer_color_matrix(frame)
        try:
            return self._resize_to_rgb(self._remove_alpha(frame), shape)
        except av.FFmpegError as error:
            matrix = _UNSUPPORTED_MATRICES.get(frame.colorspace)
            cause = f"its color matrix is {matrix}" if matrix else f"{frame.format.name}: {error.strerror}"
            raise InputError(f"the frame cannot be converted to RGB ({cause}); re-encode it as BT.709") from None

    def convert_for_encoding(self, frame: av.VideoFrame, shape: Shape) -> av.VideoFrame | np.ndarray:
        """Resize progressive, limited-range SDR YUV 4:2:0 without color conversion. Convert other formats to RGB."""
        _infer_color_matrix(frame)
        is_standard_yuv = frame.format.name in ("yuv420p", "nv12") and frame.colorspace in _STANDARD_MATRICES
        is_hdr, is_full_range = frame.color_trc in _HDR_TRANSFERS, frame.color_range == ColorRange.JPEG
        if not is_standard_yuv or frame.interlaced_frame or is_hdr or is_full_range:
            return self.convert_to_rgb(frame, shape)
        return self._scaler.reformat(frame, shape[1], shape[0], "yuv420p", interpolation="AREA", threads=1)

    def _remove_alpha(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Composite a frame with transparency over the same gray background as an image file."""
        if not frame.format.has_palette and not any(component.is_alpha for component in frame.format.components):
            return frame
        pixels = self._rgba_reformatter.reformat(frame, format="rgba", threads=1).to_ndarray()
        if pixels[..., 3].min() == 255:
            return frame
        return av.VideoFrame.from_ndarray(np.asarray(composite_over_gray(Image.fromarray(pixels))), "rgb24")

    def _resize_to_rgb(self, frame: av.VideoFrame, shape: Shape) -> np.ndarray:
        height, width = shape
        progressive = self._extract_top_field(frame, width) if frame.interlaced_frame else frame
        if progressive.format.name.startswith(("yuv", "nv", "p0")):  # Resizing before conversion is over twice as fast.
            progressive = self._scaler.reformat(progressive, width, height, interpolation="AREA", threads=1)
        pixels = self._rgb_reformatter.reformat(
            progressive, width, height, "rgb24", interpolation="AREA", threads=1
        ).to_ndarray()
        if frame.color_trc in _HDR_TRANSFERS:
            return np.array(Image.fromarray(pixels).filter(_build_tone_mapping_lut(frame.color_trc)))
        return pixels

    def _extract_top_field(self, frame: av.VideoFrame, width: int) -> av.VideoFrame:
        """Deinterlace by keeping the even rows. Resizing both fields together would blur or comb moving objects."""
        resized = self._scaler.reformat(frame, width, frame.height, "rgb24", interpolation="AREA", threads=1)
        return av.VideoFrame.from_ndarray(np.array(resized.to_ndarray()[::2], np.uint8), "rgb24")


def _infer_color_matrix(frame: av.VideoFrame) -> None:
    """Tag an HD frame that has no color matrix as BT.709, as players assume."""
    if frame.colorspace == _UNSPECIFIED and (frame.height >= _HD_HEIGHT or frame.width >= _HD_WIDTH):
        frame.colorspace = BT709


@cache
def _build_tone_mapping_lut(transfer: int) -> ImageFilter.Color3DLUT:
    """Build the LUT from HDR (ITU-R BT.2100) to BT.709. FFmpeg takes three seconds per file to build its own."""
    signal = np.stack(np.meshgrid(*[np.linspace(0, 1, _LUT_SIZE)] * 3, indexing="ij")[::-1], -1)
    nits = _convert_pq_to_nits(signal) if transfer == ColorTrc.SMPTE2084 else _convert_hlg_to_nits(signal)
    linear_rgb = (nits / _REFERENCE_WHITE_NITS @ _BT2020_TO_BT709.T).clip(0)
    excess = (linear_rgb.max(-1, keepdims=True) - _KNEE_POINT).clip(0)
    linear_rgb *= (_KNEE_POINT + excess / (1 + excess / (1 - _KNEE_POINT))) / (_KNEE_POINT + excess)
    return ImageFilter.Color3DLUT(_LUT_SIZE, (linear_rgb ** (1 / 2.4)).astype(np.float32))


def _convert_pq_to_nits(signal: np.ndarray) -> np.ndarray:
    """Apply the perceptual quantizer (PQ) transfer function of BT.2100."""
    root = signal ** (32 / 2523)
    return 10000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def _convert_hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """Apply the hybrid log-gamma (HLG) transfer function of BT.2100, for a 1,000-nit display."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ [0.2627, 0.6780, 0.0593])[..., None] ** 0.2
