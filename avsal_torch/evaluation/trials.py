"""Preparing stimuli for scoring or training: extracting their features and aligning their gaze to their frames."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from avsal_torch.errors import InputError
from avsal_torch.gaze.stimulus import Gaze, Stimulus
from avsal_torch.gaze.validation import validate_pooled_gaze
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.inference.timeline import FrameTimes
from avsal_torch.model import SaliencyModel
from avsal_torch.utils.log import log

_DROPPED_WARNING_FRACTION = 0.25  # A stimulus that loses more of its fixations gets a warning.


@dataclass
class Trial:
    """A stimulus and the gaze that is aligned to its frames."""

    stimulus: Stimulus
    gaze: Gaze


def prepare_trials(stimuli: Sequence[Stimulus], model: SaliencyModel, cache: FeatureCache) -> tuple[list[Trial], int]:
    """Extract the features of each stimulus, and read its gaze.

    Args:
        stimuli: The stimuli of a data set. Those that are unreadable or have no fixations are logged and skipped.
        model: The model whose features are extracted.
        cache: The cache that stores the features.

    Returns:
        The trials, and the number of unreadable stimuli.

    Raises:
        InputError: If any gaze does not fit its stimulus, or no trial remains.
    """
    return align_gaze(stimuli, cache.get_many(model, [stimulus.input for stimulus in stimuli]), "extracting features")


def align_gaze(
    stimuli: Sequence[Stimulus], timings: Iterable[FrameTimes | InputError], label: str = "reading gaze"
) -> tuple[list[Trial], int]:
    """Do the work of `prepare_trials`, given each stimulus's frame times or error. `label` names the progress bar."""
    trials, status_counts, unreadable_count = [], Counter[str](), 0
    for stimulus, timing in zip(show_progress(stimuli, label), timings, strict=True):
        if isinstance(timing, InputError):
            log.error("%s: %s", stimulus.input.path, timing)
            unreadable_count += 1
            continue
        for warning in timing.notes:
            log.warning("%s: %s", stimulus.name, warning)
        try:
            gaze = stimulus.read_gaze(timing.times, timing.shape)
        except InputError as error:
            raise InputError(f"{stimulus.name}: {error}") from None
        status_counts += gaze.status_counts
        if len(gaze.frame):
            _warn_about_dropped_fixations(stimulus.name, gaze.status_counts)
            trials.append(Trial(stimulus, gaze))
        else:
            log.warning("%s has no fixations and is left out", stimulus.name)
    if not trials:
        raise InputError("no stimulus could be scored")
    if message := validate_studies(trials):
        raise InputError(message)
    reasons = _format_drop_reasons(status_counts) or "none"
    log.info("%d stimuli, %d fixations; dropped: %s", len(trials), status_counts["used"], reasons)
    return trials, unreadable_count


def validate_studies(trials: Sequence[Trial]) -> str:
    """Run the checks that need the pooled gaze of a whole study.

    Args:
        trials: Trials of one or more studies.

    Returns:
        The first error message, or "" if all checks pass.
    """
    gaze_by_study = defaultdict(list)
    for trial in trials:
        gaze_by_study[trial.stimulus.study].append(trial.gaze)
    messages = (
        validate_pooled_gaze(gazes, study.settings)
        for study, gazes in gaze_by_study.items()
        if study and study.has_unspecified_coordinates
    )
    return next(filter(None, messages), "")


def show_progress(items: Sequence, label: str) -> Iterator:
    """Iterate with a progress bar, which is displayed only on a terminal.

    Args:
        items: One item per stimulus.
        label: Text in front of the bar.

    Returns:
        An iterator over `items`.
    """
    return iter(tqdm(items, label, unit="stimulus", leave=False, disable=None))


def _warn_about_dropped_fixations(stimulus_name: str, status_counts: Counter[str]) -> None:
    total_count = status_counts.total()
    dropped_count = total_count - status_counts["used"]
    if dropped_count > _DROPPED_WARNING_FRACTION * total_count:
        reasons = _format_drop_reasons(status_counts)
        log.warning("%s: %d of %d fixations dropped: %s", stimulus_name, dropped_count, total_count, reasons)


def _format_drop_reasons(status_counts: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in status_counts.items() if count and status != "used")
