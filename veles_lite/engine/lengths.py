"""The lengths of the sequences in a padded batch, and the operations on its padding, for both backends."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros
from veles_lite.support.dtypes import precision_of

if TYPE_CHECKING:
    from veles_lite.accelerated_units import AcceleratedUnit


class Lengths:
    """The length of each sequence in a padded batch. Time is the axis 1, and the padding holds zeros.

    `counts` has the lengths at the net's input, and changes with each batch. Layers such as a strided
    convolution shorten the sequences, so ``table[n]`` is the length here of a sequence that entered the net
    with the length ``n``. The table is made once, so a run of the net computes no lengths, and it is known
    beforehand which sequences are too short for the net.
    """

    def __init__(self, counts: Array, table: np.ndarray) -> None:
        self.counts, self.table = counts, Array(table.astype(np.int32))

    @classmethod
    def of_data(cls, batch: Array) -> Lengths:
        """Return the lengths of a net's input `batch`. `counts` holds zeros until the batch is measured."""
        rows, steps = batch.shape[:2]
        return cls(Array(aligned_zeros(rows, precision_of(batch.dtype))), np.arange(steps + 1))

    @property
    def values(self) -> np.ndarray:
        """The length of each row of the present batch. Reading it waits for the device."""
        return self.table.mem[self.counts.mem.astype(int)]

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Lengths:
        """Return the lengths after a layer that changes them by `function`. An empty sequence stays empty."""
        table = np.where(self.table.mem > 0, np.maximum(function(self.table.mem.astype(int)), 0), 0)
        return self if np.array_equal(table, self.table.mem) else Lengths(self.counts, table)

    def equals(self, other: Lengths) -> bool:
        """Return whether both give the same lengths for every batch."""
        return self.counts is other.counts and np.array_equal(self.table.mem, other.table.mem)


def unpadded_mask(lengths: np.ndarray, steps: int) -> np.ndarray:
    """Return a mask of the shape (samples, steps) that is false in the padding."""
    return np.arange(steps) < lengths[:, None]


def count_steps(samples: np.ndarray) -> np.ndarray:
    """Return the length of each sample. Padding is NaN in floats, and negative in integers."""
    first_channel = samples.reshape(*samples.shape[:2], math.prod(samples.shape[2:]))[..., 0]
    is_real = first_channel >= 0 if samples.dtype.kind == "i" else ~np.isnan(first_channel)
    # A sequence ends after its last step that is not padding.
    return np.where(is_real, np.arange(1, samples.shape[1] + 1), 0).max(1)


class PaddingOps:
    """In-place operations on the padding and the last steps of sequences, on the device of `unit`.

    They apply to any Array with the shape and the dtype of `example`.
    """

    def __init__(self, unit: AcceleratedUnit, example: Array, lengths: Lengths) -> None:
        self._lengths, self._dtype = lengths, precision_of(example.dtype)
        rows, steps = len(example), example.shape[1] if example.ndim > 1 else 1
        self._shape = rows, steps, example.size // (rows * steps)
        self._kernels: dict[tuple[str, object], Kernel] = {}
        self._program = None
        if unit.device.backend == "ocl":
            sizes = dict(zip(("BATCH", "STEPS", "CHANNELS"), self._shape, strict=True))
            previous_program = unit.program_
            self._program = unit.build_program(dtype=self._dtype, sources=["padded"], sizes=sizes)
            unit.program_ = previous_program  # The unit's own ``get_kernel`` reads this attribute.

    def measure_lengths(self, array: Array) -> None:
        """Measure the sequences of a batch whose padding is NaN, and then set that padding to 0."""
        if self._program is None:
            self._lengths.counts.assign(count_steps(array.mem))
        else:
            self._kernel("count_steps")(array, self._lengths.counts)
        self.fill(array, 0)

    def fill(self, array: Array, value: float) -> None:
        """Set the padding to `value`."""
        if self._program is not None:
            self._kernel("fill_padding", value)(array, float(value))
            return
        self._writable(array)[self._is_padding] = value

    def repeat_last(self, array: Array) -> None:
        """Fill each sequence's padding with its last step."""
        if self._program is not None:
            self._kernel("repeat_last_step")(array)
            return
        for row, length in zip(self._writable(array), self._lengths.values, strict=True):
            row[length:] = row[length - 1] if length else row

    def fold_into_last(self, array: Array) -> None:
        """Add the padding to each sequence's last step, and clear it: the gradient of `repeat_last`."""
        if self._program is not None:
            self._kernel("fold_into_last_step")(array)
            return
        for row, length in zip(self._writable(array), self._lengths.values, strict=True):
            row[length - 1] += row[length:].sum(0)
            row[length:] = 0

    def prepare_scaling(self, factors: np.ndarray) -> None:
        """Store the factors for `scale_last`.

        ``factors[n, i]`` multiplies the step ``i`` before the last one, in a sequence that had the length
        ``n`` at the net's input.
        """
        rows, _, channels = self._shape
        self._factors = Array(factors.astype(self._dtype))
        self._saved = Array(aligned_zeros((rows, factors.shape[1], channels), self._dtype))

    def scale_last(self, array: Array, undoes: bool = False) -> None:
        """Multiply each sequence's last few steps by their factors. With `undoes`, restore the old values."""
        scaled_steps = self._factors.shape[1]
        if self._program is not None:
            self._kernel("scale_last_steps", undoes)(
                array, None if undoes else self._factors, self._saved, scaled_steps
            )
            return
        lengths, values = self._lengths.values, self._writable(array)
        rows, from_end = np.nonzero(unpadded_mask(lengths, scaled_steps))
        steps = lengths[rows] - 1 - from_end
        if undoes:
            values[rows, steps] = self._saved[rows, from_end]
        else:
            self._saved[rows, from_end] = values[rows, steps]
            values[rows, steps] *= self._factors[self._lengths.counts[rows].astype(int), from_end, None]

    @property
    def _is_padding(self) -> np.ndarray:
        return ~unpadded_mask(self._lengths.values, self._shape[1])

    def _writable(self, array: Array) -> np.ndarray:
        array.map_write()
        return array.mem.reshape(self._shape)

    def _kernel(self, name: str, variant: object = None) -> Kernel:
        """Return a kernel object for `name`. Each `variant` of its arguments gets a separate one.

        A `Replay` binds nothing, so it cannot launch one kernel object with two sets of arguments.
        """
        if (name, variant) not in self._kernels:
            assert self._program is not None
            kernel, (rows, steps, channels) = self._program.kernel(name), self._shape
            if name == "count_steps":
                kernel.spread(rows)
            else:
                kernel.in_groups(rows, steps * channels).bind_last(self._lengths.counts, self._lengths.table)
            self._kernels[name, variant] = kernel
        return self._kernels[name, variant]


def checked_lengths(given: Any, count: int, steps: Any, name_of: Callable[[int], str]) -> np.ndarray:
    """Check the lengths that a user has given for `count` sequences, and return them as ints.

    `steps` is the largest valid length: one number, or one for each sequence. `name_of` names a sample by its
    index, for error messages.
    """
    lengths = np.asarray(given)
    lengths = lengths[:, 0] if lengths.shape == (count, 1) else lengths
    if lengths.shape != (count,) or lengths.dtype.kind not in "uif":
        raise BadFormatError(
            f"The lengths need a number for each of {count:,} samples, not {lengths.shape} {lengths.dtype}."
        )
    is_wrong = (lengths < 1) | (lengths > steps) | (lengths != np.floor(lengths))
    if is_wrong.any():
        index = int(is_wrong.argmax())
        length, name = lengths[index].item(), name_of(index)
        limit = np.broadcast_to(steps, count)[index]
        if length == 0:
            raise BadFormatError(f"The sequence of {name} is empty.")
        fault = f"beyond the {limit:,} steps of its array" if length > limit else "which counts no steps"
        raise BadFormatError(f"The length of {name} is {length:g}, {fault}.")
    return lengths.astype(int)


def pad_with_nan(samples: np.ndarray, lengths: np.ndarray, name_of: Callable[[int], str]) -> None:
    """Set the padding of `samples` to NaN, after checking that no real step holds one."""
    is_real = unpadded_mask(lengths, samples.shape[1])
    refuse_non_finite_steps(samples, is_real, name_of)
    samples[~is_real] = np.nan


def refuse_non_finite_steps(samples: np.ndarray, is_real: np.ndarray, name_of: Callable[[int], str]) -> None:
    """Raise `BadFormatError` if a real step holds NaN or infinity, which would be taken for padding."""
    is_not_finite = is_real & ~np.isfinite(samples).all(tuple(range(2, samples.ndim)))
    if is_not_finite.any():
        index, step = np.argwhere(is_not_finite)[0].tolist()
        raise BadFormatError(
            f"Step {step} of {name_of(index)} is not all finite numbers. NaN can only pad a sequence's end."
        )
