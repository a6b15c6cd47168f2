"""Taking a regular part of each sample."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.layer import LAST_STEP, STEPWISE, Padding, Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.moves import Mover, as_it_lies, for_each, integers, sample_axes
from veles_lite.znicz.compute.moves.copying import Copying, index_of

Bounds = int | Sequence[int | None] | None


class _Part(Mover):
    """Subclasses define `_places`."""

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, places = inputs[0], self._places(inputs[0])
        for axis, kept in places.items():
            if not kept:
                raise BadFormatError(f"{self} leaves nothing of the axis {axis} of {x}.")
        return self._resized(x, {axis: len(kept) for axis, kept in places.items()})

    def _places(self, x: Value) -> dict[int, range]:
        raise NotImplementedError

    def part_taken(self, x: Value) -> tuple[int, range] | None:
        first, *others = self._places(x).items()
        return None if others or self._takes_last_step(x) else first

    def _moved_axes(self, x: Value) -> Collection[int]:
        return self._places(x)

    def _takes_last_step(self, x: Value) -> bool:
        """Of padded sequences, that is each one's own."""
        return self._places(x).get(1) == range(x.shape[1] - 1, x.shape[1])

    def _move_for(self, x: Value) -> Copying:
        return Copying(taken=index_of(self._places(x)))

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        places = self._places(Value.of(self.input))
        x, axes = as_it_lies(graph, x, places)
        bounds = [
            (part.start, part.stop if part.stop >= 0 else -(2**31), part.step) for part in places.values()
        ]
        starts, stops, steps = zip(*bounds, strict=True)
        return self.output_port(graph.node("Slice", x.name, starts, stops, axes, steps), x.is_planar)


class Slice(_Part):
    """``start:stop:step`` along each of `axes`, as in Python."""

    MAPPING = "slice"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        axes: int | Sequence[int],
        starts: Bounds = None,
        stops: Bounds = None,
        steps: Bounds = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.axes, self.starts, self.stops, self.steps = axes, starts, stops, steps

    def _places(self, x: Value) -> dict[int, range]:
        return {axis: range(x.shape[axis])[part] for axis, part in self._slices(x).items()}

    def over_padding(self) -> Padding | None:
        if (part := self._slices(x := Value.of(self.input)).get(1)) is None:
            return STEPWISE
        if self._takes_last_step(x):
            return Padding(None, LAST_STEP)
        counts_from_the_start = (part.start or 0) >= 0 and (part.step or 1) > 0
        return (
            Padding(np.vectorize(lambda length: len(range(length)[part]))) if counts_from_the_start else None
        )

    def _slices(self, x: Value) -> dict[int, slice]:
        axes = sample_axes(self, self.axes, x)
        bounds = {name: for_each(self, name, axes) for name in ("starts", "stops", "steps")}
        for name, values in bounds.items():
            integers(self, name, [value for value in values if value is not None])
        if 0 in bounds["steps"]:
            raise BadFormatError(f"'steps' of {self} cannot be 0.")
        return dict(zip(axes, map(slice, *bounds.values()), strict=True))


class Split(_Part):
    """The part number `part` along `axis`. `parts` is how many equal ones there are, or the size of each."""

    MAPPING = "split"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        parts: int | Sequence[int],
        part: int,
        axis: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.parts, self.part, self.axis = parts, part, axis

    def _places(self, x: Value) -> dict[int, range]:
        (axis,), sizes = sample_axes(self, [self.axis], x), integers(self, "parts", self.parts)
        (part,), length = integers(self, "part", [self.part]), x.shape[axis]
        if not isinstance(self.parts, Sequence) and len(sizes) == 1 and 0 < sizes[0] <= length:
            sizes = (length // sizes[0],) * sizes[0]
        if min(sizes, default=0) < 1 or sum(sizes) != length:
            raise BadFormatError(
                f"{self} cannot cut the {length} places along the axis {axis} of {x} into {self.parts} parts."
            )
        if not -len(sizes) <= part < len(sizes):
            raise BadFormatError(f"{self} has {len(sizes)} parts, counted from 0, and so no part {part}.")
        return {axis: range(start := sum(sizes[:part]), start + sizes[part])}
