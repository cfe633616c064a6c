import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage

from avsal_torch.ops.flow import estimate_dense_flow


def generate_texture(seed):
    noise = np.random.default_rng(seed).random((45, 80))
    image = ndimage.gaussian_filter(noise, 1) + 3 * ndimage.gaussian_filter(noise, 4)
    return (image - image.min()) / np.ptp(image)


def estimate_flow(*frames):
    return estimate_dense_flow(torch.tensor(np.array(frames), dtype=torch.float32)[None])


def compute_endpoint_error(flow, expected):
    return np.linalg.norm(np.asarray(flow) - expected, axis=0)[8:-8, 8:-8].mean()


@pytest.mark.parametrize("shift", [(0.2, 0), (1, -0.5), (-2.5, 1.5), (4, 3)])
def test_flow_recovers_translation_in_both_directions_comparably_to_opencv(shift):
    first = generate_texture(0)
    second = ndimage.shift(first, shift[::-1], mode="nearest")
    expected = np.array(shift)[:, None, None]
    forward, backward, _ = estimate_flow(first, second)
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    opencv_flow = dis.calc(*((255 * image.clip(0, 1)).astype(np.uint8) for image in (first, second)), None)
    assert compute_endpoint_error(forward[0, 0], expected) < min(
        0.25, compute_endpoint_error(opencv_flow.transpose(2, 0, 1), expected) + 0.15
    )
    assert compute_endpoint_error(backward[0, 0], -expected) < 0.25


def test_flow_recovers_rotation():
    first, angle = generate_texture(1), np.radians(3)
    y, x = np.mgrid[:45, :80] - np.array([22, 39.5])[:, None, None]
    expected = np.stack([x * np.cos(angle) + y * np.sin(angle) - x, y * np.cos(angle) - x * np.sin(angle) - y])
    assert (
        compute_endpoint_error(
            estimate_flow(first, ndimage.rotate(first, 3, reshape=False, mode="nearest")).forward[0, 0], expected
        )
        < 0.2
    )


def test_flow_is_zero_on_textureless_background_of_moving_object():
    frames = np.full((2, 45, 80), 0.2)
    frames[0, 18:26, 20:28] = frames[1, 18:26, 22:30] = 0.9
    flow_x = estimate_flow(*frames).forward[0, 0, 0]
    assert flow_x[18:26, 20:28].mean().item() == pytest.approx(2, abs=0.3)
    assert flow_x[:, 40:].abs().max() < 0.01
