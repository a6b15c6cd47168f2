"""The built-in layers as ONNX operators, but for pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.export._graph import ExportError, Graph, Value, natural, planar
from veles_lite.znicz._simple_kernels import channels_of
from veles_lite.znicz.activation import ActivationForward
from veles_lite.znicz.activation_functions import _TAIL_HEIGHT, _TAIL_RATE, Activation
from veles_lite.znicz.all2all import All2All, All2AllSoftmax
from veles_lite.znicz.batch_norm import BatchNorm
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.cutter import Cutter
from veles_lite.znicz.dropout import DropoutForward
from veles_lite.znicz.joins import Add, Concat
from veles_lite.znicz.normalization import LRNormalizerForward

_FLOAT, _FLOAT16 = 1, 10  # Of onnx.TensorProto.
_ONE_OPERATOR = {"relu": "Relu", "sigmoid": "Sigmoid", "softplus": "Softplus", "log": "Asinh"}


def result(unit: Any, name: str, is_planar: bool = False) -> Value:
    return Value(name, unit.output.shape[1:], is_planar)


def _activated(graph: Graph, activation: Activation, x: Value) -> Value:
    if activation.name != "sincos":
        return x._replace(name=_elementwise(graph, activation, x.name))
    name, is_odd = natural(graph, x), np.arange(math.prod(x.shape)).reshape(x.shape) % 2 == 1
    return Value(graph.node("Where", is_odd, graph.node("Sin", name), graph.node("Cos", name)), x.shape)


def _elementwise(graph: Graph, activation: Activation, x: str) -> str:
    node, alpha = graph.node, activation.alpha
    match activation.name:
        case "linear":
            return x
        case name if name in _ONE_OPERATOR:
            return node(_ONE_OPERATOR[name], x)
        case "leaky_relu":
            return node("LeakyRelu", x, alpha=alpha)
        case "mul":
            return node("Mul", x, alpha)
        case "tanh":
            return node("Mul", node("Tanh", node("Mul", x, activation.beta)), alpha)
        case "silu":
            return node("Mul", x, node("Sigmoid", x))
        case "gelu":
            return node(
                "Mul", node("Mul", x, node("Add", node("Erf", node("Div", x, math.sqrt(2))), 1.0)), 0.5
            )
        case "tanhlog":
            size = node("Abs", x)
            tail = node("Mul", node("Log", node("Mul", node("Max", size, 3.0), _TAIL_RATE)), _TAIL_HEIGHT)
            middle = _elementwise(graph, Activation("tanh"), x)
            return node("Where", node("Greater", size, 3.0), node("Mul", node("Sign", x), tail), middle)
    raise ExportError(f"The activation {activation.name!r} has no ONNX form.")


def _operands(graph: Graph, unit: Any, x: str) -> tuple[str, np.ndarray, list[np.ndarray]]:
    """The input and the weights as the layer rounds them, and its bias if it has one."""
    if unit.input_precision == "float16":
        x = graph.node("Cast", graph.node("Cast", x, to=_FLOAT16), to=_FLOAT)
    return x, unit._rounded(unit.weights.mem), [unit.bias.mem] if unit.bias else []


def _dense(graph: Graph, unit: Any, x: Value) -> Value:
    rows, weights, bias = _operands(graph, unit, graph.node("Flatten", x.name))
    weights = weights.T if unit.is_transposed else weights
    if x.is_planar:  # Reordering the weights once spares reordering every batch.
        weights = weights.reshape(-1, *x.image).transpose(0, 3, 1, 2).reshape(weights.shape)
    y = _elementwise(graph, unit.activation, graph.node("Gemm", rows, weights, *bias, transB=1))
    if isinstance(unit, All2AllSoftmax):
        y = graph.node("Softmax", y, axis=1)
    return result(unit, natural(graph, Value(y, (len(weights),)), *unit.output.shape[1:]))


def _conv(graph: Graph, unit: Any, x: Value) -> Value:
    g = unit._geometry_
    axes = g.y, g.x
    images, weights, bias = _operands(graph, unit, planar(graph, x))
    window = {
        "kernel_shape": [axis.taps for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [g.y.before, g.x.before, g.y.after, g.x.after],
        "group": g.groups,
    }
    if unit.is_transposed:
        window["output_padding"] = [(axis.padded - axis.span) % axis.stride for axis in axes]
    filters = weights.reshape(g.filters, g.y.taps, g.x.taps, -1).transpose(0, 3, 1, 2)
    y = graph.node("ConvTranspose" if unit.is_transposed else "Conv", images, filters, *bias, **window)
    return _activated(graph, unit.activation, result(unit, y, True))


def _batch_norm(graph: Graph, unit: Any, x: Value) -> Value:
    scale = unit.weights.mem / np.sqrt(unit.running_var.mem.astype(np.float64) + unit.epsilon)
    y = x.name
    for operator, values in (("Sub", unit.running_mean.mem), ("Mul", scale), ("Add", unit.bias.mem)):
        if values is not None:
            y = graph.node(operator, y, values[:, None, None] if x.is_planar else values)
    return _activated(graph, unit.activation, x._replace(name=y))


def _local_response(graph: Graph, unit: Any, x: Value) -> Value:
    # Runtimes limit the operator LRN to images and positive constants; a convolution along channels is not.
    node, reach, name = graph.node, unit.n // 2, natural(graph, x)
    squares = node("Reshape", node("Mul", name, name), [-1, 1, channels_of(unit.input)])
    bases = node("Conv", squares, np.full((1, 1, 2 * reach + 1), unit.alpha), [unit.k], pads=[reach, reach])
    return result(unit, node("Mul", name, node("Reshape", node("Pow", bases, -unit.beta), [-1, *x.shape])))


def _cutter(graph: Graph, unit: Any, x: Value) -> Value:
    (left, top, right, bottom), (height, width, _) = unit.padding, x.image
    axes = [2, 3] if x.is_planar else [1, 2]
    y = graph.node("Slice", x.name, [top, left], [height - bottom, width - right], axes)
    return result(unit, y, x.is_planar)


def _add(graph: Graph, unit: Any, *inputs: Value) -> Value:
    is_planar = any(x.is_planar for x in inputs)
    names = (planar(graph, x) if is_planar else x.name for x in inputs)
    total = functools.reduce(functools.partial(graph.node, "Add"), names)
    return _activated(graph, unit.activation, result(unit, total, is_planar))


def _concat(graph: Graph, unit: Any, *inputs: Value) -> Value:
    if unit.output.ndim == 4:
        return result(unit, graph.node("Concat", *(planar(graph, x) for x in inputs), axis=1), True)
    return result(unit, graph.node("Concat", *(x.name for x in inputs), axis=-1))


#: For each class, and so for its subclasses, a function of the graph, the unit and its inputs.
EXPORTERS: dict[type, Callable[..., Value]] = {
    ActivationForward: lambda graph, unit, x: _activated(graph, unit.activation, x),
    Add: _add,
    All2All: _dense,
    BatchNorm: _batch_norm,
    Concat: _concat,
    Conv: _conv,
    Cutter: _cutter,
    DropoutForward: lambda graph, unit, x: x,
    LRNormalizerForward: _local_response,
}
