"""Multiplies stacks of matrices for the matmul layer, with the kernels of the direct algorithm."""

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
from veles_lite.znicz.compute.product.spec import PassSpec, rounded
from veles_lite.znicz.compute.product.stages import rounding_stage


class Stack(NamedTuple):
    """The matrices in the last two axes of an array of `shape`, read as they are stored or transposed."""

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
        """Return the stored `values` as the matrices that they stand for."""
        values = values.reshape(self.shape)
        return values.swapaxes(-1, -2) if self.is_transposed else values


class Product(NamedTuple):
    """The batched product ``left @ right``, whose result has `shape`.

    The leading axes broadcast. The products are then summed along those where `shape` has 1, which is what
    the gradient of a broadcast operand needs.
    """

    left: Stack
    right: Stack
    shape: tuple[int, ...]
    #: The layer's ``input_precision``.
    precision: str = "ieee"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self._leading_shape) * self.left.rows * self.left.columns * self.right.columns

    def by_numpy(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Compute the product with NumPy."""
        products = self.left.view(rounded(left, self.precision)) @ self.right.view(
            rounded(right, self.precision)
        )
        return products.sum(self._summed_axes, keepdims=True) if self._summed_axes else products

    def build(self, unit: AcceleratedUnit, dtype: np.dtype) -> Callable[[Array, Array, Array], None]:
        """Build the kernel, and return a function of the two operands and the result."""
        # The costs are those of a dense layer with a group for each matrix on the right.
        count, (rows, columns) = math.prod(self.right.shape[:-2]), self.shape[-2:]
        geometry = Geometry(rows, count * self.right.rows, count * columns, groups=count)
        spec = PassSpec(unit, "forward", geometry, dtype, self.precision)
        # Without splits the sums run in one order on any device, so a snapshot need not record the choice.
        choice = next(each for each in passes.ranked_choices(spec, "direct") if each.splits == 1)
        product = direct.build_product(spec, self._index_map(), choice)
        stage_left = rounding_stage(spec, "left", self.left.shape)
        stage_right = rounding_stage(spec, "right", self.right.shape)
        return lambda left, right, result: product(stage_left(left), stage_right(right), None, None, result)

    @property
    def _leading_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])

    @property
    def _summed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self._leading_shape) if self.shape[axis] < size)

    def _factor_indices(self, stack: Stack) -> np.ndarray:
        """Return which matrices of `stack` go into each matrix of one sample's result, as a row of indices.

        A row has several indices where products are summed along a broadcast axis.
        """
        indices = np.arange(math.prod(stack.shape[1:-2])).reshape(1, *stack.shape[1:-2])
        indices = np.broadcast_to(indices, (1, *self._leading_shape[1:]))
        by_result = np.moveaxis(indices, self._summed_axes, range(-len(self._summed_axes), 0))
        return by_result.reshape(math.prod(self.shape[1:-2]), -1)

    def _index_map(self) -> IndexMap:
        """Return a map with a block for each matrix of one sample, which repeats for the other samples.

        The steps of a block run on through all the pairs of matrices whose products are summed.
        """
        (rows, columns), depth = self.shape[-2:], self.left.columns
        # A's rows lie `a_row` values apart, and its steps `a_step`. Transposing swaps the two.
        a_row, a_step = (1, rows) if self.left.is_transposed else (depth, 1)
        a_size, b_size, c_size = rows * depth, depth * columns, rows * columns
        a, b = self._factor_indices(self.left), self._factor_indices(self.right)
        product = IndexMap(columns)
        b_step, product.column_stride = (1, depth) if self.right.is_transposed else (columns, 1)
        product.has_adjacent_rows = self.left.is_transposed
        all_rows = product.rows.add(np.arange(rows) * a_row, np.arange(rows) * columns)
        steps = product.steps.add(
            a[0, :, None] * a_size + np.arange(depth) * a_step,
            b[0, :, None] * b_size + np.arange(depth) * b_step,
        )
        product.blocks += [
            Block(all_rows, [steps], a_base=i * a_size, b_base=j * b_size, c_base=k * c_size, group=j)
            for k, (i, j) in enumerate(zip(a[:, 0].tolist(), b[:, 0].tolist(), strict=True))
        ]
        product.repeats = self.shape[0]
        product.repeat_strides = (a.max() + 1) * a_size, (b.max() + 1) * b_size, len(a) * c_size
        return product
