"""Taking any places along an axis, as often as wanted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.moves import Mover, as_it_lies, integers, sample_axes
from veles_lite.znicz.compute.moves.mixing import Mixing, Table


class Gather(Mover):
    """The places `indices` along `axis`. Negative ones count from the end."""

    MAPPING = "gather"
    TRAITS = inherited_traits()

    def __init__(
        self, workflow: Workflow | None, *, indices: int | Sequence[int], axis: int = -1, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.indices, self.axis = integers(self, "indices", indices), axis

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        (axis,), length = sample_axes(self, [self.axis], x := inputs[0]), x.shape[self.axis]
        if not self.indices:
            raise BadFormatError(f"'indices' of {self} is empty.")
        for index in (min(self.indices), max(self.indices)):
            if not -length <= index < length:
                raise BadFormatError(f"{self} has the index {index}, beyond the axis {axis} of {x}.")
        return self._resized(x, {axis: len(self.indices)})

    def _move_for(self, x: Value) -> Mixing:
        length = x.shape[self.axis]
        return Mixing({self.axis % len(x.shape): Table.picking(np.array(self.indices) % length, length)})

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        x, (axis,) = as_it_lies(graph, x, self.move.tables)
        return self.output_port(graph.node("Gather", x.name, self.indices, axis=axis), x.is_planar)
