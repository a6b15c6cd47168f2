"""Dense layers: ``output = activation(input @ weights.T + bias)`` on flattened samples."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from veles_lite.backends import Device
from veles_lite.memory import Array
from veles_lite.net.layer import WITHOUT_STEPS, Foreign, Padding, Scaling, Settings, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import FilterLayer
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.forward_base import whole_numbers
from veles_lite.znicz.softmax import Probabilities

__all__ = [
    "All2All",
    "All2AllRELU",
    "All2AllSigmoid",
    "All2AllSoftmax",
    "All2AllSoftplus",
    "All2AllStrictRELU",
    "All2AllTanh",
]


def dense_geometry(source: Value, outputs: int, is_transposed: bool) -> Geometry:
    """A dense layer is a 1x1 convolution of 1x1 images; with transposed weights, its transposed pass."""
    inputs = math.prod(source.sample_shape)
    channels, filters = (outputs, inputs) if is_transposed else (inputs, outputs)
    return Geometry(source.shape[0], channels, filters)


class All2All(FilterLayer):
    """A dense layer. `weights` is (outputs, inputs), or the reverse with `weights_transposed`."""

    MAPPING: ClassVar[str | Collection[str]] = ("all2all",)
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        output_sample_shape: int | Sequence[int] | None = None,
        weights_transposed: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.output_sample_shape: Any = output_sample_shape
        self.is_transposed = weights_transposed
        self.demand("output_sample_shape")

    def _sample_shape(self) -> tuple[int, ...]:
        shape = self.output_sample_shape
        axes = len(shape) if isinstance(shape, tuple | list) else 1
        return whole_numbers(self, "output_sample_shape", shape, axes, 1)

    def _measure(self, *inputs: Value) -> Geometry:
        return dense_geometry(inputs[0], math.prod(self._sample_shape()), self.is_transposed)

    def _output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0].with_samples(self._sample_shape())

    def attribute_settings(self) -> Settings:
        return super().attribute_settings() | {"weights_transposed": bool(self.is_transposed)}

    def over_padding(self) -> Padding | None:
        return WITHOUT_STEPS

    def with_scaling(self, node: Node, scaling: Scaling) -> Node | None:
        # Its outputs may be shaped as images, many to a channel.
        scale, shift = (np.broadcast_to(part, self._sample_shape()).ravel() for part in scaling[:2])
        return super().with_scaling(node, Scaling(scale, shift, scaling.activation))

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        rows, weights, bias = self._onnx_operands(graph, graph.node("Flatten", x.name))
        weights = weights.T if self.is_transposed else weights
        if x.is_planar:  # Reordering the weights once spares reordering every batch.
            weights = weights.reshape(-1, *x.image).transpose(0, 3, 1, 2).reshape(weights.shape)
        y = self._activated(graph, Port(graph.node("Gemm", rows, weights, *bias, transB=1), (len(weights),)))
        return self.output_port(natural(graph, y, *self.output.shape[1:]))

    def in_pytorch(self, name: str) -> Foreign:
        rows, columns = _flat_order(self.output), _flat_order(self.input)
        if name == "bias":
            return Foreign(name, self.bias.shape, lambda tensor: tensor[rows])
        if name != "weights":
            return super().in_pytorch(name)
        axes = (1, 0) if self.is_transposed else (0, 1)
        return Foreign(
            "weight", (len(rows), len(columns)), lambda t: t[np.ix_(rows, columns)].transpose(axes)
        )

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        return self.weights.mem.T if self.is_transposed else self.weights.mem, None


def _flat_order(array: Array) -> np.ndarray:
    """For each value of a sample, its place once PyTorch, whose channels come first, has flattened it."""
    places = np.arange(array.sample_size)
    return places.reshape(array.shape[-1], -1).T.reshape(-1) if Value.of(array).axes == "NHWC" else places


class All2AllTanh(All2All):
    MAPPING, ACTIVATION = ("all2all_tanh",), "tanh"


class All2AllSigmoid(All2All):
    MAPPING, ACTIVATION = ("all2all_sigmoid",), "sigmoid"


class All2AllRELU(All2All):
    MAPPING, ACTIVATION = ("all2all_relu", "all2all_str"), "relu"


class All2AllSoftplus(All2All):
    MAPPING, ACTIVATION = ("all2all_softplus",), "softplus"


All2AllStrictRELU = All2AllRELU


class All2AllSoftmax(All2All, Probabilities):
    """A dense layer that gives `logits`, their softmax as `output`, and the likeliest class as `max_idx`."""

    MAPPING = ("softmax",)
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.logits = Array(shallow_pickle=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._allocate_classes()
        self.allocate("logits", self.output.shape, self.output.dtype)
        return None

    def numpy_run(self) -> None:
        self.logits.assign(self._numpy_result().reshape(self.output.shape))
        self._numpy_softmax()

    def ocl_init(self) -> None:
        super().ocl_init()
        self._build_softmax()

    def ocl_run(self) -> None:
        self._ocl_result(self.logits)
        self._softmax_(self.logits, self.output, self.max_idx)

    def with_activation(self, node: Node, activation: Settings) -> None:
        return None

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self._onnx_softmax(graph, super().to_onnx(graph, x))
