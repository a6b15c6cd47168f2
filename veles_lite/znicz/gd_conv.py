"""The gradient units of convolutional layers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

from veles_lite.net.layer import inherited_traits
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import FilterGradient
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.conv import CONV_ATTRS, ConvSettings
from veles_lite.znicz.forward_base import image_shape

__all__ = [
    "GDRELUConv",
    "GDSigmoidConv",
    "GDSoftplusConv",
    "GDStrictRELUConv",
    "GDTanhConv",
    "GradientDescentConv",
]


class GradientDescentConv(FilterGradient, ConvSettings):
    """Pairs with `Conv`, whose window it takes through `link_forward` or `link_conv_attrs`."""

    MAPPING: ClassVar[str | Collection[str]] = ("conv",)
    TRAITS = inherited_traits()
    FORWARD_ATTRS = (*FilterGradient.FORWARD_ATTRS, *CONV_ATTRS)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("n_kernels", "kx", "ky")

    def _measure(self) -> Geometry:
        return self._conv_geometry(image_shape(self, self.input), self._kernel_count())


class GDTanhConv(GradientDescentConv):
    MAPPING, ACTIVATION = ("conv_tanh",), "tanh"


class GDSigmoidConv(GradientDescentConv):
    MAPPING, ACTIVATION = ("conv_sigmoid",), "sigmoid"


class GDRELUConv(GradientDescentConv):
    MAPPING, ACTIVATION = ("conv_relu", "conv_str"), "relu"


class GDSoftplusConv(GradientDescentConv):
    MAPPING, ACTIVATION = ("conv_softplus",), "softplus"


GDStrictRELUConv = GDRELUConv
