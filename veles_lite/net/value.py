"""What flows between layers, described without holding any of it."""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.error import BadFormatError
from veles_lite.memory import Array

_USUAL_AXES = ("", "N", "NC", "NHW", "NHWC", "NDHWC")
LAYOUTS = (*_USUAL_AXES[1:], "NT", "NTC")


@dataclasses.dataclass(frozen=True)
class Value:
    """The shape, type and axes of a layer's input or output.

    `axes` has a letter for each: N for the batch, D, H and W for space, T for time, and C for channels.
    In a `Net` the batch has the size None.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    axes: str

    @classmethod
    def of(cls, array: Array) -> Value:
        """What an Array holds."""
        is_named = array.axes is not None and len(array.axes) == array.ndim
        return cls(array.shape, array.dtype, str(array.axes) if is_named else _usual_axes(array.ndim))

    @classmethod
    def of_samples(cls, sample_shape: Any, dtype: DTypeLike, layout: str | None = None) -> Value:
        sizes = tuple(sample_shape) if isinstance(sample_shape, Sequence | np.ndarray) else (sample_shape,)
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise BadFormatError(f"A sample's shape is whole numbers above 0, not {sample_shape!r:.80}.")
        usual = _usual_axes(1 + len(sizes))
        if layout not in (None, usual) and (layout not in LAYOUTS or len(layout) != len(usual)):
            fitting = sorted({usual, *(each for each in LAYOUTS if len(each) == len(usual))})
            raise BadFormatError(
                f"Samples of shape {sizes} have the layout {' or '.join(fitting)}, not {layout!r}."
            )
        return cls((None, *map(int, sizes)), np.dtype(dtype), layout or usual)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.shape[1:]

    @property
    def channels(self) -> int:
        """The size of the axis C; 1 if there is none."""
        return self.shape[-1] if self.axes.endswith("C") else 1

    def with_samples(self, shape: Sequence[int], axes: str | None = None) -> Value:
        """As many samples of another `shape`. Without `axes`, those are the usual ones for its rank."""
        return Value((self.shape[0], *shape), self.dtype, axes or _usual_axes(1 + len(shape)))

    def channels_last(self, shape: Sequence[int]) -> Value:
        """As many samples of another `shape`, whose last axis is the channels. So two axes are a sequence."""
        return self.with_samples(shape, "NTC" if len(shape) == 2 else None)

    def with_batch(self, size: int | None) -> Value:
        return Value((size, *self.sample_shape), self.dtype, self.axes)

    def shape_within(self, axes: str) -> tuple[int, ...]:
        """The shape with 1 for those of `axes` that this value lacks."""
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return tuple(sizes.get(axis, 1) for axis in axes)

    def as_images(self, layer: object) -> tuple[int, ...]:
        """``(batch, height, width, channels)``."""
        if self.axes not in ("NHW", "NHWC"):
            raise BadFormatError(f"{layer} needs images as (batch, height, width, channels), not {self}.")
        return self.shape_within("NHWC")

    def __str__(self) -> str:
        shape = str(self.shape).replace("None", "N")
        return shape if self.axes == _usual_axes(len(self.shape)) else f"{shape} as {self.axes}"


def _usual_axes(rank: int) -> str:
    return _USUAL_AXES[rank] if rank < len(_USUAL_AXES) else f"N{string.ascii_lowercase[: rank - 2]}C"
