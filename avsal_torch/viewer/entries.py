"""Lazy references to one model's maps of one clip, from a result, a report or a new prediction."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from avsal_torch.errors import InputError
from avsal_torch.inference.engine import run_jobs
from avsal_torch.inference.jobs import PredictionJob, Predictor
from avsal_torch.inference.results import Result, load_result
from avsal_torch.media.inputs import Input
from avsal_torch.model import SaliencyModel
from avsal_torch.outputs.output_writer import OutputWriter
from avsal_torch.outputs.progress import JobProgressBars
from avsal_torch.outputs.stored import SUMMARY_FILE_NAME, StoredOutputs
from avsal_torch.utils.log import log
from avsal_torch.viewer.panels import Panel, ReportPanel, ResultPanel
from avsal_torch.viewer.report_index import read_summary

_INFERENCE_LOCK = threading.Lock()  # Requests arrive on several threads, but only one model runs at a time.


@dataclass
class Entry:
    """One model's maps of one clip, which are not read or computed until `load_panel` is called.

    Attributes:
        name: The stem of the outputs.
        model_label: The model's name and overrides. A directory gets one column per distinct label.
        content_hash: The hash of the input, if known.
        load_panel: Reads or predicts the maps.
    """

    name: str
    model_label: str
    content_hash: str | None
    load_panel: Callable[[], Panel]


def create_stored_entry(stored: StoredOutputs) -> Entry:
    """Create an entry for a result or report on disk."""

    def load_panel() -> Panel:
        report_path = stored.report_path
        if stored.maps_path is None:
            assert report_path is not None
            return ReportPanel(stored, report_path, None)
        result = load_result(stored.maps_path)
        model = stored.model_path or result.config.get("name")
        item = stored.find_input(result.config["input"], result.config.get("input_hash"))
        overrides = [stored.restore_paths(override) for override in result.config.get("overrides", [])]
        panel = ResultPanel(result, item, model and str(model), overrides, report_path)
        if result.streams or report_path is None or not (report_path / SUMMARY_FILE_NAME).is_file():
            return panel
        return ReportPanel(stored, report_path, panel)

    summary = read_summary(stored)
    model_label = " ".join([summary.get("model", "unreadable"), *(summary.get("overrides") or [])])
    return Entry(stored.name, model_label, _get_input_hash(stored), load_panel)


def create_prediction_entry(
    item: Input, model: SaliencyModel, writer: OutputWriter | None, content_hash: str | None
) -> Entry:
    """Create an entry that runs `model` on `item` when it is loaded, and saves the result if `writer` is given."""

    def load_panel() -> Panel:
        try:
            with _INFERENCE_LOCK:
                result = _predict_and_save(item, writer) if writer else _predict_input(item, model)
        except InputError as error:
            raise InputError(f"{item.path}: {error}") from None
        return ResultPanel(result, item, *(model.origin[:2] if model.origin else (None, [])))

    return Entry(item.name, model.origin.name if model.origin else "", content_hash, load_panel)


def try_hash_content(item: Input) -> str | None:
    """Return the content hash of `item`, or None if it is unreadable. Loading its entry then reports the cause."""
    try:
        return item.hash_content()
    except OSError:
        return None


def _get_input_hash(stored: StoredOutputs) -> str | None:
    """Return the input's content hash. A version 1 manifest uses another algorithm, so its input is rehashed."""
    if stored.manifest.format_version == 1 and (item := stored.find_input()):
        return item.hash_content()
    return stored.manifest.source.content_hash if stored.manifest.source else None


def _predict_input(item: Input, model: SaliencyModel) -> Result:
    job = PredictionJob(Predictor(model), item)
    with JobProgressBars(sys.stderr.isatty()) as bars:
        for _ in run_jobs(model, [job]):
            bars.update_job(job)
    if job.result is None:
        raise InputError(job.error)
    return job.result


def _predict_and_save(item: Input, writer: OutputWriter) -> Result:
    outcome = writer(item)
    if outcome.error:
        raise InputError(outcome.error)
    if not outcome.skipped:
        log.info("Wrote %s", outcome.written[0])
    return load_result(outcome.written[0])
