import shutil

import pytest
from playwright.sync_api import sync_playwright

from avsal_torch.cli import main
from tests.viewer.helpers import SPECIAL_CHARACTER_NAME, require_executable


@pytest.fixture(scope="session")
def browser():
    chromium = require_executable("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    page, violations = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("pageerror", violations.append)
    page.on("dialog", violations.append)
    local_prefixes = ("file:", "data:", "http://127.0.0.1")
    page.on("request", lambda request: request.url.startswith(local_prefixes) or violations.append(request.url))
    yield page
    page.close()
    assert violations == []


@pytest.fixture(scope="session")
def project_directory(gaze_directory, tmp_path_factory):
    """A `study` of two clips, with stream maps and reports in `mms`, and map videos in `sr`."""
    root = tmp_path_factory.mktemp("project")
    (study := root / "study").mkdir()
    shutil.copy(gaze_directory / "clip0.mp4", study / f"{SPECIAL_CHARACTER_NAME}.mp4")
    shutil.copy(gaze_directory / "clip1.mp4", study)
    header, *lines = (gaze_directory / "fixations.csv").read_text().splitlines()
    quoted_name = '"{}.mp4"'.format(SPECIAL_CHARACTER_NAME.replace('"', '""'))
    rows = [line.replace("clip0.mp4", quoted_name) for line in lines if line.startswith(("clip0", "clip1"))]
    (study / "fixations.csv").write_text("\n".join([header, *rows]))
    arguments_by_model = {"mms": ["--save=streams,report", "--set=model.fusion.tau_a=0.3"], "sr": ["--save=video"]}
    for model, arguments in arguments_by_model.items():
        assert main(["predict", str(study), "-o", str(root / model), "--model", model, *arguments]) == 0
    return root
