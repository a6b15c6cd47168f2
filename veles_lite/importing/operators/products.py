"""Readers of matrix products."""

from __future__ import annotations

import math

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.builder.graph import LARGEST_VALUE
from veles_lite.importing.operators.convolution import add_weighted_layer


@reads("Linear")
def _read_linear(graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Add PyTorch's ``linear``, whose `weight` has the shape (outputs, inputs)."""
    if bias is not None and not (weight.ndim == 2 and bias.shape[-1:] == weight.shape[:1] == (bias.size,)):
        return graph.formula("x0 + x1", _read_linear(graph, x, weight), bias)
    if weight.ndim != 2 or weight.view.has_batch:
        y = graph.node("MatMul", x, weight.moved(0, -1))
        return y if bias is None else graph.formula("x0 + x1", y, bias)
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise Unsupported(f"of {math.prod(x.shape[-1:])} values by weights for {inputs}")
    if weight.is_constant:  # Reordering the weights once spares reordering every batch.
        x, weight = x.sorted_like(-1, x, -1), weight.sorted_like(1, x, -1)
    frame = Frame(x, along=[-1], last=True)
    (rows,), size = frame.inputs, {"output_sample_shape": outputs}
    if not weight.is_constant:
        y = _add_matmul_layer(
            graph, rows.reshaped((rows.shape[0], -1, inputs)), weight.moved(0, 1).with_rank(3)
        )
        y = y if bias is None else graph.formula("x0 + x1", y, bias)
    elif math.prod(rows.shape[1:-1]) == 1:  # This layer flattens its samples itself.
        y = add_weighted_layer(
            graph, "all2all", graph.as_stored(graph.contiguous(rows)), weight, bias, **size
        )
    else:
        y = add_weighted_layer(graph, "dense", rows, weight, bias, **size)
    return frame.restored(y.reshaped((y.shape[0], *rows.shape[1:-1], outputs)))


@reads("Gemm")
def _read_gemm(
    graph: Graph,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if not a.ndim or b.ndim != 2:
        raise Unsupported(f"of tensors with {a.ndim} and {b.ndim} axes")
    a, b = a.moved(-1, -2) if transA and a.ndim > 1 else a, b.moved(0, 1) if transB else b
    if alpha == beta == 1 and not a.is_constant:
        return _read_linear(graph, a, b.moved(0, 1), c)
    y = graph.node("MatMul", a, b)
    y = y if alpha == 1 else graph.formula("x0 * x1", y, alpha)
    if c is None or beta == 0:
        return y
    return graph.formula("x0 + x1", y, c) if beta == 1 else graph.formula("x0 + x1 * x2", y, c, beta)


def _add_matmul_layer(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    """Add a layer for ``a @ b``. It reads a transposed operand as it lies in memory, without a copy."""
    # An operand is transposed if its rows are further inside in memory than its columns.
    is_transposed = [x.view.axes[-2][-1:] > x.view.axes[-1][-1:] > () for x in (a, b)]
    inputs = (x.moved(-1, -2) if swap else x for x, swap in zip((a, b), is_transposed, strict=True))
    return graph.layer("matmul", *inputs, transpose_a=is_transposed[0], transpose_b=is_transposed[1])


@reads("MatMul")
def _read_matmul(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        raise Unsupported(f"of tensors whose last axes are {a.shape[-2:]} and {b.shape[-2:]}")
    if all(x.is_fixed for x in (a, b)) and a.size * b.size <= LARGEST_VALUE:
        return graph.constant(known(a) @ known(b))
    if b.ndim == 1:
        return graph.node("Squeeze", _read_matmul(graph, a, b.reshaped((-1, 1))), [-1])
    if a.ndim == 1:
        return graph.node("Squeeze", _read_matmul(graph, a.with_rank(2), b), [-2])
    rank = max(a.ndim, b.ndim)
    # A shared matrix acts as a dense layer. If both are shared, a constant one is preferred as the weights.
    if _is_shared_matrix(b) and (b.is_constant or not (a.is_constant and _is_shared_matrix(a))):
        return graph.node("Linear", a.with_rank(rank), b.reshaped(b.shape[-2:]).moved(0, 1))
    if _is_shared_matrix(a):
        return graph.node("Linear", b.with_rank(rank).moved(-1, -2), a.reshaped(a.shape[-2:])).moved(-1, -2)
    a, b = a.with_rank(rank), b.with_rank(rank)
    # A layer's matrices lie within a sample, so rows or columns that hold the batch become a leading axis.
    if a.batch_axis == rank - 2:
        a, b = graph.node("Unsqueeze", a, [-2]), graph.node("Unsqueeze", b, [-3])
        return graph.node("Squeeze", _stacked_product(graph, a, b), [-2])
    if b.batch_axis == rank - 1:
        return _read_matmul(graph, b.moved(-1, -2), a.moved(-1, -2)).moved(-1, -2)
    return _stacked_product(graph, a, b)


def _is_shared_matrix(x: Tensor) -> bool:
    """Whether `x` is a single matrix that is the same for all samples, like a dense layer's weights."""
    return not x.view.has_batch and math.prod(x.shape[:-2]) == 1


def _stacked_product(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    frame = Frame(a, b, along=[-2, -1], last=True)
    a, b = frame.inputs
    # An outer product and a dot product are too narrow for the matrix kernel, so they become formulas.
    if a.shape[-1] == 1:
        return frame.restored(graph.formula("x0 * x1", a, b))
    if a.shape[-2] == b.shape[-1] == 1:
        return frame.restored(graph.node("ReduceSum", graph.formula("x0 * x1", a, b.moved(-1, -2)), [-1]))
    return frame.restored(_add_matmul_layer(graph, a, b))
