"""A reference implementation of Russell's model, with loops in float64. It shares no code with the package."""

import numpy as np
from PIL import Image
from scipy import ndimage, special

ANGLES = np.radians([0, 45, 90, 135])


def resize_channel(channel, shape):
    """Apply Pillow's bilinear filter as matrices, so that the sums stay in float64."""
    rows, columns = (
        np.array(Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), Image.Resampling.BILINEAR), float)
        for old, new in zip(channel.shape, shape, strict=True)
    )
    return rows @ channel @ columns.T


def make_grid(radius):
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    return x, -y


def make_gabor_kernel(angle, wavelength, sigma, aspect, radius, carrier):
    x, y = make_grid(radius)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    kernel = np.exp(-(across**2 + aspect**2 * along**2) / (2 * sigma**2)) * carrier(2 * np.pi * across / wavelength)
    return kernel - kernel.mean()


def make_gaussian_kernel(sigma):
    kernel = np.exp(-(np.hypot(*make_grid(9)) ** 2) / (2 * sigma**2))
    return kernel / kernel.sum()


def make_von_mises_kernel(direction):
    x, y = make_grid(6)
    cosine = np.where(np.hypot(x, y) > 0, np.cos(np.arctan2(y, x) - direction), 0)
    kernel = np.exp(2 * cosine) / special.i0(np.hypot(x, y) - 2)
    return kernel / kernel.max()


def compute_normalization_factor(channel, floor):
    peak = max(channel.max(), floor)
    padded = np.pad(channel, 1, constant_values=-1)
    maxima = [
        10 * channel[y, x] / peak
        for y, x in np.ndindex(channel.shape)
        if channel[y, x] > max(padded[y, x + 1], padded[y + 1, x], peak / 10)
        and channel[y, x] >= max(padded[y + 2, x + 1], padded[y + 1, x + 2])
    ]
    return 10 / peak * ((10 - np.mean(maxima)) ** 2 if len(maxima) > 1 else 100)


def compute_grouping_pyramid(pyramid, contrast_kernel):
    directions = [angle + offset for offset in (np.pi / 2, -np.pi / 2) for angle in ANGLES]
    results, coarser = [], None
    for level, channel in reversed(list(enumerate(pyramid))):
        contrast = ndimage.correlate(channel, contrast_kernel, mode="nearest")
        factor = compute_normalization_factor(np.abs(contrast), 0.01) * 0.5**level
        support = {}
        for polarity, sign in (("on", 1), ("off", -1)):
            for index, direction in enumerate(directions):
                level_support = ndimage.correlate(
                    factor * np.maximum(sign * contrast, 0), make_von_mises_kernel(direction), mode="constant"
                )
                support[polarity, index] = level_support + (
                    resize_channel(coarser[polarity, index], channel.shape) if coarser else 0
                )
        coarser, ownership = support, []
        for index in range(8):
            quadrature_pair = [
                make_gabor_kernel(ANGLES[index % 4], 4, 2.24, 0.5, 5, carrier) for carrier in (np.cos, np.sin)
            ]
            squared = sum(ndimage.correlate(channel, kernel, mode="nearest") ** 2 for kernel in quadrature_pair)
            edge, opposite = squared / np.sqrt(squared + 1e-6), (index + 4) % 8
            light = np.maximum(edge * (1 + support["on", index] - support["off", opposite]), 0)
            dark = np.maximum(edge * (1 + support["off", index] - support["on", opposite]), 0)
            ownership.append(light + dark)
        winner = np.argmax([np.abs(ownership[index] - ownership[index + 4]) for index in range(4)], 0)
        total = np.zeros_like(channel)
        for index, direction in enumerate(directions):
            margin = np.maximum(ownership[index] - ownership[(index + 4) % 8], 0) * (winner == index % 4)
            total += np.maximum(ndimage.correlate(margin, make_von_mises_kernel(direction + np.pi), mode="constant"), 0)
        results.append(total)
    return results


def compute_saliency(image, levels, collapse):
    """Return V / 1000 for `image` (3, H, W)."""
    shapes = [tuple(max(1, round(size / 2 ** (level / 2))) for size in image.shape[1:]) for level in range(levels)]
    intensity = image.mean(0)
    r, g, b = image / np.maximum(intensity, 1e-3) * (intensity > intensity.max() / 10)
    red, green, blue = (np.maximum(primary - (r + g + b - primary) / 2, 0) for primary in (r, g, b))
    yellow = np.maximum((r + g) / 2 - np.abs(r - g) / 2 - b, 0)
    centre_surround = make_gaussian_kernel(0.9) - make_gaussian_kernel(2.7)
    features = [
        [(intensity, centre_surround)],
        [(intensity, make_gabor_kernel(angle, 8, 3.2, 0.8, 9, np.cos)) for angle in ANGLES],
        [
            (np.maximum(opponency, 0), centre_surround)
            for opponency in (red - green, green - red, blue - yellow, yellow - blue)
        ],
    ]
    result = 0
    for feature in features:
        conspicuity = 0
        for channel, kernel in feature:
            pyramid = [channel]
            for shape in shapes[1:]:
                pyramid.append(resize_channel(pyramid[-1], shape))
            for maps in compute_grouping_pyramid(pyramid, kernel):
                conspicuity = conspicuity + resize_channel(
                    maps * compute_normalization_factor(maps, 1000), shapes[collapse - 1]
                )
        result = result + conspicuity * compute_normalization_factor(conspicuity, 50) / 3
    return result / 1000
