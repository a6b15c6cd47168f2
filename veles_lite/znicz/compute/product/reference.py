"""The three passes in NumPy: windows are laid out as rows, a few images at a time, and multiplied."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite.znicz.compute.product.geometry import Geometry

_WINDOW_ELEMENTS = 1 << 19  # Laid out at once; this many stay in cache.


def forward(g: Geometry, images: np.ndarray, weights: np.ndarray) -> np.ndarray:
    filters = weights.reshape(g.groups, g.group_filters, g.depth).transpose(0, 2, 1)
    output = np.empty(g.output_shape, images.dtype)
    for some in _batches(g):
        np.matmul(_windows(g, images, some), filters, out=_by_group(g, output, some))
    return output


def transposed(g: Geometry, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    y, x = g.y, g.x
    taps = weights.reshape(g.groups, g.group_filters, g.taps, g.group_channels).transpose(2, 0, 1, 3)
    padded = np.zeros((g.batch, y.padded, x.padded, g.groups, g.group_channels), outputs.dtype)
    for some in _batches(g):
        for tap, (ky, kx) in enumerate(np.ndindex(y.taps, x.taps)):
            cells = padded[some, ky * y.dilation :: y.stride, kx * x.dilation :: x.stride]
            cells = cells[:, : y.outputs, : x.outputs]
            cells += (_by_group(g, outputs, some) @ taps[tap]).transpose(1, 0, 2).reshape(cells.shape)
    return padded[:, y.before : y.before + y.size, x.before : x.before + x.size].reshape(g.input_shape)


def gradient(g: Geometry, images: np.ndarray, errors: np.ndarray) -> np.ndarray:
    total = np.zeros((g.groups, g.group_filters, g.depth), images.dtype)
    for some in _batches(g):
        total += _by_group(g, errors, some).transpose(0, 2, 1) @ _windows(g, images, some)
    return total.reshape(g.weights_shape)


def _batches(g: Geometry) -> Iterator[slice]:
    count = max(1, max(_WINDOW_ELEMENTS, g.filters * g.depth) * g.batch // (g.pixels * g.taps * g.channels))
    return (slice(first, first + count) for first in range(0, g.batch, count))


def _by_group(g: Geometry, outputs: np.ndarray, some: slice) -> np.ndarray:
    """A view as (groups, pixels, filters)."""
    return outputs.reshape(g.output_shape)[some].reshape(-1, g.groups, g.group_filters).transpose(1, 0, 2)


def _windows(g: Geometry, images: np.ndarray, some: slice) -> np.ndarray:
    """(groups, pixels, depth)"""
    y, x = g.y, g.x
    images = images.reshape(g.batch, y.size, x.size, g.groups, g.group_channels)[some]
    if (y.padded, x.padded) != (y.size, x.size):
        images = np.pad(images, [(0, 0), (y.before, y.after), (x.before, x.after), (0, 0), (0, 0)])
    windows = sliding_window_view(images, (y.span, x.span), axis=(1, 2))  # type: ignore[call-overload, unused-ignore]
    windows = windows[:, :: y.stride, :: x.stride, :, :, :: y.dilation, :: x.dilation]
    return windows.transpose(3, 0, 1, 2, 5, 6, 4).reshape(g.groups, -1, g.depth)
