"""The activation functions, each defined once as a formula from which NumPy code and kernels follow."""

import contextlib
import dataclasses
import functools
import math
import numbers
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.derivatives import gradients
from veles_lite.znicz.compute.formula.parsing import parse

__all__ = ["Activation"]


class _Formula(NamedTuple):
    """A formula in ``x``, with the defaults of its constants. ``odd`` is 1 at a sample's odd indices."""

    value: str
    alpha: float | None = None
    beta: float | None = None
    #: The derivative in terms of the output ``y``, for functions whose automatic derivative would need ``x``.
    slope: str | None = None


_FORMULAS = {
    "linear": _Formula("x"),
    "relu": _Formula("relu(x)"),
    "leaky_relu": _Formula("leaky_relu(x, alpha)", 0.01, slope="where(y > 0, 1, alpha)"),
    "tanh": _Formula("alpha * tanh(beta * x)", 1.7159, 0.6666, "alpha * beta - beta / alpha * y * y"),
    "sigmoid": _Formula("sigmoid(x)"),
    "softplus": _Formula("softplus(x)"),
    "silu": _Formula("silu(x)"),
    "gelu": _Formula("gelu(x)"),
    "relu6": _Formula("relu6(x)", slope="where(y < 6, y > 0, 0)"),
    "hardswish": _Formula("hardswish(x)"),
    "clip": _Formula("where(where(x < alpha, alpha, x) > beta, beta, where(x < alpha, alpha, x))", 0.0, 6.0),
    "log": _Formula("asinh(x)"),
    # The logarithm meets the scaled tanh at 3 in value and slope.
    "tanhlog": _Formula(
        "sign(x) * 0.242528761112 * log(305.459953195 * max(abs(x), 3)) if abs(x) > 3"
        " else 1.7159 * tanh(0.6666 * x)"
    ),
    "sincos": _Formula("where(odd, sin(x), cos(x))"),
    "mul": _Formula("alpha * x", 1.0),
}
_ALIASES = {"str": "relu"}
#: These functions have no ``activation_`` layer. On their own they are written as an ``expression``.
_WITHOUT_LAYER_TYPE = ("relu6", "hardswish", "clip")
#: The code for each name of a formula in ``ocl/elementwise/activation.cl``.
_C_NAMES = {"x": "x", "y": "y", "alpha": "alpha", "beta": "beta", "odd": "TO_VEC(index & 1)"}


@functools.cache
def _value_and_slope(function: str) -> tuple[terms.Term, terms.Term]:
    """Return the terms of a function and of its derivative, which uses the output ``y`` wherever it can."""
    formula = _FORMULAS[function]
    value = parse(formula.value, list(_C_NAMES))
    if formula.slope is not None:
        return value, parse(formula.slope, list(_C_NAMES))
    (slope,) = gradients(value, ["x"], terms.number(1))
    return value, terms.substituted(slope, {value: terms.name("y")})


@dataclasses.dataclass(frozen=True)
class Activation:
    """An activation function with its constants. The scaled tanh is ``alpha * tanh(beta * x)``."""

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
        # These derivatives are computed from the output, which is not possible with such an alpha.
        if (self.name == "tanh" and self.alpha == 0) or (self.name == "leaky_relu" and (self.alpha or 0) < 0):
            raise ConfigError(f"'alpha' of the activation {self.name!r} cannot be {self.alpha}.")

    @classmethod
    def fused(cls, name: str, alpha: float | None = None, beta: float | None = None) -> Self:
        """Return the function `name`. It must be one whose derivative can be found from its output alone."""
        activation = cls(name, alpha, beta)
        activation.require(activation.has_slope_from_output)
        return activation

    @classmethod
    def for_layer_output(cls, name: str, alpha: float | None = None, beta: float | None = None) -> Self:
        """Return the function `name`, for a layer that applies it as it stores its output.

        Unlike `fused`, it allows a derivative that needs the function's input, since the layer may never be
        trained.
        """
        activation = cls(name, alpha, beta)
        activation.require(not activation.depends_on_position)
        return activation

    @classmethod
    def of_term(cls, term: terms.Term, argument: str) -> Self | None:
        """Return the function that `term` spells out in `argument`, or None.

        Only the functions without a layer type are tried, since the others are not written as expressions.
        """
        numbers = [each.leaf for each in terms.topological_order([term]) if each.is_number]
        for name in _WITHOUT_LAYER_TYPE:
            with contextlib.suppress(ConfigError):
                found = cls(name, *(numbers[:2] if name == "clip" else ()))
                candidate = found.with_constants(found.term)
                # Equal terms are one object.
                if terms.substituted(candidate, {terms.name("x"): terms.name(argument)}) is term:
                    return found
        return None

    @property
    def is_linear(self) -> bool:
        """Whether this is the identity."""
        return self.name == "linear"

    @property
    def defines(self) -> dict[str, Any]:
        """The defines that make this the function which ``activation.cl`` computes."""
        found: dict[str, Any] = {key.upper(): value for key, value in self.constants.items()}
        for macro, term in zip(("VALUE", "SLOPE"), _value_and_slope(self.name), strict=True):
            code, (result,) = terms.as_code([term], _C_NAMES)
            found[f"ACTIVATION_{macro}"] = f"{code} return {result};"
        return found

    def with_constants(self, term: terms.Term) -> terms.Term:
        """Return `term` with this function's numbers in the place of the names ``alpha`` and ``beta``."""
        return terms.substituted(
            term, {terms.name(key): terms.number(x) for key, x in self.constants.items()}
        )

    def value(self, x: np.ndarray) -> np.ndarray:
        """Return the function of `x`."""
        return self._evaluate(self.term, np.asarray(x), None)

    def slope(self, x: np.ndarray | None, y: np.ndarray) -> Any:
        """Return the derivative at `x`, where the value is `y`. `x` may be None if `y` is enough."""
        return self._evaluate(self.slope_term, x, np.asarray(y))

    @property
    def term(self) -> terms.Term:
        """The function as a formula in ``x``, ``alpha`` and ``beta``."""
        return _value_and_slope(self.name)[0]

    @property
    def slope_term(self) -> terms.Term:
        """The derivative as a formula, which may also use the output ``y``."""
        return _value_and_slope(self.name)[1]

    @property
    def has_slope_from_output(self) -> bool:
        """Whether the derivative needs only the output, so that a layer need not keep the argument."""
        return "x" not in terms.names_in([self.slope_term])

    @property
    def depends_on_position(self) -> bool:
        """Whether the function depends on an element's position in its sample, as ``sincos`` does."""
        return "odd" in terms.names_in([self.term])

    @property
    def constants(self) -> dict[str, float]:
        """The constants that the function has, by name."""
        return {
            key: value for key, value in (("alpha", self.alpha), ("beta", self.beta)) if value is not None
        }

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that give a layer this function."""
        return {"activation": self.name, "alpha": self.alpha, "beta": self.beta}

    def require(self, can_be_fused: bool) -> None:
        """Raise `ConfigError` unless the function `can_be_fused` into the layer that was given it."""
        if not can_be_fused:
            kind = "expression" if self.name in _WITHOUT_LAYER_TYPE else f"activation_{self.name}"
            raise ConfigError(
                f"{self.name!r} cannot be fused into this layer: add an {kind!r} layer after it."
            )

    def _evaluate(self, term: terms.Term, x: Any, y: Any) -> np.ndarray:
        like = x if y is None else y
        values = {"x": x, "y": y, **self.constants}
        if self.depends_on_position:
            values["odd"] = odd_mask(like.shape[1:])
        return terms.evaluate([term], values, np.result_type(like, np.float32))[0]


def odd_mask(sample_shape: tuple[int, ...]) -> np.ndarray:
    """Return 1 for the elements of a sample at odd flat indices, and 0 for the others."""
    return np.arange(math.prod(sample_shape)).reshape(sample_shape) % 2
