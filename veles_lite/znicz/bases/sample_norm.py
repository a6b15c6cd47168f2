"""The bases of layer, RMS, instance and group normalisation.

They have the NumPy code and the ONNX form, which all these layers share. ``znicz/sample_norm.py`` has the
layers and their kernels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, Traits, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import boolean, number, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.lines import GradientAfterKernels
from veles_lite.znicz.forward_base import Forward


class Grouping(NamedTuple):
    """Which values of a sample share their statistics."""

    #: The shape in which a sample is seen.
    shape: tuple[int, ...]
    #: The axes of that shape over which statistics are taken, counted from the end.
    axes: tuple[int, ...]
    #: The shape of the weights and of the bias.
    parameter_shape: tuple[int, ...]
    #: Whether the mean is subtracted. RMS normalisation does not subtract it.
    centres: bool = True

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of each group."""
        return values.mean(self.axes, np.float64, keepdims=True)

    def standardise(self, x: Array, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `x` with each group standardised, and 1 over each group's standard deviation."""
        values = x.mem.reshape(-1, *self.shape)
        values = values - self.mean(values) if self.centres else values
        inverse_std = 1 / np.sqrt(self.mean(values * values) + epsilon)
        return values * inverse_std, inverse_std

    def align_with_parameters(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in a shape that broadcasts with the weights and the bias."""
        return values.reshape(-1, *self.parameter_shape)


class SampleNorm(Forward):
    """Computes ``(input - mean) / sqrt(variance + epsilon) * weights + bias`` within each sample.

    A subclass implements `grouping_for`, ``ocl_init`` and ``ocl_run``.
    """

    TRAITS = Traits(static=True, backward_reads=("input",))

    epsilon: float = setting(1e-5, "The number that is added to the variance.", number(0, above=True))
    include_weights: bool = setting(True, "Whether the layer has a learned scale.", boolean)
    weights_filling = "constant"

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.grouping = Grouping((), (), ())
        #: The means and inverse standard deviations, which the kernels hand on to the backward pass.
        self.statistics = Array(shallow_pickle=True)
        #: Whether the last run took its statistics from the input, and not from running statistics.
        self.uses_input_statistics = True

    def grouping_for(self, x: Value) -> Grouping:
        """Return which values of the input `x` are normalised together."""
        raise NotImplementedError

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        shape = self.grouping_for(inputs[0]).parameter_shape
        included = {"weights": self.include_weights, "bias": self.include_bias}
        return inputs[0], {name: shape for name in included if included[name]}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.grouping = self.grouping_for(Value.of(self.input))
        if self.include_weights:
            scale = 1 if self.weights_stddev is None else self.weights_stddev
            self.allocate_parameter("weights", shapes["weights"], self.weights_filling, scale)
        else:
            self.weights.reset()
        self.allocate_bias(*self.grouping.parameter_shape)

    def numpy_run(self) -> None:
        standardised, _ = self.grouping.standardise(self.input, self.epsilon)
        y = self.grouping.align_with_parameters(standardised)
        y = y * self.weights.mem if self.weights else y
        self.output.assign((y + self.bias.mem if self.bias else y).reshape(self.output.shape))

    def recompute(self) -> None:
        """Write the output again. A run changes nothing else, so it is simply repeated."""
        self._backend_run_()

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        shape, axes, _, centres = self.grouping
        y = in_unit_layout(graph, x, *shape)
        y = graph.node("Sub", y, graph.node("ReduceMean", y, axes=axes)) if centres else y
        variance = graph.node("ReduceMean", graph.node("Mul", y, y), axes=axes)
        y = graph.node("Div", y, graph.node("Sqrt", graph.node("Add", variance, self.epsilon)))
        y = in_unit_layout(graph, Port(y, shape), *x.shape)
        for operator, parameter in (("Mul", self.weights), ("Add", self.bias)):
            y = graph.node(operator, y, parameter.mem) if parameter else y
        return self.output_port(y)


class GDSampleNorm(GradientAfterKernels):
    """The base of the gradient units of `SampleNorm` layers. It needs `link_forward`."""

    TRAITS = inherited_traits(static=True)

    forward_unit: SampleNorm
    grouping: Grouping

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("forward_unit", "grouping")

    def numpy_run(self) -> None:
        grouping, samples = self.grouping, self.current_batch_size
        standardised, inverse_std = self._standardise_input()
        error = self.err_output.mem.reshape(standardised.shape)
        for gradient, terms in ((self.gradient_bias, error), (self.gradient_weights, error * standardised)):
            if gradient:
                gradient.assign(grouping.align_with_parameters(terms[:samples]).sum(0, np.float64))
        if not self.need_err_input:
            return
        if self.weights:
            error = (grouping.align_with_parameters(error) * self.weights.mem).reshape(standardised.shape)
        if self.forward_unit.uses_input_statistics:  # The statistics depend on the input too.
            offset = grouping.mean(error) if grouping.centres else 0
            error = error - (offset + standardised * grouping.mean(error * standardised))
        self.err_input.assign((error * inverse_std).reshape(self.input.shape))

    @property
    def _has_gradients(self) -> bool:
        """Whether the unit computes the gradient of any parameter."""
        return bool(self.gradient_weights or self.gradient_bias)

    def _standardise_input(self) -> tuple[np.ndarray, np.ndarray]:
        return self.grouping.standardise(self.input, self.forward_unit.epsilon)

    def _parameter_gradient_kernel(self, length: int, count: int, width: int) -> Kernel:
        """Return the kernel that sums at most `count` partial gradients of the weights and the bias.

        Each has `length` values. The kernel comes from the unit's last program, which was built for vectors
        of `width` values.
        """
        return self.get_kernel("merge_affine_gradients").in_teams(length // width, count).bind_last(length)
