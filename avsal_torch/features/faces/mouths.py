"""The mouth motion of each tracked face, with head motion removed."""

import torch
from torch import Tensor

from avsal_torch.features.faces.crops import crop_boxes
from avsal_torch.features.faces.mtcnn import CENTRE, LANDMARKS, SCORE, SIZE
from avsal_torch.features.faces.tracking import FaceTracker
from avsal_torch.features.window import Window
from avsal_torch.ops.filters import blur, compute_spatial_gradient
from avsal_torch.ops.flow import invert_structure_tensor, solve_lucas_kanade
from avsal_torch.ops.gaussian import render_gaussians
from avsal_torch.ops.normalization import SPATIAL_DIMS
from avsal_torch.ops.tensor_cache import get_constant_vector

# Indices of the four rates, all per second. JAW is the jaw's downward velocity, in face heights. The others are
# relative to the face's mean intensity: the mouth's darkening, and the RMS change of the mouth and of the upper face.
JAW, DARKENING, MOUTH_CHANGE, BROW_CHANGE = range(4)
JAW_NOISE_FLOOR, DARKENING_NOISE_FLOOR = 0.01, 0.02

_CROP_SIZE = 32  # pixels
_CROP_SCALE = 1.2  # relative to the face's box
_CROP_BLUR_SIGMA = 0.8  # pixels
_GREEN_CHANNEL = slice(1, 2)

# The x and y sigmas of the Gaussian weights over each facial region, as fractions of the face's box.
_UPPER_FACE_SIGMAS, _MOUTH_SIGMAS, _JAW_SIGMAS = (0.22, 0.13), (0.14, 0.07), (0.15, 0.07)
_JAW_OFFSET = 0.07  # below the lips, as a fraction of the crop
_INTENSITY_EPSILON = 0.02  # Change is divided by intensity, which must not amplify the noise in a dark face.
_HEAD_DAMPING, _JAW_DAMPING = 1e-5, 1e-4  # added to the squared gradients, so that a flat patch has zero motion


def compute_mouth_motion(window: Window, tracker: FaceTracker) -> Tensor:
    """Compute the mouth motion of each face. The result is cached per window.

    Args:
        window: The frames.
        tracker: Provides the K face rows.

    Returns:
        The rates (B, T, K, 4), indexed by `JAW`, `DARKENING`, `MOUTH_CHANGE` and `BROW_CHANGE`. Empty rows are zero.
    """
    return window.compute_once(("mouth_motion", tracker.key), lambda: _compute_window_rates(window, tracker))


def _compute_window_rates(window: Window, tracker: FaceTracker) -> Tensor:
    faces, is_new, is_keyframe = tracker(window)
    indices = (faces[..., SCORE] > 0).nonzero(as_tuple=True)
    rates = faces.new_zeros(*is_new.shape, 4)
    crops = faces.new_zeros(*is_new.shape, _CROP_SIZE, _CROP_SIZE)
    present_faces = faces[indices]
    centres, sizes = present_faces[:, CENTRE], _CROP_SCALE * present_faces[:, SIZE]
    current = blur(crop_boxes(window, indices[:2], centres, sizes, _CROP_SIZE, _GREEN_CHANNEL)[:, 0], _CROP_BLUR_SIGMA)
    previous = window.delayed(("mouth_crops", tracker.key), crops.index_put_(indices, current), 1)[indices]
    if len(current):
        rates = rates.index_put(indices, _compute_crop_rates(previous, current, present_faces) * window.fps)
    # Boxes jump on keyframes, which is not motion, so a keyframe repeats the previous frame's rates.
    rates = rates * ~is_keyframe[..., None, None]
    previous_rates = window.delayed(("mouth_rates", tracker.key), rates, 1)
    return torch.where(is_keyframe[..., None, None], previous_rates, rates) * ~is_new[..., None]


def _compute_crop_rates(previous: Tensor, current: Tensor, faces: Tensor) -> Tensor:
    """Return the per-frame rates (N, 4) between two consecutive crops (N, n, n) of `faces` (N, 15)."""
    offsets = faces[:, LANDMARKS].unflatten(1, (5, 2)) - faces[:, None, CENTRE]
    landmarks = offsets / (faces[:, None, SIZE] * _CROP_SCALE) + 0.5  # in the crop's normalized coordinates
    lips = landmarks[:, 3:].mean(1)
    upper_face = _make_region_weights(landmarks[:, :3].mean(1), *_UPPER_FACE_SIGMAS)
    mouth = _make_region_weights(lips, *_MOUTH_SIGMAS)
    jaw = _make_region_weights(lips + get_constant_vector(lips, 0, _JAW_OFFSET), *_JAW_SIGMAS)

    intensity = _average(previous + current, upper_face) / 2 + _INTENSITY_EPSILON
    change = (current - previous) / intensity
    dx, dy = compute_spatial_gradient((previous + current) / (2 * intensity)).unbind(1)
    # One Lucas-Kanade step on the eyes and nose estimates the head's translation. The residual is facial motion.
    structure = torch.stack([_average(product, upper_face) for product in (dx * dx, dx * dy, dy * dy)], 1)
    mismatch = torch.stack([_average(dx * change, upper_face), _average(dy * change, upper_face)], 1)
    head_x, head_y = solve_lucas_kanade(invert_structure_tensor(structure, _HEAD_DAMPING), mismatch).unbind(1)
    residual = change - (dx * head_x + dy * head_y)
    jaw_velocity = -_average(dy * residual, jaw) / (_average(dy * dy, jaw) + _JAW_DAMPING) * (_CROP_SCALE / _CROP_SIZE)
    rms_changes = [(_average(residual.square(), weights) + 1e-8).sqrt() for weights in (mouth, upper_face)]
    return torch.cat([jaw_velocity, -_average(residual, mouth), *rms_changes], 1).flatten(1)


def _make_region_weights(centres: Tensor, x_sigma: float, y_sigma: float) -> Tensor:
    """Return Gaussian weights (N, n, n) around `centres` (N, 2). Each sums to 1."""
    sigmas = get_constant_vector(centres, x_sigma / _CROP_SCALE, y_sigma / _CROP_SCALE)
    amplitudes = get_constant_vector(centres, 1)
    weights = render_gaussians(centres[:, None], sigmas[None], amplitudes, (_CROP_SIZE, _CROP_SIZE))
    return weights / weights.sum(SPATIAL_DIMS, keepdim=True)


def _average(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(SPATIAL_DIMS, keepdim=True)
