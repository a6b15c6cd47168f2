"""Moves that copy a block: the host's side of ``move.cl``."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array

Index = tuple[slice, ...]
Shape = tuple[int, ...]
Launch = Callable[[Array, Array], object]

_GPU_TILE, _GPU_GROUP = 32, 256
_BITS = {4: "uint", 8: "ulong"}
#: A CPU's tile fits the first cache. One that transposes has a few cache lines across its longer side.
_CPU_TILE_VALUES, _CPU_STRIP = 4096, 32


class Copying(NamedTuple):
    """``target[placed] = source[taken].transpose(order)``. The rest of the target is `fill`, unless None."""

    taken: Index = ()
    placed: Index = ()
    order: tuple[int, ...] | None = None
    fill: float | None = 0.0

    def reversed(self, fill: float | None = 0.0) -> Copying:
        order = None if self.order is None else tuple(np.argsort(self.order).tolist())
        return Copying(self.placed, self.taken, order, fill)

    def apply(self, source: np.ndarray, target: np.ndarray) -> None:
        for part in self._rest_of(target):
            part[...] = self.fill
        target[self.placed] = source[self.taken].transpose(self.order or range(source.ndim))

    def launcher(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch:
        """What does `apply` on the device, to Arrays that are taken to have these shapes."""
        # NumPy works out the strides and starts, on bytes that are never touched.
        source, target, single = (np.empty(shape, np.uint8) for shape in (source_shape, target_shape, 1))
        taken = source[self.taken].transpose(self.order or range(source.ndim))
        copying = [_kernel(unit, taken, source, target[self.placed], target)] if taken.size else []
        filling = [_kernel(unit, single, single, part, target) for part in self._rest_of(target)]
        filler = Array(np.full(1, self.fill, unit.input.dtype)) if filling else None
        unit.init_vectors(filler)

        def launch(source: Array, target: Array) -> None:
            for kernel in filling:
                kernel(filler, target)
            for kernel in copying:
                kernel(source, target)

        return launch

    def _rest_of(self, target: np.ndarray) -> Iterator[np.ndarray]:
        """Blocks that cover what is not `placed`."""
        for axis, part in enumerate(() if self.fill is None else self.placed):
            places = range(target.shape[axis])[part]
            low, high = sorted((places[0], places[-1])) if places else (0, 0)
            if high - low + 1 != len(places):
                yield target
                return
            before, target, after = np.split(target, (low, high + 1), axis)
            yield from (block for block in (before, after) if block.size)


def index_of(places: Mapping[int, range]) -> Index:
    """What takes these places along some axes, and all along the others."""
    index = [slice(None)] * (1 + max(places, default=-1))
    for axis, kept in places.items():
        step = kept.step if len(kept) > 1 else 1
        stop = kept[-1] + (1 if step > 0 else -1) if kept else 0
        index[axis] = slice(kept.start if kept else 0, stop if stop >= 0 else None, step)
    return tuple(index)


class _Axis(NamedTuple):
    size: int = 1
    source_step: int = 0
    target_step: int = 0

    def in_tiles(self, size: int) -> _Axis:
        count = -(-self.size // size)
        return _Axis(count, self.source_step * size, self.target_step * size) if count > 1 else _Axis()

    def packed(self) -> tuple[int, ...]:
        """With the multiplier and the shift that divide by `size`, after Granlund and Montgomery.

        Zeros fill it up to the size of the kernel's ``Axis``.
        """
        shift = (self.size - 1).bit_length()
        return (*self, ((1 << shift) - self.size << 32) // self.size + 1, shift, 0, 0, 0)


def _kernel(
    unit: Any, taken: np.ndarray, source: np.ndarray, placed: np.ndarray, target: np.ndarray
) -> Kernel:
    """A kernel of two Arrays, which does ``placed[...] = taken`` for those views of `source` and `target`."""
    taken = np.broadcast_to(taken, placed.shape)
    starts, bits = (_start_of(taken, source), _start_of(placed, target)), _BITS[unit.input.itemsize]
    *outer, rows, columns = _axes_of(taken, placed)
    is_gpu = unit.device.profile == "gpu"
    if is_gpu and columns[1:] == (1, 1):  # Aligned neighbours move as one value.
        steps = (step for axis in (*outer, rows) for step in axis[1:])
        width = unit.device.lanes(unit.input.dtype, math.gcd(columns.size, *starts, *steps))
        *outer, rows = (_Axis(size, a // width, b // width) for size, a, b in (*outer, rows))
        columns, starts = _Axis(columns.size // width, 1, 1), (starts[0] // width, starts[1] // width)
        bits += str(width) if width > 1 else ""
    across = next((axis for axis in (*outer, rows) if axis.source_step == 1), None)
    transposes = across is not None and columns.source_step not in (0, 1)
    if across is not None and transposes:
        outer, rows = [axis for axis in (*outer, rows) if axis is not across], across
    if not is_gpu:
        tile = _cpu_tile(rows.size, columns.size, transposes)
    elif transposes and min(rows.size, columns.size) >= _GPU_TILE // 2:
        tile = _GPU_TILE, _GPU_TILE
    else:
        tile = 1, 1
    axes = [columns.in_tiles(tile[1]), rows.in_tiles(tile[0]), *(a for a in reversed(outer) if a.size > 1)]
    tiles = math.prod(axis.size for axis in axes)

    unit.build_program({"bits": bits}, dtype="f", sources=["move"])
    if is_gpu and tile != (1, 1):
        kernel = unit.get_kernel("move_tiles")
        group = min(_GPU_GROUP, kernel.max_group_size)
        kernel.over([tiles * group], [group])
    else:
        kernel = unit.get_kernel("move_values" if is_gpu else "move_tiles").spread(tiles, math.prod(tile))
    table = Array(np.array([axis.packed() for axis in axes]).astype(np.int32))
    table.initialize(unit.device)
    return kernel.bind_last(
        *(table, len(axes), tiles, *starts),
        *(rows.size, columns.size, *tile),
        *(rows.source_step, columns.source_step, rows.target_step, columns.target_step),
    )


def _axes_of(taken: np.ndarray, placed: np.ndarray) -> list[_Axis]:
    """As few as will do, but two at least, with the target's fastest last."""
    given = [axis for axis in map(_Axis, placed.shape, taken.strides, placed.strides) if axis.size > 1]
    axes = [_Axis(), _Axis()]
    for axis in sorted(given, key=lambda axis: -abs(axis.target_step)):
        if axes[-1][1:] == (axis.source_step * axis.size, axis.target_step * axis.size):
            axis = axis._replace(size=axis.size * axes.pop().size)
        axes.append(axis)
    return axes


def _cpu_tile(rows: int, columns: int, transposes: bool) -> tuple[int, int]:
    if transposes and rows > columns:
        return _cpu_tile(columns, rows, transposes)[::-1]
    if transposes:
        height = min(rows, _CPU_TILE_VALUES // _CPU_STRIP)
        return height, min(columns, _CPU_TILE_VALUES // height // _CPU_STRIP * _CPU_STRIP)
    width = min(columns, _CPU_TILE_VALUES)
    return min(rows, _CPU_TILE_VALUES // width), width


def _start_of(view: np.ndarray, whole: np.ndarray) -> int:
    return view.ctypes.data - whole.ctypes.data
