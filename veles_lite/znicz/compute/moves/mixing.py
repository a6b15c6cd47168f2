"""Moves whose outputs are weighted sums of a few inputs along some axes: the host's side of ``mix.cl``."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array, refuse_oversized
from veles_lite.net.onnx import Builder
from veles_lite.znicz.compute.moves.copying import Launch, Shape

_FEW_CHANNELS = 32


class Table(NamedTuple):
    """A sparse matrix from `length` places along an axis to `size`, with its entries by rising target."""

    size: int
    length: int
    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def picking(cls, places: Any, length: int) -> Table:
        """Its weights are truth values, which keep the type of whatever they multiply."""
        size = len(places)
        return cls(size, length, np.arange(size), np.asarray(places, np.int64), np.ones(size, bool))

    @classmethod
    def of_taps(cls, places: np.ndarray, weights: np.ndarray, length: int) -> Table:
        """From a row of places and of weights for each target."""
        used = weights.nonzero()
        return cls(len(places), length, used[0], places[used], weights[used])

    @property
    def starts(self) -> np.ndarray:
        """Where each target's entries begin, and the last one's end."""
        return np.searchsorted(self.targets, np.arange(self.size + 1))

    @property
    def is_served(self) -> np.ndarray:
        return np.diff(self.starts) > 0

    def transposed(self) -> Table:
        return Table(self.length, self.size, self.sources, self.targets, self.weights)._sorted()

    def crossed(self, inner: Table) -> Table:
        """For this axis and the next as one: the Kronecker product."""
        refuse_oversized("A table of weights", (len(self.weights), len(inner.weights)), np.int64, None)
        targets = np.add.outer(self.targets * inner.size, inner.targets).ravel()
        sources = np.add.outer(self.sources * inner.length, inner.sources).ravel()
        weights = np.outer(self.weights, inner.weights).ravel()
        return Table(self.size * inner.size, self.length * inner.length, targets, sources, weights)._sorted()

    def _sorted(self) -> Table:
        order = np.argsort(self.targets, kind="stable")
        return Table(self.size, self.length, self.targets[order], self.sources[order], self.weights[order])


class Mixing(NamedTuple):
    """A table for each of some axes. An output for which one of them has no entry is `fill`."""

    tables: Mapping[int, Table]
    fill: float = 0.0

    def reversed(self) -> Mixing:
        return Mixing({axis: table.transposed() for axis, table in self.tables.items()})

    def apply(self, source: np.ndarray, target: np.ndarray) -> None:
        for axis, table in self.tables.items():
            terms = np.moveaxis(source.take(table.sources, axis), axis, -1) * table.weights
            sums, served = np.zeros((*terms.shape[:-1], table.size), source.dtype), table.is_served
            sums[..., served] = np.add.reduceat(terms, table.starts[:-1][served], -1)
            source = np.moveaxis(sums, -1, axis)
        target[...] = source
        for axis, table in self.tables.items():
            np.moveaxis(target, axis, 0)[~table.is_served] = self.fill

    def launcher(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        """What does `apply` on the device."""
        if (passes := self._in_two_passes(unit, source_shape)) is None:
            return self._kernel(unit, source_shape, target_shape)
        tables = passes[0].tables
        shape = tuple(tables[axis].size if axis in tables else size for axis, size in enumerate(source_shape))
        first, second = (
            passes[0]._kernel(unit, source_shape, shape),
            passes[1]._kernel(unit, shape, target_shape),
        )
        between = unit.allocate("between_", shape, unit.input.dtype)
        return lambda source, target: (first(source, between), second(between, target))

    def _in_two_passes(self, unit: Any, shape: Shape) -> tuple[Mixing, Mixing] | None:
        """With few channels, a CPU takes the last axis where there are fewest rows, and then whole rows."""
        if len(self.tables) < 2 or self.fill or unit.device.profile != "cpu":
            return None
        outer = dict(self.tables)
        inner = {(last := max(outer)): outer.pop(last)}
        growth = math.prod(table.size / table.length for table in outer.values())
        if math.prod(shape[last + 1 :]) >= _FEW_CHANNELS or 0.5 < growth < 2:
            return None
        return (Mixing(inner), Mixing(outer)) if growth > 1 else (Mixing(outer), Mixing(inner))

    def _kernel(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        """The kernel's rows are all axes with tables but the last."""
        first, last = min(self.tables, default=0), max(self.tables, default=0)
        *outer, columns = (
            self.tables.get(axis) or Table.picking(np.arange(size), size)
            for axis, size in enumerate(source_shape[first : last + 1], first)
        )
        rows = functools.reduce(Table.crossed, outer, Table.picking([0], 1))
        depth = math.prod(source_shape[last + 1 :])
        starts = np.append(rows.starts[:-1], len(rows.targets) + columns.starts)
        # The spare entry keeps the arrays from being empty.
        offsets = np.concatenate([rows.sources * columns.length, columns.sources, [0]]) * depth
        weights = np.concatenate([rows.weights, columns.weights, [0]]).astype(unit.input.dtype)
        tables = Array(starts.astype(np.int32)), Array(offsets.astype(np.int32)), Array(weights)
        unit.init_vectors(*tables)

        is_cpu = unit.device.profile == "cpu"
        width = unit.device.lanes(unit.input.dtype, None if is_cpu else depth)
        unit.build_program({"WIDTH": width}, sources=["mix"])
        kernel, cells = unit.get_kernel("mix_places"), math.prod(target_shape) // depth
        if is_cpu:
            kernel.spread(cells, depth + math.prod(source_shape) // cells)
        else:
            kernel.spread(math.prod(target_shape) // width)
        plane = math.prod(source_shape[first:])
        return kernel.bind_last(*tables, cells, rows.size, columns.size, depth, plane, float(self.fill))

    def to_onnx(self, graph: Builder, x: str, rank: int) -> str:
        """In operators that need no attribute to mean what the tables do."""
        for axis, table in self.tables.items():
            turns = np.arange(len(table.targets)) - table.starts[table.targets]
            places, weights = np.zeros((2, table.size, 1 + turns.max(initial=0)))
            places[table.targets, turns], weights[table.targets, turns] = table.sources, table.weights
            if table.weights.dtype == bool:
                x = graph.node("Gather", x, places[:, 0].astype(int), axis=axis)
            else:
                terms = graph.node("Gather", x, places.astype(int), axis=axis)
                terms = graph.node("Mul", terms, weights.reshape(weights.shape + (1,) * (rank - axis - 1)))
                x = graph.node("ReduceSum", terms, [axis + 1], keepdims=0)
        for axis, table in self.tables.items():
            if not (served := table.is_served).all():
                x = graph.node("Where", served.reshape(-1, *[1] * (rank - axis - 1)), x, float(self.fill))
        return x
