"""Differentiates a formula symbolically, in reverse mode. The gradients are formulas too."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.znicz.compute.formula.parsing import expand_formula
from veles_lite.znicz.compute.formula.primitives import PRIMITIVES
from veles_lite.znicz.compute.formula.terms import Term, call, in_order, name, number


def gradients(result: Term, names: Sequence[str], errors: Term) -> list[Term]:
    """Return the gradient at each of `names`, given that the gradient at `result` is `errors`."""
    gradient_at = {result: errors}
    for term in reversed(in_order([result])):
        if not term.arguments or term not in gradient_at:
            continue
        for argument, formula in zip(term.arguments, PRIMITIVES[term.function].gradients, strict=True):
            if formula is not None and not argument.is_number:
                share = expand_formula(formula, *term.arguments, y=term, g=gradient_at[term])
                gradient_at[argument] = (
                    call("+", gradient_at[argument], share) if argument in gradient_at else share
                )
    return [gradient_at.get(name(each), number(0)) for each in names]
