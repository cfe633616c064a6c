"""Entry point of `avsal live`: runs a model on a live source, and optionally serves and saves its maps."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from tqdm import tqdm

from avsal_torch.errors import InputError
from avsal_torch.inference.jobs import Predictor
from avsal_torch.inference.live import Live
from avsal_torch.inference.results import Result
from avsal_torch.media.inputs import Input
from avsal_torch.media.live_source import LiveSource
from avsal_torch.model import SaliencyModel
from avsal_torch.outputs.locations import OutputLocation
from avsal_torch.outputs.stored import describe_arguments
from avsal_torch.utils.arrays import create_array_buffers
from avsal_torch.utils.devices import download
from avsal_torch.utils.files import check_writable, generate_numbered_paths
from avsal_torch.utils.log import escape_unprintable, log
from avsal_torch.utils.output_manifest import Manifest, SourceInfo
from avsal_torch.viewer.live_handler import LiveHandler
from avsal_torch.viewer.server import run_server

_MAX_LATENCY_SAMPLES = 3000
_MIN_FRAME_SPACING = 0.75  # in model steps; applies if the source's frame rate exceeds the model's


def run_live(
    model: SaliencyModel,
    source: str,
    microphone: str | None = None,
    output_directory: Path | None = None,
    on_server_start: Callable[[str], object] | None = None,
    port: int = 0,
) -> None:
    """Run a model on a live source until the source ends or the user interrupts.

    Args:
        model: The model.
        source: A camera, a stream URL, or a file to read in real time.
        microphone: The audio input device.
        output_directory: If set, the maps are saved there at the end.
        on_server_start: If set, the live page is served, and this is called with its URL.
        port: The TCP port of the page, or 0 for any free one.
    """
    # A camera URL often contains a password, which must not appear in a log or result.
    name = (urlsplit(source).hostname or "stream") if "://" in source else Path(source).name
    predictor = Predictor(model)
    handler = LiveHandler(name, predictor)
    buffers = create_array_buffers(output_directory)
    timestamps: list[float] = []
    latencies: deque[float] = deque(maxlen=_MAX_LATENCY_SAMPLES)
    if output_directory:
        check_writable(output_directory)
    try:
        reader = LiveSource(source, model.frame_size, microphone)
        live = Live(model, reader.fps / model.get_stride(reader.fps))
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            if on_server_start:
                on_server_start(stack.enter_context(run_server(handler, port)))
                stack.enter_context(_notify_on_exit(handler))
            bar = stack.enter_context(tqdm(desc=escape_unprintable(name), unit="frame", leave=False, disable=None))
            min_interval_s = _MIN_FRAME_SPACING / live.fps if reader.fps > live.fps else 0
            for capture in reader.read_captures(min_interval_s=min_interval_s):
                start_time = time.perf_counter()
                maps = live.push(capture.image, capture.samples)
                arrays = {key: m.numpy() for key, m in download({"saliency": maps.saliency} | maps.streams).items()}
                latencies.append(time.perf_counter() - start_time)
                status = f"{1000 * latencies[-1]:.0f} ms per frame; {reader.dropped_frame_count} dropped"
                handler.publish_frame(capture.image, arrays, status)
                bar.update()
                if output_directory and (not timestamps or capture.time > timestamps[-1]):
                    buffers["saliency"].append(arrays["saliency"][None])
                    timestamps.append(capture.time)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    finally:
        if output_directory and timestamps:
            result = predictor.build_result(
                buffers, timestamps, name, [f"{reader.dropped_frame_count} frames were dropped"], []
            )
            result.config["live"] = True
            log.info("Wrote %s", _save_result(result, output_directory, reader.file, predictor))
    median, p99 = 1000 * np.quantile(latencies or [0], [0.5, 0.99])
    log.info("%d frames dropped; latency %.1f ms, 99th percentile %.1f ms", reader.dropped_frame_count, median, p99)


@contextmanager
def _notify_on_exit(handler: LiveHandler) -> Iterator[None]:
    """Send the page the reason why the context exited."""
    try:
        yield
    except KeyboardInterrupt:
        handler.publish_end("Interrupted with Ctrl-C.")
        raise
    except InputError as error:
        handler.publish_end(f"{str(error)[0].upper()}{str(error)[1:]}.")
        raise
    handler.publish_end("The source has ended.")


def _save_result(result: Result, directory: Path, input_file: Input | None, predictor: Predictor) -> Path:
    """Save under an unused name. Two cameras on one host that stop in the same second have the same stem."""
    manifest = Manifest()
    if input_file:  # The viewer finds the frames and the gaze through the manifest.
        source = SourceInfo.from_path(input_file.path, directory, input_file.hash_content())
        manifest = Manifest(source, details={"arguments": describe_arguments(input_file, predictor.origin, directory)})
    stem = f"{Path(result.config['input']).stem.replace(':', '')}.live-{time.strftime('%Y%m%d-%H%M%S')}"
    for path in generate_numbered_paths(directory / f"{stem}.npz"):
        with (location := OutputLocation(directory, path.stem)).lock():
            if not location.is_occupied():
                with location.stage(manifest) as staging:
                    result.save(staging / path.name)
                break
    return path
