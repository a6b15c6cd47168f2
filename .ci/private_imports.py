"""Fails if a module of the package imports another's private name. Ruff finds only private attributes."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def private_imports(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.level or str(node.module).startswith("veles_lite")):
            for name in (*str(node.module).split("."), *(alias.name for alias in node.names)):
                if name.startswith("_") and not name.endswith("__"):
                    yield f"{path}:{node.lineno}: {name} is private to another module"


found = [line for path in sorted(Path("veles_lite").rglob("*.py")) for line in private_imports(path)]
sys.exit("\n".join(found) or None)
