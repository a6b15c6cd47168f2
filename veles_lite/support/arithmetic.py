"""Rounding of whole numbers."""

from typing import TypeVar

import numpy as np

_Integers = TypeVar("_Integers", int, np.ndarray)


def ceil_div(number: _Integers, divisor: int) -> _Integers:
    """Return ``number / divisor``, rounded up."""
    return -(-number // divisor)


def round_up(number: int, step: int) -> int:
    """Return the least multiple of `step` that is not below `number`."""
    return ceil_div(number, step) * step
