"""A dense layer on the last axis, whatever lies before it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.net._onnx import Builder, Port, natural
from veles_lite.net._protocol import STEPWISE, WITHOUT_STEPS, Padding
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz._building import Frame, Graph, Tensor, Unsupported, reads
from veles_lite.znicz._convolution.geometry import Axis, Geometry
from veles_lite.znicz._convolution.layers import FilterGradient, FilterLayer
from veles_lite.znicz._convolution.reading import filter_layer
from veles_lite.znicz._layers.matmul import multiplied
from veles_lite.znicz.forward_base import last_size


class Dense(FilterLayer):
    """``activation(input @ weights.T + bias)``, with `weights` as (outputs, size of the last axis)."""

    MAPPING = "dense"

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        output_sample_shape: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.output_sample_shape: Any = output_sample_shape
        self.demand("output_sample_shape")

    def _measure(self, *inputs: Value) -> Geometry:
        x = inputs[0]
        if not x.sample_shape:
            raise BadFormatError(f"{self} needs samples of one axis or more, not {x}.")
        return _geometry(x.shape, last_size(self, x.sample_shape[:-1]))

    def _output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0]._channels_last((*inputs[0].sample_shape[:-1], g.filters))

    def _over_padding(self) -> Padding | None:
        return STEPWISE if self.input.ndim > 2 else WITHOUT_STEPS

    def _to_onnx(self, graph: Builder, x: Port) -> Port:
        rows, weights, bias = self._onnx_operands(graph, natural(graph, x))
        y = graph.node("MatMul", rows, weights.T)
        return self._activated(graph, self._output_port(graph.node("Add", y, *bias) if bias else y))


class GDDense(FilterGradient):
    """Pairs with `Dense`."""

    MAPPING = "dense"

    def _measure(self) -> Geometry:
        return _geometry(self.input.shape, len(self.weights))


def _geometry(shape: tuple[int, ...], outputs: int) -> Geometry:
    """A 1x1 convolution of images that are one line of pixels."""
    return Geometry(shape[0], shape[-1], outputs, x=Axis(math.prod(shape[1:-1])))


@reads("Linear")
def _read_linear(graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's: `weight` is (outputs, inputs)."""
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
        y = multiplied(graph, rows.reshaped((rows.shape[0], -1, inputs)), weight.moved(0, 1).with_rank(3))
        y = y if bias is None else graph.formula("x0 + x1", y, bias)
    elif math.prod(rows.shape[1:-1]) == 1:  # This layer flattens its samples itself.
        y = filter_layer(graph, "all2all", graph.as_stored(graph.in_order(rows)), weight, bias, **size)
    else:
        y = filter_layer(graph, "dense", rows, weight, bias, **size)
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
