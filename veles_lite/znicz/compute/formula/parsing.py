"""Parses the text of a formula into terms. Python's parser reads it, and nothing ever executes it."""

from __future__ import annotations

import ast
import functools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint
from veles_lite.znicz.compute.formula.primitives import COMPOSITES, PRIMITIVES
from veles_lite.znicz.compute.formula.terms import ARGUMENTS, Term, call, name, names_in, number, substituted

#: The limits on a formula's characters and nesting. A stored model's formula may come from anybody.
LONGEST, DEEPEST = 2000, 64
#: The names that a formula may call.
FUNCTIONS = sorted({*filter(str.isidentifier, PRIMITIVES), *COMPOSITES} - {"negative"})
_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_OPERATORS |= {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
#: The limit on a number in a formula, just under the largest float64.
_LARGEST_NUMBER = 1e308
#: An error message shows this many characters from the fault on.
_SHOWN_CHARACTERS = 30
#: Matches an input in the text of a formula, such as ``x1``, and captures its number.
OPERAND = re.compile(r"\bx(\d+)\b")


def parse(text: Any, names: Sequence[str], owner: object = "a layer") -> Term:
    """Return the term of a formula that may use `names`. A fault raises `ConfigError` with its position."""
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"The formula of {owner} must be text such as 'x * sigmoid(x)', not {text!r:.60}.")
    try:
        return _parse_cached(text, tuple(names))
    except _FormulaError as fault:
        cause, position = fault.args
        part = repr(text[position : position + _SHOWN_CHARACTERS]) if text[position:] else "its end"
        raise ConfigError(
            f"The formula of {owner} is wrong at character {position + 1} ({part}): {cause}"
        ) from None


def expand_formula(text: str, *arguments: Term, **others: Term) -> Term:
    """Return the term of the built-in formula `text`, with terms in the place of its names.

    `arguments` replace ``a``, ``b`` and ``c``, and each of `others` replaces the name of its keyword.
    """
    values = dict(zip(ARGUMENTS, arguments, strict=False)) | others
    return substituted(_parse_cached(text, tuple(values)), {name(key): term for key, term in values.items()})


class _FormulaError(Exception):
    """A mistake in a formula. Its arguments are the cause and the position in the text."""


@functools.lru_cache(maxsize=512)
def _parse_cached(text: str, names: tuple[str, ...]) -> Term:
    if len(text) > LONGEST:
        raise _FormulaError(f"it is longer than {LONGEST:,} characters.", LONGEST)
    # Line breaks become spaces, so that Python's column numbers are positions in `text`.
    line = "".join(" " if character.isspace() else character for character in text)
    for position, character in enumerate(line):
        if character == "#" or not (character.isascii() and character.isprintable()):
            raise _FormulaError("a formula has no such character.", position)
    indent = len(line) - len(line.lstrip())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line.strip(), mode="eval").body
    except SyntaxError as error:
        raise _FormulaError(
            f"{error.msg}.", indent + error.offset - 1 if error.offset else len(text)
        ) from None
    except (MemoryError, RecursionError):
        raise _FormulaError(f"it is nested more than {DEEPEST} deep.", indent) from None
    try:
        return _term_of(tree, names, 1)
    except _FormulaError as fault:
        cause, position = fault.args
        raise _FormulaError(cause, indent + position) from None


def _term_of(node: ast.expr, names: tuple[str, ...], depth: int) -> Term:
    def terms_of(*children: ast.expr) -> list[Term]:
        return [_term_of(child, names, depth + 1) for child in children]

    if depth > DEEPEST:
        raise _FormulaError(f"it is nested more than {DEEPEST} deep.", node.col_offset)
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            if abs(value) > _LARGEST_NUMBER:
                raise _FormulaError("the number is too large.", node.col_offset)
            return number(value)
        case ast.Name(word) if word in names:
            return name(word)
        case ast.Name("pi"):
            return number(math.pi)
        case ast.Name(word):
            hint = f"Call it, as in {word}(x)." if word in FUNCTIONS else nearest_hint(word, names)
            raise _FormulaError(f"{word!r} is no input or parameter. {hint}", node.col_offset)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return (
                call("negative", *terms_of(operand)) if isinstance(sign, ast.USub) else terms_of(operand)[0]
            )
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            if (symbol := _OPERATORS.get(type(operator))) is None:
                raise _FormulaError(
                    f"the operators are {' '.join(_OPERATORS.values())}.", left.end_col_offset
                )
            operands = terms_of(left, right)
            return expand_formula("1 - (a == b)", *operands) if symbol == "!=" else call(symbol, *operands)
        case ast.IfExp(condition, if_true, if_false):
            return call("where", *terms_of(condition, if_true, if_false))
        case ast.Call(ast.Name(function), arguments, []):
            _check_call(function, len(arguments), node.col_offset)
            if function in COMPOSITES:
                return expand_formula(COMPOSITES[function], *terms_of(*arguments))
            return call(function, *terms_of(*arguments))
    raise _FormulaError(
        "a formula has only numbers, names, operators and calls of functions.", node.col_offset
    )


def _check_call(function: str, count: int, position: int) -> None:
    if function not in FUNCTIONS:
        raise _FormulaError(
            f"there is no function {function!r}. {nearest_hint(function, FUNCTIONS)}", position
        )
    if function in COMPOSITES:  # A composite takes as many arguments as its formula names.
        wanted = len(names_in([_parse_cached(COMPOSITES[function], tuple(ARGUMENTS))]))
    else:
        wanted = len(PRIMITIVES[function].gradients)
    if count != wanted:
        noun = "argument" if wanted == 1 else "arguments"
        raise _FormulaError(f"{function} takes {wanted} {noun}, not {count}.", position)
