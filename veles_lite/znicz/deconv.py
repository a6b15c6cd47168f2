"""The transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Scaling, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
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
    TRAITS = inherited_traits()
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
    def partner(self) -> Any:
        return getattr(self.data_links.get("weights"), "source", None)

    def input_arrays(self) -> list[Array]:
        return [self.input] if self.output_shape_source is None else [self.input, self.output_shape_source]

    def _output_for(self, g: Geometry, *inputs: Value) -> Value:
        x, *undone = inputs
        return undone[0].with_batch(x.shape[0]) if undone else super()._output_for(g, x)

    def with_scaling(self, node: Node, scaling: Scaling) -> None:
        return None  # Its weights may be another layer's.

    def _measure(self, *inputs: Value) -> Geometry:
        (batch, height, width, channels), *undone = (value.as_images(self) for value in inputs)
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
