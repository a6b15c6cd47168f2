"""Where pooling windows lie on an image."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError

#: Kernels add coordinates, spans and strides in 32-bit integers.
_LONGEST = 2**29


@dataclass(frozen=True)
class Axis:
    """The windows along the height or the width."""

    size: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int
    round_up: bool

    @property
    def span(self) -> int:
        """The distance that a window covers, with the gaps of its dilation."""
        return (self.kernel - 1) * self.dilation + 1

    @cached_property
    def count(self) -> int:
        """How many windows there are."""
        room = self.before + self.size + self.after - self.span
        if not self.round_up:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - ((count - 1) * self.stride >= self.before + self.size)

    @cached_property
    def starts(self) -> np.ndarray:
        """Each window's first coordinate, negative in the padding."""
        return np.arange(self.count) * self.stride - self.before

    @cached_property
    def first_taps(self) -> np.ndarray:
        """For each window, how many of its cells lie before the image."""
        return self._cells_before(self.starts)

    @property
    def useful_taps(self) -> int:
        """The kernel's length without a tail that lies beyond the image in every window."""
        return min(self.kernel, (self.before + self.size - 1) // self.dilation + 1)

    def cell_counts(self, with_padding: bool) -> np.ndarray:
        """How many cells of each window lie on the image, or on the padded image."""
        return self.cells_from(self.starts, with_padding)

    def cells_from(self, starts: np.ndarray, with_padding: bool) -> np.ndarray:
        end = self.size + self.after * with_padding
        until_end = np.minimum(self.kernel, -((starts - end) // self.dilation))
        return until_end if with_padding else until_end - self._cells_before(starts)

    def _cells_before(self, starts: np.ndarray) -> np.ndarray:
        return np.maximum(0, -(starts // self.dilation))

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each place in the kernel, the windows in which it lies on the image, and its coordinates there."""
        for tap in range(int(self.first_taps[-1]), self.useful_taps):
            shift = tap * self.dilation - self.before
            first = max(0, -(shift // self.stride))
            last = min(self.count - 1, (self.size - 1 - shift) // self.stride)
            if first <= last:
                cells = slice(first * self.stride + shift, last * self.stride + shift + 1, self.stride)
                yield tap, slice(first, last + 1), cells

    def fault(self) -> str | None:
        """What makes these windows impossible, if anything."""
        if max(self.before + self.size + self.after, self.span, self.stride, self.dilation) > _LONGEST:
            return f"sizes are limited to {_LONGEST:,}"
        if self.count < 1:
            return "the window is larger than the padded input"
        # Between the ends, a window can miss the image only by stepping over it.
        ends_miss = self.before >= self.span or (self.count - 1) * self.stride >= self.before + self.size
        if ends_miss or (self.dilation > self.size and self.cell_counts(with_padding=False).min() < 1):
            return "a window would hold only padding"
        return None


class AdaptiveAxis(Axis):
    """`count` windows that share out the axis: the i-th holds each cell that the i-th equal part touches."""

    def __init__(self, size: int, count: int) -> None:
        kernel = -(-(size + count - math.gcd(size, count)) // count)
        super().__init__(size, kernel, max(1, size // count), 0, 0, 1, False)
        vars(self)["count"] = count

    @cached_property
    def starts(self) -> np.ndarray:
        return np.arange(self.count) * self.size // self.count

    def cell_counts(self, with_padding: bool) -> np.ndarray:
        return -(-np.arange(1, self.count + 1) * self.size // self.count) - self.starts

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        repeats = math.gcd(self.size, self.count)  # How often the pattern of windows comes round.
        period, lengths = self.count // repeats, self.cell_counts(False)
        for tap in range(self.kernel):
            for first in np.flatnonzero(lengths[:period] > tap):
                yield (
                    tap,
                    slice(first, None, period),
                    slice(self.starts[first] + tap, None, self.size // repeats),
                )

    def fault(self) -> str | None:
        if self.size * self.count > _LONGEST:
            return f"the input's size times the output's is limited to {_LONGEST:,}"
        return None


class Cell(NamedTuple):
    """One place in the kernel: ``input[cells]`` holds it for the windows ``output[windows]``."""

    number: int
    windows: tuple[slice, ...]
    cells: tuple[slice, ...]


@dataclass(frozen=True)
class Windows:
    """The windows over a batch of NHWC images."""

    batch: int
    rows: Axis
    columns: Axis
    channels: int

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.rows.size, self.columns.size, self.channels

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.rows.count, self.columns.count, self.channels

    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.rows, AdaptiveAxis)

    def verify(self, unit: object) -> None:
        """Raise `BadFormatError`, with the sizes, unless there are windows and each holds a real cell."""
        for name, axis in (("height", self.rows), ("width", self.columns)):
            if fault := axis.fault():
                raise BadFormatError(
                    f"{unit} cannot pool {self.rows.size}x{self.columns.size} images: {fault}. Along the "
                    f"{name}, the input is {axis.size}, the window {axis.kernel}, the stride {axis.stride}, "
                    f"the padding {axis.before} and {axis.after}, and the dilation {axis.dilation}."
                )

    @cached_property
    def cells(self) -> list[Cell]:
        """The kernel's places in row-major order."""
        every, columns = slice(None), list(self.columns.taps())
        return [
            Cell(ky * self.columns.useful_taps + kx, (every, out_y, out_x), (every, y, x))
            for ky, out_y, y in self.rows.taps()
            for kx, out_x, x in columns
        ]

    def cell_counts(self, with_padding: bool = False) -> np.ndarray:
        """The number of cells in each window, as (rows, columns, 1)."""
        return np.outer(self.rows.cell_counts(with_padding), self.columns.cell_counts(with_padding))[
            ..., None
        ]

    def first_cells(self) -> np.ndarray:
        """For each output, the number of its window's first real cell, in the smallest type that fits."""
        width = self.columns.useful_taps
        numbers = np.empty(self.output_shape, np.min_scalar_type(self.rows.useful_taps * width))
        numbers[...] = np.add.outer(self.rows.first_taps * width, self.columns.first_taps)[..., None]
        return numbers

    def offsets(self, numbers: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """From a cell's number in each window to its index in the flat input."""
        steps, corners = self._offset_tables
        return np.add(steps.take(numbers), corners, out=out)

    @cached_property
    def _offset_tables(self) -> tuple[np.ndarray, np.ndarray]:
        # Either term may wrap around in the padding; the sum for a real cell is right all the same.
        def flat(y: Any, x: Any) -> np.ndarray:
            return (np.add.outer(y * self.columns.size, x) * self.channels).astype(np.int32)

        rows, columns = self.rows, self.columns
        steps = flat(*(np.arange(axis.useful_taps) * axis.dilation for axis in (rows, columns)))
        tops = np.add.outer(np.arange(self.batch) * rows.size, rows.starts)
        return steps.ravel(), flat(tops, columns.starts)[..., None] + np.arange(self.channels, dtype=np.int32)

    def kernel_sizes(self) -> dict[str, int]:
        """The geometry under the names of ``ocl/pooling/pooling_windows.cl``."""
        sizes = {"N_CHANNELS": self.channels}
        for letter, axis in (("Y", self.rows), ("X", self.columns)):
            sizes |= {
                f"S{letter}": axis.size,
                f"OUT_S{letter}": axis.count,
                f"K{letter}": axis.useful_taps,
                f"SLIDE_{letter}": axis.stride,
                f"PAD_{letter}": axis.before,
                f"DILATION_{letter}": axis.dilation,
            }
        return sizes
