"""What is known about a clip apart from its features: its frames' times, its shape and its cuts."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from avsal_torch.ops.geometry import Shape


@dataclass
class FrameTimes:
    """A clip's frames.

    Attributes:
        shape: The displayed frames' height and width.
        times: Their timestamps (T,), in seconds.
        notes: Warnings about the input.
    """

    shape: Shape
    times: np.ndarray
    notes: list[str]


@dataclass
class Timeline(FrameTimes):
    """A clip's frames, in relation to a model's analysis steps.

    Attributes:
        positions: The frames' fractional positions (T,) among the steps.
        cuts: The times at which a shot starts, the first one included.
    """

    positions: np.ndarray
    cuts: np.ndarray

    def to_array(self) -> np.ndarray:
        """Return it as a structured array of one row, which the cache stores like a stream's features."""
        columns = {each.name: np.asarray(getattr(self, each.name)) for each in fields(Timeline)}
        return np.array([tuple(columns.values())], [(name, c.dtype, c.shape) for name, c in columns.items()])

    @classmethod
    def from_array(cls, array: np.ndarray, **other_fields: object) -> Self:
        """Invert `to_array`. `other_fields` are those of a subclass."""
        row = array[0]
        times, positions, cuts = (np.array(row[name]) for name in ("times", "positions", "cuts"))
        return cls(tuple(row["shape"].tolist()), times, row["notes"].tolist(), positions, cuts, **other_fields)
