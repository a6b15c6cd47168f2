"""Names and arguments of PyTorch's operators, and the call of an operator's translator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from veles_lite.importing.builder import Call
from veles_lite.importing.builder.registry import READERS, TRANSLATORS

#: Operators whose result has the values of their input, in the same order.
RESHAPES = """alias clone contiguous flatten lift_fresh_copy reshape reshape_as squeeze unflatten unsqueeze
    view_as _unsafe_view"""
#: Operators that leave a parameter the same parameter, so that a layer can still own it.
VIEWS = {*RESHAPES.split(), "view", "permute", "transpose", "t", "to", "_to_copy", "type_as"}
#: Arguments that only say where and how a result is stored. The trace already gives the result's type.
_IGNORED_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
#: The beginnings of the names of operators that use only a tensor's shape and type.
_SHAPE_OPERATORS = ("new_", "sym_size", "sym_numel")
_PYTORCH_NAMESPACES = ("aten", "prims", "higher_order")


def name_of(operator: Any) -> str:
    """Return the operator's name without overload or in-place marks: ``add`` for ``add_.Tensor``.

    Another library's operator keeps its namespace, so that ``mylib::relu`` is never taken for PyTorch's.
    """
    name = operator.__name__.partition(".")[0]
    # Python's operators look like __and__, or like __iand__ if they work in place.
    name = name.strip("_").removeprefix("i") if name.endswith("__") else name.removesuffix("_")
    namespace = getattr(operator, "namespace", "aten")
    return name if namespace in _PYTORCH_NAMESPACES else f"{namespace}::{name}"


def uses_only_shapes(operator: Any) -> bool:
    """Whether the operator ignores its tensor's values, as ``zeros_like`` and ``new_ones`` do."""
    name = name_of(operator)
    return "::" not in name and (name.endswith("_like") or name.startswith(_SHAPE_OPERATORS))


def arguments_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call by name, in the order of the operator's schema, with its defaults."""
    declared = operator._schema.arguments
    given = {each.name: value for each, value in zip(declared, args, strict=False)} | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def translator_of(operator: Any) -> Callable[..., Any] | None:
    READERS.load()  # Some translators import readers, which must not displace those that a user has declared.
    name, translators = name_of(operator), TRANSLATORS.load()
    return translators.get(f"{name}.{operator._overloadname}", translators.get(name))


def translate(call: Call, operator: Any, arguments: Mapping[str, Any]) -> Any:
    """Return what the operator's translator gives, or `NotImplemented` if none takes these arguments."""
    if (translator := translator_of(operator)) is None:
        return NotImplemented
    declared = [each for each in operator._schema.arguments if each.name not in _IGNORED_ARGUMENTS]
    args = [arguments[each.name] for each in declared if not each.kwarg_only]
    kwargs = {each.name: arguments[each.name] for each in declared if each.kwarg_only}
    try:
        inspect.signature(translator).bind(call, *args, **kwargs)
    except TypeError:
        return NotImplemented
    return translator(call, *args, **kwargs)


def module_of(node: Any) -> str:
    """Return the path, such as ``layer1.0``, of the module whose own code made a node of a program."""
    stack = node.meta.get("nn_module_stack")
    return str(list(stack.values())[-1][0]) if stack else ""
