"""Helpers for kernels that see an array as a matrix with a column for each channel; see ``rows.cl``."""

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.value import Value


def channels_of(array: Array) -> int:
    """Return the size of the channel axis, or 1 if the Array has none."""
    return Value.of(array).channels


def spread_rows(kernel: Kernel, rows: int, length: int, elements_each: int = 1) -> Kernel:
    """Set the work size of a kernel that loops with ``FOR_EACH_IN_ROWS`` over `rows` rows of `length` values.

    `elements_each` is the number of values that the kernel reads for each element of that matrix.
    """
    if kernel.device.profile == "cpu":
        return kernel.spread(rows, length * elements_each)
    return kernel.spread(rows * length // kernel.device.lanes(kernel.dtype, length))
