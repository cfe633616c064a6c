import pytest
import torch
import torch.nn.functional as F

from avsal_torch.streams.convnet.exact import convolve_exactly
from avsal_torch.streams.convnet.net import quantize


@pytest.mark.parametrize("max_weight", [0.2, 0.7, 1.0, 4, 100])
@pytest.mark.parametrize("min_input", [0, -6])
def test_exact_convolution_matches_integer_arithmetic(max_weight, min_input):
    """Large inputs, with the weights grouped by sign, maximize the partial sums."""
    inputs = quantize(
        6 - torch.rand(3, 32, 9, 9) * (6 - min_input) / 4 * torch.tensor([0.1, 1, 4])[:, None, None, None]
    )
    signs = torch.tensor([1, -1]).repeat_interleave(16)[:, None, None]
    kernel, bias = quantize(max_weight * torch.rand(24, 32, 3, 3) ** 2 * signs), quantize(20 * torch.randn(24))
    integer_sums = F.conv2d((256 * inputs).long(), (256 * kernel).long(), (65536 * bias).long())
    expected = ((integer_sums + 128) >> 8).clamp(-32768, 32767)
    assert torch.equal((256 * quantize(convolve_exactly(inputs, kernel, bias, 1))).long(), expected)
