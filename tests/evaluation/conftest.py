import shutil

import pandas as pd
import pytest


@pytest.fixture(scope="session")
def one_clip_directory(gaze_directory, tmp_path_factory):
    """clip0.mp4 of `gaze_directory`, with its fixations."""
    directory = tmp_path_factory.mktemp("one_clip_directory")
    shutil.copy(gaze_directory / "clip0.mp4", directory)
    fixations = pd.read_csv(gaze_directory / "fixations.csv").query("stimulus == 'clip0.mp4'")
    fixations.to_csv(directory / "fixations.csv", index=False)
    return directory
