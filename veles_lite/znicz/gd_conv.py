"""The gradient units of the layers in ``conv.py``. ``bases/filters.py`` does their arithmetic."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

from veles_lite.net.value import Value
from veles_lite.znicz.bases.filters import FilterGradient
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.conv import Conv, Conv1D, ConvWindow, sequence_geometry

__all__ = [
    "GDConv1D",
    "GDRELUConv",
    "GDSigmoidConv",
    "GDSoftplusConv",
    "GDStrictRELUConv",
    "GDTanhConv",
    "GradientDescentConv",
]


class GradientDescentConv(FilterGradient, ConvWindow):
    """The gradient unit of `Conv`. It gets the window through `link_forward` or `link_conv_attrs`."""

    MAPPING: ClassVar[str | Collection[str]] = ("conv",)
    LAYER: ClassVar[Any] = Conv

    # These defaults hold for a unit that is given only `n_kernels`, `kx` and `ky`.
    sliding, padding, dilation, groups = (1, 1), (0, 0, 0, 0), (1, 1), 1

    def linked_geometry(self) -> Geometry:
        return self._conv_geometry(Value.of(self.input).image_shape(self), self.checked_setting("n_kernels"))


class GDTanhConv(GradientDescentConv):
    """The gradient unit of `ConvTanh`."""

    MAPPING, ACTIVATION = ("conv_tanh",), "tanh"


class GDSigmoidConv(GradientDescentConv):
    """The gradient unit of `ConvSigmoid`."""

    MAPPING, ACTIVATION = ("conv_sigmoid",), "sigmoid"


class GDRELUConv(GradientDescentConv):
    """The gradient unit of `ConvRELU`."""

    MAPPING, ACTIVATION = ("conv_relu", "conv_str"), "relu"


class GDSoftplusConv(GradientDescentConv):
    """The gradient unit of `ConvSoftplus`."""

    MAPPING, ACTIVATION = ("conv_softplus",), "softplus"


GDStrictRELUConv = GDRELUConv


class GDConv1D(FilterGradient):
    """The gradient unit of `Conv1D`."""

    MAPPING = "conv1d"
    LAYER = Conv1D

    def linked_geometry(self) -> Geometry:
        return sequence_geometry(self, Value.of(self.input))
