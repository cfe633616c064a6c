"""Self-information under a differentiable histogram."""

import torch
from torch import Tensor


def compute_surprisal(values: Tensor, bin_count: int) -> Tensor:
    """Compute -log P of each value under the histogram of its own map.

    Values are binned and looked up by linear interpolation, so integers give exactly the ordinary histogram.

    Args:
        values: (..., H, W), in units of the bin width, from 0 to `bin_count` - 1.
        bin_count: Number of bins.

    Returns:
        (..., H, W), in nats.
    """
    flat = values.flatten(-2).clamp(0, bin_count - 1)
    lower_edge = flat.detach().floor().clamp_max(bin_count - 2)
    upper_weight = flat - lower_edge
    lower_bin = lower_edge.long()
    upper_bin = lower_bin + 1
    histogram = flat.new_zeros(*flat.shape[:-1], bin_count)
    histogram = histogram.scatter_add(-1, lower_bin, 1 - upper_weight).scatter_add(-1, upper_bin, upper_weight)
    counts = torch.lerp(histogram.gather(-1, lower_bin), histogram.gather(-1, upper_bin), upper_weight)
    return -(counts / flat.shape[-1]).log().view_as(values)
