"""Every page parses, its links lead somewhere, and its Python blocks run."""

import sys
import types
from pathlib import Path

import pytest
from docutils import nodes
from docutils.core import publish_doctree

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.rst", *sorted((PROJECT / "docs").rglob("*.rst"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    settings = {"halt_level": 2, "syntax_highlight": "none"}  # A warning raises.
    tree = publish_doctree(page.read_text(encoding="utf-8"), str(page), settings_overrides=settings)
    targets = [node["refuri"] for node in tree.findall(nodes.reference) if "refuri" in node]
    targets += [node["uri"] for node in tree.findall(nodes.image)]
    local = [target.partition("#")[0] for target in targets if ":" not in target]
    assert [target for target in local if not (page.parent / target).exists()] == []

    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, block in enumerate(tree.findall(nodes.literal_block), 1):
        if "python" in block["classes"]:
            exec(compile(block.astext(), f"<{page.name}, block {number}>", "exec"), vars(module))
