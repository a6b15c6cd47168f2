"""Adds up a result that was computed in parts."""

from __future__ import annotations

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product.spec import PassSpec


def parts_adder(
    spec: PassSpec, count: int, size: int, columns: int = 1, activation: Activation | None = None
) -> Kernel:
    """Build the kernel that adds up `count` partial sums of `size` values, in rows of `columns`.

    With an `activation`, the kernel also adds a bias to each row and applies that function. Without one,
    it stores the total transposed.
    """
    width = spec.device.lanes(spec.dtype, columns if activation else size)
    defines = {"WIDTH": width, "HALF_OPERANDS": False} | (activation or Activation()).defines
    kernel = spec.kernel("sum_parts", defines).in_teams(size // width, count)
    bias = addend = None  # A launch may pass these two.
    transposes = columns > 1 and not activation
    return kernel.bind_last(bias, addend, count, size, columns, transposes)


class SplitSum:
    """A result that a kernel writes as `count` partial sums, which `parts_adder` then adds in a fixed order.

    A single part that needs no transposing is written straight to the result.
    """

    def __init__(
        self,
        spec: PassSpec,
        count: int,
        size: int,
        columns: int = 1,
        purpose: str = "parts",
        activation: Activation | None = None,
    ) -> None:
        self._parts = None
        if count > 1 or columns > 1:
            self._parts = spec.shared_scratch(purpose, count, size)
            self._add_parts = parts_adder(spec, count, size, columns, activation)

    def target(self, result: Array) -> Array:
        """Return the Array into which the kernel has to write its partial sums."""
        return result if self._parts is None else self._parts

    def finish(self, result: Array, bias: Array | None = None, addend: Array | None = None) -> None:
        """Add the partial sums up into `result`."""
        if self._parts is not None:
            self._add_parts(self._parts, result, bias, addend)
