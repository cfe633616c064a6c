"""The engine's second stage: grouping the windows of short files into batches."""

from collections.abc import Generator, Hashable, Iterable, Iterator
from typing import NamedTuple

from avsal_torch.features.input_batch import collate_windows
from avsal_torch.features.window import Window
from avsal_torch.inference.decoding import DecodedWindow, get_frame_cost
from avsal_torch.inference.jobs import InferenceJob
from avsal_torch.ops.geometry import get_spatial_shape
from avsal_torch.utils.memory_budget import MemoryBudget

# Later results are buffered until a waiting group has run, so it is emitted after this many batches.
_MAX_REORDER_BATCHES = 4


class Batch(NamedTuple):
    """One window of a long file, or several short files whole. Without a `window`, the end of one job."""

    jobs: tuple[InferenceJob, ...]
    window: Window | None
    error: str = ""  # why decoding failed, if it did


def collate(windows: Iterable[DecodedWindow], budget: MemoryBudget) -> Generator[Batch, None, None]:
    """Batch the files that fit one window with others of their shape and frame rate. Other windows pass through."""
    groups: dict[Hashable, list[DecodedWindow]] = {}  # oldest first

    def emit(keys: Iterable[Hashable]) -> Iterator[Batch]:
        for key in list(keys):
            yield from _split_into_batches(groups.pop(key), budget)

    for item in windows:
        if (window := item.window) is None:
            yield Batch((item.job,), None, item.error)
        elif window.last and window.start == window.first_processed_index:
            key = (
                item.group,
                get_spatial_shape(window.video),
                window.fps,
                window.first_processed_index,
                window.sound is None,
            )
            groups.setdefault(key, []).append(item)
            # The group is full if one more file of this length would not fit.
            if sum(get_frame_cost(each.window) for each in [*groups[key], item]) > budget.batch_frames:
                yield from emit([key])
        else:
            yield from emit(groups)
            yield Batch((item.job,), window)
        min_cost_at_open = item.finished_cost - _MAX_REORDER_BATCHES * budget.batch_frames
        yield from emit(key for key, members in groups.items() if members[0].cost_at_open < min_cost_at_open)
    yield from emit(groups)


def _split_into_batches(members: list[DecodedWindow], budget: MemoryBudget) -> Iterator[Batch]:
    """Files of similar length are batched together, which minimizes padding."""
    members = sorted(members, key=lambda member: -get_frame_cost(member.window))
    while members:
        count = max(1, budget.batch_frames // get_frame_cost(members[0].window))
        selected, members = members[:count], members[count:]
        window = collate_windows([each.window for each in selected if each.window], budget.device.type == "cuda")
        yield Batch(tuple(each.job for each in selected), window)
