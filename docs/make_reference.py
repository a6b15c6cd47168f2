"""Writes reference.rst from the docstrings and the declared settings of all that is public."""

import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from veles_lite.settings import DEMANDED, REQUIRED, Setting, settings_of
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.layer_types import forward_class, layer_types

PAGE = Path(__file__).with_name("reference.rst")
PACKAGE = Path(__file__).parents[1] / "veles_lite"
HEAD = """\
.. Written by make_reference.py. Change the docstrings, and run "make reference".

Python reference
================

The first part of this page lists every layer with its settings. The second lists all public names, by module.
A name that is not here may change without notice. In Python, ``help(name)`` gives a whole description.

.. contents::
   :local:
   :depth: 1
"""
LAYERS = """
Layers
------

Each entry gives the layer's types, which a list of layers takes as ``"type"``, and then its class. The
settings go under ``"->"`` in a list, or to the class as keywords. `Layers <layers.rst>`__ explains them.

All layers take these settings:
"""
NAMES = """
Public names
------------

Aliases, and classes that differ only in their activation, share an entry. A class that has settings lists
those that it adds to its public bases.
"""


def public_modules() -> Iterator[ModuleType]:
    """Yield the modules that have an ``__all__``."""
    files = (path for path in PACKAGE.rglob("*.py") if "\n__all__ = " in path.read_text(encoding="utf-8"))
    paths = (path.relative_to(PACKAGE.parent).with_suffix("") for path in files)
    for name in sorted(".".join(path.parts).removesuffix(".__init__") for path in paths):
        yield importlib.import_module(name)


def constant_comments() -> dict[str, str]:
    """Return the ``#:`` comment above each constant of the package, by the constant's name."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py")))
    found = re.findall(r"^((?:#: .*\n)+)(\w+(?:, \w+)*)", source, re.MULTILINE)
    return {name: comment.replace("#: ", "") for comment, names in found for name in names.split(", ")}


def is_variant(value: object) -> bool:
    """Whether `value` is a class that gives another one of its module an activation."""
    if not inspect.isclass(value) or not {"ACTIVATION", "FUNCTION"} & vars(value).keys():
        return False
    return value.__base__.__module__ == value.__module__


def description(module: ModuleType, name: str, comments: dict[str, str]) -> str:
    """Return the first sentence of the name's docstring or, for a constant, of its comment."""
    value = getattr(module, name)
    if is_variant(value):
        value = value.__base__
    text = value.__doc__ if callable(value) and hasattr(value, "__name__") else comments.get(name)
    if not text:
        raise ValueError(f"{module.__name__}.{name} needs a docstring or, as a constant, a '#:' comment")
    return re.split(r"(?<=\.) (?=[A-Z`])", first_paragraph(text))[0]


def first_paragraph(text: str) -> str:
    """Return the first paragraph of a docstring as one line of reStructuredText."""
    return re.sub(r"(?<!`)`([^`]+)`(?!`)", r"``\1``", " ".join(text.split("\n\n")[0].split()))


def wrapped(text: str, indent: str = "", bullet: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        110,
        initial_indent=indent + bullet,
        subsequent_indent=indent + " " * len(bullet),
        break_on_hyphens=False,
        break_long_words=False,
    )


def setting_lines(settings: dict[str, Setting], indent: str) -> list[str]:
    """Return a bullet for each setting, with its default and its description."""
    lines = []
    for name, declared in settings.items():
        is_required = declared.default is REQUIRED or declared.default is DEMANDED
        head = f"``{name}`` (required)" if is_required else f"``{name}={declared.default!r}``"
        lines += wrapped(f"{head}: {first_paragraph(declared.doc)}", indent, "- ")
    return lines


def layer_lines() -> Iterator[str]:
    """Yield an entry for each layer. Those of a module with equal descriptions and settings share one."""
    common = settings_of(Forward)
    yield from (LAYERS, *setting_lines(common, ""))
    entries: dict[tuple[str, ...], dict[type, list[str]]] = defaultdict(lambda: defaultdict(list))
    for layer_type in layer_types():
        cls = forward_class(layer_type)
        if not cls.__module__.startswith("veles_lite."):  # The tests define layers of their own.
            continue
        own = {name: each for name, each in settings_of(cls).items() if each != common.get(name)}
        text = first_paragraph((cls.__base__ if is_variant(cls) else cls).__doc__)
        entries[cls.__module__, text, *setting_lines(own, "  ")][cls].append(f"``{layer_type}``")
    title = None
    for (module, text, *settings), classes in sorted(entries.items(), key=lambda entry: entry[0][0]):
        if module != title:
            title = module
            yield from ("", title, "~" * len(title))
        names = "; ".join(f"{', '.join(types)}: **{cls.__name__}**" for cls, types in classes.items())
        yield from ("", *wrapped(names), "", *wrapped(text, "  "))
        if settings:
            yield from ("", *settings)


def added_settings(value: object, public: set[int]) -> dict[str, Setting]:
    """Return the settings of a class that no public base of it has. Layers have their own part."""
    if not inspect.isclass(value) or issubclass(value, Forward):
        return {}
    inherited = {name for base in value.__mro__[1:] if id(base) in public for name in settings_of(base)}
    return {name: each for name, each in settings_of(value).items() if name not in inherited}


def name_lines() -> Iterator[str]:
    modules, comments, homes = list(public_modules()), constant_comments(), {}
    public = {id(getattr(module, name)) for module in modules for name in module.__all__}
    yield NAMES
    for module in modules:
        entries = defaultdict(list)
        for name in module.__all__:
            value = getattr(module, name)
            home = homes.setdefault((name, id(value)), module.__name__)
            if home == module.__name__:
                settings = setting_lines(added_settings(value, public), "    ")
                entries[description(module, name, comments), *settings].append(f"``{name}``")
            else:
                entries[f"Also in ``{home}``.",].append(f"``{name}``")
        yield f"**{module.__name__}**"
        for (text, *settings), names in entries.items():
            yield from wrapped(f"{', '.join(names)}: {text}", "  ", "- ")
            if settings:
                yield from ("", *settings, "")


def page() -> str:
    return "\n".join([HEAD.rstrip(), *layer_lines(), *name_lines()]).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
