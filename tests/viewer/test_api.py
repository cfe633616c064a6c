"""The pages and endpoints that `avsal view` serves."""

import shlex
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path

import av
import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.io import wavfile

from avsal_torch import Live, load_model, load_result, predict, save_model
from avsal_torch.viewer.recorded_gaze import GazeFinder
from tests.viewer.helpers import (
    SPECIAL_CHARACTER_NAME,
    compute_expected_alpha,
    fetch_block,
    fetch_json,
    hide_markers,
    read_overlay_alpha,
    seek_to,
    serve_paths,
)


def test_study_shows_models_in_synchronized_panels(page, project_directory):
    with serve_paths(project_directory / "mms", project_directory / "sr") as url:
        page.goto(url)
        expect(page.locator(".summary img")).to_have_count(4)
        expect(page.locator("#columns")).to_contain_text("Mean of 2: NSS")
        page.click("text=clip1")
        expect(page.locator("figcaption b")).to_have_text(
            [f"{name} ({project_directory / name})" for name in ("mms", "sr")]
        )
        hide_markers(page)
        seek_to(page, 1.4)
        for panel_index, path in enumerate(["mms/clip1.npz", "sr/clip1.maps.mkv"]):
            expected = compute_expected_alpha(load_result(project_directory / path).saliency[35])
            assert np.abs(read_overlay_alpha(page, "0 35 ", panel_index) - expected).mean() < 0.01
        page.click("text=All clips")
        expect(page.locator("#rows")).to_contain_text(SPECIAL_CHARACTER_NAME)


@pytest.mark.parametrize(("name", "kind"), [("mms", "adaptive"), ("mms", "max"), ("default", "learned")])
def test_displayed_command_reproduces_adjusted_maps(name, kind, page, avsal, workspace):
    save_model(load_model(name), "my model")
    options = ["--set", "model.fusion.gain=3", "--save", "streams", "--end", "1"]
    avsal("predict", "clip.mp4", "-o", "out", "--model", "my model", *options)
    with serve_paths("out") as url:
        page.goto(url)
        hide_markers(page)
        page.select_option("#fusion-kind", kind)
        seek_to(page, 0.8)
        page.fill("input[name=gain-field]", "17")
        rendered = read_overlay_alpha(page, f"0 20 ?kind={kind}&gain=17")
        executable, *arguments = shlex.split(page.inner_text("#command"))
    assert (executable, avsal(*arguments, "--save", "maps")[0]) == ("avsal", 0)
    result = load_result("adjusted/clip.npz")
    assert np.abs(rendered - compute_expected_alpha(result.saliency[20], result.scale)).mean() < 0.004


def test_sliders_show_help_keep_values_and_leave_player_visible(page, project_directory):
    page.set_viewport_size({"width": 400, "height": 700})
    with serve_paths(project_directory / "mms" / "clip1.npz") as url:
        page.goto(url)
        expect(page.locator("#sliders")).to_contain_text("weight is 0.5. Stored: 0.3.")
        page.fill("input[name=tau_a]", "0.75")
        for kind in ("product", "adaptive"):
            page.select_option("#fusion-kind", kind)
        expect(page.locator("input[name=tau_a-field]")).to_have_value("0.75")
        page.fill("input[name=tau_a-field]", "5")
        expect(page.locator("#banner")).to_contain_text("tau_a must be less than or equal to 1")
        page.get_by_label("Reset tau_a").click()
        read_overlay_alpha(page, "0 0 ")
        expect(page.locator("#banner")).to_be_hidden()
        page.locator("#command").scroll_into_view_if_needed()
        expect(page.locator(".overlay")).to_be_in_viewport(ratio=0.99)


def test_stopped_server_shows_message_and_clears_overlay(page, project_directory):
    with serve_paths(project_directory / "sr" / "clip1.maps.mkv") as url:
        page.goto(url)
        assert read_overlay_alpha(page, "0 0 ").any()
        expect(page.locator("#messages")).to_be_in_viewport(ratio=1)
    seek_to(page, 1.8)
    assert not read_overlay_alpha(page, "").any()
    expect(page.locator("#banner")).to_contain_text("The server has stopped")
    expect(page.locator("#banner")).to_be_in_viewport()


@pytest.mark.parametrize(("save", "keeps_input"), [("maps,streams,report", False), ("report", False), ("maps", True)])
def test_stored_result_serves_gaze_and_original_audio(save, keeps_input, avsal, workspace):
    wavfile.write("tone.wav", 16000, np.sin(np.arange(32000) * 2 * np.pi * 3000 / 16000).astype(np.float32) / 2)
    avsal("predict", "study/clip0.mp4", "--audio", "tone.wav", "-o", "out", "--model", "sr", "--save", save)
    if not keeps_input:
        shutil.rmtree("study")
    with serve_paths("out") as url:
        assert all(fetch_block(f"{url}blocks/gaze-1.js")) and fetch_block(f"{url}0/blocks/0-1.js")["points"]
        urllib.request.urlretrieve(f"{url}clip.mp4", "served.mp4")
    with av.open("served.mp4") as container:
        waveform = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert np.abs(np.fft.rfft(waveform)).argmax() * 48000 / len(waveform) == pytest.approx(3000, abs=5)


def test_report_stored_by_earlier_release_is_rendered(page, tmp_path):
    outputs = Path(__file__).parents[1] / "stored" / "0.5.0" / "outputs"
    with serve_paths(shutil.copytree(outputs / "faces.report", tmp_path / "faces.report")) as url:
        page.goto(url)
        assert read_overlay_alpha(page, "0 0 ").any()
        expect(page.locator("#legend")).to_contain_text("spatial: its weight in the fusion")
        expect(page.locator("#faces-label")).to_be_visible()


def test_live_result_shows_gaze_at_frame_timestamp(page, avsal, workspace, monkeypatch):
    push = Live.push
    monkeypatch.setattr(Live, "push", lambda *arguments: time.sleep(0.2) or push(*arguments))
    avsal("live", "study/clip0.mp4", "--model", "centre", "-o", "live")
    (path,) = Path("live").glob("*.npz")
    predict("study/clip0.mp4", "centre").save("study/whole.npz")
    times, rendered = load_result(path).time, []
    for result, frame in ((path, len(times) - 2), ("study/whole.npz", round(25 * times[-2]))):
        with serve_paths(result) as url:
            page.goto(url)
            page.fill("#opacity", "0")
            page.fill("#points", "0")
            seek_to(page, times[-2])
            rendered.append(read_overlay_alpha(page, f"0 {frame} "))
    assert len(times) < 15 and rendered[0].any() and np.array_equal(*rendered)


def test_study_of_video_directory_continues_after_invalid_file(workspace):
    Path("study/broken.mp4").write_text("no video")
    with serve_paths("study", models=["sr", "centre"]) as url:
        with pytest.raises(urllib.error.HTTPError) as error_info:
            fetch_json(f"{url}0/summaries.json")
        summaries = fetch_json(f"{url}4/summaries.json")
    assert "broken.mp4: not a video" in error_info.value.read().decode()
    assert [(summary["model"], summary["input"], summary["scores"]["NSS"] != 0) for summary in summaries] == [
        (model, "clip3.mp4", True) for model in ("sr", "centre")
    ]


def test_same_name_with_different_content_gets_separate_rows(avsal, workspace):
    shutil.copy("study/clip1.mp4", "study/clip.mp4")
    for source, directory in (("clip.mp4", "a"), ("study/clip.mp4", "b"), ("clip.mp4", "c")):
        avsal("predict", source, "-o", directory, "--model", "centre", "--save", "maps")
    with serve_paths("a", "b", "c") as url:
        rows = [fetch_json(f"{url}{index}/summaries.json") for index in (0, 1)]
    assert [list(map(bool, row)) for row in rows] == [[1, 1, 0], [0, 0, 1]]


def test_models_in_one_directory_get_separate_columns(avsal, workspace):
    for model in ("centre", "sr"):
        avsal("predict", "study", "-o", f"all/{model}", "--model", model, "--save", "maps")
    with serve_paths("all") as url:
        assert [summary["model"] for summary in fetch_json(f"{url}3/summaries.json")] == ["centre", "sr"]


def test_gaze_overrides_are_applied(workspace):
    blocks = []
    for overrides in ([], ["gaze.mirror=x"]):
        with serve_paths("study/clip0.mp4", models=["centre"], gaze_finder=GazeFinder(overrides)) as url:
            blocks.append(np.array(fetch_block(f"{url}blocks/gaze-0.js")[0]))
    assert blocks[1][:, 0] == pytest.approx(1 - blocks[0][:, 0], abs=2e-3)


def test_options_for_stored_result_are_applied_or_rejected(avsal, project_directory):
    path = project_directory / "mms" / "clip1.npz"
    with serve_paths(path, start=1, end=1.5) as url:
        metadata = fetch_json(f"{url}metadata.json")
    assert metadata["range"] == pytest.approx([1, 1.48]) and "--start=1 --end=1.5" in metadata["panels"][0]["command"]
    with serve_paths(project_directory / "mms", end=1) as url:
        assert fetch_json(f"{url}1/summaries.json")[0]["frames"] == 25
    for arguments, message in (
        (["--model", "paper"], "--model does not apply"),
        (["--start", "3"], "no map is in the range --start=3"),
    ):
        status, _, (error,) = avsal("view", path, *arguments)
        assert status == 2 and message in error


def test_server_supports_ranges_and_rejects_other_paths(project_directory):
    with serve_paths(project_directory / "mms" / "clip1.npz") as url:
        assert url.startswith("http://127.0.0.1:")
        request = urllib.request.Request(f"{url}clip.mp4", headers={"Range": "bytes=4-7"})
        assert urllib.request.urlopen(request).read() == b"ftyp"
        root = url.rsplit("/", 2)[0]
        invalid_paths = [
            "../clip1.npz",
            "0/card.json",
            "1/blocks/0-0.js",
            "0/blocks/0-9.js",
            "0/blocks/0-0.js?kind=sum&gain=-1",
        ]
        for invalid_url in (f"{root}/", f"{root}/clip.mp4", *(url + name for name in invalid_paths)):
            with pytest.raises(urllib.error.HTTPError):
                urllib.request.urlopen(invalid_url)
