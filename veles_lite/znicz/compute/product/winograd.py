"""The three passes by Winograd's method, for square filters at stride 1 on a CPU; see ``winograd.cl``.

The images are cut into square *tiles*. Tiles and filters are transformed, so that their convolution becomes
one matrix product for each cell of a tile. The matrices of one such product make up a *plane*.

The transposed pass has two algorithms. ``"winograd"`` is the forward pass with flipped filters.
``"overlap"`` cuts the errors into tiles instead, which takes fewer tiles where the layer has no padding.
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
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec, panel_edges, vector_starts
from veles_lite.znicz.compute.product.split_sums import SplitSum
from veles_lite.znicz.compute.product.stages import (
    Stage,
    filter_panels_stage,
    packing_stage,
    rounded_weights_stage,
)

#: The positive interpolation points for each side of a tile. Points near 1 keep rounding errors small.
POINTS = {4: (1.0,), 6: (math.sqrt(0.5), math.sqrt(2)), 8: (0.5, 1.0, 2.0)}
#: A core keeps its transformed errors for the next panel, if they take at most this much of the cache.
_KEPT_ERROR_BYTES = 4 << 20


def applies(spec: PassSpec) -> bool:
    """Whether Winograd's method can compute the pass."""
    g = spec.geometry
    if spec.device.profile != "cpu" or spec.rounds_operands:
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


def build(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the forward or the transposed pass."""
    if choice.algorithm == "overlap":
        return _build_overlap(spec, choice)
    g = spec.geometry if spec.kind == "forward" else flipped(spec.geometry)
    edges = panel_edges(g.filters, choice.width, choice.columns)
    panels, panel_width, cores = len(edges) - 1, choice.panel_width, spec.device.cores
    stage_weights, layout = _filter_stage(spec, g, choice, edges)

    blocks = ceil_div(tile_count(g, choice.points), choice.rows)
    # Cores that divide the panels all transform the same tiles, so they do that only where tiles are few.
    has_few_tiles = blocks * choice.rows <= choice.chunk * cores // 2 + choice.chunk // 2
    cores_per_tile = math.gcd(panels, cores) if has_few_tiles else 1
    workers = min(cores // cores_per_tile, blocks) * cores_per_tile
    # A core's scratch memory holds the transformed tiles, the products, and the band of filters, if any.
    depth = choice.band or g.channels
    values_per_cell = g.channels // depth * _plane_stride(choice.chunk * depth)
    values_per_cell += _plane_stride(choice.chunk * panel_width)
    values_per_cell += _plane_stride(depth * panel_width) if choice.band else 0
    kernel = _build_kernel(spec, g, choice, "winograd", spec.activation.defines).over([workers], [1])
    scratch = spec.shared_scratch("tiles", workers, choice.points**2, values_per_cell)
    kernel.bind_last(scratch, spec.table(edges), cores_per_tile, *layout)

    def launch(
        images: Array, weights: Array, bias: Array | None, output: Array, addend: Array | None = None
    ) -> None:
        kernel(images, stage_weights(weights), bias, addend, output)

    return launch


def _build_overlap(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the transposed pass that tiles the errors, and adds up overlapping tiles of the result."""
    g, panel_width = spec.geometry, choice.panel_width
    edges = panel_edges(g.channels, choice.width, choice.columns)
    stage_weights, _ = _filter_stage(spec, flipped(g), choice, edges)
    workers = min(spec.device.cores, g.batch)
    values_per_cell = _plane_stride(choice.chunk * g.filters) + _plane_stride(choice.chunk * panel_width)
    scratch = spec.shared_scratch("tiles", workers, choice.points**2, values_per_cell)
    kernel = _build_kernel(spec, g, choice, "winograd_overlap", {}).over([workers], [1])
    kernel.bind_last(scratch, spec.table(edges), len(edges) - 1)

    def launch(errors: Array, weights: Array, bias: Array | None, images: Array) -> None:
        kernel(errors, stage_weights(weights), bias, images)

    return launch


def build_gradient(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the filters' gradient."""
    g, panel_width = spec.geometry, choice.panel_width
    bands = panel_edges(g.filters, choice.width, choice.band // choice.width)
    panels = panel_edges(g.channels, choice.width, choice.columns)
    counts = len(bands) - 1, len(panels) - 1, choice.splits
    workers = min(spec.device.cores, math.prod(counts))
    chunks = ceil_div(tile_count(g, choice.points), choice.splits * choice.chunk)
    error_plane = _plane_stride(choice.chunk * choice.band + choice.rows)
    # Transformed errors can be used again only by a core that computes several panels of one band.
    is_reused = len(panels) > 2 and math.prod(counts) > workers
    error_bytes = chunks * error_plane * choice.points**2 * spec.dtype.itemsize
    keeps_errors = is_reused and error_bytes <= _KEPT_ERROR_BYTES
    # A core's scratch memory holds the transformed images, the transformed errors, and the sums.
    values_per_cell = _plane_stride(choice.chunk * panel_width)
    values_per_cell += error_plane * (chunks if keeps_errors else 1)
    values_per_cell += _plane_stride(round_up(choice.band, choice.rows) * panel_width)
    kernel = _build_kernel(spec, g, choice, "winograd_gradient", {}).over([workers], [1])
    kernel.bind_last(
        spec.shared_scratch("tiles", workers, choice.points**2, values_per_cell),
        *map(spec.table, (bands, panels)),
        *counts,
        keeps_errors,
    )
    total = SplitSum(spec, choice.splits, g.filters * g.depth)

    def launch(images: Array, errors: Array, result: Array) -> None:
        kernel(images, errors, total.target(result))
        total.finish(result)

    return launch


def _filter_stage(
    spec: PassSpec, g: Geometry, choice: Choice, edges: list[int]
) -> tuple[Stage, tuple[Array | int, ...]]:
    """Return the stage that gives the filters as the kernel reads them, and the arguments ``LAYOUT``.

    Those arguments say where each filter's taps lie before the transform. If the choice has a band, the main
    kernel transforms the filters itself, so the stage leaves them untransformed.
    """
    panels, panel_width = len(edges) - 1, choice.panel_width
    if spec.kind == "forward":
        # Without a band, only the transformed filters are worth keeping, and not the packed ones before them.
        packing = spec if choice.band else dataclasses.replace(spec, keeps_packed_weights=False)
        columns = vector_starts(edges, choice)[..., None] + np.arange(choice.width)
        pack = filter_panels_stage(packing, columns.reshape(panels, -1), choice.width)
        origins = np.arange(panels)[:, None] * g.depth * panel_width + np.arange(0, panel_width, choice.width)
        strides = g.channels * panel_width, panel_width
    else:  # The columns of this pass are the layer's channels, which lie side by side in the weights.
        pack, origins, tap_stride = rounded_weights_stage(spec), vector_starts(edges, choice), g.filters
        if choice.algorithm != "overlap":  # The filters are flipped by reading their taps backwards.
            origins, tap_stride = origins + (g.taps - 1) * g.filters, -g.filters
        strides = tap_stride, g.taps * g.filters
    layout = spec.table(origins), panels, *strides
    if choice.band:
        return pack, layout
    kernel = _build_kernel(spec, g, choice, "winograd_filters", spec.activation.defines, source="winograd")
    kernel.spread(panels * g.channels, choice.points**2 * panel_width).bind_last(*layout)
    shape = panels, choice.points**2, _plane_stride(g.channels * panel_width)
    order = spec.kind, g.taps, tuple(edges), choice.width, strides
    return packing_stage(spec, "transformed filters", order, kernel, shape, pack), layout


def _plane_stride(values: int) -> int:
    """Return the stride of planes that hold `values` each. It must equal the kernels' ``PLANE``.

    The stride is an odd number of cache lines of 16 values, so that planes fall into different cache sets.
    """
    return (values + 15) // 32 * 32 + 16


def _build_kernel(
    spec: PassSpec, g: Geometry, choice: Choice, name: str, defines: dict[str, Any], source: str | None = None
) -> Kernel:
    sizes = {"BATCH": g.batch, "HEIGHT": g.y.size, "LENGTH": g.x.size, "CHANNELS": g.channels}
    sizes |= {"OUT_HEIGHT": g.y.outputs, "OUT_LENGTH": g.x.outputs, "FILTERS": g.filters}
    sizes |= {"TOP": g.y.before, "LEFT": g.x.before, "CHUNK": choice.chunk}
    defines = defines | choice.block_defines | spec.hot_defines
    defines |= {"TAPS": g.y.taps, "BAND": choice.band} | _constants(choice.points)
    return spec.kernel(name, defines, source, sizes=sizes, elements=g.pixels * g.filters)


def _constants(points: int) -> dict[str, Any]:
    """Return the tables of ``winograd_transforms.cl``: the constants of its transforms.

    The points come in pairs +p and -p, so the Lagrange polynomials are written in the variable's square.
    ``ALL_ROOTS`` has the coefficients of the polynomial that is 0 at all pairs, and ``OTHER_ROOTS`` those of
    each polynomial that leaves out one pair. ``SCALES`` has the reciprocals of Lagrange's denominators.
    """
    positive = np.array(POINTS[points])
    finite = np.array([0, *(sign * point for point in positive for sign in (1, -1))])
    tables = {
        "POWERS": positive[:, None] ** np.arange(points),
        "ALL_ROOTS": polyfromroots(positive**2),
        "OTHER_ROOTS": [polyfromroots(np.delete(positive, index) ** 2) for index in range(len(positive))],
        "SCALES": [*(1 / np.prod(point - np.delete(finite, index)) for index, point in enumerate(finite)), 1],
    }
    return {"POINTS": points} | {name: _initialiser(table) for name, table in tables.items()}


def _initialiser(values: Any) -> str:
    """Return nested lists of numbers as the initialiser of a C array."""
    if np.ndim(values) == 0:
        return f"REAL({float(values)!r})"
    return "{" + ", ".join(map(_initialiser, values)) + "}"
