"""``root.a.b=VALUE`` on the command line. Values are read as literals; nothing is executed."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from veles_lite.config import lookup, root
from veles_lite.error import ConfigError

_STEP = r"""\.(\w+)|\[\s*(-?\d+)\s*\]|\["([^"]*)"\]|\['([^']*)'\]|\[([^\]]+)\]"""
_PATH = re.compile(rf"root(?:{_STEP})+")
_QUOTATION = re.compile(r"""^["']|[(\[{,:]\s*(["']).*\1""")
_EXAMPLES = 'root.mnist.epochs=3 or \'root.mnist.layers[0]["->"]["kx"]=3\''


def is_override(word: str) -> bool:
    """Whether a word of the command line is meant as an override, and not as a file."""
    return "=" in word or (word.startswith(("root.", "root[")) and not word.endswith(".py"))


def keys_of(path: str) -> list[str | int]:
    """``root.a[0]["b"]`` as ``["a", 0, "b"]``. A key may lack its quotes, which shells remove."""
    if not _PATH.fullmatch(path):
        raise ConfigError(f"{path!r} names no setting. An override looks like {_EXAMPLES}.")
    steps = re.finditer(_STEP, path)
    return [int(step[2]) if step[2] else step[step.lastindex or 0] for step in steps]


def flat(settings: Mapping[str, Any], path: str = "root") -> dict[str, Any]:
    """Nested `settings` by their paths."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= flat(value, f"{path}.{name}") if isinstance(value, Mapping) else {f"{path}.{name}": value}
    return found


def apply_override(text: str) -> None:
    """Replace the setting that `text` names."""
    path, equals, value = (part.strip() for part in text.partition("="))
    keys = keys_of(path)
    if not (equals and value):
        raise ConfigError(f"{path} is given no value. An override looks like {_EXAMPLES}, without spaces.")
    root.override(keys, _value_of(value, path, lookup(root, keys)))


def _value_of(text: str, path: str, current: Any) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Shells remove quotes too, so plain text stands for itself where text is expected.
        # But what holds a quotation, or opens a bracket where anything may stand, is a literal gone wrong.
        is_text = isinstance(current, str) or (current is None and text[0] not in "[({")
        if is_text and not _QUOTATION.search(text):
            return text
    raise ConfigError(
        f"The value of {path} must be a Python literal, such as 0.1, True, 'text' or [1, 2], not {text!r}."
    )
