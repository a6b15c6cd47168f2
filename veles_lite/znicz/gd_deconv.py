"""The gradient unit of the transposed convolution."""

from __future__ import annotations

from typing import Any

from veles_lite.net.layer import inherited_traits
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.forward_base import image_shape
from veles_lite.znicz.gd_conv import GradientDescentConv

__all__ = ["GDDeconv"]


class GDDeconv(GradientDescentConv):
    """Pairs with `Deconv`."""

    MAPPING = ("deconv",)
    TRAITS = inherited_traits()
    is_transposed = True

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.undemand("n_kernels")

    def _measure(self) -> Geometry:
        shape = image_shape(self, self.output or self.err_output)
        g = self._conv_geometry(shape, image_shape(self, self.input)[-1])
        self.require_size("input", g.output_shape)
        return g
