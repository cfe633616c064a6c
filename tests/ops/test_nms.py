import pytest
import torch
from torchvision.ops import nms

from avsal_torch.ops.nms import run_batched_nms


def assert_matches_torchvision(boxes, scores, iou_threshold):
    result = run_batched_nms(boxes, scores, 0.3, iou_threshold)
    expected = []
    for image_boxes, image_scores in zip(boxes, scores, strict=True):
        indices = nms(image_boxes, image_scores, iou_threshold)
        expected.append(indices[image_scores[indices] > 0.3].tolist())
    assert [
        indices[is_valid].tolist() for indices, is_valid in zip(result.indices, result.is_valid, strict=True)
    ] == expected
    assert result.total_count == sum(map(len, expected))


@pytest.mark.parametrize("iou_threshold", [0.1, 0.3, 0.6])
def test_batched_nms_matches_torchvision(iou_threshold):
    corners, scores = 60 * torch.rand(20, 50, 2), torch.rand(20, 50) * torch.linspace(0, 1, 20)[:, None]
    assert_matches_torchvision(
        torch.cat([corners, corners + 10 + 30 * torch.rand(20, 50, 2)], -1), scores, iou_threshold
    )


def test_batched_nms_converges_on_long_chain_of_overlaps():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(41)[:, None] * torch.tensor([2.0, 0, 2, 0])
    assert_matches_torchvision(boxes[None], torch.linspace(1, 0.5, 41)[None], 0.5)
