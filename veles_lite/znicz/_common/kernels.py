"""The host's side of ``rows.cl`` and ``copy.cl``, which several layers share."""

from typing import Any, NamedTuple

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net._value import Value


class Block(NamedTuple):
    """Where a block lies in an array, counted in elements."""

    start: int
    plane_step: int
    row_step: int


def channels_of(array: Array) -> int:
    return Value.of(array).channels


def spread_rows(kernel: Kernel, rows: int, length: int, elements_each: int = 1) -> Kernel:
    """Set the work size for a ``FOR_EACH_IN_ROWS`` that touches `elements_each` values for each place."""
    if kernel.device.profile == "cpu":
        return kernel.spread(rows, length * elements_each)
    return kernel.spread(rows * length, elements_each)


def copy_kernel(unit: Any, shape: tuple[int, int, int], source: Block, target: Block) -> Kernel:
    """A kernel that copies ``(planes, rows, length)`` values from its first argument to its second."""
    planes, rows, length = shape
    unit.build_program({"WIDTH": unit.device.vector_width(unit.input.dtype, length)}, sources=["copy"])
    kernel = spread_rows(unit.get_kernel("copy_block"), planes * rows, length)
    unit.set_args(unit.skip_args(2), *shape, *source, *target, kernel=kernel)
    return kernel
