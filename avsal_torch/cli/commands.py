"""The subcommands. Each imports what it needs and returns its number of failures; its docstring is its help."""

import threading
import webbrowser
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import avsal_torch
from avsal_torch.errors import InputError
from avsal_torch.utils.log import log

if TYPE_CHECKING:
    from avsal_torch.model import SaliencyModel
    from avsal_torch.presets.composition import ConfigRequest


def demo(arguments: Namespace) -> int:
    """Generate a scene and run a model on it."""
    from avsal_torch.cli.demo import run_demo

    return run_demo(_load_model(arguments), arguments.output)


def predict(arguments: Namespace) -> int:
    """Write saliency maps for videos and images."""
    for argument in arguments.inputs:
        if argument.startswith("model") and _is_override(argument):
            raise InputError(f"'{argument}' is not a file; settings are given as --set KEY=VALUE")
    from avsal_torch.media.inputs import find_inputs
    from avsal_torch.outputs.parallel import predict_shard
    from avsal_torch.utils.cluster import get_shard
    from avsal_torch.viewer.report_index import check_index, refresh_index
    from avsal_torch.viewer.writer_factory import create_output_writer

    shard, directory, save = get_shard(arguments.devices, arguments.nodes), arguments.output, arguments.save
    clip_options = arguments.audio, arguments.fps, arguments.start, arguments.end
    inputs = find_inputs(arguments.inputs, *clip_options, arguments.recursive)
    model = _load_model(arguments, is_distributed=shard.device_count < arguments.devices)
    check_index(directory, save)
    create_writer = partial(create_output_writer, inputs=inputs, directory=directory, save=save)
    failure_count = predict_shard(model, inputs, create_writer, shard, arguments.jobs)
    refresh_index(directory, save)
    return failure_count


def check(arguments: Namespace) -> int:
    """Show how eye-tracking data is read, and whether other settings would fit better."""
    from avsal_torch.diagnostics.api import check_dataset
    from avsal_torch.utils.devices import select_device

    return len(check_dataset(arguments.data, arguments.output, arguments.set, select_device(arguments.device)))


def evaluate(arguments: Namespace) -> int:
    """Score models against eye-tracking data."""
    from avsal_torch.evaluation.summary import get_score_outputs
    from avsal_torch.utils.devices import select_device

    get_score_outputs(arguments.output).check()
    models = arguments.model or ([] if arguments.maps else ["default"])
    options = {name: getattr(arguments, name) for name in ("maps", "ablate", "by", "areas")}
    summary = avsal_torch.evaluate(
        arguments.data, models, overrides=arguments.set, device=select_device(arguments.device), **options
    )
    log.info("\n%s\n", summary)
    log.info("Wrote %s to %s", ", ".join(summary.save(arguments.output, arguments.figures)), arguments.output)
    return summary.unreadable


def sweep(arguments: Namespace) -> int:
    """Search settings with Hydra's multirun."""
    if arguments.cfg:
        from avsal_torch.presets.composition import SWEEP_KEYS
        from avsal_torch.sweeps.search_space import SearchSpace

        space = SearchSpace.from_arguments(arguments.data, arguments.positionals, arguments.config_dir)
        swept = [f"model={','.join(space.models)}"] * bool(space.models) + [
            str(each.input_line) for each in space.swept_overrides
        ]
        return _print_config(space.start_request, SWEEP_KEYS, [f"swept: {argument}" for argument in swept])
    from avsal_torch.sweeps.api import run_sweep

    options = {name: getattr(arguments, name) for name in ("output", "config_dir", "overwrite", "figures")}
    return run_sweep(arguments.data, arguments.positionals, **options)


def train(arguments: Namespace) -> int:
    """Fit a model to eye-tracking data."""
    from avsal_torch.presets.composition import TRAINING_KEYS, ConfigRequest

    directories = [Path(argument) for argument in arguments.positionals if not _is_override(argument)]
    overrides = [*arguments.set, *filter(_is_override, arguments.positionals)]
    request = ConfigRequest(arguments.model, overrides, config_dir=arguments.config_dir)
    if arguments.cfg:
        return _print_config(replace(request, data=next(iter(directories), None)), TRAINING_KEYS)
    if arguments.output is None:
        raise InputError("the following arguments are required: -o/--output (see `avsal train --help`)")
    from avsal_torch.training.api import run_training

    _, unreadable_count = run_training(
        directories, arguments.output, request, arguments.device, arguments.overwrite, arguments.figures
    )
    return unreadable_count


def export(arguments: Namespace) -> int:
    """Write the convnet for an int8 runtime or a Q8.8 processor."""
    from avsal_torch.utils.devices import resolve_device

    if arguments.device != "auto" and resolve_device(arguments.device).type != "cpu":
        log.warning("exporting on the CPU, not %s, so that calibration and test vectors are exact", arguments.device)
    description = avsal_torch.export(
        avsal_torch.load_model(arguments.model, arguments.set), arguments.output, arguments.format, arguments.size
    )
    log.info("%s\nWrote %s", description, arguments.output)
    return 0


def live(arguments: Namespace) -> int:
    """Run on a camera, a stream, or a file in real time."""
    from avsal_torch.viewer.live import run_live

    show = partial(_open_viewer, arguments) if arguments.view else None
    run_live(_load_model(arguments), arguments.source, arguments.microphone, arguments.output, show, arguments.port)
    return 0


def view(arguments: Namespace) -> int:
    """Explore results or clips in the browser, one by one or as a whole study."""
    from avsal_torch.presets.composition import ConfigRequest
    from avsal_torch.utils.devices import select_device
    from avsal_torch.viewer.api import PredictionOptions, serve_viewer
    from avsal_torch.viewer.media_source import ViewOptions
    from avsal_torch.viewer.recorded_gaze import GazeFinder

    gaze_overrides = [text for text in arguments.set if text.lstrip("+~").startswith("gaze")]
    model_overrides = [text for text in arguments.set if text not in gaze_overrides]
    ConfigRequest(None, gaze_overrides).compose(["gaze"])  # This reports invalid overrides before the server starts.

    def load_models() -> "list[SaliencyModel]":
        device = select_device(arguments.device)
        return [
            avsal_torch.load_model(name, model_overrides, device) for name in dict.fromkeys(arguments.model or [None])
        ]

    prediction_flags = {
        "--model": arguments.model,
        "--set": model_overrides,
        "--fps": arguments.fps,
        "--output": arguments.output,
        "--device": arguments.device != "auto",
    }
    prediction_options = PredictionOptions(
        load_models, list(filter(prediction_flags.get, prediction_flags)), arguments.fps, arguments.output
    )
    view_options = ViewOptions(arguments.audio, arguments.start, arguments.end, GazeFinder(gaze_overrides))
    with serve_viewer(list(map(Path, arguments.inputs)), prediction_options, view_options, arguments.port) as address:
        _open_viewer(arguments, address)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
    return 0


def _is_override(argument: str) -> bool:
    return ("=" in argument or argument.startswith("~")) and not Path(argument).exists()


def _load_model(arguments: Namespace, is_distributed: bool = False) -> "SaliencyModel":
    from avsal_torch.utils.devices import select_device

    return avsal_torch.load_model(arguments.model, arguments.set, select_device(arguments.device, is_distributed))


def _print_config(request: "ConfigRequest", keys: Collection[str], comments: Collection[str] = ()) -> int:
    import yaml

    text = yaml.safe_dump(request.compose(keys), sort_keys=False, allow_unicode=True)
    log.info("%s", "\n".join([text.rstrip(), *(f"# {comment}" for comment in comments)]))
    return 0


def _open_viewer(arguments: Namespace, address: str) -> None:
    print(f"Open {address} (Ctrl-C stops)", flush=True)
    if not arguments.no_browser:
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
