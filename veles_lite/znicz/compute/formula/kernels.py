"""Runs formulas as kernels: it fills the holes of ``ocl/elementwise/expression.cl``, and launches them."""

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
#: A partial sum covers at least this many rows.
_LEAST_PART_ROWS = 16
#: From this length of a row on, the divisions that find its start cost little beside the row itself.
_LONG_ROW = 16


class _Axis(NamedTuple):
    """An axis of the result."""

    size: int
    #: The arrays that run along this axis. The others are broadcast along it.
    arrays: frozenset[str]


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
        *rows, last = _merged(_axes(used, shape)) or [_Axis(1, frozenset())]
        segment = _CPU_SEGMENT if unit.device.profile == "cpu" else _width(unit, last, offsets or {})
        segments = max(1, last.size // segment)
        holes = {"SEGMENT": segment, "INDICES": _unravelled("row", range(len(rows)))}
        sizes = {"ROWS": math.prod(axis.size for axis in rows), "SEGMENTS": segments}
        program = _build(unit, results, used, [*rows, last], holes, sizes, offsets or {})
        self._kernel = program.kernel("map_formula").spread(sizes["ROWS"] * segments, last.size // segments)
        self._batch, self._sample_size = shape[0], math.prod(shape[1:])

    def __call__(self, operands: Mapping[str, Any], *targets: Array, samples: int | None = None) -> None:
        """Write each result into its target. The rows after the first `samples` are cleared."""
        valid = (self._batch if samples is None else samples) * self._sample_size
        self._kernel(*(operands[name] for name in self._names), *targets, valid)


class SummingMap(Map):
    """A CPU's kernel that stores the first of `results`, and adds up the others by channel into `parts`."""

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
        rows = _merged(rows)
        self.part_rows = 2 * max(_LEAST_PART_ROWS, math.isqrt(count))
        parts = ceil_div(count, self.part_rows)
        holes = {"TALLIES": len(results) - 1, "INDICES": _unravelled("row", range(len(rows)))}
        sizes = {"ROWS": count, "PART_ROWS": self.part_rows}
        program = _build(unit, results, used, [*rows, last], holes, sizes, offsets)
        self.parts = Array(aligned_zeros((parts, len(results) - 1, last.size), program.dtype))
        self._kernel = program.kernel("tally_formula").spread(parts, self.part_rows * last.size)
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
        used, total = {name: shapes[name] for name in self._names}, "total of the sum"
        # Vectors lie along the last axis. It is not merged with others, so that it stays cheap to add up.
        *rows, last = _axes(used | {total: kept}, shape) or [_Axis(1, frozenset())]
        if math.prod(shape[1:]) == 1:  # The last axis is the batch, whose spare rows have to be left out.
            rows, last = [*rows, last], _Axis(1, frozenset())
        rows = _merged(rows)
        kept_axes = [place for place, axis in enumerate(rows) if total in axis.arrays]
        summed_axes = [place for place in range(len(rows)) if place not in kept_axes]
        self._rows, lines = (
            math.prod(rows[place].size for place in places) for places in (summed_axes, kept_axes)
        )
        # Equally long sums within and across parts keep both the rounding error and the serial work least.
        part_rows = max(_LEAST_PART_ROWS, math.isqrt(self._rows))
        parts, run = ceil_div(self._rows, part_rows), 1 if total in last.arrays else last.size
        holes = {"SUMS": 1, "INDICES": f"{_unravelled('row', summed_axes)} {_unravelled('line', kept_axes)}"}
        sizes = {"PARTS": parts, "PART_ROWS": part_rows, "LINES": lines, "RUN": run}
        program = _build(
            unit, [result], used, [*rows, last], holes, sizes, {}, has_many_indices=len(summed_axes) > 1
        )
        width = _width(unit, last, {})
        self._parts = Array(aligned_zeros((parts, lines, last.size), program.dtype))
        self._gather = program.kernel("sum_formula")
        self._gather.spread(parts * lines * (last.size // width), part_rows * width)
        self._finish = program.kernel("finish_sum").in_teams(math.prod(kept), parts * run)
        self._batch = shape[0]

    def __call__(self, operands: Mapping[str, Any], total: Array, samples: int, has_batch: bool) -> None:
        """Sum the first `samples` into `total`. If `total` has a row for each, its other rows are cleared."""
        rows = self._rows if has_batch else self._rows * samples // self._batch
        self._gather(*(operands[name] for name in self._names), self._parts, rows)
        self._finish(self._parts, total, samples * total.sample_size if has_batch else total.size)


def _width(unit: AcceleratedUnit, last: _Axis, offsets: Mapping[str, int]) -> int:
    """Return the vector width. A GPU's vectors have to be aligned, so it has to divide the offsets too."""
    length = last.size if unit.device.profile == "cpu" else math.gcd(last.size, *offsets.values())
    return unit.device.lanes(unit.program_dtype(None), length)


def _axes(shapes: Shapes, shape: Shape) -> list[_Axis]:
    """Return the axes of `shape` that are longer than 1, each with the operands that run along it."""
    return [
        _Axis(size, frozenset(name for name, own in shapes.items() if own and own[place] == size))
        for place, size in enumerate(shape)
        if size > 1
    ]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Return `axes` with neighbours merged wherever the same operands run along them."""
    groups = itertools.groupby(axes, lambda axis: axis.arrays)
    return [_Axis(math.prod(axis.size for axis in group), arrays) for arrays, group in groups]


def _unravelled(counter: str, places: Sequence[int]) -> str:
    """Return code that splits `counter` into an index for each of the axes at `places`."""
    statements = []
    for place in reversed(places):
        statements.append(f"const int i{place} = {counter}{'' if place == places[0] else f' % D{place}'};")
        counter += f" / D{place}"
    return " ".join(statements)


def _source(argument: str, name: str, axes: list[_Axis]) -> str:
    """Return code that loads a vector of an operand, from the present row and the position ``at`` in it."""
    start = "0"
    for place, axis in enumerate(axes[:-1]):
        if name in axis.arrays:
            start = f"({start} * D{place} + i{place})"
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
    holes: dict[str, Any],
    sizes: dict[str, int],
    offsets: Mapping[str, int],
    has_many_indices: bool = False,
) -> Program:
    """Build the program. Operands and results are numbered, so no text of the user's ever reaches it."""
    declarations, sources = {}, {}
    for place, (name, shape) in enumerate(shapes.items()):
        argument = f"operand{place}"
        declarations[argument] = "const dtype" if shape is None else "__global const dtype *"
        if name in offsets:
            argument, sizes = f"{argument} + OFFSET{place}", sizes | {f"OFFSET{place}": offsets[name]}
        sources[name] = argument if shape is None else _source(argument, name, axes)
    code, variables = as_code(results, sources)
    pointers = 2 if "TALLIES" in holes else len(results)  # A summing kernel writes one result and the parts.
    declarations |= {f"result{place}": "__global dtype *" for place in range(pointers)}
    holes |= {
        "WIDTH": _width(unit, axes[-1], offsets),
        "USE_AVX512": unit.device.uses_avx512,
        "PARAMETERS": ", ".join(f"{kind} {argument}" for argument, kind in declarations.items()),
        "ARGUMENTS": ", ".join(declarations),
        "COMPUTE": code + "".join(f" YIELD(result{place}, {each});" for place, each in enumerate(variables)),
    }
    sizes = sizes | {f"D{place}": axis.size for place, axis in enumerate(axes[:-1])}
    # Constant sizes only spare divisions. Where those are rare, all shapes share a build.
    divides_often = has_many_indices or unit.device.profile == "gpu" or axes[-1].size < _LONG_ROW
    elements = math.prod(axis.size for axis in axes) if len(axes) > 1 and divides_often else 0
    return unit.build_program(
        holes, sources=["expression"], sizes=sizes | {"LENGTH": axes[-1].size}, elements=elements
    )
