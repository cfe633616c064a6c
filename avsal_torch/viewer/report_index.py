"""The static index page that lists every result in an output directory."""

from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

from avsal_torch.errors import InputError
from avsal_torch.inference.results import read_header
from avsal_torch.outputs.kinds import OUTPUT_SUFFIXES
from avsal_torch.outputs.stored import SUMMARY_FILE_NAME, StoredOutputs, list_stored_outputs
from avsal_torch.utils.files import read_json
from avsal_torch.utils.log import log
from avsal_torch.utils.output_set import OutputSet
from avsal_torch.utils.signatures import has_signature
from avsal_torch.viewer.pages import render_page
from avsal_torch.viewer.summaries import build_summary

INDEX_FILE_NAME = "index.html"
THUMBNAIL_FILE_NAME = "thumbnail.jpg"  # in a report directory


def check_index(directory: Path, save: Collection[str]) -> None:
    """Raise `InputError` if writing the index would overwrite an unmanaged file.

    Args:
        directory: The output directory.
        save: The requested output kinds. Only "report" creates an index.
    """
    if "report" in save:
        _create_index_output_set(directory).check()


def refresh_index(directory: Path, save: Collection[str]) -> None:
    """Create or update the index, or remove it if no report remains.

    Args:
        directory: The output directory.
        save: The output kinds that were just written. Only "report" creates an index.
    """
    path, outputs = directory / INDEX_FILE_NAME, _create_index_output_set(directory)
    if "report" not in save and not (has_signature(path) and outputs.read_manifest()):
        return
    with outputs.lock():
        rows = list(map(_build_row, list_stored_outputs(directory)))
        page = render_page("study", {"name": directory.resolve().name, "columns": [""], "clips": rows}).encode()
        has_reports, is_current = any(row["link"] for row in rows), path.is_file() and path.read_bytes() == page
        if not (has_reports and is_current):
            with outputs.stage() as staging:
                if has_reports:
                    (staging / INDEX_FILE_NAME).write_bytes(page)
    if has_reports:
        log.info("%s lists the results%s", path, " (up to date)" if is_current else "")


def read_summary(stored: StoredOutputs) -> dict[str, Any]:
    """Return the report's summary, or else one without scores from the result. On failure, its only key is "error"."""
    try:
        if stored.report_path and (stored.report_path / SUMMARY_FILE_NAME).is_file():
            return read_json(stored.report_path / SUMMARY_FILE_NAME)
        assert stored.maps_path is not None
        timestamps, config = read_header(stored.maps_path)
        return build_summary(config, timestamps)
    except (InputError, OSError) as error:
        return {"error": str(error)}


def _create_index_output_set(directory: Path) -> OutputSet:
    return OutputSet(directory, "index", [INDEX_FILE_NAME])


def _build_row(stored: StoredOutputs) -> dict[str, Any]:
    report_url = "./" + quote(stored.name + OUTPUT_SUFFIXES["report"], errors="surrogateescape")
    summary = read_summary(stored)
    if stored.report_path and (stored.report_path / THUMBNAIL_FILE_NAME).is_file():
        summary["thumbnail"] = f"{report_url}/{THUMBNAIL_FILE_NAME}"
    link = stored.report_path and f"{report_url}/{INDEX_FILE_NAME}"
    return {"name": stored.name, "link": link, "summaries": [summary]}
