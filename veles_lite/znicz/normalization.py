"""Local response normalisation across channels (Krizhevsky et al., 2012)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, Traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.rows import channels_of
from veles_lite.znicz.forward_base import Forward, whole_numbers
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["LRNormalizerBackward", "LRNormalizerForward"]


@implementer(IOpenCLUnit, INumpyUnit)
class LRNormalizerForward(Forward):
    """Local response normalisation: ``input * bases ** -beta``.

    A base is `k` plus `alpha` times the squares within ``n // 2`` channels.
    """

    MAPPING = "norm"
    TRAITS = Traits(static=True)

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 2,
        n: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "alpha", alpha)
        require_number(self, "beta", beta)
        require_number(self, "k", k, above=True)
        self.alpha, self.beta, self.k = float(alpha), float(beta), float(k)
        (self.n,) = whole_numbers(self, "n", n, 1, 1)
        self.bases = Array(shallow_pickle=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        self.allocate("bases", self.input.shape, self.input.dtype)
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def numpy_run(self) -> None:
        self.bases.assign(self.k + self.alpha * _window_sums(self, self.input.mem**2))
        self.output.assign(self.input.mem * self.bases.mem**-self.beta)

    def ocl_init(self) -> None:
        self.normalise_ = _kernel(self, "lrn_forward")

    def ocl_run(self) -> None:
        self.normalise_(self.input, self.bases, self.output, self.alpha, self.beta, self.k)

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.input.nbytes

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        # Runtimes limit the operator LRN to images and positive constants; a convolution is not limited.
        node, reach, name = graph.node, self.n // 2, natural(graph, x)
        squares = node("Reshape", node("Mul", name, name), [-1, 1, channels_of(self.input)])
        bases = node(
            "Conv", squares, np.full((1, 1, 2 * reach + 1), self.alpha), [self.k], pads=[reach, reach]
        )
        return self.output_port(
            node("Mul", name, node("Reshape", node("Pow", bases, -self.beta), [-1, *x.shape]))
        )


@implementer(IOpenCLUnit, INumpyUnit)
class LRNormalizerBackward(GradientDescentBase):
    """The gradient of `LRNormalizerForward`."""

    MAPPING = "norm"
    TRAITS = Traits(static=True)
    FORWARD_ATTRS = ("alpha", "beta", "n", "bases")

    alpha: float
    beta: float
    n: int
    bases: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("output", *self.FORWARD_ATTRS)

    def numpy_run(self) -> None:
        if self.need_err_input:
            errors, bases = self.err_output.mem.reshape(self.input.shape), self.bases.mem
            pull = _window_sums(self, errors * self.output.mem / bases)
            self.err_input.assign(
                errors * bases**-self.beta - 2 * self.alpha * self.beta * self.input.mem * pull
            )

    def ocl_init(self) -> None:
        self.propagate_ = _kernel(self, "lrn_backward")

    def ocl_run(self) -> None:
        if self.need_err_input:
            arrays = self.input, self.bases, self.output, self.err_output, self.err_input
            self.propagate_(*arrays, self.alpha, self.beta)

    def work(self) -> tuple[int, int]:
        return 0, 5 * self.err_input.nbytes


def _reach(unit: LRNormalizerForward | LRNormalizerBackward) -> int:
    return min(unit.n // 2, channels_of(unit.input) - 1)


def _window_sums(unit: LRNormalizerForward | LRNormalizerBackward, values: np.ndarray) -> np.ndarray:
    reach = _reach(unit)
    padded = np.pad(values.reshape(-1, channels_of(unit.input)), ((0, 0), (reach, reach)))
    return sliding_window_view(padded, 2 * reach + 1, axis=1).sum(-1).reshape(values.shape)


def _kernel(unit: LRNormalizerForward | LRNormalizerBackward, name: str) -> Kernel:
    length = unit.input.size
    width = unit.device.vector_width(unit.input.dtype, length)
    sizes = {"LENGTH": length, "CHANNELS": channels_of(unit.input), "REACH": _reach(unit)}
    unit.build_program({"WIDTH": width}, sources=["normalization"], sizes=sizes, elements=length)
    return unit.get_kernel(name).spread(length // width, width)
