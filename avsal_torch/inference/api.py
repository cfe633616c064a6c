"""The Python functions that predict files."""

import atexit
import os
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NoReturn
from weakref import WeakSet

from avsal_torch.errors import InputError
from avsal_torch.inference.engine import run_jobs_in_order
from avsal_torch.inference.jobs import PredictionJob, Predictor
from avsal_torch.inference.results import Result
from avsal_torch.media.inputs import Input, find_inputs
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.factory import load_model
from avsal_torch.utils.devices import resolve_device
from avsal_torch.utils.files import AnyPath
from avsal_torch.utils.log import log

_PATH_CHUNK_SIZE = 4096
_OPEN_ITERATORS: WeakSet[Generator] = WeakSet()


class FailedResult(InputError, AttributeError):
    """The error that replaces a bad file's result. Accessing a result's attribute, except `path`, raises it."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path

    def __getattr__(self, name: str) -> NoReturn:
        raise self if name in (*Result.__annotations__, "roles", "first_frame", "save") else AttributeError(name)


def predict(
    path: AnyPath,
    model: AnyPath | SaliencyModel = "default",
    *,
    overrides: Iterable[str] = (),
    audio: AnyPath | None = None,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    device: str | None = None,
    streams: bool = True,
) -> Result:
    """Predict the maps of one video, image, or directory of frames.

    Args:
        path: The file or directory.
        model: A preset, model directory or YAML file, which runs on the GPU if there is one; or a loaded model,
            which stays on its device.
        overrides: Settings for a model that is given by name, as on the command line.
        audio: An audio file that starts at the first frame.
        fps: The frame rate of a directory of frames.
        start: The timestamp of the first frame to predict, in seconds. An excerpt gets the maps of a run over the
            whole clip.
        end: The timestamp at which to stop, exclusive.
        device: Where to run instead, such as "cpu" or "cuda:1".
        streams: Whether to keep each stream's maps too.

    Returns:
        A `Result` with one map per frame.

    Example:
        >>> result = predict("clip.mp4", "paper", end=1)
        >>> result.saliency.shape, list(result.streams)
        ((25, 90, 160), ['spatial', 'face', 'temporal', 'audio'])
    """
    item = Input(Path(path), "", None if audio is None else Path(audio), fps, start, end)
    (result,) = predict_inputs(_resolve_model(model, overrides, device), [item], streams)
    if isinstance(result, FailedResult):
        raise InputError(str(result))
    return result


def predict_many(
    paths: AnyPath | Iterable[AnyPath],
    model: AnyPath | SaliencyModel = "default",
    *,
    overrides: Iterable[str] = (),
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    device: str | None = None,
    streams: bool = True,
    recursive: bool = False,
) -> Generator[Result | FailedResult, None, None]:
    """Predict many files in batches. Each gets the maps that `predict` gives it.

    The model runs ahead of the results that have been consumed, so do not modify it while iterating.

    Args:
        paths: Files. A directory stands for the files in it, or with `fps` for one clip of frames.
        model: This and the other arguments are as for `predict`.
        recursive: Whether to search subdirectories too.

    Returns:
        An iterator of results, in the order of `paths`. For a bad file it logs and yields an `InputError`.
        Both have the input's `path`.

    Example:
        >>> [result.path.name for result in predict_many(["clip.mp4", "study/clip2.mp4"], "sr")]
        ['clip.mp4', 'clip2.mp4']
    """
    paths = iter([paths] if isinstance(paths, str | os.PathLike) else paths)
    model = _resolve_model(model, overrides, device)

    def generate_results() -> Generator[Result | FailedResult, None, None]:
        # `paths` is iterated in the caller's thread, since it may not be thread-safe.
        while chunk := list(islice(paths, _PATH_CHUNK_SIZE)):
            items = [item for path in chunk for item in find_inputs([path], None, fps, start, end, recursive)]
            with closing(predict_inputs(model, items, streams)) as results:
                for result in results:
                    if isinstance(result, FailedResult):
                        log.error("%s", result)
                    yield result

    _OPEN_ITERATORS.add(iterator := generate_results())
    return iterator


@atexit.register
def _close_iterators() -> None:
    """Close the open iterators while the modules that their clean-up needs are still loaded."""
    for iterator in list(_OPEN_ITERATORS):
        with suppress(ValueError):  # Another thread is still in it.
            iterator.close()


def predict_inputs(
    model: SaliencyModel, items: Iterable[Input], streams: bool = True
) -> Generator[Result | FailedResult, None, None]:
    """Yield each input's result or error, in order, and log its notes. `streams` is as in `predict`."""
    predictor = Predictor(model, streams)
    with closing(run_jobs_in_order(model, (PredictionJob(predictor, item) for item in items))) as jobs:
        for job in jobs:
            for note in job.result.notes if job.result else []:
                log.warning("%s: %s", job.item.path, note)
            yield (
                job.result
                if job.result and not job.error
                else FailedResult(f"{job.item.path}: {job.error}", job.item.path)
            )


def _resolve_model(model: AnyPath | SaliencyModel, overrides: Iterable[str], device: str | None) -> SaliencyModel:
    if not isinstance(model, SaliencyModel):
        return load_model(os.fspath(model), overrides, device or "auto")
    if overrides:
        raise InputError("overrides apply to a model given by name; pass them to load_model")
    return model.to(resolve_device(device)) if device else model
