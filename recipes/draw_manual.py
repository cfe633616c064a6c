"""Render the manual's images from generated clips: python -m recipes.draw_manual

It needs the `test` extra, and Chromium.
"""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright

from avsal_torch import load_model
from avsal_torch.cli import main as run_avsal
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene
from avsal_torch.viewer.api import PredictionOptions, serve_viewer
from benchmarks.comparators import DYNAMIC_MODELS, STATIC_MODELS
from benchmarks.harness import generate_face_scene
from tests.synthetic_gaze import write_gaze_dataset

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "pictures"


def save_manual_image(path: str, name: str) -> None:
    """Save an image in the manual with a 256-colour palette, which reduces it to a third of its size."""
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(
        IMAGE_DIRECTORY / f"{name}.png", optimize=True
    )


def capture_viewer_pages() -> None:
    write_gaze_dataset(Path("study"), seconds=8, shape=(270, 480))
    for model in ("default", "paper"):
        run_avsal(["predict", "study", "-o", model, "--model", model, "--save", "maps,streams"])
    with (
        serve_viewer([Path("default"), Path("paper")], PredictionOptions(list)) as url,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 820, "height": 380})
        page.goto(url)
        page.wait_for_selector("text=Mean of 4")
        page.screenshot(path="page.png")
        save_manual_image("page.png", "study")
        page.set_viewport_size({"width": 1200, "height": 590})
        page.click("text=clip0")
        page.click("#timeline")
        page.wait_for_timeout(2000)
        page.screenshot(path="page.png")
        save_manual_image("page.png", "clip")


def render_outputs() -> None:
    scene = generate_two_discs(1, 8, (270, 480))
    scene.video[100:] = generate_face_scene(1, 4, (270, 480)).video.flip(-1) // 2 + 100
    write_scene(Path("edited.mp4"), scene)
    run_avsal(["predict", "edited.mp4", "-o", "out", "--save", "summary"])
    save_manual_image("out/edited.summary.png", "summary")
    run_avsal(["predict", "study/clip0.mp4", "-o", "out", "--model", "paper", "--save", "panels"])
    save_manual_image("out/clip0.panels.png", "panels")
    run_avsal(["evaluate", "study", "--model", "default", "--model", "paper", "-o", "scores"])
    save_manual_image("scores/comparison.png", "comparison")
    run_avsal(
        ["sweep", "study", "model=paper", "model.fusion.tau_a=0.2,0.4,0.6", "model.fusion.gain=-10,1,10", "-o", "sweep"]
    )
    save_manual_image("sweep/sweep.png", "sweep")


@torch.inference_mode()
def render_comparators() -> None:
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        image = np.array(Image.open(file).resize((256, 300)))
    figure = Figure((10.5, 3.9), layout="constrained")
    image_axes, *map_axes = figure.subplots(2, 7, subplot_kw={"xticks": [], "yticks": []}).flat
    image_axes.imshow(image)
    for axes, name in zip(map_axes, (*STATIC_MODELS, *DYNAMIC_MODELS), strict=True):
        axes.imshow(load_model(name)(torch.from_numpy(image).movedim(-1, 0)[None, None]).saliency[0, 0], cmap="gray")
        axes.set_title(name)
    figure.savefig("figure.png", dpi=90)
    save_manual_image("figure.png", "comparators")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        capture_viewer_pages()
        render_outputs()
        render_comparators()
