"""The transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net._node import Node
from veles_lite.net._protocol import Scaling
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz._building import Graph, Tensor, Unsupported, reads
from veles_lite.znicz._convolution.geometry import Axis, Geometry
from veles_lite.znicz._convolution.reading import check_filters, filter_layer, window_of, window_settings
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.forward_base import whole_numbers

__all__ = ["Deconv"]


class Deconv(Conv):
    """The transpose of the convolution with the same settings: it maps that one's output to its input.

    `weights` is that convolution's too: ``(input channels, ky * kx * output channels / groups)``.
    The output has the shape of `output_shape_source`, if that is set. Otherwise it has `n_kernels`
    channels, and `output_padding` (x, y) chooses among the sizes that a stride leaves open.
    """

    MAPPING = ("deconv",)
    is_transposed = True

    def __init__(
        self, workflow: Workflow | None, *, output_padding: int | Sequence[int] = 0, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.output_padding = whole_numbers(self, "output_padding", output_padding, 2, 0)
        self.output_shape_source: Array | None = None
        self.undemand("n_kernels")

    def tie_to(self, conv: Conv) -> Self:
        """Undo the shape change of `conv`, with its window and its weights."""
        if not isinstance(conv, Conv) or conv.is_transposed:
            raise ConfigError(f"{self} can be tied to a convolution, not to {conv}.")
        return self.link_conv_attrs(conv).link_attrs(conv, "weights", ("output_shape_source", "input"))

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        has_source = self.output_shape_source is not None or "output_shape_source" in self.data_links
        return (has_source and not self.output_shape_source) or super().initialize(device=device, **kwargs)

    @property
    def _partner(self) -> Any:
        return getattr(self.data_links.get("weights"), "source", None)

    def _arrays_read(self) -> list[Array]:
        return [self.input] if self.output_shape_source is None else [self.input, self.output_shape_source]

    def _output_for(self, g: Geometry, *inputs: Value) -> Value:
        x, *undone = inputs
        return undone[0]._with_batch(x.shape[0]) if undone else super()._output_for(g, x)

    def _with_scaling(self, node: Node, scaling: Scaling) -> None:
        return None  # Its weights may be another layer's.

    def _measure(self, *inputs: Value) -> Geometry:
        (batch, height, width, channels), *undone = (value._as_images(self) for value in inputs)
        if undone:
            sample = undone[0][1:]
        else:
            window = self._conv_geometry((batch, 1, 1, 1), channels)
            extra_x, extra_y = self.output_padding
            sample = (
                self._size(window.y, height, extra_y),
                self._size(window.x, width, extra_x),
                self._kernel_count(),
            )
        g = self._conv_geometry((batch, *sample), channels)
        if min(sample) < 1 or (g.y.outputs, g.x.outputs) != (height, width):
            raise BadFormatError(
                f"{self} cannot map {height}x{width} to {sample[0]}x{sample[1]} (height x width): "
                "the convolution with its settings does not map back. Keep 'output_padding' below the stride."
            )
        return g

    def _size(self, axis: Axis, outputs: int, extra: int) -> int:
        if self.padding == "same":
            return outputs * axis.stride
        return (outputs - 1) * axis.stride + axis.span - axis.before - axis.after + extra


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
    check_filters(x, weights, kernel_shape, weights.shape[0])
    axes = window_of(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    if output_shape is None:
        output_shape = [axis.size * axis.stride if auto_pad.startswith("SAME") else None for axis in axes]
    extras = [0] * len(axes) if output_padding is None else output_padding
    axes = [
        _cropping(axis, extra, size, auto_pad == "SAME_UPPER")
        for axis, extra, size in zip(axes, extras, output_shape[-len(axes) :], strict=True)
    ]
    is_sequence = len(axes) == 1  # It becomes an image of one line.
    images = x.reshaped((*x.shape[:2], 1, -1)) if is_sequence else x
    axes = [Axis()] * is_sequence + axes
    settings = window_settings([axis._replace(after=max(0, axis.after)) for axis in axes])
    settings |= {"n_kernels": weights.shape[1] * group, "groups": group}
    settings |= {"output_padding": [max(0, -axis.after) for axis in reversed(axes)]}
    y = filter_layer(graph, "deconv", images.moved(1, -1), weights.moved(1, -1), bias, **settings).moved(
        -1, 1
    )
    return y.reshaped((*y.shape[:2], -1)) if is_sequence else y


def _cropping(axis: Axis, extra: int, size: int | None, is_odd_cell_last: bool) -> Axis:
    """With the margins that are cut off all that the windows reach. A negative one is added."""
    reached = (axis.size - 1) * axis.stride + axis.span
    if size is None:
        axis = axis._replace(after=axis.after - extra)
    else:
        before = (max(0, reached + extra - size) + (not is_odd_cell_last)) // 2
        axis = axis._replace(before=before, after=reached - before - size)
    if extra < 0 or -axis.after >= axis.stride:
        raise Unsupported("whose output ends a whole stride or more beyond its last window")
    return axis
