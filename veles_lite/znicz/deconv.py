"""The transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Scaling
from veles_lite.net.node import Node
from veles_lite.net.value import Value
from veles_lite.settings import integer, integers, setting
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.conv import Conv

__all__ = ["Deconv"]


class Deconv(Conv):
    """A transposed convolution, like ``torch.nn.ConvTranspose2d``.

    It maps the output of the `Conv` with the same settings back to the shape of that layer's input, and
    `weights` has that layer's shape: ``(input channels, ky * kx * output channels / groups)``.
    """

    MAPPING = ("deconv",)
    is_transposed = True

    n_kernels: int = setting(None, "The number of output channels; a tied layer needs none.", integer(1))
    output_padding: Sequence[int] = setting(
        0, "What is added to the output's size, as (x, y); it must be below the stride.", integers(2, 0)
    )
    #: If this is set or linked, the output has its shape, whatever `n_kernels` and `output_padding` say.
    output_shape_source: Array | None = None

    def tie_to(self, conv: Conv) -> Self:
        """Share the window and the weights of `conv`, and give the output the shape of that layer's input."""
        if not isinstance(conv, Conv) or conv.is_transposed:
            raise ConfigError(f"{self} can be tied to a convolution, not to {conv}.")
        return self.link_conv_attrs(conv).link_attrs(conv, "weights", ("output_shape_source", "input"))

    @property
    def tied_layer(self) -> Any:
        return getattr(self.data_links.get("weights"), "source", None)

    def can_initialize(self) -> bool:
        has_source = self.output_shape_source is not None or "output_shape_source" in self.data_links
        return super().can_initialize() and (not has_source or bool(self.output_shape_source))

    def input_arrays(self) -> list[Array]:
        return [self.input] if self.output_shape_source is None else [self.input, self.output_shape_source]

    def geometry_for(self, *inputs: Value) -> Geometry:
        batch, height, width, channels = inputs[0].image_shape(self)
        # A second input is the `output_shape_source`.
        sample = (
            inputs[1].image_shape(self)[1:] if len(inputs) > 1 else self._untied_sample_shape(height, width)
        )
        g = self._conv_geometry((batch, *sample), channels)
        if min(sample) < 1 or (g.y.outputs, g.x.outputs) != (height, width):
            raise BadFormatError(
                f"{self} cannot map {height}x{width} to {sample[0]}x{sample[1]} (height x width): "
                "the convolution with its settings does not map back. Keep 'output_padding' below the stride."
            )
        return g

    def output_for(self, g: Geometry, *inputs: Value) -> Value:
        x, *source = inputs
        return source[0].with_batch(x.shape[0]) if source else super().output_for(g, x)

    def with_scaling(self, node: Node, scaling: Scaling) -> None:
        return None  # The weights may belong to another layer.

    def _untied_sample_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Return the output's height, width and channels as the settings give them."""
        if self.n_kernels is None:
            raise ConfigError(f"{self} needs 'n_kernels', unless it is tied to a convolution.")
        window = self._conv_geometry((1, 1, 1, 1), 1)  # Only the window matters here, not the sizes.
        extra_x, extra_y = self.checked_setting("output_padding")
        return (
            self._size_before_conv(window.y, height, extra_y),
            self._size_before_conv(window.x, width, extra_x),
            self.checked_setting("n_kernels"),
        )

    def _size_before_conv(self, axis: Axis, outputs: int, extra: int) -> int:
        """Return the size that a convolution along `axis` reduces to `outputs`."""
        if self.padding == "same":
            return outputs * axis.stride
        return (outputs - 1) * axis.stride + axis.span - axis.before - axis.after + extra
