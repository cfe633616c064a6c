import kornia
import numpy as np
import pytest
import torch
from PIL import Image

from avsal_torch.ops.filters import blur, blur_time, convolve_fft, resize, resize_images


def test_blur_matches_kornia_in_interior():
    maps = torch.rand(2, 1, 30, 40)
    expected = kornia.filters.gaussian_blur2d(maps, 13, (2.0, 2.0))
    torch.testing.assert_close(blur(maps, 2.0)[..., 6:-6, 6:-6], expected[..., 6:-6, 6:-6])


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (20, 7)])
def test_blur_preserves_constant_map_at_borders(shape):
    torch.testing.assert_close(blur(torch.ones(shape), 4.0, (5, 9)), torch.ones(5, 9))


@pytest.mark.parametrize("shape", [(7, 11), (45, 90), (30, 13)])
def test_resize_matches_pillow(shape):
    maps = torch.rand(30, 40)
    expected = Image.fromarray(maps.numpy()).resize(shape[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize(maps, shape), np.array(expected), atol=1e-5)


def test_uint8_resize_matches_float_resize():
    images = torch.randint(256, (2, 2, 3, 50, 70), dtype=torch.uint8)
    assert (resize_images(images, (17, 23)) - resize(images.float(), (17, 23))).abs().max() <= 1.01


def test_blur_is_differentiable_after_first_use_in_inference_mode():
    with torch.inference_mode():
        blur(torch.rand(13, 17), 1.23)
    maps = torch.rand(13, 17, requires_grad=True)
    blur(maps, 1.23).sum().backward()
    assert maps.grad.sum().item() == pytest.approx(13 * 17)


def test_blur_time_ignores_padding():
    series = torch.rand(1, 20, 3)
    padded = blur_time(series, 2.0, torch.arange(20)[None] < 12)
    torch.testing.assert_close(padded[:, :12], blur_time(series[:, :12], 2.0, torch.ones(1, 12, dtype=torch.bool)))


@pytest.mark.parametrize("padding_mode", ["constant", "replicate"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 30), (21, 17)])
@pytest.mark.parametrize("kernel_count", [1, 4])
def test_convolve_fft_matches_conv2d(padding_mode, shape, kernel_count):
    maps, kernels = torch.rand(2, 3, *shape).double(), torch.randn(kernel_count, 3, 13, 13).double()
    expected = torch.conv2d(torch.nn.functional.pad(maps, [6] * 4, mode=padding_mode), kernels)
    torch.testing.assert_close(convolve_fft(maps, lambda: kernels, padding_mode), expected)
