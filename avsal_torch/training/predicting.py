"""Predicting files with `Trainer.predict`, and writing their outputs."""

from collections.abc import Collection, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader

from avsal_torch.errors import InputError
from avsal_torch.inference.api import FailedResult, predict_inputs
from avsal_torch.inference.jobs import restore_order
from avsal_torch.inference.results import Result
from avsal_torch.media.inputs import Input, find_inputs
from avsal_torch.model import SaliencyModel
from avsal_torch.outputs.output_writer import OutputWriter
from avsal_torch.utils.files import AnyPath
from avsal_torch.viewer.report_index import check_index, refresh_index
from avsal_torch.viewer.writer_factory import create_output_writer

_Predictions = Generator[tuple[Input, Result | FailedResult | list[Path]], None, None]


class ClipFolder(LightningDataModule):
    """Videos and images for `Trainer.predict`, which returns one result for each.

    Args:
        paths: Files, or directories of them.
        fps: If given, each directory is read as the frames of one clip at this frame rate.
        recursive: Whether to search subdirectories too.

    Example:
        >>> len(ClipFolder("study").predict_dataloader())
        4
    """

    def __init__(self, *paths: AnyPath, fps: float | None = None, recursive: bool = False) -> None:
        super().__init__()
        self.inputs = find_inputs(paths, fps=fps, recursive=recursive)

    def predict_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.inputs, batch_size=None)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # The model moves what it needs, a window at a time.


class ResultWriter(BasePredictionWriter):
    """A callback that saves each result of a `ClipFolder`, as `avsal predict` does.

    Unlike `SaliencyModule(output=...)`, it passes the results on to other callbacks, so it skips no finished input.

    Args:
        output: The output directory.
        save: The kinds of output, as `--save` names it.

    Example:
        >>> trainer = Trainer(callbacks=[ResultWriter("out")], logger=False, enable_progress_bar=False)
        >>> trainer.predict(SaliencyModule("sr"), ClipFolder("clip.mp4"), return_predictions=False)
        >>> Path("out/clip.npz").exists()
        True
    """

    def __init__(self, output: AnyPath, save: Collection[str] = ("maps",)) -> None:
        super().__init__("batch")
        self.output, self.save = Path(output), save

    def on_predict_start(self, trainer: Trainer, module: Any) -> None:
        if module.output is not None:
            raise InputError("a module with an output directory writes its own files, so it cannot take a ResultWriter")
        self._writer = create_trainer_writer(trainer, module.model, self.output, self.save)

    def write_on_batch_end(self, trainer: Trainer, module: Any, result: Any, indices: Any, item: Any, *_: Any) -> None:
        if (outcome := self._writer(item, result)).error:
            raise InputError(f"{item.path}: {outcome.error}")

    def on_predict_end(self, trainer: Trainer, module: Any) -> None:
        refresh_index(self.output, self.save)


class PredictionPrefetcher:
    """Gives the engine all of this process's files at once, so that it batches them. Lightning asks for one at a time.

    Args:
        trainer: A trainer whose prediction is starting.
        model: The model.
        writer: If given, outputs are written, and a bad input is only logged.
    """

    def __init__(self, trainer: Trainer, model: SaliencyModel, writer: OutputWriter | None) -> None:
        self._trainer, self._model, self._writer = trainer, model, writer
        self._predictions: dict[int, _Predictions] = {}

    def get_prediction(self, item: Input, loader_index: int) -> Result | list[Path]:
        """Return the result, or the written paths, of `item`, which is the next input of that data loader."""
        if loader_index not in self._predictions:
            self.close()  # The loaders run one after another, so the previous one is finished.
            self._predictions[loader_index] = self._predict(self._list_inputs(loader_index))
        expected_item, prediction = next(self._predictions[loader_index], (None, []))
        if expected_item != item:  # The loader shuffles, so it cannot be read in advance.
            self._predictions[loader_index].close()
            ((_, prediction),) = self._predict([item])
        if isinstance(prediction, FailedResult):
            raise InputError(str(prediction))
        return prediction

    def close(self) -> None:
        """Stop decoding."""
        for predictions in self._predictions.values():
            predictions.close()

    def _list_inputs(self, loader_index: int) -> list[Input]:
        loader = _list_loaders(self._trainer)[loader_index]
        if not isinstance(getattr(loader, "dataset", None), list):  # Any other dataset may allow only one pass.
            return []
        return list(islice(loader, int(self._trainer.num_predict_batches[loader_index])))

    def _predict(self, items: list[Input]) -> _Predictions:
        if self._writer is None:
            with closing(predict_inputs(self._model, items)) as results:
                yield from zip(items, results, strict=True)
            return
        with closing(self._writer.write_all(items)) as outcomes:
            for item, outcome in zip(items, restore_order((each.index, each) for each in outcomes), strict=True):
                outcome.report()
                yield item, outcome.written


def create_trainer_writer(trainer: Trainer, model: SaliencyModel, output: Path, save: Collection[str]) -> OutputWriter:
    """Return a writer for the kinds `save` in `output`, which knows all the inputs of the starting prediction."""
    datasets = [getattr(loader, "dataset", None) for loader in _list_loaders(trainer)]
    inputs = [item for items in datasets for item in (items if isinstance(items, list) else [None])]
    if not all(isinstance(item, Input) for item in inputs):
        raise InputError("only the files of a ClipFolder can be saved under their names, not batches of tensors")
    check_index(output, save)
    return create_output_writer(model, inputs, output, save)  # type: ignore[arg-type]


def _list_loaders(trainer: Trainer) -> list[Any]:
    loaders = trainer.predict_dataloaders
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]
