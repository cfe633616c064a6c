"""The base classes of streams."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from avsal_torch.errors import InputError
from avsal_torch.features.window import Window
from avsal_torch.ops.filters import resize
from avsal_torch.ops.geometry import Shape
from avsal_torch.ops.normalization import SPATIAL_DIMS, normalize_min_max
from avsal_torch.utils.configurable import ConfigurableModule

Role = Literal["seen", "heard", "framing"]  # See `Stream.role`.


class Reach(NamedTuple):
    """A stream's temporal context. An excerpt is decoded with this much extra on either side.

    Attributes:
        past_s: The lookback: how many seconds of earlier frames affect a frame's features.
        future_s: The lookahead: how many seconds of later frames do.
    """

    past_s: float = 0.0
    future_s: float = 0.0


@dataclass(eq=False)
class Stream(ConfigurableModule):
    """The base class of streams. A stream is a module that computes saliency maps from one cue.

    To write one, subclass it as a `@dataclass(eq=False)`. Its fields are its settings, and become the config keys
    under `model.streams.NAME`. Decorate it with `avsal_torch.register` to use it in configs. It runs in two steps:

    1. `observe` extracts compact features from each `Window` of frames. Do the costly work here: sweeps and
    training cache the result.
    2. `draw` renders those features as maps. Calling the module runs it, so a forward hook receives the maps.

    Create submodules in `__post_init__`, after calling `super().__post_init__()`. Put trainable layers in a submodule
    named `head`, and apply it in `draw`. Keep no per-clip state on the module: get earlier frames from
    `Window.delayed` or `Window.recent`, or keep a `State` with `Window.get_state`. If features depend on frames more
    than 5 seconds earlier, or on later frames, override the property `reach` to return `Reach(past_s, future_s)`.

    Attributes:
        listens: Whether `observe` reads `window.sound`.
        role: How the fusion uses the maps: "seen" is visual saliency, "heard" is an audio map that amplifies visual
            saliency, and "framing" is a visual map that is zero on black bars. The default is "heard" if `listens`
            is true, and otherwise "seen".
        is_heavy: Whether it dominates the model's run time. If so, it runs with all CPU threads.
        shows_pictures: Whether its features are RGB frames in 0..1, which are cached as uint8 and augmented in
            training.
        comes_trained: Whether it initializes itself with trained weights, so that it can be added to a model whose
            weights file lacks it.
        fixed_settings: The names of the settings that determine its layers, and so are read-only after construction.
        former_values: For each setting that older stored models lack, the value that reproduces their behaviour.

    Example:
        >>> @dataclass(eq=False)
        ... class Brightness(Stream):
        ...     side: int = 64
        ...
        ...     def observe(self, window):
        ...         return window.intensity(self.side)
        >>> Brightness().maps(Window.of(torch.rand(1, 4, 3, 90, 160)), (9, 16)).shape
        torch.Size([1, 4, 9, 16])
    """

    listens: ClassVar[bool] = False
    role: ClassVar[Role] = "seen"
    is_heavy: ClassVar[bool] = False
    shows_pictures: ClassVar[bool] = False
    comes_trained: ClassVar[bool] = False
    fixed_settings: ClassVar[tuple[str, ...]] = ()
    former_values: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        attributes = vars(cls)
        if attributes.get("listens") and "role" not in attributes:
            cls.role = "heard"
        if "__repr__" not in attributes:  # The one that `dataclass` generates would omit the submodules.
            cls.__repr__ = nn.Module.__repr__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        super().__init__()
        self.has_weights = False  # true once they are loaded from a file, or initialized by `prepare` in training

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fixed_settings and name in vars(self):
            raise InputError(f"setting '{name}' is fixed once a stream is built; pass it to load_model as an override")
        super().__setattr__(name, value)

    def set_role(self, role: Role) -> None:
        """Override the class's `role` for this instance, as the config key `model.streams.NAME.role` does."""
        self.role = role  # type: ignore[misc]

    def extra_repr(self) -> str:
        return ", ".join(f"{setting.name}={getattr(self, setting.name)!r}" for setting in fields(self))

    @property
    def reach(self) -> Reach:
        """The temporal context of `observe`. The default is 5 seconds of lookback and no lookahead."""
        return Reach(past_s=5)

    def observe(self, window: Window) -> Tensor | None:
        """Extract features from the next frames of a batch of clips. Subclasses must implement it.

        Args:
            window: The next T frames of B clips. The model passes a clip's windows in order.

        Returns:
            The features (B, T, ...). A stream with lookahead may return fewer than T frames, or None, provided that
            it returns all remaining frames when `window.last` is true.
        """
        raise NotImplementedError

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        """Render features as maps. The default resizes features of shape (B, T, h, w).

        Each map must depend only on its own frame's features, because the frames may arrive in any grouping.

        Args:
            evidence: The features (B, T, ...) that `observe` returned.
            shape: The maps' height and width.

        Returns:
            Non-negative maps (B, T, *shape).
        """
        return resize(evidence, shape)

    def forward(self, evidence: Tensor, shape: Shape, max_frames: int | None = None) -> Tensor:
        """Call `draw` on chunks of frames, to bound its memory use.

        Args:
            evidence: The features (B, T, ...) that `observe` returned.
            shape: The maps' height and width.
            max_frames: The maximum chunk length along T, or None for no limit.

        Returns:
            The maps (B, T, *shape).
        """
        if max_frames is None or evidence.shape[1] <= max_frames:
            return self.draw(evidence, shape)
        return torch.cat([self.draw(chunk, shape) for chunk in evidence.split(max_frames, 1)], 1)

    def maps(self, clip: Window, shape: Shape) -> Tensor:
        """Run `observe` and `draw` on whole clips, to try a stream without a model.

        Args:
            clip: One window that holds the whole clips, from `Window.of`.
            shape: The maps' height and width.

        Returns:
            The maps (B, T, *shape).
        """
        features = self.observe(clip)
        assert features is not None, "observe returned None; clip.last must be true"
        return self(features, shape)


@dataclass(eq=False)
class ScaledStream(Stream):
    """A stream whose features are low-resolution maps of arbitrary range, which `draw` normalizes to 0..1.

    By default it has no temporal context.

    Attributes:
        noise_floor: The largest range (max - min) of the features on a uniform frame. Smaller ranges render as 0.
    """

    noise_floor: ClassVar[float] = 1e-5

    @property
    def reach(self) -> Reach:
        return Reach()

    def draw(self, evidence: Tensor, shape: Shape) -> Tensor:
        value_range = evidence.amax(SPATIAL_DIMS, keepdim=True) - evidence.amin(SPATIAL_DIMS, keepdim=True)
        return normalize_min_max(resize(evidence * (value_range > self.noise_floor), shape), floor=1e-9)
