"""Measure CPU speed, memory and output sizes: python -m benchmarks.speed [SECTION...]

Speed-ups are ratios within one run.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from PIL import Image

import avsal_torch
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.inference.window_reader import WindowReader
from avsal_torch.media.audio import AudioReader
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import Frame
from avsal_torch.media.writer import ArrayAudioReader, write_video
from avsal_torch.ops.filters import resize_images
from avsal_torch.ops.geometry import limit_long_side, scale_to_long_side
from avsal_torch.presets.search_path import list_presets
from benchmarks import plain
from benchmarks.harness import (
    allow_legacy_weights,
    create_mobilenet_backbone,
    create_s3d_backbone,
    generate_face_scene,
    import_external_tool,
    measure_seconds,
    print_table,
)
from recipes.public_sets import PUBLISHED_NAMES, get_data_directory

MAIN_MODELS = ("paper", "default")
BASELINE_FRAMES_PER_CLIP = 100  # The baseline takes 0.1 s per frame.
IMAGE_COUNT = 300
TEMPORARY_ROOT = tempfile.TemporaryDirectory()

load_cpu_model = cache(partial(avsal_torch.load_model, device="cpu"))


class ProcessUsage(NamedTuple):
    seconds: float
    peak_mib: float


def list_conversations() -> list[Path]:
    """Return the six 720p clips of Find Who."""
    return sorted((get_data_directory() / "conversations").glob("*.mp4"))


def list_images() -> list[Path]:
    """Return the first `IMAGE_COUNT` images of OSIE."""
    return sorted((get_data_directory() / "stills").glob("*.jpg"))[:IMAGE_COUNT]


def make_temporary_directory() -> Path:
    """Create a directory that is deleted at exit."""
    return Path(tempfile.mkdtemp(dir=TEMPORARY_ROOT.name))


def run_python(*arguments: object, use_gpu: bool = False, **environment: object) -> ProcessUsage:
    """Run a Python subprocess with extra environment variables, and return its wall time and peak memory."""
    start_time = time.perf_counter()
    environment |= {} if use_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    variables = os.environ | {key: str(value) for key, value in environment.items()}
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak_mib = 0.0
    while child.poll() is None:  # The child's rusage would include this process's memory, from before the exec.
        with suppress(OSError, IndexError):
            peak_mib = int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"python {' '.join(map(str, arguments))} failed with exit status {child.returncode}")
    return ProcessUsage(time.perf_counter() - start_time, peak_mib)


run_avsal = partial(run_python, "-m", "avsal_torch")


def run_predict(inputs: list[Path], *options: str) -> ProcessUsage:
    """Run `avsal predict` with a new output directory."""
    return run_avsal("predict", *inputs, "-o", make_temporary_directory(), *options)


@cache
def trim_clip(path: Path, duration_s: float) -> Path:
    """Remux a clip's start into a new file. With `--end`, a model would decode its lookahead too."""
    output_path = make_temporary_directory() / f"{path.stem}.mkv"
    with av.open(str(path)) as source, av.open(str(output_path), "w") as output:
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.dts is not None and (packet.dts - packet.stream.start_time) * packet.time_base < duration_s:
                packet.stream = streams[packet.stream.index]
                output.mux(packet)
    return output_path


def generate_clip(face_count: int, shape: tuple[int, int]) -> Path:
    """Write a generated clip of 4 s at 25 frames per second."""
    scene, path = generate_face_scene(face_count, 4, (360, 640)), make_temporary_directory() / "clip.mp4"
    images = (resize_images(frame[None], shape)[0].movedim(0, -1).numpy() for frame in scene.video)
    audio = ArrayAudioReader(scene.waveforms[0].numpy(), scene.sample_rate)
    write_video(path, (Frame(index / 25, image) for index, image in enumerate(images)), 25, audio)
    return path


def loop_clip(path: Path, repeat_count: int) -> Path:
    """Concatenate a clip of 4 s with itself, without re-encoding."""
    output_path = make_temporary_directory() / "long.mkv"
    with av.open(str(output_path), "w") as output:
        with av.open(str(path)) as source:
            streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for repetition in range(repeat_count):
            with av.open(str(path)) as source:
                for packet in source.demux():
                    if packet.dts is None:
                        continue
                    if packet.stream.type == "video" or 0 <= packet.pts * packet.time_base < 3.99:
                        offset = round(4 * repetition / packet.time_base)
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = streams[packet.stream.index]
                        output.mux(packet)
    return output_path


def measure_api_ms(preset: str, paths: list[Path]) -> float:
    """Return the milliseconds per frame of `predict_many`, after a warm-up."""
    model, frame_counts = load_cpu_model(preset), []
    avsal_torch.predict(trim_clip(list_conversations()[0], 0.3), model)
    seconds = measure_seconds(
        lambda: frame_counts.extend(
            len(result.time) for result in avsal_torch.predict_many(paths, model, streams=False)
        )
    )
    return 1000 * seconds / sum(frame_counts)


def measure_script_ms(predict: Callable[[str, int], object]) -> float:
    """Return the milliseconds per frame of a script's `predict(path, max_frames)`, after a warm-up."""
    paths = [str(path) for path in list_conversations()]
    predict(paths[0], 8)
    seconds = np.mean([measure_seconds(partial(predict, path, BASELINE_FRAMES_PER_CLIP)) for path in paths])
    return 1000 * seconds / BASELINE_FRAMES_PER_CLIP


measure_baseline_ms = cache(partial(measure_script_ms, plain.predict))


def measure_command_ms(inputs: list[Path], frame_count: int, *options: str) -> float:
    """Return the milliseconds per frame of `avsal predict`, minus its time on one frame. Each time is the best of 2."""
    single_frame = inputs[0] if inputs[0].suffix != ".mp4" else trim_clip(inputs[0], 0.01)
    start_up_s, total_s = (
        min(run_predict(paths, *options).seconds for _ in range(2)) for paths in ([single_frame], inputs)
    )
    return 1000 * (total_s - start_up_s) / frame_count


def format_speed_row(label: str, ms_per_frame: float) -> list:
    return [label, f"{ms_per_frame:.2f}", f"{measure_baseline_ms() / ms_per_frame:.1f}x"]


def benchmark_headline() -> None:
    paths, images, frame_counts = list_conversations(), list_images(), []
    decoding_s = measure_seconds(
        lambda: frame_counts.extend(sum(1 for _ in Input(path).open().read_frames((270, 480))) for path in paths)
    )
    frame_count, times_ms = sum(frame_counts), {"baseline": measure_baseline_ms()}
    if (get_data_directory().parent / "tools" / "plain_pipeline.py").exists():
        with allow_legacy_weights():
            times_ms["independent baseline"] = measure_script_ms(import_external_tool("plain_pipeline").predict)
    times_ms["decoding alone"] = 1000 * decoding_s / frame_count
    maps_only = [(name, "maps") for name in (*MAIN_MODELS, "hardware")]
    for name, outputs in [*maps_only, ("default", "maps,overlay"), ("default", "report")]:
        times_ms[f"{name}, {outputs}"] = measure_command_ms(paths, frame_count, "--model", name, "--save", outputs)
    for outputs in ("maps", "maps,overlay"):
        times_ms[f"default, {outputs}, per image"] = measure_command_ms(images, len(images), "--save", outputs)
    for name in MAIN_MODELS:
        times_ms[f"{name}, in Python"] = measure_api_ms(name, paths)

    start_up_s = {
        "import torch, torchvision": run_python("-c", "import torch, torchvision").seconds,
        "avsal --help": run_avsal("--help").seconds,
        "one frame": run_predict([trim_clip(paths[0], 0.01)], "--save", "maps").seconds,
        "a 2 s clip": run_predict([trim_clip(paths[0], 2)], "--save", "maps").seconds,
    }
    with torch.inference_mode():
        for label, backbone, input_shape in (
            ("MobileNetV2", create_mobilenet_backbone(), (1, 3, 224, 384)),
            ("S3D", create_s3d_backbone(), (1, 3, 32, 224, 384)),
        ):
            times_ms[f"{label} backbone alone"] = 1000 * measure_seconds(partial(backbone, torch.rand(input_shape)), 3)
    rows = [format_speed_row(label, ms) for label, ms in times_ms.items()]
    print_table("File to maps on Find Who, 720p", [["", "ms per frame", "speed-up"], *rows])
    print_table("Start-up", [["", "seconds"], *start_up_s.items()])


def benchmark_models() -> None:
    rows = [["model", "ms per frame", "speed-up", "command, seconds"]]
    clip = trim_clip(list_conversations()[0], 4)
    for name in list_presets():
        command_s = run_predict([clip], "--model", name, "--save", "maps").seconds
        rows.append([*format_speed_row(name, measure_api_ms(name, [clip])), command_s])
    print_table("Every model on 4 s of a Find Who clip", rows)


@torch.inference_mode()
def benchmark_stages() -> None:
    """Time the stages sequentially on one thread. A shared feature counts toward the first stream that uses it."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    for name in MAIN_MODELS:
        model, stage_seconds, state = avsal_torch.load_model(name), Counter(), {}
        avsal_torch.predict(trim_clip(list_conversations()[0], 0.3), model)  # The warm-up also builds the constants.
        start_time = time.process_time()
        windows = list(WindowReader.for_model(model, Input(list_conversations()[2]).open()).iterate_windows())
        stage_seconds["decoding"] = time.process_time() - start_time
        for window in (model.prepare_window(window, state) for window in windows):
            stage_seconds["resizing, cuts"] += measure_seconds(partial(getattr, window, "cuts"))
            stage_seconds["flow"] += measure_seconds(partial(getattr, window, "flow"))
            for stream_name, stream in model.streams.items():
                stage_seconds[stream_name] += measure_seconds(partial(stream.observe, window))
        for features in list(model.observe(windows)):
            stage_seconds["rendering, fusion"] += measure_seconds(partial(model.fuse, features, (90, 160)))
        frame_count = sum(window.valid.numel() for window in windows)
        rows = [[stage, 1000 * seconds / frame_count] for stage, seconds in stage_seconds.items()]
        print_table(f"CPU time of {name}", [["stage", "ms per frame"], *rows])
    torch.set_num_threads(thread_count)


def benchmark_inputs() -> None:
    cases = {f"{shape[0]}p, 3 faces": (3, shape) for shape in ((240, 426), (720, 1280), (2160, 3840))}
    cases |= {"720p, no face": (0, (720, 1280)), "720p, 40 faces": (40, (720, 1280))}
    rows = [["input", *MAIN_MODELS]]
    for label, (face_count, shape) in cases.items():
        path = generate_clip(face_count, shape)
        rows.append([label, *(measure_api_ms(name, [path]) for name in MAIN_MODELS)])
    print_table("Generated clips of 4 s, ms per frame", rows)


def benchmark_long_clips(durations_min: tuple[int, ...] = (1, 10)) -> None:
    clip = generate_clip(3, (1080, 1920))
    rows = [["length", "ms per frame, with start-up", "peak MiB"]]
    for minutes in durations_min:
        seconds, peak_mib = run_predict([loop_clip(clip, 15 * minutes)], "--save", "maps")
        rows.append([f"{minutes} min", 1000 * seconds / (1500 * minutes), round(peak_mib)])
    print_table("The default model on long 1080p clips", rows)


def benchmark_many_files() -> None:
    rows = [["files", "ms per file, with start-up", "peak MiB"]]
    for file_count in (1000, 10_000):
        directory = make_temporary_directory()
        Image.effect_noise((64, 48), 50).save(directory / "0.png")
        for index in range(1, file_count):
            (directory / f"{index}.png").hardlink_to(directory / "0.png")
        seconds, peak_mib = run_predict([directory], "--model", "centre", "--save", "maps", "--set", "model.size=16")
        rows.append([file_count, 1000 * seconds / file_count, round(peak_mib)])
    print_table("Many tiny images, with the cheapest model", rows)


def benchmark_research_commands() -> None:
    data = get_data_directory() / "conversations"
    shared_cache, sweep_cache = make_temporary_directory(), make_temporary_directory()
    taus = [f"model.fusion.tau_{values}" for values in ("s=0.1,0.25,0.4", "t=0.1,0.2,0.3", "a=0.2,0.4,0.6")]

    def time_command(cache_directory: Path, *arguments: object) -> float:
        return run_avsal(*arguments, "-o", make_temporary_directory(), AVSAL_CACHE=cache_directory).seconds

    uncached_s = time_command(shared_cache, "evaluate", data, "--model", "paper")
    times_s = {
        "evaluate, uncached": uncached_s,
        "evaluate, cached": time_command(shared_cache, "evaluate", data, "--model", "paper"),
        "sweep of 27, uncached": time_command(sweep_cache, "sweep", data, "model=paper", *taus),
        "train default": time_command(shared_cache, "train", data),
    }
    rows = [[label, seconds, seconds / uncached_s] for label, seconds in times_s.items()]
    print_table("Commands on Find Who", [["", "seconds", "relative to the first"], *rows])


def benchmark_live() -> None:
    rows = [["model", "median ms", "99th percentile ms"]]
    for name in MAIN_MODELS:
        latencies_s = []
        for path in list_conversations()[1:4]:
            source = replace(Input(path), end=14).open()
            audio, live = AudioReader(source.audio, print), avsal_torch.Live(load_cpu_model(name), source.fps)
            hop_length = round(16000 / source.fps)
            for timestamp, frame in source.read_frames(source.shape):
                samples = audio.read(round(16000 * timestamp) - hop_length, hop_length)
                latencies_s.append(measure_seconds(partial(live.push, frame, samples)))
        rows.append([name, *(1000 * np.quantile(latencies_s, [0.5, 0.99]))])
    print_table("Live.push with 720p frames", rows)


def benchmark_viewer() -> None:
    from avsal_torch.viewer.panels import ResultPanel

    rows = [["model", "ms"]]
    for name in MAIN_MODELS:
        result = avsal_torch.predict(list_conversations()[0], load_cpu_model(name), end=4)
        panel = ResultPanel(result, None, name, [])
        query = {"kind": result.config["model"]["fusion"]["kind"], "gain": "5"}
        rows.append([name, 1000 * measure_seconds(partial(panel, "blocks/0-1.js", query), 5)])
    print_table("The viewer's response to a slider change", rows)


def benchmark_result_sizes() -> None:
    rows = [["model", "data set", "video over .npz", "worst clip", "largest change of NSS", "of IG, in bits"]]
    for name, dataset_name in product(MAIN_MODELS, ("conversations", "sequences")):
        data = get_data_directory() / dataset_name
        npz_directory, video_directory = directories = make_temporary_directory(), make_temporary_directory()
        run_avsal("predict", data, "-o", npz_directory, "--model", name, "--save", "maps")
        for path in npz_directory.glob("*.npz"):
            avsal_torch.load_result(path).save(video_directory / f"{path.stem}.maps.mkv")
        npz_bytes, video_bytes = (
            np.array([path.stat().st_size for path in sorted(directory.glob("[!.]*"))]) for directory in directories
        )
        by_model = avsal_torch.evaluate(data, [], directories).by_model
        npz_scores, video_scores = (
            np.array([[score.values["nss"], score.values["ig"]] for score in by_model[directory.name]])
            for directory in directories
        )
        max_nss_change = max(abs(video_scores / npz_scores - 1)[:, 0])
        max_ig_change = max(abs(video_scores - npz_scores)[:, 1])
        ratios = [video_bytes.sum() / npz_bytes.sum(), max(video_bytes / npz_bytes), max_nss_change]
        rows.append([name, PUBLISHED_NAMES[dataset_name], *(f"{ratio:.2%}" for ratio in ratios), max_ig_change])
    print_table("Maps as video", rows)

    directory = make_temporary_directory()
    run_avsal("predict", list_images()[0], "-o", directory, "--save", "maps,video")
    npz_size, video_size = (next(directory.glob(pattern)).stat().st_size for pattern in ("*.npz", "*.maps.mkv"))
    print(f"For one OSIE image, the video is {video_size / npz_size:.1%} of the .npz")


def benchmark_cache_size() -> None:
    rows, clip = [["model", "kB per frame"]], Input(trim_clip(list_conversations()[0], 4))
    for name in (*MAIN_MODELS, "hardware"):
        features = FeatureCache(str(make_temporary_directory())).get_features(load_cpu_model(name), clip)
        byte_count = sum(values.nbytes for values in features.features.values())
        rows.append([name, round(byte_count / len(features.positions) / 1000)])
    print_table("Cached features of 16:9 video", rows)


def benchmark_protoobject() -> None:
    from tests import plain_proto_object

    model, source = load_cpu_model("protoobject"), Input(list_conversations()[0]).open()
    shape = scale_to_long_side(limit_long_side(source.shape, 480), model.streams["protoobject"].side)
    _, frame = next(source.read_frames(shape))
    reference_ms = 1000 * measure_seconds(
        partial(plain_proto_object.compute_saliency, frame.transpose(2, 0, 1) / 255, 10, 3)
    )
    model_ms = measure_api_ms("protoobject", [trim_clip(source.path, 8)])
    header = ["frames per second", "speed-up over the reference implementation"]
    print_table("Proto-objects at 720p", [header, [1000 / model_ms, reference_ms / model_ms]])


DEFAULT_SECTIONS = {
    "headline": benchmark_headline,
    "stages": benchmark_stages,
    "models": benchmark_models,
    "inputs": benchmark_inputs,
    "length": benchmark_long_clips,
    "files": benchmark_many_files,
    "research": benchmark_research_commands,
    "live": benchmark_live,
    "viewer": benchmark_viewer,
    "sizes": benchmark_result_sizes,
    "cache": benchmark_cache_size,
    "protoobject": benchmark_protoobject,
}
SECTIONS = DEFAULT_SECTIONS | {"hour": partial(benchmark_long_clips, (6, 60))}  # It takes 15 minutes and 11 GB of disk.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all but hour by default"
    )
    logging.getLogger("avsal_torch").setLevel(logging.ERROR)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for section in parser.parse_args().sections or DEFAULT_SECTIONS:
        SECTIONS[section]()
