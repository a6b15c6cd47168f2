"""What the normalisations of single samples share. They differ in which values go together."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, Traits, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.lines import GradientAfterKernels
from veles_lite.znicz.forward_base import Forward


class Grouping(NamedTuple):
    """With samples seen in `shape`, the values that differ in `axes` alone are standardised together."""

    shape: tuple[int, ...]
    #: Counted from the end.
    axes: tuple[int, ...]
    parameter_shape: tuple[int, ...]
    #: Whether the mean is taken away.
    centres: bool = True

    def mean(self, values: np.ndarray) -> np.ndarray:
        return values.mean(self.axes, np.float64, keepdims=True)

    def standardised(self, x: Array, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        """`x` in groups and standardised, and 1 over the deviation of each group."""
        values = x.mem.reshape(-1, *self.shape)
        values = values - self.mean(values) if self.centres else values
        inverse = 1 / np.sqrt(self.mean(values * values) + epsilon)
        return values * inverse, inverse

    def by_parameter(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *self.parameter_shape)


@implementer(IOpenCLUnit, INumpyUnit)
class SampleNorm(Forward):
    """``(input - mean) / sqrt(variance + epsilon) * weights + bias``, alike in training and outside it."""

    TRAITS = Traits(static=True, backward_reads=("input",))

    #: Whether the last run took its statistics from the input.
    _is_measured = True

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        epsilon: float = 1e-5,
        include_weights: bool = True,
        weights_filling: str = "constant",
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, weights_filling=weights_filling, **kwargs)
        require_number(self, "epsilon", epsilon, above=True)
        self.epsilon, self.include_weights = float(epsilon), include_weights
        self._grouping = Grouping((), (), ())
        #: The means and 1 / deviations that the kernels hand to the backward pass.
        self._statistics = Array(shallow_pickle=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._grouping = self._grouping_of(Value.of(self.input))
        shape = self._grouping.parameter_shape
        if self.include_weights:
            scale = 1 if self.weights_stddev is None else self.weights_stddev
            self.allocate_parameter("weights", shape, self.weights_filling, scale)
        else:
            self.weights.reset()
        self.allocate_bias(*shape)
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        shape = self._grouping_of(inputs[0]).parameter_shape
        wanted = {"weights": self.include_weights, "bias": self.include_bias}
        return inputs[0], {name: shape for name in wanted if wanted[name]}

    def numpy_run(self) -> None:
        y = self._grouping.by_parameter(self._grouping.standardised(self.input, self.epsilon)[0])
        y = y * self.weights.mem if self.weights else y
        self.output.assign((y + self.bias.mem if self.bias else y).reshape(self.output.shape))

    def _grouping_of(self, value: Value) -> Grouping:
        raise NotImplementedError

    def recompute(self) -> None:
        self._backend_run_()

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        shape, axes, _, centres = self._grouping
        y = natural(graph, x, *shape)
        y = graph.node("Sub", y, graph.node("ReduceMean", y, axes=axes)) if centres else y
        variance = graph.node("ReduceMean", graph.node("Mul", y, y), axes=axes)
        y = graph.node("Div", y, graph.node("Sqrt", graph.node("Add", variance, self.epsilon)))
        y = natural(graph, Port(y, shape), *x.shape)
        for operator, parameter in (("Mul", self.weights), ("Add", self.bias)):
            y = graph.node(operator, y, parameter.mem) if parameter else y
        return self.output_port(y)


@implementer(IOpenCLUnit, INumpyUnit)
class GDSampleNorm(GradientAfterKernels):
    TRAITS = inherited_traits(static=True)
    FORWARD_ATTRS = ("_statistics",)

    epsilon: float
    _grouping: Grouping
    _statistics: Array
    _is_measured = True

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("epsilon", "_grouping")

    def numpy_run(self) -> None:
        grouping, valid = self._grouping, self.current_batch_size
        standard, inverse = self._standardised()
        error = self.err_output.mem.reshape(standard.shape)
        for gradient, terms in ((self.gradient_bias, error), (self.gradient_weights, error * standard)):
            if gradient:
                gradient.assign(grouping.by_parameter(terms[:valid]).sum(0, np.float64))
        if not self.need_err_input:
            return
        if self.weights:
            error = (grouping.by_parameter(error) * self.weights.mem).reshape(standard.shape)
        if self._is_measured:
            offset = grouping.mean(error) if grouping.centres else 0
            error = error - (offset + standard * grouping.mean(error * standard))
        self.err_input.assign((error * inverse).reshape(self.input.shape))

    def _standardised(self) -> tuple[np.ndarray, np.ndarray]:
        return self._grouping.standardised(self.input, self.epsilon)

    @property
    def _learns(self) -> bool:
        return bool(self.gradient_weights or self.gradient_bias)

    def _merging_kernel(self, length: int, count: int, width: int) -> Kernel:
        """That of ``affine.cl``, from the program built last with `width`, for up to `count` parts."""
        return self.get_kernel("merge_affine_gradients").in_teams(length // width, count).bind_last(length)
