"""Activation functions as layers of their own, made from the table in `activation_functions`."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.layer import Accesses, Settings, Shapes, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.value import Value
from veles_lite.settings import number, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation, odd_mask
from veles_lite.znicz.bases.formula import ERRORS, OUTPUT, FormulaForward, FormulaGradient, Operand
from veles_lite.znicz.compute.formula.terms import Term, call, name, substituted

__all__ = [
    "ActivationBackward",
    "ActivationForward",
    "BackwardGELU",
    "BackwardLeakyRELU",
    "BackwardLog",
    "BackwardMul",
    "BackwardRELU",
    "BackwardSiLU",
    "BackwardSigmoid",
    "BackwardSinCos",
    "BackwardSoftplus",
    "BackwardStrictRELU",
    "BackwardTanh",
    "BackwardTanhLog",
    "ForwardGELU",
    "ForwardLeakyRELU",
    "ForwardLog",
    "ForwardMul",
    "ForwardRELU",
    "ForwardSiLU",
    "ForwardSigmoid",
    "ForwardSinCos",
    "ForwardSoftplus",
    "ForwardStrictRELU",
    "ForwardTanh",
    "ForwardTanhLog",
]

#: A `ForwardMul` without a factor scales the largest magnitude in its first minibatch to this.
_FITTED_MAGNITUDE = 0.75


@functools.lru_cache(maxsize=256)
def _activation(function: str, alpha: float | None, beta: float | None) -> Activation:
    """Return an `Activation`. It is cached, since the layers ask for theirs in every step."""
    return Activation(function, alpha, beta)


class _ActivationFormula:
    """Gives the forward and the gradient unit the formula of their `activation`, and its operands."""

    input: Array
    activation: Any
    _odd_mask_: Array | None = None

    def _term(self) -> Term:
        return self.activation.term

    def _operands(self) -> dict[str, Operand]:
        shape = self.input.shape
        operands = {key: Operand(value) for key, value in self.activation.constants.items()}
        if self.activation.name == "sincos":
            if self._odd_mask_ is None or (self._odd_mask_.shape, self._odd_mask_.dtype) != (
                shape[1:],
                self.input.dtype,
            ):
                self._odd_mask_ = Array(np.array(odd_mask(shape[1:]), self.input.dtype))
            operands["odd"] = Operand(self._odd_mask_, (1, *shape[1:]))
        return operands | {"x": Operand(self.input, shape, True)}

    def _rows_to_compute(self) -> int:
        return len(self.input)  # The spare rows of a short batch stay finite, so they need no clearing.


class ActivationForward(_ActivationFormula, FormulaForward):
    """Applies the function named `FUNCTION`, with its constants `alpha` and `beta`, to each value."""

    TRAITS = inherited_traits(stepwise=True)

    alpha: float | None = setting(None, "The function's first constant, if it has one.", number())
    beta: float | None = setting(None, "The function's second constant, if it has one.", number())

    FUNCTION: ClassVar[str] = "linear"

    @property
    def activation(self) -> Activation:
        """The function with its present constants."""
        return _activation(self.FUNCTION, self.alpha, self.beta)

    def check_setting_values(self) -> None:
        super().check_setting_values()
        _activation(self.FUNCTION, self.alpha, self.beta)  # This raises if a constant is invalid.

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def attribute_settings(self) -> Settings:
        others = {
            key: value for key, value in super().attribute_settings().items() if key not in ("alpha", "beta")
        }
        return others | self.activation.constants

    def as_activation(self, node: Node) -> Settings | None:
        return None if self.activation.depends_on_position else self.activation.settings


class ActivationBackward(_ActivationFormula, FormulaGradient):
    """Multiplies `err_output` by the derivative of its forward unit's function."""

    TRAITS = inherited_traits()

    FUNCTION: ClassVar[str] = "linear"

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.activation = Activation(self.FUNCTION)
        self.demand("activation")  # So that `link_forward` links it, with the layer's constants.

    def _gradient_terms(self) -> dict[str, Term]:
        slope = substituted(self.activation.slope_term, {name("y"): name(OUTPUT)})
        return {"x": call("*", name(ERRORS), slope)}

    def _gradient_arrays(self) -> dict[str, Array]:
        return {"x": self.err_input} if self.need_err_input else {}


def _make_unit_classes(suffix: str, function: str, description: str, *aliases: str) -> tuple[Any, Any]:
    """Return the forward and the gradient class of one function."""
    body = {
        "__module__": __name__,
        "FUNCTION": function,
        "MAPPING": tuple(f"activation_{each}" for each in (function, *aliases)),
    }
    forward_doc, backward_doc = f"Computes {description}.", f"The gradient unit of `Forward{suffix}`."
    return (
        type(f"Forward{suffix}", (ActivationForward,), body | {"__doc__": forward_doc}),
        type(f"Backward{suffix}", (ActivationBackward,), body | {"__doc__": backward_doc}),
    )


ForwardRELU, BackwardRELU = _make_unit_classes(
    "RELU", "relu", "``max(x, 0)``, as ``torch.nn.ReLU`` does", "str"
)
ForwardStrictRELU, BackwardStrictRELU = ForwardRELU, BackwardRELU
ForwardLeakyRELU, BackwardLeakyRELU = _make_unit_classes(
    "LeakyRELU", "leaky_relu", "``torch.nn.LeakyReLU``, with the slope `alpha` (0.01 by default) below 0"
)
ForwardTanh, BackwardTanh = _make_unit_classes(
    "Tanh",
    "tanh",
    "``alpha * tanh(beta * x)``, by default with 1.7159 and 0.6666. Set both to 1 for ``torch.nn.Tanh``",
)
ForwardSigmoid, BackwardSigmoid = _make_unit_classes(
    "Sigmoid", "sigmoid", "``1 / (1 + exp(-x))``, as ``torch.nn.Sigmoid`` does"
)
ForwardSoftplus, BackwardSoftplus = _make_unit_classes(
    "Softplus", "softplus", "``log(1 + exp(x))``, as ``torch.nn.Softplus`` does"
)
ForwardGELU, BackwardGELU = _make_unit_classes("GELU", "gelu", "the exact GELU, as ``torch.nn.GELU`` does")
ForwardSiLU, BackwardSiLU = _make_unit_classes(
    "SiLU", "silu", "``x * sigmoid(x)``, as ``torch.nn.SiLU`` does"
)
ForwardLog, BackwardLog = _make_unit_classes(
    "Log", "log", "``asinh(x)``, which grows like a logarithm on both sides"
)
ForwardTanhLog, BackwardTanhLog = _make_unit_classes(
    "TanhLog", "tanhlog", "the scaled tanh between -3 and 3, and a logarithm that continues it beyond"
)
ForwardSinCos, BackwardSinCos = _make_unit_classes(
    "SinCos", "sincos", "``cos(x)`` of a sample's even elements, and ``sin(x)`` of its odd ones"
)


class ForwardMul(ActivationForward):
    """Multiplies by `factor`. Without one, the first training minibatch that is not all zeros sets it."""

    FUNCTION = "mul"
    MAPPING = "activation_mul"
    STATE = ("factor",)
    TRAITS = inherited_traits(optional_state=STATE)

    factor: float | None = setting(None, "The factor; by default it is fitted to the data.", number())

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        if self.factor is None:
            self.factor = self.alpha

    @property
    def activation(self) -> Activation:
        return _activation("mul", self.factor, None)

    def run(self) -> None:
        if self.training and self.factor is None:
            own = np.abs(self.input.mem[: self.current_batch_size]).max(initial=0)
            if 0 < (largest := max(self.peers.gather(float(own)))) < np.inf:
                self.factor = _FITTED_MAGNITUDE / largest
        super().run()

    def attribute_settings(self) -> Settings:
        return {key: value for key, value in super().attribute_settings().items() if key != "alpha"}

    def accesses(self) -> Accesses | None:
        """Until the factor is known, a run reads the input on the host, and so cannot be planned."""
        return None if self.factor is None else super().accesses()

    def as_activation(self, node: Node) -> Settings | None:
        return Activation("mul", (node.state or {}).get("factor")).settings


class BackwardMul(ActivationBackward):
    """The gradient unit of `ForwardMul`."""

    FUNCTION = "mul"
    MAPPING = "activation_mul"
