"""Convolutional layers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.layer import Foreign, inherited_traits
from veles_lite.net.onnx import Builder, Port, planar
from veles_lite.net.value import Value
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import FilterLayer
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.forward_base import whole_numbers

__all__ = ["CONV_ATTRS", "Conv", "ConvRELU", "ConvSigmoid", "ConvSoftplus", "ConvStrictRELU", "ConvTanh"]

#: The attributes that ``link_conv_attrs`` links.
CONV_ATTRS = ("n_kernels", "kx", "ky", "sliding", "padding", "dilation", "groups")


class ConvSettings(Unit):
    """The window of a convolution, which its forward and gradient units share."""

    n_kernels: Any
    kx: Any
    ky: Any
    sliding: Any = (1, 1)
    padding: Any = (0, 0, 0, 0)
    dilation: Any = (1, 1)
    groups: Any = 1

    def link_conv_attrs(self, other: Unit) -> Self:
        """Take `CONV_ATTRS` from `other`."""
        return self.link_attrs(other, *CONV_ATTRS)

    def _conv_geometry(self, shape: Sequence[int], filters: int) -> Geometry:
        """For images of `shape`. Checks the settings, which may have been linked or assigned late."""
        batch, height, width, channels = shape
        kx, ky, groups = (whole_numbers(self, n, getattr(self, n), 1, 1)[0] for n in ("kx", "ky", "groups"))
        sliding, dilation = (whole_numbers(self, n, getattr(self, n), 2, 1) for n in ("sliding", "dilation"))
        y, x = Axis(height, ky, sliding[1], dilation[1]), Axis(width, kx, sliding[0], dilation[0])
        if not isinstance(self.padding, str):
            left, top, right, bottom = whole_numbers(self, "padding", self.padding, 4, 0)
            y, x = y._replace(before=top, after=bottom), x._replace(before=left, after=right)
        elif self.padding == "same":
            y, x = y.same(), x.same()
        elif self.padding != "valid":
            raise BadFormatError(f"'padding' of {self} is numbers, 'same' or 'valid', not {self.padding!r}.")
        return Geometry(batch, channels, filters, y, x, groups)

    def _kernel_count(self) -> int:
        return whole_numbers(self, "n_kernels", self.n_kernels, 1, 1)[0]


class Conv(FilterLayer, ConvSettings):
    """Cross-correlation of NHWC images with `n_kernels` filters of `ky` by `kx`.

    `weights` is ``(n_kernels, ky * kx * channels / groups)``, each row ordered by y, x and channel.
    `sliding` and `dilation` are (x, y). `padding` is (left, top, right, bottom), or ``"same"``.
    """

    MAPPING: ClassVar[str | Collection[str]] = ("conv",)
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        n_kernels: int | None = None,
        kx: int | None = None,
        ky: int | None = None,
        sliding: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.n_kernels, self.kx, self.ky, self.groups = n_kernels, kx, ky, groups
        self.sliding = whole_numbers(self, "sliding", sliding, 2, 1)
        self.dilation = whole_numbers(self, "dilation", dilation, 2, 1)
        self.padding = padding if isinstance(padding, str) else whole_numbers(self, "padding", padding, 4, 0)
        self.demand("n_kernels", "kx", "ky")

    @property
    def resolved_padding(self) -> tuple[int, int, int, int]:
        """(left, top, right, bottom) of the initialized layer, also where `padding` is ``"same"``."""
        y, x = self._geometry_.y, self._geometry_.x
        return x.before, y.before, x.after, y.after

    def _measure(self, *inputs: Value) -> Geometry:
        return self._conv_geometry(inputs[0].as_images(self), self._kernel_count())

    def to_onnx(self, graph: Builder, x: Port, *undone: Port) -> Port:
        g = self._geometry_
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
        return self._activated(graph, self.output_port(y, True))

    def in_pytorch(self, name: str) -> Foreign:
        if name != "weights":
            return super().in_pytorch(name)
        g = self._geometry_
        return Foreign(
            "weight", (g.filters, g.group_channels, self.ky, self.kx), lambda t: np.moveaxis(t, 1, -1)
        )

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        return self.weights.mem, (self.ky, self.kx, -1)


class ConvTanh(Conv):
    MAPPING, ACTIVATION = ("conv_tanh",), "tanh"


class ConvSigmoid(Conv):
    MAPPING, ACTIVATION = ("conv_sigmoid",), "sigmoid"


class ConvRELU(Conv):
    MAPPING, ACTIVATION = ("conv_relu", "conv_str"), "relu"


class ConvSoftplus(Conv):
    MAPPING, ACTIVATION = ("conv_softplus",), "softplus"


ConvStrictRELU = ConvRELU
