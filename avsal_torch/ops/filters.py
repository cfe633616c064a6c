"""Spatial and temporal filters.

Blurring and resizing are one matrix product per axis. On maps of a few thousand pixels this is several times faster
than a depthwise convolution, and a blur followed by a resize costs no more than either alone.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from kornia.filters import get_gaussian_kernel1d
from torch import Tensor

from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.tensor_cache import cache_tensor
from avsal_torch.utils.devices import upload

PYRAMID_SIGMA = 0.7  # of the blur before downsampling by 2, in pixels


def blur(maps: Tensor, sigma: float, shape: Shape | None = None, zero_padding: bool = False) -> Tensor:
    """Apply a Gaussian blur, and optionally resize the result.

    Args:
        maps: (..., H, W).
        sigma: In input pixels.
        shape: Output height and width; by default, those of the input.
        zero_padding: Use zero padding. By default, the kernel is renormalized to its part inside the map.

    Returns:
        (..., *shape).
    """
    height, width = maps.shape[-2:]
    shape = shape or (height, width)
    row_matrix = _get_blur_resize_matrix(maps, height, shape[0], sigma, zero_padding)
    column_matrix = _get_blur_resize_matrix(maps, width, shape[1], sigma, zero_padding)
    if shape[1] > width:
        return (row_matrix @ maps) @ column_matrix.T
    return row_matrix @ (maps @ column_matrix.T)


def blur_time(series: Tensor, sigma: float, valid: Tensor, shots: Tensor | None = None) -> Tensor:
    """Compute a Gaussian-weighted mean along time.

    Args:
        series: (B, T, ...).
        sigma: In frames.
        valid: Mask (B, T) of the frames that contribute.
        shots: Shot index (B, T) of each frame. If given, only frames of the same shot are averaged.

    Returns:
        (B, T, ...).
    """
    weights = _build_gaussian_matrix(series, series.shape[1], sigma) * valid[:, None]
    if shots is not None:
        weights = weights * (shots[:, None] == shots[..., None])
    weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)
    return (weights @ series.reshape(*valid.shape, -1)).view(series.shape)


def apply_box_filter(maps: Tensor, kernel_size: int) -> Tensor:
    """Sum over a square around each pixel. Borders are replicated.

    Args:
        maps: (..., H, W).
        kernel_size: Side of the square, in pixels.

    Returns:
        (..., H, W).
    """
    height, width = maps.shape[-2:]
    return _get_box_matrix(maps, height, kernel_size) @ maps @ _get_box_matrix(maps, width, kernel_size).T


def resize(maps: Tensor, shape: Shape) -> Tensor:
    """Resize maps by antialiased bilinear interpolation.

    Args:
        maps: Floating-point (..., H, W).
        shape: Output height and width.

    Returns:
        (..., *shape), or `maps` itself if it has that shape.
    """
    return maps if maps.shape[-2:] == shape else blur(maps, 0, shape)


def resize_images(images: Tensor, shape: Shape) -> Tensor:
    """Resize like `resize`, but with `F.interpolate`, which is faster for large images.

    Args:
        images: Floating-point or uint8 (..., 3, H, W), with at least one batch dimension.
        shape: Output height and width.

    Returns:
        (..., 3, *shape), of the same dtype.
    """
    if images.shape[-2:] == shape:
        return images
    flat = images.flatten(0, -4)
    # Only the CPU has a kernel for uint8.
    source = flat if flat.is_floating_point() or flat.is_cpu else flat.float()
    resized = F.interpolate(source, shape, mode="bilinear", antialias=True)
    if resized.dtype != flat.dtype:
        resized = resized.round().to(flat.dtype)
    return resized.unflatten(0, images.shape[:-3])


def compute_spatial_gradient(maps: Tensor) -> Tensor:
    """Compute central differences. Borders are replicated.

    Args:
        maps: (..., H, W).

    Returns:
        (..., 2, H, W): along x, then along y.
    """
    padded = F.pad(maps.reshape(-1, *maps.shape[-2:]) / 2, [1] * 4, mode="replicate")
    dx, dy = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    return torch.stack([dx, dy], 1).view(*maps.shape[:-2], 2, *maps.shape[-2:])


def convolve(maps: Tensor, kernels: Tensor) -> Tensor:
    """Cross-correlate maps with small kernels. Borders are replicated.

    Args:
        maps: (..., H, W).
        kernels: (K, n, n), with n odd.

    Returns:
        (..., K, H, W).
    """
    padded = F.pad(maps.reshape(-1, 1, *maps.shape[-2:]), [kernels.shape[-1] // 2] * 4, mode="replicate")
    weight = upload(kernels[:, None].to(maps.dtype), maps.device)
    return F.conv2d(padded, weight).view(*maps.shape[:-2], -1, *maps.shape[-2:])


def convolve_fft(maps: Tensor, make_kernels: Callable[[], Tensor], padding_mode: str = "replicate") -> Tensor:
    """Cross-correlate maps with large kernels through the FFT, which is faster than `convolve` from about 11x11.

    Args:
        maps: (..., C, H, W).
        make_kernels: Returns the kernels (K, C, n, n), with n odd. It is the cache key of their spectra.
        padding_mode: "replicate", or "constant" for zero padding.

    Returns:
        (..., K, H, W).
    """
    (height, width), (kernel_count, *_, kernel_size) = maps.shape[-2:], _get_kernel_shape(make_kernels)
    # Two real kernels packed into one complex kernel need only one inverse transform, which is faster.
    radius, is_packed = kernel_size // 2, kernel_count % 2 == 0
    # The transform is circular, so zero padding on one side serves both sides.
    leading = 0 if padding_mode == "constant" else radius
    fft_shape = (_find_fast_fft_size(height + leading + radius), _find_fast_fft_size(width + leading + radius))
    padding = [leading, fft_shape[1] - width - leading, leading, fft_shape[0] - height - leading]
    padded = F.pad(maps.reshape(-1, height, width), padding, mode=padding_mode).view(*maps.shape[:-2], *fft_shape)
    spectra = (torch.fft.fft2 if is_packed else torch.fft.rfft2)(padded).split(1, -3)
    responses = torch.view_as_complex(_get_kernel_spectra(maps, make_kernels, fft_shape, radius - leading, is_packed))
    product = spectra[0] * responses[0]
    for spectrum, response in zip(spectra[1:], responses[1:], strict=True):
        product.addcmul_(spectrum, response)
    if not is_packed:
        return torch.fft.irfft2(product, fft_shape)[..., :height, :width]
    packed = torch.fft.ifft2(product)[..., :height, :width]
    return torch.cat([packed.real, packed.imag], -3)


def _find_fast_fft_size(min_size: int) -> int:
    """Return the smallest multiple of 4, from `min_size`, that has no prime factor above 5."""
    return next(size for size in itertools.count(min_size) if size % 4 == 0 and 30**20 % size == 0)


@cache
def _get_kernel_shape(make_kernels: Callable[[], Tensor]) -> torch.Size:
    return make_kernels().shape


@cache_tensor
def _get_kernel_spectra(make_kernels: Callable[[], Tensor], fft_shape: Shape, origin: int, is_packed: bool) -> Tensor:
    """Return the kernels' conjugate spectra (C, K, ..., 2), with tap (`origin`, `origin`) at the origin."""
    taps = make_kernels().transpose(0, 1)
    rows, columns = ((torch.arange(taps.shape[-1]) - origin) % size for size in fft_shape)
    wrapped = taps.new_zeros(*fft_shape, *taps.shape[:2])
    # If `fft_shape` is smaller than the kernel, several taps wrap to one index and must be summed.
    wrapped.index_put_((rows[:, None], columns), taps.permute(2, 3, 0, 1), accumulate=True)
    spectra = (torch.fft.fft2 if is_packed else torch.fft.rfft2)(wrapped.permute(2, 3, 0, 1)).conj().resolve_conj()
    return torch.view_as_real(torch.add(*spectra.chunk(2, 1), alpha=1j) if is_packed else spectra)


def _build_gaussian_matrix(like: Tensor, size: int, sigma: float) -> Tensor:
    kernel = _get_zero_padded_gaussian_kernel(like, sigma)
    index = torch.arange(size, device=like.device)
    return kernel[(index - index[:, None] + len(kernel) // 2).clamp(0, len(kernel) - 1)]


@cache_tensor
def _get_zero_padded_gaussian_kernel(sigma: float) -> Tensor:
    return F.pad(get_gaussian_kernel1d(2 * math.ceil(3 * sigma) + 1, float(sigma), dtype=torch.float64)[0], (1, 1))


@cache_tensor
def _get_blur_resize_matrix(input_size: int, output_size: int, sigma: float, zero_padding: bool) -> Tensor:
    matrix = torch.eye(input_size, dtype=torch.float64)
    if sigma:
        matrix = _build_gaussian_matrix(matrix, input_size, sigma)
        matrix = matrix if zero_padding else matrix / matrix.sum(1, keepdim=True)
    return F.interpolate(matrix.T[None, None], (input_size, output_size), mode="bilinear", antialias=True)[0, 0].T


@cache_tensor
def _get_box_matrix(size: int, kernel_size: int) -> Tensor:
    neighbours = (torch.arange(size)[:, None] + torch.arange(kernel_size) - kernel_size // 2).clamp(0, size - 1)
    return F.one_hot(neighbours, size).sum(1)
