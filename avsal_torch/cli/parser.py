"""The commands and their arguments."""

import argparse
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from avsal_torch import __version__
from avsal_torch.cli import commands
from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.hardware import EXPORT_FORMATS
from avsal_torch.outputs.kinds import OUTPUT_SUFFIXES
from avsal_torch.utils.figures import VECTOR_FORMATS

_MAX_PROCESSES = 4096


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`. Positional arguments may also follow the options, which argparse's subcommands do not allow."""
    parser = build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    positionals = getattr(arguments, "inputs", getattr(arguments, "positionals", None))
    if unparsed and (positionals is None or any(item.startswith("-") for item in unparsed)):
        command = arguments.run.__name__
        spelling = "KEY=VALUE, as in model=paper" if command == "sweep" else "--set KEY=VALUE"
        raise InputError(
            f"unrecognized: {' '.join(unparsed)}; settings are given as {spelling} (see `avsal {command} --help`)"
        )
    if positionals is not None:
        positionals += unparsed
    return arguments


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. Each subcommand is a function in `commands`."""
    parser = _Parser(prog="avsal", description="Predict where people look in a video with sound.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Any) -> argparse.ArgumentParser:
        summary = run.__doc__
        subparser = subparsers.add_parser(run.__name__, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    demo = add_command(commands.demo)
    _add_output(demo, "avsal-demo")
    _add_model(demo)

    predict = add_command(commands.predict)
    add = predict.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a video, an image, or a directory of either")
    _add_output(predict)
    _add_model(predict)
    outputs = partial(_parse_choices, "output", OUTPUT_SUFFIXES)
    add(
        "--save",
        type=outputs,
        default="maps,overlay",
        metavar="A,B",
        help=f"any of {', '.join(OUTPUT_SUFFIXES)} (%(default)s)",
    )
    add("--recursive", action="store_true", help="search subdirectories too, and mirror them in the output")
    _add_clip(predict)
    add("--jobs", type=_parse_count, metavar="N", help="worker processes (default: one per four cores)")
    add("--devices", type=_parse_count, default=1, metavar="N", help="GPUs per machine")
    add(
        "--nodes",
        type=_parse_count,
        default=1,
        metavar="N",
        help="machines, started by srun or torchrun, or numbered by NODE_RANK",
    )

    check = add_command(commands.check)
    check.add_argument("data", type=Path, metavar="DATA", help="as for evaluate")
    _add_output(check, "avsal-check")
    _add_settings(check, "gaze.screen=[1920,1080]")

    evaluate = add_command(commands.evaluate)
    add = evaluate.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="a directory of stimuli with an eye tracker's files, or a public data set",
    )
    _add_output(evaluate, "avsal-scores")
    _add_model(evaluate, is_repeatable=True)
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--maps", metavar="DIR", help="also score saved maps; may be repeated", **repeated)
    add("--ablate", action="store_true", help="also leave out each stream, and shift the audio in time")
    add("--by", metavar="COLUMN", help="compare the groups or conditions in a column; may be repeated", **repeated)
    add("--areas", metavar="FILE", help="areas of interest, or face tracks; may be repeated", **repeated)
    _add_figures(evaluate)

    sweep = add_command(commands.sweep)
    add = sweep.add_argument
    add("data", type=Path, metavar="DATA", help="as for evaluate")
    add(
        "positionals",
        nargs="*",
        metavar="KEY=V1,V2",
        help="model.* or train.*; also model=, metric=, +experiment=, hydra/...",
    )
    add("-o", "--output", metavar="DIR", help="the same as output=DIR (avsal-sweep)")
    add(
        "--overwrite", action="store_true", help="replace a model that an earlier sweep trained in the output directory"
    )
    _add_hydra(sweep)
    _add_figures(sweep)

    train = add_command(commands.train)
    train.add_argument(
        "positionals", nargs="+", metavar="DATA|KEY=VALUE", help="directories as for evaluate, then any settings"
    )
    train.add_argument("-o", "--output", type=Path, metavar="DIR", help="the model directory to write")
    train.add_argument("--overwrite", action="store_true", help="replace a model in the output directory")
    _add_model(train)
    _add_hydra(train)
    _add_figures(train)

    export = add_command(commands.export)
    _add_output(export)
    _add_model(export, "hardware")
    export.add_argument(
        "--format", choices=EXPORT_FORMATS, default=EXPORT_FORMATS[0], help="what to write (%(default)s)"
    )
    export.add_argument(
        "--size", type=_parse_size, metavar="WxH", help="the input size, such as 96x160 for portrait video"
    )

    live = add_command(commands.live)
    live.add_argument("source", metavar="SOURCE", help="camera:N, a URL or a file")
    live.add_argument("--microphone", metavar="NAME", help="an audio device, such as default")
    live.add_argument("--view", action="store_true", help="show it in the browser")
    _add_model(live)
    _add_server(live)

    view = add_command(commands.view)
    view.add_argument("inputs", nargs="+", metavar="PATH", help="a result, a video, an image, or a directory of them")
    _add_model(view, is_repeatable=True)
    _add_clip(view)
    _add_server(view)
    return parser


def _add_clip(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--audio", type=Path, metavar="FILE", help="an audio file that starts at the first frame")
    add("--fps", type=float, metavar="N", help="read a directory of images as one clip at this frame rate")
    add("--start", type=float, metavar="S", help="the timestamp of the first frame, in seconds")
    add("--end", type=float, metavar="S", help="the timestamp at which to stop, exclusive")


def _add_hydra(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-dir", "-cd", type=Path, metavar="DIR", help="a directory with your own configs, such as experiment/")
    add("--cfg", "-c", choices=["job"], help="print the composed settings instead of running")


def _add_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="also save the maps here")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free port)")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def _parse_count(text: str) -> int:
    if not text.isdigit() or not 1 <= int(text) <= _MAX_PROCESSES:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to {_MAX_PROCESSES}, got '{text}'")
    return int(text)


def _parse_size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be a width and a height, such as 96x160, got '{text}'")
    return int(height), int(width)


def _add_output(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    text = "the output directory" + (" (%(default)s)" if default else "")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", default=default, required=not default, help=text)


def _add_model(parser: argparse.ArgumentParser, default: str | None = None, is_repeatable: bool = False) -> None:
    add = parser.add_argument
    options: dict[str, Any] = {"action": "append", "default": []} if is_repeatable else {"default": default}
    add(
        "--model",
        metavar="MODEL",
        help="a preset, a model directory or a YAML file" + is_repeatable * "; may be repeated",
        **options,
    )
    _add_settings(parser, "model.fusion.tau_a=0.5")


def _add_settings(parser: argparse.ArgumentParser, example: str) -> None:
    add = parser.add_argument
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=f"for example {example}")
    add("--device", default="auto", metavar="D", help="cpu, cuda, cuda:N or mps (the GPU if there is one)")


def _add_figures(parser: argparse.ArgumentParser) -> None:
    formats = partial(_parse_choices, "format of figures", VECTOR_FORMATS)
    parser.add_argument("--figures", type=formats, default=[], metavar="svg,pdf", help="also write figures as these")


def _parse_choices(label: str, choices: Collection[str], text: str) -> list[str]:
    items = [item.strip().lower() for item in text.split(",")]
    for item in items:
        if item not in choices:
            raise argparse.ArgumentTypeError(str(make_unknown_name_error(label, item, choices)))
    return items
