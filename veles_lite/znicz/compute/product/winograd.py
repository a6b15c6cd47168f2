"""The three passes by Winograd's method, for square filters at stride 1 on a CPU; see ``winograd.cl``.

The images are cut into square *tiles*. Tiles and filters are transformed, so that their convolution becomes
one matrix product for each cell of a tile. The matrices of one such product make up a *plane*.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.task import (
    Choice,
    Launcher,
    SplitSum,
    Stage,
    Task,
    packed_filters,
    packed_weights,
    panel_edges,
    staged_weights,
    vector_starts,
)

#: The positive interpolation points for each side of a tile. Spread evenly about 1, they round little.
POINTS = {4: (1.0,), 6: (math.sqrt(0.5), math.sqrt(2)), 8: (0.5, 1.0, 2.0)}
#: A core keeps its transformed errors for the next panel, if they fit this share of the last-level cache.
_KEPT_ERROR_BYTES = 4 << 20


def applies(task: Task) -> bool:
    """Whether Winograd's method can compute the pass."""
    g = task.geometry
    if task.device.profile != "cpu" or task.halves:
        return False
    is_plain = g.groups == g.y.stride == g.x.stride == g.y.dilation == g.x.dilation == 1
    return is_plain and g.y.taps == g.x.taps and 2 <= g.y.taps < max(POINTS)


def flipped(g: Geometry) -> Geometry:
    """Return the convolution that, with flipped filters, is the transposed pass of `g`.

    Its padding may be negative.
    """

    def flip(axis: Axis) -> Axis:
        return Axis(
            axis.outputs, axis.taps, before=axis.taps - 1 - axis.before, after=axis.taps - 1 - axis.after
        )

    return Geometry(g.batch, g.filters, g.channels, flip(g.y), flip(g.x))


def tile_count(g: Geometry, points: int) -> int:
    """Return how many tiles with a side of `points` cover the whole batch."""
    side = points - g.y.taps + 1
    return g.batch * ceil_div(g.y.outputs, side) * ceil_div(g.x.outputs, side)


def build(task: Task, choice: Choice) -> Launcher:
    """Build the forward or the transposed pass."""
    if choice.algorithm == "overlap":
        return _build_overlap(task, choice)
    g = task.geometry if task.kind == "forward" else flipped(task.geometry)
    edges = panel_edges(g.filters, choice.width, choice.columns)
    panels, panel, cores = len(edges) - 1, choice.columns * choice.width, task.device.cores
    filters, layout = _filters(task, g, choice, edges)

    blocks = ceil_div(tile_count(g, choice.points), choice.rows)
    # Cores that divide the panels all transform the same tiles, so they do that only where tiles are few.
    has_few_tiles = blocks * choice.rows <= choice.chunk * cores // 2 + choice.chunk // 2
    shares = math.gcd(panels, cores) if has_few_tiles else 1
    workers = min(cores // shares, blocks) * shares
    depth = choice.band or g.channels
    planes = g.channels // depth * _plane(choice.chunk * depth) + _plane(choice.chunk * panel)
    planes += _plane(depth * panel) if choice.band else 0
    kernel = _kernel(task, g, choice, "winograd", task.activation.defines).over([workers], [1])
    scratch = task.shared_scratch("tiles", workers, choice.points**2, planes)
    kernel.bind_last(scratch, task.table(edges), shares, *layout)

    def launch(
        images: Array, weights: Array, bias: Array | None, output: Array, addend: Array | None = None
    ) -> None:
        kernel(images, filters(weights), bias, addend, output)

    return launch


def _build_overlap(task: Task, choice: Choice) -> Launcher:
    """Build the transposed pass that tiles the errors, and adds up overlapping tiles of the result."""
    g, panel = task.geometry, choice.columns * choice.width
    edges = panel_edges(g.channels, choice.width, choice.columns)
    (filters, _), workers = _filters(task, flipped(g), choice, edges), min(task.device.cores, g.batch)
    planes = _plane(choice.chunk * g.filters) + _plane(choice.chunk * panel)
    scratch = task.shared_scratch("tiles", workers, choice.points**2, planes)
    kernel = _kernel(task, g, choice, "winograd_overlap", {}).over([workers], [1])
    kernel.bind_last(scratch, task.table(edges), len(edges) - 1)

    def launch(errors: Array, weights: Array, bias: Array | None, images: Array) -> None:
        kernel(errors, filters(weights), bias, images)

    return launch


def build_gradient(task: Task, choice: Choice) -> Launcher:
    """Build the filters' gradient."""
    g, panel = task.geometry, choice.columns * choice.width
    bands = panel_edges(g.filters, choice.width, choice.band // choice.width)
    panels = panel_edges(g.channels, choice.width, choice.columns)
    counts = len(bands) - 1, len(panels) - 1, choice.splits
    workers = min(task.device.cores, math.prod(counts))
    chunks = ceil_div(tile_count(g, choice.points), choice.splits * choice.chunk)
    errors = _plane(choice.chunk * choice.band + choice.rows)
    is_reused = len(panels) > 2 and math.prod(counts) > workers
    keeps_errors = is_reused and chunks * errors * choice.points**2 * task.dtype.itemsize <= _KEPT_ERROR_BYTES
    planes = _plane(choice.chunk * panel) + errors * (chunks if keeps_errors else 1)
    planes += _plane(round_up(choice.band, choice.rows) * panel)
    kernel = _kernel(task, g, choice, "winograd_gradient", {}).over([workers], [1])
    kernel.bind_last(
        task.shared_scratch("tiles", workers, choice.points**2, planes),
        *map(task.table, (bands, panels)),
        *counts,
        keeps_errors,
    )
    total = SplitSum(task, choice.splits, g.filters * g.depth)

    def launch(images: Array, errors: Array, result: Array) -> None:
        kernel(images, errors, total.target(result))
        total.finish(result)

    return launch


def _filters(
    task: Task, g: Geometry, choice: Choice, edges: list[int]
) -> tuple[Stage, tuple[Array | int, ...]]:
    """Return the stage that gives the filters as the kernel reads them, and the arguments ``LAYOUT``.

    Those arguments say where each filter's taps lie before the transform.
    """
    panels, panel = len(edges) - 1, choice.columns * choice.width
    if task.kind == "forward":
        # Without a band, the packed filters are only a step towards the transformed ones, and are not kept.
        packing = task if choice.band else dataclasses.replace(task, keeps_filters=False)
        columns = vector_starts(edges, choice)[..., None] + np.arange(choice.width)
        pack = packed_filters(packing, columns.reshape(panels, -1), choice.width)
        origins = np.arange(panels)[:, None] * g.depth * panel + np.arange(0, panel, choice.width)
        strides = g.channels * panel, panel
    else:  # The columns of this pass are the layer's channels, which lie side by side in the weights.
        pack, origins, tap_stride = staged_weights(task), vector_starts(edges, choice), g.filters
        if choice.algorithm != "overlap":  # The filters are flipped by reading their taps backwards.
            origins, tap_stride = origins + (g.taps - 1) * g.filters, -g.filters
        strides = tap_stride, g.taps * g.filters
    layout = task.table(origins), panels, *strides
    if choice.band:
        return pack, layout
    kernel = _kernel(task, g, choice, "winograd_filters", task.activation.defines, source="winograd")
    kernel.spread(panels * g.channels, choice.points**2 * panel).bind_last(*layout)
    shape = panels, choice.points**2, _plane(g.channels * panel)
    order = task.kind, g.taps, tuple(edges), choice.width, strides
    return packed_weights(task, "transformed filters", order, kernel, shape, pack), layout


def _plane(values: int) -> int:
    """Return the stride of planes that hold `values` each. It must equal the kernels' ``PLANE``."""
    return (values + 15) // 32 * 32 + 16


def _kernel(
    task: Task, g: Geometry, choice: Choice, name: str, defines: dict[str, Any], source: str | None = None
) -> Kernel:
    sizes = {"BATCH": g.batch, "HEIGHT": g.y.size, "LENGTH": g.x.size, "CHANNELS": g.channels}
    sizes |= {"OUT_HEIGHT": g.y.outputs, "OUT_LENGTH": g.x.outputs, "FILTERS": g.filters}
    sizes |= {"TOP": g.y.before, "LEFT": g.x.before, "CHUNK": choice.chunk}
    defines = defines | choice.block_defines | task.hot_defines
    defines |= {"TAPS": g.y.taps, "BAND": choice.band} | _constants(choice.points)
    return task.kernel(name, defines, source, sizes=sizes, elements=g.pixels * g.filters)


def _constants(points: int) -> dict[str, Any]:
    """Return the tables of ``winograd_transforms.cl``: Lagrange polynomials in the variable's square."""
    positive = np.array(POINTS[points])
    finite = np.array([0, *(sign * point for point in positive for sign in (1, -1))])
    tables = {
        "POWERS": positive[:, None] ** np.arange(points),
        "WHOLE": polyfromroots(positive**2),
        "OTHERS": [polyfromroots(np.delete(positive, index) ** 2) for index in range(len(positive))],
        "SCALES": [*(1 / np.prod(point - np.delete(finite, index)) for index, point in enumerate(finite)), 1],
    }
    return {"POINTS": points} | {name: _initialiser(table) for name, table in tables.items()}


def _initialiser(values: Any) -> str:
    """Return nested lists of numbers as the initialiser of a C array."""
    return (
        f"REAL({float(values)!r})" if np.ndim(values) == 0 else f"{{{', '.join(map(_initialiser, values))}}}"
    )
