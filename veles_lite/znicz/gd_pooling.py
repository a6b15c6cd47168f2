"""The gradient units of the pooling layers."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import inherited_traits
from veles_lite.net.value import Value
from veles_lite.settings import keywords_of, settings_of
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.windows import (
    average_divisors,
    refuse_dropped_offsets,
    require_offsets,
    view_for_overwriting,
    window_kernel,
)
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.pooling import AvgPooling, Pooling, PoolingBase

__all__ = ["GDAvgPooling", "GDMaxAbsPooling", "GDMaxPooling", "GDPooling", "GDPoolingDepooling"]


class GDPooling(PoolingBase, GradientDescentBase):
    """The base of pooling's gradient units. They take their windows from the forward unit.

    In their kernels each input cell sums over the windows that hold it, so that no atomic addition is needed.
    """

    LAYER: ClassVar[Any] = Pooling
    TRAITS = inherited_traits(static=True)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("kx", "ky")

    def link_pool_attrs(self, forward: Any) -> Self:
        """Link the windows' size, stride, padding and other settings from the forward unit."""
        self.link_attrs(forward, "kx", "ky", "sliding")
        others = settings_of(self.LAYER).keys() - keywords_of(Forward) - self.data_links.keys()
        return self.link_attrs(forward, *(name for name in sorted(others) if hasattr(forward, name)))

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        # A unit that was linked by hand has no layer, and finds the windows from its own linked settings.
        layer: Any = self.forward_unit if hasattr(self.forward_unit, "windows_for") else self
        self.windows_ = layer.windows_for(Value.of(self.input))
        self._check_arrays()
        return None

    def run(self) -> None:
        if self.need_err_input:
            super().run()

    def _check_arrays(self) -> None:
        self.require_size("err_output", self.output_shape)


class GDAvgPooling(GDPooling):
    """Shares the gradient of each window evenly among its cells."""

    MAPPING: ClassVar[tuple[str, ...]] = ("avg_pooling", "avg_pooling1d", "adaptive_avg_pooling")
    LAYER = AvgPooling
    TRAITS = inherited_traits()

    #: The fraction of each window's gradient that goes to one of its cells.
    _shares_: Array

    def numpy_init(self) -> None:
        self._shares_ = Array(1 / average_divisors(self))

    def numpy_run(self) -> None:
        gradient = self.err_output.mem.reshape(self.windows_.output_shape) * self._shares_.mem
        err_input = view_for_overwriting(self.err_input, self.windows_.input_shape)
        err_input.fill(0)
        # A tap is one position within a window, with the windows that have it and their cells there.
        for _, windows, cells in self.windows_.taps:
            err_input[cells] += gradient[windows]

    def ocl_init(self) -> None:
        self._shares_ = Array(1 / average_divisors(self))
        self.init_vectors(self._shares_)
        self._backward_ = self._gradient_kernel()

    def ocl_run(self) -> None:
        self._backward_(self.err_output, self._shares_, self.err_input, self.windows_.batch)

    def _gradient_kernel(self) -> Kernel:
        return window_kernel(self, self.windows_, "gd_avg_pooling", over_input=True)


class GDMaxPooling(GDPooling):
    """Sends the gradient of each window to the cell in `input_offset`. Gradients that meet add up."""

    MAPPING: ClassVar[tuple[str, ...]] = (
        "max_pooling",
        "max_pooling1d",
        "adaptive_max_pooling",
        "stochastic_pooling",
    )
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
        err_input = view_for_overwriting(self.err_input, (-1,))
        err_input.fill(0)
        np.add.at(err_input, self.input_offset.plain, self.err_output.plain)

    def ocl_init(self) -> None:
        self._backward_ = self._gradient_kernel()

    def ocl_run(self) -> None:
        self._backward_(self.err_output, self.input_offset, self.err_input, self.windows_.batch)

    def _gradient_kernel(self) -> Kernel:
        return window_kernel(self, self.windows_, "gd_max_pooling", over_input=True)

    def _check_arrays(self) -> None:
        super()._check_arrays()
        require_offsets(self, "input_offset", self.output_shape)


class GDMaxAbsPooling(GDMaxPooling):
    """The gradient unit of pooling by magnitude. It equals `GDMaxPooling`, since a winner keeps its sign."""

    MAPPING = ("maxabs_pooling", "stochastic_abs_pooling")


class GDPoolingDepooling(GDMaxPooling):
    """Passes the gradient through the cells that were drawn, and gives zeros elsewhere."""

    MAPPING = ("stochastic_pool_depool", "stochastic_abs_pool_depool")
    TRAITS = inherited_traits()

    def numpy_run(self) -> None:
        err_input, drawn = view_for_overwriting(self.err_input, (-1,)), self.input_offset.plain
        err_input.fill(0)
        err_input[drawn] = np.take(self.err_output.mem, drawn)

    def _gradient_kernel(self) -> Kernel:
        sources = ["stochastic_pooling"]
        return window_kernel(self, self.windows_, "keep_drawn", over_input=True, sources=sources)

    def _check_arrays(self) -> None:
        self.require_size("err_output", self.input.shape)
        require_offsets(self, "input_offset", self.output_shape)
