"""The state that streams and shared features carry from one window of a clip to the next.

It is a tree: a dict from names to `State` dataclasses, whose leaves are tensors. `torch.utils._pytree` can flatten,
copy and move it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from avsal_torch.errors import InputError

# Built-in code stores only `State` values under string keys. A user's stream may add anything through `Window.memory`.
ClipState = dict[Hashable, Any]

S = TypeVar("S", bound="State")


@dataclass_transform(eq_default=False)
class State:
    """What a stream keeps between windows. A subclass becomes a dataclass of tensors, or of lists and dicts of them.

    Each field needs a default, which is its value before a clip's first window.
    """

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False)
        names = [each.name for each in fields(cls)]  # type: ignore[arg-type]
        register_pytree_node(
            cls,
            lambda state: ([getattr(state, name) for name in names], None),
            lambda values, _: cls(**dict(zip(names, values, strict=True))),
            serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        )


class History(State):
    """The last frames (B, frame_count, ...) of a series."""

    frames: Tensor | None = None

    def prepend_to(self, series: Tensor, frame_count: int) -> Tensor:
        """Return `series` (B, T, ...) preceded by the `frame_count` frames before it, and store its last ones.

        Before the start of a clip, its first frame is repeated.
        """
        if frame_count < 0:
            raise InputError(f"frames must be >= 0, got {frame_count}")
        past = series[:, :1].expand(-1, frame_count, *series.shape[2:]) if self.frames is None else self.frames
        extended = torch.cat([past, series], 1)
        self.frames = extended[:, series.shape[1] :].clone()
        return extended
