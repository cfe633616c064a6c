"""Regularized kernel canonical correlation analysis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from avsal_torch.ops.normalization import compute_temporal_mean, subtract_temporal_mean

_JITTER = 1e-9  # lets a singular matrix have a Cholesky factor
_MIN_EIGENVALUE_GAP = 1e-4  # as a fraction of the largest eigenvalue; the gradient is damped for smaller gaps


class CanonicalVariates(NamedTuple):
    """The most correlated pairs of projections of two time series.

    Attributes:
        first: (B, T, pair_count). Variates of the first series, each of arbitrary scale.
        second: (B, T, pair_count). Variates of the second series.
        correlation: (B, pair_count), descending. The value of Eq. 18.
    """

    first: Tensor
    second: Tensor
    correlation: Tensor


class KernelCCA(nn.Module):
    """Kernel CCA with Gaussian kernels (Eq. 15-18)."""

    def forward(
        self, first: Tensor, second: Tensor, valid: Tensor, kernel_width: float, eta: float, pair_count: int
    ) -> CanonicalVariates:
        """Compute the leading canonical variates of two time series.

        Args:
            first: Float64 (B, T, F1).
            second: Float64 (B, T, F2).
            valid: Mask (B, T) of the frames that are not padding.
            kernel_width: Sigma, as a multiple of the RMS distance between two frames' features.
            eta: Ridge per valid frame.
            pair_count: Number of pairs of variates.

        Returns:
            The variates and their correlations.
        """
        ridge = eta * valid.sum(1).clamp_min(1).double()
        first_gram, second_gram = (compute_gaussian_gram(series, valid, kernel_width) for series in (first, second))
        return solve_kcca(first_gram, second_gram, ridge, pair_count)


def compute_gaussian_gram(series: Tensor, valid: Tensor, kernel_width: float) -> Tensor:
    """Compute the centred Gram matrix under the Gaussian kernel of Eq. 15.

    Args:
        series: (B, T, F).
        valid: Mask (B, T) of the frames that are not padding.
        kernel_width: Sigma, as a multiple of the RMS distance between two frames' features.

    Returns:
        (B, T, T), with zeros in the rows and columns of padding.
    """
    series = subtract_temporal_mean(series, valid)
    squared_norms = series.square().sum(-1, keepdim=True)
    squared_distances = squared_norms + squared_norms.mT - 2 * series @ series.mT
    sigma_squared = kernel_width**2 * 2 * compute_temporal_mean(squared_norms, valid) + 1e-6
    gram = torch.exp(-squared_distances / (2 * sigma_squared))
    return subtract_temporal_mean(subtract_temporal_mean(gram, valid).mT, valid)


def solve_kcca(first_gram: Tensor, second_gram: Tensor, eta: Tensor, pair_count: int) -> CanonicalVariates:
    """Find the leading solutions of Eq. 18.

    With R = K / (K + eta), the second variates are the eigenvectors of R2 R1. Factoring R2 = L L' turns that into
    the symmetric eigenproblem of L' R1 L.

    Args:
        first_gram: Float64 (B, T, T).
        second_gram: Float64 (B, T, T).
        eta: Ridge (B,).
        pair_count: Number of pairs of variates.

    Returns:
        The variates and their correlations.
    """
    identity = torch.eye(first_gram.shape[-1], dtype=first_gram.dtype, device=first_gram.device)
    ridge = eta[:, None, None] * identity

    def compute_smoother_matrix(gram: Tensor) -> Tensor:
        # Cholesky, because torch's batched LU fails on a CPU once the thread count has been set.
        inverse_factor = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram + ridge).L, identity, upper=False)
        return identity - eta[:, None, None] * (inverse_factor.mT @ inverse_factor)

    factor = torch.linalg.cholesky_ex(compute_smoother_matrix(second_gram) + _JITTER * identity).L
    smoothed_factor = compute_smoother_matrix(first_gram) @ factor
    values, vectors = _compute_leading_eigenpairs(factor.mT @ smoothed_factor, pair_count)
    return CanonicalVariates(smoothed_factor @ vectors, factor @ vectors, (values.clamp_min(0) + 1e-12).sqrt())


def _compute_leading_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest eigenpairs of `eigh`, with a gradient that stays finite at repeated eigenvalues."""
    values, vectors = torch.linalg.eigh(matrix.detach())
    top_values, top_vectors = values[:, -count:].flip(-1), vectors[..., -count:].flip(-1)
    if not matrix.requires_grad:
        return top_values, top_vectors
    # First-order perturbation by a matrix whose value is zero and whose gradient is that of `matrix`.
    perturbation = (matrix - matrix.detach()) @ top_vectors
    gaps = top_values[:, None] - values[..., None]
    inverse_gaps = gaps / (gaps.square() + (_MIN_EIGENVALUE_GAP * top_values[:, None, :1]).square() + 1e-18)
    return (
        top_values + (top_vectors * perturbation).sum(1),
        top_vectors + vectors @ (inverse_gaps * (vectors.mT @ perturbation)),
    )
