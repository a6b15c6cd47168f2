"""The gradients of pooling."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import inherited_traits
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.pooling import (
    PoolingBase,
    average_divisors,
    overwritten,
    refuse_dropped_offsets,
    require_offsets,
    window_kernel,
)
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["GDAvgPooling", "GDMaxAbsPooling", "GDMaxPooling", "GDPooling", "GDPoolingDepooling"]


class GDPooling(PoolingBase, GradientDescentBase):
    """The base of pooling's gradient units. They take their geometry from the forward unit."""

    TRAITS = inherited_traits(static=True)

    FORWARD_ATTRS: ClassVar[tuple[str, ...]] = PoolingBase.POOL_ATTRS

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.sliding, self.padding, self.dilation, self.ceil_mode = None, 0, 1, None
        self.demand("kx", "ky")

    def link_pool_attrs(self, forward: Any) -> Self:
        """Link the windows' size, stride, padding and other settings from the forward unit."""
        required = ("kx", "ky", "sliding")
        names = (name for name in self.FORWARD_ATTRS if name in required or hasattr(forward, name))
        return self.link_attrs(forward, *names)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.windows_ = self._lay_windows(Value.of(self.input))
        self._verify_arrays()
        return None

    def run(self) -> None:
        if self.need_err_input:
            super().run()

    def _verify_arrays(self) -> None:
        self.require_size("err_output", self.output_shape)


@implementer(IOpenCLUnit, INumpyUnit)
class GDAvgPooling(GDPooling):
    """Shares each window's error evenly among its cells."""

    MAPPING: ClassVar[str] = "avg_pooling"
    TRAITS = inherited_traits()
    FORWARD_ATTRS = (*GDPooling.FORWARD_ATTRS, "count_include_pad", "divisor_override")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.count_include_pad, self.divisor_override = False, None

    def numpy_init(self) -> None:
        self.shares_ = Array(1 / average_divisors(self))

    def numpy_run(self) -> None:
        errors = self.err_output.mem.reshape(self.windows_.output_shape) * self.shares_.mem
        err_input = overwritten(self.err_input, self.windows_.input_shape)
        err_input.fill(0)
        for _, windows, cells in self.windows_.cells:
            err_input[cells] += errors[windows]

    def ocl_init(self) -> None:
        self.shares_ = Array(1 / average_divisors(self))
        self.init_vectors(self.shares_)
        self.gather_ = self._gathering_kernel()

    def ocl_run(self) -> None:
        self.gather_(self.err_output, self.shares_, self.err_input, self.windows_.batch)

    def _gathering_kernel(self) -> Kernel:
        return window_kernel(self, self.windows_, "gd_avg_pooling", over_input=True)


@implementer(IOpenCLUnit, INumpyUnit)
class GDMaxPooling(GDPooling):
    """Sends each window's error to the cell in `input_offset`. Errors that meet in one cell add up."""

    MAPPING: ClassVar[tuple[str, ...]] = ("max_pooling", "stochastic_pooling")
    TRAITS = inherited_traits()

    input_offset: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("input_offset")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        refuse_dropped_offsets(self, "input_offset")
        return super().initialize(device=device, **kwargs)

    def work(self) -> tuple[int, int]:
        return 0, self.err_output.nbytes + self.input_offset.nbytes + self.err_input.nbytes

    def numpy_run(self) -> None:
        err_input = overwritten(self.err_input, (-1,))
        err_input.fill(0)
        np.add.at(err_input, self.input_offset.plain, self.err_output.plain)

    def ocl_init(self) -> None:
        self.gather_ = self._gathering_kernel()

    def ocl_run(self) -> None:
        self.gather_(self.err_output, self.input_offset, self.err_input, self.windows_.batch)

    def _gathering_kernel(self) -> Kernel:
        return window_kernel(self, self.windows_, "gd_max_pooling", over_input=True)

    def _verify_arrays(self) -> None:
        super()._verify_arrays()
        require_offsets(self, "input_offset", self.output_shape)


class GDMaxAbsPooling(GDMaxPooling):
    """The same as `GDMaxPooling`, since the cell picked keeps its sign."""

    MAPPING = ("maxabs_pooling", "stochastic_abs_pooling")


class GDPoolingDepooling(GDMaxPooling):
    """Passes `err_output`, which has the input's shape, in the cells drawn, and zero elsewhere."""

    MAPPING = ("stochastic_pool_depool", "stochastic_abs_pool_depool")
    TRAITS = inherited_traits()

    def numpy_run(self) -> None:
        err_input, drawn = overwritten(self.err_input, (-1,)), self.input_offset.plain
        err_input.fill(0)
        err_input[drawn] = np.take(self.err_output.mem, drawn)

    def _gathering_kernel(self) -> Kernel:
        sources = ["stochastic_pooling"]
        return window_kernel(self, self.windows_, "keep_drawn", over_input=True, sources=sources)

    def _verify_arrays(self) -> None:
        self.require_size("err_output", self.input.shape)
        require_offsets(self, "input_offset", self.output_shape)
