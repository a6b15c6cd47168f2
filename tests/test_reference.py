"""docs/reference.rst is what docs/make_reference.py writes, and describes all that is public."""

import re
import types

import pytest
from docutils import nodes
from docutils.core import publish_doctree

from docs import make_reference
from veles_lite.settings import keywords_of
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.layer_types import forward_class, layer_types

TEXT = make_reference.PAGE.read_text(encoding="utf-8")


def described_names():
    """Yield ``module.name`` for each name that has a description on the page."""
    for item in publish_doctree(TEXT).findall(nodes.definition_list_item):
        for entry in item[1][0]:
            names, _, meaning = " ".join(entry[0].astext().split()).partition(": ")
            yield from (f"{item[0].astext()}.{name}" for name in names.split(", ") if meaning)


def test_the_page_is_what_the_generator_writes():
    assert make_reference.page() == TEXT, "run 'make reference'"


def test_each_public_name_is_described_once():
    public = [
        f"{module.__name__}.{name}" for module in make_reference.public_modules() for name in module.__all__
    ]
    assert "veles_lite.units.Unit" in public
    assert sorted(described_names()) == sorted(public)


def test_every_layer_is_public_and_listed_with_all_its_keywords():
    public = [getattr(module, name) for module in make_reference.public_modules() for name in module.__all__]
    entries = re.split(r"\n\n(?=``)", TEXT.partition("\nPublic names\n")[0])
    for layer_type in layer_types():
        if (cls := forward_class(layer_type)).__module__.startswith("veles_lite."):
            assert cls in public
            (entry,) = (entry for entry in entries if f"**{cls.__name__}**" in entry)
            assert f"``{layer_type}``" in entry
            assert keywords_of(cls) - keywords_of(Forward) <= set(re.findall(r"- ``(\w+)", entry)), layer_type


@pytest.mark.parametrize(
    "value", [5, lambda: None, type("Child", (dict,), {})], ids=["constant", "function", "class"]
)
def test_a_name_without_a_description_is_refused(value):
    module = types.SimpleNamespace(__name__="some", thing=value)
    with pytest.raises(ValueError, match=r"some\.thing needs a docstring"):
        make_reference.description(module, "thing", {})
