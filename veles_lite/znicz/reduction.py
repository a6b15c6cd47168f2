"""Layers that reduce along some axes, by a sum, a mean, a product or an extreme, and the cumulative sum."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Self

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import STEPWISE, Padding, Shapes, Traits
from veles_lite.net.onnx import FLOAT, Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import boolean, integer, integers, one_of, setting
from veles_lite.support.dtypes import largest_exact_integer
from veles_lite.znicz.compute.lines import GradientAfterKernels, LineProgram, Lines
from veles_lite.znicz.compute.reduction import (
    OPERATORS,
    TIES,
    Reduction,
    ReductionKernels,
    gradient_kernel,
    over_all_steps,
)
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["CumulativeSum", "GDCumulativeSum", "GDReduce", "Reduce"]


class Reduce(Forward):
    """Reduces some axes of each sample to one value, like ``torch.sum``, ``torch.amax`` and their kin.

    NaN wins over any number. ``argmax`` and ``argmin`` take one axis, and give the index as a float.
    """

    MAPPING = "reduce"
    TRAITS = Traits(static=True)

    operation: str = setting("mean", "The reduction to compute.", one_of(*OPERATORS))
    axes: tuple[int, ...] | None = setting(
        None, "The axis or axes to reduce; by default all but the batch.", integers()
    )
    keep_axes: bool = setting(False, "Whether the reduced axes stay, with the size 1.", boolean)
    ties: str | None = setting(
        None,
        "Whether equal extremes share the gradient, as by default, or the first or the last one wins. "
        "An index is that of the first by default.",
        one_of(*TIES),
    )

    #: The settings for the present input, once the layer is initialized.
    reduction = Reduction("mean", (), "share")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        #: What the kernels have saved for the backward pass.
        self.saved_: tuple[Array | None, ...] = ()

    def check_setting_values(self) -> None:
        super().check_setting_values()
        if self.ties is not None and not self.operation.endswith(("max", "min")):
            raise ConfigError(f"'ties' of {self} must be None for {self.operation}, not {self.ties!r}.")
        if self.ties == "share" and self.operation.startswith("arg"):
            raise ConfigError(f"'ties' of {self} must be 'first' or 'last' for {self.operation}.")

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, axes = inputs[0], self._reduction_of(inputs[0]).axes
        sizes = list(enumerate(x.sample_shape, 1))
        if self.keep_axes:
            return x.with_samples([1 if axis in axes else size for axis, size in sizes], x.axes), {}
        return x.channels_last([size for axis, size in sizes if axis not in axes]), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.reduction = self._reduction_of(Value.of(self.input))

    def numpy_run(self) -> None:
        self.output.assign(self.reduction.of(self.input.mem).reshape(self.output.shape))

    def ocl_init(self) -> None:
        self._reduce_ = ReductionKernels(self, self.reduction)
        self.saved_ = self._reduce_.saved

    def ocl_run(self) -> None:
        self._reduce_(self.input, self.output)

    def kept_for_backward(self) -> Collection[str]:
        return ("input",) if self.operation in ("product", "max", "min") else ()

    def over_padding(self) -> Padding | None:
        reduces_steps = 1 in self.reduction.axes  # Axis 1 is the time axis.
        return over_all_steps(self.operation, self.input.shape[1]) if reduces_steps else STEPWISE

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        operation, axes, ties = self.reduction
        operator, y, keeps = OPERATORS[operation], in_unit_layout(graph, x), int(self.keep_axes)
        if self.reduction.gives_indices:
            y = graph.node(operator, y, axis=axes[0], keepdims=keeps, select_last_index=int(ties == "last"))
            return self.output_port(graph.node("Cast", y, to=FLOAT))
        if operation == "sum":  # In opset 17, only ReduceSum takes its axes as an input.
            return self.output_port(graph.node(operator, y, axes, keepdims=keeps))
        return self.output_port(graph.node(operator, y, axes=axes, keepdims=keeps))

    def _reduction_of(self, x: Value) -> Reduction:
        given = range(1, len(x.shape)) if self.axes is None else self.checked_setting("axes")
        axes = tuple(sorted(x.sample_axis(self, axis) for axis in given))
        if not axes or len(set(axes)) < len(axes):
            raise BadFormatError(f"{self} needs one or more different axes of {x}, not {tuple(given)}.")
        gives_indices = self.operation.startswith("arg")
        if gives_indices and len(axes) > 1:
            raise BadFormatError(f"{self} finds the {self.operation} along one axis, not {axes}.")
        ties = self.ties or ("first" if gives_indices else "share")
        exact = largest_exact_integer(x.dtype)  # The kernels keep the winner's index in a float.
        if ties != "share" and math.prod(x.shape[axis] for axis in axes) > exact:
            raise BadFormatError(
                f"{self} can tell only {exact:,} indices apart in {x.dtype}, and {x} has more."
            )
        return Reduction(self.operation, axes, ties)


class GDReduce(GradientAfterKernels):
    """The gradient unit of `Reduce`. It hands each result's gradient back to the values that made it."""

    MAPPING = "reduce"
    TRAITS = Traits(static=True)

    reduction: Reduction
    saved_: tuple[Array | None, ...]

    def link_forward(self, forward: Forward) -> Self:
        return super().link_forward(forward).link_attrs(forward, "reduction", "saved_")

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.assign(self.reduction.gradient(self.input.mem, self.err_output.mem))

    def ocl_init(self) -> None:
        self._require_saved(self.saved_)
        self._backward_ = gradient_kernel(self, self.reduction)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._backward_(self.input, *self.saved_, self.err_output, self.err_input)


class CumulativeSum(Forward):
    """Computes the running sum along an axis, like ``torch.cumsum``."""

    MAPPING = "cumulative_sum"
    TRAITS = Traits(static=True, backward_reads=(), stepwise=True)

    axis: int = setting(-1, "The axis to sum along.", integer())
    exclusive: bool = setting(False, "Whether each sum leaves out the value at its own index.", boolean)
    reverse: bool = setting(False, "Whether the sums start at the end of the axis.", boolean)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        inputs[0].sample_axis(self, self.axis)
        return inputs[0], {}

    def numpy_run(self) -> None:
        self.output.assign(running_sums(self.input.mem, self.axis, self.exclusive, self.reverse))

    def ocl_init(self) -> None:
        self._sum_ = _cumulative_kernel(self, self.reverse)

    def ocl_run(self) -> None:
        self._sum_(self.input, self.output)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        attributes = {"exclusive": int(self.exclusive), "reverse": int(self.reverse)}
        return self.output_port(graph.node("CumSum", in_unit_layout(graph, x), self.axis, **attributes))


class GDCumulativeSum(GradientDescentBase):
    """The gradient unit of `CumulativeSum`. It is the running sum in the other direction."""

    MAPPING = "cumulative_sum"
    LAYER = CumulativeSum
    TRAITS = Traits(static=True)

    axis: int
    exclusive: bool
    reverse: bool

    def numpy_run(self) -> None:
        if self.need_err_input:
            gradient = self.err_output.mem.reshape(self.input.shape)
            self.err_input.assign(running_sums(gradient, self.axis, self.exclusive, not self.reverse))

    def ocl_init(self) -> None:
        self._sum_ = _cumulative_kernel(self, not self.reverse)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._sum_(self.err_output, self.err_input)


def running_sums(x: np.ndarray, axis: int, exclusive: bool, reverse: bool) -> np.ndarray:
    """Return the running sums of `x`. Floats are added in float64."""
    direction = slice(None, None, -1 if reverse else 1)
    sums = np.moveaxis(x, axis, 0)[direction].cumsum(0, np.float64 if x.dtype.kind == "f" else None)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[direction], 0, axis)


def _cumulative_kernel(unit: CumulativeSum | GDCumulativeSum, reverse: bool) -> Kernel:
    lines = Lines.along(unit.input.shape, unit.axis)
    # Each sum needs the one before it, so vectors must not lie along the axis.
    kernel = LineProgram(unit, "cumulative_sum", lines, {"ALONG": False}).kernel("sum_so_far")
    return kernel.bind_last(int(unit.exclusive), int(reverse), lines.outer)
