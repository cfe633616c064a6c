"""The streams. Each is a module that computes a saliency map from one cue."""

from avsal_torch.features.state import State
from avsal_torch.features.window import Window
from avsal_torch.streams.base import Reach, Stream

__all__ = ["Reach", "State", "Stream", "Window"]
