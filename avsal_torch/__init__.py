"""Predicts where people look in a video with sound."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.6.0"

if TYPE_CHECKING:
    from avsal_torch.errors import InputError as InputError
    from avsal_torch.evaluation.api import evaluate as evaluate
    from avsal_torch.evaluation.gaze_dataset import read_gaze as read_gaze
    from avsal_torch.hardware.api import export as export
    from avsal_torch.inference.api import predict as predict
    from avsal_torch.inference.api import predict_many as predict_many
    from avsal_torch.inference.live import Live as Live
    from avsal_torch.inference.results import load_result as load_result
    from avsal_torch.media.clip import read_clip as read_clip
    from avsal_torch.metrics.aggregation import AUC as AUC
    from avsal_torch.metrics.aggregation import CC as CC
    from avsal_torch.metrics.aggregation import KL as KL
    from avsal_torch.metrics.aggregation import NSS as NSS
    from avsal_torch.metrics.aggregation import SIM as SIM
    from avsal_torch.metrics.aggregation import AUCBorji as AUCBorji
    from avsal_torch.metrics.aggregation import AUCJudd as AUCJudd
    from avsal_torch.metrics.aggregation import InformationGain as InformationGain
    from avsal_torch.metrics.aggregation import ShuffledAUC as ShuffledAUC
    from avsal_torch.ops.peaks import attention_points as attention_points
    from avsal_torch.presets.factory import load_model as load_model
    from avsal_torch.presets.registry import register as register
    from avsal_torch.presets.serialization import save_model as save_model
    from avsal_torch.training.api import train as train

# Each name is imported on first use, so that `avsal --help` needs no torch and tensor code needs no PyAV.
_NAMES_BY_MODULE = {
    "inference.api": ("predict", "predict_many"),
    "inference.results": ("load_result",),
    "inference.live": ("Live",),
    "presets.factory": ("load_model",),
    "presets.serialization": ("save_model",),
    "presets.registry": ("register",),
    "media.clip": ("read_clip",),
    "ops.peaks": ("attention_points",),
    "evaluation.gaze_dataset": ("read_gaze",),
    "evaluation.api": ("evaluate",),
    "training.api": ("train",),
    "hardware.api": ("export",),
    "errors": ("InputError",),
    "metrics.aggregation": ("NSS", "AUC", "AUCJudd", "AUCBorji", "ShuffledAUC", "CC", "SIM", "KL", "InformationGain"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
