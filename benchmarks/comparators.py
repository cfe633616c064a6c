"""Compute the four-stream paper's Table 2 on the public data sets: python -m benchmarks.comparators [MODEL ...]

Every frame is scored. The images that `recipes.train_comparators` trains on are excluded.
"""

import argparse
import logging
from collections import defaultdict

from avsal_torch.evaluation.statistics import compute_mean
from benchmarks.accuracy import score_models
from benchmarks.harness import print_table
from recipes.public_sets import PUBLISHED_NAMES, open_datasets, select_comparator_training_images

STATIC_MODELS = ("itti", "gbvs", "sr", "sun", "smvj", "judd", "bms", "hft", "fes")
DYNAMIC_MODELS = ("pqft", "icl", "ser", "rwrv")
MODELS = ("centre", *STATIC_MODELS, *DYNAMIC_MODELS, "mms", "paper", "protoobject")
DATASET_NAMES = ("photos", "stills", "sequences", "surveillance", "conversations", "scenes")
METRICS = ("nss", "auc", "sauc")


def main(models: list[str]) -> None:
    datasets = open_datasets()
    for name in DATASET_NAMES:
        training_names = {stimulus.name for stimulus in select_comparator_training_images(name, datasets[name])}
        stimuli = [stimulus for stimulus in datasets[name] if stimulus.name not in training_names]
        by_model = defaultdict(list)
        presets = {model: model for model in models or MODELS}
        for score in score_models(stimuli, presets, METRICS, with_inter_observer=True):
            by_model[score.model].append(score)
        rows = [
            [model, *(compute_mean(scores, metric, "clip") for metric in METRICS)] for model, scores in by_model.items()
        ]
        print_table(f"{PUBLISHED_NAMES[name]}: {len(stimuli)} stimuli", [["", *METRICS], *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)
    main(parser.parse_args().models)
