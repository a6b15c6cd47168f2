"""The host's side of ``ocl/reduction/reduction.cl``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros
from veles_lite.znicz.compute.lines import LineProgram, Lines
from veles_lite.znicz.compute.reduction.reference import Reduction

_OPERATIONS = {"sum": "SUMS", "mean": "SUMS", "product": "PRODUCTS", "max": "MAXIMA", "min": "MINIMA"}
#: The vectors in a part of a line. Across lines, a part must stay in the cache for the lines beside it.
_PART_STEPS = 64


class Folding:
    """The forward pass, in as many stages as leave one value for each result."""

    def __init__(self, unit: Any, reduction: Reduction) -> None:
        shape, dtype = unit.input.shape, unit.input.dtype
        lines, segments = _first_lines(shape, reduction.axes)
        order = Array(_order(shape, reduction.axes)) if segments > 1 else None
        self._stages: list[Kernel] = []
        earlier: tuple[Any, ...] = unit.input, None, order
        while True:
            program, part_length, parts = _program(unit, reduction, lines, segments)
            kernel = program.kernel("fold_lines", lines.outer * parts)
            lines, segments = Lines(lines.outer // segments, segments * parts, lines.inner), 1
            values = Array(aligned_zeros(lines, dtype))
            tallies = None if reduction.is_linear else Array(aligned_zeros(lines, dtype))
            results = unit.output if lines.length == 1 else None
            sizes = reduction.divisor(shape), part_length, values.size // (parts * lines.inner)
            self._stages.append(kernel.bind_last(*earlier, values, tallies, results, *sizes))
            if lines.length == 1:
                break
            earlier = values, tallies, None
        #: What the backward pass reads.
        self.findings = order, values, tallies

    def __call__(self, source: Array, target: Array) -> None:
        self._stages[0].set_arg(0, source)
        self._stages[-1].set_arg(5, target)
        for stage in self._stages:
            stage()


def spreading_kernel(unit: Any, reduction: Reduction) -> Kernel:
    lines, segments = _first_lines(unit.input.shape, reduction.axes)
    program, part_length, parts = _program(unit, reduction, lines, segments)
    kernel = program.kernel("spread_errors", lines.outer * parts)
    return kernel.bind_last(reduction.divisor(unit.input.shape), part_length, lines.outer)


def _last_run(axes: tuple[int, ...]) -> int:
    """The first axis of the last run of neighbours."""
    return max(axis for axis in axes if axis - 1 not in axes)


def _first_lines(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Lines, int]:
    """The lines along that run, and how many of them make one result."""
    lines = Lines.along(shape, _last_run(axes), axes[-1] + 1 - _last_run(axes))
    return lines, math.prod(shape[axis] for axis in axes) // lines.length


def _order(shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """The rank of each outer index, once the reduced axes among them have gone last."""
    outer = shape[: _last_run(axes)]
    moved = sorted(range(len(outer)), key=axes.__contains__)
    return np.argsort(np.arange(math.prod(outer)).reshape(outer).transpose(moved), None).astype(np.int32)


def _program(unit: Any, reduction: Reduction, lines: Lines, segments: int) -> tuple[LineProgram, int, int]:
    """The program, the length of a line's parts, and their number."""
    defines = {
        "OPERATION": _OPERATIONS[reduction.operation.removeprefix("arg")],
        "TIES": reduction.ties.upper(),
        "GIVES_PLACES": reduction.gives_places,
    }
    program = LineProgram(unit, "reduction", lines, defines, SEGMENTS=segments)
    part_length = _PART_STEPS * (program.width * program.team if program.is_along else 1)
    return program, part_length, -(-lines.length // part_length)
