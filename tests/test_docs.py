"""The manual's `sh` and `python` examples run. Those marked `bash` need a network, a device or a cluster."""

import doctest
import importlib
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer

import avsal_torch
from avsal_torch.training import GazeData, SaliencyModule
from recipes import write_reference
from tests.synthetic_gaze import write_smi_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def write_example_files(page):
    """Write each YAML or CSV example that follows "`PATH`:" to that path."""
    for name, text in re.findall(r"`([\w/]+\.\w+)`:\n\n```(?:yaml|csv)\n(.*?)```", page.read_text("utf-8"), re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def find_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def run_commands(page, avsal):
    write_example_files(page)
    for line in "".join(find_examples(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        short_run = ["train.epochs=1", "train.steps=2"] * (arguments[0] == "train")
        assert (program, *avsal(*arguments, *short_run)[::2]) == ("avsal", 0, []), line


def run_python(page):
    write_example_files(page)
    exec("\n".join(find_examples(page, "python")), names := {"__name__": __name__})
    return names


def list_pages_with(language, *excluded_names):
    return [
        page for page in PAGES if find_examples(page, language) and page.name not in ("statistics.md", *excluded_names)
    ]


@pytest.mark.parametrize("page", list_pages_with("sh"), ids=lambda page: page.name)
def test_shell_examples_succeed_without_notes(page, workspace, avsal):
    run_commands(page, avsal)


# The export tests run export.md's examples, without this package.
@pytest.mark.parametrize("page", list_pages_with("python", "export.md"), ids=lambda page: page.name)
def test_python_examples_run(page, workspace):
    run_python(page)


def test_statistics_tutorial_finds_the_group_effect(workspace, avsal):
    write_smi_study(workspace / "lab")
    run_commands(ROOT / "docs" / "statistics.md", avsal)
    fit = run_python(ROOT / "docs" / "statistics.md")["fit"]
    assert fit.params["group[T.patient]"] < 0 and fit.pvalues["group[T.patient]"] < 0.01


def test_docstring_examples_pass(workspace):
    shared_globals = {"avsal_torch": avsal_torch, "torch": torch, "Trainer": Trainer}
    shared_globals |= {"GazeData": GazeData, "SaliencyModule": SaliencyModule}
    names = [info.name for info in pkgutil.walk_packages(avsal_torch.__path__, "avsal_torch.")]
    results = []
    for module in [importlib.import_module(name) for name in names if not name.endswith("__main__")]:
        shutil.rmtree("out", ignore_errors=True)
        results.append(doctest.testmod(module, extraglobs=shared_globals))
    assert sum(result.failed for result in results) == 0 and sum(result.attempted for result in results) > 60


def test_generated_reference_is_up_to_date():
    """Generating it also fails if a setting has no description."""
    stale = [path.name for path, text in write_reference.generate_pages().items() if path.read_text("utf-8") != text]
    assert stale == [], "run python -m recipes.write_reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
