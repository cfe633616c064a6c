"""Train the shipped convnet on all the data: python -m recipes.distil_hardware

With --folds DIR, the directory that `rebuild_weights accurate --folds` wrote, it instead saves a network in DIR,
with --fold N held out from both the network and its teacher.
"""

import argparse
from pathlib import Path

from avsal_torch import load_model, save_model
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.schema import TrainSettings
from avsal_torch.presets.serialization import WEIGHTS_DIRECTORY, serialize_weights
from avsal_torch.training.preparation import prepare_streams
from recipes.public_sets import open_datasets, select_training_stimuli, train_model

SETTINGS = TrainSettings(epochs=10, steps=250, batch=24, lr=0.002, size=80, distil=0.9, freeze=["fusion"])
# Added to the motion path's bias, because the appearance path is overconfident on unseen footage. Tuned on fold 1.
MOTION_BIAS_OFFSET = 1.2
# The same count from each data set calibrates the layers' scales; otherwise images would outnumber clips with motion.
CALIBRATION_STIMULI_PER_DATASET = 15


def distil_model(teacher: SaliencyModel, held_out_fold: int | None) -> SaliencyModel:
    student = load_model("hardware", ["model.weights=null"], "auto")
    datasets = select_training_stimuli(open_datasets(), held_out_fold)
    calibration_stimuli = [stimulus for stimuli in datasets for stimulus in stimuli[:CALIBRATION_STIMULI_PER_DATASET]]
    prepare_streams(student, calibration_stimuli)
    losses = train_model(student, datasets, SETTINGS, teacher)
    print("training loss by epoch:", *(f"{loss:.2f}" for loss in losses))
    student.streams["convnet"].head.convolutions["moving"]["bias"].add_(MOTION_BIAS_OFFSET)
    return student


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=Path, metavar="DIR")
    parser.add_argument("--fold", type=int, default=0, metavar="N")
    arguments = parser.parse_args()
    if arguments.folds:
        model = distil_model(load_model(arguments.folds / f"accurate-{arguments.fold}", device="auto"), arguments.fold)
        save_model(model, arguments.folds / f"hardware-{arguments.fold}")
    else:
        model = distil_model(load_model("accurate", device="auto"), None)
        (WEIGHTS_DIRECTORY / "hardware.safetensors").write_bytes(serialize_weights(model))
