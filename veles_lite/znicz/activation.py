"""Activation functions as layers of their own, made from the table in `activation_functions`."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.workflow import Workflow
from veles_lite.znicz._simple_kernels import elementwise_kernel
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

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

#: What a `ForwardMul` without a factor scales the largest magnitude of its first minibatch to.
_FITTED_MAGNITUDE = 0.75


@implementer(IOpenCLUnit, INumpyUnit)
class ActivationForward(Forward):
    """Applies the function named `FUNCTION`, with its constants `alpha` and `beta`, to each value."""

    FUNCTION: ClassVar[str] = "linear"

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        alpha: float | None = None,
        beta: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.activation = Activation(self.FUNCTION, alpha, beta)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("output", self.input.shape, self.input.dtype)
        return None

    def numpy_run(self) -> None:
        self.output.assign(self.activation.value(self.input.mem))

    def ocl_init(self) -> None:
        self.apply_ = elementwise_kernel(self, "apply_function", self.activation)

    def ocl_run(self) -> None:
        self.apply_(self.input, self.output, self.activation.alpha or 0.0)


@implementer(IOpenCLUnit, INumpyUnit)
class ActivationBackward(GradientDescentBase):
    """Multiplies `err_output` by the slope of its forward unit's function."""

    FUNCTION: ClassVar[str] = "linear"
    FORWARD_ATTRS = ("activation",)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.activation = Activation(self.FUNCTION)
        self.demand("output")

    def numpy_run(self) -> None:
        if self.need_err_input:
            slope = self.activation.slope(self.input.mem, self.output.mem)
            self.err_input.assign(self.err_output.mem.reshape(self.input.shape) * slope)

    def ocl_init(self) -> None:
        self.apply_ = elementwise_kernel(self, "apply_slope", self.activation)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.apply_(
                self.input, self.output, self.err_output, self.err_input, self.activation.alpha or 0.0
            )

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.err_input.nbytes


def _units(suffix: str, function: str, *aliases: str) -> tuple[Any, Any]:
    """The forward and the gradient class of one function."""
    body = {
        "__module__": __name__,
        "FUNCTION": function,
        "MAPPING": tuple(f"activation_{name}" for name in (function, *aliases)),
    }
    return (
        type(f"Forward{suffix}", (ActivationForward,), body | {"__doc__": f"Applies {function}."}),
        type(f"Backward{suffix}", (ActivationBackward,), body | {"__doc__": f"The gradient of {function}."}),
    )


ForwardRELU, BackwardRELU = _units("RELU", "relu", "str")
ForwardStrictRELU, BackwardStrictRELU = ForwardRELU, BackwardRELU
ForwardLeakyRELU, BackwardLeakyRELU = _units("LeakyRELU", "leaky_relu")
ForwardTanh, BackwardTanh = _units("Tanh", "tanh")
ForwardSigmoid, BackwardSigmoid = _units("Sigmoid", "sigmoid")
ForwardSoftplus, BackwardSoftplus = _units("Softplus", "softplus")
ForwardGELU, BackwardGELU = _units("GELU", "gelu")
ForwardSiLU, BackwardSiLU = _units("SiLU", "silu")
ForwardLog, BackwardLog = _units("Log", "log")
ForwardTanhLog, BackwardTanhLog = _units("TanhLog", "tanhlog")
ForwardSinCos, BackwardSinCos = _units("SinCos", "sincos")


class ForwardMul(ActivationForward):
    """Multiplies by `factor`. Without one, the first minibatch that is not all zeros decides it for good."""

    FUNCTION = "mul"
    MAPPING = "activation_mul"
    STATE = ("factor",)

    def __init__(self, workflow: Workflow | None, *, factor: float | None = None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.factor = kwargs.get("alpha") if factor is None else factor

    @property
    def factor(self) -> float | None:
        return self.activation.alpha if self._has_factor else None

    @factor.setter
    def factor(self, value: float | None) -> None:
        self.activation = dataclasses.replace(self.activation, alpha=value)
        self._has_factor = value is not None

    def run(self) -> None:
        if not self._has_factor:
            own = np.abs(self.input.mem[: self.current_batch_size]).max(initial=0)
            if 0 < (largest := max(self.peers.gather(float(own)))) < np.inf:
                self.factor = _FITTED_MAGNITUDE / largest
        super().run()


class BackwardMul(ActivationBackward):
    """The gradient of mul."""

    FUNCTION = "mul"
    MAPPING = "activation_mul"
