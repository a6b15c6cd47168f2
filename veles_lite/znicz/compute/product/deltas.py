"""Prepares a layer's errors for its backward passes.

The *deltas* are the gradient of the loss before the layer's activation: the errors times the activation's
slope. Their sum over all pixels is the gradient of the bias.

With ``input_precision="float16"`` the deltas are also scaled, as in loss scaling. That type has few digits
below 6e-5 and none below 3e-8, and the errors of a large batch of large images are smaller than that. So a
layer multiplies its deltas by a power of two, which is exact, and divides its results by the same power.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.fusion import ChannelSums
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.compute.product.spec import PassSpec
from veles_lite.znicz.compute.product.split_sums import SplitSum, parts_adder

#: The rows are summed in parts. A CPU's part stays in the cache. A GPU gets enough parts to keep it busy.
_CPU_PART_ELEMENTS, _LEAST_CPU_PART_ROWS = 4096, 64
_MOST_GPU_PARTS, _LEAST_GPU_PART_ROWS = 1024, 16

#: The largest delta is scaled to lie between 2**14 and 2**15, just under the largest float16.
_TOP_EXPONENT = 14
#: The exponent of the scale is limited so that the scale and its inverse are both normal float32 numbers.
_MOST_SHIFT = 126
#: How many values one work-item searches for the largest, by kernel profile.
_PEAK_RUNS = {"cpu": 4096, "gpu": 64}


class Deltas:
    """Computes the deltas and the bias's gradient from errors of `shape`; see ``deltas.cl``."""

    def __init__(self, spec: PassSpec, shape: tuple[int, ...]) -> None:
        rows, channels = math.prod(shape[:-1]), shape[-1]
        if spec.device.profile == "cpu":
            part_rows = min(rows, max(_LEAST_CPU_PART_ROWS, _CPU_PART_ELEMENTS // channels))
        else:
            part_rows = min(rows, max(_LEAST_GPU_PART_ROWS, rows // _MOST_GPU_PARTS))
        parts, width = ceil_div(rows, part_rows), spec.device.lanes(spec.dtype, channels)
        self._kernel = spec.kernel("layer_deltas", {"WIDTH": width} | spec.activation.defines, "deltas")
        self._kernel.spread(parts * (channels // width), part_rows * width)
        self._kernel.bind_last(rows, part_rows, channels)
        self._batch, self._sample_rows = shape[0], rows // shape[0]
        self._is_linear = spec.activation.is_linear
        self._scratch, self._shape = spec.shared_scratch("deltas", *shape), shape
        self._bias = SplitSum(spec, parts, channels)

    @functools.cached_property
    def _deltas(self) -> Array:
        """The scratch memory, cut to the errors' size.

        The next kernels get either this or the errors themselves, and they refuse a change of size.
        """
        return self._scratch.view(self._shape)

    def __call__(self, errors: Array, outputs: Array, batch_size: int, bias_gradient: Array | None) -> Array:
        """Return the deltas. Without an activation, those of a full batch are the errors themselves."""
        deltas = None if self._is_linear and batch_size >= self._batch else self._deltas
        sums = None if bias_gradient is None else self._bias.target(bias_gradient)
        if deltas is not None or sums is not None:
            self._kernel(errors, outputs, deltas, sums, batch_size * self._sample_rows)
        if bias_gradient is not None:
            self._bias.finish(bias_gradient)
        return errors if deltas is None else deltas


def fused_deltas(spec: PassSpec, sums: ChannelSums) -> Callable[..., Array]:
    """Return a stand-in for `Deltas`, for errors that a fused kernel has already turned into deltas.

    That kernel also computes their partial `sums`, so only the bias's gradient remains to be added up.
    """
    count, _, channels = sums.parts.shape
    add_parts = parts_adder(spec, count, channels)

    def launch(errors: Array, outputs: Array, batch_size: int, bias_gradient: Array | None) -> Array:
        if bias_gradient is not None:
            add_parts(sums.parts, bias_gradient)
        return errors

    return launch


def rounded_errors(errors: np.ndarray) -> np.ndarray:
    """Return float32 `errors` after they have been scaled, stored as float16, and scaled back."""
    # The bits of a float32 hold its exponent, plus 127, above the 23 bits of the fraction.
    exponent = (int(np.abs(errors).view(np.uint32).max()) >> 23) - 127
    scale = np.float32(2.0 ** min(_TOP_EXPONENT - exponent, _MOST_SHIFT))
    return (errors * scale).astype(np.float16).astype(np.float32) / scale


class ErrorScale:
    """Scales errors of `shape` on a device, and unscales `results` that are linear in them.

    The scale never leaves the device; see ``error_scale.cl``.
    """

    def __init__(self, spec: PassSpec, shape: tuple[int, ...], results: Sequence[Array]) -> None:
        run, size = _PEAK_RUNS[spec.device.profile], math.prod(shape)
        defines = {"RUN": run, "TOP_EXPONENT": _TOP_EXPONENT, "MOST_SHIFT": _MOST_SHIFT}
        self._scaled = spec.shared_scratch("scaled errors", size)
        # Each search keeps the largest magnitude, or peak, of every run of values, until only one remains.
        self._searches: list[tuple[Kernel, Array]] = []
        remaining = size
        while remaining > 1 or not self._searches:
            peaks = spec.scratch((ceil_div(remaining, run),), np.uint32)
            search = spec.kernel("find_peaks", defines, "error_scale").spread(peaks.size, run)
            self._searches.append((search.bind_last(peaks, remaining), peaks))
            remaining = peaks.size

        def rescale_kernel(direction: int, size: int) -> Kernel:
            kernel = spec.kernel("rescale", defines, "error_scale")
            return kernel.spread(size).bind_last(peaks, direction, size)

        self._apply = rescale_kernel(direction=1, size=size)
        self._undo = [rescale_kernel(direction=-1, size=result.size) for result in results]

    def apply(self, errors: Array) -> Array:
        """Return a scaled copy of `errors`."""
        values = errors
        for search, peaks in self._searches:
            search(values)
            values = peaks
        self._apply(errors, self._scaled)
        return self._scaled

    def undo(self, results: Sequence[Array]) -> None:
        """Divide `results` in place by the scale that was applied last."""
        for kernel, result in zip(self._undo, results, strict=True):
            kernel(result, result)
