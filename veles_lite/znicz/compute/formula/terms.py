"""A formula as a graph of terms, and its value in NumPy and in OpenCL C."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from veles_lite.znicz.compute.formula.primitives import PRIMITIVES

#: The names of a function's arguments, in order, in the formulas of `primitives`.
ARGUMENTS = "abc"
#: A whole power up to this one becomes a product, which is quicker and works for negative bases.
_MOST_FACTORS = 8


class Term:
    """A node of a formula: either a primitive `function` of `arguments`, or a `leaf`.

    A leaf is a number or a name. Equal terms are one object, so what a formula and its derivatives share
    is computed once.
    """

    #: All terms that are alive, by their contents.
    _instances: WeakValueDictionary[Any, Term] = WeakValueDictionary()

    function: str
    arguments: tuple[Term, ...]
    leaf: Any

    def __new__(cls, function: str = "", arguments: tuple[Term, ...] = (), leaf: Any = None) -> Term:
        term = super().__new__(cls)
        term.function, term.arguments, term.leaf = function, arguments, leaf
        # Unlike the numbers themselves, their reprs tell 0.0 from -0.0, and make NaN equal to NaN.
        return cls._instances.setdefault((function, arguments, repr(leaf)), term)

    def __reduce__(self) -> tuple[Any, ...]:
        return Term, (self.function, self.arguments, self.leaf)

    @property
    def is_number(self) -> bool:
        """Whether the term is a constant."""
        return isinstance(self.leaf, float)

    @property
    def is_comparison(self) -> bool:
        """Whether the term is a comparison, whose value is 1 or 0."""
        return bool(self.function) and PRIMITIVES[self.function].compares


def number(value: float) -> Term:
    """Return the term for a constant."""
    return Term(leaf=float(value))


def name(text: str) -> Term:
    """Return the term for a variable."""
    return Term(leaf=text)


def call(function: str, *arguments: Term) -> Term:
    """Return the primitive `function` of `arguments`, simplified.

    Constants are folded in float64, factors of 1 are dropped, and small whole powers become products.
    """
    first, last = arguments[0], arguments[-1]
    if all(argument.is_number for argument in arguments):
        with np.errstate(all="ignore"):
            return number(PRIMITIVES[function].numpy(*(np.float64(each.leaf) for each in arguments)))
    if function in ("*", "/", "**") and last.leaf == 1:
        return first
    if function == "*" and first.leaf == 1:
        return last
    if function == "**" and last.leaf in range(2, _MOST_FACTORS + 1):
        return call("*", call("**", first, number(last.leaf - 1)), first)
    return Term(function, arguments)


def topological_order(results: Iterable[Term]) -> list[Term]:
    """Return all terms that `results` need in topological order: each once, and after its arguments."""
    # The search keeps its own stack, since derivatives can be nested deeper than Python may recurse.
    done: dict[Term, None] = {}
    stack = list(results)[::-1]
    while stack:
        if missing := [argument for argument in stack[-1].arguments if argument not in done]:
            stack += missing[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def names_in(results: Iterable[Term]) -> list[str]:
    """Return the variables that `results` use, each once."""
    return [term.leaf for term in topological_order(results) if isinstance(term.leaf, str)]


def evaluate_with(results: Sequence[Term], compute: Callable[..., Any]) -> list[Any]:
    """Return the value of each of `results`, computed from the leaves up.

    ``compute(term, *argument_values)`` gives the value of one term, and is called once for each.
    """
    values: dict[Term, Any] = {}
    order = topological_order(results)
    last_user = {argument: term for term in order for argument in term.arguments}
    for term in order:
        values[term] = compute(term, *(values[argument] for argument in term.arguments))
        for argument in set(term.arguments).difference(results):
            if last_user[argument] is term:  # The value may be a large array, so it is freed early.
                del values[argument]
    return [values[term] for term in results]


def substituted(result: Term, replacements: Mapping[Term, Term]) -> Term:
    """Return `result` with each term among `replacements` replaced."""

    def compute(term: Term, *arguments: Term) -> Term:
        return replacements.get(term) or (call(term.function, *arguments) if arguments else term)

    return evaluate_with([result], compute)[0]


def evaluate(results: Sequence[Term], values: Mapping[str, Any], dtype: np.dtype) -> list[np.ndarray]:
    """Return `results` as NumPy computes them from the `values` of the variables."""

    def compute(term: Term, *arguments: np.ndarray) -> np.ndarray:
        if arguments:
            return np.asarray(PRIMITIVES[term.function].numpy(*arguments), dtype)
        return np.asarray(term.leaf if term.is_number else values[term.leaf], dtype)

    with np.errstate(all="ignore"):  # Both sides of a ``where`` are computed.
        return evaluate_with(results, compute)


def as_code(results: Sequence[Term], sources: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return statements of OpenCL C, and the C variables that then hold `results`.

    `sources` has the code that loads each variable of the formulas.
    """
    statements: list[str] = []
    # The code of each comparison, which ``where`` tests directly instead of through its 1 or 0.
    tests: dict[str, str] = {}

    def compute(term: Term, *arguments: str) -> str:
        variable = f"t{len(statements)}"
        if not arguments:
            code = f"(vec)({_literal(term.leaf) if term.is_number else sources[term.leaf]})"
        else:
            if term.function == "where":
                arguments = (tests.get(arguments[0], f"{arguments[0]} != 0"), *arguments[1:])
            code = PRIMITIVES[term.function].code.format(**dict(zip(ARGUMENTS, arguments, strict=False)))
        if term.is_comparison:
            tests[variable], code = code, f"{code} ? (vec)1 : (vec)0"
        statements.append(f"const vec {variable} = {code};")
        return variable

    variables = evaluate_with(results, compute)
    return " ".join(statements), variables


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"REAL({value!r})"
    if math.isnan(value):
        return "NAN"
    return "INFINITY" if value > 0 else "-INFINITY"
