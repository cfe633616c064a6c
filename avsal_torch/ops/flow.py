"""Dense optical flow by pyramidal Lucas-Kanade (1981), and affine camera motion."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from kornia.geometry import create_meshgrid
from torch import Tensor

from avsal_torch.ops.filters import PYRAMID_SIGMA, blur, compute_spatial_gradient, resize
from avsal_torch.ops.geometry import Shape, get_spatial_shape, halve_shape
from avsal_torch.ops.tensor_cache import cache_tensor, get_constant_vector

_MIN_LONG_SIDE = 8  # of the coarsest pyramid level
_WINDOW_SIGMA = 1.5  # of the Lucas-Kanade window, in pixels
_DAMPING = 2e-5  # a squared gradient: below about one grey level per pixel, the coarser level's flow is kept
_TEXTURE_THRESHOLD = _DAMPING**2
_MIN_INLIER_FRACTION, _INLIER_FRACTION_SOFTNESS = 0.25, 0.02  # of the frame, for a fit to count as camera motion
_CAMERA_FIT_STRIDE = 3  # A subsample of the pixels is enough to fit six parameters.
_CAMERA_RIDGE = 1e-3
_RELATIVE_FLOW_VARIANCE = 0.1  # the variance of the flow's error, as a fraction of the squared flow
_CAMERA_TOLERANCES = (0.3, 0.2, 0.1, 0.05, 0.05)  # in pixels, one per reweighting iteration


class Flow(NamedTuple):
    """Optical flow between consecutive frames, in pixels.

    Attributes:
        forward: (B, T, 2, H, W), x then y. From the earlier frame to the later, on the earlier frame's pixels.
        backward: (B, T, 2, H, W), x then y. From the later frame to the earlier, on the later frame's pixels.
        texture: (B, T, 1, H, W), in 0..1. The weight already applied to `backward`: 0 in textureless regions.
    """

    forward: Tensor
    backward: Tensor
    texture: Tensor


def estimate_dense_flow(frames: Tensor) -> Flow:
    """Estimate the forward and backward flow between consecutive frames.

    Args:
        frames: Greyscale (B, T + 1, H, W), in 0..1.

    Returns:
        The flow of the T frame pairs.
    """
    pyramid = [frames]
    while max(pyramid[-1].shape[-2:]) >= 2 * _MIN_LONG_SIDE:
        pyramid.append(blur(pyramid[-1], PYRAMID_SIGMA, halve_shape(get_spatial_shape(pyramid[-1]))))
    earlier, later = slice(None, -1), slice(1, None)
    flows: list[Any] = [None, None]
    for level in reversed(pyramid):
        gradients = compute_spatial_gradient(level)
        inverse, squared_trace = _compute_structure_terms(gradients)
        flows = [
            _refine_flow(flow, level[:, source], level[:, target], gradients[:, source], inverse[:, source])
            for flow, (source, target) in zip(flows, [(earlier, later), (later, earlier)], strict=True)
        ]
    # Textureless regions only inherit their neighbours' flow from the coarse levels, so it is masked out.
    texture = (squared_trace / (squared_trace + _TEXTURE_THRESHOLD)).unsqueeze(2)
    return Flow(texture[:, earlier] * flows[0], texture[:, later] * flows[1], texture[:, later])


def estimate_camera_flow(flow: Flow) -> Tensor:
    """Fit one affine motion to each backward flow field, by iteratively reweighted least squares.

    Args:
        flow: From `estimate_dense_flow`. Moving objects are treated as outliers.

    Returns:
        The camera's component (B, T, 2, H, W) of `flow.backward`.
    """
    basis = _get_affine_basis(flow.backward, get_spatial_shape(flow.backward)) * flow.texture.flatten(-2)
    sampled_basis, sampled_flow = basis[..., ::_CAMERA_FIT_STRIDE], flow.backward.flatten(-2)[..., ::_CAMERA_FIT_STRIDE]
    ridge = _CAMERA_RIDGE * torch.eye(3, device=basis.device, dtype=basis.dtype)
    # Initializing with zero motion biases the fit toward a static background, however large a moving object is.
    fitted = torch.zeros_like(sampled_flow)
    for tolerance in _CAMERA_TOLERANCES:
        variance = tolerance**2 + _RELATIVE_FLOW_VARIANCE * fitted.square().sum(-2, keepdim=True)
        weighted = sampled_basis / (1 + (sampled_flow - fitted).square().sum(-2, keepdim=True) / variance)
        affine = torch.linalg.solve_ex(weighted @ sampled_basis.mT + ridge, weighted @ sampled_flow.mT).result.mT
        fitted = affine @ sampled_basis
    # An object on a textureless background also fits an affine motion, but its inliers cover little of the frame.
    inlier_fraction = weighted[..., 2:, :].mean(-1, keepdim=True)
    is_camera = torch.sigmoid((inlier_fraction - _MIN_INLIER_FRACTION) / _INLIER_FRACTION_SOFTNESS)
    return (affine * is_camera @ basis).view_as(flow.backward)


def warp(images: Tensor, flow: Tensor) -> Tensor:
    """Sample images bilinearly at each pixel's position plus its flow. Borders are replicated.

    Args:
        images: (N, C, H, W).
        flow: (N, 2, H, W): x then y, in pixels.

    Returns:
        (N, C, H, W).
    """
    height, width = shape = get_spatial_shape(flow)
    grid = _get_identity_grid(flow, shape).addcmul(flow, get_constant_vector(flow, 2 / width, 2 / height).view(2, 1, 1))
    return F.grid_sample(images, grid.movedim(1, -1), padding_mode="border", align_corners=False)


def resize_flow(flow: Tensor, shape: Shape) -> Tensor:
    """Resize a flow field and rescale its vectors.

    Args:
        flow: (..., 2, H, W): x then y, in pixels.
        shape: Output height and width.

    Returns:
        (..., 2, *shape), in output pixels.
    """
    height, width = get_spatial_shape(flow)
    return resize(flow * get_constant_vector(flow, shape[1] / width, shape[0] / height).view(2, 1, 1), shape)


def invert_structure_tensor(structure: Tensor, damping: float) -> Tensor:
    """Invert the damped 2x2 structure tensor at each pixel.

    Args:
        structure: (..., 3, H, W): the local means of the gradient products xx, xy and yy.
        damping: Added to the diagonal.

    Returns:
        (..., 3, H, W): the entries xx, xy and yy of the inverse.
    """
    xx, xy, yy = structure.unbind(-3)
    xx, yy = xx + damping, yy + damping
    return torch.stack([yy, -xy, xx], -3) / (xx * yy - xy * xy).unsqueeze(-3)


def solve_lucas_kanade(inverse: Tensor, right_hand_side: Tensor) -> Tensor:
    """Solve the Lucas-Kanade equations at each pixel.

    Args:
        inverse: (..., 3, H, W), from `invert_structure_tensor`.
        right_hand_side: (..., 2, H, W): the local means of the spatial gradient times the temporal difference.

    Returns:
        The flow (..., 2, H, W), x then y.
    """
    x_term = inverse[..., :2, :, :] * right_hand_side[..., :1, :, :]
    return x_term.addcmul(inverse[..., 1:, :, :], right_hand_side[..., 1:, :, :])


def _compute_structure_terms(gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverse of the damped structure tensor, and the squared trace of the undamped one."""
    dx, dy = gradients.unbind(2)
    structure = blur(torch.stack([dx * dx, dx * dy, dy * dy], 2), _WINDOW_SIGMA)
    return invert_structure_tensor(structure, _DAMPING), (structure[:, :, 0] + structure[:, :, 2]).square()


def _refine_flow(coarse: Tensor | None, source: Tensor, target: Tensor, gradients: Tensor, inverse: Tensor) -> Tensor:
    if coarse is None:
        flow = torch.zeros_like(gradients)
    else:
        flow = resize_flow(coarse, get_spatial_shape(source))
        target = warp(target.flatten(0, 1)[:, None], flow.flatten(0, 1)).view_as(source)
    # Solving for the total flow instead of an increment lets each window average out the coarser level's errors.
    difference = (source - target).addcmul(gradients[:, :, 0], flow[:, :, 0]).addcmul(gradients[:, :, 1], flow[:, :, 1])
    right_hand_side = blur(gradients * difference.unsqueeze(2), _WINDOW_SIGMA).add(flow, alpha=_DAMPING)
    return solve_lucas_kanade(inverse, right_hand_side)


@cache_tensor
def _get_identity_grid(shape: Shape) -> Tensor:
    """Return the pixel centres (2, H, W) in the -1..1 coordinates of `grid_sample`."""
    pixels = create_meshgrid(*shape, False, dtype=torch.float64)[0]
    return ((pixels + 0.5) * 2 / torch.tensor(shape[::-1]) - 1).movedim(-1, 0)


@cache_tensor
def _get_affine_basis(shape: Shape) -> Tensor:
    """Return the homogeneous coordinates (3, H * W) of the pixels."""
    pixels = create_meshgrid(*shape, False, dtype=torch.float64).flatten(0, 2)
    return F.pad(pixels / max(shape) - 0.5, (0, 1), value=1).T
