"""Helpers that the benchmarks share."""

import importlib.util
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image

from avsal_torch.media.synthetic import Scene, generate_two_discs
from avsal_torch.utils.table_writer import format_table


def import_external_tool(name: str) -> ModuleType:
    """Import an independently written script, which is not in this repository.

    Args:
        name: The script's stem, in the directory `tools` beside `AVSAL_DATA`.

    Returns:
        The imported module.
    """
    from recipes.public_sets import get_data_directory  # It imports Lightning.

    path = get_data_directory().parent / "tools" / f"{name}.py"
    specification = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `function`, including the CUDA work that it queues."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def print_table(title: str, rows: list[list]) -> None:
    print(f"\n{title}\n{format_table(rows)}", flush=True)


def generate_face_scene(face_count: int, duration_s: float, shape: tuple[int, int]) -> Scene:
    """Generate the two-disc scene behind a grid of photographed faces that oscillate horizontally.

    Args:
        face_count: The number of faces.
        duration_s: The scene's duration.
        shape: The frames' height and width.

    Returns:
        The scene.
    """
    scene = generate_two_discs(0, duration_s, shape)
    column_count = max(4, int(np.ceil(np.sqrt(face_count * 16 / 9))))
    face_size = int(shape[1] / column_count * 0.8)
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        face = torch.from_numpy(np.array(Image.open(file).crop((105, 55, 425, 375)).resize((face_size, face_size))))
    for frame_index, frame in enumerate(scene.video):
        for face_index in range(face_count):
            row, column = divmod(face_index, column_count)
            left = round((column + 0.1 + 0.09 * np.sin(frame_index / 6 + face_index)) * shape[1] / column_count)
            top = row * (face_size + 2)
            frame[:, top : top + face_size, left : left + face_size] = face.permute(2, 0, 1)
    return scene


def create_s3d_backbone() -> torch.nn.Module:
    """Return a lower bound on ViNet's cost. ViNet runs it on 32 frames of 224x384 per map."""
    from torchvision.models.video import s3d

    return s3d().features.eval()


def create_mobilenet_backbone() -> torch.nn.Module:
    """Return a lower bound on UNISAL's cost. UNISAL runs it at 224x384."""
    from torchvision.models import mobilenet_v2

    return mobilenet_v2().features.eval()


def allow_legacy_weights() -> AbstractContextManager:
    """Return a context in which stock MTCNN can load its legacy weights files, which torch 2.16 otherwise rejects."""
    return mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
