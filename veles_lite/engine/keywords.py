"""Which keywords a unit's constructor takes, although it passes ``**kwargs`` on to its bases."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable
from types import FunctionType

from veles_lite.error import UnknownKeywordError
from veles_lite.support.spelling import nearest_hint

#: Stands for keywords whose names cannot be known.
_ANY = "**"


def keywords_of(cls: type) -> set[str]:
    """The keywords that the constructors of `cls` and its bases name."""
    return set(_named_by(cls)) - {"self", "workflow", _ANY}


def takes_unnamed_keywords(cls: type) -> bool:
    return _ANY in _named_by(cls)


@functools.lru_cache(maxsize=512)
def required_keywords(cls: type) -> tuple[str, ...]:
    parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is p.empty)


def refuse_unknown_keywords(unit: object, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword not in (valid := keywords_of(type(unit))) and not takes_unnamed_keywords(type(unit)):
            raise UnknownKeywordError(f"{unit} takes no keyword {keyword!r}. {nearest_hint(keyword, valid)}")


@functools.lru_cache(maxsize=512)
def _named_by(cls: type) -> frozenset[str]:
    names: set[str] = set()
    for base in cls.__mro__:
        names.update(vars(base).get("KEYWORDS", ()))
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            names |= _named_in(inspect.unwrap(constructor))
    return frozenset(names)


@functools.lru_cache(maxsize=512)
def _named_in(constructor: FunctionType) -> frozenset[str]:
    found = inspect.getfullargspec(constructor)
    names = {*found.args, *found.kwonlyargs}
    if found.varkw and "get" in constructor.__code__.co_names:
        names |= _fetched(constructor, f"{found.varkw}.get")
    return frozenset(names)


def _fetched(constructor: FunctionType, getter: str) -> set[str]:
    """Units written for VELES name a keyword only in ``kwargs.get("name")``."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(constructor)))
    except (OSError, SyntaxError):
        return {_ANY}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    keys = (call.args[0] for call in calls if call.args and ast.unparse(call.func) == getter)
    return {str(key.value) if isinstance(key, ast.Constant) else _ANY for key in keys}
