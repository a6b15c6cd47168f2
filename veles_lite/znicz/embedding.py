"""A learned vector for each token."""

from __future__ import annotations

from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.net.layer import Shapes, Traits, WholeNumbers
from veles_lite.net.onnx import INT64, Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward, last_size, store_rows
from veles_lite.znicz.gradient_base import GradientDescentBase

#: Beyond it, float32 has gaps between whole numbers.
_MOST_TOKENS = 2**24
_GPU_RANGES = 1024


@implementer(IOpenCLUnit, INumpyUnit)
class Embedding(Forward):
    """For each whole number of the input, from 0 to below `n_tokens`, that row of `weights`.

    A row has `output_sample_shape` values, along a new last axis. That of `padding_index` does not learn.
    """

    MAPPING = "embedding"
    TRAITS = Traits(static=True, takes_indices=True, backward_reads=("input",), stepwise=True)

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        n_tokens: int,
        output_sample_shape: int,
        padding_index: int | None = None,
        weights_filling: str = "gaussian",
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, weights_filling=weights_filling, **kwargs)
        require_number(self, "n_tokens", n_tokens, 1, _MOST_TOKENS, whole=True)
        if padding_index is not None:
            require_number(self, "padding_index", padding_index, 0, n_tokens - 1, whole=True)
        self.n_tokens, self.padding_index = int(n_tokens), padding_index
        self.output_sample_shape = output_sample_shape

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        shape, is_new = (self.n_tokens, self.allocate_output().shape[-1]), not self.weights
        scale = 1 if self.weights_stddev is None else self.weights_stddev
        self.allocate_parameter("weights", shape, self.weights_filling, scale)
        if is_new and self.padding_index is not None:
            self.weights.map_write()
            self.weights[self.padding_index] = 0
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        size = last_size(self, x.sample_shape)
        places = x.sample_shape[:-1] if x.axes == "NTC" and x.channels == 1 else x.sample_shape
        return x.channels_last((*places, size)), {"weights": (self.n_tokens, size)}

    def numpy_run(self) -> None:
        rows, is_row = _rows(self)
        store_rows(self.output, np.where(is_row[:, None], self.weights.mem[rows], np.nan))

    def ocl_init(self) -> None:
        self._look_up_ = _kernel(self, "look_up").in_groups(self.input.size, self.weights.shape[1])

    def ocl_run(self) -> None:
        self._look_up_(
            self.input, self.weights, self.output, self.current_batch_size * self.input.sample_size
        )

    def integer_inputs(self, *inputs: Value) -> dict[int, WholeNumbers]:
        return {0: WholeNumbers("index", range(self.n_tokens))}

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        rows = graph.node("Cast", natural(graph, x, *self.output.shape[1:-1]), to=INT64)
        return self.output_port(graph.node("Gather", self.weights.mem, rows))


@implementer(IOpenCLUnit, INumpyUnit)
class GDEmbedding(GradientDescentBase):
    """Sums each token's errors in the order of the batch. An index has no gradient, so `err_input` is 0."""

    MAPPING = "embedding"
    TRAITS = Traits(static=True)
    FORWARD_ATTRS = ("padding_index",)

    padding_index: int | None = None

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.assign(0)
        if self.need_gradient_weights:
            rows, is_row = _rows(self)
            errors = self.err_output.mem.reshape(self.input.size, -1)
            learns = is_row & (rows != self.padding_index)
            self.gradient_weights.assign(0)
            np.add.at(self.gradient_weights.mem, rows[learns], errors[: len(rows)][learns])

    def ocl_init(self) -> None:
        (tokens, size), is_cpu = self.weights.shape, self.device.profile == "cpu"
        rows_each = -(-tokens // (self.device.cores if is_cpu else _GPU_RANGES))
        self._sum_ = _kernel(self, "sum_into_rows")
        self._sum_.in_groups(
            -(-tokens // rows_each), size * (rows_each + self.input.size) if is_cpu else size
        )
        self._sum_.bind_last(-1 if self.padding_index is None else int(self.padding_index), rows_each)
        self._clear_ = self.get_kernel("clear_indices").spread(self.input.size)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._clear_(self.err_input)
        if self.need_gradient_weights:
            real = self.current_batch_size * self.input.sample_size
            self._sum_(self.input, self.err_output, self.gradient_weights, real)


def _rows(unit: Embedding | GDEmbedding) -> tuple[np.ndarray, np.ndarray]:
    """The samples' indices, with 0 for those that name no row; and which do."""
    indices = unit.input.matrix[: unit.current_batch_size].ravel()
    is_row = (indices >= 0) & (indices < len(unit.weights)) & (indices == np.floor(indices))
    return np.where(is_row, indices, 0).astype(int), is_row


def _kernel(unit: Embedding | GDEmbedding, name: str) -> Kernel:
    sizes = dict(zip(("COUNT", "TOKENS", "SIZE"), (unit.input.size, *unit.weights.shape), strict=True))
    return unit.build_program(sources=["embedding"], sizes=sizes).kernel(name)
