"""docs/reference.rst lists exactly what the public modules export."""

import importlib
from pathlib import Path

from docutils import nodes
from docutils.core import publish_doctree

PROJECT = Path(__file__).parents[1]


def exported():
    """``module.name`` for each name in the ``__all__`` of a module with no private part in its path."""
    for path in (PROJECT / "veles_lite").rglob("*.py"):
        parts = path.relative_to(PROJECT).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            module = importlib.import_module(".".join(parts))
            for name in getattr(module, "__all__", ()):
                assert hasattr(module, name), f"{module.__name__} exports {name}, which it lacks"
                yield f"{module.__name__}.{name}"


def listed():
    """``module.name`` for each name in the first column of a table under a module's heading."""
    text = (PROJECT / "docs" / "reference.rst").read_text(encoding="utf-8")
    for row in publish_doctree(text).findall(nodes.row):
        section = row
        while not isinstance(section, nodes.section):
            section = section.parent
        names, meaning = row
        assert meaning.astext(), f"{names.astext()} has no description"
        for name in names.findall(nodes.literal):
            yield f"{section[0].astext()}.{name.astext()}"


def test_the_reference_lists_each_public_name_once():
    in_code, on_page = set(exported()), list(listed())
    assert sorted(in_code - set(on_page)) == [], "add these to docs/reference.rst"
    assert sorted(set(on_page) - in_code) == [], "these are no longer exported"
    assert len(on_page) == len(in_code), "a name is listed twice"
