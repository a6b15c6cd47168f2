"""Translators of PyTorch's elementwise operators and reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from veles_lite.importing.builder import Call, Tensor, Unsupported, translates
from veles_lite.znicz.compute.formula.parsing import OPERAND

#: These operators have the same name in our formulas.
_SAME_NAME = """abs acos acosh asin asinh atan atanh ceil cos cosh detach erf erfc exp expm1 floor hardsigmoid
    hardswish log log1p mish relu relu6 sigmoid sign silu sin sinh sqrt tan tanh trunc"""
#: A formula for each operator, in which x0, x1 and x2 are all of its arguments in order.
_FORMULAS = {name: f"{name}(x0)" for name in _SAME_NAME.split()} | {
    "mul multiply": "x0 * x1",
    "div.Tensor div.Scalar true_divide": "x0 / x1",
    "pow": "x0 ** x1",
    "fmod": "fmod(x0, x1)",
    "remainder": "mod(x0, x1)",
    "neg": "-x0",
    "square": "x0 * x0",
    "reciprocal": "1 / x0",
    "rsqrt": "1 / sqrt(x0)",
    "log2": f"log(x0) / {math.log(2)}",
    "log10": f"log(x0) / {math.log(10)}",
    "maximum max.other": "max(x0, x1)",
    "minimum min.other": "min(x0, x1)",
    "eq": "x0 == x1",
    "ne": "x0 != x1",
    "lt": "x0 < x1",
    "le": "x0 <= x1",
    "gt": "x0 > x1",
    "ge": "x0 >= x1",
    "isnan": "x0 != x0",
    "logical_not": "x0 == 0",
    "logical_and": "(x0 != 0) * (x1 != 0)",
    "logical_or": "(x0 != 0) + (x1 != 0) > 0",
    "logical_xor": "(x0 != 0) != (x1 != 0)",
    "where": "where(x0, x1, x2)",
    "masked_fill": "where(x1, x2, x0)",
    "lerp": "x0 + x2 * (x1 - x0)",
    "leaky_relu": "leaky_relu(x0, x1)",
    "threshold": "where(x0 <= x1, x2, x0)",
    "softplus": "where(x0 * x1 > x2, x0, softplus(x0 * x1) / x1)",
    "log_sigmoid": "-softplus(-x0)",
}
_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min"}
_REDUCTIONS |= {"max.default": "Max", "min.default": "Min", "logsumexp": "LogSumExp"}


def _formula(text: str, call: Call, *operands: Any) -> Any:
    if len(operands) != len(set(OPERAND.findall(text))):
        return NotImplemented
    if call.dtype.kind in "iu" and call.dtype.itemsize < 4:
        raise Unsupported(f"of {call.dtype}, which may wrap around")
    return call.formula(text, *operands)


def _on_booleans(text: str, call: Call, *operands: Any) -> Tensor:
    if call.dtype.kind != "b":
        raise Unsupported("of integers")
    return call.formula(text, *operands)


for _names, _text in _FORMULAS.items():
    translates(_names)(functools.partial(_formula, _text))
for _name in ("not", "and", "or", "xor"):
    translates(f"bitwise_{_name} {_name}")(functools.partial(_on_booleans, _FORMULAS[f"logical_{_name}"]))


@translates("round")
def _round(call: Call, x: Tensor) -> Tensor:
    return call.formula("round(x0)", x)


@translates("add")
def _add(call: Call, a: Any, b: Any, alpha: float = 1, sign: str = "+") -> Any:
    text, operands = (f"x0 {sign} x1", (a, b)) if alpha == 1 else (f"x0 {sign} x2 * x1", (a, b, alpha))
    # In PyTorch, a sum of booleans is their logical or.
    return _formula(f"{text} > 0" if call.dtype.kind == "b" else text, call, *operands)


translates("sub")(functools.partial(_add, sign="-"))
translates("rsub")(lambda call, a, b, alpha=1: _add(call, b, a, alpha, "-"))


@translates("div floor_divide")
def _divide(call: Call, a: Any, b: Any, *, rounding_mode: str | None = "floor") -> Tensor:
    remainder = {"floor": "mod", "trunc": "fmod"}.get(rounding_mode or "")
    return call.formula(f"round((x0 - {remainder}(x0, x1)) / x1)" if remainder else "x0 / x1", a, b)


@translates("clamp clip clamp_min")
def _clamp(call: Call, x: Tensor, low: Any, high: Any = None) -> Any:
    return call.node("Clip", x.as_type(call.dtype), low, high)


translates("clamp_max")(lambda call, x, high: _clamp(call, x, None, high))


@translates("hardtanh")
def _hardtanh(call: Call, x: Tensor, low: float, high: float) -> Tensor:
    text = "relu6(x0)" if (low, high) == (0, 6) else "where(x0 <= x1, x1, where(x0 >= x2, x2, x0))"
    return call.formula(text, x, low, high)


@translates("gelu")
def _gelu(call: Call, x: Tensor, *, approximate: str) -> Any:
    return call.node("Gelu", x, approximate=approximate)


@translates("elu")
def _elu(call: Call, x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    if alpha == scale == input_scale == 1:
        return call.formula("elu(x0)", x)
    return call.formula("x2 * where(x0 > 0, x0, x1 * elu(x0 * x3))", x, alpha, scale, input_scale)


translates("celu")(lambda call, x, alpha: call.node("Celu", x, alpha=alpha))
translates("_prelu_kernel")(lambda call, x, slopes: call.formula("leaky_relu(x0, x1)", x, slopes))


@translates("rrelu")
def _random_relu(call: Call, x: Tensor, low: float, high: float, training: bool, generator: Any) -> Any:
    return NotImplemented if training else call.formula("leaky_relu(x0, x1)", x, (low + high) / 2)


@translates("to _to_copy type_as convert_element_type")
def cast(call: Call, x: Tensor, *_: Any) -> Any:
    """Cast `x` to the call's type. Casts between floats do nothing, since the net has one precision."""
    return x if call.dtype.kind == "f" else call.node("Cast", x, to=call.dtype)


def _axes(x: Tensor, dim: Any) -> list[int]:
    return np.atleast_1d(range(x.ndim) if dim is None or dim == [] else dim).tolist()


def _reduce(kind: str, call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return call.node(f"Reduce{kind}", cast(call, x), _axes(x, dim), keepdims=int(keepdim))


def _extreme_and_index(kind: str, call: Call, x: Tensor, dim: int, keepdim: bool) -> Any:
    values = call.node(f"Reduce{kind}", x, [dim], keepdims=int(keepdim), ties="first")
    return values, _arg_extreme(kind, call, x, dim, keepdim)


def _arg_extreme(kind: str, call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Any:
    x = x.reshaped([-1]) if dim is None else x
    return call.node(f"Arg{kind}", x, axis=dim or 0).reshaped(call.shape)


for _names, _kind in (_REDUCTIONS | {"any": "Max", "all": "Min"}).items():
    translates(_names)(functools.partial(_reduce, _kind))
for _kind in ("Max", "Min"):
    translates(f"{_kind.lower()}.dim")(functools.partial(_extreme_and_index, _kind))
    translates(f"arg{_kind.lower()}")(functools.partial(_arg_extreme, _kind))


@translates("var_mean.correction")
def variance_and_mean(call: Call, x: Tensor, dim: Any, *, correction: Any = 0, keepdim: bool = True) -> Any:
    mean = _reduce("Mean", call, x, dim, True)
    count = max(x.size // mean.size - (1 if correction is None else correction), 0)
    squares = _reduce("SumSquare", call, call.formula("x0 - x1", x, mean), dim, keepdim)
    return call.formula("x0 / x1", squares, count), mean.reshaped(squares.shape)


@translates("std_mean.correction")
def _deviation_and_mean(call: Call, x: Tensor, dim: Any, **settings: Any) -> Any:
    variance, mean = variance_and_mean(call, x, dim, **settings)
    return call.formula("where(x0 == 0, 0, sqrt(where(x0 == 0, 1, x0)))", variance), mean


translates("var.correction")(lambda call, x, dim, **settings: variance_and_mean(call, x, dim, **settings)[0])
translates("std.correction")(lambda call, x, dim, **more: _deviation_and_mean(call, x, dim, **more)[0])


@translates("linalg_vector_norm norm")
def _norm(call: Call, x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if order in (None, 1, 2):
        return _reduce(f"L{int(order or 2)}", call, x, dim, keepdim)
    if math.isinf(order):
        return _reduce("Max" if order > 0 else "Min", call, call.formula("abs(x0)", x), dim, keepdim)
    total = _reduce(
        "Sum", call, call.formula("abs(x0) ** x1" if order else "x0 != x1", x, order), dim, keepdim
    )
    return call.formula("x0 ** x1", total, 1 / order) if order else total


translates("cumsum")(lambda call, x, dim: call.node("CumSum", cast(call, x), dim))
translates("softmax _softmax")(lambda call, x, dim, _=False: call.node("Softmax", x, axis=dim))
translates("log_softmax _log_softmax")(lambda call, x, dim, _=False: call.node("LogSoftmax", x, axis=dim))
