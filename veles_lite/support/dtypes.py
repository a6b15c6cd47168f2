"""The integer types of tokens and indices.

They are as wide as the net's floats: int32 goes with float32, and int64 with float64. So the dtype of any
array tells the precision of its net, and a buffer has the same size whether it holds integers or floats.
"""

import numpy as np
from numpy.typing import DTypeLike

INTEGER_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


def precision_of(dtype: DTypeLike) -> np.dtype:
    """Return the floating-point type of a net that has values of the type `dtype`."""
    dtype = np.dtype(dtype)
    return np.dtype(f"f{dtype.itemsize}") if dtype in INTEGER_TYPES else dtype


def integers_like(dtype: DTypeLike) -> np.dtype:
    """Return the integer type that is as wide as `dtype`."""
    return np.dtype(f"i{np.dtype(dtype).itemsize}")


def largest_exact_integer(dtype: np.dtype) -> int:
    """Return the number up to which the floating-point type `dtype` holds every whole number."""
    return 2 << np.finfo(dtype).nmant
