"""Every page parses, its links lead somewhere, and its Python blocks run."""

import sys
import types
from pathlib import Path

import pytest
from docutils import nodes
from docutils.core import publish_doctree

PROJECT = Path(__file__).parents[1]
PAGES = [*sorted(PROJECT.glob("*.rst")), *sorted((PROJECT / "docs").rglob("*.rst"))]


def parsed(page):
    settings = {"halt_level": 2, "syntax_highlight": "none"}  # A warning raises.
    return publish_doctree(page.read_text(encoding="utf-8"), str(page), settings_overrides=settings)


def exists(page, target):
    path, _, section = target.partition("#")
    path = page.parent / path
    return path.exists() and (not section or section in parsed(path).ids)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch, own_formats):
    tree = parsed(page)
    targets = [node["refuri"] for node in tree.findall(nodes.reference) if "refuri" in node]
    targets += [node["uri"] for node in tree.findall(nodes.image)]
    assert [target for target in targets if ":" not in target and not exists(page, target)] == []

    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, block in enumerate(tree.findall(nodes.literal_block), 1):
        if "python" in block["classes"]:
            exec(compile(block.astext(), f"<{page.name}, block {number}>", "exec"), vars(module))
