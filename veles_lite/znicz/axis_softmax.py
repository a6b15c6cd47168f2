"""Softmax and its logarithm as activations: along any axis, and anywhere in a net."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.net.layer import STEPWISE, Padding, Shapes, Traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.lines import LineProgram, Lines, axis_setting, sample_axis
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase


@implementer(IOpenCLUnit, INumpyUnit)
class ForwardSoftmax(Forward):
    """``exp(x) / sum(exp(x))`` along `axis`."""

    MAPPING = "activation_softmax"
    TRAITS = Traits(static=True, backward_reads=("output",))
    _IS_LOGARITHM: ClassVar[bool] = False

    def __init__(self, workflow: Workflow | None, *, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.axis = axis_setting(self, "axis", axis)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        sample_axis(self, self.axis, inputs[0])
        return inputs[0], {}

    @np.errstate(invalid="ignore")
    def numpy_run(self) -> None:
        shifted = self.input.mem - self.input.mem.max(self.axis, keepdims=True)
        powers = np.exp(shifted)
        if not self._IS_LOGARITHM:
            self.output.assign(powers / powers.sum(self.axis, np.float64, keepdims=True))
            return
        # The largest value's 1 would swallow a confident line's small loss.
        wins = shifted == 0
        others = (powers - wins).sum(self.axis, np.float64, keepdims=True)
        self.output.assign(shifted - np.log1p(others + (wins.sum(self.axis, keepdims=True) - 1)))

    def ocl_init(self) -> None:
        self.softmax_ = _kernel(self, "softmax_lines")

    def ocl_run(self) -> None:
        self.softmax_(self.input, self.output)

    def over_padding(self) -> Padding | None:
        return STEPWISE._replace(fill=-np.inf) if self.axis % self.input.ndim == 1 else STEPWISE

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        operator = "LogSoftmax" if self._IS_LOGARITHM else "Softmax"
        return self.output_port(graph.node(operator, natural(graph, x), axis=self.axis))


class ForwardLogSoftmax(ForwardSoftmax):
    """``x - log(sum(exp(x)))`` along `axis`."""

    MAPPING = "activation_log_softmax"
    _IS_LOGARITHM = True


@implementer(IOpenCLUnit, INumpyUnit)
class BackwardSoftmax(GradientDescentBase):
    """The gradient of either, from its output."""

    MAPPING = ("activation_softmax", "activation_log_softmax")
    TRAITS = Traits(static=True)

    axis: int
    _IS_LOGARITHM: bool

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("output", "axis", "_IS_LOGARITHM")

    def numpy_run(self) -> None:
        if not self.need_err_input:
            return
        y, error = self.output.mem, self.err_output.mem.reshape(self.output.shape)
        total = (error if self._IS_LOGARITHM else error * y).sum(self.axis, np.float64, keepdims=True)
        self.err_input.assign(error - np.exp(y) * total if self._IS_LOGARITHM else y * (error - total))

    def ocl_init(self) -> None:
        self.propagate_ = _kernel(self, "softmax_gradient")

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.propagate_(self.output, self.err_output, self.err_input)

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.err_input.nbytes


def _kernel(unit: ForwardSoftmax | BackwardSoftmax, name: str) -> Kernel:
    lines = Lines.along(unit.input.shape, unit.axis)
    program = LineProgram(unit, "axis_softmax", lines, {"LOGARITHM": unit._IS_LOGARITHM})
    return program.kernel(name).bind_last(lines.outer)
