"""Readers of ONNX's pooling and of PyTorch's adaptive pooling. Each adds the simplest layer that fits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, reads
from veles_lite.importing.operators.convolution import window_of, window_settings
from veles_lite.znicz.compute.product.geometry import Axis


@reads("MaxPool")
def _read_max_pool(
    graph: Graph,
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,  # It concerns only the output of indices, which is not supported.
    strides: Any = None,
) -> Tensor:
    axes = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    return _pool_windows("max", graph, x, axes, ceil_mode=bool(ceil_mode))


@reads("AveragePool")
def _read_average_pool(
    graph: Graph,
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    axes = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    return _pool_windows(
        "avg", graph, x, axes, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad)
    )


def _pool_windows(kind: str, graph: Graph, x: Tensor, axes: Sequence[Axis], **settings: Any) -> Tensor:
    """Add a sliding-window pooling of the `kind` "max" or "avg". One window over all of `x` is global."""
    if all(axis.taps == axis.span == axis.size == axis.padded for axis in axes):
        return _pool_globally(kind, graph, x)
    layer_type = f"{kind}_pooling1d" if len(axes) == 1 else f"{kind}_pooling"
    return _add_pooling_layer(graph, layer_type, x, **window_settings(axes), **settings)


def _pool_globally(kind: str, graph: Graph, x: Tensor) -> Tensor:
    batch, channels, *sizes = x.shape
    if set(sizes) <= {1}:
        return x
    images = x if len(sizes) <= 2 else x.reshaped((batch, channels, 1, -1))
    return _add_pooling_layer(graph, f"global_{kind}_pooling", images).reshaped(
        (batch, channels, *(1 for _ in sizes))
    )


def _read_adaptive_pool(kind: str, graph: Graph, x: Tensor, *, output_size: Sequence[int]) -> Tensor:
    counts = tuple(output_size)  # This is the number of windows along each spatial axis.
    leading, sizes = x.shape[: -len(counts)], x.shape[-len(counts) :]
    if len(leading) not in (1, 2) or min(counts) < 1:
        raise Unsupported(f"to the size {list(counts)} from {x.ndim} axes")
    if counts == sizes:
        return x
    planes = x.reshaped((leading[0], -1, *sizes))  # PyTorch also pools without an axis of channels.
    if set(counts) == {1}:
        y = _pool_globally(kind, graph, planes)
    elif len(counts) > 2:
        raise Unsupported(f"with {len(counts)} space axes")
    elif not any(size % count for size, count in zip(sizes, counts, strict=True)):  # The windows are equal.
        axes = [
            Axis(size, taps=size // count, stride=size // count)
            for size, count in zip(sizes, counts, strict=True)
        ]
        y = _pool_windows(kind, graph, planes, axes)
    else:
        images = planes.reshaped((*planes.shape[:2], -1, sizes[-1]))  # A sequence becomes one row.
        y = _add_pooling_layer(graph, f"adaptive_{kind}_pooling", images, size=(1, *counts)[-2:])
    return y.reshaped((*leading, *counts))


def _add_pooling_layer(graph: Graph, layer_type: str, x: Tensor, **settings: Any) -> Tensor:
    """Add a pooling layer for `x`, which is (batch, channels, spatial axes...), and return it in that layout.

    The first axis of `x` may hold more than the batch, such as attention windows. Pooling treats each channel
    alike, so those count as further channels.
    """
    sizes = x.shape[2:]
    frame = Frame(x, along=range(2, x.ndim), last=True)
    (planes,) = frame.inputs
    batch, *channel_axes = planes.shape[: -len(sizes)]
    channels_last = planes.reshaped((batch, -1, *sizes)).moved(1, -1)
    y = graph.layer(layer_type, channels_last, **settings)
    pooled_sizes = y.shape[1:-1] or [1] * len(sizes)  # A global pooling layer drops the spatial axes.
    return frame.restored(y.moved(-1, 1).reshaped((batch, *channel_axes, *pooled_sizes)))


# ONNX has no AdaptiveAveragePool or AdaptiveMaxPool. PyTorch's translators use these names.
for _name, _kind in (("Average", "avg"), ("Max", "max")):
    reads(f"Global{_name}Pool")(functools.partial(_pool_globally, _kind))
    reads(f"Adaptive{_name}Pool")(functools.partial(_read_adaptive_pool, _kind))
