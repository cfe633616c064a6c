"""The torchmetrics classes, under the import path that the manual of 0.5.0 gives."""

from avsal_torch.metrics.aggregation import (
    AUC,
    CC,
    KL,
    NSS,
    SIM,
    AUCBorji,
    AUCJudd,
    InformationGain,
    SaliencyMetric,
    ShuffledAUC,
)

__all__ = ["AUC", "CC", "KL", "NSS", "SIM", "AUCBorji", "AUCJudd", "InformationGain", "SaliencyMetric", "ShuffledAUC"]
