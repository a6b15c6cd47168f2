"""Where pooling windows lie on an image, and the launching of kernels over them.

A cell is a pixel of the input. A tap is a position in the window, such as its top left corner.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div

#: The limit on coordinates, spans and strides, so that kernels can add a few of them in 32-bit integers.
_LONGEST = 2**29
#: The files of the forward and the backward pass. They go into one program, so that a layer costs one build.
_BOTH_PASSES = ("pooling", "gradient_descent_pooling")


@dataclass(frozen=True)
class Axis:
    """The windows along one axis of `size` cells, which has the padding `before` and `after`."""

    size: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int
    #: Whether a last window may stick out past the padding, as with PyTorch's ``ceil_mode``.
    round_up: bool

    @staticmethod
    def side_by_side(size: int, count: int) -> Axis:
        """Return `count` equal windows that cover an axis of `size` cells exactly."""
        kernel = size // count
        return Axis(size, kernel, stride=kernel, before=0, after=0, dilation=1, round_up=False)

    @property
    def span(self) -> int:
        """The distance that a window covers, with the gaps of its dilation."""
        return (self.kernel - 1) * self.dilation + 1

    @cached_property
    def count(self) -> int:
        """The number of windows."""
        slack = self.before + self.size + self.after - self.span
        if not self.round_up:
            return slack // self.stride + 1
        count = ceil_div(slack, self.stride) + 1
        starts_beyond_the_image = (count - 1) * self.stride >= self.before + self.size
        return count - 1 if starts_beyond_the_image else count

    @cached_property
    def starts(self) -> np.ndarray:
        """Each window's first coordinate, negative in the padding."""
        return np.arange(self.count) * self.stride - self.before

    @cached_property
    def first_taps(self) -> np.ndarray:
        """For each window, the first of its taps that does not lie before the image."""
        return self._taps_before_image(self.starts)

    @property
    def useful_taps(self) -> int:
        """The number of taps, without those at the end that miss the image in every window."""
        return min(self.kernel, (self.before + self.size - 1) // self.dilation + 1)

    def cell_counts(self, with_padding: bool) -> np.ndarray:
        """Return how many taps of each window lie on the image, or `with_padding` on the padded image."""
        return self.cells_from(self.starts, with_padding)

    def cells_from(self, starts: np.ndarray, with_padding: bool) -> np.ndarray:
        """Return the `cell_counts` of windows that begin at `starts`."""
        end = self.size + self.after if with_padding else self.size
        until_end = np.minimum(self.kernel, ceil_div(end - starts, self.dilation))
        return until_end if with_padding else until_end - self._taps_before_image(starts)

    def _taps_before_image(self, starts: np.ndarray) -> np.ndarray:
        return np.maximum(0, ceil_div(-starts, self.dilation))

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each tap, the windows in which it lies on the image, and its coordinates there."""
        for tap in range(int(self.first_taps[-1]), self.useful_taps):
            shift = tap * self.dilation - self.before
            first = max(0, ceil_div(-shift, self.stride))
            last = min(self.count - 1, (self.size - 1 - shift) // self.stride)
            if first <= last:
                cells = slice(first * self.stride + shift, last * self.stride + shift + 1, self.stride)
                yield tap, slice(first, last + 1), cells

    def fault(self) -> str | None:
        """Return the reason why these windows are impossible, or None."""
        if max(self.before + self.size + self.after, self.span, self.stride, self.dilation) > _LONGEST:
            return f"sizes are limited to {_LONGEST:,}"
        if self.count < 1:
            return "the window is larger than the padded input"
        # A window other than the first or the last can miss the image only if its dilation skips it.
        ends_miss = self.before >= self.span or (self.count - 1) * self.stride >= self.before + self.size
        if ends_miss or (self.dilation > self.size and self.cell_counts(with_padding=False).min() < 1):
            return "a window would hold only padding"
        return None


class AdaptiveAxis(Axis):
    """The `count` windows of adaptive pooling. Window i has each cell that the i-th equal part touches."""

    def __init__(self, size: int, count: int) -> None:
        longest_window = ceil_div(size + count - math.gcd(size, count), count)
        stride = max(1, size // count)
        super().__init__(size, longest_window, stride, before=0, after=0, dilation=1, round_up=False)
        vars(self)["count"] = count  # This fills the cached property, past the frozen dataclass's guard.

    @cached_property
    def starts(self) -> np.ndarray:
        return np.arange(self.count) * self.size // self.count

    def cell_counts(self, with_padding: bool) -> np.ndarray:
        ends = ceil_div(np.arange(1, self.count + 1) * self.size, self.count)
        return ends - self.starts

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        repeats = math.gcd(self.size, self.count)  # The pattern of windows repeats this often.
        period, lengths = self.count // repeats, self.cell_counts(with_padding=False)
        for tap in range(self.kernel):
            for first in np.flatnonzero(lengths[:period] > tap):
                cells = slice(self.starts[first] + tap, None, self.size // repeats)
                yield tap, slice(first, None, period), cells

    def fault(self) -> str | None:
        if self.size * self.count > _LONGEST:
            return f"the input's size times the output's is limited to {_LONGEST:,}"
        return None


class Tap(NamedTuple):
    """One position in the window. For the results ``output[windows]``, it lies at ``input[cells]``."""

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

    def verified(self, unit: object) -> Windows:
        """Return the windows, or raise `BadFormatError` if there are none or one holds only padding."""
        for name, axis in (("height", self.rows), ("width", self.columns)):
            if fault := axis.fault():
                raise BadFormatError(
                    f"{unit} cannot pool {self.rows.size}x{self.columns.size} images: {fault}. Along the "
                    f"{name}, the input is {axis.size}, the window {axis.kernel}, the stride {axis.stride}, "
                    f"the padding {axis.before} and {axis.after}, and the dilation {axis.dilation}."
                )
        return self

    @cached_property
    def taps(self) -> list[Tap]:
        """The taps of the window, in row-major order."""
        every, columns = slice(None), list(self.columns.taps())
        return [
            Tap(ky * self.columns.useful_taps + kx, (every, out_y, out_x), (every, y, x))
            for ky, out_y, y in self.rows.taps()
            for kx, out_x, x in columns
        ]

    def cell_counts(self, with_padding: bool = False) -> np.ndarray:
        """Return the number of cells in each window, as (rows, columns, 1)."""
        counts = np.outer(self.rows.cell_counts(with_padding), self.columns.cell_counts(with_padding))
        return counts[..., None]

    def first_taps(self) -> np.ndarray:
        """Return for each output the number of its first tap on the image, in the smallest type that fits."""
        width = self.columns.useful_taps
        numbers = np.empty(self.output_shape, np.min_scalar_type(self.rows.useful_taps * width))
        numbers[...] = np.add.outer(self.rows.first_taps * width, self.columns.first_taps)[..., None]
        return numbers

    def offsets(self, numbers: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Turn the number of a tap in each window into that cell's index in the flat input."""
        steps, corners = self._offset_tables
        return np.add(steps.take(numbers), corners, out=out)

    @cached_property
    def _offset_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Each tap's offset from its window's corner, and each corner's offset in the flat input.

        In the padding, either may overflow int32. Their sum for a real cell is right all the same.
        """

        def flat(y: np.ndarray, x: np.ndarray) -> np.ndarray:
            return (np.add.outer(y * self.columns.size, x) * self.channels).astype(np.int32)

        rows, columns = self.rows, self.columns
        steps = flat(*(np.arange(axis.useful_taps) * axis.dilation for axis in (rows, columns)))
        tops = np.add.outer(np.arange(self.batch) * rows.size, rows.starts)
        return steps.ravel(), flat(tops, columns.starts)[..., None] + np.arange(self.channels, dtype=np.int32)

    def kernel_sizes(self) -> dict[str, int]:
        """Return the geometry under the names of ``pooling_windows.cl``."""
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


def window_kernel(
    unit: AcceleratedUnit,
    windows: Windows,
    name: str,
    *,
    over_input: bool,
    sources: Sequence[str] = _BOTH_PASSES,
    magnitude: bool = False,
    offsets: bool = True,
) -> Kernel:
    """Build the pooling kernel `name`, set to run over the output's elements, or the input's if `over_input`.

    With `magnitude`, cells compete by their absolute values. With `offsets`, the winners' indices are kept.
    """
    elements, dtype = math.prod(windows.input_shape), unit.input.dtype  # type: ignore[attr-defined]
    device = unit.device
    width = device.lanes(dtype, windows.channels)
    # Only the default sources have the HOT functions that AVX-512 needs; see ``vector.cl``.
    uses_avx512 = sources is _BOTH_PASSES and device.uses_avx512
    unit.build_program(
        {"WIDTH": width, "USE_AVX512": uses_avx512, "ADAPTIVE": windows.is_adaptive},
        sources=sources,
        sizes=windows.kernel_sizes() | {"ABS_VALUES": int(magnitude), "KEEP_OFFSETS": int(offsets)},
        elements=elements,
    )
    shape = windows.input_shape if over_input else windows.output_shape
    items = math.prod(shape) // width if device.profile == "gpu" else math.prod(shape[:2])
    return unit.get_kernel(name).spread(items, ceil_div(elements, items))


def average_divisors(unit: Any) -> np.ndarray:
    """Return the number by which an averaging unit divides each window's sum, as (rows, columns, 1)."""
    counts = unit.windows_.cell_counts(unit.count_include_pad)
    override = unit.checked_setting("divisor_override")
    return np.full(counts.shape, counts if override is None else override, unit.input.dtype)


def refuse_dropped_offsets(unit: AcceleratedUnit, name: str) -> None:
    """Raise `ConfigError` if the attribute `name` is linked to a pooling layer that keeps no offsets."""
    link = unit.data_links.get(name)
    if link is not None and not getattr(link.source, "keep_offsets", True):
        raise ConfigError(f"{unit} needs the offsets of {link.source}, which has keep_offsets=False.")


def require_offsets(unit: AcceleratedUnit, name: str, shape: tuple[int, ...]) -> None:
    """Raise `BadFormatError` unless the unit's attribute `name` is an int32 Array of the size of `shape`."""
    offsets = getattr(unit, name)
    if not isinstance(offsets, Array) or offsets.dtype != np.int32:
        found = offsets.dtype if isinstance(offsets, Array) else type(offsets).__name__
        raise BadFormatError(f"{name!r} of {unit} must be an Array of int32, not {found}.")
    if offsets.size != math.prod(shape):
        raise BadFormatError(
            f"{name!r} of {unit} has the shape {offsets.shape}, where the layer needs {shape}."
        )


def view_for_overwriting(array: Array, shape: tuple[int, ...]) -> np.ndarray:
    """Return a writable view of an Array that the caller is about to overwrite in full."""
    array.map_invalidate()
    return array.mem.reshape(shape)
