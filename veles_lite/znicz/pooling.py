"""Pooling: one value from each window of each channel."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np
from zope.interface import implementer

from veles_lite import prng
from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.pooling import PoolingBase, average_divisors, overwritten, window_kernel
from veles_lite.znicz.compute.windows import onnx
from veles_lite.znicz.forward_base import Forward

__all__ = [
    "AvgPooling",
    "MaxAbsPooling",
    "MaxPooling",
    "Pooling",
    "PoolingBase",
    "StochasticAbsPooling",
    "StochasticAbsPoolingDepooling",
    "StochasticPooling",
    "StochasticPoolingDepooling",
]


class Pooling(PoolingBase, Forward):
    """The base of the forward units: `kx` by `ky` windows, by default side by side.

    `sliding` and `dilation` are (x, y), `padding` is (left, top, right, bottom); one int stands for all.
    With `ceil_mode` unset, a unit without padding rounds its output size up, and one with padding down.
    """

    TRAITS = inherited_traits(static=True)

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        kx: Any = None,
        ky: Any = None,
        sliding: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        ceil_mode: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        if kx is None or ky is None:
            raise ConfigError(f"{self} needs the size of its window: 'kx' and 'ky'.")
        self.kx, self.ky, self.sliding, self.padding, self.dilation = kx, ky, sliding, padding, dilation
        self.kx, self.ky, self.sliding, self.padding, self.dilation = self._normalise_geometry()
        self.ceil_mode = ceil_mode

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.windows_ = self._lay_windows(Value.of(self.input))
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0].with_samples(self._lay_windows(inputs[0]).output_shape[1:]), {}

    def kept_for_backward(self) -> Collection[str]:
        return ()

    def _images(self) -> np.ndarray:
        return self.input.mem.reshape(self.windows_.input_shape)

    def _window_sums(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros(self.windows_.output_shape, values.dtype)
        for _, windows, cells in self.windows_.cells:
            sums[windows] += values[cells]
        return sums


@implementer(IOpenCLUnit, INumpyUnit)
class AvgPooling(Pooling):
    """The mean of each window. Padding counts as zeros if `count_include_pad`, and else not at all."""

    MAPPING: ClassVar[str] = "avg_pooling"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        count_include_pad: bool = False,
        divisor_override: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def numpy_init(self) -> None:
        self.divisors_ = Array(average_divisors(self))

    def numpy_run(self) -> None:
        output = overwritten(self.output, self.windows_.output_shape)
        np.divide(self._window_sums(self._images()), self.divisors_.mem, out=output)

    def ocl_init(self) -> None:
        self.divisors_ = Array(average_divisors(self))
        self.init_vectors(self.divisors_)
        self.pool_ = window_kernel(self, self.windows_, "avg_pooling", over_input=False)

    def ocl_run(self) -> None:
        self.pool_(self.input, self.divisors_, self.output, self.windows_.batch)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return onnx.average(graph, self, x)


class OffsetPooling(Pooling):
    """Pooling that picks a cell, and notes its index in the flat input in `input_offset`."""

    TRAITS = inherited_traits()

    #: Whether cells compete by magnitude. The one picked keeps its sign.
    BY_MAGNITUDE: ClassVar[bool] = False
    _IGNORES_NEGATIVES: ClassVar[bool] = False
    keep_offsets = True

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.input_offset = Array(shallow_pickle=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if self.keep_offsets:
            self.allocate("input_offset", self.output_shape, np.int32)
        else:
            self.input_offset.reset()
        return None

    def work(self) -> tuple[int, int]:
        return 0, self.input.nbytes + self.output.nbytes + self.input_offset.nbytes

    def _largest(self, scores: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """Fill `largest` with each window's maximum, and give its cell's number: the first of equals."""
        numbers = self.windows_.first_cells()
        largest.fill(-np.inf)
        for number, windows, cells in self.windows_.cells:
            # Numbers rise, so a maximum selects. A masked copy would be several times slower.
            wins = (scores[cells] > largest[windows]) * numbers.dtype.type(number)
            np.maximum(numbers[windows], wins, out=numbers[windows])
            np.maximum(largest[windows], scores[cells], out=largest[windows])
        if np.isnan(largest).any():
            for number, windows, cells in self.windows_.cells:
                numbers[windows][np.isnan(scores[cells])] = number
        return numbers

    def _store_offsets(self, numbers: np.ndarray) -> np.ndarray:
        kept = overwritten(self.input_offset, numbers.shape) if self.input_offset else None
        return self.windows_.offsets(numbers, out=kept)


@implementer(IOpenCLUnit, INumpyUnit)
class MaxPooling(OffsetPooling):
    """The largest value of each window. Inference can do without `input_offset`: ``keep_offsets=False``."""

    MAPPING: ClassVar[str] = "max_pooling"
    TRAITS = inherited_traits(forward_only={"keep_offsets": False})
    LOCAL_SETTINGS = ("keep_offsets",)

    def __init__(self, workflow: Workflow | None, *, keep_offsets: bool = True, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.keep_offsets = keep_offsets

    def numpy_run(self) -> None:
        images, output = self._images(), overwritten(self.output, self.windows_.output_shape)
        if self.BY_MAGNITUDE:
            output[...] = images.take(self._store_offsets(self._largest(np.abs(images), output)))
        elif self.input_offset:
            self._store_offsets(self._largest(images, output))
        else:
            output.fill(-np.inf)
            for _, windows, cells in self.windows_.cells:
                np.maximum(output[windows], images[cells], out=output[windows])

    def ocl_init(self) -> None:
        self.pool_ = window_kernel(
            self,
            self.windows_,
            "max_pooling",
            over_input=False,
            magnitude=self.BY_MAGNITUDE,
            offsets=bool(self.input_offset),
        )

    def ocl_run(self) -> None:
        self.pool_(self.input, self.output, self.input_offset, self.windows_.batch)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return onnx.maximum(graph, self, x)


class MaxAbsPooling(MaxPooling):
    """The value of the largest magnitude in each window, with its sign."""

    MAPPING = "maxabs_pooling"
    BY_MAGNITUDE = True


@implementer(IOpenCLUnit, INumpyUnit)
class StochasticPooling(OffsetPooling):
    """In training, a cell drawn with a chance in proportion to ``max(x, 0)``; any cell if all those are 0.

    Outside training, the mean under these chances, while `input_offset` names the likeliest cell.
    """

    MAPPING: ClassVar[str] = "stochastic_pooling"
    STATE = ("step",)
    TRAITS = inherited_traits(gradient_in_evaluation=False)
    _IGNORES_NEGATIVES = True

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The number of training runs so far, which selects the draws.
        self.step = 0

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        self.key_ = prng.stream_key(self.name, seed=self.run_seed)
        return super().initialize(device=device, **kwargs)

    def run(self) -> None:
        super().run()
        self.step += bool(self.training)

    def numpy_run(self) -> None:
        images, output = self._images(), overwritten(self.output, self.output_shape)
        weights, totals = self._choose(images)
        if self.training:
            output[...] = images.take(self.input_offset.mem)
        else:
            weighted = np.multiply(weights, images, out=np.zeros_like(images), where=weights != 0)
            output[...] = self._window_sums(weighted) / np.where(totals == 0, 1, totals)

    def ocl_init(self) -> None:
        self.pool_ = self._kernel("stochastic_pooling", over_input=False)

    def ocl_run(self) -> None:
        self._launch(self.output, None)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return onnx.stochastic(graph, self, x)

    def _kernel(self, name: str, over_input: bool) -> Kernel:
        sources = ["stochastic_pooling"]
        return window_kernel(
            self, self.windows_, name, over_input=over_input, sources=sources, magnitude=self.BY_MAGNITUDE
        )

    def _launch(self, output: Array | None, totals: Array | None) -> None:
        draws = self.key_, np.uint64(self.step), np.uint64(self._first_draw())
        training = int(bool(self.training))
        self.pool_(self.input, output, totals, self.input_offset, *draws, training, self.windows_.batch)

    def _first_draw(self) -> int:
        return int(self.batch_offset) * self.input_offset.sample_size

    def _choose(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Set `input_offset`. Gives the weight of each cell and the total of each window."""
        weights = np.abs(images) if self.BY_MAGNITUDE else np.maximum(images, 0)
        totals = self._window_sums(weights)
        numbers = self._draw(weights, totals) if self.training else self._largest(weights, totals.copy())
        self._store_offsets(numbers)
        return weights, totals

    def _draw(self, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Lay each window's weights end to end, and give the number of the cell that a random point hits."""
        draws = prng.uniform(self.key_, self.step, self._first_draw(), totals.size).reshape(totals.shape)
        even = totals == 0
        points = draws * np.where(even, self.windows_.cell_counts().astype(totals.dtype), totals)
        numbers, passed = self.windows_.first_cells(), np.zeros_like(totals)
        for number, windows, cells in self.windows_.cells:
            weight = weights[cells] + even[windows]
            hit = (weight > 0) & (passed[windows] <= points[windows]) | np.isnan(weight)
            np.maximum(numbers[windows], hit * numbers.dtype.type(number), out=numbers[windows])
            passed[windows] += weight
        return numbers


class StochasticAbsPooling(StochasticPooling):
    """Stochastic pooling with chances in proportion to ``abs(x)``."""

    MAPPING = "stochastic_abs_pooling"
    BY_MAGNITUDE = True


class StochasticPoolingDepooling(StochasticPooling):
    """In training, the input with zeros but in the cells that stochastic pooling draws.

    Outside training, each value times its chance of being drawn.
    """

    MAPPING = "stochastic_pool_depool"
    TRAITS = inherited_traits()

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._lay_windows(inputs[0])
        return inputs[0], {}

    def numpy_run(self) -> None:
        images, output = self._images(), overwritten(self.output, self.windows_.input_shape)
        weights, totals = self._choose(images)
        output.fill(0)
        if self.training:
            output.put(self.input_offset.mem, images.take(self.input_offset.mem))
            return
        totals[totals == 0] = 1
        chances = np.zeros_like(images)
        for _, windows, cells in self.windows_.cells:  # Overlapping windows draw independently.
            chances[cells] += (1 - chances[cells]) * (weights[cells] / totals[windows])
        np.multiply(images, chances, out=output, where=chances != 0)

    def ocl_init(self) -> None:
        super().ocl_init()
        self.totals_ = self.allocate("totals_", self.output_shape, self.input.dtype)
        self.weigh_ = self._kernel("weigh_by_chance", over_input=True)
        self.keep_ = self._kernel("keep_drawn", over_input=True)

    def ocl_run(self) -> None:
        self._launch(None, self.totals_)
        if self.training:
            self.keep_(self.input, self.input_offset, self.output, self.windows_.batch)
        else:
            self.weigh_(self.input, self.totals_, self.output, self.windows_.batch)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return onnx.stochastic_in_place(graph, self, x)


class StochasticAbsPoolingDepooling(StochasticPoolingDepooling):
    """Stochastic pooling and depooling with chances in proportion to ``abs(x)``."""

    MAPPING = "stochastic_abs_pool_depool"
    BY_MAGNITUDE = True
