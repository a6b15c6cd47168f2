"""The shapes of a convolution, and its three passes in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite.error import BadFormatError

__all__ = ["Axis", "Geometry"]

#: NumPy unfolds the windows of a few images at a time (im2col). This many values stay in the cache.
_UNFOLDED_ELEMENTS = 1 << 19


class Axis(NamedTuple):
    """One spatial axis of the images, with the window that slides along it."""

    size: int = 1
    #: The kernel size. A *tap* is one position in the window.
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    #: The padding on either side.
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        """The distance that the dilated window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        """The size of the images with their padding."""
        return self.before + self.size + self.after

    @property
    def outputs(self) -> int:
        """The size of the output along this axis."""
        return (self.padded - self.span) // self.stride + 1

    def same(self) -> Axis:
        """Return the axis padded to give ``ceil(size / stride)`` outputs. Odd padding has more at the end."""
        total = max(0, (math.ceil(self.size / self.stride) - 1) * self.stride + self.span - self.size)
        return self._replace(before=total // 2, after=total - total // 2)

    def with_padding_included(self) -> Axis:
        """Return the axis of images that already contain their padding."""
        return self._replace(size=self.padded, before=0, after=0)


class Geometry(NamedTuple):
    """A convolution of NHWC images with (filters, depth) weights. The default axes give a dense layer."""

    batch: int
    channels: int
    filters: int
    y: Axis = Axis()
    x: Axis = Axis()
    groups: int = 1

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.y.size, self.x.size, self.channels

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.y.outputs, self.x.outputs, self.filters

    @property
    def weights_shape(self) -> tuple[int, int]:
        return self.filters, self.depth

    @property
    def taps(self) -> int:
        """The number of positions in the window."""
        return self.y.taps * self.x.taps

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def depth(self) -> int:
        """The number of weights in one filter."""
        return self.taps * self.group_channels

    @property
    def pixels(self) -> int:
        """The number of output positions in the whole batch."""
        return self.batch * self.y.outputs * self.x.outputs

    @property
    def flops(self) -> int:
        """The floating-point operations of one pass, if it is computed directly and the padding counts."""
        return 2 * self.pixels * self.filters * self.depth

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several channels, and each has exactly one filter of its own."""
        return self.groups == self.channels == self.filters > 1

    def with_padding_included(self) -> Geometry:
        """Return the same convolution for images that already contain their padding."""
        return self._replace(y=self.y.with_padding_included(), x=self.x.with_padding_included())

    def checked(self, layer: object) -> Geometry:
        """Return this geometry, or raise `BadFormatError` about `layer` if it is impossible."""
        y, x = self.y, self.x
        if self.channels % self.groups or self.filters % self.groups:
            raise BadFormatError(
                f"{layer} has {self.groups} groups, which must divide both of its channel counts, "
                f"{self.channels} and {self.filters}."
            )
        if min(y.outputs, x.outputs) < 1:
            raise BadFormatError(
                f"{layer} is too large for its input: the window spans {y.span}x{x.span} (height x width), "
                f"but the input is {y.size}x{x.size}, and {y.padded}x{x.padded} with its padding."
            )
        return self

    def numpy_pass(self, kind: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compute the pass `kind` with NumPy. This is the definition that the kernels are tested against."""
        return _NUMPY_PASSES[kind](self, first, second)


def _forward(g: Geometry, images: np.ndarray, weights: np.ndarray) -> np.ndarray:
    filters = weights.reshape(g.groups, g.group_filters, g.depth).transpose(0, 2, 1)
    output = np.empty(g.output_shape, images.dtype)
    for samples in _batch_slices(g):
        np.matmul(_unfold_windows(g, images, samples), filters, out=_by_group(g, output, samples))
    return output


def _transposed(g: Geometry, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    y, x = g.y, g.x
    taps = weights.reshape(g.groups, g.group_filters, g.taps, g.group_channels).transpose(2, 0, 1, 3)
    padded = np.zeros((g.batch, y.padded, x.padded, g.groups, g.group_channels), outputs.dtype)
    for samples in _batch_slices(g):
        for tap, (ky, kx) in enumerate(np.ndindex(y.taps, x.taps)):
            cells = padded[samples, ky * y.dilation :: y.stride, kx * x.dilation :: x.stride]
            cells = cells[:, : y.outputs, : x.outputs]
            cells += (_by_group(g, outputs, samples) @ taps[tap]).transpose(1, 0, 2).reshape(cells.shape)
    return padded[:, y.before : y.before + y.size, x.before : x.before + x.size].reshape(g.input_shape)


def _gradient(g: Geometry, images: np.ndarray, errors: np.ndarray) -> np.ndarray:
    total = np.zeros((g.groups, g.group_filters, g.depth), images.dtype)
    for samples in _batch_slices(g):
        total += _by_group(g, errors, samples).transpose(0, 2, 1) @ _unfold_windows(g, images, samples)
    return total.reshape(g.weights_shape)


_NUMPY_PASSES = {"forward": _forward, "transposed": _transposed, "gradient": _gradient}


def _batch_slices(g: Geometry) -> Iterator[slice]:
    """Cut the batch into slices whose unfolded windows fit the cache, or are as large as the weights."""
    budget = max(_UNFOLDED_ELEMENTS, g.filters * g.depth)
    unfolded_batch = g.pixels * g.taps * g.channels
    count = max(1, budget * g.batch // unfolded_batch)
    return (slice(first, first + count) for first in range(0, g.batch, count))


def _by_group(g: Geometry, outputs: np.ndarray, samples: slice) -> np.ndarray:
    """Return a view of some samples' outputs as (groups, pixels, filters)."""
    return outputs.reshape(g.output_shape)[samples].reshape(-1, g.groups, g.group_filters).transpose(1, 0, 2)


def _unfold_windows(g: Geometry, images: np.ndarray, samples: slice) -> np.ndarray:
    """Return the windows of some samples' images as (groups, pixels, depth)."""
    y, x = g.y, g.x
    images = images.reshape(g.batch, y.size, x.size, g.groups, g.group_channels)[samples]
    if (y.padded, x.padded) != (y.size, x.size):
        images = np.pad(images, [(0, 0), (y.before, y.after), (x.before, x.after), (0, 0), (0, 0)])
    windows = sliding_window_view(images, (y.span, x.span), axis=(1, 2))  # type: ignore[call-overload, unused-ignore]
    windows = windows[:, :: y.stride, :: x.stride, :, :, :: y.dilation, :: x.dilation]
    # The axes are (batch, y, x, group, channel, ky, kx), and become (group, batch, y, x, ky, kx, channel).
    return windows.transpose(3, 0, 1, 2, 5, 6, 4).reshape(g.groups, -1, g.depth)
