"""Dropout (Srivastava et al., 2014), scaled in training so that inference is a plain copy."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite import prng
from veles_lite._support.ranges import require_number
from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net._onnx import Builder, Port
from veles_lite.net._protocol import Shapes
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["DropoutBackward", "DropoutForward"]

_DRAWS_PER_BLOCK = 8


@implementer(IOpenCLUnit, INumpyUnit)
class DropoutForward(Forward):
    """In training, multiplies by a fresh `mask`: 0 with the chance `dropout_ratio`, else 1 / (1 - ratio)."""

    MAPPING = "dropout"
    STATE = ("step",)
    _TRAINING_SETTINGS = ("dropout_ratio",)
    _IS_IDLE_IN_EVALUATION = True

    def __init__(self, workflow: Workflow | None, *, dropout_ratio: float = 0.5, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "dropout_ratio", dropout_ratio, 0, 1, below=True)
        self.dropout_ratio = float(dropout_ratio)
        self.mask = Array(shallow_pickle=True)
        #: How many masks were drawn so far.
        self.step = 0

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        self.allocate("mask", self.input.shape, self.input.dtype)
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def numpy_run(self) -> None:
        if not self.training:
            self.output.assign(self.input.mem)
            return
        key, step, start, ratio, scale = self._next_mask()
        draws = prng.uniform(key, int(step), int(start), self.mask.size)
        self.mask.assign((draws >= ratio).reshape(self.mask.shape) * scale)
        self.output.assign(self.input.mem * self.mask.mem)

    def ocl_init(self) -> None:
        self.multiply_ = _multiplier(self)
        # The mask may start inside a block, and so reach into one more.
        blocks = -(-self.mask.size // _DRAWS_PER_BLOCK) + 1
        self.draw_ = self.get_kernel("draw_mask").spread(blocks, _DRAWS_PER_BLOCK)

    def ocl_run(self) -> None:
        if self.training:
            self.draw_(self.mask, *self._next_mask(), self.mask.size)
        self.multiply_(self.input, self.mask if self.training else None, self.output)

    def work(self) -> tuple[int, int]:
        return 0, (4 if self.training else 2) * self.input.nbytes

    def _kept_for_backward(self) -> Collection[str]:
        return ()

    def _to_onnx(self, graph: Builder, x: Port) -> Port:
        return x

    def _next_mask(self) -> tuple[np.uint64, np.uint64, np.uint64, np.float32, float]:
        """The stream's key, step and first draw, the least draw that keeps a value, and its factor."""
        self.step += 1
        step, start = np.uint64(self.step - 1), np.uint64(self.batch_offset * self.input.sample_size)
        ratio = self.dropout_ratio
        return (
            prng.stream_key(self.name, seed=self._run_seed),
            step,
            start,
            np.float32(ratio),
            1 / (1 - ratio),
        )


@implementer(IOpenCLUnit, INumpyUnit)
class DropoutBackward(GradientDescentBase):
    """Multiplies `err_output` by the forward unit's `mask`."""

    MAPPING = "dropout"
    FORWARD_ATTRS = ("training",)

    mask: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.training: Any = True
        self.demand("mask")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        for name in ("mask", "err_output"):
            self.require_size(name, self.input.shape)
        return None

    def numpy_run(self) -> None:
        if self.need_err_input:
            errors = self.err_output.mem.reshape(self.input.shape)
            self.err_input.assign(errors * self.mask.mem if self.training else errors)

    def ocl_init(self) -> None:
        self.multiply_ = _multiplier(self)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.multiply_(self.err_output, self.mask if self.training else None, self.err_input)

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.err_input.nbytes


def _multiplier(unit: DropoutForward | DropoutBackward) -> Kernel:
    length = unit.input.size
    width = unit.device.vector_width(unit.input.dtype, length)
    unit.build_program({"WIDTH": width}, sources=["dropout"])
    kernel = unit.get_kernel("multiply").spread(length // width, width)
    kernel.set_arg(3, length)
    return kernel
