"""Writes settings as a config file."""

from __future__ import annotations

import ast
import pprint
from collections.abc import Iterator
from typing import Any

from veles_lite.config import Config
from veles_lite.search.space import Choice, children, describe


def assignments(before: Any, after: Any, path: str = "root") -> Iterator[tuple[str, str | None]]:
    """The places in which `after` differs, each with its value as a literal, or None if it has none."""
    if isinstance(after, Config):
        known: dict[Any, Any] = vars(before) if isinstance(before, Config) else {}
    elif isinstance(after, dict) and isinstance(before, dict) and set(before) <= set(after):
        known = before
    elif isinstance(after, list) and isinstance(before, list) and len(before) == len(after):
        known = dict(enumerate(before))
    else:
        if describe(before) != describe(after):
            yield path, _literal(after) or _chosen(before, after, path)
        return
    for key, item, place in children(after, path):
        yield from assignments(known.get(key, Config()), item, place)


def _literal(value: Any) -> str | None:
    text = pprint.pformat(value, width=100, sort_dicts=False)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text


def _chosen(before: Any, after: Any, path: str) -> str | None:
    """An object that has no literal is named by its place in the choice that `path` holds."""
    options = list(map(describe, before.values)) if isinstance(before, Choice) else []
    return f"{path}.values[{options.index(describe(after))}]" if describe(after) in options else None
