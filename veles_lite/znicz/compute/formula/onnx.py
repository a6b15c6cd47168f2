"""Exports a formula as ONNX operators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from veles_lite.net.onnx import BOOL, FLOAT, FLOAT16, Builder
from veles_lite.znicz.compute.formula.parsing import expand_formula
from veles_lite.znicz.compute.formula.primitives import PRIMITIVES
from veles_lite.znicz.compute.formula.terms import ARGUMENTS, Term, evaluate_with, name

#: The attributes that the ONNX operators of some primitives need.
_ATTRIBUTES = {"fmod": {"fmod": 1}, "float16": {"to": FLOAT16}}


def as_onnx(graph: Builder, result: Term, values: Mapping[str, Any]) -> str:
    """Add the operators that compute `result` to `graph`, and return the name of their output.

    `values` has, for each name in the formula, the name of a value of the graph or else a constant.
    """

    def compute(term: Term, *arguments: Any) -> Any:
        if not arguments:
            return term.leaf if term.is_number else values[term.leaf]
        form = PRIMITIVES[term.function].onnx
        if not form.isidentifier():  # ONNX has no such operator, so `form` is a formula of other functions.
            argument_values = dict(zip(ARGUMENTS, arguments, strict=False))
            return as_onnx(graph, expand_formula(form, *map(name, argument_values)), argument_values)
        if term.function == "where":  # Formulas have only numbers, where ONNX wants truth values.
            arguments = (graph.node("Cast", arguments[0], to=BOOL), *arguments[1:])
        value = graph.node(form, *arguments, **_ATTRIBUTES.get(term.function, {}))
        return graph.node("Cast", value, to=FLOAT) if term.is_comparison or form == "Cast" else value

    (value,) = evaluate_with([result], compute)
    return value if isinstance(value, str) else graph.node("Identity", value)
