"""The host's side of ``rows.cl``, which several layers share."""

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.value import Value


def channels_of(array: Array) -> int:
    return Value.of(array).channels


def spread_rows(kernel: Kernel, rows: int, length: int, elements_each: int = 1) -> Kernel:
    """Set the work size for a ``FOR_EACH_IN_ROWS`` that touches `elements_each` values for each place."""
    if kernel.device.profile == "cpu":
        return kernel.spread(rows, length * elements_each)
    return kernel.spread(rows * length // kernel.device.lanes(kernel._program.dtype, length))
