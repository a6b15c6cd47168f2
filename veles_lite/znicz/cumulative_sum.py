"""The sums so far along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.net.layer import Shapes, Traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.lines import LineProgram, Lines, axis_setting, sample_axis
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase


@implementer(IOpenCLUnit, INumpyUnit)
class CumulativeSum(Forward):
    """Along `axis`: from its end if `reverse`, and without each place's own value if `exclusive`."""

    MAPPING = "cumulative_sum"
    TRAITS = Traits(static=True, backward_reads=(), stepwise=True)

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        axis: int = -1,
        exclusive: bool = False,
        reverse: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.axis, self.exclusive, self.reverse = (
            axis_setting(self, "axis", axis),
            bool(exclusive),
            bool(reverse),
        )

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        sample_axis(self, self.axis, inputs[0])
        return inputs[0], {}

    def numpy_run(self) -> None:
        self.output.assign(running_sums(self.input.mem, self.axis, self.exclusive, self.reverse))

    def ocl_init(self) -> None:
        self.sum_ = _kernel(self, self.reverse)

    def ocl_run(self) -> None:
        self.sum_(self.input, self.output)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        way = {"exclusive": int(self.exclusive), "reverse": int(self.reverse)}
        return self.output_port(graph.node("CumSum", natural(graph, x), self.axis, **way))


@implementer(IOpenCLUnit, INumpyUnit)
class GDCumulativeSum(GradientDescentBase):
    """The same sums of the errors, the other way."""

    MAPPING = "cumulative_sum"
    TRAITS = Traits(static=True)

    axis: int
    exclusive: bool
    reverse: bool

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("axis", "exclusive", "reverse")

    def numpy_run(self) -> None:
        if self.need_err_input:
            errors = self.err_output.mem.reshape(self.input.shape)
            self.err_input.assign(running_sums(errors, self.axis, self.exclusive, not self.reverse))

    def ocl_init(self) -> None:
        self.sum_ = _kernel(self, not self.reverse)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.sum_(self.err_output, self.err_input)


def running_sums(x: np.ndarray, axis: int, exclusive: bool, reverse: bool) -> np.ndarray:
    way = slice(None, None, -1 if reverse else 1)
    sums = np.moveaxis(x, axis, 0)[way].cumsum(0, np.float64 if x.dtype.kind == "f" else None)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[way], 0, axis)


def _kernel(unit: CumulativeSum | GDCumulativeSum, reverse: bool) -> Kernel:
    lines = Lines.along(unit.input.shape, unit.axis)
    kernel = LineProgram(unit, "cumulative_sum", lines, {"ALONG": False}).kernel("sum_so_far")
    return kernel.bind_last(int(unit.exclusive), int(reverse), lines.outer)
