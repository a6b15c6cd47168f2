"""Converts the operands of a pass into the form that its kernel reads.

A `Stage` is a function that takes an operand and returns its converted copy. It is built once, with its
kernel and its buffer, and is called before each launch of the pass::

    round_images = rounding_stage(spec, "images", g.input_shape)  # While the unit is initialized.
    kernel(round_images(images), ...)  # In each step.

There are three conversions: rounding to 16 bits, adding a border of zeros, and *packing*, which reorders
weights so that a kernel reads them in sequence. A stage with nothing to do returns the operand itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.compute.product.spec import PassSpec

#: A function that returns an operand in the form that a kernel reads. It may launch kernels to do so.
Stage = Callable[[Array], Array]

#: The packed copies of weights, by the weights and the layout. A copy lives as long as some unit uses it.
_PACKED_WEIGHTS: WeakValueDictionary[tuple[Array, Hashable], DerivedArray] = WeakValueDictionary()


class DerivedArray:
    """An Array that is computed from a source Array, and again only after that source has changed."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._source: Array | None = None
        self._version = -1

    def as_stage(self, compute: Callable[[Array, Array], object], before: Stage | None = None) -> Stage:
        """Return a stage that gives `array`, and first calls ``compute(source, array)`` if it is out of date.

        If there is a stage `before`, the source passes through it on its way to `compute`.
        """

        def refresh(source: Array) -> Array:
            if source is not self._source or source.version != self._version or source.is_being_written:
                compute(source if before is None else before(source), self.array)
                self._source, self._version = source, source.version
            return self.array

        return refresh


def packed_copy(spec: PassSpec, layout: Hashable, shape: tuple[int, ...], dtype: np.dtype) -> DerivedArray:
    """Return the buffer for the pass's weights in `layout`, and allocate it if there is none yet.

    The copy belongs to the weights: all passes with the same ``spec.weights`` and `layout` share it, whatever
    their batch size or mode. So `layout` must name everything that decides the order of the packed values.
    """
    if spec.weights is None:
        return DerivedArray(spec.scratch(shape, dtype))
    key = spec.weights, (layout, shape, dtype, spec.rounds_operands and spec.precision)
    if (packed := _PACKED_WEIGHTS.get(key)) is None:
        packed = _PACKED_WEIGHTS[key] = DerivedArray(spec.scratch(shape, dtype))
    return packed


def packed_bytes(weights: Array) -> int:
    """Return the memory that all packed copies of `weights` take."""
    return sum(packed.array.nbytes for (source, _), packed in _PACKED_WEIGHTS.items() if source is weights)


def rounding_stage(spec: PassSpec, purpose: str, shape: tuple[int, ...]) -> Stage:
    """Return a stage that rounds an operand of `shape`, if the pass asks for that.

    The two operands of a pass need a different `purpose` each.
    """
    if not spec.rounds_operands:
        return _unchanged
    kernel = _rounding_kernel(spec, rows=shape[0], length=math.prod(shape[1:]))
    return _into(spec.shared_scratch(f"rounded {purpose}", *shape, dtype=spec.operand), kernel)


def rounded_weights_stage(spec: PassSpec) -> Stage:
    """Like `rounding_stage`, but for the weights. All passes over the same weights share the rounded copy."""
    if not spec.rounds_operands:
        return _unchanged
    g = spec.geometry
    kernel = _rounding_kernel(spec, rows=g.filters, length=g.depth)
    return packed_copy(spec, "rounded", g.weights_shape, spec.operand).as_stage(kernel)


def padding_stage(spec: PassSpec) -> Stage:
    """Return a stage that puts the layer's padding around the images. It rounds as `rounding_stage` does."""
    g = spec.geometry
    if g.with_padding_included() == g:
        return rounding_stage(spec, "images", g.input_shape)
    # The kernel sees an image as a matrix, each of whose rows is a line of pixels with all their channels.
    shape = g.batch, g.y.size, g.x.size * g.channels
    padded = g.y.padded, g.x.padded * g.channels
    kernel = _copying_kernel(spec, shape, corner=(g.y.before, g.x.before * g.channels), padded=padded)
    return DerivedArray(spec.scratch((g.batch, *padded), spec.operand)).as_stage(kernel)


def packing_stage(
    spec: PassSpec, purpose: str, layout: Hashable, pack: Kernel, shape: tuple[int, ...], before: Stage
) -> Stage:
    """Return a stage that passes the weights through the stage `before`, and then the kernel `pack`.

    The result has `shape`. If the pass keeps its filters, the result is a `packed_copy` in `layout`, which is
    renewed only when the weights change. Otherwise each call packs into the shared scratch memory for
    `purpose`.
    """
    if spec.keeps_packed_weights:
        return packed_copy(spec, (purpose, layout), shape, spec.operand).as_stage(pack, before)
    repack = _into(spec.shared_scratch(purpose, *shape, dtype=spec.operand), pack)
    return lambda weights: repack(before(weights))


def filter_panels_stage(spec: PassSpec, filter_of_column: np.ndarray, most_lanes: int) -> Stage:
    """Return a stage that packs the weights so that neighbouring filters lie side by side in memory.

    The weights are (filters, depth), where *depth* is the number of weights in one filter. The result is
    (panel_count, depth, panel_width), so each filter becomes a column of some panel; see `panel_edges`.
    `filter_of_column` is (panel_count, panel_width), and holds the index of that filter for each column.

    The kernel transposes squares of at most `most_lanes` filters, a power of two that divides panel_width.
    """
    panel_count, panel_width = filter_of_column.shape
    depth = spec.geometry.depth
    # The kernel can store float16 only one value at a time.
    width = 1 if spec.rounds_to_float16 else min(most_lanes, spec.device.vector_width(spec.dtype, depth))
    squares = filter_of_column.size // width * (depth // width)
    kernel = spec.kernel("pack_filters", {"WIDTH": width} | spec.hot_defines)
    kernel.spread(squares, elements_each=width**2)
    kernel.bind_last(spec.table(filter_of_column), panel_count, panel_width, depth)
    layout, shape = filter_of_column.tobytes(), (panel_count, depth, panel_width)
    return packing_stage(spec, "packed filters", layout, kernel, shape, before=rounded_weights_stage(spec))


def _into(scratch: Array, kernel: Kernel) -> Stage:
    """Return a stage in which `kernel` converts the operand into `scratch`, at every call."""

    def convert(source: Array) -> Array:
        kernel(source, scratch)
        return scratch

    return convert


def _unchanged(array: Array) -> Array:
    return array


def _rounding_kernel(spec: PassSpec, rows: int, length: int) -> Kernel:
    """Build the kernel that copies `rows` rows of `length` values into the operands' dtype."""
    return _copying_kernel(spec, (rows, 1, length), corner=(0, 0), padded=(1, length))


def _copying_kernel(
    spec: PassSpec, shape: tuple[int, int, int], corner: tuple[int, int], padded: tuple[int, int]
) -> Kernel:
    """Build the kernel that copies a stack of matrices of `shape` into the operands' dtype.

    Each copy is a matrix of the shape `padded`. The values start at `corner` in it, and the rest is zeros.
    """
    # An item of the kernel is a whole row of the copy on a CPU, and one value on a GPU.
    item_size = padded[1] if spec.device.profile == "cpu" else 1
    items = shape[0] * math.prod(padded) // item_size
    kernel = spec.kernel("stage_operand", {"ROUNDS_TO_BFLOAT16": spec.precision == "bfloat16"})
    return kernel.spread(items, elements_each=item_size).bind_last(*shape, *corner, *padded)
