"""Convolution of Q8.8 values without rounding error, in float32 where that is exact."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch.streams.convnet.graph import FIXED_POINT_SCALE
from avsal_torch.utils.devices import to_float64

# Products are multiples of 1 / FIXED_POINT_SCALE^2, and float32 has a 24-bit significand.
_MAX_EXACT_SUM = 2**24 / FIXED_POINT_SCALE**2


def convolve_exactly(inputs: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
    """Compute `conv2d` exactly wherever the result does not saturate Q8.8. Return float32 or float64.

    If a partial sum could exceed float32's exact range, each half of the input channels is convolved separately. If
    that is not sufficient either, the convolution runs in float64.
    """
    # Only oneDNN is known to accumulate the products directly, without a Winograd or FFT transform.
    uses_onednn = inputs.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if uses_onednn and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        low, high = min(inputs.detach().amin().item(), 0), max(inputs.detach().amax().item(), 0)
        if _bound_partial_sums(kernel, bias, low, high) < _MAX_EXACT_SUM:
            return F.conv2d(inputs, kernel, bias, stride)
        if inputs.shape[1] % 2 == 0:
            grouped_kernel, grouped_bias = torch.cat(kernel.chunk(2, 1)), F.pad(bias, (0, len(bias)))
            if _bound_partial_sums(grouped_kernel, grouped_bias, low, high) < _MAX_EXACT_SUM:
                return torch.add(*F.conv2d(inputs, grouped_kernel, grouped_bias, stride, groups=2).chunk(2, 1))
    return F.conv2d(to_float64(inputs), to_float64(kernel), to_float64(bias), stride)


@torch.no_grad()
def _bound_partial_sums(kernel: Tensor, bias: Tensor, low: float, high: float) -> float:
    """Bound the magnitude of partial sums in any order, for inputs between `low` <= 0 and `high` >= 0."""
    weights = kernel.flatten(1)
    positive, negative = weights.relu().sum(1), (-weights).relu().sum(1)
    return (torch.maximum(positive * high - negative * low, negative * high - positive * low) + bias.abs()).max().item()
