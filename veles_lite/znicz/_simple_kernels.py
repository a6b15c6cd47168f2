"""The host's side of ``elementwise.cl``, ``rows.cl`` and ``copy.cl``, which several layers share."""

from typing import Any, NamedTuple

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation


class Block(NamedTuple):
    """Where a block lies in an array, counted in elements."""

    start: int
    plane_step: int
    row_step: int


def channels_of(array: Array) -> int:
    """The length of the last axis, except that three axes mean images of one channel."""
    return 1 if array.ndim in (1, 3) else array.shape[-1]


def spread_rows(kernel: Kernel, rows: int, length: int, elements_each: int = 1) -> Kernel:
    """Set the work size for a ``FOR_EACH_IN_ROWS`` that touches `elements_each` values for each place."""
    if kernel.device.profile == "cpu":
        return kernel.spread(rows, length * elements_each)
    return kernel.spread(rows * length, elements_each)


def elementwise_kernel(unit: Any, name: str, activation: Activation) -> Kernel:
    """A kernel of ``elementwise.cl`` for the unit's input, with all bound that follows its own arguments."""
    width = unit.device.vector_width(unit.input.dtype, unit.input.size)
    unit.build_program({"WIDTH": width, f"ACTIVATION_{activation.name.upper()}": 1}, sources=["elementwise"])
    kernel = unit.get_kernel(name).spread(unit.input.size // width, width)
    trailing = (activation.alpha or 0.0, activation.beta or 0.0, unit.input.size, unit.input.sample_size)
    for index, value in enumerate(trailing, kernel.handle.num_args - len(trailing)):
        kernel.set_arg(index, value)
    return kernel


def copy_kernel(unit: Any, shape: tuple[int, int, int], source: Block, target: Block) -> Kernel:
    """A kernel that copies ``(planes, rows, length)`` values from its first argument to its second."""
    planes, rows, length = shape
    unit.build_program({"WIDTH": unit.device.vector_width(unit.input.dtype, length)}, sources=["copy"])
    kernel = spread_rows(unit.get_kernel("copy_block"), planes * rows, length)
    unit.set_args(unit.skip_args(2), *shape, *source, *target, kernel=kernel)
    return kernel
