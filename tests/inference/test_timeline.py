"""Serializing a `Timeline` for the feature cache."""

import numpy as np
import pytest

from avsal_torch.inference.timeline import Timeline

NOTE_ALPHABET = list("ab 0;,'\"\né音🎥")


def generate_timeline(seed):
    """Generate a random timeline. Consecutive seeds cover every combination of 0 to 2 cuts and 0 to 3 notes."""
    rng = np.random.default_rng(seed)
    frame_count = rng.choice([1, 2, rng.integers(3, 5000)])
    times = rng.uniform(0, 1e6) + rng.uniform(1e-3, 0.1, frame_count).cumsum()  # float32 cannot represent these.
    positions = np.arange(frame_count) / rng.integers(1, 8)
    notes = ["".join(rng.choice(NOTE_ALPHABET, rng.integers(1, 300))) for _ in range(seed % 4)]
    shape = tuple(rng.integers(1, 100_000, 2).tolist())
    cuts = np.sort(rng.choice(times, seed % 3))
    return Timeline(shape=shape, times=times, positions=positions, cuts=cuts, notes=notes)


@pytest.mark.parametrize("via_file", [False, True])
def test_array_round_trip_preserves_values_and_types(via_file, tmp_path):
    for seed in range(120):
        array, expected = generate_timeline(seed).to_array(), generate_timeline(seed)
        if via_file:
            np.save(path := tmp_path / f"{seed}.npy", array, allow_pickle=False)
            array = np.load(path, mmap_mode="r")
        actual = Timeline.from_array(array)
        assert (actual.shape, actual.notes) == (expected.shape, expected.notes), seed
        assert [type(value) for value in (*actual.shape, *actual.notes)] == [int, int] + [str] * (seed % 4), seed
        for name in ("times", "positions", "cuts"):
            np.testing.assert_array_equal(
                getattr(actual, name), getattr(expected, name), f"{name}, seed {seed}", strict=True
            )
