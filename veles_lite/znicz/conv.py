"""Convolutional layers, for images and for sequences."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import ClassVar, Self

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.layer import Padding, PyTorchArray
from veles_lite.net.onnx import Builder, Port, in_unit_layout, planar
from veles_lite.net.value import Value
from veles_lite.settings import DEMANDED, either, integer, integers, one_of, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.units import Unit
from veles_lite.znicz.bases.filters import FilterLayer
from veles_lite.znicz.compute.product.geometry import Axis, Geometry

__all__ = [
    "CONV_ATTRS",
    "Conv",
    "Conv1D",
    "ConvRELU",
    "ConvSigmoid",
    "ConvSoftplus",
    "ConvStrictRELU",
    "ConvTanh",
]

#: The names of the settings that describe a convolution's window. ``link_conv_attrs`` links them.
CONV_ATTRS = ("n_kernels", "kx", "ky", "sliding", "padding", "dilation", "groups")


class ConvWindow(Unit):
    """A unit with the settings `CONV_ATTRS`, which are its own or linked from its layer."""

    def link_conv_attrs(self, other: Unit) -> Self:
        """Link the settings `CONV_ATTRS` to those of `other`."""
        return self.link_attrs(other, *CONV_ATTRS)

    def _conv_geometry(self, shape: Sequence[int], filters: int) -> Geometry:
        """Return the geometry of this window on NHWC images of `shape`."""
        batch, height, width, channels = shape
        _, kx, ky, sliding, padding, dilation, groups = map(self.checked_setting, CONV_ATTRS)
        (stride_x, stride_y), (dilation_x, dilation_y) = sliding, dilation
        y, x = Axis(height, ky, stride_y, dilation_y), Axis(width, kx, stride_x, dilation_x)
        if padding == "same":
            y, x = y.same(), x.same()
        elif padding != "valid":
            left, top, right, bottom = padding
            y, x = y._replace(before=top, after=bottom), x._replace(before=left, after=right)
        return Geometry(batch, channels, filters, y, x, groups)


class Conv(FilterLayer, ConvWindow):
    """A convolution of NHWC images, like ``torch.nn.Conv2d``, with an optional fused activation function.

    `weights` has the shape ``(n_kernels, ky * kx * channels / groups)``. Each row is one filter, ordered by
    y, then x, then channel. Unlike in PyTorch, pairs of settings are (x, y).
    """

    MAPPING: ClassVar[str | Collection[str]] = ("conv",)

    n_kernels: int = setting(DEMANDED, "The number of filters, and so of output channels.", integer(1))
    kx: int = setting(DEMANDED, "The width of the window.", integer(1))
    ky: int = setting(DEMANDED, "The height of the window.", integer(1))
    sliding: Sequence[int] = setting(1, "The stride, as (x, y).", integers(2, 1))
    padding: Sequence[int] | str = setting(
        0,
        'The zeros around the image, as (left, top, right, bottom); "same" keeps the size at stride 1.',
        either(integers(4, 0), one_of("same", "valid")),
    )
    dilation: Sequence[int] = setting(1, "The spacing of the window's cells, as (x, y).", integers(2, 1))
    groups: int = setting(
        1, "The number of groups of channels; each filter reads only its own group.", integer(1)
    )

    @property
    def resolved_padding(self) -> tuple[int, int, int, int]:
        """The initialized layer's padding as (left, top, right, bottom), even if it was given as a word."""
        y, x = self.geometry_.y, self.geometry_.x
        return x.before, y.before, x.after, y.after

    def geometry_for(self, *inputs: Value) -> Geometry:
        return self._conv_geometry(inputs[0].image_shape(self), self.checked_setting("n_kernels"))

    def to_onnx(self, graph: Builder, x: Port, *tied_input: Port) -> Port:
        """Export the layer, which may be a `Deconv`. A tied layer's second input only gave it its shape."""
        g = self.geometry_
        axes = g.y, g.x
        images, weights, bias = self._onnx_operands(graph, planar(graph, x))
        window = {
            "kernel_shape": [axis.taps for axis in axes],
            "strides": [axis.stride for axis in axes],
            "dilations": [axis.dilation for axis in axes],
            "pads": [g.y.before, g.x.before, g.y.after, g.x.after],
            "group": g.groups,
        }
        if self.is_transposed:
            window["output_padding"] = [(axis.padded - axis.span) % axis.stride for axis in axes]
        filters = weights.reshape(g.filters, g.y.taps, g.x.taps, -1).transpose(0, 3, 1, 2)
        y = graph.node("ConvTranspose" if self.is_transposed else "Conv", images, filters, *bias, **window)
        return self._onnx_activation(graph, self.output_port(y, is_planar=True))

    def in_pytorch(self, name: str) -> PyTorchArray:
        if name != "weights":
            return super().in_pytorch(name)
        g = self.geometry_
        return PyTorchArray("weight", (g.filters, g.group_channels, g.y.taps, g.x.taps), _channels_last)

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        return self.weights.mem, (self.ky, self.kx, -1)


class ConvTanh(Conv):
    """A `Conv` followed by the scaled hyperbolic tangent, ``1.7159 * tanh(0.6666 * x)``."""

    MAPPING, ACTIVATION = ("conv_tanh",), "tanh"


class ConvSigmoid(Conv):
    """A `Conv` followed by the logistic sigmoid."""

    MAPPING, ACTIVATION = ("conv_sigmoid",), "sigmoid"


class ConvRELU(Conv):
    """A `Conv` followed by a ReLU, ``max(x, 0)``."""

    MAPPING, ACTIVATION = ("conv_relu", "conv_str"), "relu"


class ConvSoftplus(Conv):
    """A `Conv` followed by the softplus, ``log(1 + exp(x))``."""

    MAPPING, ACTIVATION = ("conv_softplus",), "softplus"


ConvStrictRELU = ConvRELU


class Conv1D(FilterLayer):
    """A convolution of sequences, like ``torch.nn.Conv1d`` but on (batch, steps, channels).

    `weights` has the shape ``(n_kernels, kx * channels / groups)``.
    """

    MAPPING = "conv1d"

    n_kernels: int = setting(DEMANDED, "The number of filters, and so of output channels.", integer(1))
    kx: int = setting(DEMANDED, "The number of steps in the window.", integer(1))
    sliding: int = setting(1, "The stride.", integer(1))
    padding: Sequence[int] | str = setting(
        0,
        'The zeros around a sequence, as (before, after); with "causal" no output depends on a later step.',
        either(integers(2, 0), one_of("same", "valid", "causal")),
    )
    dilation: int = setting(1, "The spacing of the window's steps.", integer(1))
    groups: int = setting(
        1, "The number of groups of channels; each filter reads only its own group.", integer(1)
    )

    def geometry_for(self, *inputs: Value) -> Geometry:
        return sequence_geometry(self, inputs[0])

    def output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0].channels_last((g.x.outputs, g.filters))

    def over_padding(self) -> Padding | None:
        time = self.geometry_.x
        if self.padding == "same":
            # The zeros before a sequence depend only on its length modulo the stride.
            leading_zeros = {time._replace(size=size).same().before for size in range(1, time.stride + 1)}
            if len(leading_zeros) > 1:
                raise BadFormatError(
                    f"With a stride, the 'same' padding of {self} would shift with each sequence's length. "
                    f"Give numbers, such as {time.span // 2}, or 'causal'."
                )
            return Padding(lambda lengths: ceil_div(lengths, time.stride))
        return Padding(lambda lengths: (time.before + lengths + time.after - time.span) // time.stride + 1)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        g, time = self.geometry_, self.geometry_.x
        channels_first = graph.node(
            "Transpose", in_unit_layout(graph, x, time.size, g.channels), perm=[0, 2, 1]
        )
        sequences, weights, bias = self._onnx_operands(graph, channels_first)
        window = {"strides": [time.stride], "dilations": [time.dilation], "pads": [time.before, time.after]}
        filters = weights.reshape(g.filters, time.taps, -1).transpose(0, 2, 1)
        y = graph.node("Conv", sequences, filters, *bias, group=g.groups, **window)
        return self._onnx_activation(graph, self.output_port(graph.node("Transpose", y, perm=[0, 2, 1])))

    def in_pytorch(self, name: str) -> PyTorchArray:
        if name != "weights":
            return super().in_pytorch(name)
        g = self.geometry_
        return PyTorchArray("weight", (g.filters, g.group_channels, g.taps), _channels_last)

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        return self.weights.mem, (self.geometry_.x.taps, -1)


def sequence_geometry(unit: Unit, x: Value) -> Geometry:
    """Return the geometry of a `Conv1D` or of its gradient unit: each sequence is an image of one line."""
    batch, steps, channels = x.sequence_shape(unit)
    time = Axis(
        steps, unit.checked_setting("kx"), unit.checked_setting("sliding"), unit.checked_setting("dilation")
    )
    padding = unit.checked_setting("padding")
    if padding == "same":
        time = time.same()
    elif padding == "causal":
        time = time._replace(before=time.span - 1)
    elif padding != "valid":
        time = time._replace(before=padding[0], after=padding[1])
    if time.outputs < 1:
        raise BadFormatError(
            f"{unit} is too large for its input: the window spans {time.span} steps, "
            f"but the input has {steps}, and {time.padded} with its padding."
        )
    return Geometry(
        batch, channels, unit.checked_setting("n_kernels"), x=time, groups=unit.checked_setting("groups")
    )


def _channels_last(weight: np.ndarray) -> np.ndarray:
    """Reorder PyTorch's filters, which have their input channels first."""
    return np.moveaxis(weight, 1, -1)
