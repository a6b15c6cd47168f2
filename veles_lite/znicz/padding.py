"""Making samples larger with a constant, or with their own values again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.layer import LAST_STEP, STEPWISE, Padding, Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.moves import Mover, as_it_lies, choice, for_each, integers, number, sample_axes
from veles_lite.znicz.compute.moves.copying import Copying, index_of
from veles_lite.znicz.compute.moves.mixing import Mixing, Table

_MODES = ("constant", "reflect", "edge", "wrap")


class Pad(Mover):
    """Adds `pads`, a pair ``(before, after)`` for each of `axes`, as `numpy.pad` does. Negative ones crop."""

    MAPPING = "pad"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        pads: Any,
        axes: int | Sequence[int] | None = None,
        mode: str | None = None,
        value: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.pads, self.axes = pads, axes
        self.mode, self.value = choice(self, "mode", mode or "constant", _MODES), number(self, "value", value)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, margins = inputs[0], self._margins(inputs[0])
        for axis, pair in margins.items():
            kept = len(_kept(x.shape[axis], *pair))
            if x.shape[axis] + sum(pair) < 1 or (self.mode != "constant" and not kept):
                raise BadFormatError(f"{self} leaves nothing of the axis {axis} of {x}: its pads are {pair}.")
            if self.mode == "reflect" and min(pair) < 0 and max(pair) >= kept:
                raise BadFormatError(f"{self} would reflect what it crops from the axis {axis} of {x}.")
        return self._resized(x, {axis: x.shape[axis] + sum(pair) for axis, pair in margins.items()})

    def _margins(self, x: Value) -> dict[int, tuple[int, ...]]:
        axes = sample_axes(self, self.axes, x)
        try:
            pairs = np.broadcast_to(np.array(self.pads, object), (len(axes), 2))
        except ValueError:
            raise BadFormatError(
                f"'pads' of {self} must be a number, a pair (before, after), or a pair for each of the axes "
                f"{axes}, not {self.pads!r:.80}."
            ) from None
        return {axis: integers(self, "pads", pair) for axis, pair in zip(axes, pairs, strict=True)}

    def over_padding(self) -> Padding | None:
        if (margins := self._margins(Value.of(self.input)).get(1)) is None:
            return STEPWISE
        longer = Padding(lambda lengths: lengths + sum(margins))
        if self.mode == "constant":
            return longer._replace(fill=self.value)
        return longer._replace(fill=LAST_STEP) if self.mode == "edge" else None

    def _move_for(self, x: Value) -> Copying | Mixing:
        taken, placed, tables = {}, {}, {}
        for axis, (before, after) in self._margins(x).items():
            kept = taken[axis] = _kept(x.shape[axis], before, after)
            before, after = max(before, 0), max(after, 0)
            placed[axis] = range(before, before + len(kept))
            if self.mode != "constant":
                places = np.pad(np.arange(kept.start, kept.stop), (before, after), self.mode)  # type: ignore[call-overload]
                tables[axis] = Table.picking(places, x.shape[axis])
        return Mixing(tables) if tables else Copying(index_of(taken), index_of(placed), fill=self.value)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        margins = self._margins(Value.of(self.input))
        is_modest = all(0 <= pad < self.input.shape[axis] for axis, pair in margins.items() for pad in pair)
        if self.mode == "wrap" or not (self.mode == "constant" or is_modest):  # Runtimes lack these.
            return self.output_port(self.move.to_onnx(graph, natural(graph, x), self.input.ndim))
        x, axes = as_it_lies(graph, x, margins)
        pads = np.zeros((self.input.ndim, 2), int)
        pads[axes] = list(margins.values())
        y = graph.node("Pad", x.name, pads.T.ravel(), self.value, mode=self.mode)
        return self.output_port(y, x.is_planar)


class Expand(Mover):
    """Repeats each of `axes`, which have the size 1, `size` times."""

    MAPPING = "expand"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        size: int | Sequence[int],
        axes: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.size, self.axes = size, axes

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return self._resized(inputs[0], self._sizes(inputs[0]))

    def _sizes(self, x: Value) -> dict[int, int]:
        axes = sample_axes(self, self.axes, x)
        sizes = dict(zip(axes, integers(self, "size", for_each(self, "size", axes)), strict=True))
        for axis, size in sizes.items():
            if size < 1 or x.shape[axis] not in (1, size):
                raise BadFormatError(
                    f"{self} repeats axes of size 1, and cannot give the axis {axis} of {x} the size {size}."
                )
        return sizes

    def _move_for(self, x: Value) -> _Repeating:
        sizes = self._sizes(x).items()
        return _Repeating(
            {axis: Table.picking(np.zeros(size), 1) for axis, size in sizes if x.shape[axis] == 1}
        )

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self.output_port(graph.node("Expand", natural(graph, x), self.output.shape[1:]))


class _Repeating(Mixing):
    """Only the gradient needs the tables: the way there is a copy that broadcasts."""

    apply, launcher = Copying().apply, Copying().launcher


def _kept(length: int, before: int, after: int) -> range:
    return range(max(-before, 0), max(length + min(after, 0), 0))
