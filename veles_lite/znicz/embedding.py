"""The embedding layer, which looks up a learned vector for each token."""

from __future__ import annotations

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.net.layer import Shapes, Traits, WholeNumbers
from veles_lite.net.onnx import INT64, Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import REQUIRED, integer, optional, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.support.dtypes import largest_exact_integer
from veles_lite.znicz.forward_base import Forward, last_size, store_rows
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["Embedding", "GDEmbedding"]

#: Kernels address the table with 32-bit integers.
_MAX_TOKENS = 2**31 - 1
#: On a GPU, the gradient's rows are shared out among this many work-groups.
_GPU_GROUPS = 1024


class Embedding(Forward):
    """Replaces each token by its row of `weights`, along a new last axis, like ``nn.Embedding``.

    Tokens are integers, or floats that are whole numbers. A token that names no row is refused if it comes
    with the data, and gives NaN if another layer has computed it.
    """

    MAPPING = "embedding"
    TRAITS = Traits(
        static=True, backward_reads=("input",), stepwise=True, takes_indices=True, integer_input="indices"
    )

    n_tokens: int = setting(REQUIRED, "The number of rows in the table.", integer(1, _MAX_TOKENS))
    output_sample_shape: int | tuple[int, ...] = setting(REQUIRED, "The number of values in each row.")
    padding_index: int | None = setting(
        None, "The token whose row starts as zeros and does not learn.", integer(0)
    )
    weights_filling = "gaussian"

    def check_setting_values(self) -> None:
        super().check_setting_values()
        optional(integer(0, self.n_tokens - 1))(self.padding_index, "padding_index", self)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        size = last_size(self, x.sample_shape)
        # A sequence with one channel holds one token at each step, so the vectors replace that channel.
        tokens = x.sample_shape[:-1] if x.axes == "NTC" and x.channels == 1 else x.sample_shape
        return x.as_floats().channels_last((*tokens, size)), {"weights": (self.n_tokens, size)}

    def allocate_arrays(self, shapes: Shapes) -> None:
        if self.input.dtype.kind == "f" and self.n_tokens > (
            exact := largest_exact_integer(self.input.dtype)
        ):
            raise BadFormatError(
                f"{self} has {self.n_tokens:,} tokens, but its input is {self.input.dtype}, which holds "
                f"whole numbers exactly only up to {exact:,}. Give it integers."
            )
        is_new = not self.weights
        scale = 1 if self.weights_stddev is None else self.weights_stddev
        self.allocate_parameter("weights", shapes["weights"], self.weights_filling, scale)
        if is_new and self.padding_index is not None:
            self.weights.map_write()
            self.weights[self.padding_index] = 0

    def numpy_run(self) -> None:
        rows, is_valid = _table_rows(self)
        store_rows(self.output, np.where(is_valid[:, None], self.weights.mem[rows], np.nan))

    def ocl_init(self) -> None:
        self._look_up_ = _kernel(self, "look_up").in_groups(self.input.size, self.weights.shape[1])

    def ocl_run(self) -> None:
        self._look_up_(self.input, self.weights, self.output, _token_count(self))

    def integer_inputs(self, *inputs: Value) -> dict[int, WholeNumbers]:
        return {0: WholeNumbers("index", range(self.n_tokens))}

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        if self.n_tokens > (exact := largest_exact_integer(np.dtype(np.float32))):
            raise NotImplementedError(
                f"it has more than {exact:,} tokens, which float32 would round on their way"
            )
        rows = graph.node("Cast", in_unit_layout(graph, x, *self.output.shape[1:-1]), to=INT64)
        return self.output_port(graph.node("Gather", self.weights.mem, rows))


class GDEmbedding(GradientDescentBase):
    """Adds each token's gradient to its row, in the order of the batch. `err_input` is all zeros."""

    MAPPING = "embedding"
    TRAITS = Traits(static=True)

    padding_index: int | None = None

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.assign(0)
        if self.need_gradient_weights:
            rows, is_valid = _table_rows(self)
            gradients = self.err_output.mem.reshape(self.input.size, -1)
            learns = is_valid & (rows != self.padding_index)
            self.gradient_weights.assign(0)
            np.add.at(self.gradient_weights.mem, rows[learns], gradients[: len(rows)][learns])

    def ocl_init(self) -> None:
        (tokens, size), is_cpu = self.weights.shape, self.device.profile == "cpu"
        # Each group owns some rows of the table and scans the whole batch for their tokens. So no two groups
        # add to one row, and the sums have a fixed order.
        rows_per_group = ceil_div(tokens, self.device.cores if is_cpu else _GPU_GROUPS)
        values_per_group = size * (rows_per_group + self.input.size) if is_cpu else size
        self._sum_ = _kernel(self, "sum_into_rows").in_groups(
            ceil_div(tokens, rows_per_group), values_per_group
        )
        skipped_token = -1 if self.padding_index is None else int(self.padding_index)
        self._sum_.bind_last(skipped_token, rows_per_group)
        self._clear_ = self.get_kernel("clear_indices").spread(self.input.size)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._clear_(self.err_input)
        if self.need_gradient_weights:
            self._sum_(self.input, self.err_output, self.gradient_weights, _token_count(self))


def _token_count(unit: Embedding | GDEmbedding) -> int:
    """Return the number of tokens in the batch, without the spare rows of a short one."""
    return unit.current_batch_size * unit.input.sample_size


def _table_rows(unit: Embedding | GDEmbedding) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's row, with 0 for a token that names none, and a mask of the valid tokens."""
    tokens = unit.input.plain[: _token_count(unit)]
    is_valid = (tokens >= 0) & (tokens < len(unit.weights)) & (tokens == np.floor(tokens))
    return np.where(is_valid, tokens, 0).astype(int), is_valid


def _kernel(unit: Embedding | GDEmbedding, name: str) -> Kernel:
    tokens, size = unit.weights.shape
    token_type = {"int32": "int", "int64": "long"}.get(unit.input.dtype.name, "dtype")
    sizes = {"COUNT": unit.input.size, "TOKENS": tokens, "SIZE": size}
    program = unit.build_program(
        {"TOKEN": token_type}, dtype=unit.weights.dtype, sources=["embedding"], sizes=sizes
    )
    return program.kernel(name)
