"""Train the lip-sync network: python -m recipes.train_listening

Training is self-supervised: the network discriminates each talking face's own audio from other clips' audio.
With --unseen FILE it instead saves a network with a third of the speakers held out, for `benchmarks.listening`.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from avsal_torch import read_clip
from avsal_torch.features.audio import MelSpectrum
from avsal_torch.features.faces.mouths import compute_mouth_motion
from avsal_torch.features.faces.mtcnn import SCORE, SIZE
from avsal_torch.features.faces.tracking import FaceTracker
from avsal_torch.features.window import Window
from avsal_torch.ops.cepstrum import MEL_BANDS
from avsal_torch.ops.cross_correlation import list_lags, stack_lagged
from avsal_torch.ops.filters import resize_images
from avsal_torch.ops.geometry import get_spatial_shape, scale_to_long_side
from avsal_torch.ops.resampling import resample_series
from avsal_torch.streams.audio.lip_sync import SYNC_FPS, LipSyncNet, compute_lag_log_priors
from avsal_torch.streams.audio.stream import LIP_SYNC_WEIGHTS_PATH
from recipes.public_sets import get_data_directory

STEP_COUNT, BATCH_SIZE, EXAMPLE_LENGTH, LEARNING_RATE = 600, 24, 32, 0.004
MAX_LAG_S = 0.16  # The clips were trimmed and re-encoded, so each has a small audio-video lag.
SHORT_SIDES = (72, 128, 256)  # Each clip is used at these sizes, since faces in real footage are often small.
HELD_OUT_FOLD, FOLD_COUNT = 2, 3


class TalkingClip(NamedTuple):
    """The features of one clip, at `SYNC_FPS`."""

    mouths: list[Tensor]  # (T, 4) for each size at which its face was tracked throughout
    power: Tensor  # (T, bands)


def split_talking_clips() -> tuple[list[Path], list[Path]]:
    """Split the talking-face clips by speaker. Their names are DATASET-PERSON-ID.

    Returns:
        The training clips, and the clips of the held-out third of the speakers.
    """
    paths = sorted((get_data_directory() / "talking").iterdir())
    speakers = sorted({path.stem.rpartition("-")[0] for path in paths})
    is_held_out = {path: speakers.index(path.stem.rpartition("-")[0]) % FOLD_COUNT == HELD_OUT_FOLD for path in paths}
    return [path for path in paths if not is_held_out[path]], [path for path in paths if is_held_out[path]]


@torch.no_grad()
def extract_features(path: Path, tracker: FaceTracker) -> TalkingClip:
    clip, mouths = read_clip(path), []
    height, width = get_spatial_shape(clip.video)
    step_count = int(len(clip.video) * SYNC_FPS / clip.fps) - 1
    for short_side in SHORT_SIDES:
        shape = scale_to_long_side((height, width), round(short_side * max(height, width) / min(height, width)))
        window = Window.of(resize_images(clip.video, shape)[None], clip.audio[None], clip.fps, clip.sample_rate)
        faces = tracker(window).faces[0]
        track_index = ((faces[..., SCORE] > 0) * faces[..., SIZE][..., 1]).sum(0).argmax()
        if (faces[:, track_index, SCORE] > 0).all():
            mouth_motion = compute_mouth_motion(window, tracker)[:, :, track_index]
            mouths.append(resample_series(mouth_motion, clip.fps / SYNC_FPS, step_count)[0])
    power = MelSpectrum()(window.sound, clip.sample_rate)
    return TalkingClip(mouths, resample_series(power, clip.fps / SYNC_FPS, step_count)[0])


def sample_example(clip: TalkingClip, interfering_clip: TalkingClip, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Sample a segment with a random speed, band shift and equalization, and sometimes noise or interfering speech."""
    speed = rng.uniform(0.85, min(1.2, (len(clip.power) - 1) / EXAMPLE_LENGTH))
    start = rng.integers(len(clip.power) - int(speed * EXAMPLE_LENGTH))
    mouths = clip.mouths[rng.integers(len(clip.mouths))]
    mouths, power = (resample_series(series[None, start:], speed, EXAMPLE_LENGTH)[0] for series in (mouths, clip.power))
    bands = (torch.arange(MEL_BANDS) + rng.integers(-1, 2)).clamp(0, MEL_BANDS - 1)
    power = power[:, bands] * F.interpolate(torch.randn(1, 1, 4), MEL_BANDS, mode="linear")[0].exp()
    white_noise = torch.logspace(-1, 0, MEL_BANDS) * (1 + torch.randn_like(power) / 4).abs()
    interfering_speech = interfering_clip.power[:EXAMPLE_LENGTH]
    for noise, probability, max_log_ratio in ((white_noise, 0.3, 0), (interfering_speech, 0.2, -0.5)):
        if rng.random() < probability:
            noise_gain = power.mean() / noise.mean().clamp_min(1e-12) * 10 ** rng.uniform(-2, max_log_ratio)
            power = power + noise * noise_gain
    return mouths, power


def compute_loss(network: LipSyncNet, mouths: Tensor, power: Tensor) -> Tensor:
    """Return the logistic loss of every face with every audio segment, over whole segments and over their halves."""
    valid, lags = torch.ones(mouths.shape[:2], dtype=torch.bool), list_lags(MAX_LAG_S, SYNC_FPS, power)
    audio_embeddings = stack_lagged(network.encode_audio(power, valid), len(lags))
    similarities = torch.einsum("ict,jclt->ijtl", network.encode_mouths(mouths, valid), audio_embeddings)
    log_likelihood_ratios = network.compute_log_ratio(similarities)
    is_matched, loss = torch.eye(len(mouths), dtype=torch.bool), torch.zeros(())
    for segment_count in (1, 2):
        segment_sums = log_likelihood_ratios.unflatten(2, (segment_count, -1)).sum(3)
        log_odds = (segment_sums + compute_lag_log_priors(lags)).logsumexp(-1)
        loss = loss + F.softplus(-log_odds[is_matched]).mean() + F.softplus(log_odds[~is_matched]).mean()
    return loss


def train_network(paths: list[Path]) -> LipSyncNet:
    tracker = FaceTracker(min_face=0.15, max_faces=4, pyramid_step=0.5, key_interval_s=0.5, hold_s=2)
    clips = [
        clip for path in paths if (clip := extract_features(path, tracker)).mouths and len(clip.power) > EXAMPLE_LENGTH
    ]
    sampling_weights = np.sqrt([len(clip.power) for clip in clips])
    torch.manual_seed(0)
    network, rng = LipSyncNet(), np.random.default_rng(0)
    optimiser = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, STEP_COUNT, pct_start=0.1)
    for _ in range(STEP_COUNT):
        indices = rng.choice(len(clips), BATCH_SIZE, replace=False, p=sampling_weights / sampling_weights.sum())
        examples = [sample_example(clips[index], clips[index - 1], rng) for index in indices]
        optimiser.zero_grad()
        compute_loss(network, *map(torch.stack, zip(*examples, strict=True))).backward()
        optimiser.step()
        schedule.step()
    print(f"Trained on {len(clips)} clips")
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unseen", type=Path, metavar="FILE")
    output_path = parser.parse_args().unseen
    training_paths, held_out_paths = split_talking_clips()
    lip_sync_network = train_network(training_paths if output_path else training_paths + held_out_paths)
    safetensors.torch.save_file(lip_sync_network.state_dict(), output_path or LIP_SYNC_WEIGHTS_PATH)
