"""Data augmentation for a network that learns from pixels: flips, affine transforms and colour jitter."""

import torch
from kornia import augmentation
from torch import Tensor, nn

from avsal_torch.ops.filters import resize
from avsal_torch.ops.gaussian import render_centre_prior
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.ops.normalization import normalize_to_density
from avsal_torch.streams.convnet.net import PRIOR_SPREAD


def augment_frames(frame_stacks: Tensor, gaze: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a random geometric transform to each sample's frames and gaze, and a random colour transform to its frames.

    Args:
        frame_stacks: (N, 3k, H, W) in 0..1: k RGB frames per sample.
        gaze: (N, h, w) densities.

    Returns:
        The transformed frame stacks and densities, in the same shapes.
    """
    geometric_transform = nn.Sequential(
        augmentation.RandomHorizontalFlip(),
        augmentation.RandomAffine(11.5, translate=(0.1, 0.1), scale=(0.55, 1.55), padding_mode="reflection", p=1),
    )
    colour_transform = nn.Sequential(
        augmentation.ColorJitter(brightness=0.4, contrast=0.3, saturation=0.55, p=1),
        augmentation.RandomRGBShift(0.06, 0.06, 0.06, p=1),
        augmentation.RandomGrayscale(p=0.1),
    )
    # Centre bias does not move with the content, so it is divided out before the warp and applied again after it.
    centre_prior = render_centre_prior(get_spatial_shape(gaze), gaze, PRIOR_SPREAD)
    unbiased_gaze = resize(gaze / centre_prior, get_spatial_shape(frame_stacks))
    warped = geometric_transform(torch.cat([frame_stacks, unbiased_gaze[:, None]], 1))
    # Concatenated vertically, the frames of a stack get the same colour transform.
    frames = warped[:, :-1].split(3, 1)
    jittered = colour_transform(torch.cat(frames, 2)).chunk(len(frames), 2)
    return torch.cat(jittered, 1), normalize_to_density(resize(warped[:, -1], get_spatial_shape(gaze)) * centre_prior)
