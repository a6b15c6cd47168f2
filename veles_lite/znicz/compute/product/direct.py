"""The direct algorithm, which computes a pass as one matrix product. It serves any shape on any device.

The same kernels multiply stacks of matrices for the matmul layer.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product import index_maps, product_cpu, product_gpu
from veles_lite.znicz.compute.product.candidates import candidates
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.compute.product.index_maps import Block, IndexMap
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec
from veles_lite.znicz.compute.product.split_sums import SplitSum, output_adder
from veles_lite.znicz.compute.product.stages import float16_stage, float16_weights_stage, padding_stage


def build(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the forward or the transposed pass."""
    g, is_forward = spec.geometry, spec.kind == "forward"
    stage_source = float16_stage(spec, g.input_shape if is_forward else g.output_shape)
    stage_weights = float16_weights_stage(spec)
    index_map = index_maps.forward(g) if is_forward else index_maps.transposed(g)
    if choice.splits == 1:
        product = _build_product(spec, index_map, choice)
    else:
        product = _build_split_product(spec, index_map, choice)

    def launch(
        source: Array, weights: Array, bias: Array | None, result: Array, addend: Array | None = None
    ) -> None:
        product(stage_source(source), stage_weights(weights), bias, addend, result)

    return launch


def build_gradient(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the filters' gradient.

    The algorithm ``"thin"``, for images with few channels, swaps the operands and so computes the
    gradient's transpose. The kernel that adds up the parts transposes it back.
    """
    g, is_thin = spec.geometry, choice.algorithm == "thin"
    index_map = index_maps.thin_gradient(g.with_padding_included()) if is_thin else index_maps.gradient(g)
    product = _build_product(spec, index_map, choice)
    stage_images = padding_stage(spec) if is_thin else float16_stage(spec, g.input_shape)
    stage_errors = float16_stage(spec, g.output_shape)
    total = SplitSum(spec, choice.splits, g.filters * g.depth, transposed_columns=g.filters if is_thin else 1)

    def launch(images: Array, errors: Array, result: Array) -> None:
        images, errors = stage_images(images), stage_errors(errors)
        a, b = (images, errors) if is_thin else (errors, images)
        product(a, b, None, None, total.target(result))
        total.finish(result)

    return launch


def _build_product(spec: PassSpec, index_map: IndexMap, choice: Choice) -> Launcher:
    """Return a function of A, B, the bias or None, the addend or None, and C, that launches ``C = A @ B``.

    If the choice splits the sums, C receives all their parts, one whole result after another.
    """
    return (product_cpu if spec.device.profile == "cpu" else product_gpu).build(spec, index_map, choice)


def _build_split_product(spec: PassSpec, index_map: IndexMap, choice: Choice) -> Launcher:
    """Like `_build_product`, but a second launch adds the parts, the bias and the addend into a single C."""
    product = _build_product(dataclasses.replace(spec, activation=Activation()), index_map, choice)
    parts = spec.shared_scratch("parts", choice.splits, math.prod(spec.result_shape))
    add_parts = output_adder(spec, choice.splits)

    def launch(a: Array, b: Array, bias: Array | None, addend: Array | None, result: Array) -> None:
        product(a, b, None, None, parts)
        add_parts(parts, result, bias, addend)

    return launch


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

    @property
    def flops(self) -> int:
        return 2 * math.prod(self._leading_shape) * self.left.rows * self.left.columns * self.right.columns

    def by_numpy(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Compute the product with NumPy."""
        products = self.left.view(left) @ self.right.view(right)
        return products.sum(self._summed_axes, keepdims=True) if self._summed_axes else products

    def build(self, unit: AcceleratedUnit, dtype: np.dtype) -> Callable[[Array, Array, Array], None]:
        """Build the kernel, and return a function of the two operands and the result."""
        # The costs are those of a dense layer with a group for each matrix on the right.
        count, (rows, columns) = math.prod(self.right.shape[:-2]), self.shape[-2:]
        geometry = Geometry(rows, count * self.right.rows, count * columns, groups=count)
        spec = PassSpec(unit, "forward", geometry, dtype)
        # Without splits the sums run in one order on any device, so a snapshot need not record the choice.
        choice = next(each for each in candidates(spec) if each.algorithm == "direct" and each.splits == 1)
        product = _build_product(spec, self._index_map(), choice)
        return lambda left, right, result: product(left, right, None, None, result)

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
