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
    return _windowed("max", graph, x, axes, ceil_mode=bool(ceil_mode))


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
    return _windowed(
        "avg", graph, x, axes, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad)
    )


def _windowed(kind: str, graph: Graph, x: Tensor, axes: Sequence[Axis], **settings: Any) -> Tensor:
    if all(axis.taps == axis.span == axis.size == axis.padded for axis in axes):
        return _global(kind, graph, x)
    layer_type = f"{kind}_pooling1d" if len(axes) == 1 else f"{kind}_pooling"
    return _pooled(graph, layer_type, x, **window_settings(axes), **settings)


def _global(kind: str, graph: Graph, x: Tensor) -> Tensor:
    batch, channels, *sizes = x.shape
    if set(sizes) <= {1}:
        return x
    images = x if len(sizes) <= 2 else x.reshaped((batch, channels, 1, -1))
    return _pooled(graph, f"global_{kind}_pooling", images).reshaped((batch, channels, *(1 for _ in sizes)))


def _adaptive(kind: str, graph: Graph, x: Tensor, *, output_size: Sequence[int]) -> Tensor:
    counts = tuple(output_size)
    leading, sizes = x.shape[: -len(counts)], x.shape[-len(counts) :]
    if len(leading) not in (1, 2) or min(counts) < 1:
        raise Unsupported(f"to the size {list(counts)} from {x.ndim} axes")
    if counts == sizes:
        return x
    planes = x.reshaped((leading[0], -1, *sizes))  # PyTorch also pools without an axis of channels.
    if set(counts) == {1}:
        y = _global(kind, graph, planes)
    elif len(counts) > 2:
        raise Unsupported(f"with {len(counts)} space axes")
    elif not any(size % count for size, count in zip(sizes, counts, strict=True)):
        axes = [Axis(size, size // count, size // count) for size, count in zip(sizes, counts, strict=True)]
        y = _windowed(kind, graph, planes, axes)
    else:
        images = planes.reshaped((*planes.shape[:2], -1, sizes[-1]))
        y = _pooled(graph, f"adaptive_{kind}_pooling", images, size=(1, *counts)[-2:])
    return y.reshaped((*leading, *counts))


def _pooled(graph: Graph, layer_type: str, x: Tensor, **settings: Any) -> Tensor:
    """Add a pooling layer. All axes of a sample before the spatial ones count as its channels."""
    frame = Frame(x, along=range(2, x.ndim), last=True)
    leading, sizes = frame.inputs[0].shape[: 2 - x.ndim], x.shape[2:]
    y = graph.layer(layer_type, frame.inputs[0].reshaped((leading[0], -1, *sizes)).moved(1, -1), **settings)
    return frame.restored(y.moved(-1, 1).reshaped((*leading, *(y.shape[1:-1] or [1] * len(sizes)))))


for _name, _kind in (("Average", "avg"), ("Max", "max")):
    reads(f"Global{_name}Pool")(functools.partial(_global, _kind))
    reads(f"Adaptive{_name}Pool")(functools.partial(_adaptive, _kind))
