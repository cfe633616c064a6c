"""Static reports and their index, opened from file: URLs."""

import re
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from avsal_torch import evaluate, load_result
from tests.images import measure_correlation, paste_face
from tests.media.encode import encode_video
from tests.viewer.helpers import (
    SPECIAL_CHARACTER_NAME,
    compute_expected_alpha,
    hide_markers,
    read_overlay_alpha,
    seek_to,
)


@pytest.fixture
def report_page(page, project_directory):
    page.goto((project_directory / "mms" / "index.html").as_uri())
    page.get_by_role("link", name=SPECIAL_CHARACTER_NAME, exact=True).click()
    expect(page.locator("h1")).to_have_text(f"{SPECIAL_CHARACTER_NAME}.mp4")
    return page


def test_report_shows_model_name_and_renders_maps(report_page, project_directory):
    result = load_result(project_directory / "mms" / f"{SPECIAL_CHARACTER_NAME}.npz")
    expect(report_page.locator("figcaption")).to_have_text("mms model.fusion.tau_a=0.3")
    report_page.fill("#points", "0")
    seek_to(report_page, 1.6)
    alpha_with_gaze = read_overlay_alpha(report_page, "0 40 ")
    hide_markers(report_page)
    report_page.check("input[value=temporal]")
    expected = compute_expected_alpha(result.streams["temporal"][40])
    assert measure_correlation(read_overlay_alpha(report_page, "2 40 "), expected) > 0.98
    report_page.check("input[value=saliency]")
    assert np.abs(read_overlay_alpha(report_page, "0 40 ") - compute_expected_alpha(result.saliency[40])).mean() < 0.01
    assert alpha_with_gaze.max() > 0.85 > read_overlay_alpha(report_page, "0 40 ").max()
    assert report_page.eval_on_selector("video", "video => video.currentTime") == pytest.approx(1.6, abs=0.01)
    report_page.click("#play")
    expect(report_page.locator("#timestamp")).to_have_text("1.96 s, frame 49")
    assert report_page.eval_on_selector("video", "video => video.webkitAudioDecodedByteCount") > 0


def test_keyboard_shortcuts_and_back_link(report_page):
    report_page.check("input[value=spatial]")
    report_page.keyboard.press("ArrowRight")
    expect(report_page.locator("#timestamp")).to_contain_text("frame 1")
    report_page.click("text=All clips")
    report_page.click("text=clip1")
    expect(report_page.locator("h1")).to_have_text("clip1.mp4")
    for key, frame in (("ArrowRight", 1), ("l", 26), ("ArrowLeft", 25), ("End", 49), ("j", 24), ("Home", 0)):
        report_page.keyboard.press(key)
        expect(report_page.locator("#timestamp")).to_contain_text(re.compile(f"frame {frame}$"))
    for key, volume in (("ArrowDown", 0.9), ("m", 0), ("m", 0.9)):
        report_page.keyboard.press(key)
        assert report_page.eval_on_selector("video", "video => video.volume") == pytest.approx(volume)
    report_page.keyboard.press("Space")
    expect(report_page.locator("#timestamp")).to_have_text("1.96 s, frame 49")


def test_timeline_aligns_with_scrubber_and_tooltip_shows_values(report_page, project_directory):
    result = load_result(project_directory / "mms" / f"{SPECIAL_CHARACTER_NAME}.npz")
    box = report_page.locator("#timeline").bounding_box()
    for x in (box["x"] + fraction * box["width"] for fraction in (0.1, 0.9)):
        report_page.mouse.click(x, box["y"] + 30)
        timeline_timestamp = report_page.inner_text("#timestamp")
        report_page.keyboard.press("Home")
        report_page.mouse.click(x, report_page.locator("#scrubber").bounding_box()["y"] + 10)
        assert report_page.inner_text("#timestamp") == timeline_timestamp
    report_page.mouse.move(x, box["y"] + 30)
    time, *lines = report_page.inner_text("#tooltip").splitlines()
    frame = round(float(time.removesuffix(" s")) * 25)
    weight = 1 / (1 + np.exp(result.streams["spatial"][frame].mean() - 0.25))
    assert lines[0] == f"spatial {weight:.2f}" and lines[-1] == f"audio {result.streams['audio'][frame].max():.2f}"
    expect(report_page.locator("#legend")).to_contain_text("audio: fusion weight")


def test_index_scores_match_evaluate(page, project_directory):
    scores = evaluate(project_directory / "study", [], maps=[project_directory / "mms"]).scores
    (clip_score,) = (score for score in scores if score.stimulus == "clip1.mp4" and "mms" in score.model)
    page.goto((project_directory / "mms" / "index.html").as_uri())
    page.fill("#filter", "CLIP")
    expected = [f"{name.upper()} {clip_score.values[name]:.2f}" for name in ("nss", "auc", "cc")]
    expect(page.locator(".score")).to_have_text(expected)
    page.wait_for_function("document.querySelector('.summary img').naturalWidth === 192")


def test_face_boxes_match_tracks(page, avsal, tmp_path):
    video = paste_face(torch.full((6, 3, 180, 320), 0.4), [200] * 6, top=40, side=90)
    encode_video(tmp_path / "a.mp4", video.mul(255).byte().movedim(1, -1).numpy())
    avsal("predict", tmp_path / "a.mp4", "-o", tmp_path, "--model", "smvj", "--save", "maps,report")
    face = load_result(tmp_path / "a.npz").tracks[0]
    page.goto((tmp_path / "a.report" / "index.html").as_uri())
    hide_markers(page)
    page.fill("#opacity", "0")
    rows, columns = (read_overlay_alpha(page, "0 0 ") > 0.1).nonzero()
    assert (columns.min(), rows.max()) == pytest.approx((face["x"] / 2, (face["y"] + face["height"]) / 2), abs=2)


def test_index_tracks_directory_and_report_is_rewritten_after_gaze_change(avsal, workspace):
    def run_predict(*arguments):
        status, stdout, errors = avsal("predict", "study", "-o", "out", "--model", "centre", *arguments)
        assert (status, errors) == (0, [])
        return stdout.count("(up to date)"), (workspace / "out/index.html").read_text()

    _, first_index = run_predict("--save", "maps,report")
    assert run_predict("--save", "maps,report") == (5, first_index) and first_index.count("thumbnail.jpg") == 4
    table = workspace / "study/fixations.csv"
    table.write_text("\n".join(line for line in table.read_text().splitlines() if not line.startswith("clip2")))
    assert run_predict("--save", "maps,report")[1].count('"scores": null') == 1
    for inputs, report_count in (("study/clip0.mp4", 3), ("study", 0)):
        avsal("predict", inputs, "-o", "out", "--model", "sr", "--save", "maps")
        assert sum(path.read_text().count("thumbnail.jpg") for path in workspace.glob("out/index.html")) == report_count


def test_unmanaged_index_is_rejected_before_prediction(avsal, workspace):
    (workspace / "out").mkdir()
    shutil.copy("study/fixations.csv", "out/index.html")
    status, _, (error,) = avsal("predict", "clip.mp4", "-o", "out", "--model", "centre", "--save", "report")
    assert status == 2 and "index.html would be overwritten" in error and not (workspace / "out/clip.report").exists()
