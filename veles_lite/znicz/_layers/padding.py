"""Making samples larger with a constant, or with their own values again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net._onnx import Builder, Port, natural
from veles_lite.net._protocol import LAST_STEP, STEPWISE, Padding, Shapes
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz._building import Graph, Tensor, Unsupported, known, reads
from veles_lite.znicz._moving.copying import Copying, index_of
from veles_lite.znicz._moving.layers import (
    Mover,
    as_it_lies,
    choice,
    for_each,
    integers,
    number,
    sample_axes,
)
from veles_lite.znicz._moving.mixing import Mixing, Table
from veles_lite.znicz._moving.reading import axes_of, is_fixed, moved, require_holdable, whole

_MODES = ("constant", "reflect", "edge", "wrap")


class Pad(Mover):
    """Adds `pads`, a pair ``(before, after)`` for each of `axes`, as `numpy.pad` does. Negative ones crop."""

    MAPPING = "pad"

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

    def _over_padding(self) -> Padding | None:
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

    def _to_onnx(self, graph: Builder, x: Port) -> Port:
        margins = self._margins(Value.of(self.input))
        is_modest = all(0 <= pad < self.input.shape[axis] for axis, pair in margins.items() for pad in pair)
        if self.mode == "wrap" or not (self.mode == "constant" or is_modest):  # Runtimes lack these.
            return self._output_port(self.move.to_onnx(graph, natural(graph, x), self.input.ndim))
        x, axes = as_it_lies(graph, x, margins)
        pads = np.zeros((self.input.ndim, 2), int)
        pads[axes] = list(margins.values())
        y = graph.node("Pad", x.name, pads.T.ravel(), self.value, mode=self.mode)
        return self._output_port(y, x.is_planar)


class Expand(Mover):
    """Repeats each of `axes`, which have the size 1, `size` times."""

    MAPPING = "expand"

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

    def _to_onnx(self, graph: Builder, x: Port) -> Port:
        return self._output_port(graph.node("Expand", natural(graph, x), self.output.shape[1:]))


class _Repeating(Mixing):
    """Only the gradient needs the tables: the way there is a copy that broadcasts."""

    apply, launcher = Copying().apply, Copying().launcher


def _kept(length: int, before: int, after: int) -> range:
    return range(max(-before, 0), max(length + min(after, 0), 0))


def _padded(x: Tensor, margins: Mapping[int, tuple[int, int]], **settings: Any) -> Tensor:
    margins = {axis: pair for axis, pair in margins.items() if any(pair)}
    return moved(Pad, x, list(margins), pads=list(margins.values()), **settings)


@reads("Pad")
def _read_pad(
    graph: Graph,
    x: Tensor,
    pads: Any,
    constant_value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    axes, pads = axes_of(x, axes), whole(pads, "a margin")
    if len(pads) != 2 * len(axes):
        raise Unsupported(f"with {len(pads)} margins for {len(axes)} axes")
    if constant_value is not None and constant_value.size:
        value = known(constant_value, "a value").item()
    margins = {axis: (pads[place], pads[len(axes) + place]) for place, axis in enumerate(axes)}
    return _padded(x, margins, mode=mode, value=float(value))


@reads("CenterCropPad")
def _read_center_crop_pad(graph: Graph, x: Tensor, shape: Tensor, *, axes: Any = None) -> Tensor:
    margins = {}
    for axis, size in zip(axes_of(x, axes), whole(shape, "a shape"), strict=True):
        before = int((change := size - x.shape[axis]) / 2)
        margins[axis] = before, change - before
    return _padded(x, margins)


def _repeated(x: Tensor, shape: Sequence[int]) -> Tensor:
    require_holdable(shape, x.graph.batch_size)
    x = x.with_rank(len(shape)) if is_fixed(x) else x.over_batch(shape)
    sizes = {axis: size for axis, size in enumerate(shape) if size != x.shape[axis]}
    if any(x.shape[axis] > 1 for axis in sizes):
        return _padded(x, {axis: (0, size - x.shape[axis]) for axis, size in sizes.items()}, mode="wrap")
    if is_fixed(x):
        return x.graph.constant(np.broadcast_to(known(x), shape))
    return moved(Expand, x, list(sizes), size=list(sizes.values()))


@reads("Expand")
def _read_expand(graph: Graph, x: Tensor, shape: Tensor) -> Tensor:
    return _repeated(x, np.broadcast_shapes(x.shape, tuple(whole(shape, "a shape"))))


@reads("Tile")
def _read_tile(graph: Graph, x: Tensor, repeats: Tensor) -> Tensor:
    return _repeated(
        x, [size * count for size, count in zip(x.shape, whole(repeats, "a count"), strict=True)]
    )


@reads("Trilu")
def _read_trilu(graph: Graph, x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    """Padding of a kind: zeros in place of a triangle."""
    (diagonal,), (rows, columns) = [0] if k is None else whole(k, "a diagonal"), x.shape[-2:]
    triangle = np.triu if upper else np.tril
    if is_fixed(x):
        return graph.constant(triangle(known(x), diagonal))
    return graph.formula(
        "where(x1, x0, 0)", x, triangle(np.ones((rows, columns), bool), diagonal), dtype=x.dtype
    )
