"""Reproduce the proto-object paper's experiment: python -m recipes.reversal -o DIR

A Y among Xs is the less salient letter, until a sound comes from its sector.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from avsal_torch.features.window import Window
from avsal_torch.fusion.rules import MaxFusion, ProductFusion, SumFusion
from avsal_torch.streams.direction import SECTOR_COUNT, DirectionStream
from avsal_torch.streams.proto_object import ProtoObjectStream
from avsal_torch.utils.table_writer import format_table, write_csv

WIDTH, HEIGHT, MARGIN = 1800, 150, 10
FONT_SIZE, MIN_LETTER_SPACING = 40, 90  # in pixels
LETTER_ROW, LINE_ROW = 65, 125  # the rows of the letters' centres and of the reference line
CONTRASTS, RELIABILITIES = (0.1, 0.25, 0.5, 1.0), (0.25, 0.5, 1.0)


class Stimulus(NamedTuple):
    image: torch.Tensor  # (H, W)
    target: int  # the x coordinate of the Y
    distractors: list[int]  # the x coordinates of the Xs

    @property
    def sector(self) -> int:
        return self.target * SECTOR_COUNT // WIDTH + 1


def generate_stimulus(seed: int, contrast: float = 1.0) -> Stimulus:
    """Generate one Y among one to five Xs, light on black.

    Args:
        seed: Seeds the letters' count and positions.
        contrast: The target's intensity, relative to the distractors'.

    Returns:
        The image and the letters' positions.
    """
    rng, half_size = np.random.default_rng(seed), FONT_SIZE // 2
    candidates, positions = np.arange(MARGIN + half_size, WIDTH - MARGIN - half_size), []
    for _ in range(rng.integers(1, 6) + 1):
        positions.append(int(rng.choice(candidates)))
        candidates = candidates[abs(candidates - positions[-1]) >= MIN_LETTER_SPACING]
    *distractors, target = positions
    draw = ImageDraw.Draw(image := Image.new("L", (WIDTH, HEIGHT)))
    draw.line([MARGIN, LINE_ROW, WIDTH - MARGIN, LINE_ROW], 128, 1)
    font = ImageFont.truetype(findfont("DejaVu Sans"), FONT_SIZE)
    for x in distractors:
        draw.text((x, LETTER_ROW), "X", 255, font, "mm")
    draw.text((target, LETTER_ROW), "Y", round(255 * contrast), font, "mm")
    return Stimulus(torch.from_numpy(np.array(image)) / 255, target, distractors)


def _create_window(trial: Stimulus) -> Window:
    return Window.of(trial.image.expand(1, 1, 3, -1, -1))


@torch.inference_mode()
def compute_visual_saliency(trial: Stimulus) -> torch.Tensor:
    """Compute the proto-object map V, (H, W), at full resolution."""
    return ProtoObjectStream(side=WIDTH, collapse=8, colour=False).maps(_create_window(trial), (HEIGHT, WIDTH))[0, 0]


def compute_auditory_saliency(trial: Stimulus, reliability: float = 1.0) -> torch.Tensor:
    stream = DirectionStream(sector=trial.sector, reliability=reliability)
    return stream.maps(_create_window(trial), (HEIGHT, WIDTH))[0, 0]


@torch.inference_mode()
def _fuse_maps(rule: type, trial: Stimulus, visual_map: torch.Tensor, reliability: float) -> torch.Tensor:
    """Fuse V and A without normalization, so that values are comparable between conditions."""
    return rule().combine_maps(visual_map, compute_auditory_saliency(trial, reliability))


RULES = {
    "product": partial(_fuse_maps, ProductFusion),
    "max": partial(_fuse_maps, MaxFusion),
    "sum": partial(_fuse_maps, SumFusion),
}


def get_letter_peak(maps: torch.Tensor, x: int) -> float:
    radius = FONT_SIZE // 2
    return maps[LETTER_ROW - radius : LETTER_ROW + radius, x - radius : x + radius].max().item()


def is_target_most_salient(trial: Stimulus, maps: torch.Tensor) -> bool:
    """Return whether the target holds the maximum of `maps` (H, W), and no distractor does."""
    distractor_peak = max(get_letter_peak(maps, x) for x in trial.distractors)
    return get_letter_peak(maps, trial.target) >= maps.max().item() > distractor_peak


def compute_win_rates(trials: list[Stimulus], visual_maps: list[torch.Tensor]) -> list[list]:
    off_centre = np.array([abs(trial.target * SECTOR_COUNT / WIDTH % 1 - 0.5) * 2 for trial in trials])
    groups = {"all": off_centre >= 0, "inner third": off_centre < 1 / 3, "outer third": off_centre > 2 / 3}
    rows = [["target wins", *(f"{name} ({mask.sum()})" for name, mask in groups.items())]]
    for name, rule, reliability in [
        ("no audio", RULES["product"], 0),
        *((name, rule, 1) for name, rule in RULES.items()),
    ]:
        pairs = zip(trials, visual_maps, strict=True)
        is_win = np.array(
            [is_target_most_salient(trial, rule(trial, visual_map, reliability)) for trial, visual_map in pairs]
        )
        rows.append([name, *(float(is_win[mask].sum() / max(1, mask.sum())) for mask in groups.values())])
    return rows


def compare_modalities(trials: list[Stimulus], visual_maps: list[torch.Tensor]) -> list[list]:
    """Tabulate the mean saliency at the target in the audio-visual, visual-only and audio-only conditions."""
    rows = [["saliency", "audio-visual", "visual only", "audio only"]]
    for name, rule in RULES.items():
        values = [
            [
                get_letter_peak(rule(trial, visibility * visual_map, reliability), trial.target)
                for visibility, reliability in ((1, 1), (1, 0), (0, 1))
            ]
            for trial, visual_map in zip(trials, visual_maps, strict=True)
        ]
        rows.append([name, *np.mean(values, 0).tolist()])
    return rows


def measure_enhancement(stimulus_count: int) -> list[list]:
    """Tabulate the target's gain from sound, in percent of its visual-only saliency."""
    rows = [["rule", "contrast", "reliability", "visual only", "gain in %", "wins"]]
    for contrast in CONTRASTS:
        trials = [generate_stimulus(seed, contrast) for seed in range(stimulus_count)]
        progress = tqdm(trials, f"contrast {contrast}", leave=False, disable=None)
        pairs = [(trial, compute_visual_saliency(trial)) for trial in progress]
        visual_only = np.mean([get_letter_peak(visual_map, trial.target) for trial, visual_map in pairs])
        for name, rule in RULES.items():
            for reliability in RELIABILITIES:
                fused = [(trial, rule(trial, visual_map, reliability)) for trial, visual_map in pairs]
                outcomes = [
                    (get_letter_peak(maps, trial.target), is_target_most_salient(trial, maps)) for trial, maps in fused
                ]
                audio_visual, win_rate = np.mean(outcomes, 0)
                gain_percent = 100 * (audio_visual / visual_only - 1)
                rows.append([name, contrast, reliability, visual_only, gain_percent, win_rate])
    return rows


def plot_maps(path: Path, panels: list[tuple[str, torch.Tensor]]) -> None:
    figure = Figure((12, 1.3 * len(panels)), layout="constrained")
    for axes, (title, maps) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        axes.imshow(maps, cmap="gray" if title == "stimulus" else "inferno")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def plot_paper_figures(output_directory: Path, trials: list[Stimulus], visual_maps: list[torch.Tensor]) -> None:
    """Plot the paper's Figs. 1-4 for the first stimulus that shows the reversal, and Fig. 5 for the first two."""

    def create_panels(index: int) -> list[tuple[str, torch.Tensor]]:
        trial, visual_map = trials[index], visual_maps[index]
        fused = RULES["product"](trial, visual_map, 1)
        return [
            ("stimulus", trial.image),
            ("V", visual_map),
            ("A", compute_auditory_saliency(trial)),
            ("S = (1 + A) V", fused),
        ]

    reversals = (
        index
        for index, trial in enumerate(trials)
        if is_target_most_salient(trial, create_panels(index)[3][1])
        and not is_target_most_salient(trial, visual_maps[index])
    )
    for figure_number, panel in enumerate(create_panels(next(reversals, 0)), 1):
        plot_maps(output_directory / f"figure{figure_number}.png", [panel])
    plot_maps(output_directory / "figure5.png", create_panels(0) + create_panels(1))


def plot_enhancement(path: Path, rows: list[list]) -> None:
    figure = Figure((10, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(RULES), sharey=True), RULES, strict=True):
        for reliability in RELIABILITIES:
            gains = [row[4] for row in rows if (row[0], row[2]) == (name, reliability)]
            axes.plot(CONTRASTS, gains, "o-", label=f"reliability {reliability}")
        axes.set(title=name, xlabel="target contrast", yscale="symlog")
    figure.axes[0].set_ylabel("gain from sound, %")
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--stimuli", type=int, default=200)
    arguments = parser.parse_args()
    (output_directory := arguments.output).mkdir(parents=True, exist_ok=True)
    trials = [generate_stimulus(seed) for seed in range(max(2, arguments.stimuli))]
    visual_maps = [compute_visual_saliency(trial) for trial in tqdm(trials, "stimuli", leave=False, disable=None)]
    plot_paper_figures(output_directory, trials, visual_maps)
    tables = {
        "wins": compute_win_rates(trials, visual_maps),
        "modalities": compare_modalities(trials, visual_maps),
        "enhancement": measure_enhancement(max(1, len(trials) // 10)),
    }
    plot_enhancement(output_directory / "enhancement.png", tables["enhancement"])
    for name, rows in tables.items():
        write_csv(output_directory / f"{name}.csv", rows)
        print(format_table(rows), end="\n\n")


if __name__ == "__main__":
    main()
