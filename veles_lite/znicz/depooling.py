"""The layer that puts values back at the cells that a pooling layer picked."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute import pooling_onnx
from veles_lite.znicz.compute.windows import (
    refuse_dropped_offsets,
    require_offsets,
    view_for_overwriting,
    window_kernel,
)
from veles_lite.znicz.forward_base import Forward, image_shape
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.pooling import OffsetPooling

__all__ = ["Depooling", "GDDepooling"]


class _DepoolingBase(AcceleratedUnit):
    """The base of both units. They need a pooling layer's offsets, and the shape of that layer's input."""

    input: Array
    output_offset: Array
    output_shape_source: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("output_offset", "output_shape_source")

    def tie_to(self, pooling: OffsetPooling) -> Self:
        """Link the offsets and the input of the layer `pooling`, and make it keep its offsets."""
        if not isinstance(pooling, OffsetPooling):
            raise ConfigError(f"{self} can be tied to max or stochastic pooling, but not to {pooling}.")
        pooling.keep_offsets = True
        return self.link_attrs(pooling, ("output_offset", "input_offset"), ("output_shape_source", "input"))

    def check_setting_values(self) -> None:
        super().check_setting_values()
        refuse_dropped_offsets(self, "output_offset")

    def _check_arrays(self) -> None:
        require_offsets(self, "output_offset", self.input.shape)
        batch, _, _, channels = image_shape(self, self.output_shape_source)
        if len(self.input) != batch or self.input.sample_size % channels:
            raise BadFormatError(
                f"{self} cannot spread an input of shape {self.input.shape} over images of shape "
                f"{self.output_shape_source.shape}: the batch size and the channels must agree."
            )

    def _valid_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat offsets, and a mask of those that lie in their own image and channel."""
        batch, height, width, channels = image_shape(self, self.output_shape_source)
        offsets = self.output_offset.mem.reshape(batch, -1, channels)
        own_image = offsets // (height * width * channels) == np.arange(batch)[:, None, None]
        return offsets.ravel(), (own_image & (offsets % channels == np.arange(channels))).ravel()

    def _kernel(self, name: str) -> Kernel:
        _, height, width, channels = image_shape(self, self.output_shape_source)
        windows = self.input.sample_size // channels
        sizes = {"PIXELS": height * width, "WINDOWS": windows, "N_CHANNELS": channels}
        self.build_program(sources=["depooling"], sizes=sizes, elements=self.output_shape_source.size)
        return self.get_kernel(name)


class Depooling(_DepoolingBase, Forward):
    """Puts each input at the cell that its pooling layer picked, among zeros, like ``nn.MaxUnpool2d``.

    Name that layer in ``"tied_to"``, or call `tie_to`. Values that meet in one cell add up.
    """

    MAPPING: ClassVar[str] = "depooling"
    TRAITS = inherited_traits(static=True, backward_reads=())

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        if len(inputs) < 2:
            raise ConfigError(f'{self} undoes a pooling layer: name that in "tied_to".')
        return inputs[0].with_samples(inputs[1].sample_shape), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self._check_arrays()

    def numpy_run(self) -> None:
        offsets, valid = self._valid_offsets()
        output = view_for_overwriting(self.output, (-1,))
        output.fill(0)
        np.add.at(output, offsets[valid], self.input.plain[valid])

    def ocl_init(self) -> None:
        windows = getattr(self.tied_layer, "windows_", None)
        batch, _, _, channels = shape = image_shape(self, self.output)
        if windows is not None and windows.input_shape == shape:
            # With known windows, this is the same work as max pooling's backward pass.
            self._scatter_ = window_kernel(self, windows, "gd_max_pooling", over_input=True)
        else:
            # A work-item owns every cell that its offsets can reach, so that no atomic addition is needed.
            # That is one channel of an image on a GPU, and a whole image on a CPU.
            items = batch * (channels if self.device.profile == "gpu" else 1)
            self._scatter_ = self._kernel("depooling").spread(items, self.output.size // items)

    def ocl_run(self) -> None:
        self._scatter_(self.input, self.output_offset, self.output, len(self.input))

    @property
    def tied_layer(self) -> Any:
        return getattr(self.data_links.get("output_offset"), "source", None)

    def input_arrays(self) -> list[Array]:
        return [self.input, self.output_shape_source]

    def to_onnx(self, graph: Builder, x: Port, pooled: Port | None = None) -> Port:
        if pooled is None:
            raise NotImplementedError("its offsets are not those of a pooling layer")
        return pooling_onnx.depooling(graph, self, x, pooled)


class GDDepooling(_DepoolingBase, GradientDescentBase):
    """The gradient unit of `Depooling`. It reads each input's gradient at the cell that the input went to."""

    MAPPING: ClassVar[str] = "depooling"
    TRAITS = inherited_traits(static=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._check_arrays()
        self.require_size("err_output", self.output_shape_source.shape)
        return None

    def run(self) -> None:
        if self.need_err_input:
            super().run()

    def numpy_run(self) -> None:
        offsets, valid = self._valid_offsets()
        gradient = self.err_output.plain.take(offsets, mode="clip")
        view_for_overwriting(self.err_input, (-1,))[...] = np.where(valid, gradient, 0)

    def ocl_init(self) -> None:
        self._gather_ = self._kernel("gd_depooling").spread(self.input.size)

    def ocl_run(self) -> None:
        self._gather_(self.err_output, self.output_offset, self.err_input, len(self.input))
