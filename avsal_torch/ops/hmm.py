"""Inference in a hidden Markov model by a parallel scan over time."""

import torch
from torch import Tensor


def run_forward_backward(likelihoods: Tensor, prior: Tensor, reset_probability: Tensor) -> tuple[Tensor, Tensor]:
    """Run the forward-backward algorithm on a chain that, at each step, keeps its state or samples it from a prior.

    Args:
        likelihoods: (..., T, S). Likelihood of each step's observation in each of S states.
        prior: (..., T, S). Distribution from which a new state is sampled.
        reset_probability: (..., T). Probability of sampling a new state. It must be 1 at the first step.

    Returns:
        The posterior (..., T, S) of each step's state, and the log-likelihood (...) of the whole sequence.
    """
    identity = torch.eye(prior.shape[-1], device=prior.device, dtype=prior.dtype)
    steps = torch.lerp(identity, prior[..., None, :], reset_probability[..., None, None]) * likelihoods[..., None, :]
    # Suffix products are the transposes of the prefix products of the reversed, transposed matrices.
    products, log_scales = _compute_prefix_products(torch.stack([steps, steps.flip(-3).mT]))
    forward, backward = products[0, ..., 0, :], products[1].sum(-2).flip(-2)
    joint = forward * torch.cat([backward[..., 1:, :], torch.ones_like(backward[..., :1, :])], -2)
    return joint / joint.sum(-1, keepdim=True), log_scales[0, ..., -1] + forward[..., -1, :].sum(-1).log()


def _compute_prefix_products(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the prefix products of (..., T, S, S), each normalized to sum to 1, and the logarithms of the sums."""
    totals = matrices.sum((-2, -1), keepdim=True)
    matrices, log_scales = matrices / totals, totals.log()[..., 0, 0]
    for level in range((matrices.shape[-3] - 1).bit_length()):
        stride = 1 << level
        products = matrices[..., :-stride, :, :] @ matrices[..., stride:, :, :]
        totals = products.sum((-2, -1), keepdim=True)
        matrices = torch.cat([matrices[..., :stride, :, :], products / totals], -3)
        product_log_scales = log_scales[..., :-stride] + log_scales[..., stride:] + totals.log()[..., 0, 0]
        log_scales = torch.cat([log_scales[..., :stride], product_log_scales], -1)
    return matrices, log_scales
