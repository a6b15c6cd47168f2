"""The matrix product of two values, sample by sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.product.matrices import Product, Stack
from veles_lite.znicz.joins import GDJoin, Join


@implementer(IOpenCLUnit, INumpyUnit)
class MatMul(Join):
    """``a @ b`` over the last two axes of two inputs. The other axes of their samples broadcast."""

    MAPPING = "matmul"
    TRAITS = inherited_traits(backward_reads=("input",))

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        for name, value in (("transpose_a", transpose_a), ("transpose_b", transpose_b)):
            if value not in (False, True):
                raise ConfigError(f"{name!r} of {self} is True or False, not {value!r}.")
        self.transpose_a, self.transpose_b = bool(transpose_a), bool(transpose_b)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        self._product_ = Product(*_stacks(self, self.inputs), self.output.shape)
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._require("whose samples have two axes or more", min(len(x.shape) for x in inputs) > 2, inputs)
        a, b = _stacks(self, inputs)
        self._require("with as many columns in the first as rows in the second", a.columns == b.rows, inputs)
        pairs = list(zip(a.shape[1:-2], b.shape[1:-2], strict=True))
        fit = a.shape[0] == b.shape[0] and all(min(pair) in (1, max(pair)) for pair in pairs)
        self._require("whose sizes before the last two are equal or 1", fit, inputs)
        return inputs[0].channels_last((*map(max, pairs), a.rows, b.columns)), {}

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


@implementer(IOpenCLUnit, INumpyUnit)
class GDMatMul(GDJoin):
    """Each input's gradient is a product of the errors and the other input."""

    MAPPING = "matmul"
    TRAITS = inherited_traits()
    FORWARD_ATTRS = ("transpose_a", "transpose_b")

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
        """Each with the arrays that it reads, and the one that it writes."""
        if not self.need_err_input:
            return
        (a, b), errors = _stacks(self, self.inputs), Stack(self.output.shape)
        factors = (
            [(errors, self.err_output), (b.transposed(), self.inputs[1])],
            [(a.transposed(), self.inputs[0]), (errors, self.err_output)],
        )
        for own, pair, result in zip((a, b), factors, self.err_inputs, strict=True):
            if own.is_transposed:
                pair = [(stack.transposed(), array) for stack, array in reversed(pair)]
            (left, left_array), (right, right_array) = pair
            yield Product(left, right, own.shape), left_array, right_array, result


def _stacks(unit: MatMul | GDMatMul, inputs: Sequence[Array | Value]) -> tuple[Stack, Stack]:
    """Both inputs at one rank."""
    rank = max(len(x.shape) for x in inputs)
    a, b = ((x.shape[0], *(1,) * (rank - len(x.shape)), *x.shape[1:]) for x in inputs)
    return Stack(a, unit.transpose_a), Stack(b, unit.transpose_b)
