"""The host's side of ``ocl/elementwise/expression.cl``: it fills the holes, and launches the kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.kernels import Program
from veles_lite.memory import Array, aligned_zeros
from veles_lite.znicz.compute.formula.terms import Term, as_code, names_in

Shape = tuple[int, ...]
#: Each operand's shape, with as many axes as the result and 1 where it is repeated; None for a number.
Shapes = Mapping[str, Shape | None]

_CPU_SEGMENT = 4096
_LEAST_PART_ROWS = 16
_LONG_ROW = 16


class _Axis(NamedTuple):
    size: int
    #: The arrays that run along this axis. The others are repeated.
    arrays: frozenset[str]


class Map:
    """Computes `results` at each place of `shape`, in one pass. Operands begin at their `offsets`."""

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
        """Rows after the first `samples` are cleared."""
        valid = (self._batch if samples is None else samples) * self._sample_size
        self._kernel(*(operands[name] for name in self._names), *targets, valid)


class SummingMap(Map):
    """Stores the first of `results`, and adds up the others by channel into `parts`. For a CPU."""

    def __init__(
        self, unit: Any, results: Sequence[Term], shapes: Shapes, shape: Shape, offsets: Mapping[str, int]
    ) -> None:
        self._names, count = names_in(results), math.prod(shape[:-1])
        *rows, last = _axes(used := {name: shapes[name] for name in self._names}, shape)
        rows, self.part_rows = _merged(rows), 2 * max(_LEAST_PART_ROWS, math.isqrt(count))
        holes = {"TALLIES": len(results) - 1, "INDICES": _unravelled("row", range(len(rows)))}
        sizes = {"ROWS": count, "PART_ROWS": self.part_rows}
        program, parts = (
            _build(unit, results, used, [*rows, last], holes, sizes, offsets),
            -(-count // self.part_rows),
        )
        self.parts = Array(aligned_zeros((parts, len(results) - 1, last.size), program.dtype))
        self._kernel = program.kernel("tally_formula").spread(parts, self.part_rows * last.size)
        self._batch, self._sample_size = shape[0], math.prod(shape[1:])

    def __call__(self, operands: Mapping[str, Any], *targets: Array, samples: int | None = None) -> None:
        super().__call__(operands, *targets, self.parts, samples=samples)


class Sum:
    """Adds up `result` over the axes of `shape` along which an operand of the shape `kept` is repeated."""

    def __init__(self, unit: Any, result: Term, shapes: Shapes, shape: Shape, kept: Shape) -> None:
        self._names = names_in([result])
        used, total = {name: shapes[name] for name in self._names}, "total of the sum"
        # Vectors lie along the last axis. Unmerged it is short, and cheap to add up afterwards.
        *rows, last = _axes(used | {total: kept}, shape) or [_Axis(1, frozenset())]
        if math.prod(shape[1:]) == 1:  # That was the batch, whose spare rows have to be left out.
            rows, last = [*rows, last], _Axis(1, frozenset())
        rows = _merged(rows)
        stay = [place for place, axis in enumerate(rows) if total in axis.arrays]
        go = [place for place in range(len(rows)) if place not in stay]
        self._rows, lines = (math.prod(rows[place].size for place in places) for places in (go, stay))
        # Equally long sums within and across parts keep both the rounding error and the serial work least.
        part_rows = max(_LEAST_PART_ROWS, math.isqrt(self._rows))
        parts, run = -(-self._rows // part_rows), 1 if total in last.arrays else last.size
        holes = {"SUMS": 1, "INDICES": f"{_unravelled('row', go)} {_unravelled('line', stay)}"}
        sizes = {"PARTS": parts, "PART_ROWS": part_rows, "LINES": lines, "RUN": run}
        program = _build(unit, [result], used, [*rows, last], holes, sizes, {}, is_intricate=len(go) > 1)
        width = _width(unit, last, {})
        self._parts = Array(aligned_zeros((parts, lines, last.size), program.dtype))
        self._gather = program.kernel("sum_formula")
        self._gather.spread(parts * lines * (last.size // width), part_rows * width)
        self._finish = program.kernel("finish_sum").in_teams(math.prod(kept), parts * run)
        self._batch = shape[0]

    def __call__(self, operands: Mapping[str, Any], total: Array, samples: int, has_batch: bool) -> None:
        """Only the first `samples` count. If `total` has a row for each, its other rows are cleared."""
        rows = self._rows if has_batch else self._rows * samples // self._batch
        self._gather(*(operands[name] for name in self._names), self._parts, rows)
        self._finish(self._parts, total, samples * total.sample_size if has_batch else total.size)


def _width(unit: Any, last: _Axis, offsets: Mapping[str, int]) -> int:
    length = last.size if unit.device.profile == "cpu" else math.gcd(last.size, *offsets.values())
    return unit.device.lanes(unit.program_dtype(None), length)


def _axes(shapes: Shapes, shape: Shape) -> list[_Axis]:
    return [
        _Axis(size, frozenset(name for name, own in shapes.items() if own and own[place] == size))
        for place, size in enumerate(shape)
        if size > 1
    ]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Neighbours that all arrays treat alike count as one axis."""
    groups = itertools.groupby(axes, lambda axis: axis.arrays)
    return [_Axis(math.prod(axis.size for axis in group), arrays) for arrays, group in groups]


def _unravelled(counter: str, places: Sequence[int]) -> str:
    """Code that splits `counter` into an index for each of the axes at `places`."""
    statements = []
    for place in reversed(places):
        statements.append(f"const int i{place} = {counter}{'' if place == places[0] else f' % D{place}'};")
        counter += f" / D{place}"
    return " ".join(statements)


def _source(argument: str, name: str, axes: list[_Axis]) -> str:
    """Code for the vector of an array at the indices and at ``at``."""
    start = "0"
    for place, axis in enumerate(axes[:-1]):
        if name in axis.arrays:
            start = f"({start} * D{place} + i{place})"
    if name not in axes[-1].arrays:
        return f"({argument})[{start}]"
    load = "FETCH" if all(name in axis.arrays for axis in axes) else "LOAD"  # The others stay in the cache.
    return f"{load}({argument} + {start} * LENGTH + at)"


def _build(
    unit: Any,
    results: Sequence[Term],
    shapes: Shapes,
    axes: list[_Axis],
    holes: dict[str, Any],
    sizes: dict[str, int],
    offsets: Mapping[str, int],
    is_intricate: bool = False,
) -> Program:
    """No text of the user's reaches the program: operands and results go by their numbers."""
    declarations, sources = {}, {}
    for place, (name, shape) in enumerate(shapes.items()):
        argument = f"operand{place}"
        declarations[argument] = "const dtype" if shape is None else "__global const dtype *"
        if name in offsets:
            argument, sizes = f"{argument} + OFFSET{place}", sizes | {f"OFFSET{place}": offsets[name]}
        sources[name] = argument if shape is None else _source(argument, name, axes)
    code, variables = as_code(results, sources)
    declarations |= {
        f"result{place}": "__global dtype *" for place in range(2 if "TALLIES" in holes else len(results))
    }
    holes |= {
        "WIDTH": _width(unit, axes[-1], offsets),
        "USE_AVX512": unit.device.uses_avx512,
        "PARAMETERS": ", ".join(f"{kind} {argument}" for argument, kind in declarations.items()),
        "ARGUMENTS": ", ".join(declarations),
        "COMPUTE": code + "".join(f" YIELD(result{place}, {each});" for place, each in enumerate(variables)),
    }
    sizes = sizes | {f"D{place}": axis.size for place, axis in enumerate(axes[:-1])}
    # Constant sizes only spare divisions. Where those are rare, all shapes share a build.
    divides_often = is_intricate or unit.device.profile == "gpu" or axes[-1].size < _LONG_ROW
    elements = math.prod(axis.size for axis in axes) if len(axes) > 1 and divides_often else 0
    return unit.build_program(
        holes, sources=["expression"], sizes=sizes | {"LENGTH": axes[-1].size}, elements=elements
    )
