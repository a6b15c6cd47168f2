"""The shapes of a convolution."""

from __future__ import annotations

import math
from typing import NamedTuple

from veles_lite.error import BadFormatError


class Axis(NamedTuple):
    """One spatial direction."""

    size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.span) // self.stride + 1

    def same(self) -> Axis:
        """Padded to give ``ceil(size / stride)`` outputs, with an odd cell going last."""
        total = max(0, (math.ceil(self.size / self.stride) - 1) * self.stride + self.span - self.size)
        return self._replace(before=total // 2, after=total - total // 2)

    def with_padding_included(self) -> Axis:
        return self._replace(size=self.padded, before=0, after=0)


class Geometry(NamedTuple):
    """NHWC images under (filters, depth) weights. With the default axes it is a dense layer."""

    batch: int
    channels: int
    filters: int
    y: Axis = Axis()
    x: Axis = Axis()
    groups: int = 1

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.y.size, self.x.size, self.channels

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.y.outputs, self.x.outputs, self.filters

    @property
    def weights_shape(self) -> tuple[int, int]:
        return self.filters, self.depth

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def depth(self) -> int:
        """The number of weights in one filter."""
        return self.taps * self.group_channels

    @property
    def pixels(self) -> int:
        """The number of output positions in the whole batch."""
        return self.batch * self.y.outputs * self.x.outputs

    @property
    def flops(self) -> int:
        """Of any one pass, computed directly and counting the padding."""
        return 2 * self.pixels * self.filters * self.depth

    def with_padding_included(self) -> Geometry:
        """The same convolution of images that have been given their border."""
        return self._replace(y=self.y.with_padding_included(), x=self.x.with_padding_included())

    def checked(self, layer: object) -> Geometry:
        y, x = self.y, self.x
        if self.channels % self.groups or self.filters % self.groups:
            raise BadFormatError(
                f"{layer} has {self.groups} groups, which must divide both of its channel counts, "
                f"{self.channels} and {self.filters}."
            )
        if min(y.outputs, x.outputs) < 1:
            raise BadFormatError(
                f"{layer} is too large for its input: the window spans {y.span}x{x.span} (height x width), "
                f"but the input is {y.size}x{x.size}, and {y.padded}x{x.padded} with its padding."
            )
        return self
