"""Parsing argument descriptions from Google-style docstrings."""

import inspect
import re


def get_argument_descriptions(cls: type) -> dict[str, str]:
    """Collect the entries under "Args:" in the docstrings of a class and its bases.

    Args:
        cls: The class. Its own entries override those of its bases.

    Returns:
        Each argument's description, by name.
    """
    descriptions: dict[str, str] = {}
    for base in cls.__mro__:
        section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.cleandoc(base.__doc__ or ""), re.MULTILINE)
        descriptions = parse_docstring_section(section[1] if section else "") | descriptions
    return descriptions


def parse_docstring_section(section: str) -> dict[str, str]:
    """Parse the entries of one docstring section.

    Args:
        section: The lines under a heading such as "Args:", indented by four spaces.

    Returns:
        Each entry's text, joined into one line, by name.
    """
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}
