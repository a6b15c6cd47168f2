"""What the readers of convolutions, dense layers and pooling share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from veles_lite.znicz._building import Graph, Tensor, Unsupported
from veles_lite.znicz._building.graph import LARGEST_VALUE
from veles_lite.znicz._convolution.geometry import Axis

#: Of a window, a stride, a dilation or a margin.
_LONGEST = 2**20


def window_of(
    x: Tensor, kernel: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> list[Axis]:
    """The attributes of a window, for each axis of `x` after its batch and channels."""
    sizes = x.shape[2:]
    if len(sizes) not in (1, 2):
        raise Unsupported(f"with {len(sizes)} space axes")

    def numbers(name: str, values: Any, least: int, count: int = len(sizes)) -> list[int]:
        found = [least] * count if values is None else list(map(int, values))
        if len(found) != count or not least <= min(found) <= max(found) <= _LONGEST:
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
    """Those of a layer on sequences, or on images."""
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


def filter_layer(
    graph: Graph, layer_type: str, x: Tensor, weights: Tensor, bias: Tensor | None, **settings: Any
) -> Tensor:
    """A layer's bias is stored, and learns if its weights do. Any other is added after it."""
    is_own = bias is not None and bias.is_constant and bias.is_learned == weights.is_learned
    parameters = {"weights": weights, "bias": bias if is_own else None}
    y = graph.layer(layer_type, x, parameters=parameters, include_bias=is_own, **settings)
    return y if bias is None or is_own else graph.formula("x0 + x1", y, bias)


def check_filters(x: Tensor, weights: Tensor, kernel_shape: Any, channels: int) -> None:
    """`channels` are those that the weights take."""
    if weights.ndim != x.ndim or channels != x.shape[1]:
        raise Unsupported(f"with weights of the shape {weights.shape} for samples of {x.shape[1:]}")
    if kernel_shape is not None and tuple(kernel_shape) != weights.shape[2:]:
        raise Unsupported(f"with the kernel_shape {list(kernel_shape)} for weights of {weights.shape}")
