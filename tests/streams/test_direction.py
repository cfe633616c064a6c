import numpy as np
import pytest
import torch
from scipy import signal

from avsal_torch import InputError, load_model
from avsal_torch.fusion.rules import MaxFusion, ProductFusion, SumFusion
from avsal_torch.presets.factory import build_model
from avsal_torch.streams import Window
from tests.images import measure_left_fraction

FRAME_COUNT, SAMPLE_RATE = 150, 16000
SAMPLE_TIMES = np.arange(FRAME_COUNT * 640) / SAMPLE_RATE
BLANK_VIDEO = torch.zeros(1, FRAME_COUNT, 3, 2, 2)


def compute_direction_rows(audio, **settings):
    """Return one row (T, 160) of each frame's direction map."""
    audio = None if audio is None else torch.tensor(np.array(audio), dtype=torch.float32)[None]
    model = build_model({"streams": {"direction": settings or {"kind": "direction"}}})
    return model.streams["direction"].maps(Window.of(BLANK_VIDEO, audio), (1, 160))[0, :, 0]


def synthesize_waveform(kind, times=SAMPLE_TIMES):
    """Evaluate a sum of sinusoids at `times`, which allows delays of a fraction of a sample."""
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(300, 6000, 80) if kind == "noise" else 220 * np.arange(1, 9)
    phases = rng.uniform(0, 6.3, len(frequencies))
    return sum(np.sin(2 * np.pi * f * times + phase) for f, phase in zip(frequencies, phases, strict=True)) / 30


@pytest.mark.parametrize("kind", ["noise", "harmonics"])
@pytest.mark.parametrize("cue", ["time", "level"])
def test_moving_source_is_tracked_within_one_sector_at_10_db_snr(kind, cue):
    position = 0.5 + 0.44 * np.sin(2 * np.pi * SAMPLE_TIMES / 6)
    if cue == "time":
        delay = 0.2 * np.sin(np.arctan((2 * position - 1) * np.tan(np.radians(35)))) / 343
        channels = np.stack([synthesize_waveform(kind, SAMPLE_TIMES + shift) for shift in (-delay / 2, delay / 2)])
    else:
        channels = synthesize_waveform(kind) * np.stack([np.cos(position * np.pi / 2), np.sin(position * np.pi / 2)])
    channels += np.random.default_rng(1).normal(0, channels.std() / 10**0.5, channels.shape)
    peaks, columns = compute_direction_rows(channels, spacing_m=0.2, field_of_view=70).max(1)
    assert ((abs((columns.numpy() + 0.5) / 160 - position[::640]) < 1 / 8) & (peaks.numpy() > 0.5)).mean() >= 0.95


def test_map_is_near_zero_for_audio_without_direction():
    rng, waveform = np.random.default_rng(0), synthesize_waveform("noise")
    diffuse = sum(
        np.stack([noise, np.roll(noise, round(7 * rng.uniform(-1, 1)))])
        for noise in rng.normal(0, 0.01, (60, len(SAMPLE_TIMES)))
    )
    silence, uncorrelated = np.zeros((2, len(SAMPLE_TIMES))), rng.normal(0, 0.1, (2, len(SAMPLE_TIMES)))
    for audio in (None, [waveform], [waveform, waveform], silence, uncorrelated, diffuse):
        assert compute_direction_rows(audio).max() < 0.01


def test_stripe_matches_gaussian_window_of_paper():
    row = compute_direction_rows(None, sector=3, reliability=0.5)[0].numpy()
    assert not row[:40].any() and not row[60:].any()
    np.testing.assert_allclose(row[40:60], 0.5 * signal.windows.gaussian(20, 10 / 2.5), rtol=1e-4)
    # tan(26.57 degrees) = 0.5, and the frame's edge is at 1.
    assert compute_direction_rows(None, azimuth=26.57)[0].argmax().item() in (119, 120)


@pytest.mark.parametrize(
    "text",
    [
        "time_s,sector\n1,2\n2.4,\n4,8\n",
        "time_ms,sector\n1000,2\n2400,\n4000,8\n",
        "Onset (ms),Sector\n1000,2\n2400,\n4000,8\n",
        "Log\n\nTime (s);Azimuth\n4,0;41,2\n1;-32\n2,4;\n",
        "time_s,azimuth,reliability\n1,\u221232,\n2.4,,1\n4,41.2,0.5\n",
    ],
)
def test_table_sets_direction_over_time(text, tmp_path):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    peaks, columns = compute_direction_rows(None, table=str(tmp_path / "a.csv")).max(1)
    assert ((columns // 20 + 1) * (peaks > 0)).tolist() == [0] * 25 + [2] * 35 + [0] * 40 + [8] * 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,sector\n0,9\n", "line 2 needs a sector"),
        ("time,azimuth\n0,20\n1,340\n", "line 3 needs an azimuth from -180 to 180"),
        ("time,azimuth,reliability\n0,20,80\n", "line 2 needs a reliability"),
        ("time,sector\n0,2\n2400,8\n", "seconds or milliseconds; call it time_s or time_ms"),
        ("time,azimuth\n,20\n", "line 2 needs a time"),
    ],
)
def test_invalid_table_value_raises_with_line_number(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        compute_direction_rows(None, table=str(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("fusion_class", "expected"),
    [(ProductFusion, [0, 0.5, 0, 1]), (SumFusion, [0, 1 / 3, 2 / 3, 1]), (MaxFusion, [0, 0.5, 1, 1])],
)
def test_fusion_rules_combine_visual_and_direction_maps(fusion_class, expected):
    streams = {"visual": torch.tensor([[0, 0.5, 0, 0.5]]), "direction": torch.tensor([[0.0, 0, 1, 1]])}
    fusion = fusion_class()
    fusion.roles = {"direction": "heard"}
    assert fusion(streams)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("preset", ["paper", "default", "protoobject", "hardware"])
def test_direction_stream_shifts_saliency_of_any_preset(preset):
    video = torch.rand(1, 1, 3, 45, 80)
    left, right = (load_model(preset, [f"model.streams.direction.sector={n}"])(video).saliency for n in (4, 5))
    assert measure_left_fraction(left) > measure_left_fraction(right) + 0.02


@pytest.mark.parametrize("preset", ["paper", "protoobject"])
def test_direction_adds_no_saliency_to_uniform_frame(preset):
    video = torch.full((1, 2, 3, 45, 80), 0.5)
    assert load_model(preset, ["model.streams.direction.sector=3"])(video).saliency.max() < 0.05


def test_level_difference_positions_stripe_by_pan_law():
    waveform, right_gain = synthesize_waveform("noise"), 10 ** (-9 / 20)
    row = compute_direction_rows([waveform, right_gain * waveform])[FRAME_COUNT // 2]
    assert (row.argmax().item() + 0.5) / 160 == pytest.approx(np.arctan(right_gain) / (np.pi / 2), abs=0.01)
    assert row.mean().item() == pytest.approx(signal.windows.gaussian(2000, 1000 / 2.5).mean() / 8, rel=0.03)


@pytest.mark.parametrize("direction", ["left", "right"])
def test_direction_of_recorded_stereo_clip_is_estimated(direction, data):
    from avsal_torch import predict

    path = data / "stereo" / f"{direction}.mp4"
    maps = predict(path, "protoobject", overrides=["model.streams.protoobject=null"]).streams["direction"]
    assert maps.max() > 0.9
    assert measure_left_fraction(maps) == pytest.approx(float(direction == "left"), abs=0.1)
