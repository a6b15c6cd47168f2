"""Dense layers: ``output = activation(input @ weights.T + bias)`` on flattened samples."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.workflow import Workflow
from veles_lite.znicz._convolution.geometry import Geometry
from veles_lite.znicz._convolution.layers import FilterLayer
from veles_lite.znicz.forward_base import whole_numbers

__all__ = [
    "All2All",
    "All2AllRELU",
    "All2AllSigmoid",
    "All2AllSoftmax",
    "All2AllSoftplus",
    "All2AllStrictRELU",
    "All2AllTanh",
]


def dense_geometry(source: Array, outputs: int, is_transposed: bool) -> Geometry:
    """A dense layer is a 1x1 convolution of 1x1 images; with transposed weights, its transposed pass."""
    channels, filters = (outputs, source.sample_size) if is_transposed else (source.sample_size, outputs)
    return Geometry(len(source), channels, filters)


class All2All(FilterLayer):
    """A dense layer. `weights` is (outputs, inputs), or the reverse with `weights_transposed`."""

    MAPPING: ClassVar[str | Collection[str]] = ("all2all",)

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

    def _output_shape(self) -> tuple[int, ...]:
        shape = self.output_sample_shape
        axes = len(shape) if isinstance(shape, tuple | list) else 1
        return len(self.input), *whole_numbers(self, "output_sample_shape", shape, axes, 1)

    def _measure(self) -> Geometry:
        return dense_geometry(self.input, math.prod(self._output_shape()[1:]), self.is_transposed)


class All2AllTanh(All2All):
    MAPPING, ACTIVATION = ("all2all_tanh",), "tanh"


class All2AllSigmoid(All2All):
    MAPPING, ACTIVATION = ("all2all_sigmoid",), "sigmoid"


class All2AllRELU(All2All):
    MAPPING, ACTIVATION = ("all2all_relu", "all2all_str"), "relu"


class All2AllSoftplus(All2All):
    MAPPING, ACTIVATION = ("all2all_softplus",), "softplus"


All2AllStrictRELU = All2AllRELU


class All2AllSoftmax(All2All):
    """A dense layer that gives `logits`, their softmax as `output`, and the likeliest class as `max_idx`."""

    MAPPING = ("softmax",)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.logits, self.max_idx = Array(shallow_pickle=True), Array(shallow_pickle=True)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.sources_["softmax"] = {}

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if self.output.sample_size < 2:
            raise BadFormatError(f"{self} needs at least 2 classes, and has {self.output.sample_size}.")
        self.allocate("logits", self.output.shape, self.output.dtype)
        self.allocate("max_idx", self.output.shape[:1], np.int32)
        return None

    def numpy_run(self) -> None:
        logits = self._numpy_result().reshape(len(self.input), -1)
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        self.logits.assign(logits.reshape(self.output.shape))
        self.output.assign((powers / powers.sum(axis=1, keepdims=True)).reshape(self.output.shape))
        self.max_idx.assign(logits.argmax(axis=1))

    def ocl_init(self) -> None:
        super().ocl_init()
        rows, classes = len(self.output), self.output.sample_size
        self.build_program({"WIDTH": self.device.vector_width(self.output.dtype, classes)})
        self._softmax_ = self.get_kernel("softmax").spread(rows, 4 * classes).bind_last(rows, classes)

    def ocl_run(self) -> None:
        self._ocl_result(self.logits)
        self._softmax_(self.logits, self.output, self.max_idx)
