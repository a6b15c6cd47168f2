"""The functions that a formula can use, each with its NumPy code, kernel code, gradients and ONNX operator.

In these definitions, a function's arguments are ``a``, ``b`` and ``c``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: Beyond this argument, erfc is too small for the last digits of its polynomial to matter.
_ERFC_RANGE = 10


class Primitive(NamedTuple):
    """A function that both backends compute directly."""

    numpy: Callable[..., Any]
    #: The function in OpenCL C, on arguments of the type ``vec``.
    code: str
    #: For each argument, a formula for its share of ``g``, the gradient at the result ``y``; or None for 0.
    #: If it needs only ``y``, a layer can fuse the function into its output and need not keep the argument.
    gradients: tuple[str | None, ...]
    #: An ONNX operator, or else a formula of functions that have one.
    onnx: str
    #: Whether `numpy`, `code` and `onnx` give truth values, which count as 1 and 0.
    compares: bool = False


@functools.cache
def _scaled_erfc() -> Any:
    """Return ``erfc(z) exp(z**2)`` as a polynomial in ``2 / (2 + z)``, good to 1e-14. NumPy has no erfc."""

    @np.vectorize
    def exact(t: float) -> float:
        z = 2 / t - 2
        return math.erfc(z) * math.exp(z * z)

    return np.polynomial.Chebyshev.interpolate(exact, 22, domain=(2 / (2 + _ERFC_RANGE), 1))


def _erfc(x: Any) -> Any:
    z = np.abs(x, dtype=np.float64)
    tail = _scaled_erfc()(2 / (2 + np.minimum(z, _ERFC_RANGE))) * np.exp(-z * z)
    return np.where(x < 0, 2 - tail, tail)


def _erf(x: Any) -> Any:
    # Near 0, 1 - erfc(x) would lose its digits, so the Taylor series is used there.
    series = 2 / math.sqrt(math.pi) * x * (1 - x * x / 3 + x**4 / 10)
    return np.where(np.abs(x) < 0.005, series, 1 - _erfc(x))


def _comparison(numpy: Callable[..., Any], sign: str, onnx: str) -> Primitive:
    return Primitive(numpy, f"{{a}} {sign} {{b}}", (None, None), onnx, compares=True)


def _extreme(numpy: Callable[..., Any], sign: str, onnx: str) -> Primitive:
    """Return min or max. As in PyTorch, NaN wins, and equal arguments share the gradient."""
    gradients = (f"where(a == b, g / 2, g * (a {sign} b))", f"where(a == b, g / 2, g * (b {sign} a))")
    return Primitive(numpy, f"{{a}} {sign} {{b}} || {{a}} != {{a}} ? {{a}} : {{b}}", gradients, onnx)


_ERF_DERIVATIVE = f"{2 / math.sqrt(math.pi)} * exp(-(a * a))"

PRIMITIVES = {
    "+": Primitive(np.add, "{a} + {b}", ("g", "g"), "Add"),
    "-": Primitive(np.subtract, "{a} - {b}", ("g", "-g"), "Sub"),
    "*": Primitive(np.multiply, "{a} * {b}", ("g * b", "g * a"), "Mul"),
    "/": Primitive(np.divide, "{a} / {b}", ("g / b", "-g * y / b"), "Div"),
    "**": Primitive(
        np.power,
        "vec_pow({a}, {b})",
        ("where(b == 0, 0, g * b * a ** (b - 1))", "where(a == 0, 0, g * y * log(a))"),
        "Pow",
    ),
    "<": _comparison(np.less, "<", "Less"),
    "<=": _comparison(np.less_equal, "<=", "LessOrEqual"),
    ">": _comparison(np.greater, ">", "Greater"),
    ">=": _comparison(np.greater_equal, ">=", "GreaterOrEqual"),
    "==": _comparison(np.equal, "==", "Equal"),
    "negative": Primitive(np.negative, "-{a}", ("-g",), "Neg"),
    "where": Primitive(np.where, "{a} ? {b} : {c}", (None, "where(a, g, 0)", "where(a, 0, g)"), "Where"),
    "min": _extreme(np.minimum, "<", "Min"),
    "max": _extreme(np.maximum, ">", "Max"),
    "abs": Primitive(np.abs, "vec_abs({a})", ("g * sign(a)",), "Abs"),
    "sqrt": Primitive(np.sqrt, "vec_sqrt({a})", ("g / (2 * y)",), "Sqrt"),
    "exp": Primitive(np.exp, "vec_exp({a})", ("g * y",), "Exp"),
    "expm1": Primitive(np.expm1, "vec_expm1({a})", ("g * (y + 1)",), "exp(a) - 1"),
    "log": Primitive(np.log, "vec_log({a})", ("g / a",), "Log"),
    "log1p": Primitive(np.log1p, "vec_log1p({a})", ("g / (1 + a)",), "log(1 + a)"),
    "sin": Primitive(np.sin, "vec_sin({a})", ("g * cos(a)",), "Sin"),
    "cos": Primitive(np.cos, "vec_cos({a})", ("-g * sin(a)",), "Cos"),
    "tan": Primitive(np.tan, "vec_tan({a})", ("g * (1 + y * y)",), "Tan"),
    "asin": Primitive(np.arcsin, "vec_asin({a})", ("g / sqrt(1 - a * a)",), "Asin"),
    "acos": Primitive(np.arccos, "vec_acos({a})", ("-g / sqrt(1 - a * a)",), "Acos"),
    "atan": Primitive(np.arctan, "vec_atan({a})", ("g / (1 + a * a)",), "Atan"),
    "sinh": Primitive(np.sinh, "vec_sinh({a})", ("g * cosh(a)",), "Sinh"),
    "cosh": Primitive(np.cosh, "vec_cosh({a})", ("g * sinh(a)",), "Cosh"),
    "tanh": Primitive(np.tanh, "vec_tanh({a})", ("g * (1 - y * y)",), "Tanh"),
    "asinh": Primitive(np.arcsinh, "vec_asinh({a})", ("g / sqrt(a * a + 1)",), "Asinh"),
    "acosh": Primitive(np.arccosh, "vec_acosh({a})", ("g / sqrt(a * a - 1)",), "Acosh"),
    "atanh": Primitive(np.arctanh, "vec_atanh({a})", ("g / (1 - a * a)",), "Atanh"),
    "detach": Primitive(np.positive, "{a}", (None,), "Identity"),
    "floor": Primitive(np.floor, "vec_floor({a})", (None,), "Floor"),
    "round": Primitive(np.rint, "vec_rint({a})", (None,), "Round"),
    "fmod": Primitive(np.fmod, "vec_fmod({a}, {b})", ("g", "-g * trunc(a / b)"), "Mod"),
    "float16": Primitive(lambda a: a.astype(np.float16), "vec_float16({a})", ("g",), "Cast"),
    "erf": Primitive(_erf, "vec_erf({a})", (f"g * {_ERF_DERIVATIVE}",), "Erf"),
    "erfc": Primitive(_erfc, "vec_erfc({a})", (f"g * -{_ERF_DERIVATIVE}",), "1 - erf(a)"),
    "relu": Primitive(lambda a: np.maximum(a, 0), "vec_relu({a})", ("g * (y > 0)",), "Relu"),
    "sigmoid": Primitive(
        lambda a: 1 / (1 + np.exp(-a)), "1 / (1 + vec_exp(-{a}))", ("g * (y * (1 - y))",), "Sigmoid"
    ),
    "softplus": Primitive(
        lambda a: np.logaddexp(0, a),
        "vec_relu({a}) + vec_log1p(vec_exp(-vec_abs({a})))",
        ("g * -expm1(-y)",),
        "Softplus",
    ),
}

#: The functions that are defined by formulas of the primitives.
COMPOSITES = {
    "sign": "(a > 0) - (a < 0)",
    "ceil": "-floor(-a)",
    "trunc": "where(a < 0, ceil(a), floor(a))",
    "mod": "where(sign(fmod(a, b)) * sign(b) < 0, fmod(a, b) + b, fmod(a, b))",
    "clip": "where(a < b, b, where(a > c, c, a))",
    "leaky_relu": "where(a > 0, a, b * a)",
    "relu6": "where(relu(a) >= 6, 6, relu(a))",
    "hardsigmoid": "relu6(a + 3) / 6",
    "hardswish": "a * hardsigmoid(a)",
    "elu": "where(a > 0, a, expm1(where(a > 0, 0, a)))",
    "silu": "a * sigmoid(a)",
    "gelu": f"a * (erfc(a * -{math.sqrt(0.5)}) * 0.5)",
    "mish": "a * tanh(softplus(a))",
}
