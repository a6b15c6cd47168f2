"""The layer that crops the margins of images."""

from __future__ import annotations

from collections.abc import Collection

from veles_lite.error import BadFormatError
from veles_lite.net.layer import Shapes, Traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.settings import REQUIRED, integers, setting
from veles_lite.znicz.compute.moves import Copying
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.moves import Mover

__all__ = ["Cutter", "GDCutter"]


class Cutter(Mover):
    """Crops fixed margins off each image."""

    MAPPING = "cutter"

    padding: tuple[int, ...] = setting(
        REQUIRED, "The margins to cut off, as (left, top, right, bottom).", integers(4, least=0)
    )

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        shape, _ = _crop(self, inputs[0])
        return inputs[0].with_samples(shape[1:]), {}

    def move_for(self, x: Value) -> Copying:
        _, move = _crop(self, x)
        return move

    def moved_axes(self, x: Value) -> Collection[int]:
        return (1, 2)

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.output.nbytes

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        _, rows, columns = self.move.source_index  # These are the slices that the move reads.
        axes = [2, 3] if x.is_planar else [1, 2]
        y = graph.node("Slice", x.name, [rows.start, columns.start], [rows.stop, columns.stop], axes)
        return self.output_port(y, x.is_planar)


class GDCutter(GradientDescentBase):
    """The gradient unit of `Cutter`. It pads `err_output` with zeros where the margins were."""

    MAPPING = "cutter"
    LAYER = Cutter
    TRAITS = Traits(static=True)

    def numpy_init(self) -> None:
        self._cropped_shape_, crop = _crop(self, Value.of(self.input))
        self.require_size("err_output", self._cropped_shape_)
        self._pad_ = crop.reversed()

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.map_invalidate()
            self._pad_.apply(self.err_output.mem.reshape(self._cropped_shape_), self.err_input.mem)

    def ocl_init(self) -> None:
        self.numpy_init()
        self._launch_ = self._pad_.launcher(self, self._cropped_shape_, self.input.shape)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._launch_(self.err_output, self.err_input)


def _crop(unit: Cutter | GDCutter, images: Value) -> tuple[tuple[int, ...], Copying]:
    """Return the shape of the cropped `images`, and the move that crops them."""
    batch, height, width, _ = images.image_shape(unit)
    left, top, right, bottom = unit.checked_setting("padding")
    rows, columns = height - top - bottom, width - left - right
    if min(rows, columns) < 1:
        raise BadFormatError(
            f"{unit} leaves nothing of images {width} wide and {height} high: "
            f"its padding is {(left, top, right, bottom)}."
        )
    window = (slice(None), slice(top, top + rows), slice(left, left + columns))
    return (batch, rows, columns, *images.shape[3:]), Copying(window)
