"""docs/layers.rst lists every built-in layer type, with its classes, keywords and defaults."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from veles_lite.settings import keywords_of
from veles_lite.units import Unit
from veles_lite.znicz.layer_types import forward_class, gradient_class, layer_types
from veles_lite.znicz.nn_units import Forward, GradientDescentBase

PAGE = (Path(__file__).parents[2] / "docs" / "layers.rst").read_text(encoding="utf-8")
_, *PARTS = re.split(r"^(.+)\n-{3,}$", PAGE, flags=re.MULTILINE)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
BUILT_IN = [kind for kind in layer_types() if forward_class(kind).__module__.startswith("veles_lite.znicz.")]


def types_in(section):
    """Each type in the section's table, with the names of its two classes."""
    rows = re.findall(r"^(``\w+``(?:, ``\w+``)*) {2,}``(\w+)`` +``(\w+)``", section, re.MULTILINE)
    return {kind: tuple(classes) for kinds, *classes in rows for kind in re.findall(r"\w+", kinds)}


def keywords_in(section):
    """Each keyword that the section defines, with the text of its default."""
    terms = re.findall(r"^(``.*``)\n {4}\S", section, re.MULTILINE)
    return dict(re.findall(r"``(\w+)(?:=([^`]+))?``", " ".join(terms)))


def default_of(cls, keyword):
    signatures = (inspect.signature(base.__init__).parameters for base in cls.__mro__)
    default = next(parameters[keyword].default for parameters in signatures if keyword in parameters)
    return None if default is inspect.Parameter.empty else default


def check_keywords(section, classes, inherited):
    documented = keywords_in(section)
    taken = set().union(*map(keywords_of, classes))
    assert taken - inherited <= documented.keys() <= taken
    for keyword, text in documented.items():
        defaults = [default_of(cls, keyword) for cls in classes if keyword in keywords_of(cls)]
        assert defaults == [ast.literal_eval(text or "None")] * len(defaults), keyword


def test_every_type_is_listed_with_its_classes():
    listed = {kind: (forward_class(kind).__name__, gradient_class(kind).__name__) for kind in BUILT_IN}
    assert types_in(PAGE) == listed


@pytest.mark.parametrize("title", [title for title, section in SECTIONS.items() if types_in(section)])
def test_every_keyword_is_described_with_its_default(title):
    kinds = types_in(SECTIONS[title])
    check_keywords(SECTIONS[title], list(map(forward_class, kinds)), keywords_of(Forward))
    for kind in kinds:
        assert keywords_of(gradient_class(kind)) <= keywords_of(GradientDescentBase) | {
            *keywords_in(SECTIONS[title])
        }


def test_the_keywords_of_every_layer():
    check_keywords(SECTIONS["Keywords of every layer"], [Forward], keywords_of(Unit))
