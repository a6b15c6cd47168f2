"""Giving a sample another shape, or its axes another order."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import STEPWISE, WITHOUT_STEPS, Padding, Shapes, Traits, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.moves import Mover, as_it_lies, integers, sample_axes
from veles_lite.znicz.compute.moves.copying import Copying
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase


@implementer(IOpenCLUnit, INumpyUnit)
class Reshape(Forward):
    """The same values as samples of `shape`, in which one size may be -1. `layout` names the axes.

    `output` is a view of `input`, so nothing is copied.
    """

    MAPPING = "reshape"
    TRAITS = Traits(static=True, backward_reads=())

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        shape: int | Sequence[int],
        layout: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.shape, self.layout = integers(self, "shape", shape), layout

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._view()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, sizes = inputs[0], integers(self, "shape", self.shape)
        count, known = math.prod(x.sample_shape), [size for size in sizes if size != -1]
        if min(known, default=1) < 1 or len(sizes) - len(known) > 1:
            raise BadFormatError(f"'shape' of {self} takes sizes above 0 and one -1 at most, not {sizes}.")
        shape = [count // math.prod(known) if size == -1 else size for size in sizes]
        if math.prod(shape) != count:
            raise BadFormatError(
                f"{self} cannot give the shape {sizes} to the {count} values of each of {x}."
            )
        if self.layout is None:
            return x.channels_last(shape), {}
        return Value.of_samples(shape, x.dtype, self.layout).with_batch(x.shape[0]), {}

    def numpy_run(self) -> None:
        if self.input is not self.viewed_:  # A loader may take turns with several Arrays.
            self._view()

    ocl_run = numpy_run

    def ocl_init(self) -> None:
        pass

    def work(self) -> tuple[int, int]:
        return 0, 0

    def _view(self) -> None:
        value, _ = self.shapes_for(Value.of(self.input))
        self.viewed_: Array = self.input
        self.output = self.input.view(value.shape)
        self.output.axes = value.axes

    def over_padding(self) -> Padding | None:
        """A `layout` without time says that the padding is seen to in another way."""
        if self.output.shape[1:2] == self.input.shape[1:2] and "T" in (self.layout or "T"):
            return STEPWISE
        return WITHOUT_STEPS if self.output.ndim <= 2 or "T" not in (self.layout or "T") else None

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self.output_port(graph.node("Reshape", natural(graph, x), [0, *self.output.shape[1:]]))


@implementer(IOpenCLUnit, INumpyUnit)
class GDReshape(GradientDescentBase):
    """`err_input` is a view of `err_output`."""

    MAPPING = "reshape"
    TRAITS = Traits(static=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if isinstance(self.err_output, Array) and self.err_output and self.input:
            self._view()
        return super().initialize(device=device, **kwargs)

    def numpy_run(self) -> None:
        if self.err_output is not self.viewed_:
            self._view()

    ocl_run = numpy_run

    def ocl_init(self) -> None:
        pass

    def work(self) -> tuple[int, int]:
        return 0, 0

    def _view(self) -> None:
        self.require_size("err_output", self.input.shape)
        self.viewed_: Array = self.err_output
        self.err_input = self.err_output.view(self.input.shape)


class Transpose(Mover):
    """Puts the axes of a sample, which count from 1, in the order `axes`."""

    MAPPING = "transpose"
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, *, axes: Sequence[int], **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.axes = integers(self, "axes", axes)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        return x.with_samples([x.shape[axis] for axis in self._order(x)[1:]], x.axes), {}

    def _order(self, x: Value) -> tuple[int, ...]:
        if len(self.axes) != len(x.sample_shape):
            raise BadFormatError(
                f"'axes' of {self} must name each axis of {x} but the batch, counted from 1, not {self.axes}."
            )
        return 0, *sample_axes(self, self.axes, x)

    def _move_for(self, x: Value) -> Copying:
        return Copying(order=self._order(x))

    def _moved_axes(self, x: Value) -> Collection[int]:
        return [axis for place, axis in enumerate(self._order(x)) if axis != place]

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        x, order = as_it_lies(graph, x, self.move.order)
        return self.output_port(graph.node("Transpose", x.name, perm=order))
