"""From the name of an operator of PyTorch to the function that translates it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from veles_lite.importing.builder import Graph, Tensor

_Translator = TypeVar("_Translator", bound=Callable[..., Any])

#: These say where and how a result is stored. Its type is known without them.
_IDLE_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
#: These use only the shape and the type of a tensor.
_OF_SHAPES = ("new_", "sym_size", "sym_numel")

_translators: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """One use of an operator, with the shape and the type of its first result."""

    graph: Graph
    shape: tuple[int, ...]
    dtype: Any

    def node(self, operator: str, /, *inputs: Any, **attributes: Any) -> Any:
        return self.graph.node(operator, *inputs, **attributes)

    def formula(self, text: str, *operands: Any) -> Tensor:
        return self.graph.formula(text, *operands, dtype=self.dtype)


def translates(names: str) -> Callable[[_Translator], _Translator]:
    """Declares a function of a `Call` and the operator's arguments, for such names as ``add var.correction``.

    It serves the operator's in-place twin too. Where it gives `NotImplemented`, or does not take the
    arguments, PyTorch's decomposition is read in its place.
    """

    def declare(translator: _Translator) -> _Translator:
        _translators.update(dict.fromkeys(names.split(), translator))
        return translator

    return declare


def name_of(operator: Any) -> str:
    """Without its overload, and the marks of working in place."""
    name = operator.__name__.partition(".")[0]
    return name.strip("_").removeprefix("i") if name.endswith("__") else name.removesuffix("_")


def uses_only_shapes(operator: Any) -> bool:
    return (name := name_of(operator)).endswith("_like") or name.startswith(_OF_SHAPES)


def arguments_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of them, by name and in turn."""
    declared = operator._schema.arguments
    given = {each.name: value for each, value in zip(declared, args, strict=False)} | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def has(operator: Any) -> bool:
    return _translator_of(operator) is not None


def _translator_of(operator: Any) -> Callable[..., Any] | None:
    name = name_of(operator)
    return _translators.get(f"{name}.{operator._overloadname}", _translators.get(name))


def translated(call: Call, operator: Any, arguments: Mapping[str, Any]) -> Any:
    if (translator := _translator_of(operator)) is None:
        return NotImplemented
    declared = [each for each in operator._schema.arguments if each.name not in _IDLE_ARGUMENTS]
    args = [arguments[each.name] for each in declared if not each.kwarg_only]
    kwargs = {each.name: arguments[each.name] for each in declared if each.kwarg_only}
    try:
        inspect.signature(translator).bind(call, *args, **kwargs)
    except TypeError:
        return NotImplemented
    return translator(call, *args, **kwargs)


def module_of(node: Any) -> str:
    """The path of the module whose own code made a node of a program."""
    return str([("",), *(node.meta.get("nn_module_stack") or {}).values()][-1][0])
