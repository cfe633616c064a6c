"""Synthetic inputs and map statistics that several test modules use."""

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import cbook
from PIL import Image

from avsal_torch.media.synthetic import generate_two_discs


def load_portrait(side):
    """Load a photograph (3, side, side) in 0..1 of a centred face."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        image = Image.open(file).crop((105, 55, 425, 375)).resize((side, side), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def paste_face(video, x_offsets, top=4, side=44):
    """Return a copy of `video` (T, 3, H, W) in 0..1 with the portrait at each frame's x offset in `x_offsets`."""
    video, face = video.clone(), load_portrait(side)
    for frame, left in zip(video, x_offsets, strict=True):
        frame[:, top : top + side, left : left + side] = face
    return video


def generate_face_scene(seconds, seed=0, fps=25):
    """Generate video (1, T, 3, 90, 160) in 0..1 and audio (1, 1, N) for which every stream's map is nonzero."""
    scene = generate_two_discs(seed, seconds, (90, 160), fps)
    x_offsets = [58 + round(6 * np.sin(5 * i / fps)) for i in range(len(scene.video))]
    return paste_face(scene.video / 255, x_offsets)[None], scene.waveforms[None, :1]


def measure_correlation(first, second):
    """Return the mean per-frame Pearson correlation of two stacks of maps (..., h, w)."""
    first, second = (torch.as_tensor(np.asarray(maps).copy()).flatten(-2).double() for maps in (first, second))
    centred = [maps - maps.mean(-1, keepdim=True) for maps in (first, second)]
    return F.cosine_similarity(*centred, dim=-1, eps=1e-30).mean().item()


def measure_left_fraction(maps):
    """Return the fraction of the sum of `maps` (..., h, w) that lies in the left half."""
    return (maps[..., : maps.shape[-1] // 2].sum() / maps.sum()).item()


def find_peak(saliency_map):
    """Return the (x, y) of the maximum of `saliency_map` (h, w)."""
    return np.unravel_index(np.argmax(np.asarray(saliency_map)), saliency_map.shape)[::-1]
