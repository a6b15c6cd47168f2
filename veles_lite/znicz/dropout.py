"""Dropout (Srivastava et al., 2014) of values, channels or samples, scaled so that inference is a copy."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from zope.interface import implementer

from veles_lite import prng
from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula.producers import Argument, Elementwise, Producer, attribute, batch
from veles_lite.znicz.compute.rows import spread_rows
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["DropoutBackward", "DropoutForward"]

_DRAWS_PER_BLOCK = 8


class _Masking:
    mask: Array

    def _multiplier(self: Any) -> Kernel:
        """A kernel that takes the source, `mask` or None, and the target."""
        size, by_channel = self.input.size, self.mask.sample_size > 1
        if self.mask.size == size:
            width = self.device.lanes(self.input.dtype, size)
            self.build_program({"WIDTH": width}, sources=["dropout"])
            return self.get_kernel("multiply").spread(size // width, width).bind_last(size)
        length = self.mask.sample_size if by_channel else self.input.sample_size
        self.build_program({"WIDTH": self.device.lanes(self.input.dtype, length)}, sources=["dropout"])
        kernel, rows = self.get_kernel("multiply_rows"), size // length
        return spread_rows(kernel, rows, length).bind_last(
            rows, length, rows // len(self.mask), int(by_channel)
        )


@implementer(IOpenCLUnit, INumpyUnit)
class DropoutForward(Forward, _Masking, Elementwise):
    """In training, multiplies by a fresh `mask`: 0 with the chance `dropout_ratio`, else 1 / (1 - ratio)."""

    MAPPING = "dropout"
    STATE = ("step",)
    TRAITS = inherited_traits(static=True, identity_in_evaluation=True, backward_reads=(), stepwise=True)
    TRAINING_SETTINGS: ClassVar[tuple[str, ...]] = ("dropout_ratio",)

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
        self.allocate("mask", self._mask_shape(), self.input.dtype)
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
        self.multiply_ = self._multiplier()
        # The mask may start inside a block, and so reach into one more.
        blocks = -(-self.mask.size // _DRAWS_PER_BLOCK) + 1
        self.draw_ = self.get_kernel("draw_mask").spread(blocks, _DRAWS_PER_BLOCK)
        if self.fusion_:
            self.build_fused()

    def ocl_run(self) -> None:
        if self.training:
            self.draw_(self.mask, *self._next_mask(), self.mask.size)
        if self.fusion_:
            self.write_fused()
        else:
            self.multiply_(self.input, self.mask if self.training else None, self.output)

    def producers(self) -> dict[Array, Producer]:
        named = {"x": batch(self, "input"), "mask": attribute(self, "mask", self.mask.shape)}
        masks = Argument(lambda: float(bool(self.training)))
        return {
            self.output: Producer.of(
                self, "where(masks, x * mask, x)", self.input.shape, masks=masks, **named
            )
        }

    def work(self) -> tuple[int, int]:
        return 0, 2 * (self.input.nbytes + bool(self.training) * self.mask.nbytes)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return x

    def _mask_shape(self) -> tuple[int, ...]:
        return self.input.shape

    def _first_draw(self) -> int:
        return self.batch_offset * self.mask.sample_size

    def _kept_factor(self) -> float:
        return 1 / (1 - self.dropout_ratio)

    def _next_mask(self) -> tuple[np.uint64, np.uint64, np.uint64, np.float32, float]:
        """The stream's key, step and first draw, the least draw that keeps a value, and its factor."""
        self.step += 1
        return (
            prng.stream_key(self.name, seed=self.run_seed),
            np.uint64(self.step - 1),
            np.uint64(self._first_draw()),
            np.float32(self.dropout_ratio),
            self._kept_factor(),
        )


class ChannelDropout(DropoutForward):
    """Drops whole channels of each sample (Tompson et al., 2015)."""

    MAPPING = "channel_dropout"

    def _mask_shape(self) -> tuple[int, ...]:
        x = Value.of(self.input)
        return tuple(size if axis in "NC" else 1 for axis, size in zip(x.axes, x.shape, strict=True))


class DropPath(DropoutForward):
    """Stochastic depth (Huang et al., 2016): drops whole samples or, unless `per_sample`, the whole batch.

    Unless it `scales`, what is kept stays as it is.
    """

    MAPPING = "drop_path"
    TRAITS = inherited_traits()
    TRAINING_SETTINGS = ("per_sample", "scales")

    def __init__(
        self, workflow: Workflow | None, *, per_sample: bool = True, scales: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.per_sample, self.scales = per_sample, scales

    def _mask_shape(self) -> tuple[int, ...]:
        return len(self.input) if self.per_sample else 1, *[1] * (self.input.ndim - 1)

    def _first_draw(self) -> int:
        return self.batch_offset if self.per_sample else 0

    def _kept_factor(self) -> float:
        return super()._kept_factor() if self.scales else 1.0


@implementer(IOpenCLUnit, INumpyUnit)
class DropoutBackward(GradientDescentBase, _Masking):
    """Multiplies `err_output` by the forward unit's `mask`."""

    MAPPING = ("dropout", "channel_dropout", "drop_path")
    TRAITS = inherited_traits(static=True)
    FORWARD_ATTRS = ("training",)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.training: Any = True
        self.demand("mask")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.require_size("err_output", self.input.shape)
        if self.forward_unit is None:  # Else the layer has shaped it.
            self.require_size("mask", self.input.shape)
        return None

    def numpy_run(self) -> None:
        if self.need_err_input:
            errors = self.err_output.mem.reshape(self.input.shape)
            self.err_input.assign(errors * self.mask.mem if self.training else errors)

    def ocl_init(self) -> None:
        self.multiply_ = self._multiplier()

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.multiply_(self.err_output, self.mask if self.training else None, self.err_input)

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.err_input.nbytes + self.need_err_input * self.mask.nbytes
