"""Measure how the models use audio: python -m benchmarks.listening {screens FOLDS,gaze FOLDS,direction}

`screens` shows two clips side by side with the audio of one. `gaze` scores recorded gaze with the original audio, in
silence and with unrelated audio. `direction` measures how far a level difference moves `protoobject`'s map.

FOLDS is as for `benchmarks.accuracy`, and also holds `lips.safetensors`, which `recipes.train_listening --unseen`
wrote. The clips that are used were held out from both that network and the visual streams.
"""

import argparse
import copy
import itertools
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from scipy.io import wavfile

from avsal_torch import Live, load_model, read_clip
from avsal_torch.evaluation.map_sources import ModelMapSource
from avsal_torch.evaluation.scoring import Scorer
from avsal_torch.evaluation.trials import prepare_trials
from avsal_torch.features.faces.mtcnn import LANDMARKS, SIZE
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.gaze.stimulus import Stimulus
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.model import Output, SaliencyModel
from avsal_torch.presets.schema import MetricSettings, TrainSettings
from benchmarks.harness import print_table
from benchmarks.split_screen import FPS, SAMPLE_RATE, ScreenHalf, get_duration_with_audio, read_screen_half
from recipes.public_sets import PUBLISHED_NAMES, get_data_directory, train_model
from recipes.train_listening import split_talking_clips

HOP_LENGTH = SAMPLE_RATE // FPS
PROFILE_NOSE_OFFSET = 0.12  # Beyond this offset of the nose from the eyes, in face widths, a face is non-frontal.
LEVEL_DIFFERENCE_DB = 9

ScreenPair = tuple[ScreenHalf, ScreenHalf]


def load_held_out_model(folds_directory: Path) -> SaliencyModel:
    model = load_model(folds_directory / "default-conversations", device="auto")
    lip_sync_weights = safetensors.torch.load_file(folds_directory / "lips.safetensors")
    model.streams["audio"].lips_and_voice.load_state_dict(lip_sync_weights)
    return model


def read_screen_halves(paths: list[Path], duration_s: int, letterbox: bool = True) -> list[ScreenHalf]:
    """Decode the start of each clip that has audio and is long enough.

    Args:
        paths: The clips.
        duration_s: How much of each to decode.
        letterbox: Keep each clip's aspect ratio, instead of stretching it.

    Returns:
        One half of a split screen per clip.
    """
    return [
        read_screen_half(path, duration_s, letterbox) for path in paths if get_duration_with_audio(path) >= duration_s
    ]


def pair_halves(items: list) -> list[tuple]:
    """Pair the first half of `items` with the second half."""
    return list(zip(items, items[(len(items) + 1) // 2 :], strict=False))


def read_conversations(duration_s: int) -> list[ScreenHalf]:
    return read_screen_halves(
        sorted((get_data_directory() / "conversations").glob("*.mp4")), duration_s, letterbox=False
    )


def compute_left_fraction(maps: torch.Tensor) -> torch.Tensor:
    """Return the fraction of each map (..., h, w) in its left half, or 0.5 for a map of zeros."""
    left, total = maps[..., : maps.shape[-1] // 2].double().sum((-2, -1)), maps.double().sum((-2, -1))
    return (left / total).nan_to_num(0.5)


def predict_split_screen(
    model: SaliencyModel, pair: ScreenPair, waveforms: list[torch.Tensor], live: bool = False
) -> Output:
    """Return the maps (len(waveforms), T, h, w) of one split screen with each waveform."""
    video = torch.cat([half.video for half in pair], -1)
    if not live:
        return model(video.expand(len(waveforms), *video.shape), torch.stack(waveforms)[:, None], FPS)
    saliency, audio_maps = [], []
    for waveform in waveforms:
        # Each frame is pushed with the samples since the previous frame.
        predictor, chunks = Live(model, FPS), torch.cat([torch.zeros(HOP_LENGTH), waveform]).split(HOP_LENGTH)
        outputs = [predictor.push(frame, chunk) for frame, chunk in zip(video, chunks, strict=False)]
        saliency.append(torch.stack([output.saliency for output in outputs]))
        audio_maps.append(torch.stack([output.streams["audio"] for output in outputs]))
    return Output(torch.stack(saliency), {"audio": torch.stack(audio_maps)})


def run_split_screen_trials(
    model: SaliencyModel, pairs: list[ScreenPair], noise: bool = False, live: bool = False
) -> list:
    """Run each split screen once with the audio of each side.

    Args:
        model: A model with a stream called `audio`.
        pairs: The left and right half of each split screen.
        noise: Add white noise at 0 dB SNR.
        live: Run causally, frame by frame.

    Returns:
        The trial count, the fraction of trials whose audio map lies on the audible side, and the mean fraction of the
        final map that changes side with the audio.
    """
    correct, shifts = [], []
    for pair in pairs:
        waveforms = [half.audio + noise * half.audio.std() * torch.randn_like(half.audio) for half in pair]
        saliency, streams = predict_split_screen(model, pair, waveforms, live)
        with_left_audio, with_right_audio = compute_left_fraction(streams["audio"].sum(1))
        correct += [(torch.sign(with_left_audio - 0.5) + 1) / 2, (torch.sign(0.5 - with_right_audio) + 1) / 2]
        final_fractions = compute_left_fraction(saliency.sum(1))
        shifts.append(final_fractions[0] - final_fractions[1])
    return [len(correct), float(np.mean(correct)), float(np.mean(shifts))]


def run_speaker_change_trials(model: SaliencyModel, pairs: list[ScreenPair]) -> list:
    """Switch the audio's side after 2 s, and score the fraction of frames whose audio map lies on the audible side."""
    correct = []
    for pair in pairs:
        waveforms = [
            torch.cat([first.audio[: 2 * SAMPLE_RATE], second.audio[2 * SAMPLE_RATE :]])
            for first, second in (pair, pair[::-1])
        ]
        is_left = compute_left_fraction(predict_split_screen(model, pair, waveforms).streams["audio"]) > 0.5
        is_before_change = torch.arange(is_left.shape[1]) < 2 * FPS
        correct += [(is_left[0] == is_before_change).float().mean(), (is_left[1] != is_before_change).float().mean()]
    return [len(correct), float(np.mean(correct)), np.nan]


def is_non_frontal(model: SaliencyModel, half: ScreenHalf) -> bool:
    faces = model.streams["face"].tracker.cascade(half.video[::10] / 255)[:, 0]
    x = faces[:, LANDMARKS][:, ::2]
    return ((x[:, 2] - x[:, :2].mean(1)).abs() / faces[:, SIZE][:, 0]).nanmedian() > PROFILE_NOSE_OFFSET


@torch.inference_mode()
def benchmark_split_screens(folds_directory: Path) -> None:
    torch.manual_seed(0)
    model, held_out_paths = load_held_out_model(folds_directory), split_talking_clips()[1]
    talking = {duration_s: read_screen_halves(held_out_paths, duration_s) for duration_s in (1, 2, 4)}
    non_frontal = [half for half in talking[2] if is_non_frontal(model, half)]
    non_speech = read_screen_halves(sorted((get_data_directory() / "things").iterdir()), 5)
    conversation_pairs = list(itertools.combinations(read_conversations(8), 2))
    results = {
        "talking faces, 2 s": run_split_screen_trials(model, pair_halves(talking[2])),
        "talking faces, 1 s": run_split_screen_trials(model, pair_halves(talking[1])),
        "talking faces, 2 s, both non-frontal": run_split_screen_trials(model, list(itertools.pairwise(non_frontal))),
        "talking faces, 2 s, white noise at 0 dB": run_split_screen_trials(model, pair_halves(talking[2]), noise=True),
        "talking faces, 2 s, live": run_split_screen_trials(model, pair_halves(talking[2]), live=True),
        "speaker change after 2 s (frames)": run_speaker_change_trials(model, list(itertools.pairwise(talking[4]))),
        "VGGSound, 5 s": run_split_screen_trials(model, pair_halves(non_speech)),
        "Find Who, 8 s": run_split_screen_trials(model, conversation_pairs),
        "Find Who, 8 s, --model paper": run_split_screen_trials(load_model("paper", device="auto"), conversation_pairs),
    }
    rows = [[label, *row] for label, row in results.items()]
    print_table("Split screens", [["", "trial count", "audio map correct", "shift"], *rows])


def open_stimuli_with_audio(dataset_name: str) -> list[Stimulus]:
    return [stimulus for stimulus in open_dataset(get_data_directory() / dataset_name) if stimulus.input.open().audio]


def replace_audio(stimuli: list[Stimulus], audio_paths: list[Path], directory: Path) -> Iterator[Stimulus]:
    """Yield each stimulus with the looped audio of another file, which is written to `directory`."""
    for stimulus, audio_path in zip(stimuli, itertools.cycle(audio_paths)):
        wav_path = directory / f"{stimulus.input.name}.wav"
        wavfile.write(wav_path, SAMPLE_RATE, read_clip(audio_path).audio.mean(0).repeat(20).numpy())
        yield replace(stimulus, input=replace(stimulus.input, audio=wav_path))


def fit_audio_gain(model: SaliencyModel, stimuli: list[Stimulus]) -> float:
    """Return the audio gain after fine-tuning a copy of the model with all other parameters frozen."""
    model = copy.deepcopy(model)
    frozen = [name for name, _ in model.named_parameters() if name != "fusion.gain"]
    train_model(model, [stimuli], TrainSettings(epochs=1, steps=150, lr=0.04, size=64, freeze=frozen))
    return model.fusion.gain.item()


def benchmark_gaze(folds_directory: Path, work_directory: Path) -> None:
    model, cache, rows = load_held_out_model(folds_directory), FeatureCache(), []
    speech_paths = [stimulus.input.path for stimulus in open_stimuli_with_audio("conversations")]
    rotated_paths = speech_paths[1:] + speech_paths[:1]  # No clip gets its own audio.
    for dataset_name in ("conversations", "words"):
        stimuli = open_stimuli_with_audio(dataset_name)
        dubbed = {stimulus.name: stimulus for stimulus in replace_audio(stimuli, rotated_paths, work_directory)}

        def open_dubbed_maps(stimulus, timeline, dubbed=dubbed):
            return ModelMapSource(model, cache)(dubbed[stimulus.name], timeline)

        conditions = {
            "original audio": ModelMapSource(model, cache),
            "silence": ModelMapSource(model, cache, ablated_stream="audio"),
            "unrelated audio": open_dubbed_maps,
        }
        scorer = Scorer(prepare_trials(stimuli, model, cache)[0], cache, model, MetricSettings())
        scores = scorer.score(conditions, ["nss"])
        original_mean, unrelated_mean = (
            np.mean(
                [cache.get_features(model, stimulus.input, ["audio"]).features["audio"].mean() for stimulus in group]
            )
            for group in (stimuli, dubbed.values())
        )
        nss = [float(np.mean([score.values["nss"] for score in scores if score.model == name])) for name in conditions]
        audio_map_ratio = float(unrelated_mean / original_mean)
        rows.append([PUBLISHED_NAMES[dataset_name], *nss, audio_map_ratio, fit_audio_gain(model, stimuli)])
    print_table("NSS", [["", *conditions, "audio map, unrelated over original", "fitted gain"], *rows])


@torch.inference_mode()
def benchmark_direction() -> None:
    clips, rows = read_conversations(4), []
    # Mono audio in both channels, and then with the right channel attenuated.
    channel_gains = torch.tensor([[1, 1], [1, 10 ** (-LEVEL_DIFFERENCE_DB / 20)]])
    for overrides in ([], ["model.streams.direction.width=0.5"], ["model.fusion.gain=5"]):
        model, shifts = load_model("protoobject", overrides, "auto"), []
        for video, audio in clips:
            saliency = model(video.expand(2, *video.shape), channel_gains[..., None] * audio, FPS).saliency
            centred, panned = compute_left_fraction(saliency.sum(1))
            shifts.append(f"{float(panned - centred):.1%}")
        rows.append([" ".join(overrides) or "defaults", *shifts])
    title = f"Fraction of the map that moves to the side that is {LEVEL_DIFFERENCE_DB} dB louder"
    print_table(title, [["protoobject", *(f"clip {index + 1}" for index in range(len(clips)))], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="section", required=True)
    for section in ("screens", "gaze"):
        subparsers.add_parser(section).add_argument("folds", type=Path)
    subparsers.add_parser("direction")
    arguments = parser.parse_args()
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)
    if arguments.section == "screens":
        benchmark_split_screens(arguments.folds)
    elif arguments.section == "gaze":
        with tempfile.TemporaryDirectory() as directory:
            benchmark_gaze(arguments.folds, Path(directory))
    else:
        benchmark_direction()


if __name__ == "__main__":
    main()
