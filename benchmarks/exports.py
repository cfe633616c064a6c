"""Measure the accuracy, size and speed of the exported convnet: python -m benchmarks.exports FOLDS

FOLDS is as for `benchmarks.accuracy`, and also holds the networks of `recipes.distil_hardware --folds`. Each is
scored on the fold that was held out from both it and its teacher.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from avsal_torch import export, load_model
from avsal_torch.evaluation.map_sources import ModelMapSource
from avsal_torch.evaluation.scoring import Scorer
from avsal_torch.evaluation.trials import prepare_trials
from avsal_torch.hardware.onnx_export import FLOAT_FILE, INT8_FILE
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.model import Output
from avsal_torch.presets.schema import MetricSettings
from benchmarks.harness import create_mobilenet_backbone, measure_seconds, print_table
from recipes.public_sets import PUBLISHED_NAMES, assign_fixed_folds, open_datasets

PEER_FILE = "peer.onnx"
FRAME_STRIDE = 6  # It keeps the fixed-point run short, and every sixth frame is a step at any frame rate.


def benchmark_speed(export_directory: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        example_inputs = (torch.rand(1, 3, 224, 384),)
        torch.onnx.export(create_mobilenet_backbone(), example_inputs, export_directory / PEER_FILE, dynamo=False)
    rows = [["graph", "kB", "threads", "ms", "speed-up over MobileNetV2"]]
    for thread_count in (1, 2):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        times_ms = {}
        for name in (PEER_FILE, FLOAT_FILE, INT8_FILE):
            session = onnxruntime.InferenceSession(export_directory / name, options)
            inputs = {node.name: torch.rand(1, *node.shape[1:]).numpy() for node in session.get_inputs()}
            times_ms[name] = 1000 * measure_seconds(partial(session.run, None, inputs), 200)
            size_kb = (export_directory / name).stat().st_size // 1000
            rows.append([name, size_kb, thread_count, times_ms[name], times_ms[PEER_FILE] / times_ms[name]])
    print_table("ONNX Runtime at batch 1", rows)


def benchmark_accuracy(model_directory: Path, export_directory: Path) -> None:
    held_out_fold = int(model_directory.name.split("-")[1])
    export(load_model(model_directory), export_directory)
    cache, session = FeatureCache(), onnxruntime.InferenceSession(export_directory / INT8_FILE)
    audio_disabled = ["model.streams.direction=null"]
    models = {
        "float": load_model(model_directory, [*audio_disabled, "model.streams.convnet.arithmetic=float"]),
        "q8.8": load_model(model_directory, audio_disabled),
        "paper": load_model("paper"),
        "centre": load_model("centre"),
        "default": load_model(model_directory.with_name(f"default-{held_out_fold}")),
    }

    def open_int8_maps(stimulus, timeline):
        features = cache.get_features(models["q8.8"], stimulus.input)

        def compute_maps(frame_indices):
            frame_pairs = features.features["convnet"][features.positions[frame_indices].astype(int)] / np.float32(255)
            inputs = {
                "frame": frame_pairs[:, :3],
                "earlier": frame_pairs[:, 3:],
                "sound": np.zeros((len(frame_indices), 1, 24, 40), np.float32),
            }
            return Output(torch.from_numpy(session.run(None, inputs)[0][:, 0]), {})

        return compute_maps

    map_sources = {"int8": open_int8_maps} | {name: ModelMapSource(model, cache) for name, model in models.items()}
    columns = {}
    for dataset_name, stimuli in open_datasets().items():
        folds = assign_fixed_folds(dataset_name, stimuli)
        held_out = [stimulus for stimulus in stimuli if folds[stimulus.name] == held_out_fold]
        trials = prepare_trials(held_out, models["q8.8"], cache)[0]
        for trial in trials:
            trial.gaze = trial.gaze.select_entries(trial.gaze.frame % FRAME_STRIDE == 0)
        scores = Scorer(trials, cache, models["q8.8"], MetricSettings()).score(map_sources, ["nss"])
        columns[f"{PUBLISHED_NAMES[dataset_name]} ({len(trials)})"] = [
            np.mean([score.values["nss"] for score in scores if score.model == name]) for name in map_sources
        ]
    rows = [[name, *values, np.mean(values)] for name, *values in zip(map_sources, *columns.values(), strict=True)]
    print_table(f"NSS with A = 0 on fold {held_out_fold}", [["", *columns, "mean"], *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folds", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary_directory:
        export(load_model("hardware"), temporary_directory)
        benchmark_speed(Path(temporary_directory))
        for path in sorted(arguments.folds.glob("hardware-*")):
            benchmark_accuracy(path, Path(temporary_directory))
