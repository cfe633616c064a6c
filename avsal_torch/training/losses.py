"""The forward pass on a training batch, and the loss terms."""

from typing import NamedTuple

import torch
from torch import Tensor

from avsal_torch.errors import InputError
from avsal_torch.metrics.functional import DENSITY_BLUR, standardize_maps
from avsal_torch.model import SaliencyModel
from avsal_torch.ops.filters import blur, resize
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.ops.normalization import SPATIAL_DIMS, normalize_to_density
from avsal_torch.training.augmentation import augment_frames
from avsal_torch.training.sampling import FrameGroup
from avsal_torch.training.tensor_batches import TensorBatch

_UNIFORM_WEIGHT = 0.002  # of a uniform density mixed into each map, which bounds the loss of an outlying fixation


class Prediction(NamedTuple):
    """A model's maps for N frames of one shape, with their targets."""

    maps: Tensor  # (N, h, w)
    gaze: Tensor  # (N, h, w): densities
    weights: Tensor  # (N,): each frame's weight in the batch loss

    def compute_nll(self) -> Tensor:
        """Return each frame's negative log-likelihood (N,), in bits per fixation relative to a uniform map."""
        likelihood_ratio = normalize_to_density(self.maps) * self.maps[0].numel()
        smoothed_ratio = (1 - _UNIFORM_WEIGHT) * likelihood_ratio + _UNIFORM_WEIGHT
        return -(self.gaze * smoothed_ratio.log2()).sum(SPATIAL_DIMS)

    def compute_score(self) -> Tensor:
        """Return CC + 2 * NSS / (NSS of the gaze density) per frame (N,). CC favours wide maps, and NSS sharp ones."""
        density = blur(self.gaze, DENSITY_BLUR * max(get_spatial_shape(self.gaze)), zero_padding=True)
        maps, density = (standardize_maps(tensor.flatten(1)) for tensor in (self.maps, density))
        nss, density_nss = (torch.linalg.vecdot(tensor, self.gaze.flatten(1)) for tensor in (maps, density))
        return (maps * density).mean(1) + 2 * nss / density_nss.clamp_min(1)


def predict_frame_group(model: SaliencyModel, group: FrameGroup, teacher_weight: float, augment: bool) -> Prediction:
    """Run `model` on frames from `GazeData`. Teacher maps, if any, are mixed into the gaze with `teacher_weight`."""
    if group.features is None:
        window_features = list(model.observe(group.windows or []))
        features = {
            name: torch.cat([window[name] for window in window_features], 1)[:, group.step_index, None]
            for name in model.streams
        }
    else:
        features = {name: values.to(model.anchor) for name, values in group.features.items()}
    gaze = normalize_to_density(group.target.counts.float())
    if group.teacher_maps is not None:
        gaze = torch.lerp(gaze, normalize_to_density(group.teacher_maps.float()), teacher_weight)
    gaze = gaze.to(model.anchor)
    # Augmentation applies only to a sole visual stream whose features are frames: other features cannot be warped.
    if (
        augment
        and len(model.visual_stream_names) == 1
        and model.streams[name := model.visual_stream_names[0]].shows_pictures
    ):
        frame_stacks, gaze = augment_frames(features[name][0], gaze)
        features = {name: frame_stacks[None]}
    return Prediction(model.fuse(features, group.target.shape).saliency[0], gaze, group.weights.to(gaze))


def predict_tensor_batch(model: SaliencyModel, batch: TensorBatch) -> Prediction:
    """Run `model` on a user's batch. Padding and frames without gaze get weight 0, and the others equal weights."""
    if batch.gaze is None:
        raise InputError("to train, validate or test, a batch needs gaze (B, T, h, w) as well as video")
    maps = model(**batch.arguments).saliency.flatten(0, 1)
    shape = min(get_spatial_shape(maps), get_spatial_shape(batch.gaze))
    gaze = resize(batch.gaze.flatten(0, 1).to(maps), shape)
    mask = (gaze.sum(SPATIAL_DIMS) > 0).to(maps)
    if (lengths := batch.arguments["lengths"]) is not None:
        is_unpadded = torch.arange(batch.gaze.shape[1]) < torch.as_tensor(lengths).cpu()[:, None]
        mask = mask * is_unpadded.flatten().to(maps)
    return Prediction(resize(maps, shape), normalize_to_density(gaze), mask / mask.sum().clamp_min(1))
