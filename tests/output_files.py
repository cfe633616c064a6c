"""Helpers that inspect a command's output directory."""

import csv


def list_visible_names(directory):
    """Return the sorted names in `directory`, without dotfiles."""
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def read_files(directory):
    """Return each file's bytes by its relative path, without the manifests in `.avsal`."""
    files = {path.relative_to(directory): path for path in directory.rglob("*") if path.is_file()}
    return {name.as_posix(): path.read_bytes() for name, path in files.items() if ".avsal" not in name.parts}


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_archive(directory):
    """Return the bytes of each file that was moved to `earlier/`, by its former path."""
    return {name: data for path in sorted(directory.glob("earlier/*")) for name, data in read_files(path).items()}
