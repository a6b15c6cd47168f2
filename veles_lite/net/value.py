"""`Value` describes a tensor that flows between layers: its shape, type and axes, but not its data.

It is like a tensor on PyTorch's "meta" device. A layer's ``shapes_for`` gets a Value for each input and
returns one for its output, so a net knows all its shapes before anything is allocated.
"""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.support.dtypes import INTEGER_TYPES, integers_like, precision_of

#: The default axes, indexed by the number of axes. Three axes are a batch of grey images.
_DEFAULT_AXES = ("", "N", "NC", "NHW", "NHWC", "NDHWC")
#: The axes that a user may name: the defaults, sequences of tokens (NT), and sequences of vectors (NTC).
LAYOUTS = (*_DEFAULT_AXES[1:], "NT", "NTC")


@dataclasses.dataclass(frozen=True)
class Value:
    """The shape, type and axes of a layer's input or output.

    `axes` has a letter for each axis: N for the batch, D, H and W for space, T for time, and C for channels.
    In a `Net`, the size of the batch is None, as in ``Value((None, 32, 32, 3), float32, "NHWC")``.
    Tokens are int32 in a float32 net, and int64 in a float64 net.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    axes: str

    @classmethod
    def of(cls, array: Array) -> Value:
        """Describe the contents of an Array."""
        is_named = array.axes is not None and len(array.axes) == array.ndim
        return cls(array.shape, array.dtype, str(array.axes) if is_named else _default_axes(array.ndim))

    @classmethod
    def of_samples(cls, sample_shape: Any, dtype: DTypeLike, layout: str | None = None) -> Value:
        """Describe a batch of any size. A user gives `sample_shape` and `layout`, so both are checked."""
        sizes = tuple(sample_shape) if isinstance(sample_shape, Sequence | np.ndarray) else (sample_shape,)
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise BadFormatError(f"A sample's shape is whole numbers above 0, not {sample_shape!r:.80}.")
        rank = 1 + len(sizes)
        default = _default_axes(rank)
        allowed = sorted({default, *(axes for axes in LAYOUTS if len(axes) == rank)})
        if layout is not None and layout not in allowed:
            raise BadFormatError(
                f"Samples of shape {sizes} have the layout {' or '.join(allowed)}, not {layout!r}."
            )
        return cls((None, *map(int, sizes)), np.dtype(dtype), layout or default)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape without the batch axis."""
        return self.shape[1:]

    @property
    def channels(self) -> int:
        """The size of the channel axis, or 1 if there is none."""
        return self.shape[-1] if self.axes.endswith("C") else 1

    @property
    def is_integer(self) -> bool:
        """Whether the value holds tokens or indices, which have no gradient."""
        return self.dtype in INTEGER_TYPES

    @property
    def precision(self) -> np.dtype:
        """The floating-point type of the net that the value belongs to."""
        return precision_of(self.dtype)

    def as_integers(self) -> Value:
        """Return the value with an integer type of the same size: int32 for float32, and so on."""
        return Value(self.shape, integers_like(self.dtype), self.axes)

    def as_floats(self, dtype: DTypeLike | None = None) -> Value:
        """Return the value with the floating-point type `dtype`, by default its `precision`."""
        return Value(self.shape, self.precision if dtype is None else np.dtype(dtype), self.axes)

    def with_samples(self, shape: Sequence[int], axes: str | None = None) -> Value:
        """Return the value with `shape` as a sample's shape, and with `axes` or else the default axes."""
        return Value((self.shape[0], *shape), self.dtype, axes or _default_axes(1 + len(shape)))

    def channels_last(self, shape: Sequence[int]) -> Value:
        """Like `with_samples`, but a `shape` of two sizes means (steps, channels), and not a grey image."""
        return self.with_samples(shape, "NTC" if len(shape) == 2 else None)

    def with_batch(self, size: int | None) -> Value:
        """Return the value with another batch size."""
        return Value((size, *self.sample_shape), self.dtype, self.axes)

    def sizes_along(self, axes: str) -> tuple[int, ...]:
        """Return the size of each of `axes`, with 1 for an axis that the value lacks."""
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return tuple(sizes.get(axis, 1) for axis in axes)

    # Layers check their inputs with the methods below, which raise BadFormatError if a value does not suit.
    # The argument `layer` serves only to name the layer in that message.

    def image_shape(self, layer: object) -> tuple[int, ...]:
        """Return ``(batch, height, width, channels)``. Images of three axes have one channel."""
        if self.axes not in ("NHW", "NHWC"):
            raise BadFormatError(f"{layer} needs images as (batch, height, width, channels), not {self}.")
        return self.sizes_along("NHWC")

    def sequence_shape(self, layer: object) -> tuple[int, int, int]:
        """Return ``(batch, steps, channels)``. Any three axes will do, and NT gets one channel."""
        if len(self.shape) != 3 and self.axes != "NT":
            hint = ' A loader gives those with layout="NTC".' if self.axes == "NHWC" else ""
            raise BadFormatError(f"{layer} needs sequences as (batch, steps, channels), not {self}.{hint}")
        batch, steps, channels = (*self.shape, 1)[:3]
        return batch, steps, channels

    def sample_axis(self, layer: object, axis: int) -> int:
        """Return `axis`, which may be negative, as a positive index. It must not be the batch axis."""
        rank = len(self.shape)
        if not -rank <= axis < rank:
            raise BadFormatError(f"{layer} has no axis {axis} in its input {self}.")
        if axis % rank == 0:
            raise BadFormatError(f"{layer} cannot work along the axis {axis} of {self}, which is the batch.")
        return axis % rank

    def __str__(self) -> str:
        shape = str(self.shape).replace("None", "N")
        return shape if self.axes == _default_axes(len(self.shape)) else f"{shape} as {self.axes}"


def _default_axes(rank: int) -> str:
    if rank < len(_DEFAULT_AXES):
        return _DEFAULT_AXES[rank]
    # The middle axes of a higher rank have no meaning, so they get arbitrary letters, as in "NabcdC".
    return f"N{string.ascii_lowercase[: rank - 2]}C"
