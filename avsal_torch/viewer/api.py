"""Entry point of `avsal view`: serves the viewer for inputs and stored results."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from avsal_torch.errors import InputError
from avsal_torch.inference.results import read_header
from avsal_torch.media.file_discovery import MEDIA_SUFFIXES, list_files
from avsal_torch.media.inputs import find_inputs
from avsal_torch.model import SaliencyModel
from avsal_torch.outputs.output_writer import OutputWriter
from avsal_torch.outputs.stored import StoredOutputs, is_stored_output, list_stored_outputs
from avsal_torch.utils.files import make_missing_path_error
from avsal_torch.viewer.clip_handler import ClipHandler
from avsal_torch.viewer.entries import Entry, create_prediction_entry, create_stored_entry, try_hash_content
from avsal_torch.viewer.media_source import ViewOptions
from avsal_torch.viewer.server import Handler, run_server
from avsal_torch.viewer.study_handler import StudyHandler, group_entries_by_clip


@dataclass
class PredictionOptions:
    """Options for predicting the inputs that have no stored result.

    Attributes:
        load_models: Loads the models. It is called only if there are such inputs.
        given_flags: The flags on the command line that require a prediction, such as "--model".
        fps: If set, a directory of images is read as one clip at this frame rate.
        output_directory: If set, the directory in which the results are saved.
    """

    load_models: Callable[[], list[SaliencyModel]]
    given_flags: list[str] = field(default_factory=list)
    fps: float | None = None
    output_directory: Path | None = None


@contextmanager
def serve_viewer(
    paths: Sequence[Path],
    prediction_options: PredictionOptions,
    view_options: ViewOptions | None = None,
    port: int = 0,
) -> Iterator[str]:
    """Serve the viewer on the loopback interface until the context exits.

    Args:
        paths: Results, reports, inputs, or directories of them.
        prediction_options: Options for the inputs that have no stored result.
        view_options: The time range, audio and gaze to display.
        port: The TCP port, or 0 for any free one.

    Yields:
        The URL of the clip page if there is one clip, else of the study page.
    """
    view_options = view_options or ViewOptions()
    clips = group_entries_by_clip(_collect_columns(paths, prediction_options, view_options))
    if view_options.audio and len(clips) > 1:
        raise InputError(f"--audio requires exactly one clip, got {len(clips)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        title = ", ".join(path.resolve().name for path in paths)
        handler: Handler = StudyHandler(title, clips, view_options, Path(temporary_directory))
        if len(clips) == 1:  # Load it now, so that errors and progress appear in the terminal.
            handler = clip_handler = ClipHandler(clips[0], view_options, Path(temporary_directory))
            _, media_source = clip_handler.load_panels()
            media_source.prepare_media_file()
        with run_server(handler, port) as url:
            yield url


def _collect_columns(
    paths: Sequence[Path], options: PredictionOptions, view_options: ViewOptions
) -> dict[str, list[Entry]]:
    """Return entries by column label: one column per model in each result directory, and one per model to run."""
    by_directory: dict[Path, dict[str, StoredOutputs]] = defaultdict(dict)
    input_paths = []
    for path in dict.fromkeys(paths):
        found = _find_stored_outputs(path)
        if _contains_inputs(path):  # Results in the subdirectories of an input directory are ignored.
            found = [stored for stored in found if stored.directory == path]
        if found:
            by_directory[path.parent if is_stored_output(path) else path] |= {stored.name: stored for stored in found}
        if not found or (options.given_flags and _contains_inputs(path)):
            input_paths.append(path)
    columns: dict[str, list[Entry]] = defaultdict(list)
    for directory, by_name in by_directory.items():
        entries = list(map(create_stored_entry, by_name.values()))
        has_several_models = len({entry.model_label for entry in entries}) > 1
        for entry in entries:
            columns[f"{directory}: {entry.model_label}" if has_several_models else str(directory)].append(entry)
    if not input_paths:
        for flag in options.given_flags:
            raise InputError(f"{flag} does not apply to stored results; pass the input clips too, or omit it")
        return columns
    items = find_inputs(
        input_paths, view_options.audio, options.fps, view_options.start, view_options.end, recursive=True
    )
    output = options.output_directory
    # Hashing reads each input in full, and is needed only to match inputs with stored results.
    hashes = [try_hash_content(item) if columns else None for item in items]
    for model in options.load_models():
        # Viewing must never replace a result that was stored with other settings.
        writer = OutputWriter(model, items, output, ["maps", "streams"], replace=False) if output else None
        label = model.origin.name if model.origin else ""
        columns[f"{label}, new prediction" if label in columns else label] = [
            create_prediction_entry(item, model, writer, content_hash)
            for item, content_hash in zip(items, hashes, strict=True)
        ]
    return columns


def _find_stored_outputs(path: Path) -> list[StoredOutputs]:
    if not path.exists():
        raise InputError(f"{path}: {make_missing_path_error(path)}")
    if path.suffix == ".npz":
        read_header(path)  # Raises a specific error if the file is not a result.
    if is_stored_output(path):
        return [StoredOutputs.from_path(path)]
    return list(list_stored_outputs(path)) if path.is_dir() else []


def _contains_inputs(path: Path) -> bool:
    return path.is_dir() and not is_stored_output(path) and bool(list_files(path, MEDIA_SUFFIXES))
