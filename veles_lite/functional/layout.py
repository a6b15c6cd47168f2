"""Units that convert between PyTorch's conventions and those of the layers."""

from __future__ import annotations

from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit, INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.memory import Array
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.moves import Copying


class _Converter(AcceleratedUnit):
    input: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.output = Array()
        self.demand("input")


@implementer(IOpenCLUnit, INumpyUnit)
class Transposer(_Converter):
    """Transposes each `rows` by `columns` matrix of `input`, into an `output` of `shape`."""

    def __init__(
        self, workflow: Workflow | None, *, rows: int, columns: int, shape: tuple[int, ...], **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.rows, self.columns, self.shape = rows, columns, shape

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.batch = self.input.size // (self.rows * self.columns)
        self.allocate("output", self.shape, self.input.dtype)
        return None

    def numpy_run(self) -> None:
        self.output.map_invalidate()
        matrices = self.input.mem.reshape(self.batch, self.rows, self.columns)
        self.output.mem.reshape(self.batch, self.columns, self.rows)[...] = matrices.swapaxes(1, 2)

    def ocl_init(self) -> None:
        sides = self.rows, self.columns
        self.transpose_ = Copying(order=(0, 2, 1)).launcher(
            self, (self.batch, *sides), (self.batch, *sides[::-1])
        )

    def ocl_run(self) -> None:
        self.transpose_(self.input, self.output)


@implementer(IOpenCLUnit, INumpyUnit)
class PlaneIndexer(_Converter):
    """From a pooling's offsets into NHWC images of `pixels` pixels, to int64 ``y * width + x``."""

    def __init__(self, workflow: Workflow | None, *, pixels: int, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.pixels = pixels

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("output", self.input.shape, np.int64)
        return None

    def numpy_run(self) -> None:
        self.output.assign(self.input.mem // self.input.shape[-1] % self.pixels)

    def ocl_init(self) -> None:
        self.build_program(dtype="f", sources=["layout"])
        self.index_ = self.get_kernel("plane_indices").spread(self.input.size)

    def ocl_run(self) -> None:
        self.index_(self.input, self.output, self.input.size, self.pixels, self.input.shape[-1])
