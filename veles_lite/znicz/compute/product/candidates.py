"""The ways in which a pass can be computed on a device, ranked by a model of their cost.

The costs are rough estimates, fitted to timings. They only have to rank the candidates, and
``veles-lite tune`` replaces the ranking with measurements.
"""

from __future__ import annotations

import itertools
import math
import platform
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product import index_maps, winograd
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.task import Choice, Task, panel_edges

#: Choices, each after its estimated cost.
_Rated = Iterator[tuple[float, Choice]]

# On a CPU, costs are counted in vector multiply-adds.

#: The register blocks as (rows, vectors), by the number of vector registers that the processor has.
_WINOGRAD_BLOCKS = {32: ((6, 4), (6, 3), (8, 2), (5, 2), (8, 1)), 16: ((6, 2), (4, 3), (8, 1))}
_DIRECT_BLOCKS = {32: ((6, 4), (5, 4), (8, 2), (4, 4), (1, 4)), 16: ((6, 2), (4, 3), (5, 2), (1, 4))}
#: The depths to try for a tile of the direct product, the best first. A gradient packs its left operand
#: again for each tile, so it prefers tiles that are shallower and wider.
_CHUNKS, _GRADIENT_CHUNKS, _SPLIT_CHUNKS = (512, 256, 1024), (256, 128, 512), (128, 64, 256)
#: The part of a core's second-level cache that is safe to count on.
_CACHE_BYTES = 768 * 1024
#: The costs of transforming one vector of a Winograd tile, of moving one vector through memory, and of
#: compiling one more kernel.
_TRANSFORM_COST, _MEMORY_COST, _BUILD_COST = 5, 10, 20_000
#: With fewer sums than this in a register block, each multiply-add waits for the previous one on its sum.
_PIPELINE_DEPTH = 8
#: The factor by which a less usual setting is made to look worse, so that it loses a tie.
_TIE_BREAK = 1.02
#: How many channels of large filters Winograd's method transforms at a time.
_WINOGRAD_BAND = 32

# On a GPU, costs are counted in multiply-adds of one compute unit.

MOST_GPU_SPLITS = 512
#: The tiles, as the side of the work-group and the rows and columns of each work-item.
_GPU_TILES = ((16, 8, 8), (16, 8, 4), (16, 4, 8), (16, 4, 4), (8, 8, 4), (8, 4, 4))
#: This tile loads a value for each multiply-add. It is only for narrow products and those with little work.
_SMALL_GPU_TILE, _NARROW, _LITTLE_WORK = (8, 2, 2), 32, 2**24
#: The registers that a work-item's block of sums may take, and the local memory that every GPU has.
_GPU_BLOCK_BYTES, _GPU_LOCAL_BYTES = 256, 32 * 1024
#: The fewest steps that are worth a split, and the cost of starting and ending a tile, in steps.
_LEAST_SPLIT_STEPS, _TILE_OVERHEAD_STEPS = 128, 32
#: A launch takes the host 10 microseconds, and memory gives a unit of 128 lanes 4 values in a cycle.
_GPU_LAUNCH_COST, _GPU_MEMORY_COST = 2_000_000, 32
#: With this many work-items, a compute unit spends half its time waiting for their loads.
_HALF_BUSY_ITEMS = 96


class _ProductShape(NamedTuple):
    """A pass as `blocks` matrix products of `rows` by `columns`, whose sums have `steps` terms on average."""

    algorithm: str
    blocks: int
    rows: int
    columns: int
    steps: float


def candidates(task: Task) -> list[Choice]:
    """Return every algorithm that applies, each with several settings, from the cheapest on."""
    is_cpu = task.device.profile == "cpu"
    rated = [*_depthwise(task), *(_cpu_products(task) if is_cpu else _gpu_products(task))]
    if winograd.applies(task):
        rated += _winograd(task)
    return list(dict.fromkeys(choice for _, choice in sorted(rated, key=lambda pair: pair[0])))


def register_blocks(task: Task) -> tuple[tuple[int, int], ...]:
    """Return the blocks of (rows, vectors) that a direct product can keep in the processor's registers."""
    return _DIRECT_BLOCKS[_register_count(task)]


def _register_count(task: Task) -> int:
    has_avx512 = task.device.vector_width(task.dtype) * task.dtype.itemsize == 64
    return 32 if has_avx512 or platform.machine().lower() in ("aarch64", "arm64") else 16


def _depthwise(task: Task) -> _Rated:
    """Rate the depthwise kernels, which always rank first where they apply."""
    g, splits = task.geometry, 1
    if not g.is_depthwise:
        return
    if task.kind == "gradient":
        part_pixels, most_parts = 256 if task.device.profile == "cpu" else 128, 1024
        splits = max(1, min(g.batch * g.y.outputs, g.pixels // part_pixels, most_parts))
    yield 0, Choice("depthwise", task.device.lanes(task.dtype, g.channels), splits=splits)


def _product_shapes(task: Task) -> Iterator[_ProductShape]:
    """Yield the ways to write the pass as matrix products. Taps in the padding are not counted."""
    g = task.geometry
    inside = _share_inside(g.y) * _share_inside(g.x)
    if task.kind == "forward":
        yield _ProductShape("direct", g.groups, g.pixels, g.group_filters, g.depth * inside)
    elif task.kind == "transposed":
        pixels = math.prod(g.input_shape[:3])
        steps = g.pixels * g.taps * g.group_filters * inside / pixels
        yield _ProductShape("direct", g.groups, pixels, g.group_channels, steps)
    else:
        taps = index_maps.taps_per_gradient_block(g)
        blocks = g.groups * g.taps // taps
        yield _ProductShape("direct", blocks, g.group_filters, taps * g.group_channels, g.pixels * inside)
        yield _ProductShape("thin", g.groups, g.depth, g.group_filters, g.pixels)


def _share_inside(axis: Axis) -> float:
    """Return the share of all windows' taps that fall inside the image."""
    starts = range(-axis.before, axis.outputs * axis.stride - axis.before, axis.stride)
    inside = sum(0 <= start + tap * axis.dilation < axis.size for start in starts for tap in range(axis.taps))
    return inside / (axis.outputs * axis.taps)


def _cpu_products(task: Task) -> _Rated:
    g, cores, splits, chunks = task.geometry, task.device.cores, 1, _CHUNKS
    if task.kind == "gradient":
        # Where the filters are small beside the images, each core sums over its own share of the images.
        # The partial gradients are then cheap to add.
        if 3 * cores * g.filters * g.depth < g.pixels * min(g.depth, g.filters):
            splits = max(1, min(cores, g.pixels // _LEAST_SPLIT_STEPS))
        chunks = _SPLIT_CHUNKS if splits > 1 else _GRADIENT_CHUNKS
    for algorithm, blocks, rows, columns, steps in _product_shapes(task):
        for index, (step_cost, choice) in enumerate(_direct_blocks(task, rows, columns)):
            cost = blocks * step_cost * (steps + 4)  # Starting and storing a block costs about 4 steps.
            if index:  # Any block but the usual one is another build, which has to repay itself.
                cost = _TIE_BREAK * cost + _BUILD_COST
            if algorithm == "thin":  # It transposes its result and pads the images, both value by value.
                padded_copy = 0 if g.with_padding_included() == g else math.prod(g.input_shape)
                cost += 4 * g.filters * g.depth + padded_copy
            for rank, chunk in enumerate(chunks):
                yield cost * _TIE_BREAK**rank, choice.changed(algorithm=algorithm, chunk=chunk, splits=splits)


def _direct_blocks(task: Task, rows: int, columns: int) -> _Rated:
    """Rate the direct product's register blocks, by the cost of one step over `rows` by `columns` sums."""
    full, widest = task.device.vector_width(task.dtype), task.device.vector_width(task.dtype, columns)
    widths = (widest, widest // 2) if widest == full > 1 and columns % widest else (widest,)
    for width, (block_rows, most) in itertools.product(widths, register_blocks(task)):
        most = most if widest == full else 2
        edges = panel_edges(columns, width, most)
        # The kernel has a block for each narrower panel too, so a panel costs only the vectors that it has.
        panels = Counter(ceil_div(end - first, width) for first, end in itertools.pairwise(edges))
        cost = sum(
            count * (max(_PIPELINE_DEPTH, block_rows * vectors) + (block_rows + vectors) / 4 + 1)
            for vectors, count in panels.items()
        )
        yield ceil_div(rows, block_rows) * cost, Choice("direct", width, block_rows, most)


def _winograd_blocks(task: Task, rows: int, columns: int, narrowest: int, may_halve: bool = True) -> _Rated:
    """Rate Winograd's register blocks in the same way. A vector must fit into `narrowest` values."""
    full = task.device.vector_width(task.dtype)
    widest = task.device.vector_width(task.dtype, narrowest)
    # Half the width wastes fewer lanes, which pays where a processor splits its widest vectors anyway.
    widths = (widest, widest // 2) if may_halve and widest == full and columns % widest else (widest,)
    for width, (block_rows, vectors) in itertools.product(widths, _WINOGRAD_BLOCKS[_register_count(task)]):
        if vectors == 1 and columns % width:  # The overlapping last vector needs a neighbour in its panel.
            continue
        block_rows = min(block_rows, 1 << (rows - 1).bit_length())
        blocks = ceil_div(rows, block_rows) * (len(panel_edges(columns, width, vectors)) - 1)
        cost = blocks * (block_rows * vectors + (block_rows + vectors) / 8 + 1)
        yield cost, Choice("direct", width, block_rows, vectors)


def _winograd(task: Task) -> _Rated:
    g = winograd.flipped(task.geometry) if task.kind == "transposed" else task.geometry
    # Larger tiles round more coarsely. These sizes keep the error within about 1e-5 of the largest value.
    for points in (p for p in winograd.POINTS if g.y.taps < p <= g.y.taps + 4):
        rate = _winograd_gradient if task.kind == "gradient" else _winograd_images
        for cost, choice in rate(task, g, points):
            yield cost * points**2, choice.changed(algorithm="winograd", points=points)
        if task.kind == "transposed" and task.activation.is_linear:
            # Each core takes whole images, so some may idle. Adding to a tile costs 15% more than storing it.
            idle = round_up(g.batch, task.device.cores) / g.batch
            output_tiles = g._replace(y=task.geometry.y, x=task.geometry.x)
            for cost, choice in _winograd_images(task, output_tiles, points):
                if not choice.band:
                    yield 1.15 * idle * cost * points**2, choice.changed(algorithm="overlap", points=points)


def _winograd_images(task: Task, g: Geometry, points: int) -> _Rated:
    """Rate the forward or the transposed pass, by the cost for one of the ``points**2`` cells of a tile.

    The cost has three terms: the products, the transforms of the tiles, and fetching the filters. `crowding`
    and `spilled` raise them as the data at work outgrows the cache.
    """
    tiles = winograd.tile_count(g, points)
    for step_cost, choice in _winograd_blocks(task, tiles, g.filters, min(g.channels, g.filters)):
        inputs, outputs = ceil_div(g.channels, choice.width), ceil_div(g.filters, choice.width)
        transforms = _TRANSFORM_COST * tiles * (inputs + 0.7 * outputs)  # An output tile is smaller.
        plane_bytes, panel = points**2 * task.dtype.itemsize, choice.width * choice.columns
        filter_bytes = plane_bytes * g.channels * g.filters
        for chunk in sorted({round_up(size, choice.rows) for size in (8, 16, 24, 32, 48)}):
            tile_bytes = plane_bytes * chunk * (g.channels + panel)
            # Filters that do not fit the cache are fetched again for each chunk of tiles.
            spilled = min(1, max(0, (filter_bytes + tile_bytes) / _CACHE_BYTES - 1))
            filters = g.channels * outputs * (2 * _MEMORY_COST + (0.2 + 2 * spilled) * ceil_div(tiles, chunk))
            crowding = 1 + 0.5 * min(2, tile_bytes / _CACHE_BYTES)
            yield step_cost * (g.channels + 2) + transforms * crowding + filters, choice.changed(chunk=chunk)
        if filter_bytes <= _CACHE_BYTES or g.channels % _WINOGRAD_BAND:
            continue
        # Large filters may instead be transformed a band of channels at a time, again for each chunk.
        for chunk in sorted({round_up(min(size, tiles), choice.rows) for size in (32, 64)}):
            spilled = min(1, max(0, plane_bytes * (chunk + _WINOGRAD_BAND) * panel / _CACHE_BYTES - 0.6))
            filters = g.channels * outputs * (_MEMORY_COST / 2 + 4 * ceil_div(tiles, chunk))
            products = step_cost * g.channels * (1 + (1 + 4 * spilled) / _WINOGRAD_BAND)
            yield products + 2 * transforms + filters, choice.changed(chunk=chunk, band=_WINOGRAD_BAND)


def _winograd_gradient(task: Task, g: Geometry, points: int) -> _Rated:
    """Rate the filters' gradient in the same way. Its third term is storing each split's result."""
    tiles, cores = winograd.tile_count(g, points), task.device.cores
    width = task.device.vector_width(task.dtype, min(g.channels, g.filters))
    band_vectors = {min(vectors, ceil_div(g.filters, width)) for vectors in (2, 4, 8)}
    for vectors, chunk in itertools.product(band_vectors, (16, 32, 64)):
        edges = panel_edges(g.filters, width, vectors)
        bands, rows = len(edges) - 1, max(end - first for first, end in itertools.pairwise(edges))
        for step_cost, choice in _winograd_blocks(task, rows, g.channels, width, may_halve=False):
            panels = len(panel_edges(g.channels, width, choice.columns)) - 1
            # With few bands and panels, the tiles are split too, so that the cores get equal shares.
            splits = min(tiles, cores // math.gcd(cores, bands * panels) if bands * panels < 4 * cores else 1)
            held = (vectors * width * choice.columns + chunk * (vectors + choice.columns)) * width
            crowding = 1 + 0.5 * min(2, points**2 * held * task.dtype.itemsize / _CACHE_BYTES) ** 2
            transforms = _TRANSFORM_COST * tiles * bands * panels * (choice.columns + 0.7 * vectors)
            products = bands * step_cost * tiles * (1 + 2 * crowding / min(chunk, tiles))
            stores = splits * g.filters * ceil_div(g.channels, width) * _MEMORY_COST
            cost = products + transforms * crowding + stores
            yield cost, choice.changed(chunk=chunk, splits=splits, band=vectors * width)


def _gpu_products(task: Task) -> _Rated:
    """Rate the tiles and splits of a GPU's product, so that the cheapest keeps all compute units busy."""
    units, size, itemsize = task.device.group_slots, math.prod(task.result_shape), task.dtype.itemsize
    for algorithm, blocks, rows, columns, steps in _product_shapes(task):
        classes = [(rows, steps)] if task.kind == "gradient" else _pixel_classes(task)
        most_splits = max(1, min(int(steps) // _LEAST_SPLIT_STEPS, MOST_GPU_SPLITS))
        is_small = min(rows, columns) < _NARROW or blocks * rows * columns * steps < _LITTLE_WORK
        for side, down, across in (*_GPU_TILES, _SMALL_GPU_TILE) if is_small else _GPU_TILES:
            if down * across * itemsize > _GPU_BLOCK_BYTES:
                continue
            counts = [
                blocks * ceil_div(own, side * down) * ceil_div(columns, side * across) for own, _ in classes
            ]
            tiles = sum(counts)
            mean_steps = sum(count * own for count, (_, own) in zip(counts, classes, strict=True)) / tiles
            # A step consists of the multiply-adds, the local loads, and a share of the global loads.
            step_cost = side**2 * (down * across + (down + across) * (1 + 16 / side))
            split_counts = {max(1, min(most_splits, waves * units // tiles)) for waves in (0, 1, 2, 4)}
            for splits, depth in itertools.product(sorted(split_counts), (8, 16)):
                if 2 * depth * (side * (down + across) + 8) * itemsize > _GPU_LOCAL_BYTES:
                    continue
                waves = -(-tiles * splits // units) + _HALF_BUSY_ITEMS / side**2
                cost = waves * step_cost * (mean_steps / splits + _TILE_OVERHEAD_STEPS)
                if splits > 1 or algorithm == "thin":  # A second launch adds up the parts.
                    cost += _GPU_LAUNCH_COST + _GPU_MEMORY_COST * 2 * splits * size / units
                # Deep slices save barriers, but take registers that the largest block needs.
                if depth != (8 if down * across > 32 else 16):
                    cost *= 1.05
                if algorithm == "thin":
                    cost *= 1.2
                yield cost, Choice(algorithm, 1, down, across, depth, splits, side=side)


def _pixel_classes(task: Task) -> list[tuple[int, float]]:
    """Return the rows and the steps of each class of pixels (see `index_maps`), since no tile spans two."""
    g, is_transposed = task.geometry, task.kind == "transposed"
    channels = g.group_filters if is_transposed else g.group_channels
    return [(pixels, taps * channels) for pixels, taps in index_maps.class_sizes(g, is_transposed)]
