"""Converts operands into the form that a kernel reads."""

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


def _unchanged(array: Array) -> Array:
    return array


class DerivedArray:
    """An Array that is computed from a source Array, and again only after that source has changed."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._source: Array | None = None
        self._version = -1

    def stage(self, compute: Callable[[Array, Array], object], before: Stage = _unchanged) -> Stage:
        """Return a stage that calls ``compute(before(source), array)`` whenever the Array is out of date."""

        def refresh(source: Array) -> Array:
            if source is not self._source or source.version != self._version or source.is_being_written:
                compute(before(source), self.array)
                self._source, self._version = source, source.version
            return self.array

        return refresh


def _cached_stage(kernel: Kernel, result: Array) -> Stage:
    """Return a stage that gives `result`, and first launches `kernel` into it if the source has changed."""
    return DerivedArray(result).stage(kernel)


def packed_copy(spec: PassSpec, layout: Hashable, shape: tuple[int, ...], dtype: np.dtype) -> DerivedArray:
    """Return the copy of the task's weights that is packed in `layout`, and allocate it if there is none.

    The copy belongs to the weights: all tasks with the same `weights` and `layout` share it, whatever their
    batch size or mode. So `layout` must name everything that decides the order of the packed values.
    """
    if spec.weights is None:
        return DerivedArray(spec.scratch(shape, dtype))
    key = spec.weights, (layout, shape, dtype)
    if (packed := _PACKED_WEIGHTS.get(key)) is None:
        packed = _PACKED_WEIGHTS[key] = DerivedArray(spec.scratch(shape, dtype))
    return packed


def packed_bytes(weights: Array) -> int:
    """Return the memory that all packed copies of `weights` take."""
    return sum(packed.array.nbytes for (source, _), packed in _PACKED_WEIGHTS.items() if source is weights)


def packed_weights(
    spec: PassSpec, purpose: str, layout: Hashable, pack: Kernel, shape: tuple[int, ...], before: Stage
) -> Stage:
    """Return a stage that passes the weights through the stage `before`, and then the kernel `pack`.

    Weights that change with every step are packed into shared scratch memory, and need no copy of their own.
    """
    if spec.keeps_filters or spec.rounds_to_float16:
        return packed_copy(spec, (purpose, layout), shape, spec.operand).stage(pack, before)
    scratch = spec.shared_scratch(purpose, *shape)

    def repack(weights: Array) -> Array:
        pack(before(weights), scratch)
        return scratch

    return repack


def staged(spec: PassSpec, shape: tuple[int, ...]) -> Stage:
    """Return a stage that rounds an operand of `shape` to float16, if the task asks for that."""
    if not spec.rounds_to_float16:
        return _unchanged
    length = math.prod(shape[1:])
    kernel = _staging_kernel(spec, (shape[0], 1, length), corner=(0, 0), padded=(1, length))
    return _cached_stage(kernel, spec.scratch(shape, spec.operand))


def staged_weights(spec: PassSpec) -> Stage:
    """Return a stage that rounds the weights to float16, if the task asks for that."""
    if not spec.rounds_to_float16:
        return _unchanged
    filters, depth = shape = spec.geometry.weights_shape
    kernel = _staging_kernel(spec, (filters, 1, depth), corner=(0, 0), padded=(1, depth))
    return packed_copy(spec, "float16", shape, spec.operand).stage(kernel)


def staged_with_padding(spec: PassSpec) -> Stage:
    """Return a stage that gives the images with their padding of zeros, in the task's `operand` type."""
    g = spec.geometry
    if g.with_padding_included() == g:
        return staged(spec, g.input_shape)
    shape = g.batch, g.y.size, g.x.size * g.channels
    padded = g.y.padded, g.x.padded * g.channels
    kernel = _staging_kernel(spec, shape, corner=(g.y.before, g.x.before * g.channels), padded=padded)
    return _cached_stage(kernel, spec.scratch((g.batch, *padded), spec.operand))


def _staging_kernel(
    spec: PassSpec, shape: tuple[int, int, int], corner: tuple[int, int], padded: tuple[int, int]
) -> Kernel:
    """Build the kernel that copies each matrix of `shape` to `corner` in a zeroed one of shape `padded`."""
    values_each = padded[1] if spec.device.profile == "cpu" else 1
    kernel = spec.kernel("stage_operand", {}).spread(shape[0] * math.prod(padded) // values_each, values_each)
    return kernel.bind_last(*shape, *corner, *padded)


def packed_filters(spec: PassSpec, filters: np.ndarray, lanes: int) -> Stage:
    """Return a stage that gives the weights as (panels, depth, columns of a panel).

    `filters` has the number of the filter for each column of each panel. The kernel that transposes them
    takes at most `lanes` columns at once.
    """
    panels, panel = filters.shape
    depth = spec.geometry.depth
    width = 1 if spec.rounds_to_float16 else min(lanes, spec.device.vector_width(spec.dtype, depth))
    kernel = spec.kernel("pack_filters", {"WIDTH": width} | spec.hot_defines)
    kernel.spread(filters.size // width * (depth // width), width**2)
    kernel.bind_last(spec.table(filters), panels, panel, depth)
    shape = panels, depth, panel
    return packed_weights(spec, "packed filters", filters.tobytes(), kernel, shape, staged_weights(spec))
