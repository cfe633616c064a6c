"""The speed baseline: the four-stream model as a straightforward frame-by-frame script of library calls.

Its maps are plausible, but are not a numerical reference for the package.

    python -m benchmarks.plain CLIP
"""

import sys
import time
from itertools import islice

import av
import cv2
import numpy as np
import torch
import torchaudio
from facenet_pytorch import MTCNN
from facenet_pytorch.models.utils.detect_face import detect_face
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, ndimage, special, stats
from scipy.spatial.distance import cdist

from benchmarks.harness import allow_legacy_weights

# Long sides, in pixels: of the frames, the flow, the maps and the autoregression.
FRAME_SIZE, FLOW_SIZE, MAP_SIZE, SPATIAL_SIZE = 480, 320, 160, 64
SAMPLE_RATE = 16000
REGION_COUNT, CANDIDATE_COUNT, VARIATE_COUNT = 24, 5, 3
DETECTION_BATCH_SIZE = 16


def downsample_image(image: np.ndarray, long_side: int) -> np.ndarray:
    factor = min(long_side / max(image.shape[:2]), 1)
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def normalize_min_max(values: np.ndarray) -> np.ndarray:
    return cv2.normalize(values.astype(np.float32), None, 0, 1, cv2.NORM_MINMAX)


def blur_and_normalize(values: np.ndarray) -> np.ndarray:
    return normalize_min_max(cv2.GaussianBlur(values.astype(np.float32), None, 0.03 * max(values.shape)))


def decode_clip(path: str, max_frames: int | None) -> tuple[list[np.ndarray], float, np.ndarray]:
    """Return the frames, the frame rate, and the mono audio from the first frame on."""
    with av.open(path) as file:
        video = file.streams.video[0]
        frames = [
            downsample_image(frame.to_ndarray(format="rgb24"), FRAME_SIZE)
            for frame in islice(file.decode(video), max_frames)
        ]
        fps, start_s = float(video.average_rate), float((video.start_time or 0) * video.time_base)
    with av.open(path) as file:
        to_mono, chunks = av.AudioResampler("flt", "mono", SAMPLE_RATE), [np.zeros(1, np.float32)]
        for frame in file.decode(audio=0) if file.streams.audio else []:
            if frame.time >= start_s:
                chunks += [chunk.to_ndarray().ravel() for chunk in to_mono.resample(frame)]
    return frames, fps, np.concatenate(chunks)


def compute_spatial_map(frame: np.ndarray) -> np.ndarray:
    """Compute the entropy of the autoregression's residual (Eq. 1-7)."""
    entropies = []
    for channel in np.moveaxis(downsample_image(frame, SPATIAL_SIZE), -1, 0).astype(np.float32) / 255:
        patches = sliding_window_view(np.pad(channel, 1, "edge"), (3, 3)).reshape(*channel.shape, 9)
        neighbours = np.delete(patches, 4, -1)
        outer = np.einsum("yxi,yxj->yxij", neighbours, patches)
        moments = cv2.boxFilter(outer.reshape(*channel.shape, -1), -1, (5, 5)).reshape(outer.shape)
        gram = np.delete(moments, 4, -1) + np.eye(8, dtype=np.float32) * 1e-4
        residual = channel - np.einsum("yxi,yxi->yx", np.linalg.solve(gram, moments[..., 4:5])[..., 0], neighbours)
        _, bin_indices, counts = np.unique(np.round(255 * residual), return_inverse=True, return_counts=True)
        entropies.append(blur_and_normalize(np.log(channel.size / counts[bin_indices]).reshape(channel.shape)))
    return normalize_min_max(sum(entropies))


def compute_face_maps(frames: list[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Run stock MTCNN on every frame with its default settings, and apply the persistence of Eq. 20."""
    with allow_legacy_weights():
        detector, maps = MTCNN(), np.zeros((len(frames), *shape), np.float32)
    settings = (
        detector.min_face_size,
        detector.pnet,
        detector.rnet,
        detector.onet,
        detector.thresholds,
        detector.factor,
        detector.device,
    )
    for start in range(0, len(frames), DETECTION_BATCH_SIZE):
        with torch.no_grad():
            batch_boxes, _ = detect_face(np.stack(frames[start : start + DETECTION_BATCH_SIZE]), *settings)
        for face_map, boxes in zip(maps[start:], batch_boxes, strict=False):
            for x1, y1, x2, y2 in np.array(boxes, float)[:, :4] * (shape[0] / len(frames[0])):
                vertical = stats.norm.pdf(np.arange(shape[0]), (y1 + y2) / 2, 0.4 * (y2 - y1))
                horizontal = stats.norm.pdf(np.arange(shape[1]), (x1 + x2) / 2, 0.4 * (x2 - x1))
                np.maximum(face_map, normalize_min_max(np.outer(vertical, horizontal)), out=face_map)
    return np.minimum(maps, maps[np.maximum(np.arange(len(maps)) - 1, 0)])


def compute_motion(frames: list[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Return each pixel's speed and acceleration, (2, T, h, w) (Eq. 11-12)."""
    greys = [cv2.cvtColor(downsample_image(frame, FLOW_SIZE), cv2.COLOR_RGB2GRAY) for frame in frames]
    estimator, rows = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST), []
    for previous, current, following in zip([greys[0], *greys], greys, [*greys[1:], greys[-1]], strict=False):
        forward, backward = (
            cv2.resize(estimator.calc(current, other, None), shape[::-1]) for other in (following, previous)
        )
        rows.append([np.hypot(*forward.T).T, np.hypot(*(forward + backward).T).T])
    return np.array(rows).swapaxes(0, 1)


def segment_regions(thumbnails: np.ndarray) -> np.ndarray:
    """Return each pixel's region index, (T, h, w), by k-means on colour and position."""
    positions = np.moveaxis(np.indices(thumbnails.shape[:3], np.float32)[1:], 0, -1) / MAP_SIZE
    points = np.concatenate([thumbnails / np.float32(510), positions], -1).reshape(-1, 5)
    cv2.setRNGSeed(1)
    *_, centres = cv2.kmeans(
        points[::101].copy(), REGION_COUNT, None, (cv2.TERM_CRITERIA_COUNT, 10, 0), 1, cv2.KMEANS_PP_CENTERS
    )
    return (points @ centres.T - np.square(centres).sum(1) / 2).argmax(1).reshape(thumbnails.shape[:3])


def compute_mfccs(waveform: np.ndarray, fps: float, frame_count: int) -> np.ndarray:
    """Return 10 MFCCs and their deltas, (T, 20) (Eq. 14)."""
    hop_length = round(SAMPLE_RATE / fps)
    transform = torchaudio.transforms.MFCC(
        n_mfcc=10, melkwargs={"n_fft": 2 * hop_length, "hop_length": hop_length, "n_mels": 26}
    )
    padded = np.r_[waveform, np.zeros((frame_count + 2) * hop_length, np.float32)]
    mfccs = transform(torch.from_numpy(padded))[:, :frame_count]
    return np.r_[mfccs, torchaudio.functional.compute_deltas(mfccs)].T


def compute_audio_maps(labels: np.ndarray, motion: np.ndarray, audio_features: np.ndarray) -> np.ndarray:
    """Score the regions against the audio by kernel CCA (Eq. 13-18)."""

    def standardize(series: np.ndarray) -> np.ndarray:
        return np.nan_to_num(stats.zscore(series + 1e-9 * np.random.default_rng(0).random(series.shape)))

    def compute_smoother_matrix(series: np.ndarray) -> np.ndarray:
        distances, centring = cdist(series, series, "sqeuclidean"), np.eye(len(series)) - 1 / len(series)
        kernel = centring @ np.exp(-distances / (2 * distances.mean() + 1e-9)) @ centring
        return linalg.solve(kernel + 0.2 * len(series) * np.eye(len(series)), kernel)

    sizes = np.array([np.bincount(frame.ravel(), minlength=REGION_COUNT) for frame in labels]) + 1
    totals = [
        [
            np.bincount(frame_labels.ravel(), frame_values.ravel(), REGION_COUNT)
            for frame_labels, frame_values in zip(labels, component, strict=True)
        ]
        for component in motion
    ]
    means = np.array(totals) / sizes
    candidates = means.var(1).argsort()[:, -CANDIDATE_COUNT:]
    visual_features = standardize(np.concatenate(np.take_along_axis(means, candidates[:, None], 2), 1))
    values, vectors = linalg.eig(
        compute_smoother_matrix(standardize(audio_features)) @ compute_smoother_matrix(visual_features)
    )
    variates = standardize(vectors.real[:, values.real.argsort()[-VARIATE_COUNT:]])
    scores = np.abs(standardize(means[0]).T @ variates).mean(1)
    return np.array(
        [blur_and_normalize(audio_map) for audio_map in ndimage.gaussian_filter1d(scores[labels] * motion[0], 3, 0)]
    )


def fuse_maps(spatial: np.ndarray, face: np.ndarray, temporal: np.ndarray, audio: np.ndarray) -> np.ndarray:
    """Fuse one frame's four maps (Eq. 19-24)."""
    w_s, w_t = special.expit(0.25 - spatial.mean()), special.expit(0.2 - temporal.mean())
    visual = normalize_min_max((1 + w_t - w_s) * temporal + (1 + w_s - w_t + temporal) * (spatial + face))
    audible_motion = temporal[audio > 0.5]
    w_a = special.expit(audible_motion.mean() - 0.4) if audible_motion.size else 0
    return normalize_min_max(visual + w_a * (audio - visual) + visual * audio / 2)


def predict(path: str, max_frames: int | None = None) -> np.ndarray:
    """Return the maps (T, h, w) of a clip, or of its first `max_frames` frames."""
    frames, fps, waveform = decode_clip(path, max_frames)
    thumbnails = np.array([downsample_image(frame, MAP_SIZE) for frame in frames])
    shape, intensity = thumbnails.shape[1:3], thumbnails.mean(-1, np.float32)
    spatial = [cv2.resize(compute_spatial_map(frame), shape[::-1]) for frame in frames]
    differences = [np.abs(current - intensity[max(0, index - 3)]) for index, current in enumerate(intensity)]
    temporal = [blur_and_normalize(difference) for difference in differences]  # Eq. 8-10
    audio = compute_audio_maps(
        segment_regions(thumbnails), compute_motion(frames, shape), compute_mfccs(waveform, fps, len(frames))
    )
    return np.array(
        [fuse_maps(*maps) for maps in zip(spatial, compute_face_maps(frames, shape), temporal, audio, strict=True)]
    )


if __name__ == "__main__":
    start_time, maps = time.perf_counter(), predict(sys.argv[1])
    print(f"{1000 * (time.perf_counter() - start_time) / len(maps):.1f} ms per frame")
