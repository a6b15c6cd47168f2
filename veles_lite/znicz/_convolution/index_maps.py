"""Each pass of a convolution as an index map onto the product of ``ocl/product_job.cl``.

Pixels fall into classes by the taps that reach real cells from them: the interior, the edges, the corners
and, in a strided transposed pass, the phases. Each class sums over its own taps alone.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.znicz._convolution.geometry import Axis, Geometry


class Block(NamedTuple):
    """A part of C: some rows of the table, each summing over the same runs of steps."""

    rows: range
    steps: list[range]
    a_base: int = 0
    b_base: int = 0
    c_base: int = 0
    group: int = 0


class IndexMap:
    """The tables of a product with `columns` columns. Rows are (A, C) offsets, and steps (A, B) offsets."""

    def __init__(self, columns: int, sums_over_pixels: bool = False) -> None:
        self.columns = columns
        #: True for a gradient: all blocks draw on one long table of steps.
        self.sums_over_pixels = sums_over_pixels
        #: Whether the rows of A lie side by side in memory, and not its steps.
        self.has_adjacent_rows = sums_over_pixels
        self.rows, self.steps = _Table(), _Table()
        self.blocks: list[Block] = []
        #: How often all blocks are taken, each time further on in A, B and C by these distances.
        self.repeats, self.distances = 1, (0, 0, 0)


class _Table:
    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self.length = 0

    def add(self, first: np.ndarray, second: np.ndarray) -> range:
        self._parts.append(np.stack([first.ravel(), second.ravel()], axis=1).astype(np.int32))
        self.length += first.size
        return range(self.length - first.size, self.length)

    def array(self) -> np.ndarray:
        # The spare entry is there because OpenCL has no empty buffers.
        return np.concatenate([*self._parts, np.zeros((1, 2), np.int32)])


class _Class(NamedTuple):
    """Along one axis: for each of `taps`, each of `places` reads the cell at its anchor plus that reach."""

    places: np.ndarray
    anchors: np.ndarray
    taps: np.ndarray
    reaches: np.ndarray


def forward(g: Geometry, panel: int) -> IndexMap:
    """A is the images, B the filters packed as (depth, `panel`), and C the output."""
    product = IndexMap(g.group_filters)
    for y, x, image_pixels, output_pixels in _pixel_classes(g, is_transposed=False):
        reaches, taps = _window(g, y, x, g.x.size)
        channels = np.arange(g.group_channels)
        rows = product.rows.add(image_pixels * g.channels, output_pixels * g.filters)
        steps = product.steps.add(
            reaches * g.channels + channels, (taps * g.group_channels + channels) * panel
        )
        product.blocks += [
            Block(rows, [steps], a_base=i * g.group_channels, c_base=i * g.group_filters, group=i)
            for i in range(g.groups)
        ]
    return product


def transposed(g: Geometry) -> IndexMap:
    """A is the outputs, B the weights as they lie, and C the images."""
    product = IndexMap(g.group_channels)
    for y, x, output_pixels, image_pixels in _pixel_classes(g, is_transposed=True):
        reaches, taps = _window(g, y, x, g.x.outputs)
        filters = np.arange(g.group_filters)
        rows = product.rows.add(output_pixels * g.filters, image_pixels * g.channels)
        steps = product.steps.add(reaches * g.filters + filters, taps * g.group_channels + filters * g.depth)
        product.blocks += [
            Block(rows, [steps], i * g.group_filters, i * g.group_filters * g.depth, i * g.group_channels, i)
            for i in range(g.groups)
        ]
    return product


def gradient_run(g: Geometry) -> int:
    """How many taps of a filter row `gradient` takes as one run of columns."""
    return g.x.taps if g.groups == g.x.dilation == 1 and g.x.padded == g.x.size else 1


def gradient(g: Geometry) -> IndexMap:
    """A is the errors, B the images, and C the weights' gradient. Columns are input channels."""
    run = gradient_run(g)
    product = IndexMap(run * g.group_channels, sums_over_pixels=True)
    filters = np.arange(g.group_filters)
    rows = product.rows.add(filters, filters * g.depth)
    pixels_of_tap: dict[tuple[int, int], list[range]] = defaultdict(list)
    for y, x, image_pixels, output_pixels in _pixel_classes(g, is_transposed=False):
        steps = product.steps.add(output_pixels * g.filters, image_pixels * g.channels)
        for tap in itertools.product(y.taps.tolist(), x.taps.tolist()):
            _extend(pixels_of_tap[tap], steps)
    for i, ky, kx in itertools.product(range(g.groups), range(g.y.taps), range(0, g.x.taps, run)):
        reach = ky * g.y.dilation * g.x.size + kx * g.x.dilation
        b_base = reach * g.channels + i * g.group_channels
        c_base = i * g.group_filters * g.depth + (ky * g.x.taps + kx) * g.group_channels
        product.blocks.append(Block(rows, pixels_of_tap[ky, kx], i * g.group_filters, b_base, c_base))
    return product


def thin_gradient(g: Geometry) -> IndexMap:
    """For images with too few channels to fill a vector, and no padding. Columns are filters.

    A is the images, B the errors, and C the transpose of the weights' gradient.
    """
    product = IndexMap(g.group_filters, sums_over_pixels=True)
    ((y, x, image_pixels, output_pixels),) = _pixel_classes(g, is_transposed=False)
    reaches, taps = _window(g, y, x, g.x.size)
    channels = np.arange(g.group_channels)
    rows = product.rows.add(reaches * g.channels + channels, (taps * g.group_channels + channels) * g.filters)
    steps = product.steps.add(image_pixels * g.channels, output_pixels * g.filters)
    product.blocks += [
        Block(rows, [steps], i * g.group_channels, i * g.group_filters, i * g.group_filters)
        for i in range(g.groups)
    ]
    return product


def _extend(runs: list[range], more: range) -> None:
    if runs and runs[-1].stop == more.start:
        runs[-1] = range(runs[-1].start, more.stop)
    else:
        runs.append(more)


def _classes(axis: Axis, is_transposed: bool) -> list[_Class]:
    reaches = np.arange(axis.taps) * axis.dilation
    if is_transposed:
        distances = np.arange(axis.size)[:, None] + axis.before - reaches
        cells = distances // axis.stride
        real = (distances % axis.stride == 0) & (cells >= 0) & (cells < axis.outputs)
    else:
        cells = np.arange(axis.outputs)[:, None] * axis.stride - axis.before + reaches
        real = (cells >= 0) & (cells < axis.size)
    members: dict[bytes, list[int]] = defaultdict(list)
    for place, pattern in enumerate(real):
        members[pattern.tobytes()].append(place)
    classes = []
    for places in map(np.array, members.values()):
        taps = np.flatnonzero(real[places[0]])
        classes.append(_Class(places, cells[places, 0], taps, cells[places[0], taps] - cells[places[0], 0]))
    return classes


def _pixel_classes(
    g: Geometry, is_transposed: bool
) -> Iterator[tuple[_Class, _Class, np.ndarray, np.ndarray]]:
    """Each pair of classes, with its pixels' numbers in the array that is read and in the one written."""
    shapes = [g.input_shape[1:3], g.output_shape[1:3]]
    read, written = reversed(shapes) if is_transposed else shapes
    images = np.arange(g.batch)[:, None, None]

    def numbers(shape: tuple[int, ...], ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        return (images * shape[0] + ys[:, None]) * shape[1] + xs

    for y, x in itertools.product(_classes(g.y, is_transposed), _classes(g.x, is_transposed)):
        yield y, x, numbers(read, y.anchors, x.anchors), numbers(written, y.places, x.places)


def _window(g: Geometry, y: _Class, x: _Class, line: int) -> tuple[np.ndarray, np.ndarray]:
    """Two columns: how many pixels from the anchor each real tap reads, and that tap's number."""
    reaches, taps = y.reaches[:, None] * line + x.reaches, y.taps[:, None] * g.x.taps + x.taps
    return reaches.reshape(-1, 1), taps.reshape(-1, 1)
