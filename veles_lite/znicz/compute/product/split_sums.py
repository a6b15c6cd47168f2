"""Adds up a result that was computed in parts; see ``sum_parts.cl``.

A long sum is cut into *parts*, so that many work-items can share it without atomics. Each part is written to
a buffer as a whole partial result. A second launch adds the parts in a fixed order.
"""

from __future__ import annotations

import math

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product.spec import PassSpec


class SplitSum:
    """A gradient of `size` values that a kernel writes as `count` partial sums. It is used in this way::

        kernel(..., total.target(result))
        total.finish(result)

    Some kernels write the weights' gradient as (depth, filters), since their vectors run along the filters.
    The weights are (filters, depth). For such a kernel, give the number of filters as `transposed_columns`,
    and `finish` transposes the total. Two sums that are in use at once need a different `purpose` each.
    """

    def __init__(
        self, spec: PassSpec, count: int, size: int, transposed_columns: int = 1, purpose: str = "parts"
    ) -> None:
        # A single part that needs no transposing is written straight to the result.
        self._parts = None
        if count > 1 or transposed_columns > 1:
            self._parts = spec.shared_scratch(purpose, count, size)
            self._add_parts = parts_adder(spec, count, size, transposed_columns)

    def target(self, result: Array) -> Array:
        """Return the Array into which the kernel has to write its partial sums."""
        return result if self._parts is None else self._parts

    def finish(self, result: Array) -> None:
        """Add the partial sums up into `result`."""
        if self._parts is not None:
            self._add_parts(self._parts, result)


def parts_adder(spec: PassSpec, count: int, size: int, transposed_columns: int = 1) -> Kernel:
    """Build the kernel that adds up `count` parts of `size` values. Launch it with (parts, total).

    A part is a matrix with `transposed_columns` columns, and the total is stored as its transpose. With one
    column, that leaves the values in their order.
    """
    kernel = _sum_parts_kernel(spec, count, size, spec.device.lanes(spec.dtype, size), Activation())
    bias = addend = None
    transposes = transposed_columns > 1
    return kernel.bind_last(bias, addend, count, size, transposed_columns, transposes)


def output_adder(spec: PassSpec, count: int) -> Kernel:
    """Build the kernel that completes a forward or a transposed pass whose sums were cut into `count` parts.

    Launch it with (parts, result, bias or None, addend or None). It adds up the parts, the bias and the
    addend, and applies the pass's activation.
    """
    size, channels = math.prod(spec.result_shape), spec.result_shape[-1]
    # A vector must lie within one pixel, since it gets the bias of its channels.
    kernel = _sum_parts_kernel(spec, count, size, spec.device.lanes(spec.dtype, channels), spec.activation)
    transposes = False
    return kernel.bind_last(count, size, channels, transposes)


def _sum_parts_kernel(spec: PassSpec, count: int, size: int, width: int, activation: Activation) -> Kernel:
    defines = {"WIDTH": width, "HALF_OPERANDS": False} | activation.defines
    return spec.kernel("sum_parts", defines).in_teams(size // width, rows=count)
