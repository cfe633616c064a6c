"""Batched non-maximum suppression, usually with a single device synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

_ITERATIONS_PER_CHECK = 8  # Each convergence check synchronizes the device. More iterations are rarely needed.


class NmsResult(NamedTuple):
    """The boxes kept in each of N images, by descending score, padded to a common count M >= 1.

    Attributes:
        indices: (N, M). Index of each kept box among its image's input boxes.
        is_valid: (N, M). False for padding.
        total_count: Number of kept boxes in the whole batch.
    """

    indices: Tensor
    is_valid: Tensor
    total_count: int


@torch.no_grad()
def run_batched_nms(boxes: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float) -> NmsResult:
    """Run greedy non-maximum suppression on each image, as a fixed-point iteration.

    Each iteration resolves one more link of every chain of overlapping boxes.

    Args:
        boxes: (N, K, 4), as x1, y1, x2, y2.
        scores: (N, K).
        score_threshold: Only boxes with a higher score are kept.
        iou_threshold: A box is suppressed if its IoU with a kept box of higher score exceeds this.

    Returns:
        The indices of the kept boxes.
    """
    scores, order = scores.sort(descending=True, stable=True)
    boxes = boxes.take_along_dim(order[..., None], 1)
    suppresses = (box_iou(boxes, boxes) > iou_threshold).triu(1).to(boxes.dtype)
    keep = candidates = (scores > score_threshold).to(boxes.dtype)[:, None]
    has_changed = True
    while has_changed:
        for _ in range(_ITERATIONS_PER_CHECK):
            previous, keep = keep, torch.baddbmm(candidates, keep, suppresses, alpha=-1).relu_()
        counts = keep.sum(2)
        has_changed, max_count, total = torch.stack(
            [(keep - previous).abs().sum(), counts.max(), counts.sum()]
        ).tolist()
    is_kept, indices = (part[:, : max(1, int(max_count))] for part in keep[:, 0].sort(descending=True, stable=True))
    return NmsResult(order.gather(1, indices), is_kept > 0, int(total))
