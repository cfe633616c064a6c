from itertools import count, islice

import numpy as np
import pytest
import torch

from avsal_torch import load_model
from avsal_torch.streams import Window
from avsal_torch.streams.proto_object import ProtoObjectStream
from avsal_torch.utils.threads import limit_torch_threads
from recipes.reversal import (
    RULES,
    SECTOR_COUNT,
    WIDTH,
    compute_visual_saliency,
    generate_stimulus,
    is_target_most_salient,
)
from tests import plain_proto_object
from tests.images import find_peak, load_portrait, measure_correlation
from tests.streams.test_classical import render_pop_out_stimulus


@pytest.fixture(scope="module")
def model():
    return load_model("protoobject")


def compute_saliency(image, **settings):
    stream = ProtoObjectStream(side=max(image.shape[-2:]), **settings)
    return stream.maps(Window.of(image.expand(1, 1, 3, -1, -1)), image.shape[-2:])[0, 0]


@pytest.mark.parametrize(("inside", "outside"), [(0.9, 0.3), (0.1, 0.7)])
def test_border_ownership_points_into_square(inside, outside):
    image = torch.full((1, 3, 64, 64), outside)
    image[..., 22:42, 22:42] = inside
    ownership = ProtoObjectStream().compute_border_ownership(image)[0][0, 0]
    upward_ownership, leftward_ownership = ownership[0], ownership[2]
    assert (upward_ownership[21:23, 27:37] < 0).all() and (upward_ownership[41:43, 27:37] > 0).all()
    assert (leftward_ownership[27:37, 21:23] < 0).all() and (leftward_ownership[27:37, 41:43] > 0).all()


def test_closed_contour_is_more_salient_than_scattered_edges():
    image = torch.full((96, 160), 0.2)
    image[40:42, 32:48] = image[54:56, 32:48] = image[40:56, 32:34] = image[40:56, 46:48] = 0.9
    image[22:24, 92:108] = image[72:74, 120:136] = image[56:72, 96:98] = image[24:40, 134:136] = 0.9
    maps = compute_saliency(image)
    assert maps[:, :80].max() > 1.3 * maps[:, 80:].max()


@pytest.mark.parametrize("radius", [5, 10, 16])
def test_grouping_peaks_inside_disc(radius):
    y, x = torch.meshgrid(torch.arange(96), torch.arange(128), indexing="ij")
    maps = compute_saliency(0.2 + 0.6 * (torch.hypot(x - 50.0, y - 44.0) < radius))
    assert np.hypot(*np.subtract(find_peak(maps), (50, 44))) < 0.6 * radius


@pytest.mark.parametrize("position", [(80, 80), (200, 160)])
def test_saliency_peaks_at_color_singleton(position, model):
    maps = model(render_pop_out_stimulus(position, "color")[None, None]).saliency[0, 0]
    assert 2 * np.array(find_peak(maps)) == pytest.approx(position, abs=19)


@pytest.mark.parametrize("target_cell", [(1, 1), (3, 2), (2, 1)])
def test_saliency_peaks_at_orientation_singleton(target_cell, model):
    image = torch.full((1, 1, 3, 4 * 48, 5 * 48), 0.2)
    for x, y in np.ndindex(5, 4):
        half_width, half_height = (12, 3) if (x, y) == target_cell else (3, 12)
        image[
            ...,
            48 * y + 24 - half_height : 48 * y + 24 + half_height,
            48 * x + 24 - half_width : 48 * x + 24 + half_width,
        ] = 0.9
    assert tuple(np.array(find_peak(model(image).saliency[0, 0])) // 32) == target_cell


def test_saliency_matches_reference_implementation():
    image = load_portrait(60)[:, 8:52].double()
    expected = plain_proto_object.compute_saliency(image.numpy(), levels=10, collapse=3)
    stream = ProtoObjectStream(side=60)
    np.testing.assert_allclose(stream._compute_saliency(image[None])[0], expected, atol=1e-5 * expected.max())
    assert measure_correlation(stream._compute_saliency(image[None].float())[0], expected) > 0.999


def test_disabling_color_has_no_effect_on_grayscale_image():
    image = load_portrait(64)[0]
    torch.testing.assert_close(compute_saliency(image, colour=False), compute_saliency(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (3, 8), (9, 2)])
def test_images_smaller_than_kernels_give_finite_maps(shape):
    assert ProtoObjectStream(side=8).maps(Window.of(torch.rand(1, 1, 3, *shape)), shape).isfinite().all()


def test_audio_from_target_sector_reverses_ranking_of_target_and_distractors():
    """The target is in the inner third of its sector, where docs/protoobject.md reports that it always wins."""
    trials = (
        trial for trial in map(generate_stimulus, count()) if abs(trial.target * SECTOR_COUNT / WIDTH % 1 - 0.5) < 1 / 6
    )
    for trial in islice(trials, 4):
        visual, audio_at_distractor = compute_visual_saliency(trial), trial._replace(target=trial.distractors[0])
        assert is_target_most_salient(trial, RULES["product"](trial, visual, 1))
        assert not is_target_most_salient(trial, RULES["product"](trial, visual, 0))
        assert not is_target_most_salient(trial, RULES["product"](audio_at_distractor, visual, 1))


def test_parallel_chunks_match_single_threaded_result(model):
    video = torch.rand(1, 9, 3, 63, 112)
    with limit_torch_threads(2), torch.inference_mode():
        parallel = model(video).saliency
    torch.testing.assert_close(parallel, model(video).saliency, atol=1e-3, rtol=0)
