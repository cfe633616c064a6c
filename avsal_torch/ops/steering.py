"""Local steering kernels (Takeda, Farsiu and Milanfar), which are elongated along edges and motion trajectories."""

from itertools import combinations_with_replacement, product

import torch
from torch import Tensor

_MatrixField = dict[tuple[int, int], Tensor]  # a symmetric matrix per pixel, as the entries of its upper triangle

_NEIGHBOUR_WEIGHT = 0.2  # of a gradient product at a distance of one sample, along each axis
_WINDOW_WEIGHT_SUM = {2: 3.14, 3: 4.55}  # of the original implementation's window, by the number of axes
_SENSITIVITY = 0.42  # alpha: how much strong gradients narrow a kernel
_RIDGE, _EPSILON = 1e-3, 1e-7  # relative and absolute; they keep the determinant above its rounding error
_MAX_EXPONENT = 15  # The squares of smaller kernel values would be denormal numbers, which are slow on a CPU.


def compute_steering_kernels(gradients: list[Tensor], smoothing: float) -> Tensor:
    """Compute the steering kernel over the 3x3 or 3x3x3 neighbourhood of each pixel.

    Args:
        gradients: The derivatives along each of the last two or three axes, in axis order. Each is (..., H, W) or
            (..., T, H, W).
        smoothing: h. The kernel at offset d is exp(-d'Cd / 2h^2), where C is the steering matrix at that neighbour.

    Returns:
        (..., 9, H, W) or (..., 27, T, H, W).
    """
    axis_count = len(gradients)
    steering = _compute_steering_matrix(gradients)

    def evaluate_kernel(offset: tuple[int, ...]) -> Tensor:
        exponent = torch.zeros_like(gradients[0])
        for (i, j), entry in steering.items():
            if factor := offset[i] * offset[j] * (1 if i == j else 2):
                exponent = exponent.add(entry, alpha=factor / (2 * smoothing**2))
        values = torch.exp(-exponent.clamp_max(_MAX_EXPONENT))
        for axis, step in enumerate(offset, -axis_count):
            values = _shift_axis(values, axis, step)
        return values

    return torch.stack([evaluate_kernel(offset) for offset in product((-1, 0, 1), repeat=axis_count)], -axis_count - 1)


def _compute_steering_matrix(gradients: list[Tensor]) -> _MatrixField:
    """Return C. The ratio of the gradients' singular values, plus one, sets its elongation; their product, its scale.

    The original takes an SVD per pixel. This closed form is exact in two dimensions, and approximate in three.
    """
    axis_count = len(gradients)
    index_pairs = combinations_with_replacement(range(axis_count), 2)
    moments = {(i, j): _pool_neighbours(gradients[i] * gradients[j], axis_count) for i, j in index_pairs}
    moments |= {(i, i): (1 + _RIDGE) * moments[i, i] + _EPSILON for i in range(axis_count)}
    determinant = _compute_determinant(moments)
    geometric_mean = determinant ** (1 / axis_count)  # of the eigenvalues
    root_scale = (_compute_trace(moments) + axis_count * geometric_mean).rsqrt()
    root = {key: root_scale * entry for key, entry in _add_to_diagonal(moments, geometric_mean).items()}
    elongation = _add_to_diagonal({key: moments[key] + 2 * root[key] for key in moments}, 1)  # (root + I)^2
    gamma = (determinant.sqrt() / _WINDOW_WEIGHT_SUM[axis_count]) ** _SENSITIVITY
    scale = gamma / _compute_determinant(_add_to_diagonal(root, 1)) ** (2 / axis_count)
    return {key: scale * entry for key, entry in elongation.items()}


def _add_to_diagonal(matrix: _MatrixField, value: Tensor | float) -> _MatrixField:
    return {(i, j): entry + value if i == j else entry for (i, j), entry in matrix.items()}


def _compute_trace(matrix: _MatrixField) -> Tensor:
    first, *others = (entry for (i, j), entry in matrix.items() if i == j)
    return sum(others, first)


def _compute_determinant(m: _MatrixField) -> Tensor:
    # Elimination keeps the sign correct where the cofactor expansion would suffer cancellation.
    second_pivot = m[1, 1] - m[0, 1].square() / m[0, 0]
    if (2, 2) not in m:
        return m[0, 0] * second_pivot
    off_diagonal = m[1, 2] - m[0, 1] * m[0, 2] / m[0, 0]
    return m[0, 0] * (second_pivot * (m[2, 2] - m[0, 2].square() / m[0, 0]) - off_diagonal.square())


def _pool_neighbours(values: Tensor, axis_count: int) -> Tensor:
    for axis in range(-axis_count, 0):
        values = values.add(_shift_axis(values, axis, -1) + _shift_axis(values, axis, 1), alpha=_NEIGHBOUR_WEIGHT)
    return values


def _shift_axis(values: Tensor, axis: int, step: int) -> Tensor:
    """Return the values at an offset of `step` (-1, 0 or 1) along `axis`. Borders are replicated."""
    if step == 0:
        return values
    last_index = values.shape[axis] - 1
    inner, border = values.narrow(axis, max(step, 0), last_index), values.narrow(axis, last_index * (step > 0), 1)
    return torch.cat([inner, border] if step > 0 else [border, inner], axis)
