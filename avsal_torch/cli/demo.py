"""`avsal demo`: a prediction on a generated clip."""

import filecmp
import shutil
import tempfile
from pathlib import Path

from avsal_torch.inference.results import load_result
from avsal_torch.media.inputs import Input
from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene
from avsal_torch.model import SaliencyModel
from avsal_torch.utils.files import check_writable, generate_numbered_paths, write_atomically
from avsal_torch.utils.log import log
from avsal_torch.viewer.writer_factory import create_output_writer


def run_demo(model: SaliencyModel, directory: Path) -> int:
    """Generate a clip in `directory`, predict it, log where the maps are, and return the number of failures."""
    clip = _write_demo_clip(check_writable(directory))
    log.info("Generated %s: two discs move alike, and only the left one makes the sound.", clip)
    item = Input(clip, clip.stem)
    outcome = create_output_writer(model, [item], directory, ["maps", "streams", "overlay", "panels", "report"])(item)
    if not outcome.report():
        return 1
    result = load_result(outcome.written[0])
    for name, maps in (("audio", result.streams.get("audio")), ("final", result.saliency)):
        if maps is not None and maps.any():
            fraction = maps[..., : maps.shape[-1] // 2].sum() / maps.sum()
            log.info("%.0f%% of the %s map lies on the side of the sounding disc.", 100 * fraction, name)
    return 0


def _write_demo_clip(directory: Path) -> Path:
    """The clip is an input, so it never replaces a file: it takes a name that is free or has the same content."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_scene(
            generated := Path(temporary_directory, "two_discs.mp4"), generate_two_discs(seconds=8, shape=(270, 480))
        )
        names = generate_numbered_paths(directory / generated.name)
        clip = next(path for path in names if not path.exists() or filecmp.cmp(path, generated, shallow=False))
        if not clip.exists():
            with write_atomically(clip) as temporary_path:
                shutil.copyfile(generated, temporary_path)
    return clip
