"""Saving figures."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avsal_torch.errors import make_unknown_name_error
from avsal_torch.utils.signatures import SOFTWARE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VECTOR_FORMATS = ("svg", "pdf")


def save_figure(figure: "Figure", path: Path, vector_formats: Iterable[str] = ()) -> None:
    """Save a figure as a PNG, with a signature in its metadata so that it is never mistaken for a stimulus.

    Args:
        figure: The figure.
        path: The PNG file.
        vector_formats: Any of `VECTOR_FORMATS`, to write as well under the same stem.
    """
    import matplotlib  # Imported lazily, because `avsal --help` imports this module.

    figure.savefig(path, dpi=120, metadata={"Software": SOFTWARE})
    editable_text: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}  # Journals require editable text.
    for suffix in vector_formats:
        if suffix not in VECTOR_FORMATS:
            raise make_unknown_name_error("figure format", suffix, VECTOR_FORMATS)
        with matplotlib.rc_context(editable_text):
            figure.savefig(path.with_suffix(f".{suffix}"), metadata={"Creator": SOFTWARE})


def list_figure_names(*names: str) -> tuple[str, ...]:
    """List the file names that `save_figure` can write.

    Args:
        names: The names of PNG files.

    Returns:
        Each name with the suffix of each format.
    """
    return tuple(f"{name.removesuffix('.png')}.{suffix}" for name in names for suffix in ("png", *VECTOR_FORMATS))
