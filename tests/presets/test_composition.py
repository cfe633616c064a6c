from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import permutations

import pytest
import torch
import yaml
from hydra import compose, initialize, initialize_config_dir

from avsal_torch import InputError, load_model, register
from avsal_torch.presets.composition import SWEEP_KEYS, ConfigRequest
from avsal_torch.presets.schema import SECTIONS, SweepSettings
from avsal_torch.presets.search_path import CONF, list_presets
from avsal_torch.streams import Stream
from avsal_torch.utils.validation import get_default_settings
from tests.images import generate_face_scene


@pytest.mark.parametrize("name", list_presets())
def test_every_preset_runs(name):
    try:
        model = load_model(name)
    except InputError as error:
        if "needs a network" not in str(error):
            raise
        pytest.skip(str(error))
    output = model(*generate_face_scene(0.2))
    assert output.saliency.shape == (1, 5, 90, 160)
    assert output.saliency.isfinite().all() and output.saliency.min() >= 0 and output.saliency.std() > 0


def test_paper_preset_has_published_constants(paper):
    assert [tau.item() for tau in paper.fusion.parameters()] == pytest.approx([0.25, 0.2, 0.4])
    assert list(paper.streams) == ["spatial", "face", "temporal", "audio"]
    assert list(load_model("mms").streams) == ["spatial", "temporal", "audio"]


@pytest.mark.parametrize("disabled_name", ["spatial", "face", "temporal", "audio"])
def test_disabled_stream_counts_as_zero(paper, disabled_name):
    scene = generate_face_scene(0.4)
    streams = paper(*scene).streams
    output = load_model("paper", [f"model.streams.{disabled_name}=null"])(*scene)
    assert disabled_name not in output.streams
    torch.testing.assert_close(output.saliency, paper.fusion(streams | {disabled_name: 0 * streams[disabled_name]}))


def test_overrides_set_module_attributes():
    model = load_model("paper", ["model.fusion.tau_a=0.6", "model.size=40", "model.streams.audio.eta=1"])
    assert (model.fusion.tau_a.item(), model.streams["audio"].eta) == pytest.approx((0.6, 1))
    assert model(torch.rand(1, 1, 3, 30, 60)).saliency.shape == (1, 1, 20, 40)


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("papr", "model.size=80", "did you mean 'paper'"),
        ("paper", "model.fusion.tau_x=1", "did you mean 'model.fusion.tau_"),
        ("paper", "fusion.tau_s=1", "did you mean 'model.fusion.tau_s'"),
        ("paper", "model.streams.faces=null", "did you mean 'face'"),
        ("paper", "model.fusion.tau_s=7", "less than or equal to 1, not 7"),
        ("paper", "model.fusion.tau_s=0,3", "decimal point"),
        ("paper", "model.size=big", "must be a valid integer"),
        ("paper", "model.size=80.5", "must be a valid integer"),
        ("paper", "model.fusion.tau_s=nan", "not nan"),
        ("paper", "train.lr=0.1", "unknown setting 'train.lr'"),
        ("paper", "model.streams.audio.role=loud", "seen or heard or framing"),
        ("default", "model.fusion.inputs=[fase,appearance,temporal,spatial,centre]", "did you mean 'face'"),
        ("default", "model.fusion.inputs=[face,audio]", "'audio' is heard"),
        ("smvj", "model.fusion.weights={gvbs:3}", "did you mean 'gbvs'"),
        ("paper", "model.size", "KEY=VALUE"),
        ("paper", "model.fusion.kind=os.system", "unknown kind of fusion"),
        ("paper", "model.fusion._target_=os.system", "unknown setting"),
    ],
)
def test_invalid_override_is_rejected(name, override, message):
    with pytest.raises(InputError, match=message):
        load_model(name, [override])


def test_load_model_preserves_application_hydra_and_rng_state():
    state = torch.get_rng_state()
    with initialize(version_base="1.3"):
        assert "face" in load_model("paper").streams
        assert compose(overrides=["+application_key=1"]).application_key == 1
    assert torch.equal(state, torch.get_rng_state())


def test_load_model_is_thread_safe():
    with ThreadPoolExecutor(4) as pool:
        assert [len(model.streams) for model in pool.map(load_model, ["mms"] * 8)] == [3] * 8


def test_registered_stream_can_be_added_by_override():
    @register("redness")
    @dataclass(eq=False)
    class Redness(Stream):
        weight: float = 1.0

        def observe(self, window):
            return self.weight * window.frames(160)[:, :, 0]

    video = torch.rand(1, 2, 3, 90, 160)
    output = load_model("mms", ["model.streams.redness.weight=0.5"])(video)
    torch.testing.assert_close(output.streams["redness"], 0.5 * video[:, :, 0])


def test_override_order_does_not_matter():
    overrides = [
        "model.fusion.gain=50",
        "model.fusion.kind=product",
        "model.streams.audio.span_s=4",
        "model.streams.audio.kind=synchrony",
    ]
    first, *others = (ConfigRequest("paper", order).compose()["model"] for order in permutations(overrides))
    assert (
        first["fusion"] == {"kind": "product", "gain": 50, "weights": None} and first["streams"]["audio"]["span_s"] == 4
    )
    assert all(config == first for config in others)


def test_changing_kind_resets_settings_to_defaults():
    gains = [
        ConfigRequest("default", [f"model.fusion.kind={kind}"]).compose()["model"]["fusion"]["gain"]
        for kind in ("sum", "learned")
    ]
    assert gains == [1, 7]


@pytest.mark.parametrize(
    "override", ["model.streams.objects=null", "~model.streams.objects", "model.streams.objects=false"]
)
def test_any_preset_stream_can_be_disabled(override):
    assert list(ConfigRequest("accurate", [override]).compose()["model"]["streams"]) == list(
        ConfigRequest().compose()["model"]["streams"]
    )


def test_plain_hydra_composes_schema_defaults():
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", ["model=paper", "model.fusion.tau_a=0.7"])
    assert all(config[name] == get_default_settings(section) for name, section in SECTIONS.items())
    assert all(config[name] == value for name, value in get_default_settings(SweepSettings).items())
    assert load_model(config.model).fusion.tau_a.item() == pytest.approx(0.7)


@pytest.mark.parametrize("group", ["train", "metrics", "gaze", "experiment"])
def test_every_group_option_composes(group):
    configs = {name: ConfigRequest(None, [f"{group}={name}"]).compose(SWEEP_KEYS) for name in list_presets(group)}
    assert configs and all(
        (config == ConfigRequest().compose(SWEEP_KEYS)) == (name == "default") for name, config in configs.items()
    )


def test_yaml_file_loads_as_model(tmp_path):
    (path := tmp_path / "my, [model].yaml").write_text(
        "defaults: [paper, _self_]\nstreams: {face: null}\nfusion: {gain: 1e-3}\n"
    )
    model = load_model(path, ["model.size=40"])
    assert (list(model.streams), model.fusion.gain, model.size) == (["spatial", "temporal", "audio"], 0.001, 40)
    path.write_text(yaml.safe_dump(ConfigRequest("default").compose(SWEEP_KEYS)))  # as --cfg job prints it
    assert ConfigRequest(path).compose() == ConfigRequest("default").compose()
    path.write_text("defaults: [default, _self_]\nstreams: {faces: null}\n")
    with pytest.raises(InputError, match="did you mean 'face'"):
        load_model(path)


def test_dataset_yaml_yields_to_overrides_and_is_not_interpolated(tmp_path):
    (tmp_path / "dataset.yaml").write_text("gaze: {screen: [800, 600], fit: stretch, table: '${oc.env:HOME}\\${x}'}")
    gaze = ConfigRequest(None, ["gaze=avad", "gaze.fit=centre"], tmp_path).compose(["gaze"])["gaze"]
    assert [gaze[key] for key in ("screen", "fit", "dataset", "table")] == [
        [800, 600],
        "centre",
        "AVAD",
        "${oc.env:HOME}\\${x}",
    ]


def test_repeated_composition_sees_edited_files_and_environment(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "mine.yaml"
    requests = [
        ConfigRequest(path),
        ConfigRequest("mine", config_dir=tmp_path),
        ConfigRequest("paper", ["model.fusion.tau_a='${oc.decode:${oc.env:TAU}}'"]),
    ]
    for tau in (0.25, 0.75):
        path.write_text(f"defaults: [paper, _self_]\nfusion: {{tau_a: {tau}}}")
        monkeypatch.setenv("TAU", str(tau))
        for request in requests:
            config = request.compose()
            assert config["model"]["fusion"].pop("tau_a") == tau
