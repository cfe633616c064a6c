"""Train the shipped weights from scratch: python -m recipes.rebuild_weights default accurate

With --folds DIR it also saves one model per held-out fold, and one per held-out data set, in DIR.
"""

import argparse
import copy
from pathlib import Path

from avsal_torch import load_model, save_model
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.presets.serialization import WEIGHTS_DIRECTORY, serialize_weights
from avsal_torch.training.preparation import prepare_streams
from recipes.public_sets import (
    DATASET_NAMES,
    FOLD_COUNT,
    Datasets,
    assign_fixed_folds,
    open_datasets,
    select_training_stimuli,
    train_model,
)

SETTINGS = TrainSettings(epochs=1, steps=700, lr=0.005, size=64, score_weight=2, freeze=["fusion.gain"])


def initialize_model(preset: str, datasets: Datasets) -> SaliencyModel:
    """Return an untrained model whose projections are fitted on the OSIE images that have no fold."""
    model = load_model(preset, ["model.weights=null"], "auto")
    folds = assign_fixed_folds("stills", datasets["stills"])
    prepare_streams(model, [image for image in datasets["stills"] if folds[image.name] is None])
    return model


def train_copy(initial_model: SaliencyModel, training_stimuli: list[list[Stimulus]]) -> SaliencyModel:
    model = copy.deepcopy(initial_model)
    audio_stream = model.streams.pop("audio")  # The gaze was recorded without audio.
    train_model(model, training_stimuli, SETTINGS)
    model.streams["audio"] = audio_stream
    return model


def rebuild_weights(preset: str, folds_directory: Path | None) -> None:
    datasets = open_datasets()
    initial_model = initialize_model(preset, datasets)
    model = train_copy(initial_model, select_training_stimuli(datasets, None))
    (WEIGHTS_DIRECTORY / f"{preset}.safetensors").write_bytes(serialize_weights(model))
    if folds_directory is None:
        return
    for held_out in [*range(FOLD_COUNT), *DATASET_NAMES]:
        model = train_copy(initial_model, select_training_stimuli(datasets, held_out))
        save_model(model, folds_directory / f"{preset}-{held_out}")
        print(f"Saved {preset} with {held_out} held out", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--folds", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    for model_name in arguments.models:
        rebuild_weights(model_name, arguments.folds)
