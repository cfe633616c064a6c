import numpy as np
import pytest
import torch
from scipy import ndimage

from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.ops.segmentation import segment_video
from avsal_torch.streams import Window
from avsal_torch.streams.spatial import SpatialStream
from avsal_torch.streams.temporal import TemporalStream
from tests.images import find_peak, measure_correlation


def test_spatial_peaks_at_noise_patch_in_grating():
    image = (0.5 + 0.3 * torch.arange(160).div(4).sin()).expand(1, 1, 3, 90, 160).clone()
    image[..., 20:40, 100:120] = torch.rand(3, 20, 20)
    assert find_peak(SpatialStream().maps(Window.of(image), (90, 160))[0, 0]) == pytest.approx((110, 30), abs=7)


@pytest.mark.parametrize("stream", [SpatialStream(), TemporalStream()])
def test_sensor_noise_on_uniform_frames_gives_low_saliency(stream):
    video = 0.5 + torch.randn(1, 6, 3, 180, 320) / 255
    assert stream.maps(Window.of(video), (90, 160)).max() < 0.35


@pytest.mark.parametrize(("fps", "lag"), [(25, 3), (30, 4), (15, 2), (1, 1)])
def test_temporal_matches_blurred_frame_difference_at_fixed_lag(fps, lag):
    video = torch.rand(1, 8, 3, 9, 16).repeat_interleave(10, -1).repeat_interleave(10, -2)
    intensity = video[0].mean(1).numpy()
    difference = np.abs(intensity[7] - intensity[7 - lag])
    expected = ndimage.gaussian_filter(difference, 4.8, mode="constant")
    expected /= ndimage.gaussian_filter(np.ones_like(difference), 4.8, mode="constant")
    assert measure_correlation(TemporalStream().maps(Window.of(video, fps=fps), (90, 160))[0, 7], expected) > 0.995


def test_cut_detection_ignores_camera_pan():
    panorama = generate_two_discs(0, 0.04, (90, 400)).video[0]
    pan = torch.stack([panorama[..., 4 * i : 4 * i + 160] for i in range(20)])
    video = torch.cat([pan, 255 - pan[:5], pan[:1].expand(5, -1, -1, -1)])
    assert Window.of(video[None]).cuts[0].nonzero().flatten().tolist() == [0, 20, 25]


def test_segment_labels_follow_moving_object():
    colors = torch.zeros(1, 24, 3, 22, 40)
    for frame in range(24):
        colors[0, frame, 0, 8:14, 4 + frame // 6 : 10 + frame // 6] = 1
        colors[0, frame, 1, 8:14, 28:34] = 1
    labels = segment_video(colors, torch.ones(1, 24, dtype=torch.bool), 8)[0].argmax(1).view(24, 22, 40)
    red, green, background = (
        set(labels[mask].tolist()) for mask in (colors[0, :, 0] > 0, colors[0, :, 1] > 0, colors[0].sum(1) == 0)
    )
    assert all(labels[frame][colors[0, frame, 0] > 0].unique().tolist() == sorted(red) for frame in (6, 12))
    assert not red & green and not (red | green) & background
