"""The global pooling layers, which turn images or sequences into (batch, channels).

Each is an ordinary pooling layer with one window that covers the image, and with faster kernels for that
case, from ``global_pooling.cl``. Those kernels divide the channels into *tiles*. A tile is what one work-item
of a CPU, or one work-group of a GPU, reduces over all pixels.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Padding, Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout, planar
from veles_lite.net.value import Value
from veles_lite.support.arithmetic import ceil_div
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula.producers import Argument, Elementwise, Producer, batch_argument
from veles_lite.znicz.compute.reduction import over_all_steps
from veles_lite.znicz.compute.windows import Axis, Windows, view_for_overwriting
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxPooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling, PoolingBase, SizedPooling

__all__ = ["GDGlobalAvgPooling", "GDGlobalMaxPooling", "GlobalAvgPooling", "GlobalMaxPooling"]

#: A tile is this many vectors on a CPU, and at most this many values on a GPU, as in the kernels.
_VECTORS_PER_TILE, _MAX_GPU_TILE = 4, 128
#: On a GPU, at most this many work-items form the team that sums one vector of channels for an average.
_MAX_TEAM_SIZE = 32


class _GlobalPoolingBase(PoolingBase):
    """The base of units with one window that covers the image, whatever its size."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.windows_.batch, self.windows_.channels

    def windows_for(self, x: Value) -> Windows:
        # A sequence counts as an image of one column.
        batch, height, width, channels = x.sizes_along("NTWC") if "T" in x.axes else x.image_shape(self)
        return Windows(batch, Axis.side_by_side(height, 1), Axis.side_by_side(width, 1), channels)

    def _flat_shape(self) -> tuple[int, int, int]:
        """Return the shape of the input as (batch, pixels, channels)."""
        return self.windows_.batch, self.sy * self.sx, self.n_channels

    def _build_kernel(self, name: str, *, is_average: bool, keep_offsets: bool = True) -> Kernel:
        """Build ``global_pooling.cl`` for this input, and return its kernel `name`, without a work size."""
        _, pixels, channels = self._flat_shape()
        is_cpu = self.device.profile == "cpu"
        # A GPU's vectors must divide the channels. A CPU's may span several pixels.
        width = self.device.lanes(self.input.dtype, None if is_cpu else channels)
        # `elements` lets a large input have its sizes compiled in as constants. That does not speed up a
        # CPU's average over many channels, so such layers pass 0, and share one build whatever their sizes.
        shares_build = is_cpu and is_average and channels >= 2 * width
        self.build_program(
            {"WIDTH": width},
            sources=["global_pooling"],
            sizes={"PIXELS": pixels, "N_CHANNELS": channels, "KEEP_OFFSETS": int(keep_offsets)},
            elements=0 if shares_build else self.input.size,
        )
        return self.get_kernel(name)

    def _spread_over_tiles(self, kernel: Kernel) -> Kernel:
        """Give `kernel` the work size for each tile of each sample, and return it."""
        samples, pixels, channels = self._flat_shape()
        if self.device.profile == "gpu":
            tile = min(_MAX_GPU_TILE, kernel.max_group_size)
            return kernel.over(global_size=[samples * ceil_div(channels, tile) * tile], local_size=[tile])
        tile = _VECTORS_PER_TILE * self.device.vector_width(self.input.dtype)
        return kernel.spread(samples * ceil_div(channels, tile), elements_each=pixels * min(channels, tile))

    def _has_few_channels(self) -> bool:
        """Return whether a vector is wider than a pixel, yet fits a sample, so that it should span pixels."""
        return self.n_channels < self.device.vector_width(self.input.dtype) <= self.input.sample_size


class _GlobalForward(_GlobalPoolingBase, SizedPooling):
    """The base of the two forward units."""

    TRAITS = inherited_traits()  # A class that changes the computation has to repeat that the traits hold.
    #: The name of the layer's operator in ONNX.
    _ONNX_OPERATOR: ClassVar[str]

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0].with_samples([self.windows_for(inputs[0]).channels]), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        super().allocate_arrays(shapes)
        # The window and the stride are the size of the input.
        self.kx, self.ky = self.sliding = self.sx, self.sy

    def over_padding(self) -> Padding | None:
        return over_all_steps("max" if isinstance(self, MaxPooling) else "mean", self.input.shape[1])

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        if "T" in Value.of(self.input).axes:  # ONNX's operator gets a sequence as an image of one column.
            x = Port(in_unit_layout(graph, x, *self.windows_.input_shape[1:]), self.windows_.input_shape[1:])
        return self.output_port(graph.node("Flatten", graph.node(self._ONNX_OPERATOR, planar(graph, x))))


class GlobalAvgPooling(_GlobalForward, AvgPooling):
    """Gives the mean of each channel of each image or sequence."""

    MAPPING: ClassVar[str] = "global_avg_pooling"
    TRAITS = inherited_traits()
    _ONNX_OPERATOR = "GlobalAveragePool"

    def numpy_run(self) -> None:
        output = view_for_overwriting(self.output, self.output_shape)
        # NumPy does not sum an outer axis pairwise, so float32 would drift on large images.
        output[...] = self.input.mem.reshape(self._flat_shape()).mean(axis=1, dtype=np.float64)

    def ocl_init(self) -> None:
        kernel = self._build_kernel("global_avg_pooling", is_average=True)
        if self.device.profile == "cpu":
            self._pool_ = self._spread_over_tiles(kernel)
            return
        samples, pixels, channels = self._flat_shape()
        vectors = samples * channels // self.device.lanes(self.input.dtype, channels)
        # The team's size fixes the order of the sum, so it must not depend on the batch size.
        self._pool_ = kernel.in_teams(vectors, pixels, team=min(_MAX_TEAM_SIZE, pixels))

    def ocl_run(self) -> None:
        self._pool_(self.input, self.output, self.windows_.batch)


class GlobalMaxPooling(_GlobalForward, MaxPooling):
    """Gives the largest value of each channel of each image or sequence."""

    MAPPING: ClassVar[str] = "global_max_pooling"
    TRAITS = inherited_traits()
    _ONNX_OPERATOR = "GlobalMaxPool"

    def numpy_run(self) -> None:
        samples, pixels, channels = self._flat_shape()
        values = self.input.mem.reshape(samples, pixels, channels)
        winners = values.argmax(axis=1)
        has_nan = np.isnan(np.take_along_axis(values, winners[:, None], 1)[:, 0])
        if has_nan.any():  # argmax finds the first NaN, but the kernel picks the last.
            winners[has_nan] = pixels - 1 - np.isnan(values[:, ::-1]).argmax(axis=1)[has_nan]
        # An offset is the winner's index in the flat input.
        offsets = (np.arange(samples)[:, None] * pixels + winners) * channels + np.arange(channels)
        self.output.assign(values.take(offsets))
        if self.input_offset:
            self.input_offset.assign(offsets)

    def ocl_init(self) -> None:
        kernel = self._build_kernel(
            "global_max_pooling", is_average=False, keep_offsets=bool(self.input_offset)
        )
        self._pool_ = self._spread_over_tiles(kernel)


class GDGlobalAvgPooling(_GlobalPoolingBase, GDAvgPooling, Elementwise):
    """Shares the gradient of each channel evenly among the pixels of its image."""

    MAPPING = ("global_avg_pooling",)
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.undemand("kx", "ky")  # The window follows from the input.

    def numpy_run(self) -> None:
        gradient = self.err_output.mem.reshape(-1, 1, self.n_channels) * self._shares_.mem
        view_for_overwriting(self.err_input, self._flat_shape())[...] = gradient

    def ocl_init(self) -> None:
        if self.fusion_:  # The planner has fused this unit with a neighbour; see `veles_lite.net.fusion`.
            self.build_fused()
        else:
            super().ocl_init()

    def ocl_run(self) -> None:
        if self.fusion_:
            self.write_fused()
        else:
            super().ocl_run()

    def producers(self) -> dict[Array, Producer]:
        """Return `err_input` as a formula, which its reader can compute instead of loading it."""
        if not self.need_err_input:
            return {}
        samples, pixels, channels = self._flat_shape()
        pixel_axes = (1,) * (self.input.ndim - 2)  # The gradient is broadcast along these.
        gradient, share = (
            batch_argument(self, "err_output", (samples, *pixel_axes, channels)),
            Argument(lambda: 1 / pixels),
        )
        return {self.err_input: Producer.of(self, "g * share", self.input.shape, g=gradient, share=share)}

    def _gradient_kernel(self) -> Kernel:
        samples, pixels, channels = self._flat_shape()
        if self.device.profile == "cpu" and channels >= self.device.vector_width(self.input.dtype):
            kernel = self._build_kernel("gd_global_avg", is_average=True)
            return kernel.spread(samples * pixels, elements_each=channels)
        if self._has_few_channels():
            kernel = self._build_kernel("gd_narrow_global_avg", is_average=True)
            return kernel.spread(samples, elements_each=self.input.sample_size)
        return super()._gradient_kernel()


class GDGlobalMaxPooling(_GlobalPoolingBase, GDMaxPooling):
    """Sends the gradient of each channel to the pixel that held its maximum."""

    MAPPING: ClassVar[tuple[str, ...]] = ("global_max_pooling",)
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.undemand("kx", "ky")

    def _gradient_kernel(self) -> Kernel:
        if self._has_few_channels():
            kernel = self._build_kernel("gd_narrow_global_max", is_average=False)
            return kernel.spread(len(self.input), elements_each=self.input.sample_size)
        return super()._gradient_kernel()
