"""The table of activation functions. ``ocl/activation.cl`` holds their twins."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite._spelling import nearest_hint
from veles_lite.error import ConfigError

__all__ = ["Activation"]


class _Formula(NamedTuple):
    """``value(x, alpha, beta)`` and ``slope(x, y, alpha, beta)``, with the constants' defaults."""

    value: Callable[..., np.ndarray]
    slope: Callable[..., Any]
    alpha: float | None = None
    beta: float | None = None
    #: Whether the slope needs only the output, so that a layer can apply the function in its store.
    fusable: bool = True


_FORMULAS = {
    "linear": _Formula(lambda x, a, b: x, lambda x, y, a, b: 1),
    "relu": _Formula(lambda x, a, b: np.maximum(x, 0), lambda x, y, a, b: y > 0),
    "tanh": _Formula(
        lambda x, a, b: a * np.tanh(b * x), lambda x, y, a, b: a * b - b / a * y * y, 1.7159, 0.6666
    ),
    "sigmoid": _Formula(lambda x, a, b: np.exp(-np.logaddexp(0, -x)), lambda x, y, a, b: y * (1 - y)),
    "softplus": _Formula(lambda x, a, b: np.logaddexp(0, x), lambda x, y, a, b: -np.expm1(-y)),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function of the table with its constants. The scaled tanh is ``alpha * tanh(beta * x)``."""

    name: str = "linear"
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        if self.name not in _FORMULAS:
            raise ConfigError(f"There is no activation {self.name!r}. {nearest_hint(self.name, _FORMULAS)}")
        for constant in ("alpha", "beta"):
            given, default = getattr(self, constant), getattr(_FORMULAS[self.name], constant)
            if default is None and given is not None:
                raise ConfigError(f"The activation {self.name!r} has no constant {constant!r}.")
            object.__setattr__(self, constant, default if given is None else float(given))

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
