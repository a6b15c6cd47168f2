"""Reductions over any axes: their definition in NumPy, and the launches of ``reduction.cl``.

On a device, the input is seen as `Lines` along the last run of consecutive reduced axes. If earlier axes are
reduced too, several lines, called *segments*, make one result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros
from veles_lite.net.layer import Padding
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.compute.lines import LineProgram, Lines
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

#: Each operation, with its name in ONNX.
OPERATORS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "product": "ReduceProd",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
}
#: What happens where several values are the extreme: they share the gradient, or the first or last one wins.
TIES = ("share", "first", "last")
_KERNEL_OPERATIONS = {"sum": "SUMS", "mean": "SUMS", "product": "PRODUCTS", "max": "MAXIMA", "min": "MINIMA"}
#: The value that changes no result of an operation, where that is not 0.
_NEUTRAL = {"product": 1, "max": -math.inf, "argmax": -math.inf, "min": math.inf, "argmin": math.inf}
#: A work-item reduces this many vectors of a line, few enough to stay in the cache for the next line.
_PART_VECTORS = 64
#: The positions of the first and the last array among the arguments of the kernel ``fold_lines``.
_INPUT_ARGUMENT, _RESULTS_ARGUMENT = 0, 5


def over_all_steps(operation: str, steps: int) -> Padding:
    """Return how a reduction over all `steps` of padded sequences leaves their padding out."""
    if operation == "mean":  # The kernel divides by all steps, and the factors correct that to the real ones.
        return Padding(None, factors=lambda lengths: steps / lengths[:, None])
    return Padding(None, _NEUTRAL.get(operation, 0))


class Reduction(NamedTuple):
    """One of the `OPERATORS` over some axes, with its gradient."""

    operation: str
    #: The axes in ascending order, none of them negative.
    axes: tuple[int, ...]
    ties: str

    @property
    def gives_indices(self) -> bool:
        return self.operation.startswith("arg")

    @property
    def is_linear(self) -> bool:
        return self.operation in ("sum", "mean")

    def divisor(self, shape: Sequence[int]) -> float:
        """Return the number by which a sum is divided: the count for a mean, and otherwise 1."""
        return float(math.prod(shape[axis] for axis in self.axes) if self.operation == "mean" else 1)

    @np.errstate(all="ignore")
    def of(self, x: np.ndarray) -> np.ndarray:
        """Return the reduction of `x`. The reduced axes stay, with the size 1."""
        if self.is_linear:
            # NumPy does not sum an outer axis pairwise, so float32 would drift.
            total = x.sum(self.axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)
            return total / self.divisor(x.shape) if self.operation == "mean" else total
        if self.operation == "product":
            return x.prod(self.axes, keepdims=True)
        return self._winning_index(x) if self.gives_indices else self._extreme(x)

    @np.errstate(all="ignore")
    def gradient(self, x: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        """Return the gradient with respect to `x`. `upstream` is that with respect to the result."""
        upstream = upstream.reshape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])
        if self.gives_indices:
            return np.zeros_like(x)
        if self.is_linear:
            return np.broadcast_to(upstream / self.divisor(x.shape), x.shape)
        if self.operation == "product":
            # A factor's gradient is the product of all the others, which dividing by a zero would not give.
            is_zero, factors = x == 0, np.where(x == 0, 1, x)
            others = factors.prod(self.axes, keepdims=True) / factors
            no_other_is_zero = is_zero.sum(self.axes, keepdims=True) == is_zero
            return np.where(no_other_is_zero, upstream * others, 0)
        wins = self._winner_mask(x) if self.ties == "share" else self._indices(x) == self._winning_index(x)
        return np.where(wins, upstream / wins.sum(self.axes, keepdims=True), 0)

    def _extreme(self, x: np.ndarray) -> np.ndarray:
        return (np.max if self.operation.endswith("max") else np.min)(x, self.axes, keepdims=True)

    def _winner_mask(self, x: np.ndarray) -> np.ndarray:
        """Return a mask of the values that equal the extreme. As in PyTorch, NaN counts as the extreme."""
        return (x == self._extreme(x)) | np.isnan(x)

    def _indices(self, x: np.ndarray) -> np.ndarray:
        """Return the flat index of each value among those that make one result."""
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(x.shape)]
        return np.arange(math.prod(shape)).reshape(shape)

    def _winning_index(self, x: np.ndarray) -> np.ndarray:
        pick, neutral = (np.max, -1) if self.ties == "last" else (np.min, x.size)
        return pick(np.where(self._winner_mask(x), self._indices(x), neutral), self.axes, keepdims=True)


class ReductionKernels:
    """The forward pass on a device. Each launch reduces the partial results of the one before."""

    def __init__(self, unit: Forward, reduction: Reduction) -> None:
        shape, dtype = unit.input.shape, unit.input.dtype
        lines, segments = _first_lines(shape, reduction.axes)
        order = Array(_line_order(shape, reduction.axes)) if segments > 1 else None
        self._stages: list[Kernel] = []
        # These are the first arguments of a stage: its values, the previous stage's extras, and the order.
        inputs: tuple[Array | None, ...] = unit.input, None, order
        while True:
            program, part_length, parts = _line_program(unit, reduction, lines, segments)
            kernel = program.kernel("fold_lines", lines.outer * parts)
            # The partial results of this stage are the lines of the next.
            lines, segments = Lines(lines.outer // segments, segments * parts, lines.inner), 1
            values = Array(aligned_zeros(lines, dtype))
            extras = None if reduction.is_linear else Array(aligned_zeros(lines, dtype))
            results = unit.output if lines.length == 1 else None
            sizes = reduction.divisor(shape), part_length, values.size // (parts * lines.inner)
            self._stages.append(kernel.bind_last(*inputs, values, extras, results, *sizes))
            if lines.length == 1:
                break
            inputs = values, extras, None
        #: The arrays that the backward pass reads. `extras` has the number or the index of an extreme's
        #: winners, or the number of zeros in a product.
        self.saved = order, values, extras

    def __call__(self, source: Array, target: Array) -> None:
        self._stages[0].set_arg(_INPUT_ARGUMENT, source)
        self._stages[-1].set_arg(_RESULTS_ARGUMENT, target)
        for stage in self._stages:
            stage()


def gradient_kernel(unit: GradientDescentBase, reduction: Reduction) -> Kernel:
    """Return the backward kernel. It takes the input, the saved arrays, ``err_output`` and ``err_input``."""
    lines, segments = _first_lines(unit.input.shape, reduction.axes)
    program, part_length, parts = _line_program(unit, reduction, lines, segments)
    kernel = program.kernel("spread_errors", lines.outer * parts)
    return kernel.bind_last(reduction.divisor(unit.input.shape), part_length, lines.outer)


def _last_run_start(axes: tuple[int, ...]) -> int:
    """Return the axis at which the last run of consecutive `axes` starts."""
    return max(axis for axis in axes if axis - 1 not in axes)


def _first_lines(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Lines, int]:
    """Return the lines along the last run of `axes`, and how many of those lines make one result."""
    lines = Lines.along(shape, _last_run_start(axes), axes[-1] + 1 - _last_run_start(axes))
    return lines, math.prod(shape[axis] for axis in axes) // lines.length


def _line_order(shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """Return the position of each line once the lines of one result are put side by side."""
    outer = shape[: _last_run_start(axes)]
    reduced_last = sorted(range(len(outer)), key=lambda axis: axis in axes)
    lines = np.arange(math.prod(outer)).reshape(outer).transpose(reduced_last)
    return np.argsort(lines, None).astype(np.int32)


def _line_program(
    unit: Forward | GradientDescentBase, reduction: Reduction, lines: Lines, segments: int
) -> tuple[LineProgram, int, int]:
    """Return the program for `lines`, the length of the parts into which it cuts a line, and their number."""
    defines: dict[str, int | str] = {
        "OPERATION": _KERNEL_OPERATIONS[reduction.operation.removeprefix("arg")],
        "TIES": reduction.ties.upper(),
        "GIVES_INDICES": reduction.gives_indices,
    }
    program = LineProgram(unit, "reduction", lines, defines, SEGMENTS=segments)
    part_length = _PART_VECTORS * (program.width * program.team if program.is_along else 1)
    return program, part_length, ceil_div(lines.length, part_length)
