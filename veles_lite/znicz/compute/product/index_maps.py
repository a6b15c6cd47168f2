"""Each pass of a convolution as an index map onto the product of ``ocl/product/product_job.cl``.

Pixels fall into classes by the taps that reach real cells from them: the interior, the edges, the corners
and, in a strided transposed pass, the phases. Each class sums over the steps of its own taps alone.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.znicz.compute.product.geometry import Axis, Geometry

#: So that a register block, of 8 rows at most, may run past the end of its rows.
_SPARE_ROWS = 7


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
        #: Whether the rows of A lie nearer to each other in memory than its steps.
        self.has_adjacent_rows = sums_over_pixels
        #: How far apart the columns of B lie. Unless that is 1, its steps lie side by side.
        self.column_stride = 1
        self.rows, self.steps = _Table(_SPARE_ROWS), _Table()
        self.blocks: list[Block] = []
        #: How often all blocks are taken, each time further on in A, B and C by these distances.
        self.repeats, self.distances = 1, (0, 0, 0)

    def parts(self, count: int) -> list[range]:
        """The steps of each of `count` partial sums."""
        cuts = (self.steps.length * index // count for index in range(count + 1))
        return list(itertools.starmap(range, itertools.pairwise(cuts)))


def within(runs: Iterable[range], bounds: range) -> list[range]:
    return [cut for run in runs if (cut := range(max(run.start, bounds.start), min(run.stop, bounds.stop)))]


def joined(runs: Iterable[range]) -> list[range]:
    """The same steps in order, and in as few runs as can be."""
    result: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if result and run.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, run.stop))
        else:
            result.append(run)
    return result


class _Table:
    """Pairs of offsets. The last of each part is repeated `spare` times."""

    def __init__(self, spare: int = 0) -> None:
        self._parts: list[np.ndarray] = []
        self.length, self._spare = 0, spare

    def add(self, first: np.ndarray, second: np.ndarray) -> range:
        pairs, start = np.stack([first.ravel(), second.ravel()], axis=1).astype(np.int32), self.length
        self._parts += [pairs, pairs[-1:].repeat(self._spare, axis=0)]
        self.length += first.size + self._spare
        return range(start, start + first.size)

    def adjacent(self) -> int:
        """How many of the first entries lie side by side in A."""
        return int(np.argmax(np.append(np.diff(self.array()[:-1, 0]), 0) != 1)) + 1

    def array(self) -> np.ndarray:
        # The spare entry is there because OpenCL has no empty buffers.
        return np.concatenate([*self._parts, np.zeros((1, 2), np.int32)])


class _Class(NamedTuple):
    """Along one axis: each of `places` reads the cells at its anchor plus the reaches of `taps`."""

    places: np.ndarray
    anchors: np.ndarray
    taps: np.ndarray


def forward(g: Geometry) -> IndexMap:
    """A is the images, B the weights as they lie, and C the output."""
    product = IndexMap(g.group_filters)
    product.column_stride = g.depth
    product.steps.add(_window(g, False) * g.channels + np.arange(g.group_channels), np.arange(g.depth))
    for y, x, image_pixels, output_pixels in _pixel_classes(g, is_transposed=False):
        rows = product.rows.add(image_pixels * g.channels, output_pixels * g.filters)
        steps = _steps_of_taps(g, y, x, g.group_channels)
        product.blocks += [
            Block(rows, steps, i * g.group_channels, i * g.group_filters * g.depth, i * g.group_filters, i)
            for i in range(g.groups)
        ]
    return product


def transposed(g: Geometry) -> IndexMap:
    """A is the outputs, B the weights as they lie, and C the images."""
    product = IndexMap(g.group_channels)
    filters, taps = np.arange(g.group_filters), np.arange(g.taps)[:, None]
    product.steps.add(_window(g, True) * g.filters + filters, taps * g.group_channels + filters * g.depth)
    for y, x, output_pixels, image_pixels in _pixel_classes(g, is_transposed=True):
        rows = product.rows.add(output_pixels * g.filters, image_pixels * g.channels)
        steps = _steps_of_taps(g, y, x, g.group_filters)
        product.blocks += [
            Block(rows, steps, i * g.group_filters, i * g.group_filters * g.depth, i * g.group_channels, i)
            for i in range(g.groups)
        ]
    return product


def class_sizes(g: Geometry, is_transposed: bool) -> list[tuple[int, int]]:
    """The pixels and the taps of each class."""
    pairs = itertools.product(_classes(g.y, is_transposed), _classes(g.x, is_transposed))
    return [(g.batch * len(y.places) * len(x.places), len(y.taps) * len(x.taps)) for y, x in pairs]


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
            pixels_of_tap[tap].append(steps)
    for i, ky, kx in itertools.product(range(g.groups), range(g.y.taps), range(0, g.x.taps, run)):
        reach = ky * g.y.dilation * g.x.size + kx * g.x.dilation
        b_base = reach * g.channels + i * g.group_channels
        c_base = i * g.group_filters * g.depth + (ky * g.x.taps + kx) * g.group_channels
        product.blocks.append(Block(rows, joined(pixels_of_tap[ky, kx]), i * g.group_filters, b_base, c_base))
    return product


def thin_gradient(g: Geometry) -> IndexMap:
    """For images with too few channels to fill a vector, and no padding. Columns are filters.

    A is the images, B the errors, and C the transpose of the weights' gradient.
    """
    product = IndexMap(g.group_filters, sums_over_pixels=True)
    ((_, _, image_pixels, output_pixels),) = _pixel_classes(g, is_transposed=False)
    cells = _window(g, False) * g.channels + np.arange(g.group_channels)
    rows = product.rows.add(cells, np.arange(g.depth) * g.filters)
    steps = product.steps.add(image_pixels * g.channels, output_pixels * g.filters)
    product.blocks += [
        Block(rows, [steps], i * g.group_channels, i * g.group_filters, i * g.group_filters)
        for i in range(g.groups)
    ]
    return product


def _reaches(axis: Axis, is_transposed: bool) -> np.ndarray:
    """How far from a place's anchor each tap reads."""
    reaches = np.arange(axis.taps) * axis.dilation
    return -(reaches // axis.stride) if is_transposed else reaches


def _classes(axis: Axis, is_transposed: bool) -> list[_Class]:
    if is_transposed:
        anchors, phases = np.divmod(np.arange(axis.size) + axis.before, axis.stride)
        is_met = phases[:, None] == _reaches(axis, False) % axis.stride
    else:
        anchors, is_met = np.arange(axis.outputs) * axis.stride - axis.before, np.array(True)
    cells = anchors[:, None] + _reaches(axis, is_transposed)
    real = is_met & (cells >= 0) & (cells < (axis.outputs if is_transposed else axis.size))
    members: dict[bytes, list[int]] = defaultdict(list)
    for place, pattern in enumerate(real):
        members[pattern.tobytes()].append(place)
    return [_Class(at, anchors[at], np.flatnonzero(real[at[0]])) for at in map(np.array, members.values())]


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


def _window(g: Geometry, is_transposed: bool) -> np.ndarray:
    """A column: how many pixels from the anchor each tap reads."""
    line = g.x.outputs if is_transposed else g.x.size
    return (_reaches(g.y, is_transposed)[:, None] * line + _reaches(g.x, is_transposed)).reshape(-1, 1)


def _steps_of_taps(g: Geometry, y: _Class, x: _Class, each: int) -> list[range]:
    taps = (y.taps[:, None] * g.x.taps + x.taps).ravel().tolist()
    return joined(range(tap * each, (tap + 1) * each) for tap in taps)
