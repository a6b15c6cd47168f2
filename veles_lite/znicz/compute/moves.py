"""The two kinds of move behind layers such as slice, pad and resize, in NumPy and on the device.

A *move* is a linear map without parameters from one array to another.

`Copying` copies a strided block, with ``move.cl``. `Mixing` makes each output a weighted sum of a few inputs,
with ``mix.cl``. The reverse of either is a move of the same kind, and is its gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.kernels import Kernel
from veles_lite.memory import Array, refuse_oversized
from veles_lite.net.onnx import Builder
from veles_lite.support.arithmetic import ceil_div
from veles_lite.support.dtypes import precision_of

Index = tuple[slice, ...]
Shape = tuple[int, ...]
#: A function that moves values from one Array to another on the device.
Launch = Callable[[Array, Array], object]

#: The side of the tiles in which a GPU transposes, which must equal the kernel's ``TILE``.
_GPU_TILE = 32
_GPU_GROUP_SIZE = 256
#: A copy does not care what its values mean, so it moves unsigned integers of their size.
_UNSIGNED = {4: "uint", 8: "ulong"}
#: A CPU copies tiles of this many values, which fit the first-level cache.
_CPU_TILE_VALUES = 4096
#: The longer side of a matrix that is transposed is cut at multiples of this, which is a few cache lines.
_CPU_STRIP = 32
#: With fewer channels than this, a CPU resizes one axis at a time.
_FEW_CHANNELS = 32


class Move(Protocol):
    """A linear map from one array to another, which has no parameters."""

    def reversed(self) -> Move:
        """Return the transposed map, which takes gradients back."""

    def apply(self, source: np.ndarray, target: np.ndarray) -> None:
        """Write `target` from `source` with NumPy."""

    def launcher(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        """Return a function that does the same on a device, for Arrays of these shapes.

        `unit` is any accelerated unit whose ``input`` has the type of the values.
        """


class Copying(NamedTuple):
    """The move ``target[target_index] = source[source_index].transpose(order)``.

    The rest of the target is set to `fill`, or is left alone if that is None.
    """

    source_index: Index = ()
    target_index: Index = ()
    order: tuple[int, ...] | None = None
    fill: float | None = 0.0

    def reversed(self, fill: float | None = 0.0) -> Copying:
        order = None if self.order is None else tuple(np.argsort(self.order).tolist())
        return Copying(self.target_index, self.source_index, order, fill)

    def apply(self, source: np.ndarray, target: np.ndarray) -> None:
        for margin in self._margins(target):
            margin[...] = self.fill
        target[self.target_index] = source[self.source_index].transpose(self.order or range(source.ndim))

    def launcher(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        # NumPy works out the strides and offsets, on arrays of bytes that are never touched. The margins are
        # filled by copying from a single value, with strides of 0.
        source, target, single = (np.empty(shape, np.uint8) for shape in (source_shape, target_shape, 1))
        taken = source[self.source_index].transpose(self.order or range(source.ndim))
        copying = [_copy_kernel(unit, taken, source, target[self.target_index], target)] if taken.size else []
        filling = [_copy_kernel(unit, single, single, margin, target) for margin in self._margins(target)]
        fill_value = Array(np.full(1, self.fill, unit.input.dtype)) if filling else None
        unit.init_vectors(fill_value)

        def launch(source: Array, target: Array) -> None:
            for kernel in filling:
                kernel(fill_value, target)
            for kernel in copying:
                kernel(source, target)

        return launch

    def _margins(self, target: np.ndarray) -> Iterator[np.ndarray]:
        """Yield views that cover all of `target` outside the copied block, unless `fill` is None."""
        if self.fill is None:
            return
        for axis, part in enumerate(self.target_index):
            indices = range(target.shape[axis])[part]
            low, high = sorted((indices[0], indices[-1])) if indices else (0, 0)
            if high - low + 1 != len(indices):  # A strided block has gaps, so its whole span is filled.
                yield target
                return
            before, target, after = np.split(target, (low, high + 1), axis)
            yield from (block for block in (before, after) if block.size)


def index_of(ranges: Mapping[int, range]) -> Index:
    """Return the NumPy index that takes a range along some axes, and everything along the others."""
    index = [slice(None)] * (1 + max(ranges, default=-1))
    for axis, kept in ranges.items():
        step = kept.step if len(kept) > 1 else 1
        if not kept:
            index[axis] = slice(0, 0, step)
            continue
        stop = kept[-1] + (1 if step > 0 else -1)
        # A range that runs backwards to 0 stops at -1, which in a slice would mean the last element.
        index[axis] = slice(kept.start, stop if stop >= 0 else None, step)
    return tuple(index)


class _Axis(NamedTuple):
    """An axis of a copy, with its stride in the source and in the target, counted in values."""

    size: int = 1
    source_step: int = 0
    target_step: int = 0

    @property
    def steps(self) -> tuple[int, int]:
        return self.source_step, self.target_step

    def in_tiles(self, size: int) -> _Axis:
        """Return the axis that counts the tiles of `size` values along this one."""
        count = ceil_div(self.size, size)
        return _Axis(count, self.source_step * size, self.target_step * size) if count > 1 else _Axis()

    def as_struct(self) -> tuple[int, ...]:
        """Return the kernel's struct ``Axis``, padded with zeros to its aligned size.

        It includes a multiplier and a shift that divide by `size`, after Granlund and Montgomery.
        """
        shift = (self.size - 1).bit_length()
        reciprocal = (((1 << shift) - self.size) << 32) // self.size + 1
        return (*self, reciprocal, shift, 0, 0, 0)


def _copy_kernel(
    unit: Any, source_block: np.ndarray, source: np.ndarray, target_block: np.ndarray, target: np.ndarray
) -> Kernel:
    """Return a kernel that does ``target_block[...] = source_block`` on two Arrays.

    The blocks are views into `source` and `target`, which have the shapes of those Arrays.
    """
    source_block = np.broadcast_to(source_block, target_block.shape)
    starts = _offset_of(source_block, source), _offset_of(target_block, target)
    bits = _UNSIGNED[unit.input.itemsize]
    *outer, rows, columns = _merged_axes(source_block, target_block)
    is_gpu = unit.device.profile == "gpu"
    if is_gpu and columns.steps == (1, 1):
        # Contiguous columns move as vectors, of the largest width that keeps every address aligned.
        steps = (step for axis in (*outer, rows) for step in axis.steps)
        width = unit.device.lanes(precision_of(unit.input.dtype), math.gcd(columns.size, *starts, *steps))
        *outer, rows = (_Axis(a.size, a.source_step // width, a.target_step // width) for a in (*outer, rows))
        columns, starts = _Axis(columns.size // width, 1, 1), (starts[0] // width, starts[1] // width)
        if width > 1:
            bits += str(width)
    # A transpose takes the source's contiguous axis as its rows, so that both sides use whole cache lines.
    contiguous = next((axis for axis in (*outer, rows) if axis.source_step == 1), None)
    transposes = contiguous is not None and columns.source_step not in (0, 1)
    if contiguous is not None and transposes:
        outer, rows = [axis for axis in (*outer, rows) if axis is not contiguous], contiguous
    if not is_gpu:
        tile = _cpu_tile(rows.size, columns.size, transposes)
    elif transposes and min(rows.size, columns.size) >= _GPU_TILE // 2:
        tile = _GPU_TILE, _GPU_TILE
    else:
        tile = 1, 1
    tile_height, tile_width = tile
    # The kernel counts the tiles along these axes, the fastest first.
    axes = [columns.in_tiles(tile_width), rows.in_tiles(tile_height)]
    axes += [axis for axis in reversed(outer) if axis.size > 1]
    tiles = math.prod(axis.size for axis in axes)

    unit.build_program({"bits": bits}, dtype="f", sources=["move"])
    if is_gpu and tile != (1, 1):
        kernel = unit.get_kernel("move_tiles")
        group = min(_GPU_GROUP_SIZE, kernel.max_group_size)
        kernel.over([tiles * group], [group])
    else:
        kernel = unit.get_kernel("move_values" if is_gpu else "move_tiles").spread(tiles, math.prod(tile))
    table = Array(np.array([axis.as_struct() for axis in axes]).astype(np.int32))
    table.initialize(unit.device)
    sizes = (rows.size, columns.size, *tile)
    strides = (rows.source_step, columns.source_step, rows.target_step, columns.target_step)
    return kernel.bind_last(table, len(axes), tiles, *starts, *sizes, *strides)


def _merged_axes(source_block: np.ndarray, target_block: np.ndarray) -> list[_Axis]:
    """Return the axes of a copy, merged where possible. There are at least two, the target's fastest last."""
    unmerged = [
        axis
        for axis in map(_Axis, target_block.shape, source_block.strides, target_block.strides)
        if axis.size > 1
    ]
    axes = [_Axis(), _Axis()]
    for axis in sorted(unmerged, key=lambda axis: -abs(axis.target_step)):
        # An axis joins the one before it if that one's step spans it exactly, in both arrays.
        if axes[-1].steps == (axis.source_step * axis.size, axis.target_step * axis.size):
            axis = axis._replace(size=axis.size * axes.pop().size)
        axes.append(axis)
    return axes


def _cpu_tile(rows: int, columns: int, transposes: bool) -> tuple[int, int]:
    """Return the height and width of the tiles in which a CPU copies a matrix."""
    if transposes and rows > columns:
        return _cpu_tile(columns, rows, transposes)[::-1]
    if transposes:
        height = min(rows, _CPU_TILE_VALUES // _CPU_STRIP)
        return height, min(columns, _CPU_TILE_VALUES // height // _CPU_STRIP * _CPU_STRIP)
    width = min(columns, _CPU_TILE_VALUES)
    return min(rows, _CPU_TILE_VALUES // width), width


def _offset_of(view: np.ndarray, base: np.ndarray) -> int:
    return view.ctypes.data - base.ctypes.data


class Table(NamedTuple):
    """A sparse matrix that maps a source axis of `length` values to a target axis of `size` values.

    Entry i adds ``weights[i]`` times the value at ``sources[i]`` to ``targets[i]``. The targets are sorted.
    """

    size: int
    length: int
    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def picking(cls, indices: ArrayLike, length: int) -> Table:
        """Return the table that takes `indices`. Its weights are booleans, so a product keeps its type."""
        sources = np.asarray(indices, np.int64)
        return cls(len(sources), length, np.arange(len(sources)), sources, np.ones(len(sources), bool))

    @classmethod
    def of_taps(cls, indices: np.ndarray, weights: np.ndarray, length: int) -> Table:
        """Return the table of a filter, given a row of indices and a row of weights for each target."""
        targets, taps = weights.nonzero()
        return cls(len(indices), length, targets, indices[targets, taps], weights[targets, taps])

    @property
    def starts(self) -> np.ndarray:
        """The first entry of each target, followed by the number of entries."""
        return np.searchsorted(self.targets, np.arange(self.size + 1))

    @property
    def has_entries(self) -> np.ndarray:
        """A mask of the targets that have at least one entry."""
        return np.diff(self.starts) > 0

    def transposed(self) -> Table:
        return Table(self.length, self.size, self.sources, self.targets, self.weights).sorted_by_target()

    def kronecker(self, inner: Table) -> Table:
        """Return the Kronecker product, which maps this axis and the next one as a single axis."""
        refuse_oversized("A table of weights", (len(self.weights), len(inner.weights)), np.int64, None)
        targets = np.add.outer(self.targets * inner.size, inner.targets).ravel()
        sources = np.add.outer(self.sources * inner.length, inner.sources).ravel()
        weights = np.outer(self.weights, inner.weights).ravel()
        return Table(
            self.size * inner.size, self.length * inner.length, targets, sources, weights
        ).sorted_by_target()

    def sorted_by_target(self) -> Table:
        """Return the table with its entries sorted by their targets."""
        order = np.argsort(self.targets, kind="stable")
        return Table(self.size, self.length, self.targets[order], self.sources[order], self.weights[order])


class Mixing(NamedTuple):
    """The move that applies a `Table` along each of some axes. An output without entries is `fill`."""

    tables: Mapping[int, Table]
    fill: float = 0.0

    def reversed(self) -> Mixing:
        return Mixing({axis: table.transposed() for axis, table in self.tables.items()})

    def apply(self, source: np.ndarray, target: np.ndarray) -> None:
        for axis, table in self.tables.items():
            terms = np.moveaxis(source.take(table.sources, axis), axis, -1) * table.weights
            sums, has_entries = np.zeros((*terms.shape[:-1], table.size), source.dtype), table.has_entries
            sums[..., has_entries] = np.add.reduceat(terms, table.starts[:-1][has_entries], -1)
            source = np.moveaxis(sums, -1, axis)
        target[...] = source
        for axis, table in self.tables.items():
            np.moveaxis(target, axis, 0)[~table.has_entries] = self.fill

    def launcher(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        if (halves := self._in_two_launches(unit, source_shape)) is None:
            return self.kernel(unit, source_shape, target_shape)
        first_move, second_move = halves
        tables = first_move.tables
        shape = tuple(tables[axis].size if axis in tables else size for axis, size in enumerate(source_shape))
        first = first_move.kernel(unit, source_shape, shape)
        second = second_move.kernel(unit, shape, target_shape)
        between = unit.allocate("between_", shape, unit.input.dtype)
        return lambda source, target: (first(source, between), second(between, target))

    def _in_two_launches(self, unit: Any, shape: Shape) -> tuple[Mixing, Mixing] | None:
        """Split the move in two if that is faster, as it is on a CPU with too few channels for a vector.

        One launch then mixes the last axis, which is slow, and the other mixes whole rows, which is fast. The
        slow one goes first if the rows grow in number, and last if they shrink, so it gets the fewer rows.
        That pays only if the number of rows at least doubles or halves.
        """
        if len(self.tables) < 2 or self.fill or unit.device.profile != "cpu":
            return None
        outer = dict(self.tables)
        last = max(outer)
        inner = {last: outer.pop(last)}
        growth = math.prod(table.size / table.length for table in outer.values())
        if math.prod(shape[last + 1 :]) >= _FEW_CHANNELS or 0.5 < growth < 2:
            return None
        return (Mixing(inner), Mixing(outer)) if growth > 1 else (Mixing(outer), Mixing(inner))

    def kernel(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        """Return one launch that applies all tables.

        The kernel knows two tables, one for its columns and one for its rows. The last axis gives the
        columns. The earlier axes are combined into the rows, with an identity for any axis without a table.
        """
        first, last = min(self.tables, default=0), max(self.tables, default=0)
        *outer, columns = (
            self.tables.get(axis) or Table.picking(np.arange(size), size)
            for axis, size in enumerate(source_shape[first : last + 1], first)
        )
        rows = functools.reduce(Table.kronecker, outer, Table.picking([0], 1))
        depth, real = math.prod(source_shape[last + 1 :]), precision_of(unit.input.dtype)
        starts = np.append(rows.starts[:-1], len(rows.targets) + columns.starts)
        # The spare entry is there because OpenCL has no empty buffers.
        offsets = np.concatenate([rows.sources * columns.length, columns.sources, [0]]) * depth
        weights = np.concatenate([rows.weights, columns.weights, [0]]).astype(real)
        tables = Array(starts.astype(np.int32)), Array(offsets.astype(np.int32)), Array(weights)
        unit.init_vectors(*tables)

        is_cpu = unit.device.profile == "cpu"
        width = unit.device.lanes(real, None if is_cpu else depth)
        unit.build_program(
            {"WIDTH": width, "ONLY_COPIES": unit.input.dtype != real}, dtype=real, sources=["mix"]
        )
        kernel, cells = unit.get_kernel("mix_places"), math.prod(target_shape) // depth
        if is_cpu:
            kernel.spread(cells, depth + math.prod(source_shape) // cells)
        else:
            kernel.spread(math.prod(target_shape) // width)
        plane = math.prod(source_shape[first:])
        return kernel.bind_last(*tables, cells, rows.size, columns.size, depth, plane, float(self.fill))

    def to_onnx(self, graph: Builder, x: str, rank: int) -> str:
        """Export the move as gathers and sums, on whose meaning all runtimes agree."""
        for axis, table in self.tables.items():
            # Each target gets a row of indices and a row of weights. Short rows are padded with the weight 0.
            taps = np.arange(len(table.targets)) - table.starts[table.targets]
            indices, weights = np.zeros((2, table.size, 1 + taps.max(initial=0)))
            indices[table.targets, taps], weights[table.targets, taps] = table.sources, table.weights
            if table.weights.dtype == bool:
                x = graph.node("Gather", x, indices[:, 0].astype(int), axis=axis)
            else:
                terms = graph.node("Gather", x, indices.astype(int), axis=axis)
                terms = graph.node("Mul", terms, weights.reshape(weights.shape + (1,) * (rank - axis - 1)))
                x = graph.node("ReduceSum", terms, [axis + 1], keepdims=0)
        for axis, table in self.tables.items():
            if not (mask := table.has_entries).all():
                x = graph.node("Where", mask.reshape(-1, *[1] * (rank - axis - 1)), x, float(self.fill))
        return x
