"""Run the CUDA tests, then the GPU benchmark: python -m benchmarks.gpu

It needs no video files. Without PyAV it skips the part from files to maps.
`--device cpu` is a smoke test of this script on a small input.
"""

import argparse
import importlib.util
import shutil
from functools import partial

import pytest
import torch

from avsal_torch import load_model
from avsal_torch.ops.geometry import scale_to_long_side
from benchmarks.harness import create_s3d_backbone, generate_face_scene, measure_seconds, print_table


@torch.inference_mode()
def measure_s3d_maps_per_second(device: str, batch_sizes: tuple[int, ...]) -> float:
    backbone = create_s3d_backbone().to(device)
    with torch.autocast("cuda", torch.float16, enabled=device != "cpu"):
        return max(
            batch_size / measure_seconds(partial(backbone, torch.rand(batch_size, 3, 32, 224, 384, device=device)), 3)
            for batch_size in batch_sizes
        )


@torch.inference_mode()
def benchmark_tensors(device: str) -> None:
    is_cpu = device == "cpu"
    s3d_rate = measure_s3d_maps_per_second(device, (1,) if is_cpu else (4, 16, 32))
    rows = [["model", "clips", "window", "frames per second", "speed-up over S3D", "peak GB"]]
    for name in ("paper", "default"):
        scene = generate_face_scene(3, 1 if is_cpu else 20, scale_to_long_side((9, 16), load_model(name).frame_size))
        for clip_count, window_length in [(1, 48)] if is_cpu else [(1, 512), (4, 512), (16, 128), (16, 512)]:
            model = load_model(name, [f"model.window={window_length}"], device)
            # Channels last in memory, as decoded frames are.
            video = scene.video.movedim(1, -1).repeat(clip_count, 1, 1, 1, 1).movedim(-1, 2)
            audio = scene.waveforms[:1].repeat(clip_count, 1, 1)
            if not is_cpu:
                video, audio = video.pin_memory(), audio.pin_memory()
                torch.cuda.reset_peak_memory_stats()
            rate = video.shape[:2].numel() / measure_seconds(partial(model, video, audio), 5)
            peak_gb = 0 if is_cpu else torch.cuda.max_memory_allocated() / 1e9
            rows.append([name, clip_count, window_length, round(rate), rate / s3d_rate, peak_gb])
    device_name = device if is_cpu else torch.cuda.get_device_name()
    print_table(f"From pinned frames on {device_name}; S3D gives {s3d_rate:.1f} maps per second", rows)


def benchmark_files(device: str) -> None:
    from benchmarks.speed import generate_clip, loop_clip, make_temporary_directory, run_avsal  # It imports PyAV.

    input_directory = make_temporary_directory()
    file_count, repeat_count = (1, 1) if device == "cpu" else (16, 15)
    clip = loop_clip(generate_clip(3, (720, 1280)), repeat_count)
    for index in range(file_count):
        shutil.copy(clip, input_directory / f"{index}.mkv")
    rows = [["model", "frames per second, with start-up"]]
    for name in ("paper", "default"):
        options = ["-o", make_temporary_directory(), "--model", name, "--save", "maps", "--device", device]
        seconds = run_avsal("predict", input_directory, *options, use_gpu=True).seconds
        rows.append([name, round(100 * repeat_count * file_count / seconds)])
    print_table(f"From {file_count} files of 720p to maps", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"--device {device} needs CUDA, which is not available; use --device cpu for a smoke test")
    test_status = 0 if device == "cpu" else pytest.main(["-q", "-o", "addopts=", "tests/test_devices.py"])
    benchmark_tensors(device)
    if importlib.util.find_spec("av"):
        benchmark_files(device)
    return test_status


if __name__ == "__main__":
    raise SystemExit(main())
