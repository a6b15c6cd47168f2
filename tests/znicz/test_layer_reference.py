"""Every built-in layer is public and declares its settings, and docs/layers.rst names its type."""

import importlib
import re
from pathlib import Path

import pytest

from veles_lite.net.registry import forward_class, gradient_class, layer_types
from veles_lite.settings import keywords_of, settings_of
from veles_lite.znicz.forward_base import Forward

PAGE = (Path(__file__).parents[2] / "docs" / "layers.rst").read_text(encoding="utf-8")
BUILT_IN = [kind for kind in layer_types() if forward_class(kind).__module__.startswith("veles_lite.znicz.")]


def test_the_manual_names_every_type():
    assert set(BUILT_IN) <= set(re.findall(r"``(\w+)``", PAGE))


@pytest.mark.parametrize("kind", BUILT_IN)
def test_a_layer_is_public_and_declares_its_settings(kind):
    for cls in (forward_class(kind), gradient_class(kind)):
        assert cls.__name__ in importlib.import_module(cls.__module__).__all__ and cls.__doc__
    cls = forward_class(kind)
    assert keywords_of(cls) - keywords_of(Forward) <= settings_of(cls).keys()
