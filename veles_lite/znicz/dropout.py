"""Dropout (Srivastava and others, 2014) of values, channels or samples. Outside training it is a copy."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from veles_lite import prng
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.settings import boolean, number, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula.producers import (
    Argument,
    Elementwise,
    Producer,
    attribute_argument,
    batch_argument,
)
from veles_lite.znicz.compute.rows import spread_rows
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["ChannelDropout", "DropPath", "DropoutBackward", "DropoutForward"]

#: The generator, Philox, makes this many random numbers at a time.
_DRAWS_PER_BLOCK = 8


class _Masking:
    """The multiplication by `mask`, which is the same in the forward and the backward pass."""

    mask: Array

    def _multiply_kernel(self: Any) -> Kernel:
        """Return the kernel ``(source, mask, target)``. With None for the mask, it only copies."""
        size = self.input.size
        if self.mask.size == size:
            width = self.device.lanes(self.input.dtype, size)
            self.build_program({"WIDTH": width}, sources=["dropout"])
            return self.get_kernel("multiply").spread(size // width, width).bind_last(size)
        # A smaller mask is broadcast. A row is a pixel if the mask has a value for each channel, and else it
        # is a sample.
        by_channel = self.mask.sample_size > 1
        length = self.mask.sample_size if by_channel else self.input.sample_size
        rows = size // length
        rows_per_mask_row = rows // len(self.mask)
        self.build_program({"WIDTH": self.device.lanes(self.input.dtype, length)}, sources=["dropout"])
        kernel = spread_rows(self.get_kernel("multiply_rows"), rows, length)
        return kernel.bind_last(rows, length, rows_per_mask_row, int(by_channel))


class DropoutForward(Forward, _Masking, Elementwise):
    """In training, zeroes random values and scales the rest by ``1 / (1 - ratio)``, like ``nn.Dropout``."""

    MAPPING = "dropout"
    STATE = ("step",)
    TRAITS = inherited_traits(static=True, identity_in_evaluation=True, backward_reads=(), stepwise=True)

    dropout_ratio: float = setting(
        0.5, "The probability of being dropped.", number(0, 1, below=True), may_change=True
    )

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.mask = Array(shallow_pickle=True)
        #: The number of masks drawn so far, which selects the random numbers.
        self.step = 0

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.allocate("mask", self._mask_shape(), self.input.dtype)

    def numpy_run(self) -> None:
        if not self.training:
            self.output.assign(self.input.mem)
            return
        key, step, start, ratio, scale = self._next_mask_arguments()
        draws = prng.uniform(key, int(step), int(start), self.mask.size)
        self.mask.assign(np.where(draws >= ratio, scale, 0).reshape(self.mask.shape))
        self.output.assign(self.input.mem * self.mask.mem)

    def ocl_init(self) -> None:
        self._multiply_ = self._multiply_kernel()
        # The mask may start inside a block, and so reach into one more.
        blocks = ceil_div(self.mask.size, _DRAWS_PER_BLOCK) + 1
        self._draw_ = self.get_kernel("draw_mask").spread(blocks, _DRAWS_PER_BLOCK)
        if self.fusion_:
            self.build_fused()

    def ocl_run(self) -> None:
        if self.training:
            self._draw_(self.mask, *self._next_mask_arguments(), self.mask.size)
        if self.fusion_:
            self.write_fused()
        else:
            self._multiply_(self.input, self.mask if self.training else None, self.output)

    def producers(self) -> dict[Array, Producer]:
        """Return the output as a formula, which a fused neighbour can compute instead of loading it."""
        named = {
            "x": batch_argument(self, "input"),
            "mask": attribute_argument(self, "mask", self.mask.shape),
        }
        named["training"] = Argument(lambda: float(bool(self.training)))
        return {self.output: Producer.of(self, "where(training, x * mask, x)", self.input.shape, **named)}

    def work(self) -> tuple[int, int]:
        return 0, 2 * (self.input.nbytes + (self.mask.nbytes if self.training else 0))

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return x

    def _mask_shape(self) -> tuple[int, ...]:
        return self.input.shape

    def _first_draw(self) -> int:
        """Return where this process's share of the minibatch starts in the step's random numbers."""
        return self.batch_offset * self.mask.sample_size

    def _scale_of_kept(self) -> float:
        return 1 / (1 - self.dropout_ratio)

    def _next_mask_arguments(self) -> tuple[np.uint64, np.uint64, np.uint64, np.float32, float]:
        """Advance `step`, and return what the next mask is drawn from.

        That is the random stream's key, the step, the index of the first draw, the ratio, and the scale of
        the values that are kept.
        """
        self.step += 1
        return (
            prng.stream_key(self.name, seed=self.run_seed),
            np.uint64(self.step - 1),
            np.uint64(self._first_draw()),
            np.float32(self.dropout_ratio),
            self._scale_of_kept(),
        )


class ChannelDropout(DropoutForward):
    """Drops whole channels of each sample, like ``nn.Dropout2d`` (Tompson and others, 2015)."""

    MAPPING = "channel_dropout"

    def _mask_shape(self) -> tuple[int, ...]:
        x = Value.of(self.input)
        return tuple(size if axis in "NC" else 1 for axis, size in zip(x.axes, x.shape, strict=True))


class DropPath(DropoutForward):
    """Drops whole samples, which in a residual branch is stochastic depth (Huang and others, 2016)."""

    MAPPING = "drop_path"

    per_sample: bool = setting(
        True, "Whether each sample is dropped on its own, and not the whole batch.", boolean, may_change=True
    )
    scales: bool = setting(
        True, "Whether the samples that stay are scaled by 1 / (1 - ratio).", boolean, may_change=True
    )

    def _mask_shape(self) -> tuple[int, ...]:
        rows = len(self.input) if self.per_sample else 1
        return (rows,) + (1,) * (self.input.ndim - 1)

    def _first_draw(self) -> int:
        return self.batch_offset if self.per_sample else 0

    def _scale_of_kept(self) -> float:
        return super()._scale_of_kept() if self.scales else 1.0


class DropoutBackward(GradientDescentBase, _Masking):
    """The gradient unit of all dropout layers. It multiplies `err_output` by the forward unit's `mask`."""

    MAPPING = ("dropout", "channel_dropout", "drop_path")
    TRAITS = inherited_traits(static=True)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.training: Any = True
        self.demand("mask")

    def link_forward(self, forward: Forward) -> Self:
        return super().link_forward(forward).link_attrs(forward, "training")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.require_size("err_output", self.input.shape)
        if self.forward_unit is None:  # Only a mask from a linked layer may be smaller than the input.
            self.require_size("mask", self.input.shape)
        return None

    def numpy_run(self) -> None:
        if self.need_err_input:
            gradient = self.err_output.mem.reshape(self.input.shape)
            self.err_input.assign(gradient * self.mask.mem if self.training else gradient)

    def ocl_init(self) -> None:
        self._multiply_ = self._multiply_kernel()

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._multiply_(self.err_output, self.mask if self.training else None, self.err_input)

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.err_input.nbytes + (self.mask.nbytes if self.need_err_input else 0)
