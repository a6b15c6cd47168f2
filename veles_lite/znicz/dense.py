"""A dense layer on the last axis, whatever lies before it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.net.layer import STEPWISE, WITHOUT_STEPS, Padding, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import FilterGradient, FilterLayer
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.forward_base import last_size


class Dense(FilterLayer):
    """``activation(input @ weights.T + bias)``, with `weights` as (outputs, size of the last axis)."""

    MAPPING = "dense"
    TRAITS = inherited_traits()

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
        return inputs[0].channels_last((*inputs[0].sample_shape[:-1], g.filters))

    def over_padding(self) -> Padding | None:
        return STEPWISE if self.input.ndim > 2 else WITHOUT_STEPS

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        rows, weights, bias = self._onnx_operands(graph, natural(graph, x))
        y = graph.node("MatMul", rows, weights.T)
        return self._activated(graph, self.output_port(graph.node("Add", y, *bias) if bias else y))


class GDDense(FilterGradient):
    """Pairs with `Dense`."""

    MAPPING = "dense"

    def _measure(self) -> Geometry:
        return _geometry(self.input.shape, len(self.weights))


def _geometry(shape: tuple[int, ...], outputs: int) -> Geometry:
    """A 1x1 convolution of images that are one line of pixels."""
    return Geometry(shape[0], shape[-1], outputs, x=Axis(math.prod(shape[1:-1])))
