"""Readers of reductions, and of the operators that are built on them, such as softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads
from veles_lite.znicz.compute.reduction import OPERATORS, Reduction
from veles_lite.znicz.reduction import running_sums

#: A square root whose gradient at 0 is 0 and not infinite, like that of a norm in PyTorch.
_SAFE_SQRT = "where(x0 == 0, 0, sqrt(where(x0 == 0, 1, x0)))"
#: These reductions are a sum with a formula before it, after it, or both.
_AROUND_SUMS = {
    "ReduceL1": ("abs(x0)", None),
    "ReduceL2": ("x0 * x0", _SAFE_SQRT),
    "ReduceSumSquare": ("x0 * x0", None),
    "ReduceLogSum": (None, "log(x0)"),
}
_OPERATIONS = {operator: operation for operation, operator in OPERATORS.items()}
_FOR_FLOATS = ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _read_reduction(
    operator: str,
    graph: Graph,
    x: Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    ties: str | None = None,
) -> Tensor:
    """Add a reduction. ONNX has no attribute `ties`: it serves PyTorch's ``max(dim)``."""
    if operator in _FOR_FLOATS and x.dtype.kind != "f":
        raise Unsupported(f"of {x.dtype}")
    listed = [] if axes is None else known(axes, "axes").ravel().tolist()
    along = sorted({*map(x.axis, listed or (() if noop_with_empty_axes else range(x.ndim)))})
    if operator in _OPERATIONS:
        return _reduce(graph, _OPERATIONS[operator], x, along, keepdims, ties)
    if operator == "ReduceLogSumExp":  # Subtracting the maximum, if it is finite, keeps exp from overflowing.
        largest = graph.formula("where(abs(x0) == x1, 0, x0)", _reduce(graph, "max", x, along, 1), math.inf)
        total = _reduce(graph, "sum", graph.formula("exp(x0 - x1)", x, largest), along, 1)
        return graph.formula("log(x0) + x1", total, largest).reshaped(_shape_after(x, along, keepdims))
    before, after = _AROUND_SUMS[operator]
    total = _reduce(graph, "sum", graph.formula(before, x) if before else x, along, keepdims)
    return graph.formula(after, total) if after else total


def _read_arg_reduction(
    operator: str, graph: Graph, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    ties = "last" if select_last_index else "first"
    return _reduce(graph, _OPERATIONS[operator], x, [x.axis(axis)], keepdims, ties)


for _operator in (*_OPERATIONS, *_AROUND_SUMS, "ReduceLogSumExp"):
    reads(_operator)(
        functools.partial(_read_arg_reduction if _operator.startswith("Arg") else _read_reduction, _operator)
    )


@reads("LpNormalization")
def _read_lp_normalization(graph: Graph, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise Unsupported(f"with p = {p}")
    return graph.formula("x0 / where(x1 == 0, 1, x1)", x, graph.node(f"ReduceL{p}", x, [axis]))


@reads("MeanVarianceNormalization")
def _read_mean_variance_normalization(
    graph: Graph, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    centred = graph.formula("x0 - x1", x, graph.node("ReduceMean", x, axes))
    variance = graph.node("ReduceMean", graph.formula("x0 * x0", centred), axes)
    return graph.formula("x0 / (x1 + x2)", centred, graph.formula(_SAFE_SQRT, variance), epsilon)


def _reduce(
    graph: Graph, operation: str, x: Tensor, along: list[int], keepdims: int, ties: str | None = None
) -> Tensor:
    reduction, shape = Reduction(operation, tuple(along), ties or "share"), _shape_after(x, along, keepdims)
    dtype = np.dtype(np.int64) if reduction.gives_indices else x.dtype
    if x.is_fixed:
        return graph.constant(reduction.of(known(x)).astype(dtype).reshape(shape))
    if x.batch_axis not in along and math.prod(shape) == x.size and not reduction.gives_indices:
        return x.reshaped(shape)  # All reduced axes have the size 1.
    if ties is None:  # The order of the values then does not matter.
        x, along = _split_scattered_axes(x, along)
    elif len(along) > 1:
        raise Unsupported("with a rule for ties over several axes")
    frame = Frame(x, along=along)
    (source,), axes = frame.inputs, sorted(frame.axes)
    if operation == "mean" and source.ndim == 4 and axes == [1, 2]:
        y = graph.layer("global_avg_pooling", source)
    else:
        y = graph.layer("reduce", source, operation=operation, axes=axes, keep_axes=bool(keepdims), ties=ties)
    y = frame.restored(y.reshaped(_shape_after(source, axes, 1))).as_type(dtype)
    return y if list(y.shape) == shape else y.reshaped(shape)  # Reshaping can lose a batch of one.


def _shape_after(x: Tensor, along: list[int], keepdims: int) -> list[int]:
    return [
        1 if axis in along else size for axis, size in enumerate(x.shape) if keepdims or axis not in along
    ]


def _split_scattered_axes(x: Tensor, along: list[int]) -> tuple[Tensor, list[int]]:
    """Split each axis of `x` that is scattered in memory, so that reducing it needs no transpose."""
    axes: list[tuple[int, ...]] = []
    reduced: list[int] = []
    for axis, factors in enumerate(x.view.axes):
        is_contiguous = axis == x.batch_axis or (np.diff(factors) == 1).all()
        parts = [factors] if is_contiguous else [(factor,) for factor in factors]
        reduced += range(len(axes), len(axes) + len(parts)) if axis in along else ()
        axes += parts
    return x.with_view(x.view._replace(axes=tuple(axes))), reduced


@reads("CumSum")
def _read_cumulative_sum(
    graph: Graph, x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axis, exclusive, reverse = x.axis(known(axis, "an axis").item()), bool(exclusive), bool(reverse)
    if x.is_fixed:
        return graph.constant(running_sums(known(x), axis, exclusive, reverse).astype(x.dtype))
    frame = Frame(x, along=[axis])
    y = graph.layer("cumulative_sum", *frame.inputs, axis=frame.axes[0], exclusive=exclusive, reverse=reverse)
    return frame.restored(y)


@reads("Softmax")
def _read_softmax(graph: Graph, x: Tensor, *, axis: int | None = None) -> Tensor:
    return _add_softmax(graph, x, axis, "activation_softmax")


@reads("LogSoftmax")
def _read_log_softmax(graph: Graph, x: Tensor, *, axis: int | None = None) -> Tensor:
    return _add_softmax(graph, x, axis, "activation_log_softmax")


@reads("Hardmax")
def _read_hardmax(graph: Graph, x: Tensor, *, axis: int | None = None) -> Tensor:
    lines, axis = _with_softmax_axis(graph, x, axis)
    positions = np.arange(lines.shape[axis]).reshape(-1, *[1] * (lines.ndim - axis - 1))
    winners = graph.node("ArgMax", lines, axis=axis)
    return graph.formula("x0 == x1", winners, positions, dtype=x.dtype).reshaped(x.shape)


def _add_softmax(graph: Graph, x: Tensor, axis: int | None, layer_type: str) -> Tensor:
    lines, axis = _with_softmax_axis(graph, x, axis)
    frame = Frame(lines, along=[axis])
    return frame.restored(graph.layer(layer_type, *frame.inputs, axis=frame.axes[0])).reshaped(x.shape)


def _with_softmax_axis(graph: Graph, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and the axis of its softmax. Before opset 13, all axes from `axis` on count as one."""
    if graph.opset >= 13:
        return x, x.axis(-1 if axis is None else axis)
    axis = x.axis(1 if axis is None else axis)
    return x.reshaped((*x.shape[:axis], -1)), axis
