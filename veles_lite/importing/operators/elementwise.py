"""Readers of ONNX's elementwise operators, which become formulas.

Where a function has no derivative, as ReLU has none at 0, the formula is written to give PyTorch's gradient.
"""

from __future__ import annotations

import functools
import math
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.builder.tensors import is_plain
from veles_lite.znicz.compute.formula.parsing import OPERAND

#: The net computes with integers as floats, which do not wrap around. So the operators fall into four tables:
#: for floats only, arithmetic that could overflow, exact for any type, and with boolean results.
_FOR_FLOATS = {
    **{name: f"{name.lower()}(x0)" for name in ("Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Softplus", "Mish")},
    **{name: f"{name.lower()}(x0)" for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "HardSwish")},
    **{name: f"{name.lower()}(x0)" for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Log1p": "log1p(x0)",
    "Expm1": "expm1(x0)",
    "Reciprocal": "1 / x0",
    "Softsign": "x0 / (1 + abs(x0))",
    "LeakyRelu": "leaky_relu(x0, x1)",
    "Elu": "leaky_relu(elu(x0), x1)",
    "Selu": "leaky_relu(elu(x0), x1) * x2",
    "Celu": "where(x0 > 0, x0, x1 * expm1(where(x0 > 0, 0, x0) / x1))",
    "Swish": "x0 * sigmoid(x1 * x0)",
    "ThresholdedRelu": "where(x0 > x1, x0, 0)",
    "Shrink": "where(x0 < -x2, x0 + x1, where(x0 > x2, x0 - x1, 0))",
}
_ARITHMETIC = {
    "Add": "x0 + x1",
    "Sub": "x0 - x1",
    "Mul": "x0 * x1",
    "Neg": "-x0",
    "Abs": "abs(x0)",
    "PRelu": "leaky_relu(x0, x1)",
}
_EXACT = {name: f"{name.lower()}(x0)" for name in ("Relu", "Sign", "Floor", "Ceil", "Round")}
_BOOLEAN = {
    "Less": "x0 < x1",
    "LessOrEqual": "x0 <= x1",
    "Greater": "x0 > x1",
    "GreaterOrEqual": "x0 >= x1",
    "Equal": "x0 == x1",
    "And": "x0 * x1",
    "Or": "x0 + x1 > 0",
    "Xor": "x0 != x1",
    "Not": "x0 == 0",
    "IsNaN": "x0 != x0",
    "IsInf": "(x0 == 1 / 0) * x1 + (x0 == -1 / 0) * x2",
}
#: The operators' attributes with their defaults. In a formula they are numbered after the inputs.
_ATTRIBUTES = {
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    "Celu": {"alpha": 1.0},
    "Swish": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
    "Shrink": {"bias": 0.0, "lambd": 0.5},
    "IsInf": {"detect_positive": 1.0, "detect_negative": 1.0},
}
_GELUS = {
    "none": "gelu(x0)",
    "tanh": f"x0 * sigmoid(x0 * ({math.sqrt(8 / math.pi)} + {math.sqrt(8 / math.pi) * 0.044715} * x0 ** 2))",
}
#: Up to this exponent, a formula computes a power exactly, by multiplying.
_LARGEST_INTEGER_POWER = 8


def _result_type(*tensors: Tensor) -> np.dtype:
    """Return the type of an operator's result. A constant does not raise the precision of the data."""
    floats = [x for x in tensors if x.dtype.kind == "f"]
    if floats:
        return min(floats, key=lambda x: x.is_constant).dtype
    return np.result_type(*(x.dtype for x in tensors))


def _float_type(*tensors: Tensor) -> np.dtype:
    """Return the result type of an operator that is defined only for floats."""
    if (dtype := _result_type(*tensors)).kind != "f":
        raise Unsupported(f"of {dtype}")
    return dtype


def _arithmetic_type(*tensors: Tensor) -> np.dtype:
    """Return the result type of arithmetic, refusing narrow integers, which would wrap around."""
    if (dtype := _result_type(*tensors)).kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4):
        raise Unsupported(f"of {dtype}, which may wrap around")
    return _exact_type(*tensors)


def _exact_type(*tensors: Tensor) -> np.dtype:
    """Return the result type, refusing integer constants that are too large for the net's floats."""
    if (dtype := _result_type(*tensors)).kind != "f" and not all(x.is_constant for x in tensors):
        for x in (x for x in tensors if x.is_constant):
            largest = max(int(known(x).max(initial=0)), int(known(x).min(initial=0)), key=abs)
            if abs(largest) > 2 / np.finfo(x.graph.dtype).eps:
                raise Unsupported(f"with the whole number {largest}, near which {x.graph.dtype} rounds")
    return dtype


def _boolean_type(*tensors: Tensor) -> type:
    return bool


def _declare(operator: str, text: str, result_type: Any) -> None:
    """Declare a reader for the formula `text`, with a signature that lists its inputs and attributes."""
    defaults = _ATTRIBUTES.get(operator, {})

    def read(graph: Graph, *inputs: Tensor, **attributes: float) -> Tensor:
        return graph.formula(text, *inputs, *(defaults | attributes).values(), dtype=result_type(*inputs))

    inputs = [f"x{index}" for index in range(len(set(OPERAND.findall(text))) - len(defaults))]
    read.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("graph", *inputs)]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    )
    reads(operator)(read)


for _table, _result in (
    (_FOR_FLOATS, _float_type),
    (_ARITHMETIC, _arithmetic_type),
    (_EXACT, _result_type),
    (_BOOLEAN, _boolean_type),
):
    for _operator, _text in _table.items():
        _declare(_operator, _text, _result)


def _fixed_number(x: Tensor) -> float | None:
    """Return the value of `x` if it is one fixed number, or else None."""
    return float(known(x).item()) if x.is_fixed and x.size == 1 else None


@reads("Div")
def _read_div(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    if (dtype := _result_type(a, b)).kind == "f":
        return graph.formula("x0 / x1", a, b, dtype=dtype)
    # A device's quotient may fall just short of an integer, so truncating it could give one too few.
    return graph.formula("round((x0 - fmod(x0, x1)) / x1)", a, b, dtype=_arithmetic_type(a, b))


@reads("Mod")
def _read_mod(graph: Graph, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return graph.formula("fmod(x0, x1)" if fmod else "mod(x0, x1)", a, b, dtype=_exact_type(a, b))


@reads("Pow")
def _read_pow(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f" and _fixed_number(b) not in range(1, _LARGEST_INTEGER_POWER + 1):
        raise Unsupported(f"of {a.dtype}, unless to one power from 1 to {_LARGEST_INTEGER_POWER}")
    return graph.formula("x0 ** x1", a, b, dtype=_arithmetic_type(a))


def _fold_inputs(text: str, result_type: Any, graph: Graph, first: Tensor, *others: Tensor) -> Tensor:
    """Combine any number of inputs from left to right, with the formula `text` of two operands."""
    return functools.reduce(lambda a, b: graph.formula(text, a, b, dtype=result_type(a, b)), others, first)


reads("Min")(functools.partial(_fold_inputs, "min(x0, x1)", _result_type))
reads("Max")(functools.partial(_fold_inputs, "max(x0, x1)", _result_type))
reads("Sum")(functools.partial(_fold_inputs, "x0 + x1", _arithmetic_type))


@reads("Mean")
def _read_mean(graph: Graph, first: Tensor, *others: Tensor) -> Tensor:
    return graph.formula(
        "x0 / x1", _fold_inputs("x0 + x1", _float_type, graph, first, *others), 1 + len(others)
    )


@reads("Where")
def _read_where(graph: Graph, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return graph.formula("where(x0, x1, x2)", condition, a, b, dtype=_result_type(a, b))


@reads("Clip")
def _read_clip(graph: Graph, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Add the two comparisons. Where the bounds cross, the upper one wins."""
    for bound, text in ((min, "where(x0 < x1, x1, x0)"), (max, "where(x0 > x1, x1, x0)")):
        x = x if bound is None else graph.formula(text, x, bound)
    return x


@reads("HardSigmoid")
def _read_hard_sigmoid(graph: Graph, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if (np.float32(alpha), beta) == (np.float32(1 / 6), 0.5):  # PyTorch's, whose kinks are at exactly 3.
        return graph.formula("hardsigmoid(x0)", x, dtype=_float_type(x))
    return graph.formula(
        "where(x0 * x1 + x2 >= 1, 1, relu(x0 * x1 + x2))", x, alpha, beta, dtype=_float_type(x)
    )


@reads("Gelu")
def _read_gelu(graph: Graph, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in _GELUS:
        raise Unsupported(f"with approximate={approximate!r:.30}")
    return graph.formula(_GELUS[approximate], x, dtype=_float_type(x))


@reads("Cast")
def _read_cast(graph: Graph, x: Tensor, *, to: Any, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Cast to the NumPy type `to`. The other two attributes concern only 8-bit floats."""
    if not is_plain(dtype := np.dtype(to)):
        raise Unsupported(f"to {'text' if dtype.kind == 'O' else dtype}")
    if np.can_cast(x.dtype, dtype) or (dtype.kind == "f" and dtype.itemsize > 2):
        return x.as_type(dtype)
    if x.is_fixed:
        with np.errstate(all="ignore"):
            return graph.constant(known(x).astype(dtype))
    if dtype.kind in "fb":
        return graph.formula("float16(x0)" if dtype.kind == "f" else "x0 != 0", x, dtype=dtype)
    if x.dtype.kind == "f":  # ONNX leaves open what becomes of a float out of range.
        return graph.formula("trunc(x0)", x, dtype=dtype)
    if dtype.kind == "u" or dtype.itemsize < 4:
        raise Unsupported(f"from {x.dtype} to {dtype}, which may wrap around")
    return x.as_type(dtype)


@reads("CastLike")
def _read_cast_like(
    graph: Graph, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _read_cast(graph, x, to=like.dtype)
