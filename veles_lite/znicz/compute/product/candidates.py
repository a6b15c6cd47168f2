"""The ways in which a pass can be computed on a device, ranked by a model of their cost.

`passes.choose` takes the cheapest candidate unless the pass has been tuned. The costs are rough estimates,
and the bare factors in their formulas were fitted to timings. They only have to rank the candidates, and
``veles-lite tune`` replaces the ranking with measurements.

`spec.Choice` describes the settings of a candidate, and `index_maps` explains the words *row* and *step*.
"""

from __future__ import annotations

import itertools
import math
import platform
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product import depthwise, index_maps, pairs, winograd
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import Choice, PassSpec, panel_edges

#: Pairs of an estimated cost and a choice.
_Rated = Iterator[tuple[float, Choice]]

# On a CPU, costs are counted in vector multiply-adds.

#: The register blocks as (rows, vectors), by the number of vector registers that the processor has. A block
#: needs a register for each of its sums, and a few more for the operands. The first block is the default.
_WINOGRAD_BLOCKS = {32: ((6, 4), (6, 3), (8, 2), (5, 2), (8, 1)), 16: ((6, 2), (4, 3), (8, 1))}
_DIRECT_BLOCKS = {32: ((6, 4), (5, 4), (8, 2), (4, 4), (1, 4)), 16: ((6, 2), (4, 3), (5, 2), (1, 4))}
#: The numbers of steps to try for a tile of the direct product, the best first.
_CHUNKS = (512, 256, 1024)
#: A gradient packs its left operand again for each tile, so it prefers tiles with fewer steps and more
#: columns. The second list is for a small gradient whose sum is split among the cores.
_GRADIENT_CHUNKS = (256, 128, 512)
_SPLIT_GRADIENT_CHUNKS = (128, 64, 256)
#: The same for a product in pairs, by whether it is a gradient. None may exceed `pairs.MOST_DEPTH`.
_PAIR_CHUNKS = {False: (512, 256), True: (256, 512, 128)}
#: In pairs: the cost of a step of one vector of sums, and that of narrowing one vector of an operand.
_PAIR_COST, _NARROWING_COST = 0.82, 14
#: In pairs, starting and storing a register block costs as much as this many steps.
_PAIR_OVERHEAD_STEPS = 16
#: From this many steps for each core on, adding up the cores' parts costs little beside computing them.
_LONG_SUM_STEPS = 512
#: The part of a core's second-level cache that is safe to count on.
_CACHE_BYTES = 768 * 1024
#: The cost of transforming one vector of a Winograd tile.
_TRANSFORM_COST = 5
#: The cost of moving one vector through memory.
_MEMORY_COST = 10
#: What a register block other than the default must save, since it means compiling one more kernel.
_BUILD_COST = 20_000
#: Starting and storing a register block costs as much as this many steps.
_BLOCK_OVERHEAD_STEPS = 4
#: With fewer sums than this in a register block, each multiply-add waits for the previous one on its sum.
_PIPELINE_DEPTH = 8
#: The factor by which a setting other than the default is made to look worse, so that it loses a tie.
_TIE_BREAK = 1.02
#: How many channels of large filters Winograd's method transforms at a time.
_WINOGRAD_BAND = 32
#: A Winograd tile is at most this much wider than the filter. Wider ones round more coarsely, and this limit
#: keeps the error within about 1e-5 of the largest value.
_MOST_EXTRA_POINTS = 4
#: An output tile is smaller than an input tile, and its transform costs this fraction of the input's.
_OUTPUT_TRANSFORM_FRACTION = 0.7
#: The algorithm ``"overlap"`` adds its tiles to the result, which costs this much more than storing them.
_OVERLAP_FACTOR = 1.15
#: A depthwise gradient is summed in parts. A part has at least this many pixels, by kernel profile, so that
#: adding up the parts costs little beside computing them.
_DEPTHWISE_PART_PIXELS = {"cpu": 256, "gpu": 128}
_MOST_DEPTHWISE_PARTS = 1024

# On a GPU, costs are counted in multiply-adds of one compute unit.


class _GpuTile(NamedTuple):
    """The part of a product that one work-group computes."""

    #: The work-group has ``side * side`` work-items.
    side: int
    #: The block of sums that each work-item holds.
    rows: int
    columns: int


MOST_GPU_SPLITS = 512
_GPU_TILES = (
    _GpuTile(16, 8, 8),
    _GpuTile(16, 8, 4),
    _GpuTile(16, 4, 8),
    _GpuTile(16, 4, 4),
    _GpuTile(8, 8, 4),
    _GpuTile(8, 4, 4),
)
#: This tile loads a value for each multiply-add, which is slow. So it is tried only where larger tiles would
#: be mostly empty or too few: with fewer rows or columns than `_NARROW`, or less work than `_LITTLE_WORK`.
_SMALL_GPU_TILE = _GpuTile(8, 2, 2)
_NARROW, _LITTLE_WORK = 32, 2**24
#: The bytes of registers that a work-item's block of sums may take.
_GPU_BLOCK_BYTES = 256
#: The local memory that OpenCL 1.2 guarantees.
_GPU_LOCAL_BYTES = 32 * 1024
#: A sum is not split into parts of fewer steps than this, on either kind of device.
_LEAST_SPLIT_STEPS = 128
#: Starting and storing a tile costs as much as this many steps.
_TILE_OVERHEAD_STEPS = 32
#: The cost of a launch, which takes the host about 10 microseconds.
_GPU_LAUNCH_COST = 2_000_000
#: The cost of moving one value through memory. In a cycle, a compute unit gets 4 and does 128 multiply-adds.
_GPU_MEMORY_COST = 32
#: With only this many work-items, a compute unit spends half its time waiting for their loads.
_HALF_BUSY_ITEMS = 96


class _ProductShape(NamedTuple):
    """A pass as `blocks` matrix products of `rows` by `columns`, whose sums have `steps` terms on average."""

    algorithm: str
    blocks: int
    rows: int
    columns: int
    steps: float


def candidates(spec: PassSpec) -> list[Choice]:
    """Return every algorithm that applies, each with several settings, the cheapest first."""
    is_cpu = spec.device.profile == "cpu"
    rated = [*_rate_depthwise(spec), *(_rate_cpu_products(spec) if is_cpu else _rate_gpu_products(spec))]
    if winograd.applies(spec):
        rated += _rate_winograd(spec)
    return list(dict.fromkeys(choice for _, choice in sorted(rated, key=lambda pair: pair[0])))


def register_blocks(spec: PassSpec) -> tuple[tuple[int, int], ...]:
    """Return the blocks of (rows, vectors) that a direct product can keep in the processor's registers."""
    return _DIRECT_BLOCKS[_register_count(spec)]


def _register_count(spec: PassSpec) -> int:
    has_avx512 = spec.device.vector_width(spec.dtype) * spec.dtype.itemsize == 64
    return 32 if has_avx512 or platform.machine().lower() in ("aarch64", "arm64") else 16


def _rate_depthwise(spec: PassSpec) -> _Rated:
    """Rate the depthwise kernels, which always rank first where they apply."""
    g, splits = spec.geometry, 1
    if not depthwise.applies(spec):
        return
    if spec.kind == "gradient":
        lines, part_pixels = g.batch * g.y.outputs, _DEPTHWISE_PART_PIXELS[spec.device.profile]
        splits = max(1, min(lines, g.pixels // part_pixels, _MOST_DEPTHWISE_PARTS))
    yield 0, Choice("depthwise", spec.device.lanes(spec.dtype, g.channels), splits=splits)


def _product_shapes(spec: PassSpec) -> Iterator[_ProductShape]:
    """Yield the ways to write the pass as matrix products. Taps in the padding are not counted.

    The gradient has two ways. The columns of ``"direct"`` are the channels, so its vectors stay part empty
    on images with few channels, such as RGB. ``"thin"`` is for those, and its columns are the filters.
    """
    g = spec.geometry
    inside = _fraction_inside(g.y) * _fraction_inside(g.x)
    if spec.kind == "forward":
        yield _ProductShape("direct", g.groups, g.pixels, g.group_filters, g.depth * inside)
    elif spec.kind == "transposed":
        pixels = math.prod(g.input_shape[:3])
        steps = g.pixels * g.taps * g.group_filters * inside / pixels
        yield _ProductShape("direct", g.groups, pixels, g.group_channels, steps)
    else:
        taps = index_maps.taps_per_gradient_block(g)
        blocks = g.groups * g.taps // taps
        yield _ProductShape("direct", blocks, g.group_filters, taps * g.group_channels, g.pixels * inside)
        yield _ProductShape("thin", g.groups, g.depth, g.group_filters, g.pixels)


def _fraction_inside(axis: Axis) -> float:
    """Return the fraction of all windows' taps that fall inside the image."""
    starts = range(-axis.before, axis.outputs * axis.stride - axis.before, axis.stride)
    inside = sum(0 <= start + tap * axis.dilation < axis.size for start in starts for tap in range(axis.taps))
    return inside / (axis.outputs * axis.taps)


def _rate_cpu_products(spec: PassSpec) -> _Rated:
    """Rate the direct product on a CPU, with each register block and each size of a chunk."""
    g, cores = spec.geometry, spec.device.cores
    splits, chunks = 1, _CHUNKS
    if spec.kind == "gradient":
        # Where the filters are small beside the images, each core sums over its own share of the images.
        # The partial gradients are then cheap to add. Cores that share the rows of one gradient prefetch each
        # other's cache lines, so long sums are split for larger filters too.
        core_pixels, longer_side = g.pixels / cores, max(g.depth, g.filters)
        is_small = 3 * longer_side < core_pixels
        if is_small or (core_pixels >= _LONG_SUM_STEPS and longer_side < 2 * core_pixels):
            splits = max(1, min(cores, g.pixels // _LEAST_SPLIT_STEPS))
        chunks = _SPLIT_GRADIENT_CHUNKS if splits > 1 and is_small else _GRADIENT_CHUNKS
    for algorithm, blocks, rows, columns, steps in _product_shapes(spec):
        rated: list[tuple[float, Choice, tuple[int, ...]]] = []
        for index, (step_cost, choice) in enumerate(_rate_direct_blocks(spec, rows, columns)):
            cost = blocks * step_cost * (steps + _BLOCK_OVERHEAD_STEPS)
            is_default = index == 0
            rated.append((cost if is_default else _TIE_BREAK * cost + _BUILD_COST, choice, chunks))
        if algorithm == "direct" or g.taps == 1:  # Pairs need A's rows or its steps to lie side by side.
            for step_cost, choice in _rate_pairs(spec, rows, columns):
                cost = blocks * step_cost * (steps + _PAIR_OVERHEAD_STEPS)
                rated.append((cost, choice, _PAIR_CHUNKS[spec.kind == "gradient"]))
        for cost, choice, sizes in rated:
            if algorithm == "thin":  # This algorithm pads the images and transposes its result, unvectorised.
                padded_copy = 0 if g.with_padding_included() == g else math.prod(g.input_shape)
                cost += 4 * g.filters * g.depth + padded_copy
            for rank, chunk in enumerate(sizes):
                yield cost * _TIE_BREAK**rank, choice.changed(algorithm=algorithm, chunk=chunk, splits=splits)


def _rate_pairs(spec: PassSpec, rows: int, columns: int) -> _Rated:
    """Rate the products in pairs of 16-bit values, by the cost of one step over `rows` by `columns` sums."""
    for arithmetic, width in pairs.forms(spec):
        # With few channels, the steps of A do not fill a vector, and would be gathered one by one.
        has_few_channels = spec.geometry.group_channels * spec.geometry.x.taps < 2 * width
        if columns < 2 * width or has_few_channels:
            continue
        choice = Choice("direct", width, rows=4, columns=width // 4, arithmetic=arithmetic)
        vectors = ceil_div(columns, width)
        narrowed = ceil_div(rows, width) + (0 if spec.keeps_packed_weights else vectors)
        yield _PAIR_COST * round_up(rows, choice.rows) * vectors + _NARROWING_COST * narrowed, choice


def _rate_direct_blocks(spec: PassSpec, rows: int, columns: int) -> _Rated:
    """Rate the direct product's register blocks, by the cost of one step over `rows` by `columns` sums."""
    native_width = spec.device.vector_width(spec.dtype)
    widest = spec.device.vector_width(spec.dtype, columns)
    # Where the columns do not fill whole vectors, vectors of half the width may waste fewer lanes.
    widths = (widest, widest // 2) if widest == native_width > 1 and columns % widest else (widest,)
    for width, (block_rows, block_vectors) in itertools.product(widths, register_blocks(spec)):
        if widest < native_width:  # There are so few columns that two narrow vectors cover them.
            block_vectors = 2
        edges = panel_edges(columns, width, block_vectors)
        # The kernel has a block for each narrower panel too, so a panel costs only the vectors that it has.
        panels = Counter(ceil_div(end - first, width) for first, end in itertools.pairwise(edges))
        # A step consists of the multiply-adds, the loads at a quarter of their cost, and the loop itself.
        cost = sum(
            count * (max(_PIPELINE_DEPTH, block_rows * vectors) + (block_rows + vectors) / 4 + 1)
            for vectors, count in panels.items()
        )
        choice = Choice("direct", width, rows=block_rows, columns=block_vectors)
        yield ceil_div(rows, block_rows) * cost, choice


def _rate_winograd_blocks(
    spec: PassSpec, rows: int, columns: int, narrowest: int, may_halve: bool = True
) -> _Rated:
    """Rate Winograd's register blocks, by the cost of one step. A vector must fit into `narrowest` values."""
    native_width = spec.device.vector_width(spec.dtype)
    widest = spec.device.vector_width(spec.dtype, narrowest)
    # Half the width wastes fewer lanes, which pays where a processor splits its widest vectors anyway.
    widths = (widest, widest // 2) if may_halve and widest == native_width and columns % widest else (widest,)
    for width, (block_rows, vectors) in itertools.product(widths, _WINOGRAD_BLOCKS[_register_count(spec)]):
        if vectors == 1 and columns % width:  # The overlapping last vector needs a neighbour in its panel.
            continue
        block_rows = min(block_rows, 1 << (rows - 1).bit_length())  # Few rows round up to a power of two.
        blocks = ceil_div(rows, block_rows) * (len(panel_edges(columns, width, vectors)) - 1)
        cost = blocks * (block_rows * vectors + (block_rows + vectors) / 8 + 1)
        yield cost, Choice("direct", width, rows=block_rows, columns=vectors)


def _rate_winograd(spec: PassSpec) -> _Rated:
    """Rate Winograd's method with each size of tile, and for the transposed pass ``"overlap"`` too."""
    g = winograd.flipped(spec.geometry) if spec.kind == "transposed" else spec.geometry
    for points in (p for p in winograd.POINTS if g.y.taps < p <= g.y.taps + _MOST_EXTRA_POINTS):
        rate = _rate_winograd_gradient if spec.kind == "gradient" else _rate_winograd_images
        for cost, choice in rate(spec, g, points):
            yield cost * points**2, choice.changed(algorithm="winograd", points=points)
        if spec.kind == "transposed" and spec.activation.is_linear:
            # Each core takes whole images, so some cores may idle.
            imbalance = round_up(g.batch, spec.device.cores) / g.batch
            output_tiles = g._replace(y=spec.geometry.y, x=spec.geometry.x)
            for cost, choice in _rate_winograd_images(spec, output_tiles, points):
                if not choice.band:  # The kernel of "overlap" cannot transform filters as it goes.
                    cost = _OVERLAP_FACTOR * imbalance * cost * points**2
                    yield cost, choice.changed(algorithm="overlap", points=points)


def _rate_winograd_images(spec: PassSpec, g: Geometry, points: int) -> _Rated:
    """Rate the forward or the transposed pass, by the cost for one of the ``points**2`` cells of a tile.

    The cost has three terms: the products, the transforms of the tiles, and fetching the filters. The terms
    grow as the working set outgrows the cache: `spilled` is the fraction of it that no longer fits, and
    `cache_penalty` is the factor by which the transforms slow down.
    """
    tiles = winograd.tile_count(g, points)
    for step_cost, choice in _rate_winograd_blocks(spec, tiles, g.filters, min(g.channels, g.filters)):
        inputs, outputs = ceil_div(g.channels, choice.width), ceil_div(g.filters, choice.width)
        transforms = _TRANSFORM_COST * tiles * (inputs + _OUTPUT_TRANSFORM_FRACTION * outputs)
        plane_bytes, panel_width = points**2 * spec.dtype.itemsize, choice.panel_width
        filter_bytes = plane_bytes * g.channels * g.filters
        for chunk in sorted({round_up(size, choice.rows) for size in (8, 16, 24, 32, 48)}):
            tile_bytes = plane_bytes * chunk * (g.channels + panel_width)
            # Filters that do not fit the cache are fetched again for each chunk of tiles.
            spilled = min(1, max(0, (filter_bytes + tile_bytes) / _CACHE_BYTES - 1))
            filters = g.channels * outputs * (2 * _MEMORY_COST + (0.2 + 2 * spilled) * ceil_div(tiles, chunk))
            cache_penalty = 1 + 0.5 * min(2, tile_bytes / _CACHE_BYTES)
            products = step_cost * (g.channels + 2)
            yield products + transforms * cache_penalty + filters, choice.changed(chunk=chunk)
        if filter_bytes <= _CACHE_BYTES or g.channels % _WINOGRAD_BAND:
            continue
        # Large filters may instead be transformed a band of channels at a time, again for each chunk.
        for chunk in sorted({round_up(min(size, tiles), choice.rows) for size in (32, 64)}):
            spilled = min(
                1, max(0, plane_bytes * (chunk + _WINOGRAD_BAND) * panel_width / _CACHE_BYTES - 0.6)
            )
            filters = g.channels * outputs * (_MEMORY_COST / 2 + 4 * ceil_div(tiles, chunk))
            products = step_cost * g.channels * (1 + (1 + 4 * spilled) / _WINOGRAD_BAND)
            yield products + 2 * transforms + filters, choice.changed(chunk=chunk, band=_WINOGRAD_BAND)


def _rate_winograd_gradient(spec: PassSpec, g: Geometry, points: int) -> _Rated:
    """Rate the filters' gradient, by the cost for one cell of a tile.

    The cost has three terms: the products, the transforms, and storing the result of each split.
    """
    tiles, cores = winograd.tile_count(g, points), spec.device.cores
    width = spec.device.vector_width(spec.dtype, min(g.channels, g.filters))
    band_vectors = {min(vectors, ceil_div(g.filters, width)) for vectors in (2, 4, 8)}
    for vectors, chunk in itertools.product(band_vectors, (16, 32, 64)):
        edges = panel_edges(g.filters, width, vectors)
        bands, rows = len(edges) - 1, max(end - first for first, end in itertools.pairwise(edges))
        for step_cost, choice in _rate_winograd_blocks(spec, rows, g.channels, width, may_halve=False):
            panels = len(panel_edges(g.channels, width, choice.columns)) - 1
            # With few bands and panels, the tiles are split too, so that the cores get equal shares.
            splits = 1
            if bands * panels < 4 * cores:
                splits = min(tiles, cores // math.gcd(cores, bands * panels))
            # For each cell, a core works on the sums of one band and panel, and on a chunk of both operands.
            working_set = (vectors * width * choice.columns + chunk * (vectors + choice.columns)) * width
            cache_penalty = (
                1 + 0.5 * min(2, points**2 * working_set * spec.dtype.itemsize / _CACHE_BYTES) ** 2
            )
            transformed_vectors = choice.columns + _OUTPUT_TRANSFORM_FRACTION * vectors
            transforms = _TRANSFORM_COST * tiles * bands * panels * transformed_vectors
            products = bands * step_cost * tiles * (1 + 2 * cache_penalty / min(chunk, tiles))
            stores = splits * g.filters * ceil_div(g.channels, width) * _MEMORY_COST
            cost = products + transforms * cache_penalty + stores
            yield cost, choice.changed(chunk=chunk, splits=splits, band=vectors * width)


def _rate_gpu_products(spec: PassSpec) -> _Rated:
    """Rate the tiles and splits of a GPU's product, so that the cheapest keeps all compute units busy."""
    itemsize = spec.dtype.itemsize
    for shape in _product_shapes(spec):
        work = shape.blocks * shape.rows * shape.columns * shape.steps
        is_small = min(shape.rows, shape.columns) < _NARROW or work < _LITTLE_WORK
        classes = [(shape.rows, shape.steps)] if spec.kind == "gradient" else _pixel_classes(spec)
        for tile in (*_GPU_TILES, _SMALL_GPU_TILE) if is_small else _GPU_TILES:
            if tile.rows * tile.columns * itemsize <= _GPU_BLOCK_BYTES:
                yield from _rate_gpu_tile(spec, shape, classes, tile)


def _rate_gpu_tile(
    spec: PassSpec, shape: _ProductShape, classes: list[tuple[int, float]], tile: _GpuTile
) -> _Rated:
    """Rate one tile with each split of the sums and each depth of a slice; see ``product_gpu.cl``.

    `classes` has the rows and the steps of each class of pixels. A *wave* is as many work-groups as the
    device runs at once.
    """
    side, rows, columns = tile
    wave_size, result_size = spec.device.group_slots, math.prod(spec.result_shape)
    tiles_across = shape.blocks * ceil_div(shape.columns, side * columns)
    counts = [tiles_across * ceil_div(class_rows, side * rows) for class_rows, _ in classes]
    tiles = sum(counts)
    mean_steps = sum(count * steps for count, (_, steps) in zip(counts, classes, strict=True)) / tiles
    # A step consists of the multiply-adds, the local loads, and a share of the global loads.
    step_cost = side**2 * (rows * columns + (rows + columns) * (1 + 16 / side))
    # The sums are left whole, or split so that the work-groups fill one, two or four waves.
    most_splits = max(1, min(int(shape.steps) // _LEAST_SPLIT_STEPS, MOST_GPU_SPLITS))
    split_counts = {max(1, min(most_splits, waves * wave_size // tiles)) for waves in (0, 1, 2, 4)}
    # Deep slices save barriers, but take registers that the largest block needs.
    best_depth = 8 if rows * columns > 32 else 16
    for splits, depth in itertools.product(sorted(split_counts), (8, 16)):
        # Local memory holds two slices of both operands, each with 4 values of padding in a row.
        if 2 * depth * (side * (rows + columns) + 8) * spec.dtype.itemsize > _GPU_LOCAL_BYTES:
            continue
        waves = ceil_div(tiles * splits, wave_size) + _HALF_BUSY_ITEMS / side**2
        cost = waves * step_cost * (mean_steps / splits + _TILE_OVERHEAD_STEPS)
        if splits > 1 or shape.algorithm == "thin":  # A second launch adds up the parts, or transposes.
            cost += _GPU_LAUNCH_COST + _GPU_MEMORY_COST * 2 * splits * result_size / wave_size
        if depth != best_depth:
            cost *= 1.05
        if shape.algorithm == "thin":  # This algorithm may also have to make a padded copy of the images.
            cost *= 1.2
        yield cost, Choice(shape.algorithm, rows=rows, columns=columns, chunk=depth, splits=splits, side=side)


def _pixel_classes(spec: PassSpec) -> list[tuple[int, float]]:
    """Return the rows and the steps of each class of pixels (see `index_maps`). A tile lies in one class."""
    g, is_transposed = spec.geometry, spec.kind == "transposed"
    channels = g.group_filters if is_transposed else g.group_channels
    return [(pixels, taps * channels) for pixels, taps in index_maps.class_sizes(g, is_transposed)]
