"""The pooling layers, which give one value for each window of each channel.

`gd_pooling` has their gradient units, `global_pooling` the layers whose window is the whole image, and
`depooling` the layer that undoes them.

The NumPy code loops over the *taps* of a window, which are the positions within it. For each tap,
``Windows.taps`` gives its number and two slices. The first selects the windows in which the tap lies inside
the image. The second selects the input's *cells*, or pixels, that the tap covers in those windows.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from veles_lite import prng
from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.distributable import TriviallyDistributable
from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import Padding, Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.settings import REQUIRED, Check, boolean, fixed, integer, integers, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute import pooling_onnx
from veles_lite.znicz.compute.windows import (
    AdaptiveAxis,
    Axis,
    Windows,
    average_divisors,
    view_for_overwriting,
    window_kernel,
)
from veles_lite.znicz.forward_base import Forward

__all__ = [
    "AdaptiveAvgPooling",
    "AdaptiveMaxPooling",
    "AvgPooling",
    "AvgPooling1D",
    "MaxAbsPooling",
    "MaxPooling",
    "MaxPooling1D",
    "OffsetPooling",
    "Pooling",
    "PoolingBase",
    "StochasticAbsPooling",
    "StochasticAbsPoolingDepooling",
    "StochasticPooling",
    "StochasticPoolingDepooling",
]


def _nonzero_integer(value: Any) -> int:
    if not (number := integer().convert(value)):
        raise ValueError(value)
    return number


#: Accepts a size such as 3, and also (3,), as PyTorch's one-dimensional layers do.
_ONE_SIZE = Check("a whole number of at least 1", lambda value: integers(1, least=1).convert(value)[0])


class PoolingBase(TriviallyDistributable, AcceleratedUnit):
    """The base of pooling's forward and gradient units. Its sizes can be read once it is initialized."""

    input: Array
    ceil_mode: bool | None

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.windows_: Windows = None  # type: ignore[assignment]

    @property
    def sx(self) -> int:
        """The width of the input."""
        return self.windows_.columns.size

    @property
    def sy(self) -> int:
        """The height of the input."""
        return self.windows_.rows.size

    @property
    def n_channels(self) -> int:
        """The number of channels."""
        return self.windows_.channels

    @property
    def out_sx(self) -> int:
        """The number of windows across an image."""
        return self.windows_.columns.count

    @property
    def out_sy(self) -> int:
        """The number of windows down an image."""
        return self.windows_.rows.count

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of a batch with one element for each window."""
        return self.windows_.output_shape

    @property
    def output_size(self) -> int:
        """The number of elements in `output_shape`."""
        return math.prod(self.output_shape)

    def windows_for(self, x: Value) -> Windows:
        """Return where the windows lie on an input like `x`, or raise `BadFormatError` if they do not fit."""
        batch, height, width, channels = x.image_shape(self)
        kx, ky, padding = (
            self.checked_setting("kx"),
            self.checked_setting("ky"),
            self.checked_setting("padding"),
        )
        stride_x, stride_y = self.checked_setting("sliding") or (kx, ky)
        dilation_x, dilation_y = self.checked_setting("dilation")
        (left, top, right, bottom), round_up = padding, self._is_ceil_mode(padding)
        rows = Axis(height, ky, stride_y, top, bottom, dilation_y, round_up)
        columns = Axis(width, kx, stride_x, left, right, dilation_x, round_up)
        return Windows(batch, rows, columns, channels).verified(self)

    def _is_ceil_mode(self, padding: tuple[int, ...]) -> bool:
        return not any(padding) if self.ceil_mode is None else bool(self.ceil_mode)


class Pooling(PoolingBase, Forward):
    """The base of the pooling layers. Windows are clipped at the edges, and padding is never picked."""

    TRAITS = inherited_traits(static=True, backward_reads=())

    kx: int = setting(REQUIRED, "The width of a window.", _ONE_SIZE)
    ky: int = setting(REQUIRED, "The height of a window.", _ONE_SIZE)
    sliding: int | tuple[int, ...] | None = setting(
        None, "The stride as (x, y); by default the windows lie side by side.", integers(2, least=1)
    )
    padding: tuple[int, ...] = setting(0, "The padding as (left, top, right, bottom).", integers(4, least=0))
    dilation: int | tuple[int, ...] = setting(
        1, "The distance between a window's cells, as (x, y).", integers(2, least=1)
    )
    ceil_mode: bool | None = setting(
        None, "Whether the output's size is rounded up; by default it is if there is no padding.", boolean
    )

    def check_setting_values(self) -> None:
        super().check_setting_values()
        if self.sliding is None:
            self.sliding = self._window_size()

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0].with_samples(self.windows_for(inputs[0]).output_shape[1:]), {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.windows_ = self.windows_for(Value.of(self.input))

    def _window_size(self) -> int | tuple[int, ...]:
        return self.kx, self.ky

    def _images(self) -> np.ndarray:
        return self.input.mem.reshape(self.windows_.input_shape)

    def _window_sums(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros(self.windows_.output_shape, values.dtype)
        for _, windows, cells in self.windows_.taps:
            sums[windows] += values[cells]
        return sums


class AvgPooling(Pooling):
    """Gives the mean of each window, like ``nn.AvgPool2d``. By default the padding does not count."""

    MAPPING: ClassVar[str] = "avg_pooling"
    TRAITS = inherited_traits()

    count_include_pad: bool = setting(False, "Whether the padding counts as zeros in the mean.", boolean)
    divisor_override: int | None = setting(
        None,
        "A number to divide each sum by, in place of the number of cells.",
        Check("a whole number other than 0", _nonzero_integer),
    )

    def numpy_init(self) -> None:
        self._divisors_ = Array(average_divisors(self))

    def numpy_run(self) -> None:
        output = view_for_overwriting(self.output, self.windows_.output_shape)
        np.divide(self._window_sums(self._images()), self._divisors_.mem, out=output)

    def ocl_init(self) -> None:
        self._divisors_ = Array(average_divisors(self))
        self.init_vectors(self._divisors_)
        self._pool_ = window_kernel(self, self.windows_, "avg_pooling", over_input=False)

    def ocl_run(self) -> None:
        self._pool_(self.input, self._divisors_, self.output, self.windows_.batch)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return pooling_onnx.average(graph, self, x)


class OffsetPooling(Pooling):
    """The base of layers that pick a cell of each window. `input_offset` has its index in the flat input."""

    TRAITS = inherited_traits()
    #: Whether cells compete by their magnitude. The winner keeps its sign.
    BY_MAGNITUDE: ClassVar[bool] = False
    #: Whether a negative cell counts as 0, unless cells compete by their magnitude.
    IGNORES_NEGATIVES: ClassVar[bool] = False

    keep_offsets = True

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.input_offset = Array(shallow_pickle=True)

    def allocate_arrays(self, shapes: Shapes) -> None:
        super().allocate_arrays(shapes)
        if self.keep_offsets:
            self.allocate("input_offset", self.output_shape, np.int32)
        else:
            self.input_offset.reset()

    def work(self) -> tuple[int, int]:
        return 0, self.input.nbytes + self.output.nbytes + self.input_offset.nbytes

    def _find_maxima(self, scores: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """Fill `largest` with each window's highest score, and return the numbers of the winning taps."""
        tap_numbers = self.windows_.first_taps()
        largest.fill(-np.inf)
        for number, windows, cells in self.windows_.taps:
            # Tap numbers rise, so the maximum of `wins` is the last tap that beat all before it. This
            # arithmetic is several times faster than a masked copy.
            wins = (scores[cells] > largest[windows]) * tap_numbers.dtype.type(number)
            np.maximum(tap_numbers[windows], wins, out=tap_numbers[windows])
            np.maximum(largest[windows], scores[cells], out=largest[windows])
        if np.isnan(largest).any():  # No comparison with NaN is true, so those winners are found separately.
            for number, windows, cells in self.windows_.taps:
                tap_numbers[windows][np.isnan(scores[cells])] = number
        return tap_numbers

    def _store_offsets(self, tap_numbers: np.ndarray) -> np.ndarray:
        """Return each tap's index in the flat input, and keep those in `input_offset` if that is wanted."""
        kept = view_for_overwriting(self.input_offset, tap_numbers.shape) if self.input_offset else None
        return self.windows_.offsets(tap_numbers, out=kept)


class MaxPooling(OffsetPooling):
    """Gives the largest value of each window, like ``nn.MaxPool2d``.

    Of equal values the first wins, and NaN wins over any number.
    """

    MAPPING: ClassVar[str] = "max_pooling"
    TRAITS = inherited_traits(forward_only={"keep_offsets": False})

    keep_offsets: bool = setting(
        True, "Whether to record the winners, which only gradients and depooling need.", boolean, stored=False
    )

    def numpy_run(self) -> None:
        images, output = self._images(), view_for_overwriting(self.output, self.windows_.output_shape)
        if self.BY_MAGNITUDE:
            output[...] = images.take(self._store_offsets(self._find_maxima(np.abs(images), output)))
        elif self.input_offset:
            self._store_offsets(self._find_maxima(images, output))
        else:
            output.fill(-np.inf)
            for _, windows, cells in self.windows_.taps:
                np.maximum(output[windows], images[cells], out=output[windows])

    def ocl_init(self) -> None:
        self._pool_ = window_kernel(
            self,
            self.windows_,
            "max_pooling",
            over_input=False,
            magnitude=self.BY_MAGNITUDE,
            offsets=bool(self.input_offset),
        )

    def ocl_run(self) -> None:
        self._pool_(self.input, self.output, self.input_offset, self.windows_.batch)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return pooling_onnx.maximum(graph, self, x)


class MaxAbsPooling(MaxPooling):
    """Gives the value of the largest magnitude in each window, with its sign."""

    MAPPING = "maxabs_pooling"
    BY_MAGNITUDE = True


class _Pooling1D(Pooling):
    """Pools sequences as images that are one cell wide."""

    kx: int = setting(REQUIRED, "The number of steps in a window.", _ONE_SIZE)
    ky = fixed(1, "its window is 'kx' steps")
    sliding: int | tuple[int, ...] | None = setting(
        None, "The stride; by default the windows lie side by side.", _ONE_SIZE
    )
    padding: tuple[int, ...] = setting(0, "The padding as (before, after).", integers(2, least=0))
    dilation: int | tuple[int, ...] = setting(1, "The distance between a window's steps.", _ONE_SIZE)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.windows_.batch, self.windows_.rows.count, self.windows_.channels

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        windows = self.windows_for(inputs[0])
        return inputs[0].channels_last((windows.rows.count, windows.channels)), {}

    def windows_for(self, x: Value) -> Windows:
        batch, steps, channels = x.sequence_shape(self)
        kx, stride, padding, dilation = map(self.checked_setting, ("kx", "sliding", "padding", "dilation"))
        before, after = padding
        time = Axis(steps, kx, stride, before, after, dilation, self._is_ceil_mode(padding))
        if fault := time.fault():
            raise BadFormatError(
                f"{self} cannot pool {steps} steps: {fault}. The window is {kx}, the stride {stride}, "
                f"the padding {before} and {after}, and the dilation {dilation}."
            )
        return Windows(batch, time, Axis.side_by_side(1, 1), channels)

    def _window_size(self) -> int | tuple[int, ...]:
        return self.kx

    def _axes_of(self, lengths: np.ndarray) -> list[Axis]:
        """Return the windows over an unpadded sequence of each of `lengths`."""
        return [dataclasses.replace(self.windows_.rows, size=length) for length in lengths.tolist()]

    def _output_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Return the number of windows for each length. It is 0 for a sequence that is too short."""
        return np.array([0 if time.fault() else time.count for time in self._axes_of(lengths)])


class MaxPooling1D(_Pooling1D, MaxPooling):
    """Gives the largest value of each window of steps, like ``nn.MaxPool1d`` on (batch, steps, channels)."""

    MAPPING: ClassVar[str] = "max_pooling1d"

    def over_padding(self) -> Padding | None:
        return Padding(self._output_lengths, -np.inf)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return pooling_onnx.as_sequence(graph, self, x, pooling_onnx.maximum)


class AvgPooling1D(_Pooling1D, AvgPooling):
    """Gives the mean of each window of steps, like ``nn.AvgPool1d`` on (batch, steps, channels)."""

    MAPPING: ClassVar[str] = "avg_pooling1d"

    def over_padding(self) -> Padding | None:
        factors = self._divisor_corrections if self.divisor_override is None else None
        return Padding(self._output_lengths, factors=factors)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return pooling_onnx.as_sequence(graph, self, x, pooling_onnx.average)

    def _divisor_corrections(self, lengths: np.ndarray) -> np.ndarray:
        """Return, for each length, the factors that correct the means of a sequence's last windows.

        The layer divides by the number of cells that a window has in the padded batch. A window that reaches
        beyond a sequence's own end has fewer. The factors are ordered from the last window backwards.
        """
        padded, with_padding = self.windows_.rows, self.count_include_pad
        assumed = padded.cell_counts(with_padding)
        factors = np.ones((len(lengths), ceil_div(padded.after, padded.stride) + 1))
        for row, time in zip(factors, self._axes_of(lengths), strict=True):
            last = np.arange(time.count - 1, max(time.count - 1 - len(row), -1), -1)
            row[: len(last)] = assumed[last] / time.cells_from(padded.starts[last], with_padding).clip(1)
        return factors


class SizedPooling(Pooling):
    """The base of adaptive and global pooling, which take no settings for their windows."""

    _REASON = "its windows follow from the sizes of its input and output"
    kx = fixed(1, _REASON)
    ky = fixed(1, _REASON)
    sliding = fixed(None, _REASON)
    padding = fixed(0, _REASON)
    dilation = fixed(1, _REASON)
    ceil_mode = fixed(None, _REASON)
    count_include_pad = fixed(False, _REASON)
    divisor_override = fixed(None, _REASON)


class _Adaptive(SizedPooling):
    """The base of adaptive pooling, whose windows are chosen to give the output a fixed `size`.

    Of n cells, window i has those from ``floor(i * n / size)`` to below ``ceil((i + 1) * n / size)``.
    """

    size: tuple[int, ...] = setting(
        REQUIRED, "The size of the output as (height, width).", integers(2, least=1)
    )

    def windows_for(self, x: Value) -> Windows:
        batch, height, width, channels = x.image_shape(self)
        down, across = self.checked_setting("size")
        # Windows of one size have faster kernels, and an operator in ONNX.
        axis = AdaptiveAxis if height % down or width % across else Axis.side_by_side
        return Windows(batch, axis(height, down), axis(width, across), channels).verified(self)


class AdaptiveAvgPooling(_Adaptive, AvgPooling):
    """Averages images of any size down to a given size, like ``nn.AdaptiveAvgPool2d``."""

    MAPPING: ClassVar[str] = "adaptive_avg_pooling"


class AdaptiveMaxPooling(_Adaptive, MaxPooling):
    """Gives a fixed number of maxima for images of any size, like ``nn.AdaptiveMaxPool2d``."""

    MAPPING: ClassVar[str] = "adaptive_max_pooling"


class StochasticPooling(OffsetPooling):
    """In training, draws a cell of each window, with a probability in proportion to ``max(x, 0)``.

    If those are all 0, all cells are equally likely. Outside training it gives the expected value, and
    `input_offset` names the likeliest cell (Zeiler and Fergus, 2013).
    """

    MAPPING: ClassVar[str] = "stochastic_pooling"
    STATE = ("step",)
    TRAITS = inherited_traits(gradient_in_evaluation=False)
    IGNORES_NEGATIVES = True

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The number of training runs so far, which selects the random numbers.
        self.step = 0

    def allocate_arrays(self, shapes: Shapes) -> None:
        super().allocate_arrays(shapes)
        self._key_ = prng.stream_key(self.name, seed=self.run_seed)

    def run(self) -> None:
        super().run()
        if self.training:
            self.step += 1

    def numpy_run(self) -> None:
        images, output = self._images(), view_for_overwriting(self.output, self.output_shape)
        weights, totals = self._pick_cells(images)
        if self.training:
            output[...] = images.take(self.input_offset.mem)
        else:
            weighted = np.multiply(weights, images, out=np.zeros_like(images), where=weights != 0)
            output[...] = self._window_sums(weighted) / np.where(totals == 0, 1, totals)

    def ocl_init(self) -> None:
        self._pool_ = self._build_kernel("stochastic_pooling", over_input=False)

    def ocl_run(self) -> None:
        self._launch(self.output, totals=None)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return pooling_onnx.stochastic(graph, self, x)

    def _build_kernel(self, name: str, over_input: bool) -> Kernel:
        sources = ["stochastic_pooling"]
        return window_kernel(
            self, self.windows_, name, over_input=over_input, sources=sources, magnitude=self.BY_MAGNITUDE
        )

    def _launch(self, output: Array | None, totals: Array | None) -> None:
        draws = self._key_, np.uint64(self.step), np.uint64(self._first_draw())
        training = int(bool(self.training))
        self._pool_(self.input, output, totals, self.input_offset, *draws, training, self.windows_.batch)

    def _first_draw(self) -> int:
        """Return where this process's share of the minibatch starts in the step's random numbers."""
        return int(self.batch_offset) * self.input_offset.sample_size

    def _pick_cells(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Set `input_offset`, and return the weight of each cell and the total weight of each window.

        A cell's weight is ``max(x, 0)`` or ``abs(x)``, to which its chance of being drawn is proportional.
        """
        weights = np.abs(images) if self.BY_MAGNITUDE else np.maximum(images, 0)
        totals = self._window_sums(weights)
        tap_numbers = (
            self._draw_taps(weights, totals) if self.training else self._find_maxima(weights, totals.copy())
        )
        self._store_offsets(tap_numbers)
        return weights, totals

    def _draw_taps(self, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Return the number of a random tap for each window, drawn in proportion to `weights`.

        A random point is drawn between 0 and the window's total weight. The winner is the last tap whose
        predecessors' weights add up to no more than that point.
        """
        draws = prng.uniform(self._key_, self.step, self._first_draw(), totals.size).reshape(totals.shape)
        is_uniform = totals == 0  # Each cell of such a window gets the weight 1.
        points = draws * np.where(is_uniform, self.windows_.cell_counts().astype(totals.dtype), totals)
        tap_numbers, weight_so_far = self.windows_.first_taps(), np.zeros_like(totals)
        for number, windows, cells in self.windows_.taps:
            weight = weights[cells] + is_uniform[windows]
            is_reached = (weight > 0) & (weight_so_far[windows] <= points[windows]) | np.isnan(weight)
            np.maximum(
                tap_numbers[windows], is_reached * tap_numbers.dtype.type(number), out=tap_numbers[windows]
            )
            weight_so_far[windows] += weight
        return tap_numbers


class StochasticAbsPooling(StochasticPooling):
    """Stochastic pooling whose probabilities are in proportion to ``abs(x)``."""

    MAPPING = "stochastic_abs_pooling"
    BY_MAGNITUDE = True


class StochasticPoolingDepooling(StochasticPooling):
    """In training, keeps the cells that stochastic pooling draws where they are, and zeroes the others.

    Outside training, it multiplies each value by its probability of being drawn.
    """

    MAPPING = "stochastic_pool_depool"
    TRAITS = inherited_traits()

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self.windows_for(inputs[0])  # This raises if the windows do not fit.
        return inputs[0], {}

    def numpy_run(self) -> None:
        images, output = self._images(), view_for_overwriting(self.output, self.windows_.input_shape)
        weights, totals = self._pick_cells(images)
        output.fill(0)
        if self.training:
            output.put(self.input_offset.mem, images.take(self.input_offset.mem))
            return
        totals[totals == 0] = 1
        chances = np.zeros_like(images)
        for _, windows, cells in self.windows_.taps:  # Overlapping windows draw independently.
            chances[cells] += (1 - chances[cells]) * (weights[cells] / totals[windows])
        np.multiply(images, chances, out=output, where=chances != 0)

    def ocl_init(self) -> None:
        super().ocl_init()
        self._totals_ = self.allocate("_totals_", self.output_shape, self.input.dtype)
        self._weigh_ = self._build_kernel("weigh_by_chance", over_input=True)
        self._keep_ = self._build_kernel("keep_drawn", over_input=True)

    def ocl_run(self) -> None:
        self._launch(output=None, totals=self._totals_)
        if self.training:
            self._keep_(self.input, self.input_offset, self.output, self.windows_.batch)
        else:
            self._weigh_(self.input, self._totals_, self.output, self.windows_.batch)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return pooling_onnx.stochastic_depooled(graph, self, x)


class StochasticAbsPoolingDepooling(StochasticPoolingDepooling):
    """Stochastic pooling and depooling whose probabilities are in proportion to ``abs(x)``."""

    MAPPING = "stochastic_abs_pool_depool"
    BY_MAGNITUDE = True
