"""The entry point of `avsal check`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from avsal_torch.diagnostics.correction_search import MAP_LONG_SIDE, Correction, find_corrections, sample_gaze
from avsal_torch.diagnostics.loaded_gaze import load_all_gaze
from avsal_torch.diagnostics.report import render_report
from avsal_torch.evaluation.trials import validate_studies
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.gaze.stimulus import hash_dataset
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.presets.composition import ConfigRequest
from avsal_torch.presets.factory import load_model
from avsal_torch.utils.log import log
from avsal_torch.utils.output_manifest import Manifest, SourceInfo
from avsal_torch.utils.output_set import OutputSet

_REPORT_NAME = "check.html"
_MAX_REPORTED_ERRORS = 5  # When hundreds of stimuli fail, the cause is usually the same.


def check_dataset(data: Path, output_directory: Path, overrides: Sequence[str] = (), device: str = "auto") -> list[str]:
    """Validate a data set's gaze, search for corrections, and write the report check.html.

    Args:
        data: The data set's directory, or a gaze table in it.
        output_directory: The directory for the report.
        overrides: `KEY=VALUE` overrides of `gaze.*` and `cache.*` settings.
        device: The device for the model that scores the corrections.

    Returns:
        One message per validation error or suggested correction. It is empty if the gaze passes.
    """
    outputs = OutputSet(output_directory, "check", [_REPORT_NAME])
    outputs.check()
    config = ConfigRequest(None, overrides, data).compose(["gaze", "cache"])
    stimuli = open_dataset(data, config["gaze"])
    study = stimuli[0].study
    assert study is not None
    loaded_gazes, errors = load_all_gaze(stimuli)
    findings = _summarize_errors(errors) or list(filter(None, [validate_studies(loaded_gazes)]))

    model = load_model("default", ["model.streams.audio=null", f"model.size={MAP_LONG_SIDE}"], device)
    subsets = sample_gaze(loaded_gazes, study.settings, model, FeatureCache(**config["cache"]))
    corrections, shift_gains = find_corrections(subsets, study.settings)
    findings += map(_format_correction, corrections)
    success_message = "All the gaze fits its stimuli."
    if subsets:
        searched = "Flipped or swapped axes, other screens and scales" + ", and time shifts" * bool(len(shift_gains))
        success_message += f" {searched} fit no better, on a sample of {len(subsets)}."
    elif stimuli[0].gaze_table is not None:
        success_message += " There are too few fixations to test other axes, scales or time shifts."
    with outputs.stage(Manifest(SourceInfo(hash_dataset(stimuli)))) as staging_directory:
        html = render_report(data.resolve().name, study, loaded_gazes, findings, success_message, shift_gains)
        (staging_directory / _REPORT_NAME).write_text(html, "utf-8", "replace")

    formats = " and ".join(dict.fromkeys(file.format for file in study.files)) or "a public data set"
    fixation_count = sum(loaded.gaze.status_counts["used"] for loaded in loaded_gazes)
    log.info("Read as %s: %d stimuli, %d fixations", formats, len(loaded_gazes), fixation_count)
    for finding in findings:
        log.warning("%s", finding)
    log.info("%sSee %s", "" if findings else f"{success_message}\n", output_directory / _REPORT_NAME)
    return findings


def _summarize_errors(errors: dict[str, str]) -> list[str]:
    """Return one line per distinct message in `errors`, which is keyed by stimulus name."""
    names_by_message = defaultdict(list)
    for name, message in errors.items():
        names_by_message[message].append(name)
    lines = [
        f"{first} and {len(others)} more: {message}" if others else f"{first}: {message}"
        for message, (first, *others) in names_by_message.items()
    ]
    if len(lines) > _MAX_REPORTED_ERRORS:
        return [*lines[:_MAX_REPORTED_ERRORS], f"{len(lines) - _MAX_REPORTED_ERRORS} more stimuli failed validation"]
    return lines


def _format_correction(correction: Correction) -> str:
    def format_value(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    flags = " ".join(f"--set gaze.{name}={format_value(value)}" for name, value in correction.changes.items())
    return f"{correction.description}: the fit improves by {correction.gain:.2f} bits per fixation with {flags}"
