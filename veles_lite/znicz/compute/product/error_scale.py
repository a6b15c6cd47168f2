"""Keeps errors within the range of halves; see ``ocl/product/error_scale.cl``.

A half has few digits below 6e-5 and none below 3e-8, and the errors of a large batch of large images are
smaller. So a layer multiplies its errors by a power of two, which is exact, and divides its results by it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.compute.product.stages import Task

#: The largest error comes to lie between 2**14 and 2**15, just under the largest half.
_TOP_EXPONENT = 14
#: So that the scale and its inverse are both normal float32 numbers.
_MOST_SHIFT = 126
_RUNS = {"cpu": 4096, "gpu": 64}


def rounded_errors(errors: np.ndarray) -> np.ndarray:
    """What is left of float32 `errors` that are scaled, stored as halves, and scaled back."""
    exponent = (int(np.abs(errors).view(np.uint32).max()) >> 23) - 127
    scale = np.float32(2.0 ** min(_TOP_EXPONENT - exponent, _MOST_SHIFT))
    return (errors * scale).astype(np.float16).astype(np.float32) / scale


class ErrorScale:
    """The same on a device, for errors of `shape` and for `results` that are linear in them."""

    def __init__(self, task: Task, shape: tuple[int, ...], results: Sequence[Array]) -> None:
        run, size = _RUNS[task.device.profile], math.prod(shape)
        defines = {"RUN": run, "TOP_EXPONENT": _TOP_EXPONENT, "MOST_SHIFT": _MOST_SHIFT}
        self._scaled = task.shared_scratch("scaled errors", size)
        self._searches: list[tuple[Kernel, Array]] = []
        left = size
        while left > 1 or not self._searches:
            peaks = task.scratch((-(-left // run),), np.uint32)
            search = task.kernel("find_peaks", defines, "error_scale").spread(peaks.size, run)
            self._searches.append((search.bind_last(peaks, left), peaks))
            left = peaks.size

        def rescaling(direction: int, size: int) -> Kernel:
            return (
                task.kernel("rescale", defines, "error_scale").spread(size).bind_last(peaks, direction, size)
            )

        self._apply, self._undo = rescaling(1, size), [rescaling(-1, result.size) for result in results]

    def apply(self, errors: Array) -> Array:
        """A scaled copy of `errors`."""
        values = errors
        for search, peaks in self._searches:
            search(values)
            values = peaks
        self._apply(errors, self._scaled)
        return self._scaled

    def undo(self, results: Sequence[Array]) -> None:
        """Take the last scale out of `results`, in place."""
        for kernel, result in zip(self._undo, results, strict=True):
            kernel(result, result)
