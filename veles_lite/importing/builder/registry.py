"""From the name of an operator to the function that reads it."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

_Reader = TypeVar("_Reader", bound=Callable[..., Any])

#: What an operator gives that could not be read, or that comes after such a one.
UNKNOWN: Any = object()

_readers: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """What cannot be done exactly. The text follows the operator's name: ``"with 3 space axes"``."""


def reads(*operators: str) -> Callable[[_Reader], _Reader]:
    """Declares a function of the `Graph`, the operator's inputs and its attributes.

    An input that is left out is None. It gives a `Tensor`, or a tuple of as many outputs as it can give.
    """

    def declare(reader: _Reader) -> _Reader:
        _readers.update(dict.fromkeys(operators, reader))
        return reader

    return declare


def operators() -> list[str]:
    _load_built_ins()
    return sorted(_readers)


def reader_of(operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Callable[..., Any]:
    """An attribute that the reader does not name would be ignored, so it is refused."""
    _load_built_ins()
    if operator not in _readers:
        raise Unsupported("")
    signature = inspect.signature(_readers[operator])
    try:
        signature.bind(None, *inputs, **attributes)
    except TypeError as error:
        others = [name for name in attributes if name not in signature.parameters]
        raise Unsupported(f"with the attribute {others[0]!r}" if others else f"({error})") from None
    return _readers[operator]


@functools.cache
def _load_built_ins() -> None:
    package = importlib.import_module("veles_lite.importing.operators")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
