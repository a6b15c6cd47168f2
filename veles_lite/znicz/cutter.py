"""Cropping the margins of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.net.layer import Shapes, Traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.moves.copying import Copying
from veles_lite.znicz.forward_base import Forward, whole_numbers
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["Cutter", "GDCutter"]


@implementer(IOpenCLUnit, INumpyUnit)
class Cutter(Forward):
    """Cuts off the margins `padding`: ``(left, top, right, bottom)``, or one number for all."""

    MAPPING = "cutter"
    TRAITS = Traits(static=True, backward_reads=())

    def __init__(
        self, workflow: Workflow | None, *, padding: int | Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.padding = whole_numbers(self, "padding", padding, 4, 0)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0].with_samples(_Crop(self, inputs[0]).shape[1:]), {}

    def numpy_run(self) -> None:
        self.output.assign(self.input.mem[_Crop(self).move.taken])

    def ocl_init(self) -> None:
        self.copy_ = _Crop(self).move.launcher(self, self.input.shape, self.output.shape)

    def ocl_run(self) -> None:
        self.copy_(self.input, self.output)

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.output.nbytes

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        (left, top, right, bottom), (height, width, _) = (
            whole_numbers(self, "padding", self.padding, 4, 0),
            x.image,
        )
        axes = [2, 3] if x.is_planar else [1, 2]
        y = graph.node("Slice", x.name, [top, left], [height - bottom, width - right], axes)
        return self.output_port(y, x.is_planar)


@implementer(IOpenCLUnit, INumpyUnit)
class GDCutter(GradientDescentBase):
    """Pads `err_output` with zeros where the margins were."""

    MAPPING = "cutter"
    TRAITS = Traits(static=True)

    padding: tuple[int, ...]

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("padding")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.require_size("err_output", _Crop(self).shape)
        return None

    def numpy_run(self) -> None:
        if self.need_err_input:
            crop = _Crop(self)
            self.err_input.map_invalidate()
            crop.move.reversed().apply(self.err_output.mem.reshape(crop.shape), self.err_input.mem)

    def ocl_init(self) -> None:
        crop = _Crop(self)
        self.copy_ = crop.move.reversed().launcher(self, crop.shape, self.input.shape)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.copy_(self.err_output, self.err_input)


class _Crop:
    """What is left of a unit's input: its shape, and the move that gives it."""

    def __init__(self, unit: Cutter | GDCutter, images: Value | None = None) -> None:
        images = images or Value.of(unit.input)
        batch, height, width, _ = images.as_images(unit)
        left, top, right, bottom = whole_numbers(unit, "padding", unit.padding, 4, 0)
        rows, columns = height - top - bottom, width - left - right
        if min(rows, columns) < 1:
            raise BadFormatError(
                f"{unit} leaves nothing of images {width} wide and {height} high: "
                f"its padding is {unit.padding}."
            )
        self.shape = (batch, rows, columns, *images.shape[3:])
        self.move = Copying((slice(None), slice(top, top + rows), slice(left, left + columns)))
