"""Local response normalisation across channels (Krizhevsky et al., 2012)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, Traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import integer, number, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.rows import channels_of
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["LRNormalizerBackward", "LRNormalizerForward"]


class LRNormalizerForward(Forward):
    """Local response normalisation across channels: ``output = input * bases ** -beta``.

    A value's base is `k` plus `alpha` times the sum of the squares in a window of channels around it. Unlike
    ``torch.nn.LocalResponseNorm``, the layer does not divide `alpha` by the window's size.
    """

    MAPPING = "norm"
    TRAITS = Traits(static=True)  # A run only queues kernels, so the layer may be planned and replayed.

    alpha: float = setting(1e-4, "The factor of the sum of squares.", number(0))
    beta: float = setting(0.75, "The exponent.", number(0))
    k: float = setting(2.0, "The number that is added to the scaled sum of squares.", number(0, above=True))
    n: int = setting(5, "The size of the window, which reaches n // 2 channels to either side.", integer(1))

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: Each value's base, which is kept for the backward pass.
        self.bases = Array(shallow_pickle=True)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.allocate("bases", self.input.shape, self.input.dtype)

    def numpy_run(self) -> None:
        self.bases.assign(self.k + self.alpha * _window_sums(self, self.input.mem**2))
        self.output.assign(self.input.mem * self.bases.mem**-self.beta)

    def ocl_init(self) -> None:
        self._normalise_ = _build_kernel(self, "lrn_forward")

    def ocl_run(self) -> None:
        self._normalise_(self.input, self.bases, self.output, self.alpha, self.beta, self.k)

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.input.nbytes

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        # Runtimes accept LRN only for images and positive constants, so a convolution sums the squares.
        node, reach, name = graph.node, self.n // 2, in_unit_layout(graph, x)
        squares = node("Reshape", node("Mul", name, name), [-1, 1, channels_of(self.input)])
        bases = node(
            "Conv", squares, np.full((1, 1, 2 * reach + 1), self.alpha), [self.k], pads=[reach, reach]
        )
        return self.output_port(
            node("Mul", name, node("Reshape", node("Pow", bases, -self.beta), [-1, *x.shape]))
        )


class LRNormalizerBackward(GradientDescentBase):
    """The gradient unit of `LRNormalizerForward`."""

    MAPPING = "norm"
    TRAITS = Traits(static=True)

    alpha: float
    beta: float
    n: int
    bases: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("output", "alpha", "beta", "n", "bases")

    def numpy_run(self) -> None:
        if self.need_err_input:
            errors, bases = self.err_output.mem.reshape(self.input.shape), self.bases.mem
            # Each input is also part of its neighbours' bases.
            through_bases = _window_sums(self, errors * self.output.mem / bases)
            self.err_input.assign(
                errors * bases**-self.beta - 2 * self.alpha * self.beta * self.input.mem * through_bases
            )

    def ocl_init(self) -> None:
        self._propagate_ = _build_kernel(self, "lrn_backward")

    def ocl_run(self) -> None:
        if self.need_err_input:
            arrays = self.input, self.bases, self.output, self.err_output, self.err_input
            self._propagate_(*arrays, self.alpha, self.beta)

    def work(self) -> tuple[int, int]:
        return 0, 5 * self.err_input.nbytes


def _reach(unit: LRNormalizerForward | LRNormalizerBackward) -> int:
    """Return how many channels the window reaches to either side."""
    return min(unit.n // 2, channels_of(unit.input) - 1)


def _window_sums(unit: LRNormalizerForward | LRNormalizerBackward, values: np.ndarray) -> np.ndarray:
    """Return the sum of `values` over the window of channels around each one."""
    reach = _reach(unit)
    padded = np.pad(values.reshape(-1, channels_of(unit.input)), ((0, 0), (reach, reach)))
    return sliding_window_view(padded, 2 * reach + 1, axis=1).sum(-1).reshape(values.shape)


def _build_kernel(unit: LRNormalizerForward | LRNormalizerBackward, name: str) -> Kernel:
    """Return the kernel `name`, with a work size that covers the flat input in vectors."""
    length = unit.input.size
    width = unit.device.vector_width(unit.input.dtype, length)
    sizes = {"LENGTH": length, "CHANNELS": channels_of(unit.input), "REACH": _reach(unit)}
    unit.build_program({"WIDTH": width}, sources=["normalization"], sizes=sizes, elements=length)
    return unit.get_kernel(name).spread(length // width, width)
