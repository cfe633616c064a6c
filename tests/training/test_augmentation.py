import torch

from avsal_torch.training.augmentation import augment_frames
from tests.images import find_peak


def test_augmentation_warps_gaze_with_frames_and_transforms_stacked_frames_equally():
    frames, gaze = torch.zeros(32, 3, 96, 160), torch.zeros(32, 48, 80)
    frames[..., 36:44, 56:64] = gaze[..., 18:22, 28:32] = 0.8
    stacks, warped_gaze = augment_frames(frames.repeat(1, 2, 1, 1), gaze)
    torch.testing.assert_close(stacks[:, :3], stacks[:, 3:])
    peaks = [find_peak(density) for density in warped_gaze]
    assert len(set(peaks)) > 20 and 8 < sum(x > 40 for x, _ in peaks) < 24
    for stack, (x, y) in zip(stacks, peaks, strict=True):
        assert stack[:, 2 * y, 2 * x].mean() > 0.7 * stack.mean(0).max()
