"""The gradient unit of the transposed convolution."""

from __future__ import annotations

from veles_lite.net.value import Value
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.deconv import Deconv
from veles_lite.znicz.gd_conv import GradientDescentConv

__all__ = ["GDDeconv"]


class GDDeconv(GradientDescentConv):
    """The gradient unit of `Deconv`."""

    MAPPING = ("deconv",)
    LAYER = Deconv
    is_transposed = True

    def linked_geometry(self) -> Geometry:
        # The layer's output has the shape of the convolution's images, and its input that of the
        # convolution's output.
        images = Value.of(self.output or self.err_output).image_shape(self)
        g = self._conv_geometry(images, Value.of(self.input).image_shape(self)[-1])
        self.require_size("input", g.output_shape)
        return g
