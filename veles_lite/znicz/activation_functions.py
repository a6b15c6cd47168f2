"""The table of activation functions. ``ocl/activation.cl`` holds their twins."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import ConfigError

__all__ = ["Activation"]


class _Formula(NamedTuple):
    """``value(x, alpha, beta)`` and ``slope(x, y, alpha, beta)``, with the constants' defaults."""

    value: Callable[..., Any]
    slope: Callable[..., Any]
    alpha: float | None = None
    beta: float | None = None
    #: Whether the slope needs only the output, so that a layer can apply the function in its store.
    fusable: bool = True


def _logistic(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


@functools.cache
def _scaled_erfc() -> Any:
    """``erfc(z) exp(z**2)`` as a polynomial in ``2 / (2 + z)``, good to 1e-14. NumPy has no erfc."""
    exact = np.vectorize(lambda t: math.erfc(z := 2 / t - 2) * math.exp(z * z))
    return np.polynomial.Chebyshev.interpolate(exact, 22, domain=(2 / (2 + _ERFC_RANGE), 1))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    z = np.abs(x, dtype=np.float64) / math.sqrt(2)
    tail = _scaled_erfc()(2 / (2 + np.minimum(z, _ERFC_RANGE))) * np.exp(-z * z) / 2
    return np.where(x < 0, tail, 1 - tail).astype(x.dtype)


def _tanhlog(x: np.ndarray) -> np.ndarray:
    tail = np.sign(x) * _TAIL_HEIGHT * np.log(_TAIL_RATE * np.maximum(np.abs(x), 3))
    return np.where(np.abs(x) > 3, tail, Activation("tanh").value(x))


def _tanhlog_slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) > 3, _TAIL_HEIGHT / np.maximum(np.abs(x), 3), Activation("tanh").slope(x, y))


def _is_odd(x: np.ndarray) -> np.ndarray:
    """Which places of a flattened sample are odd."""
    return np.arange(math.prod(x.shape[1:])).reshape(x.shape[1:]) % 2 == 1


_ERFC_RANGE = 10
#: With these, the logarithm meets the scaled tanh at 3 in value and slope.
_TAIL_HEIGHT, _TAIL_RATE = 0.242528761112, 305.459953195

_FORMULAS = {
    "linear": _Formula(lambda x, a, b: x, lambda x, y, a, b: 1),
    "relu": _Formula(lambda x, a, b: np.maximum(x, 0), lambda x, y, a, b: y > 0),
    "leaky_relu": _Formula(
        lambda x, a, b: np.where(x < 0, a * x, x),
        lambda x, y, a, b: np.where(y > 0, 1, y.dtype.type(a)),
        0.01,
    ),
    "tanh": _Formula(
        lambda x, a, b: a * np.tanh(b * x), lambda x, y, a, b: a * b - b / a * y * y, 1.7159, 0.6666
    ),
    "sigmoid": _Formula(lambda x, a, b: _logistic(x), lambda x, y, a, b: y * (1 - y)),
    "softplus": _Formula(lambda x, a, b: np.logaddexp(0, x), lambda x, y, a, b: -np.expm1(-y)),
    "silu": _Formula(
        lambda x, a, b: x * _logistic(x), lambda x, y, a, b: y + _logistic(x) * (1 - y), fusable=False
    ),
    "gelu": _Formula(
        lambda x, a, b: x * _normal_cdf(x),
        lambda x, y, a, b: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        fusable=False,
    ),
    "log": _Formula(lambda x, a, b: np.arcsinh(x), lambda x, y, a, b: 1 / np.hypot(x, 1), fusable=False),
    "tanhlog": _Formula(lambda x, a, b: _tanhlog(x), lambda x, y, a, b: _tanhlog_slope(x, y), fusable=False),
    "sincos": _Formula(
        lambda x, a, b: np.where(_is_odd(x), np.sin(x), np.cos(x)),
        lambda x, y, a, b: np.where(_is_odd(x), np.cos(x), -np.sin(x)),
        fusable=False,
    ),
    "mul": _Formula(lambda x, a, b: a * x, lambda x, y, a, b: a, 1.0),
}
_ALIASES = {"str": "relu"}


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function of the table with its constants. The scaled tanh is ``alpha * tanh(beta * x)``."""

    name: str = "linear"
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _ALIASES.get(self.name, self.name))
        if self.name not in _FORMULAS:
            raise ConfigError(f"There is no activation {self.name!r}. {nearest_hint(self.name, _FORMULAS)}")
        for constant in ("alpha", "beta"):
            given, default = getattr(self, constant), getattr(_FORMULAS[self.name], constant)
            if default is None and given is not None:
                raise ConfigError(f"The activation {self.name!r} has no constant {constant!r}.")
            if given is not None and not (isinstance(given, numbers.Real) and math.isfinite(given)):
                raise ConfigError(f"{constant!r} of the activation {self.name!r} is a number, not {given!r}.")
            object.__setattr__(self, constant, default if given is None else float(given))
        # These slopes are worked out from the output, which would no longer tell them.
        if (self.name == "tanh" and self.alpha == 0) or (self.name == "leaky_relu" and (self.alpha or 0) < 0):
            raise ConfigError(f"'alpha' of the activation {self.name!r} cannot be {self.alpha}.")

    @classmethod
    def fused(cls, name: str, alpha: float | None = None, beta: float | None = None) -> Self:
        """The function `name`, which must be one that a layer can apply as it stores its output."""
        activation = cls(name, alpha, beta)
        if not _FORMULAS[name].fusable:
            raise ConfigError(
                f"{name!r} cannot be fused into a layer: add an 'activation_{name}' layer after it."
            )
        return activation

    @property
    def is_linear(self) -> bool:
        return self.name == "linear"

    @property
    def defines(self) -> dict[str, Any]:
        """What selects this function in ``activation.cl``."""
        constants = {"ALPHA": self.alpha, "BETA": self.beta}
        return {f"ACTIVATION_{self.name.upper()}": 1} | {k: v for k, v in constants.items() if v is not None}

    def value(self, x: np.ndarray) -> np.ndarray:
        return _FORMULAS[self.name].value(x, self.alpha, self.beta)

    def slope(self, x: np.ndarray | None, y: np.ndarray) -> Any:
        """The derivative at `x`, where the value is `y`. Fusable functions take None for `x`."""
        return _FORMULAS[self.name].slope(x, y, self.alpha, self.beta)
