"""What forward and gradient pooling units share: the geometry, and launching kernels over it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.distributable import TriviallyDistributable
from veles_lite.error import BadFormatError, ConfigError, UnknownKeywordError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.value import Value
from veles_lite.znicz.compute.windows.windows import Axis, Windows
from veles_lite.znicz.forward_base import whole_numbers

#: Both passes are in one program, so that a layer costs one build.
BOTH_PASSES = ("pooling", "gradient_descent_pooling")


class PoolingBase(TriviallyDistributable, AcceleratedUnit):
    """A unit with pooling windows over `input`. Its sizes can be read once it is initialized."""

    POOL_ATTRS: ClassVar[tuple[str, ...]] = ("kx", "ky", "sliding", "padding", "dilation", "ceil_mode")

    input: Array
    kx: int
    ky: int
    sliding: Any
    padding: Any
    dilation: Any
    ceil_mode: bool | None

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.windows_: Windows = None  # type: ignore[assignment]

    @property
    def sx(self) -> int:
        return self.windows_.columns.size

    @property
    def sy(self) -> int:
        return self.windows_.rows.size

    @property
    def n_channels(self) -> int:
        return self.windows_.channels

    @property
    def out_sx(self) -> int:
        return self.windows_.columns.count

    @property
    def out_sy(self) -> int:
        return self.windows_.rows.count

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape with one element for each window."""
        return self.windows_.output_shape

    @property
    def output_size(self) -> int:
        return math.prod(self.output_shape)

    def _normalise_geometry(self) -> tuple[Any, ...]:
        """`kx`, `ky`, `sliding`, `padding` and `dilation`, checked and spelt out."""
        (kx,), (ky,) = whole_numbers(self, "kx", self.kx, 1, 1), whole_numbers(self, "ky", self.ky, 1, 1)
        return (
            kx,
            ky,
            (kx, ky) if self.sliding is None else whole_numbers(self, "sliding", self.sliding, 2, 1),
            whole_numbers(self, "padding", self.padding, 4, 0),
            whole_numbers(self, "dilation", self.dilation, 2, 1),
        )

    def _rounds_up(self, padding: Sequence[int]) -> bool:
        return not any(padding) if self.ceil_mode is None else bool(self.ceil_mode)

    def _lay_windows(self, images: Value) -> Windows:
        batch, height, width, channels = images.as_images(self)
        kx, ky, sliding, padding, dilation = self._normalise_geometry()
        left, top, right, bottom = padding
        round_up = self._rounds_up(padding)
        rows = Axis(height, ky, sliding[1], top, bottom, dilation[1], round_up)
        columns = Axis(width, kx, sliding[0], left, right, dilation[0], round_up)
        windows = Windows(batch, rows, columns, channels)
        windows.verify(self)
        return windows


def window_kernel(
    unit: AcceleratedUnit,
    windows: Windows,
    name: str,
    *,
    over_input: bool,
    sources: Sequence[str] = BOTH_PASSES,
    magnitude: bool = False,
    offsets: bool = True,
) -> Kernel:
    """The kernel `name`, spread over the windows, or over the input's elements if it gathers."""
    elements, dtype = math.prod(windows.input_shape), unit.input.dtype  # type: ignore[attr-defined]
    device = unit.device
    width = device.lanes(dtype, windows.channels)
    wide = sources is BOTH_PASSES and device.uses_avx512
    unit.build_program(
        {
            "WIDTH": width,
            "USE_AVX512": wide,
            "ADAPTIVE": windows.is_adaptive,
        },
        sources=sources,
        sizes=windows.kernel_sizes() | {"ABS_VALUES": int(magnitude), "KEEP_OFFSETS": int(offsets)},
        elements=elements,
    )
    shape = windows.input_shape if over_input else windows.output_shape
    items = math.prod(shape) // width if device.profile == "gpu" else math.prod(shape[:2])
    return unit.get_kernel(name).spread(items, -(-elements // items))


def average_divisors(unit: Any) -> np.ndarray:
    """What the sum of each window is divided by, as (rows, columns, 1)."""
    counts, override = unit.windows_.cell_counts(bool(unit.count_include_pad)), unit.divisor_override
    if override is None:
        return counts.astype(unit.input.dtype)
    if not isinstance(override, int | np.integer) or override == 0:
        raise BadFormatError(f"'divisor_override' of {unit} must be a whole number but 0, not {override!r}.")
    return np.full(counts.shape, override, unit.input.dtype)


def refuse_keywords(unit: object, given: Collection[str], names: Collection[str], reason: str) -> None:
    """For a layer that has no use for some keywords of its base."""
    for name in names:
        if name in given:
            raise UnknownKeywordError(f"{type(unit).__name__} takes no keyword {name!r}: {reason}.")


def refuse_dropped_offsets(unit: AcceleratedUnit, name: str) -> None:
    """Say so if the offsets that `unit` waits for are linked from a unit that will never make them."""
    link = unit.data_links.get(name)
    if link is not None and not getattr(link.source, "keep_offsets", True):
        raise ConfigError(f"{unit} needs the offsets of {link.source}, which has keep_offsets=False.")


def require_offsets(unit: AcceleratedUnit, name: str, shape: tuple[int, ...]) -> None:
    """Refuse anything but an int32 Array with an element for each one of `shape`."""
    offsets = getattr(unit, name)
    if not isinstance(offsets, Array) or offsets.dtype != np.int32:
        found = offsets.dtype if isinstance(offsets, Array) else type(offsets).__name__
        raise BadFormatError(f"{name!r} of {unit} must be an Array of int32, not {found}.")
    if offsets.size != math.prod(shape):
        raise BadFormatError(
            f"{name!r} of {unit} has the shape {offsets.shape}, where the layer needs {shape}."
        )


def overwritten(array: Array, shape: tuple[int, ...]) -> np.ndarray:
    """A writable view of an Array whose every element the caller is about to set."""
    array.map_invalidate()
    return array.mem.reshape(shape)
