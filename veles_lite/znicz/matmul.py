"""The matrix product of two values, sample by sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.settings import boolean, setting
from veles_lite.znicz.compute.product.direct import Product, Stack
from veles_lite.znicz.joins import GDJoin, Join

__all__ = ["GDMatMul", "MatMul"]


class MatMul(Join):
    """The product ``a @ b`` of two inputs over their last two axes, like ``torch.matmul``.

    Both inputs have the batch first. The other axes of their samples broadcast.
    """

    MAPPING = "matmul"
    TRAITS = inherited_traits(backward_reads=("input",))

    transpose_a: bool = setting(False, "Whether the first input's last two axes are swapped first.", boolean)
    transpose_b: bool = setting(False, "Whether the second input's last two axes are swapped first.", boolean)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._require("whose samples have two axes or more", min(len(x.shape) for x in inputs) > 2, inputs)
        a, b = _stacks(self, inputs)
        self._require("with as many columns in the first as rows in the second", a.columns == b.rows, inputs)
        pairs = list(zip(a.shape[1:-2], b.shape[1:-2], strict=True))
        fit = a.shape[0] == b.shape[0] and all(min(pair) in (1, max(pair)) for pair in pairs)
        self._require("whose sizes before the last two are equal or 1", fit, inputs)
        return inputs[0].channels_last((*map(max, pairs), a.rows, b.columns)), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self._product_ = Product(*_stacks(self, self.inputs), self.output.shape)

    def numpy_run(self) -> None:
        self.output.assign(self._product_.by_numpy(*(array.mem for array in self.inputs)))

    def ocl_init(self) -> None:
        self._multiply_ = self._product_.build(self, self.input.dtype)

    def ocl_run(self) -> None:
        a, b = self.inputs
        self._multiply_(a, b, self.output)

    def work(self) -> tuple[int, int]:
        return self._product_.flops, super().work()[1]

    def _require_enough(self, inputs: Sequence[Any]) -> None:
        if len(inputs) != 2:
            raise ConfigError(f'{self} multiplies two inputs, not {len(inputs)}: name them in "inputs".')

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        def operand(x: Port, stack: Stack) -> str:
            name, (*leading, rows, columns) = natural(graph, x, *stack.shape[1:]), range(len(stack.shape))
            return (
                graph.node("Transpose", name, perm=[*leading, columns, rows]) if stack.is_transposed else name
            )

        return self.output_port(graph.node("MatMul", *map(operand, inputs, _stacks(self, self.inputs))))


class GDMatMul(GDJoin):
    """The gradient unit of `MatMul`. Each input's gradient is a product of the errors and the other input."""

    MAPPING = "matmul"
    TRAITS = inherited_traits()

    transpose_a: bool
    transpose_b: bool

    def numpy_run(self) -> None:
        for product, left, right, result in self._products():
            result.assign(product.by_numpy(left.mem, right.mem).reshape(result.shape))

    def ocl_init(self) -> None:
        self._multiplications_ = [product.build(self, self.input.dtype) for product, *_ in self._products()]

    def ocl_run(self) -> None:
        for multiply, (_, left, right, result) in zip(self._multiplications_, self._products(), strict=False):
            multiply(left, right, result)

    def work(self) -> tuple[int, int]:
        products = list(self._products())
        sizes = (array.nbytes for _, *arrays in products for array in arrays)
        return sum(product.flops for product, *_ in products), sum(sizes)

    def _products(self) -> Iterator[tuple[Product, Array, Array, Array]]:
        """Yield the product for each input's gradient, with its two operands and its result."""
        if not self.need_err_input:
            return
        (a, b), errors = _stacks(self, self.inputs), Stack(self.output.shape)
        factors = (
            [(errors, self.err_output), (b.transposed(), self.inputs[1])],
            [(a.transposed(), self.inputs[0]), (errors, self.err_output)],
        )
        for own, pair, result in zip((a, b), factors, self.err_inputs, strict=True):
            if own.is_transposed:  # The gradient is stored transposed too, and (x @ y).T = y.T @ x.T.
                pair = [(stack.transposed(), array) for stack, array in reversed(pair)]
            (left, left_array), (right, right_array) = pair
            yield Product(left, right, own.shape), left_array, right_array, result


def _stacks(unit: MatMul | GDMatMul, inputs: Sequence[Array | Value]) -> tuple[Stack, Stack]:
    """Return both inputs as stacks of one rank. The shorter shape gets axes of size 1 after the batch."""
    rank = max(len(x.shape) for x in inputs)
    a, b = ((x.shape[0], *(1,) * (rank - len(x.shape)), *x.shape[1:]) for x in inputs)
    return Stack(a, unit.transpose_a), Stack(b, unit.transpose_b)
