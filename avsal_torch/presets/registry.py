"""The registry of kinds: the stable names by which configs select streams and fusions.

A config never contains an import path, so loading an untrusted one cannot execute code.
"""

from collections.abc import Callable
from importlib.metadata import EntryPoints, entry_points
from itertools import chain
from pkgutil import resolve_name
from typing import Literal, TypeVar

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.fusion import Fusion
from avsal_torch.streams import Stream

ComponentType = Literal["stream", "fusion"]
ComponentClass = TypeVar("ComponentClass", bound=type[Stream] | type[Fusion])

DEFAULT_FUSION_KIND = "adaptive"  # A stream's kind defaults to its name.

# Import paths, so that a model imports only the components that it uses.
_BUILT_IN: dict[ComponentType, dict[str, str]] = {
    "stream": {
        "spatial": "streams.spatial:SpatialStream",
        "face": "streams.face:FaceStream",
        "temporal": "streams.temporal:TemporalStream",
        "kcca": "streams.kcca:KccaStream",
        "synchrony": "streams.audio.synchrony:SynchronyStream",
        "listening": "streams.audio.stream:AudioStream",
        "people": "streams.learned.face:LearnedFaceStream",
        "motion": "streams.learned.motion:MotionStream",
        "framing": "streams.learned.centre_bias:CentreBiasStream",
        "appearance": "streams.learned.appearance:AppearanceStream",
        "protoobject": "streams.proto_object:ProtoObjectStream",
        "direction": "streams.direction:DirectionStream",
        "convnet": "streams.convnet.stream:ConvNetStream",
        "centre": "streams.centre:CentreStream",
        "itti": "streams.classical.itti:IttiStream",
        "gbvs": "streams.classical.gbvs:GraphStream",
        "sr": "streams.classical.spectral:SpectralResidualStream",
        "pqft": "streams.classical.spectral:PhaseStream",
        "hft": "streams.classical.spectral:ScaleSpaceStream",
        "fes": "streams.classical.free_energy:FreeEnergyStream",
        "bms": "streams.classical.boolean:BooleanMapStream",
        "ser": "streams.classical.resemblance:ResemblanceStream",
        "sun": "streams.classical.sparse_codes:NaturalStatisticsStream",
        "icl": "streams.classical.sparse_codes:CodingLengthStream",
        "rwrv": "streams.classical.random_walk:RandomWalkStream",
        "judd": "streams.classical.judd:JuddStream",
    },
    "fusion": {
        "adaptive": "fusion.adaptive:AdaptiveFusion",
        "learned": "fusion.learned:LearnedFusion",
        "sum": "fusion.rules:SumFusion",
        "unscaled": "fusion.rules:UnscaledFusion",
        "max": "fusion.rules:MaxFusion",
        "product": "fusion.rules:ProductFusion",
    },
}
_REGISTERED: dict[ComponentType, dict[str, type]] = {"stream": {}, "fusion": {}}


def register(kind: str) -> Callable[[ComponentClass], ComponentClass]:
    """Register a `Stream` or `Fusion` class in this process, so that configs can name it.

    To register it in every process, install a package with an entry point named `kind` in the group
    `avsal_torch.streams` or `avsal_torch.fusions`.

    Args:
        kind: The value of `kind` that selects the class in a config. It must not be a built-in one.

    Returns:
        A class decorator.

    Example:
        >>> @avsal_torch.register("brightest")
        ... class Brightest(Fusion):
        ...     def forward(self, streams):
        ...         return torch.stack(list(streams.values())).amax(0)
        >>> avsal_torch.load_model("mms", ["model.fusion.kind=brightest"]).fusion
        Brightest()
    """

    def register_class(component_class: ComponentClass) -> ComponentClass:
        component_type: ComponentType = "stream" if issubclass(component_class, Stream) else "fusion"
        if is_built_in(component_type, kind):
            raise ValueError(f"kind '{kind}' is built in; choose another name")
        _REGISTERED[component_type][kind] = component_class
        return component_class

    return register_class


def is_built_in(component_type: ComponentType, kind: str) -> bool:
    """Return whether this package defines `kind`."""
    return kind in _BUILT_IN[component_type]


def list_kinds(component_type: ComponentType) -> list[str]:
    """List the available kinds.

    Args:
        component_type: "stream" or "fusion".

    Returns:
        The built-in kinds, then the registered ones, then those of installed plugins.
    """
    plugin_kinds = _get_entry_points(component_type).names
    return list(dict.fromkeys([*_BUILT_IN[component_type], *_REGISTERED[component_type], *plugin_kinds]))


def get_component_class(component_type: ComponentType, kind: object) -> type:
    """Look up the class of a kind, and import it if necessary.

    Args:
        component_type: "stream" or "fusion".
        kind: The value of `kind` in a config. An unknown one raises an `InputError`.

    Returns:
        The `Stream` or `Fusion` subclass.
    """
    key, registered = str(kind), _REGISTERED[component_type]
    if is_built_in(component_type, key):
        return resolve_name(f"avsal_torch.{_BUILT_IN[component_type][key]}")
    if key not in registered:
        if key not in (plugins := _get_entry_points(component_type)).names:
            error_text = make_unknown_name_error(f"kind of {component_type}", kind, list_kinds(component_type))
            raise InputError(f"{error_text} (a class of your own must first be registered with avsal_torch.register)")
        try:
            registered[key] = plugins[key].load()
        except (ImportError, AttributeError) as error:
            raise InputError(f"cannot load the {component_type} '{key}' from {plugins[key].value}: {error}") from None
    return registered[key]


def get_kind(component_type: ComponentType, component: object) -> str:
    """Look up the kind of a component.

    Args:
        component_type: "stream" or "fusion".
        component: A `Stream` or `Fusion` instance.

    Returns:
        Its kind, or its class name if the class is not registered.
    """
    class_path = _get_class_path(type(component))
    built_in = (kind for kind, path in _BUILT_IN[component_type].items() if f"avsal_torch.{path}" == class_path)
    # Compare paths, not classes: rerunning a notebook cell registers a new class while instances of the old one live.
    registered = (kind for kind, cls in _REGISTERED[component_type].items() if _get_class_path(cls) == class_path)
    return next(chain(built_in, registered), type(component).__name__)


def _get_class_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _get_entry_points(component_type: ComponentType) -> EntryPoints:
    return entry_points(group=f"avsal_torch.{component_type}s")
