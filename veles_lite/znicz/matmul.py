"""The layer that multiplies two inputs as matrices, sample by sample.

A `Stack` describes an input as matrices in its last two axes. A `Product` of two stacks does the arithmetic,
with NumPy or with a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout, with_rounding
from veles_lite.net.value import Value
from veles_lite.settings import boolean, one_of, setting
from veles_lite.znicz.compute.product.spec import require_float32_if_rounded
from veles_lite.znicz.compute.product.stacks import Product, Stack
from veles_lite.znicz.joins import GDJoin, Join

__all__ = ["GDMatMul", "MatMul"]


class MatMul(Join):
    """The product ``a @ b`` of two inputs over their last two axes, like ``torch.matmul``.

    Both inputs have the batch first. The other axes of their samples broadcast.
    """

    MAPPING = "matmul"
    TRAITS = inherited_traits(backward_reads=("input",))
    #: What `Net.with_input_precision` may set.
    INPUT_PRECISIONS = ("ieee", "fast", "bfloat16")

    transpose_a: bool = setting(False, "Whether the first input's last two axes are swapped first.", boolean)
    transpose_b: bool = setting(False, "Whether the second input's last two axes are swapped first.", boolean)
    input_precision: str = setting(
        "ieee",
        'How exact the operands are: "fast" is at least as exact as "bfloat16". Sums are always float32.',
        one_of(*INPUT_PRECISIONS),
    )

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._require("whose samples have two axes or more", min(len(x.shape) for x in inputs) > 2, inputs)
        a, b = _as_stacks(self, inputs)
        self._require("with as many columns in the first as rows in the second", a.columns == b.rows, inputs)
        leading_sizes = list(zip(a.shape[1:-2], b.shape[1:-2], strict=True))
        can_broadcast = a.shape[0] == b.shape[0] and all(m == n or 1 in (m, n) for m, n in leading_sizes)
        self._require("whose sizes before the last two are equal or 1", can_broadcast, inputs)
        return inputs[0].channels_last((*map(max, leading_sizes), a.rows, b.columns)), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        require_float32_if_rounded(self, self.input_precision, self.input.dtype)
        self._product_ = Product(*_as_stacks(self, self.inputs), self.output.shape, self.input_precision)

    def numpy_run(self) -> None:
        self.output.assign(self._product_.by_numpy(*(array.mem for array in self.inputs)))

    def ocl_init(self) -> None:
        self._multiply_ = self._product_.build(self, self.input.dtype)

    def ocl_run(self) -> None:
        a, b = self.inputs
        self._multiply_(a, b, self.output)

    def work(self) -> tuple[int, int]:
        _, nbytes = super().work()
        return self._product_.flops, nbytes

    def _check_input_count(self, inputs: Sequence[Array | Value]) -> None:
        if len(inputs) != 2:
            raise ConfigError(f'{self} multiplies two inputs, not {len(inputs)}: name them in "inputs".')

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        def operand(x: Port, stack: Stack) -> str:
            name = in_unit_layout(graph, x, *stack.shape[1:])  # Both operands get the same number of axes.
            name = with_rounding(graph, name, self.input_precision)
            if not stack.is_transposed:
                return name
            *leading_axes, row_axis, column_axis = range(len(stack.shape))
            return graph.node("Transpose", name, perm=[*leading_axes, column_axis, row_axis])

        return self.output_port(graph.node("MatMul", *map(operand, inputs, _as_stacks(self, self.inputs))))


class _InputGradient(NamedTuple):
    """The product that gives one input's gradient, as ``result = left @ right``."""

    product: Product
    left: Array
    right: Array
    result: Array


class GDMatMul(GDJoin):
    """The gradient unit of `MatMul`.

    The gradient of ``a`` is ``err_output @ b.T``, and that of ``b`` is ``a.T @ err_output``. Each is summed
    over the axes along which its input was broadcast.
    """

    MAPPING = "matmul"
    TRAITS = inherited_traits()

    transpose_a: bool
    transpose_b: bool
    input_precision: str = "ieee"

    def numpy_run(self) -> None:
        for product, left, right, result in self._input_gradients():
            result.assign(product.by_numpy(left.mem, right.mem).reshape(result.shape))

    def ocl_init(self) -> None:
        self._kernels_ = [each.product.build(self, self.input.dtype) for each in self._input_gradients()]

    def ocl_run(self) -> None:
        for multiply, gradient in zip(self._kernels_, self._input_gradients(), strict=False):
            multiply(gradient.left, gradient.right, gradient.result)

    def work(self) -> tuple[int, int]:
        gradients = list(self._input_gradients())
        nbytes = sum(each.left.nbytes + each.right.nbytes + each.result.nbytes for each in gradients)
        return sum(each.product.flops for each in gradients), nbytes

    def _input_gradients(self) -> Iterator[_InputGradient]:
        """Yield the product for the gradient of ``a`` and then of ``b``, if they are needed."""
        if not self.need_err_input:
            return
        (a, b), errors = _as_stacks(self, self.inputs), Stack(self.output.shape)
        (a_array, b_array), (err_a, err_b) = self.inputs, self.err_inputs
        product = functools.partial(Product, precision=self.input_precision)
        # An input that is stored transposed gets its gradient transposed too, by (x @ y).T = y.T @ x.T.
        if a.is_transposed:
            yield _InputGradient(product(b, errors.transposed(), a.shape), b_array, self.err_output, err_a)
        else:
            yield _InputGradient(product(errors, b.transposed(), a.shape), self.err_output, b_array, err_a)
        if b.is_transposed:
            yield _InputGradient(product(errors.transposed(), a, b.shape), self.err_output, a_array, err_b)
        else:
            yield _InputGradient(product(a.transposed(), errors, b.shape), a_array, self.err_output, err_b)


def _as_stacks(unit: MatMul | GDMatMul, inputs: Sequence[Array | Value]) -> tuple[Stack, Stack]:
    """Return both inputs with equally many axes. The one with fewer gets axes of size 1 after the batch."""
    rank = max(len(x.shape) for x in inputs)
    a, b = ((x.shape[0], *(1,) * (rank - len(x.shape)), *x.shape[1:]) for x in inputs)
    return Stack(a, unit.transpose_a), Stack(b, unit.transpose_b)
