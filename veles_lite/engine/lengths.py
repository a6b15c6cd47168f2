"""The lengths of the sequences in a padded batch, and the kernels of ``padded.cl`` with their twins."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros


class Lengths:
    """How many steps of each row are real. Steps lie along the axis 1, and the padding after them is 0.

    Only the data's `counts` change from batch to batch. A layer's lengths are looked up from those in its
    `table`, so a step computes none, and a sequence that is too short for a net is known beforehand.
    """

    def __init__(self, counts: Array, table: np.ndarray) -> None:
        self.counts, self.table = counts, Array(table.astype(np.int32))

    @classmethod
    def of_data(cls, batch: Array) -> Lengths:
        rows, steps = batch.shape[:2]
        return cls(Array(aligned_zeros(rows, batch.dtype)), np.arange(steps + 1))

    @property
    def values(self) -> np.ndarray:
        """For the present batch. It waits for the device."""
        return self.table.mem[self.counts.mem.astype(int)]

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Lengths:
        """What is left of a sequence that had no steps is nothing too."""
        table = np.where(self.table.mem > 0, np.maximum(function(self.table.mem.astype(int)), 0), 0)
        return self if np.array_equal(table, self.table.mem) else Lengths(self.counts, table)

    def equals(self, other: Lengths) -> bool:
        return self.counts is other.counts and np.array_equal(self.table.mem, other.table.mem)


def real_steps(lengths: np.ndarray, steps: int) -> np.ndarray:
    """A mask of (samples, steps)."""
    return np.arange(steps) < lengths[:, None]


def count_steps(samples: np.ndarray) -> np.ndarray:
    """The lengths of samples whose padding is NaN."""
    is_real = ~np.isnan(samples.reshape(*samples.shape[:2], math.prod(samples.shape[2:]))[..., 0])
    return (is_real * np.arange(1, samples.shape[1] + 1)).max(1)


class Ends:
    """Works on the ends of the sequences in Arrays like `example`, in place, on the device of `unit`."""

    def __init__(self, unit: Any, example: Array, lengths: Lengths) -> None:
        self._lengths, self._dtype = lengths, example.dtype
        rows, steps = (*example.shape, 1)[:2]
        self._shape = rows, steps, example.size // (rows * steps)
        self._kernels: dict[Any, Kernel] = {}
        self._program = None
        if unit.device.backend == "ocl":
            sizes, own = dict(zip(("BATCH", "STEPS", "CHANNELS"), self._shape, strict=True)), unit.program_
            self._program = unit.build_program(dtype=self._dtype, sources=["padded"], sizes=sizes)
            unit.program_ = own

    def measure(self, array: Array) -> None:
        """Take the counts from a batch whose padding is NaN, and make that 0."""
        if self._program is None:
            self._lengths.counts.assign(count_steps(array.mem))
        else:
            self._kernel("count_steps")(array, self._lengths.counts)
        self.fill(array, 0)

    def fill(self, array: Array, value: float) -> None:
        if self._program is not None:
            self._kernel("fill_padding", value)(array, float(value))
            return
        self._writable(array)[self._is_padding] = value

    def repeat_last(self, array: Array) -> None:
        if self._program is not None:
            self._kernel("repeat_last_step")(array)
            return
        for row, length in zip(self._writable(array), self._lengths.values, strict=True):
            row[length:] = row[length - 1] if length else row

    def fold_into_last(self, array: Array) -> None:
        """The gradient of `repeat_last`."""
        if self._program is not None:
            self._kernel("fold_into_last_step")(array)
            return
        for row, length in zip(self._writable(array), self._lengths.values, strict=True):
            row[length - 1] += row[length:].sum(0)
            row[length:] = 0

    def prepare_scaling(self, factors: np.ndarray) -> None:
        """For each count, `factors` has one for each of the last few steps, from the end backwards."""
        self._factors = Array(factors.astype(self._dtype))
        self._saved = Array(aligned_zeros((self._shape[0], factors.shape[1], self._shape[2]), self._dtype))

    def scale_last(self, array: Array, undoes: bool = False) -> None:
        last = self._factors.shape[1]
        if self._program is not None:
            self._kernel("scale_last_steps", undoes)(
                array, None if undoes else self._factors, self._saved, last
            )
            return
        lengths, values = self._lengths.values, self._writable(array)
        rows, back = np.nonzero(real_steps(lengths, last))
        steps = lengths[rows] - 1 - back
        if undoes:
            values[rows, steps] = self._saved[rows, back]
        else:
            self._saved[rows, back] = values[rows, steps]
            values[rows, steps] *= self._factors[self._lengths.counts[rows].astype(int), back, None]

    @property
    def _is_padding(self) -> np.ndarray:
        return ~real_steps(self._lengths.values, self._shape[1])

    def _writable(self, array: Array) -> np.ndarray:
        array.map_write()
        return array.mem.reshape(self._shape)

    def _kernel(self, name: str, use: Any = None) -> Kernel:
        """One for each `use`, so that a pass can be replayed."""
        if (name, use) not in self._kernels:
            assert self._program is not None
            kernel, (rows, steps, channels) = self._program.kernel(name), self._shape
            if name == "count_steps":
                kernel.spread(rows)
            else:
                kernel.in_groups(rows, steps * channels).bind_last(self._lengths.counts, self._lengths.table)
            self._kernels[name, use] = kernel
        return self._kernels[name, use]


def checked_lengths(given: Any, count: int, steps: Any, name_of: Callable[[int], str]) -> np.ndarray:
    """Those of `count` sequences in arrays of `steps`, which is one number or one for each."""
    lengths = np.asarray(given)
    lengths = lengths[:, 0] if lengths.shape == (count, 1) else lengths
    if lengths.shape != (count,) or lengths.dtype.kind not in "uif":
        raise BadFormatError(
            f"The lengths need a number for each of {count:,} samples, not {lengths.shape} {lengths.dtype}."
        )
    is_wrong = (lengths < 1) | (lengths > steps) | (lengths != np.floor(lengths))
    if is_wrong.any():
        length, name = lengths[index := int(is_wrong.argmax())].item(), name_of(index)
        most = np.broadcast_to(steps, count)[index]
        if length == 0:
            raise BadFormatError(f"The sequence of {name} is empty.")
        fault = f"beyond the {most:,} steps of its array" if length > most else "which counts no steps"
        raise BadFormatError(f"The length of {name} is {length:g}, {fault}.")
    return lengths.astype(int)


def pad_with_nan(samples: np.ndarray, lengths: np.ndarray, name_of: Callable[[int], str]) -> None:
    """Mark the padding of floats, in place. That mark must not stand within a sequence."""
    is_real = real_steps(lengths, samples.shape[1])
    refuse_gaps(samples, is_real, name_of)
    samples[~is_real] = np.nan


def refuse_gaps(samples: np.ndarray, is_real: np.ndarray, name_of: Callable[[int], str]) -> None:
    is_gap = is_real & ~np.isfinite(samples).all(tuple(range(2, samples.ndim)))
    for index, step in np.argwhere(is_gap)[:1].tolist():
        raise BadFormatError(
            f"Step {step} of {name_of(index)} is not all finite numbers. NaN can only pad a sequence's end."
        )
