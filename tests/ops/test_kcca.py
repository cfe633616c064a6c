import numpy as np
import pytest
import torch
from cca_zoo.nonparametric import KCCA

from avsal_torch.ops.kcca import KernelCCA, compute_gaussian_gram, solve_kcca
from avsal_torch.utils.threads import limit_torch_threads


def generate_related_views(frame_count):
    latent = torch.randn(1, frame_count, 2, dtype=torch.float64)
    first = torch.cat([latent, latent[..., :1].square()], -1)
    second = torch.cat([latent.sin(), latent[..., 1:].abs(), latent.prod(-1, keepdim=True)], -1)
    return [view + 0.2 * torch.randn_like(view) for view in (first, second)]


def solve_views(views, valid, eta):
    grams = [compute_gaussian_gram(view, valid, 1.0) for view in views]
    return solve_kcca(*grams, torch.tensor([eta], dtype=torch.float64), 3)


@pytest.mark.parametrize("eta", [0.1, 2.0, 16.0])
def test_variates_match_cca_zoo(eta):
    frame_count = 80
    views = generate_related_views(frame_count)
    result = solve_views(views, torch.ones(1, frame_count, dtype=torch.bool), eta)
    arrays = [view[0].numpy() for view in views]
    gammas = [1 / (4 * array.var(0).sum()) for array in arrays]
    # Its constraint (1 - c) K^2 / (n - 1) + c K is proportional to K (K + eta).
    oracle = KCCA(3, kernel="rbf", gamma=gammas, shrinkage=eta / (frame_count - 1 + eta)).fit(arrays)
    for actual, expected in zip(result[:2], oracle.transform(arrays), strict=True):
        for pair in range(3):
            assert abs(np.corrcoef(actual[0, :, pair], expected[:, pair])[0, 1]) > 0.9999


def test_result_is_invariant_to_padding():
    views = generate_related_views(50)
    padded = solve_views(views, torch.arange(50)[None] < 30, 1.0)
    reference = solve_views([view[:, :30] for view in views], torch.ones(1, 30, dtype=torch.bool), 1.0)
    torch.testing.assert_close(padded.correlation, reference.correlation)
    torch.testing.assert_close(padded.second[:, :30].abs(), reference.second.abs())


def test_gradient_is_finite_for_repeated_eigenvalues():
    gram = torch.eye(6, dtype=torch.float64)[None].requires_grad_()
    sum(part.sum() for part in solve_kcca(gram, gram, torch.ones(1, dtype=torch.float64), 3)).backward()
    assert gram.grad.abs().max() < 100


def test_batch_of_long_series_is_solved_after_setting_thread_count():
    """torch's batched LU fails or hangs once the thread count has been set."""
    series, valid = torch.randn(4, 250, 3).double(), torch.ones(4, 250, dtype=torch.bool)
    with limit_torch_threads(2):
        batched = KernelCCA()(series, series.roll(1, 2), valid, 1, 0.2, 2).correlation
    reference = KernelCCA()(series[-1:], series[-1:].roll(1, 2), valid[-1:], 1, 0.2, 2).correlation
    torch.testing.assert_close(batched[-1:], reference)
