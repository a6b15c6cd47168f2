"""The gradients of a formula, as further terms."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.znicz.compute.formula.parsing import applied
from veles_lite.znicz.compute.formula.primitives import PRIMITIVES
from veles_lite.znicz.compute.formula.terms import Term, call, in_order, name, number


def gradients(result: Term, names: Sequence[str], errors: Term) -> list[Term]:
    """Return the gradient at each of `names`, given that the gradient at `result` is `errors`."""
    found = {result: errors}
    for term in reversed(in_order([result])):
        if not term.arguments or term not in found:
            continue
        for argument, formula in zip(term.arguments, PRIMITIVES[term.function].gradients, strict=True):
            if formula is not None and not argument.is_number:
                share = applied(formula, *term.arguments, y=term, g=found[term])
                found[argument] = call("+", found[argument], share) if argument in found else share
    return [found.get(name(each), number(0)) for each in names]
