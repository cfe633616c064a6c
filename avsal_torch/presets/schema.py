"""The types, ranges and defaults of every config section except `model`. Hydra reads them via `config_store.py`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from avsal_torch.errors import InputError
from avsal_torch.utils.validation import Count, Fraction, Pixels, Positive, ZeroToOne, make_interval

LargeCount = Annotated[int, make_interval(1, 1_000_000)]
HoldoutFraction = Annotated[float, make_interval(0, 0.9)]


@dataclass(frozen=True)
class GazeSettings:
    """`gaze.*`: how eye-tracking data is read. A setting that is None is inferred from the files.

    Args:
        table: The fixation table, or a directory of tables.
        columns: The column header for each role: stimulus, observer, trial, start, duration or end, onset,
            frame, x, y, a second eye's x2 and y2, valid and valid2, or eye.
        condition: A row filter, which maps a column to the required value or to a list of accepted values.
        decimal: The decimal mark. Required only if a number such as 1,234 is ambiguous.
        time_unit: The unit of the table's times. Defaults to the unit in the header or of the format, or seconds.
        onsets: The stimulus onsets on the table's clock, in seconds: one number, or one per file stem.
        clock: Whether time 0 is the file's timestamp 0 or its first frame.
        screen: The screen's width and height, if positions are in screen pixels.
        fit: How the stimulus was displayed: scaled to fit with its aspect ratio kept, stretched, or centred unscaled.
        picture: The stimulus's left, top, width and height on the screen. Replaces `fit`.
        origin: The location of position 0, 0. Unless it is the top left, y increases upward.
        units: The unit of positions. "shares" (0 to 1) and "percent" refer to `screen` if set, or else to the frame.
        scale: A factor on the positions, for files that are resized copies of the displayed stimuli.
        swap_axes: Whether the table's x is vertical and its y horizontal.
        mirror: The axes along which the positions are mirrored within the frame.
        shift_s: An offset added to every time, in seconds, such as the player's latency after the tracker's message.
        dataset: The data set or condition to read from a public collection.
        split: The split to read from a public data set.
        fold: The cross-validation fold to read from a public data set.
        same_footage: Groups of stimuli that must be assigned to the same subset of a split.
    """

    table: str | None = None
    columns: dict[str, str] | None = None
    condition: dict[str, Any] | None = None
    decimal: Literal["point", "comma"] | None = None

    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    onsets: float | dict[str, float] | None = None
    clock: Literal["file", "first_frame"] | None = None

    screen: list[float] | None = None
    fit: Literal["contain", "stretch", "centre"] = "contain"
    picture: list[float] | None = None
    origin: Literal["top_left", "bottom_left", "centre"] = "top_left"
    units: Literal["pixels", "shares", "percent"] | None = None

    scale: Positive = 1.0
    swap_axes: bool = False
    mirror: Literal["x", "y", "xy"] | None = None
    shift_s: Annotated[float, make_interval(-3600, 3600)] = 0.0

    dataset: str | None = None
    split: Literal["train", "validation", "test"] | None = None
    fold: Count | None = None
    same_footage: list[list[str]] | None = None

    def __post_init__(self) -> None:
        if self.screen is not None and (len(self.screen) != 2 or min(self.screen) <= 0):
            raise InputError(f"gaze.screen must be [width,height], both positive, not {self.screen}")
        if self.picture is not None and (len(self.picture) != 4 or min(self.picture[2:]) <= 0):
            raise InputError(f"gaze.picture must be [left,top,width,height] with a positive size, not {self.picture}")


@dataclass(frozen=True)
class MetricSettings:
    """`metrics.*`: how maps are scored.

    Args:
        size: The long side, in pixels, to which maps are resized.
        blur: The sigma of the gaze densities, as a fraction of the long side. The default is about one degree.
        min_fixations: The minimum number of fixations in a scored frame.
        average: Whether clips or frames are weighted equally.
    """

    size: Pixels = 160
    blur: Fraction = 0.025
    min_fixations: Count = 3
    average: Literal["clip", "frame"] = "clip"


@dataclass(frozen=True)
class TrainSettings:
    """`train.*`: how a model is fitted to gaze.

    Args:
        epochs: The maximum number of epochs of `avsal train`.
        steps: Batches per epoch.
        batch: Frames per batch, summed over all processes.
        lr: AdamW's learning rate at the peak of the cosine schedule.
        weight_decay: AdamW's weight decay. It applies only to parameters named `weight`.
        patience: Early stopping: `avsal train` stops after this many epochs without a lower validation loss.
        holdout: The fraction of each data set's stimuli that is held out for validation.
        folds: The number of folds of a cross-validation that runs before the final training.
        seed: The seed of the splits, the batches, dropout and augmentation.
        size: The long side, in pixels, of the maps in the loss.
        score_weight: The weight of the CC and NSS term in the loss. The bundled weights were trained with 2.
        freeze: Name prefixes of the parameters to freeze, such as "fusion.gain".
        end_to_end: Whether to train the streams' backbones as well as their heads and the fusion.
        teacher: A preset or model directory whose maps are mixed into the target, for distillation.
        distil: The weight of the teacher's maps in the target.
        devices: Processes per machine, for `avsal train`.
        nodes: The number of machines, for `avsal train`.
    """

    epochs: LargeCount = 20
    steps: LargeCount = 40
    batch: LargeCount = 32
    lr: Positive = 0.003
    weight_decay: ZeroToOne = 0.1
    patience: LargeCount = 4
    holdout: HoldoutFraction = 0.2
    folds: Annotated[int, make_interval(2, 100)] | None = None
    seed: Annotated[int, make_interval(0, 2**31)] = 0
    size: Pixels = 80
    score_weight: Annotated[float, make_interval(0, 100)] = 0.0
    freeze: list[str] | None = None
    end_to_end: bool = False
    teacher: str | None = None
    distil: ZeroToOne = 0.7
    devices: Count = 1
    nodes: Count = 1


@dataclass(frozen=True)
class CacheSettings:
    """`cache.*`: the disk cache of the streams' features.

    Args:
        dir: The cache directory. Defaults to $AVSAL_CACHE, or else ~/.cache/avsal_torch.
        max_gb: The size limit, above which the least recently used entries are evicted.
    """

    dir: str | None = None
    max_gb: Annotated[float, make_interval(0, 1e6)] = 20.0


@dataclass(frozen=True)
class SweepSettings:
    """The top-level keys, which only `avsal sweep` reads.

    Args:
        metric: The metric to optimise. "kl" is minimised, and the others are maximised.
        holdout: The fraction of the stimuli that is held out from the sweep to test its best model.
        seed: The seed of the holdout split and of Optuna.
        device: The device that runs the models.
        output: The output directory for the ranking and the best model.
    """

    metric: str = "nss"
    holdout: HoldoutFraction = 0.33
    seed: int = 0
    device: str = "auto"
    output: str = "avsal-sweep"


SECTIONS: dict[str, type] = {
    "gaze": GazeSettings,
    "metrics": MetricSettings,
    "train": TrainSettings,
    "cache": CacheSettings,
}
