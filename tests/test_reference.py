"""docs/reference.rst is what docs/make_reference.py writes, and describes all that is public."""

import types

import pytest
from docutils import nodes
from docutils.core import publish_doctree

from docs import make_reference

TEXT = make_reference.PAGE.read_text(encoding="utf-8")


def described():
    """``module.name`` for each name on the page that has words after it."""
    for item in publish_doctree(TEXT).findall(nodes.definition_list_item):
        for entry in item.findall(nodes.list_item):
            names, _, meaning = " ".join(entry.astext().split()).partition(": ")
            yield from (f"{item[0].astext()}.{name}" for name in names.split(", ") if meaning)


def test_the_page_is_what_the_generator_writes():
    assert make_reference.page() == TEXT, "run 'make reference'"


def test_each_public_name_is_described_once():
    public = [
        f"{module.__name__}.{name}" for module in make_reference.public_modules() for name in module.__all__
    ]
    assert "veles_lite.units.Unit" in public
    assert sorted(described()) == sorted(public)


@pytest.mark.parametrize(
    "value", [5, lambda: None, type("Child", (dict,), {})], ids=["constant", "function", "class"]
)
def test_a_name_without_a_description_is_refused(value):
    module = types.SimpleNamespace(__name__="some", thing=value)
    with pytest.raises(ValueError, match=r"some\.thing needs a docstring"):
        make_reference.description(module, "thing", {})
