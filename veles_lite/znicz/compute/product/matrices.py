"""The product of two stacks of matrices, as an index map onto the product of ``product_job.cl``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.memory import Array
from veles_lite.znicz.compute.product import direct, passes
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.compute.product.index_maps import Block, IndexMap
from veles_lite.znicz.compute.product.stages import Task


class Stack(NamedTuple):
    """Matrices in the last two axes of an array of `shape`, which are read as they lie or transposed."""

    shape: tuple[int, ...]
    is_transposed: bool = False

    @property
    def rows(self) -> int:
        return self.shape[-1 if self.is_transposed else -2]

    @property
    def columns(self) -> int:
        return self.shape[-2 if self.is_transposed else -1]

    def transposed(self) -> Stack:
        return Stack(self.shape, not self.is_transposed)

    def view(self, values: np.ndarray) -> np.ndarray:
        values = values.reshape(self.shape)
        return values.swapaxes(-1, -2) if self.is_transposed else values


class Product(NamedTuple):
    """``left @ right`` for each sample: broadcast, and then summed along the axes where `shape` has 1."""

    left: Stack
    right: Stack
    shape: tuple[int, ...]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self._leading) * self.left.rows * self.left.columns * self.right.columns

    def by_numpy(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        products = self.left.view(left) @ self.right.view(right)
        return products.sum(self._summed, keepdims=True) if self._summed else products

    def build(self, unit: AcceleratedUnit, dtype: np.dtype) -> Callable[[Array, Array, Array], None]:
        """A function of the two operands and the result. Its sums run in one order, whatever is chosen."""
        # A stack on the right, transposed, lies as the weights of a dense layer with a group for each matrix.
        count, (rows, columns) = math.prod(self.right.shape[:-2]), self.shape[-2:]
        task = Task(
            unit, "forward", Geometry(rows, count * self.right.rows, count * columns, groups=count), dtype
        )
        choice = next(each for each in passes.allowed_choices(task, "direct") if each.splits == 1)
        product = direct.build_product(task, self._index_map(), choice)
        return lambda left, right, result: product(left, right, None, None, result)

    @property
    def _leading(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])

    @property
    def _summed(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self._leading) if self.shape[axis] < size)

    def _numbers(self, stack: Stack) -> np.ndarray:
        """For each matrix of a sample's result, a row with the numbers of its factors in `stack`."""
        numbers = np.arange(math.prod(stack.shape[1:-2])).reshape(1, *stack.shape[1:-2])
        last = range(-len(self._summed), 0)
        by_result = np.moveaxis(np.broadcast_to(numbers, (1, *self._leading[1:])), self._summed, last)
        return by_result.reshape(math.prod(self.shape[1:-2]), -1)

    def _index_map(self) -> IndexMap:
        """A block for each matrix of one sample. Its steps run on through those that are summed."""
        (rows, columns), depth = self.shape[-2:], self.left.columns
        a_row, a_step = (1, rows) if self.left.is_transposed else (depth, 1)
        a_size, b_size, c_size = rows * depth, depth * columns, rows * columns
        a, b = self._numbers(self.left), self._numbers(self.right)
        product = IndexMap(columns)
        b_step, product.column_stride = (1, depth) if self.right.is_transposed else (columns, 1)
        product.has_adjacent_rows = self.left.is_transposed
        all_rows = product.rows.add(np.arange(rows) * a_row, np.arange(rows) * columns)
        steps = product.steps.add(
            a[0, :, None] * a_size + np.arange(depth) * a_step,
            b[0, :, None] * b_size + np.arange(depth) * b_step,
        )
        product.blocks += [
            Block(all_rows, [steps], i * a_size, j * b_size, k * c_size, group=j)
            for k, (i, j) in enumerate(zip(a[:, 0].tolist(), b[:, 0].tolist(), strict=True))
        ]
        product.repeats = self.shape[0]
        product.distances = (a.max() + 1) * a_size, (b.max() + 1) * b_size, len(a) * c_size
        return product
