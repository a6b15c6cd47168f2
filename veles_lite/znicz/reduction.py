"""Sums, means, products and extremes over some axes of each sample."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net.layer import STEPWISE, Padding, Shapes, Traits, inherited_traits
from veles_lite.net.onnx import FLOAT, Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.support.spelling import nearest_hint
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.lines import GradientAfterKernels, axis_setting, sample_axis
from veles_lite.znicz.compute.reduction.kernels import Folding, spreading_kernel
from veles_lite.znicz.compute.reduction.reference import OPERATORS, TIES, Reduction
from veles_lite.znicz.compute.sequences import over_all_steps
from veles_lite.znicz.forward_base import Forward


@implementer(IOpenCLUnit, INumpyUnit)
class Reduce(Forward):
    """The `operation` over `axes`, by default all of a sample. With `keep_axes` they stay, with the size 1.

    Of equal extremes, `ties` lets all ``"share"`` the gradient, or the ``"first"`` or the ``"last"`` win.
    """

    MAPPING = "reduce"
    TRAITS = Traits(static=True)

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        operation: str = "mean",
        axes: int | Sequence[int] | None = None,
        keep_axes: bool = False,
        ties: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        if operation not in list(OPERATORS):
            raise ConfigError(f"{self} has no operation {operation!r}. {nearest_hint(operation, OPERATORS)}")
        allowed = TIES[1:] if operation.startswith("arg") else TIES if operation in ("max", "min") else ()
        if ties not in (None, *allowed):
            choice = f"one of {', '.join(allowed)}" if allowed else "None"
            raise ConfigError(f"'ties' of {self} must be {choice} for {operation}, not {ties!r:.60}.")
        self.operation, self.keep_axes, self.ties = operation, keep_axes, ties
        listed = axes if isinstance(axes, list | tuple | np.ndarray) else [axes]
        self.axes = None if axes is None else tuple(axis_setting(self, "axes", axis) for axis in listed)
        self._reduction = Reduction(operation, (), "")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._findings_: tuple[Any, ...] = ()

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._reduction = self._reduction_of(Value.of(self.input))
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, axes = inputs[0], self._reduction_of(inputs[0]).axes
        sizes = list(enumerate(x.sample_shape, 1))
        if self.keep_axes:
            return x.with_samples([1 if axis in axes else size for axis, size in sizes], x.axes), {}
        return x.channels_last([size for axis, size in sizes if axis not in axes]), {}

    def numpy_run(self) -> None:
        self.output.assign(self._reduction.of(self.input.mem).reshape(self.output.shape))

    def ocl_init(self) -> None:
        self._folding_ = Folding(self, self._reduction)
        self._findings_ = self._folding_.findings

    def ocl_run(self) -> None:
        self._folding_(self.input, self.output)

    def _reduction_of(self, x: Value) -> Reduction:
        given = range(1, len(x.shape)) if self.axes is None else self.axes
        axes = tuple(sorted(sample_axis(self, axis, x) for axis in given))
        if not axes or len(set(axes)) < len(axes):
            raise BadFormatError(f"{self} needs one or more different axes of {x}, not {tuple(given)}.")
        gives_places = self.operation.startswith("arg")
        if gives_places and len(axes) > 1:
            raise BadFormatError(f"{self} finds the {self.operation} along one axis, not {axes}.")
        ties, most = self.ties or ("first" if gives_places else "share"), 2 << np.finfo(x.dtype).nmant
        if ties != "share" and math.prod(x.shape[axis] for axis in axes) > most:
            raise BadFormatError(f"{self} tells {most:,} places apart in {x.dtype}, and {x} has more.")
        return Reduction(self.operation, axes, ties)

    def kept_for_backward(self) -> Collection[str]:
        return ("input",) if self.operation in ("product", "max", "min") else ()

    def over_padding(self) -> Padding | None:
        return over_all_steps(self.operation, self.input.shape[1]) if 1 in self._reduction.axes else STEPWISE

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        operation, axes, ties = self._reduction
        operator, y, keeps = OPERATORS[operation], natural(graph, x), int(bool(self.keep_axes))
        if self._reduction.gives_places:
            y = graph.node(operator, y, axis=axes[0], keepdims=keeps, select_last_index=int(ties == "last"))
            return self.output_port(graph.node("Cast", y, to=FLOAT))
        if operation == "sum":
            return self.output_port(graph.node(operator, y, axes, keepdims=keeps))
        return self.output_port(graph.node(operator, y, axes=axes, keepdims=keeps))


@implementer(IOpenCLUnit, INumpyUnit)
class GDReduce(GradientAfterKernels):
    """Hands each error back to the values that made its result."""

    MAPPING = "reduce"
    TRAITS = inherited_traits(static=True)
    FORWARD_ATTRS = ("_reduction", "_findings_")

    _reduction: Reduction
    _findings_: tuple[Any, ...]

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.assign(self._reduction.gradient(self.input.mem, self.err_output.mem))

    def ocl_init(self) -> None:
        self._require_findings(self._findings_)
        self.spread_ = spreading_kernel(self, self._reduction)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.spread_(self.input, *self._findings_, self.err_output, self.err_input)
