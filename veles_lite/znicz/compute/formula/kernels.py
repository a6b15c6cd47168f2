"""Runs formulas as kernels. It generates the macros that ``ocl/elementwise/expression.cl`` leaves open.

Operands broadcast as in NumPy. The result is seen as a matrix: its last axis is a *row*, along which the
vectors run, and the kernel splits a row's number into an index for each other axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.kernels import Program
from veles_lite.memory import Array, aligned_zeros
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.compute.formula.terms import Term, as_code, names_in

Shape = tuple[int, ...]
#: Each operand's shape, with the result's number of axes and 1 where it is broadcast, or None for a number.
Shapes = Mapping[str, Shape | None]

#: On a CPU, a long row is cut into segments of about this many elements, which the cores share out.
_CPU_SEGMENT = 4096
#: A partial sum covers at least this many rows, since shorter ones cost more to add up than they save.
_LEAST_PART_ROWS = 16
#: From this length of a row on, the divisions that find its start cost little beside the row itself.
_LONG_ROW = 16


class _Axis(NamedTuple):
    """An axis of the result."""

    size: int
    #: The arrays that run along this axis. The others are broadcast along it.
    arrays: frozenset[str]


#: This stands in for the last axis where there is none.
_SINGLE = _Axis(1, frozenset())
#: In `Sum`, the name by which the total counts among the operands. No name in a formula has spaces.
_TOTAL = "total of the sum"


class Map:
    """A kernel that computes `results` for each element of `shape`. Operands start at their `offsets`."""

    def __init__(
        self,
        unit: AcceleratedUnit,
        results: Sequence[Term],
        shapes: Shapes,
        shape: Shape,
        offsets: Mapping[str, int] | None = None,
    ) -> None:
        self._names = names_in(results)
        used = {name: shapes[name] for name in self._names}
        *rows, last = _merge_axes(_axes(used, shape)) or [_SINGLE]
        segment = _CPU_SEGMENT if unit.device.profile == "cpu" else _vector_width(unit, last, offsets or {})
        segments = max(1, last.size // segment)
        macros = {"SEGMENT": segment, "INDICES": _index_code("row", range(len(rows)))}
        sizes = {"ROWS": math.prod(axis.size for axis in rows), "SEGMENTS": segments}
        program = _build(unit, results, used, [*rows, last], macros, sizes, offsets or {})
        self._kernel = program.kernel("map_formula").spread(sizes["ROWS"] * segments, last.size // segments)
        self._batch, self._sample_size = shape[0], math.prod(shape[1:])

    def __call__(self, operands: Mapping[str, Any], *targets: Array, samples: int | None = None) -> None:
        """Write each result into its target, with zeros for the samples after the first `samples`."""
        valid = (self._batch if samples is None else samples) * self._sample_size
        self._kernel(*(operands[name] for name in self._names), *targets, valid)


class SummingMap(Map):
    """A kernel for CPUs that stores the first of `results`, and sums the others by channel.

    `parts` receives those sums as (parts, sums, channels), each over `part_rows` rows.
    """

    def __init__(
        self,
        unit: AcceleratedUnit,
        results: Sequence[Term],
        shapes: Shapes,
        shape: Shape,
        offsets: Mapping[str, int],
    ) -> None:
        self._names, count = names_in(results), math.prod(shape[:-1])
        used = {name: shapes[name] for name in self._names}
        *rows, last = _axes(used, shape)
        rows = _merge_axes(rows)
        self.part_rows = 2 * max(_LEAST_PART_ROWS, math.isqrt(count))
        parts = ceil_div(count, self.part_rows)
        macros = {"CHANNEL_SUMS": len(results) - 1, "INDICES": _index_code("row", range(len(rows)))}
        sizes = {"ROWS": count, "PART_ROWS": self.part_rows}
        program = _build(unit, results, used, [*rows, last], macros, sizes, offsets)
        self.parts = Array(aligned_zeros((parts, len(results) - 1, last.size), program.dtype))
        self._kernel = program.kernel("map_and_sum").spread(parts, self.part_rows * last.size)
        self._batch, self._sample_size = shape[0], math.prod(shape[1:])

    def __call__(self, operands: Mapping[str, Any], *targets: Array, samples: int | None = None) -> None:
        super().__call__(operands, *targets, self.parts, samples=samples)


class Sum:
    """The kernels that sum `result` over the axes of `shape` along which the shape `kept` is broadcast.

    That is the gradient of a broadcast operand. One kernel sums parts, and a second adds the parts in order.
    """

    def __init__(
        self, unit: AcceleratedUnit, result: Term, shapes: Shapes, shape: Shape, kept: Shape
    ) -> None:
        self._names = names_in([result])
        used = {name: shapes[name] for name in self._names}
        # Vectors lie along the last axis. It is not merged with others, so that it stays cheap to add up.
        *rows, last = _axes(used | {_TOTAL: kept}, shape) or [_SINGLE]
        if math.prod(shape[1:]) == 1:  # The last axis is the batch, whose spare rows have to be left out.
            rows, last = [*rows, last], _SINGLE
        rows = _merge_axes(rows)
        kept_axes = [index for index, axis in enumerate(rows) if _TOTAL in axis.arrays]
        summed_axes = [index for index in range(len(rows)) if index not in kept_axes]
        # Each of the `lines` rows of the total is a sum over `_rows` rows of the formula's result.
        self._rows = math.prod(rows[index].size for index in summed_axes)
        lines = math.prod(rows[index].size for index in kept_axes)
        # The rounding error and the serial work are smallest if a part has as many rows as there are parts.
        part_rows = max(_LEAST_PART_ROWS, math.isqrt(self._rows))
        parts = ceil_div(self._rows, part_rows)
        # If the last axis is summed too, the second kernel adds up this many neighbouring values of a part.
        run = 1 if _TOTAL in last.arrays else last.size
        macros = {"SUMS": 1, "INDICES": f"{_index_code('row', summed_axes)} {_index_code('line', kept_axes)}"}
        sizes = {"PARTS": parts, "PART_ROWS": part_rows, "LINES": lines, "RUN": run}
        program = _build(
            unit, [result], used, [*rows, last], macros, sizes, {}, has_many_indices=len(summed_axes) > 1
        )
        width = _vector_width(unit, last, {})
        self._parts = Array(aligned_zeros((parts, lines, last.size), program.dtype))
        self._sum_parts = program.kernel("sum_formula")
        self._sum_parts.spread(parts * lines * (last.size // width), part_rows * width)
        self._finish = program.kernel("finish_sum").in_teams(math.prod(kept), parts * run)
        self._batch = shape[0]

    def __call__(self, operands: Mapping[str, Any], total: Array, samples: int, has_batch: bool) -> None:
        """Sum over the first `samples` into `total`. If `total` has a batch axis, its rest is zeroed."""
        rows = self._rows if has_batch else self._rows * samples // self._batch
        self._sum_parts(*(operands[name] for name in self._names), self._parts, rows)
        self._finish(self._parts, total, samples * total.sample_size if has_batch else total.size)


def _vector_width(unit: AcceleratedUnit, last: _Axis, offsets: Mapping[str, int]) -> int:
    """Return the vector width. A GPU's vectors have to be aligned, so it has to divide the offsets too."""
    length = last.size if unit.device.profile == "cpu" else math.gcd(last.size, *offsets.values())
    return unit.device.lanes(unit.program_dtype(None), length)


def _gains_by_two_registers(unit: AcceleratedUnit, code: str, width: int, length: int) -> bool:
    """Whether a vector should span two of a CPU's registers.

    In a function such as exp, each operation waits for the one before. With two registers, the operations of
    two such chains take turns.
    """
    is_float32 = unit.program_dtype(None).itemsize == 4
    fits = unit.device.profile == "cpu" and is_float32 and 1 < width < 16 and length % (2 * width) == 0
    return fits and any(f"vec_{name}(" in code for name in ("exp", "tanh", "erf", "erfc"))


def _axes(shapes: Shapes, shape: Shape) -> list[_Axis]:
    """Return the axes of `shape` that are longer than 1, each with the operands that run along it."""
    axes = []
    for index, size in enumerate(shape):
        if size > 1:
            along = (name for name, operand in shapes.items() if operand and operand[index] == size)
            axes.append(_Axis(size, frozenset(along)))
    return axes


def _merge_axes(axes: list[_Axis]) -> list[_Axis]:
    """Return `axes` with neighbours merged wherever the same operands run along them."""
    groups = itertools.groupby(axes, lambda axis: axis.arrays)
    return [_Axis(math.prod(axis.size for axis in group), arrays) for arrays, group in groups]


def _index_code(counter: str, axes: Sequence[int]) -> str:
    """Return code that splits `counter` into the indices ``i<n>`` of `axes`, whose sizes are ``D<n>``."""
    statements = []
    for axis in reversed(axes):
        # The outermost index is all that remains of the counter, so it needs no remainder.
        value = counter if axis == axes[0] else f"{counter} % D{axis}"
        statements.append(f"const int i{axis} = {value};")
        counter += f" / D{axis}"
    return " ".join(statements)


def _load_code(argument: str, name: str, axes: list[_Axis]) -> str:
    """Return code that loads a vector of an operand, from the present row and the position ``at`` in it."""
    start = "0"
    for index, axis in enumerate(axes[:-1]):
        if name in axis.arrays:
            start = f"({start} * D{index} + i{index})"
    if name not in axes[-1].arrays:
        return f"({argument})[{start}]"
    # FETCH also prefetches. A broadcast operand has no need of that, since it stays in the cache.
    load = "FETCH" if all(name in axis.arrays for axis in axes) else "LOAD"
    return f"{load}({argument} + {start} * LENGTH + at)"


def _build(
    unit: AcceleratedUnit,
    results: Sequence[Term],
    shapes: Shapes,
    axes: list[_Axis],
    macros: dict[str, Any],
    sizes: dict[str, int],
    offsets: Mapping[str, int],
    has_many_indices: bool = False,
) -> Program:
    """Build the program. Operands and results get numbers for names, so the user's names never reach it."""
    declarations, sources = {}, {}
    for index, (name, shape) in enumerate(shapes.items()):
        argument = f"operand{index}"
        declarations[argument] = "const dtype" if shape is None else "__global const dtype *"
        if name in offsets:
            argument, sizes = f"{argument} + OFFSET{index}", sizes | {f"OFFSET{index}": offsets[name]}
        sources[name] = argument if shape is None else _load_code(argument, name, axes)
    code, variables = as_code(results, sources)
    # A `SummingMap` writes two arrays: its first result, and the partial sums of all the others.
    pointers = 2 if "CHANNEL_SUMS" in macros else len(results)
    declarations |= {f"result{index}": "__global dtype *" for index in range(pointers)}
    width = _vector_width(unit, axes[-1], offsets)
    if "SUMS" not in macros and _gains_by_two_registers(unit, code, width, axes[-1].size):
        width *= 2
    macros |= {
        "WIDTH": width,
        "USE_AVX512": unit.device.uses_avx512,
        "PARAMETERS": ", ".join(f"{kind} {argument}" for argument, kind in declarations.items()),
        "ARGUMENTS": ", ".join(declarations),
        "COMPUTE": code + "".join(f" YIELD(result{index}, {each});" for index, each in enumerate(variables)),
    }
    sizes = sizes | {f"D{index}": axis.size for index, axis in enumerate(axes[:-1])}
    # The one gain of constant sizes is cheaper divisions. Where those are rare, `elements` is 0, so that the
    # sizes stay arguments and all shapes share a build.
    divides_often = has_many_indices or unit.device.profile == "gpu" or axes[-1].size < _LONG_ROW
    elements = math.prod(axis.size for axis in axes) if len(axes) > 1 and divides_often else 0
    return unit.build_program(
        macros, sources=["expression"], sizes=sizes | {"LENGTH": axes[-1].size}, elements=elements
    )
