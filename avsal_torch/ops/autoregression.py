"""Local autoregression: a least-squares prediction of each pixel from its eight neighbours."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Solver = Literal["elimination", "linalg"]

# Offsets into an image padded by one pixel: the eight neighbours, then the centre.
_TAP_OFFSETS = [(y, x) for y in range(3) for x in range(3) if (y, x) != (1, 1)] + [(1, 1)]
_CPU_BLOCK_PIXELS = 60_000  # keeps the 54 tensors of one linear system in the CPU cache


def compute_ar_residual(
    images: Tensor, patch_size: int = 5, ridge: float = 1e-4, solver: Solver = "elimination"
) -> Tensor:
    """Subtract from each pixel its prediction from its eight neighbours (Eq. 1-4). Borders are replicated.

    Args:
        images: (..., H, W).
        patch_size: Side of the square around each pixel over which the mean squared error is minimized.
        ridge: L2 penalty on the weights, which keeps the system solvable in constant regions.
        solver: "elimination" is the fastest; "linalg" gives the same result through `torch.linalg`.

    Returns:
        The residuals (..., H, W).
    """
    flat = images.reshape(-1, *images.shape[-2:])
    block_size = max(1, _CPU_BLOCK_PIXELS // flat[0].numel()) if flat.is_cpu else len(flat)
    solve = _solve_by_elimination if solver == "elimination" else _solve_with_linalg
    residuals = [
        solve(*_build_normal_equations(block, patch_size, ridge)).movedim(-1, 0) for block in flat.split(block_size)
    ]
    return torch.cat(residuals).reshape(images.shape)


class Autoregression(nn.Module):
    """Module form of `compute_ar_residual`."""

    def forward(
        self, images: Tensor, patch_size: int = 5, ridge: float = 1e-4, solver: Solver = "elimination"
    ) -> Tensor:
        return compute_ar_residual(images, patch_size, ridge, solver)


def _build_normal_equations(images: Tensor, patch_size: int, ridge: float) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Return the rows of the upper triangle of [Y'Y + ridge | Y'x], and the nine taps. Each entry is (H, W, N)."""
    height, width = images.shape[1:]
    radius = patch_size // 2
    # With the batch dimension last, every shifted view keeps long contiguous runs.
    padded = F.pad(images, [radius + 1] * 4, mode="replicate").permute(1, 2, 0).contiguous()
    rows, columns = padded.shape[:2]
    # The product of two taps depends only on the offset between them, so 13 patch sums give all 44 entries.
    patch_sums: dict[tuple[int, int], Tensor] = {}

    def get_entry(first: tuple[int, int], second: tuple[int, int]) -> Tensor:
        (top, x1), (bottom, x2) = sorted((first, second))
        dy, dx = bottom - top, x2 - x1
        if (dy, dx) not in patch_sums:
            left, right = max(0, -dx), max(0, dx)
            product = padded[: rows - dy, left : columns - right] * padded[dy:, right : columns - left]
            total = _compute_moving_sum(_compute_moving_sum(product, patch_size, 0), patch_size, 1)
            patch_sums[dy, dx] = total + ridge * patch_size**2 if first == second else total
        return patch_sums[dy, dx][top : top + height, min(x1, x2) : min(x1, x2) + width]

    system = [[get_entry(tap, other) for other in _TAP_OFFSETS[i:]] for i, tap in enumerate(_TAP_OFFSETS[:8])]
    taps = [padded[radius + y : radius + y + height, radius + x : radius + x + width] for y, x in _TAP_OFFSETS]
    return system, taps


def _compute_moving_sum(values: Tensor, length: int, dim: int) -> Tensor:
    size = values.shape[dim] - length + 1
    total = values.narrow(dim, 0, size) + values.narrow(dim, 1, size)
    for offset in range(2, length):
        total += values.narrow(dim, offset, size)
    return total


def _solve_with_linalg(system: list[list[Tensor]], taps: list[Tensor]) -> Tensor:
    entries = [system[min(i, j)][abs(i - j)] for i in range(8) for j in range(9)]
    augmented = torch.stack(entries, -1).unflatten(-1, (8, 9))
    weights, _ = torch.linalg.solve_ex(augmented[..., :8], augmented[..., 8])
    return taps[8] - torch.linalg.vecdot(weights, torch.stack(taps[:8], -1))


def _solve_by_elimination(system: list[list[Tensor]], taps: list[Tensor]) -> Tensor:
    """Run Gaussian elimination on all pixels in parallel, and return the residuals."""
    # The taps are eliminated as an extra row, which ends as the residual, so there is no back substitution.
    # The matrix is positive definite, so there is no pivoting.
    addcmul: Callable[..., Tensor] = Tensor.addcmul
    while system:
        pivot_row, *system = system
        ratios = [entry / pivot_row[0] for entry in pivot_row[1:]]
        system = [_subtract_scaled(addcmul, row, pivot_row[i + 1], ratios[i:]) for i, row in enumerate(system)]
        taps = _subtract_scaled(addcmul, taps[1:], taps[0], ratios)
        addcmul = Tensor.addcmul_  # Only the initial entries are views of shared tensors.
    return taps[0]


def _subtract_scaled(
    addcmul: Callable[..., Tensor], row: list[Tensor], factor: Tensor, ratios: list[Tensor]
) -> list[Tensor]:
    return [addcmul(entry, factor, ratio, value=-1) for entry, ratio in zip(row, ratios, strict=True)]
