"""A cache, per device and dtype, of constant tensors that depend only on sizes and settings."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

from avsal_torch.utils.devices import upload


def cache_tensor(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a function so that its result is built and copied to each device only once.

    Args:
        build: Returns a CPU tensor, from hashable positional arguments.

    Returns:
        A function `(like, *arguments)`, whose result has the device and dtype of the tensor `like`. The result is
        shared, so callers must not modify it in place.
    """

    @lru_cache(maxsize=1024)
    def build_cached(device: torch.device, dtype: torch.dtype, *arguments: Hashable) -> Tensor:
        # A tensor first built during inference must also be usable by autograd.
        with torch.inference_mode(False), torch.device("cpu"):
            return upload(build(*arguments).to(dtype).contiguous(), device)

    def get_tensor(like: Tensor, *arguments: Hashable) -> Tensor:
        if torch.compiler.is_compiling():  # The cache cannot be traced, so `build` becomes part of the graph.
            return upload(build(*arguments).to(like.dtype), like.device)
        return build_cached(like.device, like.dtype, *arguments)

    return get_tensor


@cache_tensor
def get_constant_vector(*values: float) -> Tensor:
    """Return `values` as a cached 1D tensor. Call it with `like` first."""
    return torch.tensor(values, dtype=torch.float64)
