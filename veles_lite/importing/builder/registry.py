"""The tables that map an operator of ONNX or of PyTorch to the function that imports it."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from veles_lite.importing.builder.graph import Graph
    from veles_lite.importing.builder.tensors import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Stands for the result of an unsupported operator, so that the import can go on and list the others too.
UNKNOWN: Any = object()


class Unsupported(Exception):
    """Raised by a reader for a use of its operator that it cannot import exactly.

    The message follows the operator's name in the error, so write it as in ``"with a negative stride"``.
    """


class Call(NamedTuple):
    """One use of a PyTorch operator: the graph to add to, and the shape and type of its first result."""

    graph: Graph
    shape: tuple[int, ...]
    dtype: Any

    def node(self, operator: str, /, *inputs: Any, **attributes: Any) -> Any:
        """Add an ONNX operator to the graph, as `Graph.node` does."""
        return self.graph.node(operator, *inputs, **attributes)

    def formula(self, text: str, *operands: Any) -> Tensor:
        """Add an elementwise formula whose result has this call's type."""
        return self.graph.formula(text, *operands, dtype=self.dtype)


class OperatorTable:
    """Functions by the name of their operator. The built-in ones are imported from `package` on first use."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._functions: dict[str, Callable[..., Any]] = {}
        self._is_loaded = False

    def declare(self, operators: Iterable[str]) -> Callable[[_Function], _Function]:
        def decorator(function: _Function) -> _Function:
            self._functions.update(dict.fromkeys(operators, function))
            return function

        return decorator

    def load(self) -> Mapping[str, Callable[..., Any]]:
        """Return the whole table. A function that a user has declared takes the place of a built-in one."""
        if not self._is_loaded:
            declared_so_far = dict(self._functions)
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._functions.update(declared_so_far)
            self._is_loaded = True
        return self._functions


READERS = OperatorTable("veles_lite.importing.operators")
TRANSLATORS = OperatorTable("veles_lite.importing.torch.operators")


def reads(*operators: str) -> Callable[[_Function], _Function]:
    """Declare the decorated function as the reader of these ONNX operators.

    An operator outside the standard domain is named ``"domain.Operator"``. The reader is called with the
    `Graph`, a `Tensor` for each input (None for one that is left out), and the attributes as keywords. It
    returns a `Tensor`, or a tuple of them if the operator has several outputs.
    """
    return READERS.declare(operators)


def translates(names: str) -> Callable[[_Function], _Function]:
    """Declare the decorated function as the translator of the PyTorch operators that `names` lists.

    `names` is separated by spaces, as in ``"add var.correction mylib::swish"``. The translator is called with
    a `Call` and the operator's arguments, and also serves the operator's in-place form. If it does not take
    those arguments, or returns `NotImplemented`, PyTorch's decomposition of the operator is imported instead.
    """
    return TRANSLATORS.declare(names.split())


def reader_of(operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the operator's reader. An attribute that it does not take is refused rather than ignored."""
    if (reader := READERS.load().get(operator)) is None:
        raise Unsupported("")  # With no message, the error names just the operator.
    signature = inspect.signature(reader)
    try:
        signature.bind(None, *inputs, **attributes)
    except TypeError as error:
        unknown = [name for name in attributes if name not in signature.parameters]
        raise Unsupported(f"with the attribute {unknown[0]!r}" if unknown else f"({error})") from None
    return reader
