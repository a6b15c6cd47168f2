"""Writes each pass of a convolution as a matrix product ``C = A @ B``, without copying any operand.

An *index map* says where the product's values lie in memory. Its table of *rows* has the offsets in A and
in C of each row of the result. Its table of *steps* has the offsets in A and in B of each term of a sum.
``product_job.cl`` gives the formula. This is implicit im2col: in the forward pass, a row is an output pixel,
a step is one channel at one tap of its window, and a column is a filter.

Pixels fall into *classes* by which taps of their window lie inside the image: the interior, the edges, the
corners and, in a strided transposed pass, each *phase*, which is a pixel's position modulo the stride. A
class sums over the steps of its own taps only, so padding needs neither arithmetic nor bounds checks.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.znicz.compute.product.geometry import Axis, Geometry

#: A register block has up to 8 rows, and may run past the end of its class by this many.
_SPARE_ROWS = 7


class Block(NamedTuple):
    """A piece of C: some rows that all sum over the same *runs*, which are ranges of consecutive steps.

    The bases are added to every offset in A, B and C. `group` selects the block's part of the bias.
    """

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
        #: Whether the steps are pixels, as in the filters' gradient, and so far outnumber the rows.
        self.sums_over_pixels = sums_over_pixels
        #: Whether the rows of A lie nearer to each other in memory than its steps.
        self.has_adjacent_rows = sums_over_pixels
        #: How far apart the columns of B lie in memory. Unless that is 1, B's steps lie side by side.
        self.column_stride = 1
        self.rows, self.steps = _Table(_SPARE_ROWS), _Table()
        self.blocks: list[Block] = []
        #: How many times all blocks are computed. The matmul layer repeats them for each sample.
        self.repeats = 1
        #: How far each repeat moves on in A, in B and in C.
        self.repeat_strides = (0, 0, 0)

    def split_steps(self, count: int) -> list[range]:
        """Return the steps of each of `count` partial sums."""
        cuts = (self.steps.length * index // count for index in range(count + 1))
        return list(itertools.starmap(range, itertools.pairwise(cuts)))


def clip_runs(runs: Iterable[range], bounds: range) -> list[range]:
    """Return the parts of `runs` that lie within `bounds`."""
    return [cut for run in runs if (cut := range(max(run.start, bounds.start), min(run.stop, bounds.stop)))]


def merge_runs(runs: Iterable[range]) -> list[range]:
    """Return the steps of `runs` in order, and in as few runs as possible."""
    result: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if result and run.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, run.stop))
        else:
            result.append(run)
    return result


class _Table:
    """A table of pairs of offsets. The last pair of each addition is repeated `spare` times."""

    def __init__(self, spare: int = 0) -> None:
        self._parts: list[np.ndarray] = []
        self.length, self._spare = 0, spare

    def add(self, first: np.ndarray, second: np.ndarray) -> range:
        """Append pairs of offsets, and return their indices in the table."""
        pairs, start = np.stack([first.ravel(), second.ravel()], axis=1).astype(np.int32), self.length
        self._parts += [pairs, pairs[-1:].repeat(self._spare, axis=0)]
        self.length += first.size + self._spare
        return range(start, start + first.size)

    def adjacent_count(self) -> int:
        """Return how many of the first entries lie side by side in A."""
        gaps = np.diff(self.array()[:-1, 0])
        # The appended 0 ends the search if all entries are adjacent.
        return int(np.argmax(np.append(gaps, 0) != 1)) + 1

    def array(self) -> np.ndarray:
        # The spare entry is there because OpenCL has no empty buffers.
        return np.concatenate([*self._parts, np.zeros((1, 2), np.int32)])


class _Class(NamedTuple):
    """The pixels along one axis whose windows have the same taps inside the source."""

    #: The pixels' coordinates in the result.
    positions: np.ndarray
    #: For each pixel, the coordinate in the source to which `_tap_offsets` are added.
    anchors: np.ndarray
    taps: np.ndarray


def forward(g: Geometry) -> IndexMap:
    """Map the forward pass, in which A is the images, B the weights and C the output."""
    product = IndexMap(g.group_filters)
    product.column_stride = g.depth
    in_images = _window_offsets(g, is_transposed=False) * g.channels + np.arange(g.group_channels)
    product.steps.add(in_images, np.arange(g.depth))
    for y, x, image_pixels, output_pixels in _pixel_classes(g, is_transposed=False):
        rows = product.rows.add(image_pixels * g.channels, output_pixels * g.filters)
        steps = _steps_of_taps(g, y, x, g.group_channels)
        product.blocks += [
            Block(
                rows,
                steps,
                a_base=group * g.group_channels,
                b_base=group * g.group_filters * g.depth,
                c_base=group * g.group_filters,
                group=group,
            )
            for group in range(g.groups)
        ]
    return product


def transposed(g: Geometry) -> IndexMap:
    """Map the transposed pass, in which A is the outputs, B the weights and C the images."""
    product = IndexMap(g.group_channels)
    filters, taps = np.arange(g.group_filters), np.arange(g.taps)[:, None]
    in_outputs = _window_offsets(g, is_transposed=True) * g.filters + filters
    product.steps.add(in_outputs, taps * g.group_channels + filters * g.depth)
    for y, x, output_pixels, image_pixels in _pixel_classes(g, is_transposed=True):
        rows = product.rows.add(output_pixels * g.filters, image_pixels * g.channels)
        steps = _steps_of_taps(g, y, x, g.group_filters)
        product.blocks += [
            Block(
                rows,
                steps,
                a_base=group * g.group_filters,
                b_base=group * g.group_filters * g.depth,
                c_base=group * g.group_channels,
                group=group,
            )
            for group in range(g.groups)
        ]
    return product


def class_sizes(g: Geometry, is_transposed: bool) -> list[tuple[int, int]]:
    """Return the number of pixels and the number of taps of each class."""
    pairs = itertools.product(_axis_classes(g.y, is_transposed), _axis_classes(g.x, is_transposed))
    return [(g.batch * len(y.positions) * len(x.positions), len(y.taps) * len(x.taps)) for y, x in pairs]


def taps_per_gradient_block(g: Geometry) -> int:
    """Return how many taps `gradient` takes as one block: a filter's whole row, if its cells are adjacent."""
    return g.x.taps if g.groups == g.x.dilation == 1 and g.x.padded == g.x.size else 1


def gradient(g: Geometry) -> IndexMap:
    """Map the filters' gradient, in which A is the errors and B the images. The columns are channels."""
    taps_per_block = taps_per_gradient_block(g)
    product = IndexMap(taps_per_block * g.group_channels, sums_over_pixels=True)
    filters = np.arange(g.group_filters)
    rows = product.rows.add(filters, filters * g.depth)
    pixels_of_tap: dict[tuple[int, int], list[range]] = defaultdict(list)
    for y, x, image_pixels, output_pixels in _pixel_classes(g, is_transposed=False):
        steps = product.steps.add(output_pixels * g.filters, image_pixels * g.channels)
        for tap in itertools.product(y.taps.tolist(), x.taps.tolist()):
            pixels_of_tap[tap].append(steps)
    first_taps = range(0, g.x.taps, taps_per_block)
    for group, ky, kx in itertools.product(range(g.groups), range(g.y.taps), first_taps):
        tap_offset = ky * g.y.dilation * g.x.size + kx * g.x.dilation
        b_base = tap_offset * g.channels + group * g.group_channels
        c_base = group * g.group_filters * g.depth + (ky * g.x.taps + kx) * g.group_channels
        a_base = group * g.group_filters
        product.blocks.append(Block(rows, merge_runs(pixels_of_tap[ky, kx]), a_base, b_base, c_base))
    return product


def thin_gradient(g: Geometry) -> IndexMap:
    """Map the filters' gradient for images that have no padding and too few channels to fill a vector.

    This is the algorithm ``"thin"``. A is the images, B the errors, and C the transpose of the gradient, so
    the vectors run along the filters. Without padding, all pixels are in one class.
    """
    product = IndexMap(g.group_filters, sums_over_pixels=True)
    ((_, _, image_pixels, output_pixels),) = _pixel_classes(g, is_transposed=False)
    cells = _window_offsets(g, is_transposed=False) * g.channels + np.arange(g.group_channels)
    rows = product.rows.add(cells, np.arange(g.depth) * g.filters)
    steps = product.steps.add(image_pixels * g.channels, output_pixels * g.filters)
    product.blocks += [
        Block(
            rows, [steps], a_base=i * g.group_channels, b_base=i * g.group_filters, c_base=i * g.group_filters
        )
        for i in range(g.groups)
    ]
    return product


def _tap_offsets(axis: Axis, is_transposed: bool) -> np.ndarray:
    """Return how far from a pixel's anchor each tap reads."""
    offsets = np.arange(axis.taps) * axis.dilation
    return -(offsets // axis.stride) if is_transposed else offsets


def _axis_classes(axis: Axis, is_transposed: bool) -> list[_Class]:
    """Group the result's pixels along an axis by which of their taps read inside the source."""
    if is_transposed:
        anchors, phases = np.divmod(np.arange(axis.size) + axis.before, axis.stride)
        # With a stride, an input pixel is read only by the taps that are in its phase of the stride.
        is_in_phase = phases[:, None] == _tap_offsets(axis, is_transposed=False) % axis.stride
    else:
        anchors = np.arange(axis.outputs) * axis.stride - axis.before
        is_in_phase = np.array(True)
    cells = anchors[:, None] + _tap_offsets(axis, is_transposed)
    inside = is_in_phase & (cells >= 0) & (cells < (axis.outputs if is_transposed else axis.size))
    by_pattern: dict[bytes, list[int]] = defaultdict(list)
    for position, pattern in enumerate(inside):
        by_pattern[pattern.tobytes()].append(position)
    return [
        _Class(positions, anchors[positions], taps=np.flatnonzero(inside[positions[0]]))
        for positions in map(np.array, by_pattern.values())
    ]


def _pixel_classes(
    g: Geometry, is_transposed: bool
) -> Iterator[tuple[_Class, _Class, np.ndarray, np.ndarray]]:
    """Yield each pair of a y and an x class, with its pixels' indices in the source and in the result."""
    shapes = [g.input_shape[1:3], g.output_shape[1:3]]
    read, written = reversed(shapes) if is_transposed else shapes
    images = np.arange(g.batch)[:, None, None]

    def indices(shape: tuple[int, ...], ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        return (images * shape[0] + ys[:, None]) * shape[1] + xs

    for y, x in itertools.product(_axis_classes(g.y, is_transposed), _axis_classes(g.x, is_transposed)):
        yield y, x, indices(read, y.anchors, x.anchors), indices(written, y.positions, x.positions)


def _window_offsets(g: Geometry, is_transposed: bool) -> np.ndarray:
    """Return a column that says, for each tap, how many pixels from the anchor it reads."""
    line = g.x.outputs if is_transposed else g.x.size
    down, across = _tap_offsets(g.y, is_transposed), _tap_offsets(g.x, is_transposed)
    return (down[:, None] * line + across).reshape(-1, 1)


def _steps_of_taps(g: Geometry, y: _Class, x: _Class, channels: int) -> list[range]:
    """Return the steps that a class of pixels sums over, where each tap has a step for each channel."""
    taps = (y.taps[:, None] * g.x.taps + x.taps).ravel().tolist()
    return merge_runs(range(tap * channels, (tap + 1) * channels) for tap in taps)
