"""Taking a regular part of each sample."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net._onnx import Builder, Port
from veles_lite.net._protocol import LAST_STEP, STEPWISE, Padding, Shapes
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz._building import Graph, Tensor, Unsupported, known, reads
from veles_lite.znicz._moving.copying import Copying, index_of
from veles_lite.znicz._moving.layers import Mover, as_it_lies, for_each, integers, sample_axes
from veles_lite.znicz._moving.reading import axes_of, is_fixed, moved, nothing, resized_shape, whole

_MOST_PARTS = 2**14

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

    def _part_taken(self, x: Value) -> tuple[int, range] | None:
        first, *others = self._places(x).items()
        return None if others or self._takes_last_step(x) else first

    def _moved_axes(self, x: Value) -> Collection[int]:
        return self._places(x)

    def _takes_last_step(self, x: Value) -> bool:
        """Of padded sequences, that is each one's own."""
        return self._places(x).get(1) == range(x.shape[1] - 1, x.shape[1])

    def _move_for(self, x: Value) -> Copying:
        return Copying(taken=index_of(self._places(x)))

    def _to_onnx(self, graph: Builder, x: Port) -> Port:
        places = self._places(Value.of(self.input))
        x, axes = as_it_lies(graph, x, places)
        bounds = [
            (part.start, part.stop if part.stop >= 0 else -(2**31), part.step) for part in places.values()
        ]
        starts, stops, steps = zip(*bounds, strict=True)
        return self._output_port(graph.node("Slice", x.name, starts, stops, axes, steps), x.is_planar)


class Slice(_Part):
    """``start:stop:step`` along each of `axes`, as in Python."""

    MAPPING = "slice"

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

    def _over_padding(self) -> Padding | None:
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


def sliced(x: Tensor, places: Mapping[int, range], as_written: Mapping[int, slice] | None = None) -> Tensor:
    """An axis that stays whole is not touched, and so may be the batch.

    For padded sequences it matters whether the source counted from the end, as `as_written` tells.
    """
    if is_fixed(x):
        return x.graph.constant(known(x)[index_of(places)])
    if not all(places.values()):
        return nothing(x, resized_shape(x, {axis: len(kept) for axis, kept in places.items()}))
    cut = {axis: index_of({0: kept})[0] for axis, kept in places.items() if kept != range(x.shape[axis])}
    cut |= {axis: part for axis, part in (as_written or {}).items() if axis in cut}
    settings = {
        f"{name}s": [getattr(part, name) for part in cut.values()] for name in ("start", "stop", "step")
    }
    return moved(Slice, x, list(cut), "axes", **settings)


@reads("Slice")
def _read_slice(
    graph: Graph, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    starts, ends = whole(starts, "a start"), whole(ends, "an end")
    steps = [1] * len(starts) if steps is None else whole(steps, "a step")
    places, from_the_end = {}, {}
    for axis, start, end, step in zip(axes_of(x, axes, len(starts)), starts, ends, steps, strict=True):
        # Going backwards from before the first place, ONNX takes that place, and Python nothing.
        places[axis] = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step > 0 and min(start, end) < 0:
            from_the_end[axis] = slice(start, end if end < x.shape[axis] else None, step)
    return sliced(x, places, from_the_end)


@reads("Split")
def _read_split(
    graph: Graph, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    """Before opset 18, `num_outputs` is no attribute: the front end gives the node's count."""
    length = x.shape[axis := x.axis(axis)]
    sizes = [] if split is None else whole(split, "a size")
    if not 0 < (count := len(sizes) or num_outputs or 0) <= _MOST_PARTS:
        raise Unsupported(f"into {count} parts: there may be from 1 to {_MOST_PARTS:,}")
    if not sizes:
        each = -(-length // count)
        sizes = [each] * (count - 1) + [length - each * (count - 1)]
    if min(sizes) < 0 or sum(sizes) != length:
        raise Unsupported(f"of {length} places into {count} parts that do not add up to them")
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(sliced(x, {axis: range(*cut)}) for cut in cuts)
