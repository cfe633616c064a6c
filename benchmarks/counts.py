"""Count the operations of the CUDA code paths without a GPU: python -m benchmarks.counts

A mock device runs them on the CPU, and counts kernel launches, device synchronizations and memory. It times nothing.
The exit status is 1 if a count exceeds its budget.
"""

import argparse
import logging
import tempfile
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image

from avsal_torch import load_model, predict_many
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene
from avsal_torch.utils import devices
from benchmarks.harness import generate_face_scene, import_external_tool, print_table

MOCK_CUDA = import_external_tool("pretend_cuda")
FRAME_SHAPE = (90, 160)  # The counts hardly depend on it.
MAX_SYNCHRONIZATIONS = 11
FREE_BYTES_FOR_4K = 4 << 30


def write_images(directory: Path) -> None:
    for index, frame in enumerate(generate_face_scene(2, 64 / 25, FRAME_SHAPE).video):
        Image.fromarray(frame.movedim(0, -1).numpy()).save(directory / f"{index}.png")


def write_short_clips(directory: Path) -> None:
    for index in range(16):
        write_scene(directory / f"{index}.mp4", generate_face_scene(2, 1 + index / 15, FRAME_SHAPE))


def write_long_clip(directory: Path) -> None:
    write_scene(directory / "long.mp4", generate_face_scene(2, 24, FRAME_SHAPE))


# The function that writes each case's inputs, and its budget of kernel launches per frame.
CASES = {
    "64 images": (write_images, 40),
    "16 clips of 1 to 2 s": (write_short_clips, 10),
    "one clip of 24 s": (write_long_clip, 8),
}


def count_operations(preset: str, directory: Path) -> tuple[Any, int]:
    """Return the mock device's counters after predicting a directory, and the frame count."""
    with MOCK_CUDA.pretend_cuda() as counters:
        model = load_model(preset, device="cuda")
        counters.reset()
        return counters, sum(len(result.time) for result in predict_many(directory, model))


def check_operation_budgets(cases: list[tuple[str, str]]) -> bool:
    rows, is_within_budget = [["model", "input", "launches per frame", "synchronizations", "float64 results"]], True
    for preset, label in cases:
        write_inputs, max_launches = CASES[label]
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(Path(directory))
            counters, frame_count = count_operations(preset, Path(directory))
        launches_per_frame = counters.launches.total() / frame_count
        sync_count, float64_count = counters.syncs.total(), counters.doubles.total()
        rows.append([preset, label, f"{launches_per_frame:.1f}", sync_count, float64_count])
        is_within_budget &= launches_per_frame <= max_launches and sync_count <= MAX_SYNCHRONIZATIONS
        is_within_budget &= not counters.mixed.total() and (preset != "default" or not float64_count)
    print_table("Counted, not timed", rows)
    return is_within_budget


def check_memory_budget(presets: list[str], frame_count: int) -> bool:
    video, peak_mb = generate_two_discs(0, 0.04, (2160, 3840)).video.expand(1, frame_count, -1, -1, -1), {}
    for preset in presets:
        with MOCK_CUDA.pretend_cuda(FREE_BYTES_FOR_4K) as counters, torch.no_grad():
            load_model(preset, device="cuda")(video)
        peak_mb[preset] = round(counters.peak_bytes / 1e6)
    title = f"{frame_count} frames of 4K as a tensor, with {FREE_BYTES_FOR_4K >> 30} GiB free"
    print_table(title, [["model", "peak MB"], *peak_mb.items()])
    return max(peak_mb.values()) * 1e6 < FREE_BYTES_FOR_4K


def check_float64_fallback() -> bool:
    """Check that float64 steps fall back to the CPU on a device without float64, such as Apple's GPUs."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.object(devices, "_WITHOUT_FLOAT64", ["cuda"]):
        write_scene(Path(directory, "clip.mp4"), generate_two_discs(0, 0.2, FRAME_SHAPE))
        by_model = {name: count_operations(name, Path(directory))[0] for name in ("paper", "hardware", "protoobject")}
    violations = {name: counters.doubles.total() + counters.mixed.total() for name, counters in by_model.items()}
    print_table("On a device without float64", [["model", "float64 or mixed-device operations"], *violations.items()])
    return not any(violations.values())


def main(brief: bool) -> bool:
    presets, brief_cases = ["default", "paper"], [("default", "64 images"), ("paper", "16 clips of 1 to 2 s")]
    return all(
        [
            check_operation_budgets(brief_cases if brief else list(product(presets, CASES))),
            check_memory_budget(presets[:1], 40) if brief else check_memory_budget(presets, 512),
            check_float64_fallback(),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brief", action="store_true", help="skip the longest cases")
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)
    raise SystemExit(not main(parser.parse_args().brief))
