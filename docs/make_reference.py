"""Writes reference.rst from the docstrings of all that the public modules export."""

import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

PAGE = Path(__file__).with_name("reference.rst")
PACKAGE = Path(__file__).parents[1] / "veles_lite"
HEAD = """\
.. Written by make_reference.py. Change the docstrings, and run "make reference".

Python reference
================

These are all public names, by module. Any other, and any module with a leading underscore in its path, may
change. ``help(name)`` gives the signature and the whole description. Aliases, and classes that differ only in
their activation, share an entry.
"""


def public_modules() -> Iterator[ModuleType]:
    paths = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    for name in sorted(".".join(path.parts).removesuffix(".__init__") for path in paths):
        if "._" not in name and hasattr(module := importlib.import_module(name), "__all__"):
            yield module


def constant_comments() -> dict[str, str]:
    """The ``#:`` comment above each constant of the package, by the constant's name."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py")))
    found = re.findall(r"^((?:#: .*\n)+)(\w+(?:, \w+)*)", source, re.MULTILINE)
    return {name: comment.replace("#: ", "") for comment, names in found for name in names.split(", ")}


def is_variant(value: object) -> bool:
    """Whether `value` is a class that gives another one of its module an activation."""
    if not inspect.isclass(value) or not {"ACTIVATION", "FUNCTION"} & vars(value).keys():
        return False
    return value.__base__.__module__ == value.__module__


def description(module: ModuleType, name: str, comments: dict[str, str]) -> str:
    """The first sentence of the name's docstring or, for a constant, of its comment."""
    value = getattr(module, name)
    if is_variant(value):
        value = value.__base__
    text = value.__doc__ if callable(value) and hasattr(value, "__name__") else comments.get(name)
    if not text:
        raise ValueError(f"{module.__name__}.{name} needs a docstring or, as a constant, a '#:' comment")
    sentence = re.split(r"(?<=\.) (?=[A-Z`])", " ".join(text.split("\n\n")[0].split()))[0]
    return re.sub(r"(?<!`)`([^`]+)`(?!`)", r"``\1``", sentence)


def page() -> str:
    lines, comments, homes = [HEAD], constant_comments(), {}
    for module in public_modules():
        entries = defaultdict(list)
        for name in module.__all__:
            home = homes.setdefault((name, id(getattr(module, name))), module.__name__)
            text = description(module, name, comments) if home == module.__name__ else f"Also in ``{home}``."
            entries[text].append(f"``{name}``")
        lines.append(f"**{module.__name__}**")
        for text, names in entries.items():
            entry = f"  - {', '.join(names)}: {text}"
            lines += textwrap.wrap(entry, 110, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
