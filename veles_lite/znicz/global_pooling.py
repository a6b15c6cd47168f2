"""The global pooling layers, which turn images or sequences into (batch, channels)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Padding, Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural, planar
from veles_lite.net.value import Value
from veles_lite.support.arithmetic import ceil_div
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula.producers import Argument, Elementwise, Producer, batch
from veles_lite.znicz.compute.reduction import over_all_steps
from veles_lite.znicz.compute.windows import Axis, Windows, overwritten
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxPooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling, PoolingBase, SizedPooling

__all__ = ["GDGlobalAvgPooling", "GDGlobalMaxPooling", "GlobalAvgPooling", "GlobalMaxPooling"]

#: The size of a tile on a CPU and on a GPU, as in ``global_pooling.cl``.
_VECTORS_PER_TILE = 4
_LARGEST_GROUP = 128
#: On a GPU, the most work-items that share the pixels of an average.
_TEAM = 32


class _WholeImage(PoolingBase):
    """The base of units with one window that covers the image, whatever its size."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.windows_.batch, self.windows_.channels

    def windows_for(self, x: Value) -> Windows:
        # A sequence counts as an image of one column.
        batch, height, width, channels = x.shape_within("NTWC") if "T" in x.axes else x.as_images(self)
        return Windows(batch, Axis.side_by_side(height, 1), Axis.side_by_side(width, 1), channels)

    def _pixels(self) -> tuple[int, int, int]:
        """Return the shape of the input as (batch, pixels, channels)."""
        return self.windows_.batch, self.sy * self.sx, self.n_channels

    def _kernel(self, name: str, offsets: bool = True) -> Kernel:
        _, pixels, channels = shape = self._pixels()
        width = self.device.lanes(self.input.dtype, channels if self.device.profile == "gpu" else None)
        # Compiling the sizes in pays only with few channels. Otherwise all of a net's averages share a build.
        is_long = self.device.profile == "cpu" and channels >= 2 * width and "avg" in name
        self.build_program(
            {"WIDTH": width},
            sources=["global_pooling"],
            sizes={"PIXELS": pixels, "N_CHANNELS": channels, "KEEP_OFFSETS": int(offsets)},
            elements=0 if is_long else math.prod(shape),
        )
        return self.get_kernel(name)

    def _reduction(self, name: str, offsets: bool = True) -> Kernel:
        kernel, (batch, pixels, channels) = self._kernel(name, offsets), self._pixels()
        if self.device.profile == "gpu":
            group = min(_LARGEST_GROUP, kernel.max_group_size)
            return kernel.over([batch * ceil_div(channels, group) * group], [group])
        tile = _VECTORS_PER_TILE * self.device.vector_width(self.input.dtype)
        return kernel.spread(batch * ceil_div(channels, tile), pixels * min(channels, tile))

    def _is_narrow(self) -> bool:
        """Return whether a pixel has fewer channels than a vector, so that vectors should span pixels."""
        return self.n_channels < self.device.vector_width(self.input.dtype) <= self.input.sample_size


class _GlobalForward(_WholeImage, SizedPooling):
    TRAITS = inherited_traits()
    #: The name of the layer's operator in ONNX.
    _OPERATOR: ClassVar[str]

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0].with_samples([self.windows_for(inputs[0]).channels]), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        super().allocate_arrays(shapes)
        self.kx, self.ky = self.sliding = self.sx, self.sy

    def over_padding(self) -> Padding | None:
        return over_all_steps("max" if isinstance(self, MaxPooling) else "mean", self.input.shape[1])

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        if "T" in Value.of(self.input).axes:
            x = Port(natural(graph, x, *self.windows_.input_shape[1:]), self.windows_.input_shape[1:])
        return self.output_port(graph.node("Flatten", graph.node(self._OPERATOR, planar(graph, x))))


class GlobalAvgPooling(_GlobalForward, AvgPooling):
    """Gives the mean of each channel of each image or sequence."""

    MAPPING: ClassVar[str] = "global_avg_pooling"
    TRAITS = inherited_traits()
    _OPERATOR = "GlobalAveragePool"

    def numpy_run(self) -> None:
        output = overwritten(self.output, self.output_shape)
        # NumPy does not sum an outer axis pairwise, so float32 would drift on large images.
        output[...] = self.input.mem.reshape(self._pixels()).mean(axis=1, dtype=np.float64)

    def ocl_init(self) -> None:
        if self.device.profile == "cpu":
            self._pool_ = self._reduction("global_avg_pooling")
            return
        batch, pixels, channels = self._pixels()
        vectors = batch * channels // self.device.lanes(self.input.dtype, channels)
        # The team does not depend on the batch, so neither does the order of a sample's sum.
        self._pool_ = self._kernel("global_avg_pooling").in_teams(vectors, pixels, min(_TEAM, pixels))

    def ocl_run(self) -> None:
        self._pool_(self.input, self.output, self.windows_.batch)


class GlobalMaxPooling(_GlobalForward, MaxPooling):
    """Gives the largest value of each channel of each image or sequence."""

    MAPPING: ClassVar[str] = "global_max_pooling"
    TRAITS = inherited_traits()
    _OPERATOR = "GlobalMaxPool"

    def numpy_run(self) -> None:
        batch, pixels, channels = self._pixels()
        values = self.input.mem.reshape(batch, pixels, channels)
        winners = values.argmax(axis=1)
        has_nan = np.isnan(np.take_along_axis(values, winners[:, None], 1)[:, 0])
        if has_nan.any():  # The last NaN wins, as in the kernel, where argmax finds the first.
            winners[has_nan] = pixels - 1 - np.isnan(values[:, ::-1]).argmax(axis=1)[has_nan]
        offsets = (np.arange(batch)[:, None] * pixels + winners) * channels + np.arange(channels)
        self.output.assign(values.take(offsets))
        if self.input_offset:
            self.input_offset.assign(offsets)

    def ocl_init(self) -> None:
        self._pool_ = self._reduction("global_max_pooling", bool(self.input_offset))


class GDGlobalAvgPooling(_WholeImage, GDAvgPooling, Elementwise):
    """Shares the gradient of each channel evenly among the pixels of its image."""

    MAPPING = ("global_avg_pooling",)
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.undemand("kx", "ky")

    def numpy_run(self) -> None:
        gradient = self.err_output.mem.reshape(-1, 1, self.n_channels) * self._shares_.mem
        overwritten(self.err_input, self._pixels())[...] = gradient

    def ocl_init(self) -> None:
        if self.fusion_:
            self.build_fused()
        else:
            super().ocl_init()

    def ocl_run(self) -> None:
        if self.fusion_:
            self.write_fused()
        else:
            super().ocl_run()

    def producers(self) -> dict[Array, Producer]:
        samples, pixels, channels = self._pixels()
        gradient = batch(self, "err_output", (samples, *[1] * (self.input.ndim - 2), channels))
        producer = Producer.of(
            self, "g * share", self.input.shape, g=gradient, share=Argument(lambda: 1 / pixels)
        )
        return {self.err_input: producer} if self.need_err_input else {}

    def _gathering_kernel(self) -> Kernel:
        samples, pixels, channels = self._pixels()
        if self.device.profile == "cpu" and channels >= self.device.vector_width(self.input.dtype):
            return self._kernel("gd_global_avg").spread(samples * pixels, channels)
        if not self._is_narrow():
            return super()._gathering_kernel()
        return self._kernel("gd_narrow_global_avg").spread(len(self.input), self.input.sample_size)


class GDGlobalMaxPooling(_WholeImage, GDMaxPooling):
    """Sends the gradient of each channel to the pixel that held its maximum."""

    MAPPING: ClassVar[tuple[str, ...]] = ("global_max_pooling",)
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.undemand("kx", "ky")

    def _gathering_kernel(self) -> Kernel:
        if not self._is_narrow():
            return super()._gathering_kernel()
        return self._kernel("gd_narrow_global_max").spread(len(self.input), self.input.sample_size)
