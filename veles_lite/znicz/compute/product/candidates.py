"""The ways in which a pass can be computed on a device, the most promising first."""

from __future__ import annotations

import itertools
import math
import platform
from collections import Counter
from collections.abc import Iterator

from veles_lite.znicz.compute.product import depthwise, gpu_tiles, index_maps, winograd
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.stages import Choice, Task, panel_edges

ALGORITHMS = ("direct", "thin", "winograd", "overlap", "depthwise")

#: Register blocks as (rows, vectors), by the number of vector registers: Winograd's, and the direct ones.
_BLOCKS = {32: ((6, 4), (6, 3), (8, 2), (5, 2), (8, 1)), 16: ((6, 2), (4, 3), (8, 1))}
_DIRECT_BLOCKS = {32: ((6, 4), (5, 4), (8, 2), (4, 4), (1, 4)), 16: ((6, 2), (4, 3), (5, 2), (1, 4))}
#: The steps in a tile of the direct product. A gradient packs A for each tile, so wants them wider.
_CHUNKS, _GRADIENT_CHUNKS, _SPLIT_CHUNKS = (512, 256, 1024), (256, 128, 512), (128, 64, 256)
#: A core's second-level cache, as far as it is safe to count on.
_CACHE_BYTES = 768 * 1024
#: Costs, in vector multiply-adds: of transforming one vector of a tile, and of moving one through memory.
_TRANSFORM_COST = 5
_MEMORY_COST = 10
_BUILD_COST = 20_000
#: The channels of large filters that are transformed at a time.
_WINOGRAD_BAND = 32


def candidates(task: Task) -> list[Choice]:
    """Every algorithm that applies, each with several settings, by estimated cost."""
    rated = [
        *_depthwise(task),
        *(
            _cpu_products(task)
            if task.device.profile == "cpu"
            else gpu_tiles.rated(task, _product_shapes(task))
        ),
    ]
    if task.device.profile == "cpu" and not task.halves and winograd.applies(task.geometry):
        rated += _winograd(task)
    return list(dict.fromkeys(choice for _, choice in sorted(rated, key=lambda pair: pair[0])))


def _depthwise(task: Task) -> Iterator[tuple[float, Choice]]:
    g = task.geometry
    if depthwise.applies(g) and g.groups > 1:
        part_pixels = 256 if task.device.profile == "cpu" else 128
        splits = (
            max(1, min(g.batch * g.y.outputs, g.pixels // part_pixels, 1024))
            if task.kind == "gradient"
            else 1
        )
        yield 0, Choice("depthwise", task.device.lanes(task.dtype, g.channels), splits=splits)


def _product_shapes(task: Task) -> Iterator[tuple[str, int, int, int, float]]:
    """The algorithm; its blocks, with their rows and columns; and the steps that each row sums over."""
    g = task.geometry
    real = _real_share(g.y) * _real_share(g.x)
    if task.kind == "forward":
        yield "direct", g.groups, g.pixels, g.group_filters, g.depth * real
    elif task.kind == "transposed":
        pixels = math.prod(g.input_shape[:3])
        yield (
            "direct",
            g.groups,
            pixels,
            g.group_channels,
            g.pixels * g.taps * g.group_filters * real / pixels,
        )
    else:
        run = index_maps.gradient_run(g)
        yield "direct", g.groups * g.taps // run, g.group_filters, run * g.group_channels, g.pixels * real
        yield "thin", g.groups, g.depth, g.group_filters, g.pixels


def _real_share(axis: Axis) -> float:
    """The share of all taps that fall inside the image."""
    starts = range(-axis.before, axis.outputs * axis.stride - axis.before, axis.stride)
    real = sum(0 <= start + tap * axis.dilation < axis.size for start in starts for tap in range(axis.taps))
    return real / (axis.outputs * axis.taps)


def _registers(task: Task) -> int:
    has_avx512 = task.device.vector_width(task.dtype) * task.dtype.itemsize == 64
    return 32 if has_avx512 or platform.machine().lower() in ("aarch64", "arm64") else 16


def register_blocks(task: Task) -> tuple[tuple[int, int], ...]:
    return _DIRECT_BLOCKS[_registers(task)]


def _blocks(
    task: Task, rows: int, columns: int, narrowest: int, may_narrow: bool = True
) -> Iterator[tuple[float, Choice]]:
    """Register blocks, each with the cost of one step over `rows` by `columns`."""
    full = task.device.vector_width(task.dtype)
    widest = task.device.vector_width(task.dtype, narrowest)
    # Half the width wastes fewer lanes, which pays where a processor splits its widest vectors anyway.
    widths = (widest, widest // 2) if may_narrow and widest == full and columns % widest else (widest,)
    for width, (block_rows, vectors) in itertools.product(widths, _BLOCKS[_registers(task)]):
        if vectors == 1 and columns % width:  # No room for the vector that steps back.
            continue
        block_rows = min(block_rows, 1 << (rows - 1).bit_length())
        blocks = -(-rows // block_rows) * (len(panel_edges(columns, width, vectors)) - 1)
        cost = blocks * (block_rows * vectors + (block_rows + vectors) / 8 + 1)
        yield cost, Choice("direct", width, block_rows, vectors)


def _direct_blocks(task: Task, rows: int, columns: int) -> Iterator[tuple[float, Choice]]:
    """The same for the direct product, whose one build has a block for each narrower panel too."""
    full, widest = task.device.vector_width(task.dtype), task.device.vector_width(task.dtype, columns)
    widths = (widest, widest // 2) if widest == full > 1 and columns % widest else (widest,)
    for width, (block_rows, most) in itertools.product(widths, register_blocks(task)):
        most = most if widest == full else 2
        edges = panel_edges(columns, width, most)
        panels = Counter(-(-(end - first) // width) for first, end in itertools.pairwise(edges))
        # A multiply-add takes as long as 8 take to start.
        cost = sum(n * (max(8, block_rows * v) + (block_rows + v) / 4 + 1) for v, n in panels.items())
        yield -(-rows // block_rows) * cost, Choice("direct", width, block_rows, most)


def _cpu_products(task: Task) -> Iterator[tuple[float, Choice]]:
    g, cores = task.geometry, task.device.cores
    # Small parts are cheap to add, and let each core read only its own share of the images.
    is_split = task.kind == "gradient" and 3 * cores * g.filters * g.depth < g.pixels * min(
        g.depth, g.filters
    )
    splits = max(1, min(cores, g.pixels // 128)) if is_split else 1
    chunks = _SPLIT_CHUNKS if splits > 1 else _GRADIENT_CHUNKS if task.kind == "gradient" else _CHUNKS
    for algorithm, blocks, rows, columns, steps in _product_shapes(task):
        for index, (step_cost, choice) in enumerate(_direct_blocks(task, rows, columns)):
            cost = blocks * step_cost * (steps + 4)
            if index:  # Any block but the usual one is another build, which has to repay itself.
                cost = 1.02 * cost + _BUILD_COST
            if algorithm == "thin":  # The transposing sum and the padded copy go value by value.
                cost += 4 * g.filters * g.depth + math.prod(g.input_shape) * (g.with_padding_included() != g)
            for rank, chunk in enumerate(chunks):
                yield cost * 1.02**rank, choice.changed(algorithm=algorithm, chunk=chunk, splits=splits)


def _winograd(task: Task) -> Iterator[tuple[float, Choice]]:
    g = winograd.flipped(task.geometry) if task.kind == "transposed" else task.geometry
    # Larger tiles round more coarsely. These sizes stay within about 1e-5 of the largest value.
    for points in (p for p in winograd.POINTS if g.y.taps < p <= g.y.taps + 4):
        rate = _winograd_gradient if task.kind == "gradient" else _winograd_images
        for cost, choice in rate(task, g, points):
            yield cost * points**2, choice.changed(algorithm="winograd", points=points)
        if task.kind == "transposed" and task.activation.is_linear:
            # Whole images go to each core, and adding to a tile costs more than storing it.
            idle = -(-g.batch // task.device.cores) * task.device.cores / g.batch
            own_tiles = g._replace(y=task.geometry.y, x=task.geometry.x)
            for cost, choice in _winograd_images(task, own_tiles, points):
                if not choice.band:
                    yield 1.15 * idle * cost * points**2, choice.changed(algorithm="overlap", points=points)


def _winograd_images(task: Task, g: Geometry, points: int) -> Iterator[tuple[float, Choice]]:
    tiles = winograd.tile_count(g, points)
    for step_cost, choice in _blocks(task, tiles, g.filters, min(g.channels, g.filters)):
        inputs, outputs = -(-g.channels // choice.width), -(-g.filters // choice.width)
        transforms = _TRANSFORM_COST * tiles * (inputs + 0.7 * outputs)
        plane_bytes = points**2 * task.dtype.itemsize
        filter_bytes = plane_bytes * g.channels * g.filters
        for chunk in sorted({-(-size // choice.rows) * choice.rows for size in (8, 16, 24, 32, 48)}):
            tile_bytes = plane_bytes * chunk * (g.channels + choice.width * choice.columns)
            # Filters that do not fit the cache come from further away for each chunk.
            spilled = min(1, max(0, (filter_bytes + tile_bytes) / _CACHE_BYTES - 1))
            filters = g.channels * outputs * (2 * _MEMORY_COST + (0.2 + 2 * spilled) * -(-tiles // chunk))
            crowding = 1 + 0.5 * min(2, tile_bytes / _CACHE_BYTES)
            yield step_cost * (g.channels + 2) + transforms * crowding + filters, choice.changed(chunk=chunk)
        if filter_bytes <= _CACHE_BYTES or g.channels % _WINOGRAD_BAND:
            continue
        for chunk in sorted({-(-min(size, tiles) // choice.rows) * choice.rows for size in (32, 64)}):
            panel = choice.width * choice.columns
            spilled = min(1, max(0, plane_bytes * (chunk + _WINOGRAD_BAND) * panel / _CACHE_BYTES - 0.6))
            filters = g.channels * outputs * (_MEMORY_COST / 2 + 4 * -(-tiles // chunk))
            products = step_cost * g.channels * (1 + (1 + 4 * spilled) / _WINOGRAD_BAND)
            yield products + 2 * transforms + filters, choice.changed(chunk=chunk, band=_WINOGRAD_BAND)


def _winograd_gradient(task: Task, g: Geometry, points: int) -> Iterator[tuple[float, Choice]]:
    tiles, cores = winograd.tile_count(g, points), task.device.cores
    width = task.device.vector_width(task.dtype, min(g.channels, g.filters))
    for vectors, chunk in itertools.product(
        {min(v, -(-g.filters // width)) for v in (2, 4, 8)}, (16, 32, 64)
    ):
        edges = panel_edges(g.filters, width, vectors)
        bands, rows = len(edges) - 1, max(end - first for first, end in itertools.pairwise(edges))
        for step_cost, choice in _blocks(task, rows, g.channels, width, may_narrow=False):
            panels = len(panel_edges(g.channels, width, choice.columns)) - 1
            splits = min(tiles, cores // math.gcd(cores, bands * panels) if bands * panels < 4 * cores else 1)
            held = (vectors * width * choice.columns + chunk * (vectors + choice.columns)) * width
            crowding = 1 + 0.5 * min(2, points**2 * held * task.dtype.itemsize / _CACHE_BYTES) ** 2
            transforms = _TRANSFORM_COST * tiles * bands * panels * (choice.columns + 0.7 * vectors)
            products = bands * step_cost * tiles * (1 + 2 * crowding / min(chunk, tiles))
            back = splits * g.filters * -(-g.channels // width) * _MEMORY_COST
            yield (
                products + transforms * crowding + back,
                choice.changed(chunk=chunk, splits=splits, band=vectors * width),
            )
