"""Dense (fully connected) layers: ``output = activation(input @ weights.T + bias)``."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import (
    STEPWISE,
    WITHOUT_STEPS,
    Padding,
    PyTorchArray,
    Scaling,
    Settings,
    Shapes,
    inherited_traits,
)
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import DEMANDED, Check, boolean, either, integer, integers, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import FilterLayer
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.forward_base import last_size
from veles_lite.znicz.softmax import Probabilities

__all__ = [
    "All2All",
    "All2AllRELU",
    "All2AllSigmoid",
    "All2AllSoftmax",
    "All2AllSoftplus",
    "All2AllStrictRELU",
    "All2AllTanh",
    "Dense",
]

_SIZE_OR_SHAPE = Check(
    "a whole number of at least 1, or a shape of such numbers", either(integer(1), integers(least=1)).convert
)


class All2All(FilterLayer):
    """A dense layer on flattened samples, like ``torch.nn.Flatten`` followed by ``torch.nn.Linear``.

    `weights` has the shape (outputs, inputs), unless `weights_transposed`.
    """

    MAPPING: ClassVar[str | Collection[str]] = ("all2all",)

    output_sample_shape: int | Sequence[int] = setting(
        DEMANDED, "The number of outputs, or their shape.", _SIZE_OR_SHAPE
    )
    weights_transposed: bool = setting(False, "Whether the weights are stored as (inputs, outputs).", boolean)

    @property
    def is_transposed(self) -> bool:
        return self.weights_transposed

    def geometry_for(self, *inputs: Value) -> Geometry:
        return flat_geometry(inputs[0].shape, math.prod(self._sample_shape()), self.is_transposed)

    def output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0].with_samples(self._sample_shape())

    def over_padding(self) -> Padding | None:
        return WITHOUT_STEPS

    def with_scaling(self, node: Node, scaling: Scaling) -> Node | None:
        # The outputs may be shaped as images, and then many of them share a channel's scale and shift.
        scale, shift = (
            np.broadcast_to(part, self._sample_shape()).ravel() for part in (scaling.scale, scaling.shift)
        )
        return super().with_scaling(node, Scaling(scale, shift, scaling.activation))

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        rows, weights, bias = self._onnx_operands(graph, graph.node("Flatten", x.name))
        weights = weights.T if self.is_transposed else weights
        # The graph holds these images channels-first. Reordering the weights spares reordering every batch.
        if x.is_planar:
            weights = weights.reshape(-1, *x.image).transpose(0, 3, 1, 2).reshape(weights.shape)
        y = self._onnx_activation(
            graph, Port(graph.node("Gemm", rows, weights, *bias, transB=1), (len(weights),))
        )
        return self.output_port(in_unit_layout(graph, y, *self.output.shape[1:]))

    def in_pytorch(self, name: str) -> PyTorchArray:
        rows, columns = _pytorch_order(self.output), _pytorch_order(self.input)
        if name == "bias":
            return PyTorchArray(name, self.bias.shape, lambda tensor: tensor[rows])
        if name != "weights":
            return super().in_pytorch(name)
        axes = (1, 0) if self.is_transposed else (0, 1)
        return PyTorchArray(
            "weight", (len(rows), len(columns)), lambda t: t[np.ix_(rows, columns)].transpose(axes)
        )

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        return self.weights.mem.T if self.is_transposed else self.weights.mem, None

    def _sample_shape(self) -> tuple[int, ...]:
        return integers(least=1)(self.output_sample_shape, "output_sample_shape", self)


class All2AllTanh(All2All):
    """An `All2All` followed by the scaled hyperbolic tangent, ``1.7159 * tanh(0.6666 * x)``."""

    MAPPING, ACTIVATION = ("all2all_tanh",), "tanh"


class All2AllSigmoid(All2All):
    """An `All2All` followed by the logistic sigmoid."""

    MAPPING, ACTIVATION = ("all2all_sigmoid",), "sigmoid"


class All2AllRELU(All2All):
    """An `All2All` followed by a ReLU, ``max(x, 0)``."""

    MAPPING, ACTIVATION = ("all2all_relu", "all2all_str"), "relu"


class All2AllSoftplus(All2All):
    """An `All2All` followed by the softplus, ``log(1 + exp(x))``."""

    MAPPING, ACTIVATION = ("all2all_softplus",), "softplus"


All2AllStrictRELU = All2AllRELU


class All2AllSoftmax(All2All, Probabilities):
    """The last layer of a classifier: an `All2All` followed by a softmax.

    `logits` has the dense layer's results, `output` their softmax, and `max_idx` the likeliest class.
    """

    MAPPING = ("softmax",)
    TRAITS = inherited_traits(gives_probabilities=True)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.logits = Array(shallow_pickle=True)

    def allocate_arrays(self, shapes: Shapes) -> None:
        super().allocate_arrays(shapes)
        self._allocate_max_idx()
        self.allocate("logits", self.output.shape, self.output.dtype)

    def numpy_run(self) -> None:
        self.logits.assign(self._numpy_result().reshape(self.output.shape))
        self._numpy_softmax()

    def ocl_init(self) -> None:
        super().ocl_init()
        self._build_softmax()

    def ocl_run(self) -> None:
        self._launch_into(self.logits)
        self._softmax_(self.logits, self.output, self.max_idx)

    def with_activation(self, node: Node, activation: Settings) -> None:
        return None  # A fused function would come before the softmax, and not after it.

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self._onnx_softmax(graph, super().to_onnx(graph, x))


class Dense(FilterLayer):
    """A dense layer on the last axis, like ``torch.nn.Linear``. It keeps the other axes.

    `weights` has the shape (outputs, size of the input's last axis).
    """

    MAPPING = "dense"

    output_sample_shape: int | Sequence[int] = setting(
        DEMANDED, "The size of the output's last axis.", _SIZE_OR_SHAPE
    )

    def geometry_for(self, *inputs: Value) -> Geometry:
        x = inputs[0]
        if not x.sample_shape:
            raise BadFormatError(f"{self} needs samples of one axis or more, not {x}.")
        return last_axis_geometry(x.shape, last_size(self, x.sample_shape[:-1]))

    def output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0].channels_last((*inputs[0].sample_shape[:-1], g.filters))

    def over_padding(self) -> Padding | None:
        return STEPWISE if self.input.ndim > 2 else WITHOUT_STEPS

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        rows, weights, bias = self._onnx_operands(graph, in_unit_layout(graph, x))
        y = graph.node("MatMul", rows, weights.T)
        return self._onnx_activation(graph, self.output_port(graph.node("Add", y, *bias) if bias else y))


def flat_geometry(shape: Sequence[int], outputs: int, is_transposed: bool) -> Geometry:
    """Return `All2All` on an input of `shape` as a 1x1 convolution of 1x1 images.

    With transposed weights, the layer is the transposed pass of that convolution.
    """
    inputs = math.prod(shape[1:])
    channels, filters = (outputs, inputs) if is_transposed else (inputs, outputs)
    return Geometry(shape[0], channels, filters)


def last_axis_geometry(shape: Sequence[int], outputs: int) -> Geometry:
    """Return `Dense` on an input of `shape` as a 1x1 convolution of images that are one line of pixels."""
    return Geometry(shape[0], shape[-1], outputs, x=Axis(math.prod(shape[1:-1])))


def _pytorch_order(array: Array) -> np.ndarray:
    """Return the index that each value of a sample has once PyTorch has flattened it, channels first."""
    indices = np.arange(array.sample_size)
    return indices.reshape(array.shape[-1], -1).T.reshape(-1) if Value.of(array).axes == "NHWC" else indices
