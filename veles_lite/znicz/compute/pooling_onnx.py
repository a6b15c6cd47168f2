"""Exports the pooling layers as ONNX operators.

Runtimes disagree on ``ceil_mode``, so windows that are clipped at an edge get explicit padding instead. Where
ONNX's pooling operators fall short, as in finding a window's winner, the cells are gathered by a fixed table.
The *winner* of a window is the cell that max pooling takes. `windows` explains the words *cell* and *tap*.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.net.onnx import Builder, Port, in_unit_layout, planar
from veles_lite.znicz.compute.windows import Windows, average_divisors

if TYPE_CHECKING:
    from veles_lite.znicz.depooling import Depooling
    from veles_lite.znicz.pooling import OffsetPooling, Pooling


def _onnx_attributes(windows: Windows) -> dict[str, list[int]]:
    """Return the windows as the attributes of a pooling or convolution operator."""
    axes = windows.rows, windows.columns
    ends = [max(0, (axis.count - 1) * axis.stride + axis.span - axis.before - axis.size) for axis in axes]
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [*(axis.before for axis in axes), *ends],
    }


def _is_padding_supported(window: dict[str, list[int]]) -> bool:
    """Return whether the padding is smaller than the window, as runtimes require for pooling."""
    sizes = [*window["kernel_shape"], *window["kernel_shape"]]  # The pads are top, left, bottom and right.
    return all(pad < size for pad, size in zip(window["pads"], sizes, strict=True))


def _sum_windows(graph: Builder, windows: Windows, x: str) -> str:
    """Sum each window of the NCHW images `x`, by a depthwise convolution with ones."""
    window = _onnx_attributes(windows)
    ones = np.ones((windows.channels, 1, *window["kernel_shape"]))
    return graph.node("Conv", x, ones, group=windows.channels, **window)


def _cell_table(windows: Windows) -> np.ndarray:
    """Return the pixel at each tap of each window, with -1 in the padding."""
    rows, columns = windows.rows, windows.columns
    pixels = np.arange(rows.size * columns.size).reshape(1, rows.size, columns.size)
    table = np.full((1, rows.count, columns.count, len(windows.taps)), -1)
    for index, tap in enumerate(windows.taps):
        table[..., index][tap.windows] = pixels[tap.cells]
    return table.reshape(-1, len(windows.taps))


def _scores(graph: Builder, unit: OffsetPooling, x: str) -> str:
    """Return the values by which the cells of a window compete."""
    if unit.BY_MAGNITUDE:
        return graph.node("Abs", x)
    return graph.node("Relu", x) if unit.IGNORES_NEGATIVES else x


def _cells_and_winners(graph: Builder, unit: OffsetPooling, pixels: str) -> tuple[str, str]:
    """Gather (batch, pixels, channels) into (batch, windows, taps, channels), with a mask of the winners.

    No index depends on the data, so the exported model can be imported again.
    """
    node, table = graph.node, _cell_table(unit.windows_)
    # Of equal cells the first wins. So a tap in the padding can be a copy of the window's first real tap.
    first_real_taps = (table >= 0).argmax(1)[:, None]
    taps = np.where(table < 0, first_real_taps, np.arange(table.shape[1]))
    cells = node("Gather", pixels, np.take_along_axis(table, taps, 1), axis=1)
    scores, ranks = _scores(graph, unit, cells), taps[..., None].astype(np.float32)
    is_best = node("Equal", scores, node("ReduceMax", scores, axes=[2]))
    winner = node("ReduceMin", node("Where", is_best, ranks, math.inf), axes=[2])
    return cells, node("Equal", winner, np.arange(table.shape[1], dtype=np.float32)[:, None])


def _occurrences(table: np.ndarray, pixel_count: int) -> np.ndarray:
    """Return a row for each pixel, with its indices in the flattened `table`.

    Short rows are padded with ``table.size``, so a caller appends one neutral entry to what it gathers from.
    """
    occurrences = np.full((pixel_count, table.shape[1]), table.size)
    windows, taps = np.nonzero(table >= 0)
    occurrences[table[windows, taps], taps] = windows * table.shape[1] + taps
    return np.sort(occurrences)[:, : (occurrences < table.size).sum(1).max()]


def _as_pixels(graph: Builder, x: Port, channels: int) -> str:
    return in_unit_layout(graph, x, math.prod(x.shape) // channels, channels)


def _from_pixels(graph: Builder, unit: Pooling | Depooling, pixels: str) -> Port:
    return unit.output_port(graph.node("Reshape", pixels, [0, *unit.output.shape[1:]]))


def _pool_adaptively(graph: Builder, windows: Windows, images: str, is_sum: bool) -> str:
    """Pool along each axis in turn. Short windows repeat their last cell, or for a sum add zeros."""
    if is_sum:
        images = graph.node("Pad", images, [0, 0, 0, 0, 0, 0, 1, 1])
    for onnx_axis, axis in ((2, windows.rows), (3, windows.columns)):
        taps, starts = np.arange(axis.kernel), axis.starts[:, None]
        lengths = axis.cell_counts(with_padding=False)[:, None]
        table = np.where(taps < lengths, starts + taps, axis.size if is_sum else starts + lengths - 1)
        cells = graph.node("Gather", images, table, axis=onnx_axis)
        if is_sum:
            images = graph.node("ReduceSum", cells, [onnx_axis + 1], keepdims=0)
        else:
            images = graph.node("ReduceMax", cells, axes=[onnx_axis + 1], keepdims=0)
    return images


def maximum(graph: Builder, unit: OffsetPooling, x: Port) -> Port:
    """Export a layer that takes the largest value or magnitude of each window."""
    if unit.windows_.is_adaptive:
        maxima = _pool_adaptively(graph, unit.windows_, planar(graph, x), is_sum=False)
        return unit.output_port(maxima, is_planar=True)
    if unit.BY_MAGNITUDE:
        cells, wins = _cells_and_winners(graph, unit, _as_pixels(graph, x, unit.n_channels))
        return _from_pixels(graph, unit, graph.node("ReduceSum", graph.node("Where", wins, cells, 0.0), [2]))
    images, window = planar(graph, x), _onnx_attributes(unit.windows_)
    if not _is_padding_supported(window):
        top, left, bottom, right = window.pop("pads")
        images = graph.node("Pad", images, [0, 0, top, left, 0, 0, bottom, right], -math.inf)
    return unit.output_port(graph.node("MaxPool", images, **window), is_planar=True)


def average(graph: Builder, unit: Pooling, x: Port) -> Port:
    """Export a layer that takes the mean of each window."""
    images, windows, divisors = planar(graph, x), unit.windows_, average_divisors(unit)
    if windows.is_adaptive:
        sums = _pool_adaptively(graph, windows, images, is_sum=True)
        return unit.output_port(graph.node("Div", sums, divisors[..., 0]), is_planar=True)
    window = _onnx_attributes(windows)
    if window.pop("dilations") == [1, 1] and _is_padding_supported(window):
        # AveragePool divides by the real cells or by the whole window. It serves if either fits everywhere.
        for include_pad, counts in ((0, windows.cell_counts()), (1, math.prod(window["kernel_shape"]))):
            if (divisors == counts).all():
                means = graph.node("AveragePool", images, count_include_pad=include_pad, **window)
                return unit.output_port(means, is_planar=True)
    sums = _sum_windows(graph, windows, images)
    return unit.output_port(graph.node("Div", sums, divisors[..., 0]), is_planar=True)


def as_sequence(graph: Builder, unit: Pooling, x: Port, pool: Callable[..., Port]) -> Port:
    """Export a layer over steps with `pool`, as if the sequence were an image that is one cell wide."""
    (_, steps, _, channels), count = unit.windows_.input_shape, unit.windows_.rows.count
    lines = graph.node("Transpose", in_unit_layout(graph, x, steps, channels), perm=[0, 2, 1])
    images = Port(graph.node("Reshape", lines, [0, channels, steps, 1]), (steps, 1, channels), is_planar=True)
    pooled = graph.node("Reshape", pool(graph, unit, images).name, [0, channels, count])
    return unit.output_port(graph.node("Transpose", pooled, perm=[0, 2, 1]))


def _nonzero_totals(graph: Builder, unit: OffsetPooling, weights: str) -> str:
    """Return the sum of each window's `weights`, or 1 where that is 0."""
    totals = _sum_windows(graph, unit.windows_, weights)
    return graph.node("Where", graph.node("Equal", totals, 0.0), 1.0, totals)


def stochastic(graph: Builder, unit: OffsetPooling, x: Port) -> Port:
    """Export stochastic pooling as it is outside training: the expected value of each window."""
    images = planar(graph, x)
    weights = _scores(graph, unit, images)
    weighted = _sum_windows(graph, unit.windows_, graph.node("Mul", weights, images))
    totals = _nonzero_totals(graph, unit, weights)
    return unit.output_port(graph.node("Div", weighted, totals), is_planar=True)


def stochastic_depooled(graph: Builder, unit: OffsetPooling, x: Port) -> Port:
    """Export each value times the probability that at least one of its windows draws it."""
    node, images, table = graph.node, planar(graph, x), _cell_table(unit.windows_)
    height, width, channels = x.image
    # These are the windows that hold each pixel. Short rows name a spare window, whose total is infinite.
    occurrences = _occurrences(table, height * width) // table.shape[1]
    weights = _scores(graph, unit, images)
    totals = node("Reshape", _nonzero_totals(graph, unit, weights), [0, channels, len(table)])
    totals = node("Gather", node("Pad", totals, [0, 0, 0, 0, 0, 1], math.inf), occurrences, axis=2)
    misses = node("Sub", 1.0, node("Div", node("Reshape", weights, [0, channels, height * width, 1]), totals))
    chances = node("Sub", 1.0, node("ReduceProd", misses, axes=[3], keepdims=0))
    chances = node("Reshape", chances, [0, channels, height, width])
    return unit.output_port(node("Mul", images, chances), is_planar=True)


def depooling(graph: Builder, unit: Depooling, x: Port, pooled: Port) -> Port:
    """Export a depooling layer. It finds the winners again from `pooled`, the input of its pooling."""
    node, pooling = graph.node, unit.tied_layer
    channels, table = pooling.n_channels, _cell_table(pooling.windows_)
    _, wins = _cells_and_winners(graph, pooling, _as_pixels(graph, pooled, channels))
    shares = node("Where", wins, in_unit_layout(graph, x, len(table), 1, channels), 0.0)
    shares = node("Pad", node("Reshape", shares, [0, table.size, channels]), [0, 0, 0, 0, 1, 0])
    gathered = node("Gather", shares, _occurrences(table, math.prod(pooled.shape) // channels), axis=1)
    return _from_pixels(graph, unit, node("ReduceSum", gathered, [2]))
