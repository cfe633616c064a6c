"""Benchmark reading and checking gaze: python -m benchmarks.gaze {read,check}

`read` times two million rows of a wide Tobii export. `check` corrupts each public data set's table in several ways,
and reports whether `avsal check` finds the correction.
"""

import argparse
import logging
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from avsal_torch.diagnostics.api import check_dataset
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.media.inputs import Input
from benchmarks.harness import print_table
from recipes.public_sets import DATASET_NAMES, PUBLISHED_NAMES, get_data_directory

ROW_COUNT, ROWS_PER_PRESENTATION, CLIP_COUNT = 2_000_000, 10_000, 20


def write_tobii_export(directory: Path) -> None:
    """Write 250 samples per second, with 20 columns that change on every row and 50 constant columns."""
    header = ["Recording timestamp", "Participant name", "Presented Media name", "Eye movement type"]
    header += ["Gaze event duration", "Eye movement type index", "Fixation point X", "Fixation point Y"]
    header += [f"Measure {index}" for index in range(20)] + [f"Constant {index}" for index in range(50)]
    measures = ["\t".join(f"{value:.3f}" for value in row) for row in np.random.default_rng(0).random((997, 20))]
    constants = "\t".join(["text"] * 50)
    with (directory / "export.tsv").open("w") as file:
        print(*header, sep="\t", file=file)
        for row in range(ROW_COUNT):
            participant, clip = divmod(row // ROWS_PER_PRESENTATION, CLIP_COUNT)
            index = row // 75
            identifiers = f"{4000 * row}\tp{participant}\t{clip}.mp4"
            fixation = f"Fixation\t300\t{index}\t{index * 37 % 1900 + 1}\t{index * 53 % 1000 + 1}"
            print(identifiers, fixation, measures[row % 997], constants, sep="\t", file=file)
    for clip in range(CLIP_COUNT):
        (directory / f"{clip}.mp4").touch()


def benchmark_reading(directory: Path) -> None:
    write_tobii_export(directory)
    start_time = time.perf_counter()
    stimuli = open_dataset(directory, {"screen": [1920, 1080]})
    fixation_count = sum(
        stimulus.read_gaze(np.arange(1000) / 25, (720, 1280)).status_counts["used"] for stimulus in stimuli
    )
    size_mib = (directory / "export.tsv").stat().st_size >> 20
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row = [ROW_COUNT, size_mib, fixation_count, time.perf_counter() - start_time, peak_gib]
    print_table("Reading", [["rows", "MiB", "fixations", "seconds", "peak GiB"], row])


def create_corruptions(table: pd.DataFrame, dataset_directory: Path) -> dict[str, tuple[dict, str]]:
    """Return, for each corruption, the changed columns and the prefix of the setting that corrects them."""
    shapes = {name: Input(dataset_directory / name).open().shape for name in table["stimulus"].unique()}
    height, width = np.array([shapes[name] for name in table["stimulus"]]).T
    x, y, zoom = table["x"], table["y"], np.minimum(1920 / width, 1080 / height)
    on_screen = {"x": zoom * x + (1920 - zoom * width) / 2, "y": zoom * y + (1080 - zoom * height) / 2}
    corruptions = {
        "clean": ({}, ""),
        "y flipped": ({"y": height - y}, "mirror=y"),
        "x flipped": ({"x": width - x}, "mirror=x"),
        "swapped": ({"x": y, "y": x}, "swap_axes=true"),
        "percent": ({"x": 100 * x / width, "y": 100 * y / height}, "units=percent"),
        "times 0.8": ({"x": 0.8 * x, "y": 0.8 * y}, "scale=1.25"),
        "screen pixels": (on_screen, "screen=[1920,1080]"),
    }
    if table["start_s"].notna().any():
        corruptions["1.6 s late"] = {"start_s": table["start_s"] + 1.6}, "shift_s=-1."
        corruptions["0.6 s early"] = {"start_s": table["start_s"] - 0.6}, "shift_s=0."
    return corruptions


def check_corruptions(dataset_directory: Path, work_directory: Path, only: tuple[str, ...] = ()) -> dict[str, str]:
    """Run `avsal check` on corrupted copies of a data set's table.

    Args:
        dataset_directory: A data set in the native layout.
        work_directory: A new directory for the copies.
        only: The corruptions to apply; by default, all.

    Returns:
        For each corruption, "correct" if the right setting is suggested, "other" for another finding, or "no finding".
    """
    work_directory.mkdir()
    table, outcomes = pd.read_csv(dataset_directory / "fixations.csv", dtype={"stimulus": str}), {}
    for name in table["stimulus"].unique():
        (work_directory / name).symlink_to(dataset_directory / name)
    for corruption, (columns, setting) in create_corruptions(table, dataset_directory).items():
        if only and corruption not in only:
            continue
        table.assign(**columns).to_csv(work_directory / "fixations.csv", index=False)
        findings = " ".join(check_dataset(work_directory, work_directory / "page"))
        if not findings:
            outcomes[corruption] = "no finding"
        else:
            outcomes[corruption] = "correct" if setting and f"--set gaze.{setting}" in findings else "other"
    return outcomes


def benchmark_checking(directory: Path) -> None:
    outcomes = {
        name: check_corruptions(get_data_directory() / name, directory / name) for name in (*DATASET_NAMES, "words")
    }
    corruptions = list(outcomes[DATASET_NAMES[0]])
    rows = [[PUBLISHED_NAMES[name], *(row.get(key, "") for key in corruptions)] for name, row in outcomes.items()]
    print_table("Checking", [["", *corruptions], *rows])


if __name__ == "__main__":
    sections = {"read": benchmark_reading, "check": benchmark_checking}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=list(sections))
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sections[parser.parse_args().section](Path(temporary_directory))
