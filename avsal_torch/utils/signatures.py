"""Recognizing this package's outputs by their content, which works without a manifest and for copies."""

import re
from pathlib import Path

from avsal_torch.utils.files import list_files_recursively, read_head_and_tail
from avsal_torch.utils.output_manifest import Manifest, get_manifest_path, get_result_set_name

ARCHIVE_DIRECTORY = "earlier"  # holds superseded outputs
SOFTWARE = "avsal_torch"  # in the metadata of saved figures

# The first columns of each output table. A spreadsheet may have changed the separator and the quotes.
_TABLE_HEADERS = [
    "frame time_s rank x y saliency",
    "model stimulus frames nss",
    "model metric mean low high",
    "model against metric difference",
    "model stimulus (observer start_s|frame time_s|area frame)",
    "model (column metric value|event lag_s)",
    "fold stimulus stage",
    "time_s face x y width height speaking",
    "epoch training validation",
    r"rank (model|train)\b",
]
_TABLE_HEADER_PATTERN = r"\A\W*(" + "|".join(header.replace(" ", r"\W+") for header in _TABLE_HEADERS) + ")"

_FIGURE_GLOBS = ("comparison.png", "sweep.png", "losses.png", "folds.png", "by_*.png", "*.summary.png")

# For each file name glob, a regular expression that matches within `read_head_and_tail` of such an output.
_SIGNATURE_PATTERNS = {
    "*.csv": _TABLE_HEADER_PATTERN,
    "*.npz": r"saliency\.npy.*format_version\.npy.*config\.npy",
    "*.mkv": rf"{SOFTWARE}-result\.npz",
    "config.yaml": r"(\A|\n)format_version: \d+\s+model:",
    "summary.txt": "AUC is the exact rank area",
    "held_out.txt": r"\nHeld out: ",
    "net.json": r'"format": "avsal-q8\.8"',
    "report.txt": "No physical NeuFlow",
    "saliency.*.onnx": r"avsal",
    "README.txt": r"\Asaliency\.int8\.onnx and ",
    "*provenance.json": r'\A{\s+"avsal_torch"',
    **dict.fromkeys(("check.html", "index.html"), f'name="generator" content="{SOFTWARE}"'),
    **dict.fromkeys(_FIGURE_GLOBS, f"Software\0{SOFTWARE}"),
}

# For each directory name glob, a regular expression that matches the relative path of every file in such an output.
_MEMBER_PATTERNS = {
    "*.maps": r"\d{6,}\.png",
    "*.report": r"index\.html|clip\.mp4|still\.png|thumbnail\.jpg|gaze\.npz|(card|pane)\.json|blocks/\w+-\d+\.js",
    "vectors": r"(scene|noise|saturation)/\w+\.bin",
    "best": r"config\.yaml|weights\.safetensors",
}

# For outputs without a signature, the signed file that is always written with them.
_SIGNED_COMPANIONS = {
    "comparison.png": "scores.csv",
    "sweep.png": "ranking.csv",
    "best": "ranking.csv",
    "losses.png": "losses.csv",
    "weights.safetensors": "config.yaml",
    "weights.bin": "net.json",
    "vectors": "net.json",
}
# Prediction outputs without a signature. One of the signed kinds is always written beside them, with the same stem.
_UNSIGNED_SUFFIXES = (".overlay.mp4", ".overlay.png", ".panels.png", ".maps", ".report")
_SIGNED_SUFFIXES = (".npz", ".maps.mkv", ".provenance.json")


def has_signature(path: Path, as_suffix: str | None = None) -> bool:
    """Check a file's content for the signature of the output type that its name implies.

    Args:
        path: It need not exist.
        as_suffix: Determine the type as if the file had this suffix.

    Returns:
        Whether the signature is present.
    """
    typed_path = path if as_suffix is None else path.with_suffix(as_suffix)
    pattern = next((regex for glob, regex in _SIGNATURE_PATTERNS.items() if typed_path.match(glob)), None)
    if pattern is None or not path.is_file():
        return False
    return bool(re.search(pattern.encode(), read_head_and_tail(path), re.DOTALL))


def has_signed_companion(path: Path) -> bool:
    """Recognize an output whose format has no signature.

    Args:
        path: A file or a directory.

    Returns:
        Whether `path` has the name and layout of an output, and a signed file of its set is in the same directory.
    """
    stem = _get_result_stem(path)
    if stem:
        companions = [stem + suffix for suffix in _SIGNED_SUFFIXES]
    else:
        companions = _SIGNED_COMPANIONS.get(path.name, "").split()
    if not any(has_signature(path.with_name(name)) for name in companions):
        return False
    pattern = next((regex for glob, regex in _MEMBER_PATTERNS.items() if path.match(glob)), None)
    if pattern is None:
        return path.is_file()
    return all(re.fullmatch(pattern, file.relative_to(path).as_posix()) for file in list_files_recursively(path))


def is_output(path: Path) -> bool:
    """Return whether a search for stimuli or gaze must skip `path`, because this package wrote it."""
    if has_signature(path):
        return True
    stem = _get_result_stem(path)
    manifest = Manifest.read(get_manifest_path(path.parent, get_result_set_name(stem))) if stem else None
    if manifest is not None:
        return path.name in manifest.outputs
    return has_signed_companion(path) or _is_archive(path)


def _get_result_stem(path: Path) -> str:
    return next((path.name.removesuffix(suffix) for suffix in _UNSIGNED_SUFFIXES if path.name.endswith(suffix)), "")


def _is_archive(path: Path) -> bool:
    if path.name != ARCHIVE_DIRECTORY or not path.is_dir():
        return False
    return all(entry.is_dir() and re.fullmatch(r"\d{8}-\d{6}(_\d+)?", entry.name) for entry in path.glob("[!.]*"))
