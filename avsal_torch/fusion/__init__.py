"""Modules that combine the streams' maps into one saliency map per frame."""

from avsal_torch.fusion.base import Fusion

__all__ = ["Fusion"]
