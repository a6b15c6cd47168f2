"""Differentiates a formula symbolically, in reverse mode. The gradients are formulas too."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.znicz.compute.formula.parsing import expand_formula
from veles_lite.znicz.compute.formula.primitives import PRIMITIVES
from veles_lite.znicz.compute.formula.terms import Term, call, name, number, topological_order


def gradients(result: Term, names: Sequence[str], result_gradient: Term) -> list[Term]:
    """Return the loss's gradient with respect to each of `names`, from that with respect to `result`."""
    gradient_of = {result: result_gradient}
    for term in reversed(topological_order([result])):
        if not term.arguments or term not in gradient_of:
            continue
        for argument, rule in zip(term.arguments, PRIMITIVES[term.function].gradients, strict=True):
            if rule is None or argument.is_number:
                continue
            # In a primitive's rule, y is the primitive's result and g is the gradient with respect to y.
            contribution = expand_formula(rule, *term.arguments, y=term, g=gradient_of[term])
            if argument in gradient_of:
                contribution = call("+", gradient_of[argument], contribution)
            gradient_of[argument] = contribution
    return [gradient_of.get(name(each), number(0)) for each in names]
