"""Train the comparators `sun`, `icl` and `judd`: python -m recipes.train_comparators

It needs scikit-learn, and uses only the images that the comparators are never scored on.
"""

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy.stats import gennorm
from sklearn.decomposition import FastICA
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from torch import Tensor

from avsal_torch import load_model, read_clip
from avsal_torch.features.window import Window
from avsal_torch.metrics.functional import Target
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.streams.classical.sparse_codes import FILTERS_PATH, CodingLengthStream, NaturalStatisticsStream
from recipes.public_sets import open_datasets, select_comparator_training_images

PATCHES_PER_IMAGE = 300
SAMPLES_PER_CLASS = 100  # pixels per image; Judd et al. take 10 from each of six times as many images
# Positive samples lie above the first quantile of the fixation density, and negative samples below the second.
POSITIVE_QUANTILE, NEGATIVE_QUANTILE = 0.95, 0.7


def sample_patches(images: list[Tensor], patch_size: int) -> np.ndarray:
    """Return random patches, (patch count, 3 * patch_size * patch_size)."""
    patches_by_image = (F.unfold(image, patch_size)[0].T for image in images)
    samples = [patches[torch.randperm(len(patches))[:PATCHES_PER_IMAGE]] for patches in patches_by_image]
    return torch.cat(samples).numpy()


def fit_ica_filters(patches: np.ndarray, filter_count: int) -> np.ndarray:
    return FastICA(filter_count, max_iter=100, tol=1e-2, whiten_solver="eigh", random_state=0).fit(patches).components_


def train_sun(windows: list[Window]) -> dict[str, np.ndarray]:
    """Fit zero-sum ICA filters, and a generalised Gaussian to each filter's responses."""
    long_side, patch_size = NaturalStatisticsStream.side, NaturalStatisticsStream.patch
    images = [NaturalStatisticsStream.standardize_images(window.frames(long_side)[0]) for window in windows]
    patches = sample_patches(images, patch_size)
    patches = (patches - patches.mean(1, keepdims=True)).astype(float)
    filters = fit_ica_filters(patches, patches.shape[1] - 1)
    responses = np.abs(patches @ filters.T)
    powers, _, scales = np.array([gennorm.fit(response[::8] + 1e-3, 0.6, floc=0) for response in responses.T]).T
    return {"filters": filters.reshape(-1, 3, patch_size, patch_size), "scales": scales, "powers": powers}


def train_icl(windows: list[Window]) -> dict[str, np.ndarray]:
    long_side, patch_size = CodingLengthStream.side, CodingLengthStream.patch
    patches = sample_patches([window.frames(long_side)[0] for window in windows], patch_size).astype(float)
    return {"filters": fit_ica_filters(patches, patches.shape[1]).reshape(-1, 3, patch_size, patch_size)}


def train_judd(windows: list[Window], stimuli: list) -> dict[str, np.ndarray]:
    """Fit a linear SVM, and return its weights for unstandardised features."""
    stream, rows = load_model("judd").streams["judd"], []
    for window, stimulus in zip(windows, stimuli, strict=True):
        features = stream.compute_features(window)[0, 0]
        gaze, shape = stimulus.read_gaze(np.zeros(1), get_spatial_shape(window.video)), get_spatial_shape(features)
        density = Target(*gaze.get_fixated_cells(np.zeros(1, int), shape), shape).density[0]
        for mask in (density >= density.quantile(POSITIVE_QUANTILE), density <= density.quantile(NEGATIVE_QUANTILE)):
            rows.append(features.flatten(1).T[torch.multinomial(mask.float(), SAMPLES_PER_CLASS)])
    samples, is_salient = torch.cat(rows).numpy(), np.tile(np.repeat([1, 0], SAMPLES_PER_CLASS), len(windows))
    scaler = StandardScaler().fit(samples)
    return {"weights": LinearSVC(C=1).fit(scaler.transform(samples), is_salient).coef_[0] / scaler.scale_}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    stimuli = [
        stimulus
        for name, dataset in open_datasets().items()
        for stimulus in select_comparator_training_images(name, dataset)
    ]
    windows = [Window.of(read_clip(stimulus.input.path).video[None]) for stimulus in stimuli]
    weights_by_model = {"sun": train_sun(windows), "icl": train_icl(windows), "judd": train_judd(windows, stimuli)}
    arrays = {f"{name}.{key}": values for name, weights in weights_by_model.items() for key, values in weights.items()}
    FILTERS_PATH.write_bytes(
        safetensors.torch.save({key: torch.tensor(values).float().contiguous() for key, values in arrays.items()})
    )


if __name__ == "__main__":
    main()
