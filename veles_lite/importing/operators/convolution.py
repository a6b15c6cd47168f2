"""Readers of convolutions, and the handling of windows and biases that pooling and dense layers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, reads
from veles_lite.importing.builder.graph import LARGEST_VALUE
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.compute.product.geometry import Axis

#: The largest size of a window, a stride, a dilation or a padding.
_LARGEST_WINDOW_SETTING = 2**20


def window_of(
    x: Tensor, kernel: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> list[Axis]:
    """Return the checked geometry of a sliding window, as an `Axis` for each spatial axis of `x`."""
    sizes = x.shape[2:]
    if len(sizes) not in (1, 2):
        raise Unsupported(f"with {len(sizes)} space axes")

    def numbers(name: str, values: Any, least: int, count: int = len(sizes)) -> list[int]:
        """Return the checked values of an attribute. Its default is also the `least` value allowed."""
        found = [least] * count if values is None else list(map(int, values))
        if len(found) != count or not least <= min(found) <= max(found) <= _LARGEST_WINDOW_SETTING:
            raise Unsupported(f"with the {name} {found!s:.80} for an input of {x.ndim} axes")
        return found

    margins = numbers("pads", pads, 0, 2 * len(sizes))
    steps = numbers("kernel", kernel, 1), numbers("strides", strides, 1), numbers("dilations", dilations, 1)
    axes = list(map(Axis, sizes, *steps, margins[: len(sizes)], margins[len(sizes) :]))
    if auto_pad not in ("NOTSET", "") and (
        any(margins) or auto_pad not in ("VALID", "SAME_UPPER", "SAME_LOWER")
    ):
        raise Unsupported(f"with auto_pad {auto_pad!r:.80} and the pads {margins}")
    if auto_pad.startswith("SAME"):
        axes = [axis.same() if auto_pad == "SAME_UPPER" else _mirrored(axis.same()) for axis in axes]
    if x.shape[1] * math.prod(axis.padded for axis in axes) > LARGEST_VALUE:
        raise Unsupported(f"with a padding that gives a sample more than {LARGEST_VALUE:,} numbers")
    return axes


def _mirrored(axis: Axis) -> Axis:
    return axis._replace(before=axis.after, after=axis.before)


def window_settings(axes: Sequence[Axis]) -> dict[str, Any]:
    """Return the settings of a 1-D or 2-D layer whose window has this geometry."""
    if len(axes) == 1:
        (t,) = axes
        return {"kx": t.taps, "sliding": t.stride, "dilation": t.dilation, "padding": (t.before, t.after)}
    y, x = axes
    return {
        "kx": x.taps,
        "ky": y.taps,
        "sliding": (x.stride, y.stride),
        "dilation": (x.dilation, y.dilation),
        "padding": (x.before, y.before, x.after, y.after),
    }


def add_weighted_layer(
    graph: Graph, layer_type: str, x: Tensor, weights: Tensor, bias: Tensor | None, **settings: Any
) -> Tensor:
    """Add a dense or convolutional layer. A bias that the layer cannot own is added by a formula.

    A layer can own only a constant bias, and the bias and the weights must be both learned or both frozen.
    """
    owns_bias = bias is not None and bias.is_constant and bias.is_learned == weights.is_learned
    parameters = {"weights": weights, "bias": bias if owns_bias else None}
    y = graph.layer(layer_type, x, parameters=parameters, include_bias=owns_bias, **settings)
    return y if bias is None or owns_bias else graph.formula("x0 + x1", y, bias)


def _check_filters(x: Tensor, weights: Tensor, kernel_shape: Any, channels: int) -> None:
    """Refuse `weights` that do not fit `x`. `channels` is the number of input channels that they take."""
    if weights.ndim != x.ndim or channels != x.shape[1]:
        raise Unsupported(f"with weights of the shape {weights.shape} for samples of {x.shape[1:]}")
    if kernel_shape is not None and tuple(kernel_shape) != weights.shape[2:]:
        raise Unsupported(f"with the kernel_shape {list(kernel_shape)} for weights of {weights.shape}")


@reads("Conv")
def _read_conv(
    graph: Graph,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    _check_filters(x, weights, kernel_shape, weights.shape[1] * group)
    axes = window_of(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    frame = Frame(x, along=[*range(2, x.ndim), 1], last=True)

    def convolve(images: Tensor, *axes: Axis) -> Tensor:
        settings = {"n_kernels": weights.shape[0], "groups": group, **window_settings(axes)}
        kind = "conv1d" if len(axes) == 1 else "conv"
        return add_weighted_layer(graph, kind, images, weights.moved(1, -1), bias, **settings)

    (images,) = frame.inputs
    if images.ndim == x.ndim:
        return frame.restored(convolve(images, *axes))
    if len(axes) == 1:  # Each sample holds several sequences, which become the rows of one image.
        return frame.restored(convolve(images, Axis(), *axes))
    return frame.restored(_convolve_stacked(graph, convolve, images, *axes))


def _convolve_stacked(
    graph: Graph, convolve: Callable[..., Tensor], images: Tensor, y: Axis, x: Axis
) -> Tensor:
    """Convolve samples that hold several images each, such as attention windows or heads.

    A sample's images are padded and stacked into one tall image. The output rows that mix two are cut out
    again.
    """
    batch, count, _, *line = images.shape
    pitch = ceil_div(y.padded, y.stride)  # Each image gives this many output rows, the mixed ones included.
    below = pitch * y.stride - y.before - y.size
    padded = graph.node("Pad", images, [y.before, below], None, [2])
    tall = convolve(
        padded.reshaped((batch, -1, *line)), y._replace(before=0, after=max(0, y.span - y.stride)), x
    )
    return graph.node("Slice", tall.reshaped((batch, count, pitch, *tall.shape[2:])), [0], [y.outputs], [2])


@reads("ConvTranspose")
def _read_conv_transpose(
    graph: Graph,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    _check_filters(x, weights, kernel_shape, weights.shape[0])
    axes = window_of(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    if output_shape is None:
        output_shape = [axis.size * axis.stride if auto_pad.startswith("SAME") else None for axis in axes]
    extras = [0] * len(axes) if output_padding is None else output_padding
    axes = [
        _with_crop(axis, extra, size, auto_pad == "SAME_UPPER")
        for axis, extra, size in zip(axes, extras, output_shape[-len(axes) :], strict=True)
    ]
    is_sequence = len(axes) == 1  # A sequence becomes an image of one row.
    images = x.reshaped((*x.shape[:2], 1, -1)) if is_sequence else x
    if is_sequence:
        axes = [Axis(), *axes]
    settings = window_settings([axis._replace(after=max(0, axis.after)) for axis in axes])
    settings |= {"n_kernels": weights.shape[1] * group, "groups": group}
    settings |= {"output_padding": [max(0, -axis.after) for axis in reversed(axes)]}
    y = add_weighted_layer(graph, "deconv", images.moved(1, -1), weights.moved(1, -1), bias, **settings)
    y = y.moved(-1, 1)
    return y.reshaped((*y.shape[:2], -1)) if is_sequence else y


def _with_crop(axis: Axis, extra: int, size: int | None, is_odd_cell_last: bool) -> Axis:
    """Return `axis` with the margins to cut off a transposed convolution. A negative margin adds cells."""
    reached = (axis.size - 1) * axis.stride + axis.span
    if size is None:
        axis = axis._replace(after=axis.after - extra)
    else:
        excess = max(0, reached + extra - size)
        before = excess // 2 if is_odd_cell_last else ceil_div(excess, 2)
        axis = axis._replace(before=before, after=reached - before - size)
    if extra < 0 or -axis.after >= axis.stride:
        raise Unsupported("whose output ends a whole stride or more beyond its last window")
    return axis
