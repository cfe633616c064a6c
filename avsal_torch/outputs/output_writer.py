"""Predicting inputs, and writing the requested outputs that are not up to date."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch
from tqdm import tqdm

from avsal_torch import __version__
from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.inference.cache_keys import compute_user_code_key
from avsal_torch.inference.engine import run_jobs
from avsal_torch.inference.jobs import INPUT_ERRORS, PredictionJob, Predictor, describe_error
from avsal_torch.inference.results import Result, load_result
from avsal_torch.inference.tracks import find_face_stream
from avsal_torch.inference.window_reader import WindowReader
from avsal_torch.media.inputs import Input
from avsal_torch.media.source import Source
from avsal_torch.model import SaliencyModel
from avsal_torch.outputs.kinds import KINDS_NEEDING_STREAMS, OUTPUT_SUFFIXES
from avsal_torch.outputs.locations import OutputLocation, OutputLocator
from avsal_torch.outputs.plan import Plan
from avsal_torch.outputs.progress import JobProgressBars, create_progress_bar
from avsal_torch.outputs.stored import describe_arguments
from avsal_torch.utils.files import check_writable, remove_path
from avsal_torch.utils.hashing import hash_values, hash_weights
from avsal_torch.utils.log import log
from avsal_torch.utils.memory_budget import MemoryBudget
from avsal_torch.utils.output_manifest import Manifest, SourceInfo
from avsal_torch.utils.threads import create_thread_pool

_CORES_PER_WRITER_THREAD = 2
# A batch of images ends at once, so this many may wait for a writer thread. Clips never queue: they cost more to lose.
_MAX_QUEUED_IMAGES = 8


@dataclass
class Outcome:
    """What happened to one input."""

    input: Path
    written: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str = ""
    skipped: bool = False
    index: int = 0  # the input's position among the inputs

    def report(self) -> bool:
        """Log it, and return whether it succeeded."""
        for note in self.notes:
            log.warning("%s: %s", self.input, note)
        if self.error:
            log.error("%s: %s", self.input, self.error)
        else:
            paths = [path / "index.html" if path.suffix == ".report" else path for path in self.written]
            log.info("%s -> %s%s", self.input, ", ".join(map(str, paths)), self.skipped * " (up to date)")
        return not self.error


class Reports(Protocol):
    """What writes the output kind "report". The viewer implements it."""

    def write(self, directory: Path, source: Source, result: Result, advance: Callable[[int], object], /) -> None:
        """Write the report of `result`, and call `advance` with the number of frames that are newly done."""

    def hash_gaze_files(self, path: Path) -> str:
        """Return a hash of the gaze files that the report of the input at `path` depends on."""


class _OutputJob(PredictionJob):
    """A prediction that runs only if some output needs it."""

    def __init__(self, writer: "OutputWriter", item: Input) -> None:
        super().__init__(writer.predictor, item)
        self._writer = writer

    def open_reader(self, budget: MemoryBudget) -> WindowReader | None:
        reader = super().open_reader(budget)
        assert self.source is not None
        self.identity = SourceInfo(self.content_hash, self.item.hash_selection())
        with self._writer.plan_outputs(self.item, self.source, self.identity) as plan:
            self.location = plan.location
            return reader if plan.needs_model else None


class OutputWriter:
    """Predicts inputs and writes their outputs. Outputs that are up to date stay, and only the rest are written.

    Args:
        model: The model.
        inputs: All of the command's inputs, none of which may be overwritten.
        directory: The output directory.
        save: The kinds of output, as `--save` names them.
        replace: Whether to supersede an input's outputs from other settings. If not, the new ones get another stem.
        reports: Required if `save` has "report".
    """

    def __init__(
        self,
        model: SaliencyModel,
        inputs: Sequence[Input],
        directory: Path,
        save: Collection[str],
        replace: bool = True,
        reports: Reports | None = None,
    ) -> None:
        self.save = set(save.split(",") if isinstance(save, str) else save)
        for kind in self.save - set(OUTPUT_SUFFIXES):
            raise make_unknown_name_error("output", kind, OUTPUT_SUFFIXES)
        if "tracks" in self.save and not find_face_stream(model):
            raise InputError("--save tracks needs a model with a stream for faces, such as default or paper")
        self.predictor = Predictor(model, bool(self.save & KINDS_NEEDING_STREAMS), check_writable(directory))
        self.show_progress, self._replace, self._reports = sys.stderr.isatty(), replace, reports
        # The streams' state includes what was read from files that their settings only name, such as directions.
        state, code = hash_weights(model.streams.state_dict()), compute_user_code_key(model.modules())
        self._job = hash_values([self.predictor.provenance[key] for key in ("model", "weights")], state, code)
        self._locator = OutputLocator(directory, inputs)
        self._stopping = threading.Event()

    def write_all(self, inputs: Iterable[Input]) -> Generator[Outcome, None, None]:
        """Yield each input's outcome as soon as it has one. The model goes on while outputs are written."""
        thread_count = max(1, torch.get_num_threads() // _CORES_PER_WRITER_THREAD)
        pending: deque[Future[Outcome]] = deque()
        jobs = run_jobs(self.predictor.model, (_OutputJob(self, item) for item in inputs))
        self._stopping.clear()
        with create_thread_pool(thread_count) as pool, closing(jobs), JobProgressBars(self.show_progress) as bars:
            try:
                for job in jobs:
                    bars.update_job(job)
                    if job.is_done:
                        pending.append(pool.submit(self._finish, job))
                    is_image = job.source is not None and job.source.is_image
                    while pending and (
                        pending[0].done() or len(pending) > thread_count + _MAX_QUEUED_IMAGES * is_image
                    ):
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                self._stopping.set()
                wait(pending)  # Maps that have been computed are still saved; only their visualizations are cancelled.

    def __call__(self, item: Input, result: Result | None = None) -> Outcome:
        """Write the outputs of one input, from its `result` if that is given, and return the outcome."""
        if result is None:
            (outcome,) = self.write_all([item])
            return outcome
        try:
            identity = SourceInfo(item.hash_content(), item.hash_selection())
            return self._update_outputs(item, item.open(), identity, result)
        except INPUT_ERRORS as error:
            return Outcome(item.path, error=describe_error(error))

    @contextmanager
    def plan_outputs(
        self, item: Input, source: Source, identity: SourceInfo, preferred: OutputLocation | None = None
    ) -> Iterator[Plan]:
        """Lock the location of the outputs of `item`, and yield what has to be written there.

        Args:
            item: The input.
            source: The same, opened.
            identity: Its hashes from before it was read.
            preferred: The location that an earlier call chose.
        """
        revisions = dict.fromkeys(OUTPUT_SUFFIXES, __version__)
        if self._reports:
            revisions["report"] += self._reports.hash_gaze_files(item.path)
        for location in filter(
            None, chain([preferred or self._locator.find_location(item)], self._locator.list_candidates(item))
        ):
            info = SourceInfo.from_path(item.path, location.directory, identity.content_hash, identity.selection)
            arguments = describe_arguments(item, self.predictor.origin, location.directory)
            manifest = Manifest(info, self._job, {"arguments": arguments})
            with location.lock():
                if self._is_available(item, location, manifest):
                    yield Plan(location, manifest, self.save, source.is_image, revisions)
                    return

    def _is_available(self, item: Input, location: OutputLocation, new: Manifest) -> bool:
        if not location.is_occupied():
            return True
        if (old := location.read_manifest()) is None:
            return self._replace  # `OutputSet` then decides for each file.
        is_same_job = old.job == new.job and old.has_same_input(new)
        return (self._replace or is_same_job) and bool(self._locator.match_input(item, location))

    def _finish(self, job: _OutputJob) -> Outcome:
        outcome = Outcome(job.item.path, error=job.error)
        if job.source is not None and not job.error:
            try:
                outcome = self._update_outputs(job.item, job.source, job.identity, job.result, job.location)
            except INPUT_ERRORS as error:
                outcome.error = describe_error(error)
        outcome.index = job.index
        return outcome

    def _update_outputs(
        self,
        item: Input,
        source: Source,
        identity: SourceInfo,
        result: Result | None,
        preferred: OutputLocation | None = None,
    ) -> Outcome:
        with self.plan_outputs(item, source, identity, preferred) as plan:
            if result is None and plan.needs_model:
                raise InputError("another command changed its outputs meanwhile; run this one again")
            plan.location.clean_up()  # A killed command may have committed these outputs without archiving the old.
            if plan.missing or not plan.is_manifest_current:
                self._locator.register_alias(item, identity.content_hash, plan.location)
            if plan.missing:
                self._write(plan, source, result or load_result(plan.maps_path))
            elif not plan.is_manifest_current:
                plan.location.update_manifest(plan.manifest)
            return Outcome(source.path, plan.paths, plan.manifest.details.get("notes", []), skipped=not plan.missing)

    def _write(self, plan: Plan, source: Source, result: Result) -> None:
        location, details, names, failure = plan.location, plan.manifest.details, plan.missing, None
        with location.stage(plan.manifest, plan.kept, plan.archived) as staging:
            if "maps" in names:
                assert plan.manifest.source is not None
                result.config["job"] = hash_values(
                    self._job, plan.manifest.source.content_hash, plan.manifest.source.selection
                )
                details["streams"] = "streams" in self.save
                result.save(staging / names["maps"], streams="streams" in self.save)
            for kind in [kind for kind in names if kind != "maps"]:
                hidden = source.is_image or not self.show_progress
                try:
                    with create_progress_bar(f"{location.stem} ({kind})", len(result.time), hidden) as bar:
                        self._get_write_function(kind)(
                            staging / names[kind], source, result, partial(self._advance, bar)
                        )
                except (InputError, OSError, KeyboardInterrupt) as error:
                    # The maps cost the most, so they stay, unless they would displace an earlier, complete set.
                    if "maps" not in names or location.is_occupied():
                        raise
                    remove_path(staging / names[kind])
                    failure = error
                    break
            details["notes"] = list(dict.fromkeys([*result.notes, *source.warnings]))
        if failure:
            raise failure

    def _get_write_function(self, kind: str) -> Callable[..., None]:
        from avsal_torch.outputs.writers import WRITERS  # Importing matplotlib takes as long as a short clip.

        return self._reports.write if kind == "report" and self._reports else WRITERS[kind]

    def _advance(self, bar: tqdm, frames: int) -> None:
        if self._stopping.is_set():  # Ctrl-C reaches only the main thread.
            raise KeyboardInterrupt
        bar.update(frames)
