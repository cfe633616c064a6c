"""Write the manual's reference pages from the code: python -m recipes.write_reference

A test fails while they are out of date.
"""

import argparse
import inspect
import json
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path

from annotated_types import Interval

import avsal_torch
from avsal_torch import training
from avsal_torch.cli.parser import build_parser
from avsal_torch.evaluation.gaze_dataset import GazeDataset, GazeStimulus
from avsal_torch.fusion import Fusion
from avsal_torch.inference.results import Result
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.registry import get_component_class, list_kinds
from avsal_torch.presets.schema import SECTIONS, SweepSettings
from avsal_torch.streams import Reach, State, Stream, Window
from avsal_torch.utils.docstrings import get_argument_descriptions, parse_docstring_section
from avsal_torch.utils.validation import get_default_settings

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs" / "reference"
GENERATED_NOTICE = "This page is made from the code by `python -m recipes.write_reference`."
TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    types.NoneType: "null",
}

# The public classes outside the package root, by import path, with the methods that users call or override.
CLASSES = {
    "avsal_torch.inference.results": {Result: ["save"]},
    "avsal_torch.evaluation.gaze_dataset": {
        GazeDataset: ["collate"],
        GazeStimulus: ["compute_counts", "compute_densities"],
    },
    "avsal_torch.model": {SaliencyModel: ["forward"]},
    "avsal_torch.streams": {
        Stream: ["observe", "draw", "maps"],
        Window: ["of", "frames", "intensity", "get_state", "delayed", "recent", "with_context"],
        State: [],
        Reach: [],
    },
    "avsal_torch.fusion": {Fusion: ["forward", "with_role", "influence", "constrain"]},
}
CLASSES_WITHOUT_SIGNATURE = (avsal_torch.InputError, Result, Window, Stream, Fusion, State, GazeDataset, GazeStimulus)


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe_type(hint: object) -> str:
    """Describe the valid values of a setting with this type hint."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated and isinstance(limits := arguments[1], Interval):
        return f"{limits.ge:,.12g} to {limits.le:,.12g}"
    if origin is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe_type, arguments))
    return TYPE_DESCRIPTIONS.get(hint) or ("a mapping" if origin is dict else "a list")


def get_summary(documented: object) -> str:
    return inspect.getdoc(documented).partition("\n\n")[0]


def format_settings_table(component: type, prefix: str = "") -> str:
    hints = typing.get_type_hints(component.__init__, include_extras=True)
    descriptions = get_argument_descriptions(component)
    rows = [
        [f"`{prefix}{name}`", f"`{json.dumps(default).strip(chr(34))}`", describe_type(hints[name]), descriptions[name]]
        for name, default in get_default_settings(component).items()
    ]
    return format_markdown_table(["Setting", "Default", "Values", "Meaning"], rows) if rows else "It has no settings."


def generate_settings_page() -> Iterator[str]:
    yield f"# Settings\n\n{GENERATED_NOTICE} [With Hydra](../hydra.md) shows how to give a setting."
    yield "A preset may start from other values than these defaults. See [`conf/model`](../../avsal_torch/conf/model)."
    yield f"## model\n\n{format_settings_table(SaliencyModel, 'model.')}"
    yield "`model.weights` names shipped weights or a file of them. With `null`, the model starts untrained."
    for name, section in SECTIONS.items():
        yield f"## {name}\n\n{format_settings_table(section, f'{name}.')}"
    yield f"## Sweeps\n\n{get_summary(SweepSettings)}\n\n{format_settings_table(SweepSettings)}"
    for category, title, prefix in (("fusion", "Fusions", "model.fusion"), ("stream", "Streams", "model.streams.NAME")):
        yield f"## {title}\n\nEach heading is a value of `{prefix}.kind`, and its settings go under `{prefix}`."
        for kind in list_kinds(category):
            component = get_component_class(category, kind)
            yield f"### {kind}\n\n{get_summary(component)}\n\n{format_settings_table(component)}"


def generate_commands_page() -> Iterator[str]:
    yield f"# Commands\n\n{GENERATED_NOTICE} `avsal COMMAND --help` prints the same."
    yield "The status is 0 if all went well, 1 if some input failed, and 2 for a mistake in the command itself."
    (subparsers,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in subparsers.choices.items():
        rows = []
        for action in parser._actions[1:]:
            value = action.metavar or "|".join(action.choices or [])
            usage = " ".join(filter(None, [", ".join(action.option_strings), value]))
            rows.append([f"`{usage}`", action.help % {"default": action.default}])
        yield f"## avsal {name}\n\n{parser.description}\n\n{format_markdown_table(['Argument', 'Meaning'], rows)}"


def describe_member(documented: object, name: str, level: str = "###") -> Iterator[str]:
    """Yield a heading, the signature without annotations, and the docstring as Markdown."""
    yield f"{level} {name}"
    if documented not in CLASSES_WITHOUT_SIGNATURE:
        signature = inspect.signature(documented)
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature.parameters.values()
            if parameter.name != "self"
        ]
        yield f"```text\n{name}{inspect.Signature(parameters)}\n```"
    for paragraph in re.split(r"\n\n(?=\S)", inspect.getdoc(documented)):
        title, _, body = paragraph.partition(":\n")
        if title == "Example":
            yield f"```pycon\n{inspect.cleandoc(chr(10) + body)}\n```"
        elif title in ("Args", "Attributes"):
            rows = [[f"`{key}`", text] for key, text in parse_docstring_section(body).items()]
            yield format_markdown_table(["Argument" if title == "Args" else "Attribute", "Meaning"], rows)
        else:
            yield re.sub(r"\n +", " ", paragraph)


def generate_api_page() -> Iterator[str]:
    yield f"# The Python API\n\n{GENERATED_NOTICE} [In Python](../api.md) is the guide to it."
    yield "In the shapes, B counts clips, T frames, C channels and N samples. H and W are a frame's, h and w a map's."
    members = {
        module.__name__: {getattr(module, name): [] for name in module.__all__} for module in (avsal_torch, training)
    }
    members["avsal_torch"][avsal_torch.Live] = ["push"]
    for module, methods_by_member in (members | CLASSES).items():
        yield f"## {module}"
        for member, methods in methods_by_member.items():
            yield from describe_member(member, member.__name__)
            for method in methods:
                yield from describe_member(getattr(member, method), f"{member.__name__}.{method}", "####")


def generate_pages() -> dict[Path, str]:
    """Return the Markdown text of each reference page, by its path."""
    generators = {"commands": generate_commands_page, "settings": generate_settings_page, "api": generate_api_page}
    return {REFERENCE_DIRECTORY / f"{name}.md": "\n\n".join(generate()) + "\n" for name, generate in generators.items()}


if __name__ == "__main__":
    REFERENCE_DIRECTORY.mkdir(exist_ok=True)
    for path, text in generate_pages().items():
        path.write_text(text, "utf-8")
