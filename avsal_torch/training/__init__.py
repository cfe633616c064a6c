"""Training, validation, testing and prediction with PyTorch Lightning."""

from avsal_torch.training.datamodule import GazeData
from avsal_torch.training.module import SaliencyModule
from avsal_torch.training.predicting import ClipFolder, ResultWriter

__all__ = ["ClipFolder", "GazeData", "ResultWriter", "SaliencyModule"]
