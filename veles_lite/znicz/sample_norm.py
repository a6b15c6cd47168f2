"""Normalisations of single samples, which differ in which of a sample's values share their statistics.

They are layer normalisation (Ba et al., 2016), RMS normalisation (Zhang and Sennrich, 2019), instance
normalisation (Ulyanov et al., 2016) and group normalisation (Wu and He, 2018).

``bases/sample_norm.py`` has their NumPy code. This file adds the kernels of ``layer_norm.cl`` and
``group_norm.cl``, which skip any Array that is passed as None. Long sums have two stages: work-items
write partial sums, and a second kernel adds those in a fixed order, so that results are repeatable.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import STEPWISE, Padding, Scaling, Shapes, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import REQUIRED, boolean, integer, number, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.sample_norm import GDSampleNorm, Grouping, SampleNorm
from veles_lite.znicz.compute.lines import LineProgram, Lines
from veles_lite.znicz.compute.rows import spread_rows

__all__ = [
    "GDGroupNorm",
    "GDLayerNorm",
    "GDTrackedInstanceNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "TrackedInstanceNorm",
]

#: On a GPU, a partial sum of layer normalisation covers at most this many rows, so that there are enough sums
#: to keep the device busy.
_MAX_GPU_ROWS_PER_PART = 16
#: A partial sum of group normalisation covers at least this many pixels, if the sample has as many.
_MIN_PIXELS_PER_PART = 16


class LayerNorm(SampleNorm):
    """Layer normalisation over the last axes, like ``torch.nn.LayerNorm``.

    `weights` and `bias` have the shape of those axes.
    """

    MAPPING = "layer_norm"
    TRAITS = inherited_traits()  # A class that defines its own run has to repeat that its base's traits hold.

    axis: int = setting(-1, "The first of the axes that are normalised together.", integer())

    def grouping_for(self, x: Value) -> Grouping:
        normalised_shape = x.shape[x.sample_axis(self, self.axis) :]
        axes = tuple(range(-len(normalised_shape), 0))
        return Grouping(x.sample_shape, axes, parameter_shape=normalised_shape)

    def ocl_init(self) -> None:
        program, rows = _layer_norm_program(self)
        self.allocate("statistics", (rows, 2), self.input.dtype)  # A mean and 1 / deviation for each row.
        self._normalise_ = program.kernel("normalise_rows").bind_last(rows)

    def ocl_run(self) -> None:
        parameters = self.weights or None, self.bias or None
        self._normalise_(self.input, *parameters, self.output, self.statistics, self.epsilon)

    def over_padding(self) -> Padding | None:
        normalises_over_steps = self.axis % self.input.ndim == 1
        return None if normalises_over_steps else STEPWISE

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        if not self.grouping.centres:  # The exported operator set has no RMS normalisation.
            return super().to_onnx(graph, x)
        scale = self.weights.mem if self.weights else np.ones(self.grouping.parameter_shape)
        operands = [in_unit_layout(graph, x), scale]
        if self.bias:
            operands.append(self.bias.mem)
        return self.output_port(
            graph.node("LayerNormalization", *operands, axis=self.axis, epsilon=self.epsilon)
        )


class RMSNorm(LayerNorm):
    """RMS normalisation, like ``torch.nn.RMSNorm``: a `LayerNorm` that does not subtract the mean."""

    MAPPING = "rms_norm"

    include_bias = False

    def grouping_for(self, x: Value) -> Grouping:
        return super().grouping_for(x)._replace(centres=False)


class GDLayerNorm(GDSampleNorm):
    """The gradient unit of `LayerNorm` and `RMSNorm`."""

    MAPPING = ("layer_norm", "rms_norm")
    TRAITS = inherited_traits()

    #: The partial gradients of the bias and of the weights, as (parts, 2, values in a row).
    parts_: Array

    def ocl_init(self) -> None:
        self._require_saved(self.forward_unit.statistics)
        program, rows = _layer_norm_program(self)
        # With sqrt(rows) rows in each part, both stages of the sum are short, and so round little.
        rows_per_part = math.isqrt(rows)
        if self.device.profile == "gpu":
            rows_per_part = min(rows_per_part, _MAX_GPU_ROWS_PER_PART)
        part_count, row_length = ceil_div(rows, rows_per_part), self.input.size // rows
        self._rows_per_sample = rows // len(self.input)
        self._row_gradients_ = program.kernel("row_gradients", part_count).bind_last(rows_per_part, rows)
        if self._has_gradients:
            self.allocate("parts_", (part_count, 2, row_length), self.input.dtype)
            self._sum_parts_ = self._parameter_gradient_kernel(row_length, part_count, program.width)

    def ocl_run(self) -> None:
        operands = self.input, self.forward_unit.statistics, self.weights or None, self.err_output
        err_input = self.err_input if self.need_err_input else None
        parts = self.parts_ if self._has_gradients else None
        # The spare rows of a short batch must not count for the parameters' gradients.
        valid_rows = self.current_batch_size * self._rows_per_sample
        self._row_gradients_(*operands, err_input, parts, valid_rows)
        if parts is not None:
            self._sum_parts_(parts, self.gradient_weights or None, self.gradient_bias or None, len(parts))

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.input.nbytes + self.err_input.nbytes


class InstanceNorm(SampleNorm):
    """Normalises each channel of each sample, like ``torch.nn.InstanceNorm2d`` with ``affine=True``.

    `weights` and `bias` have a value for each channel.
    """

    MAPPING = "instance_norm"
    TRAITS = inherited_traits()

    #: The moments of each channel over each part of a sample's pixels, as (samples, parts, 2, channels).
    parts_: Array

    def grouping_for(self, x: Value) -> Grouping:
        if math.prod(x.sample_shape) == x.channels:
            raise BadFormatError(f"{self} needs several pixels or steps in each channel, and has {x}.")
        return _channel_groups(x, x.channels)

    def ocl_init(self) -> None:
        program = _GroupNormProgram(self)
        self._part_moments_ = program.for_each_part("sample_part_moments")
        self._channel_moments_ = program.for_each_channel("channel_moments")
        self._group_moments_ = program.for_each_group("group_moments")
        self._normalise_ = program.for_each_pixel("normalise_groups")
        self.allocate("statistics", (program.samples, 2, program.channels), self.input.dtype)

    def ocl_run(self) -> None:
        self._compute_channel_moments()
        # This replaces each channel's mean and variance by its group's mean and 1 / deviation.
        self._group_moments_(self.statistics, self.epsilon)
        self._write_output()

    def work(self) -> tuple[int, int]:
        # The input is read for its statistics, and again to write the output.
        return 0, 3 * self.input.nbytes

    def _compute_channel_moments(self) -> None:
        """Put the mean and the variance of each channel of each sample into `statistics`."""
        self._part_moments_(self.input, self.parts_)
        self._channel_moments_(self.parts_, self.statistics)

    def _write_output(self) -> None:
        self._normalise_(self.input, self.statistics, self.weights or None, self.bias or None, self.output)


class GroupNorm(InstanceNorm):
    """Normalises each group of channels of each sample, like ``torch.nn.GroupNorm``.

    `weights` and `bias` have a value for each channel.
    """

    MAPPING = "group_norm"

    groups: int = setting(REQUIRED, "The number of groups, which must divide the channels.", integer(1))

    def grouping_for(self, x: Value) -> Grouping:
        if x.channels % self.groups:
            raise BadFormatError(f"{self} cannot split {x.channels} channels into {self.groups} groups.")
        return _channel_groups(x, self.groups)


class GDGroupNorm(GDSampleNorm):
    """The gradient unit of `GroupNorm` and `InstanceNorm`."""

    MAPPING: ClassVar[str | Collection[str]] = ("group_norm", "instance_norm")
    TRAITS = inherited_traits()

    #: The gradients of the bias and of the weights from each part of each sample's pixels.
    parts_: Array
    #: The same gradients from each whole sample, as (samples, 2, channels).
    sums_: Array
    #: The part of `err_input` that comes through a group's mean and variance, as an offset and a slope.
    slopes_: Array

    def ocl_init(self) -> None:
        self._require_saved(self.forward_unit.statistics)
        program = _GroupNormProgram(self)
        self._part_gradients_ = program.for_each_part("sample_part_gradients")
        self._sum_parts_ = program.for_each_channel("channel_gradients")
        self._group_slopes_ = program.for_each_group("group_slopes")
        self._input_gradient_ = program.for_each_pixel("group_input_gradient")
        self._sum_samples_ = self._parameter_gradient_kernel(program.channels, program.samples, program.width)
        for name in ("sums_", "slopes_"):
            self.allocate(name, (program.samples, 2, program.channels), self.input.dtype)

    def ocl_run(self) -> None:
        layer, weights = self.forward_unit, self.weights or None
        self._part_gradients_(self.input, layer.statistics, self.err_output, self.parts_)
        self._sum_parts_(self.parts_, self.sums_)
        if self._has_gradients:
            gradients = self.gradient_weights or None, self.gradient_bias or None
            self._sum_samples_(self.sums_, *gradients, self.current_batch_size)
        if self.need_err_input:
            self._group_slopes_(self.sums_, weights, self.slopes_, int(layer.uses_input_statistics))
            self._input_gradient_(
                self.input, layer.statistics, weights, self.err_output, self.slopes_, self.err_input
            )

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.input.nbytes + 3 * self.err_input.nbytes


class TrackedInstanceNorm(InstanceNorm):
    """Instance normalisation with running statistics, like PyTorch's with ``track_running_stats=True``.

    In training it is an `InstanceNorm`, and `running_mean` and `running_var` follow the average of the
    samples' statistics. Outside training, and in a `frozen` layer, it normalises by those instead.
    """

    MAPPING = "tracked_instance_norm"
    STATE = ("running_mean", "running_var")
    TRAITS = inherited_traits()

    momentum: float = setting(
        0.1, "The weight of each minibatch in the running statistics.", number(0, 1), may_change=True
    )
    frozen: bool = setting(
        False, "Whether the layer uses its running statistics even in training.", boolean, may_change=True
    )

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.running_mean, self.running_var = Array(), Array()

    def allocate_arrays(self, shapes: Shapes) -> None:
        super().allocate_arrays(shapes)
        self.allocate_parameter("running_mean", self.grouping.parameter_shape, "constant", 0)
        self.allocate_parameter("running_var", self.grouping.parameter_shape, "constant", 1)

    def numpy_run(self) -> None:
        self.uses_input_statistics = bool(self.training) and not self.frozen
        if self.uses_input_statistics:
            x = self.input.mem.reshape(len(self.input), -1, self.running_mean.size)[: self.current_batch_size]
            self._update_running_on_host(x.mean(1, np.float64), x.var(1, np.float64))
        self.recompute()

    def ocl_init(self) -> None:
        super().ocl_init()
        channels = self.running_mean.size
        self._update_running_ = self.get_kernel("track_moments").spread(channels, len(self.input))
        self._load_running_ = self.get_kernel("recall_sample_moments").spread(len(self.input) * channels)

    def ocl_run(self) -> None:
        self.uses_input_statistics = bool(self.training) and not self.frozen
        running, samples = (self.running_mean, self.running_var), self.current_batch_size
        if not self.uses_input_statistics:
            self._load_running_(*running, self.statistics)
        else:
            self._compute_channel_moments()
            if self.peers.size > 1:  # The processes of a data-parallel run exchange statistics on the host.
                moments = self.statistics.mem[:samples].astype(np.float64)
                self._update_running_on_host(means=moments[:, 0], variances=moments[:, 1])
            elif samples:
                self._update_running_(self.statistics, *running, self.momentum, samples)
        self._group_moments_(self.statistics, self.epsilon)
        self._write_output()

    def recompute(self) -> None:
        """Write the output as the last run did, without updating the running statistics again."""
        if self.device.backend == "ocl":
            self._write_output()
        elif self.uses_input_statistics:
            super().numpy_run()
        else:
            scale, shift = self._scale_and_shift(self.get_state())
            x = self.grouping.align_with_parameters(self.input.mem)
            self.output.assign((x * scale + shift).reshape(self.output.shape))

    def as_scaling(self, node: Node) -> Scaling | None:
        return Scaling(*self._scale_and_shift(node.state), Activation().settings) if node.state else None

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        scale, shift = self._scale_and_shift(self.get_state())
        return self.output_port(graph.node("Add", graph.node("Mul", in_unit_layout(graph, x), scale), shift))

    def _update_running_on_host(self, means: np.ndarray, variances: np.ndarray) -> None:
        """Update the running statistics on the host, from those of each sample in all processes."""
        own = len(means), means.sum(0), variances.sum(0)
        of_all_processes = self.peers.gather(own) if self.peers.size > 1 else [own]
        count, sum_of_means, sum_of_variances = map(sum, zip(*of_all_processes, strict=True))
        if count:
            pixels = self.grouping.shape[0]
            mean, unbiased = sum_of_means / count, sum_of_variances / count * pixels / (pixels - 1)
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.assign(running.mem + self.momentum * (new - running.mem))

    def _scale_and_shift(self, state: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return what the layer multiplies each channel by outside training, and what it then adds."""
        scale = state.get("weights", 1) / np.sqrt(state["running_var"].astype(np.float64) + self.epsilon)
        return scale, state.get("bias", 0) - state["running_mean"] * scale


class GDTrackedInstanceNorm(GDGroupNorm):
    """The gradient unit of `TrackedInstanceNorm`. It follows whichever statistics the last run used."""

    MAPPING = "tracked_instance_norm"

    forward_unit: TrackedInstanceNorm

    def _standardise_input(self) -> tuple[np.ndarray, np.ndarray]:
        layer = self.forward_unit
        if layer.uses_input_statistics:
            return super()._standardise_input()
        inverse_std = 1 / np.sqrt(layer.running_var.mem.astype(np.float64) + layer.epsilon)[:, None]
        x = self.input.mem.reshape(-1, *self.grouping.shape)
        return (x - layer.running_mean.mem[:, None]) * inverse_std, inverse_std


def _layer_norm_program(unit: LayerNorm | GDLayerNorm) -> tuple[LineProgram, int]:
    """Build ``layer_norm.cl``, and return it with the number of rows. A row is normalised as a whole."""
    row_length = math.prod(unit.grouping.parameter_shape)
    rows = unit.input.size // row_length
    lines = Lines(outer=rows, length=row_length, inner=1)
    return LineProgram(unit, "layer_norm", lines, defines={}, CENTRES=unit.grouping.centres), rows


def _channel_groups(x: Value, groups: int) -> Grouping:
    """Return the grouping in which `groups` groups of neighbouring channels each share their statistics."""
    pixels, group_size = math.prod(x.sample_shape) // x.channels, x.channels // groups
    return Grouping(shape=(pixels, groups, group_size), axes=(-3, -1), parameter_shape=(x.channels,))


class _GroupNormProgram:
    """Builds ``group_norm.cl`` for a unit, and allocates the unit's `parts_`.

    Each method returns the kernel `name`, with the work size for the loop that the kernel runs.
    """

    def __init__(self, unit: InstanceNorm | GDGroupNorm) -> None:
        self._pixels, self._groups, self._group_size = unit.grouping.shape
        self.samples, self.channels = len(unit.input), self._groups * self._group_size
        #: The number of channels in a vector.
        self.width = unit.device.lanes(unit.input.dtype, self.channels)
        self._pixels_per_part = max(_MIN_PIXELS_PER_PART, math.isqrt(self._pixels))
        self._parts = ceil_div(self._pixels, self._pixels_per_part)
        unit.allocate("parts_", (self.samples, self._parts, 2, self.channels), unit.input.dtype)
        sizes = {
            "SAMPLES": self.samples,
            "PIXELS": self._pixels,
            "CHANNELS": self.channels,
            "GROUP": self._group_size,
            "PART_ROWS": self._pixels_per_part,
        }
        self._program = unit.build_program({"WIDTH": self.width}, sources=["group_norm"], sizes=sizes)

    def for_each_part(self, name: str) -> Kernel:
        rows = self.samples * self._parts
        return spread_rows(self._program.kernel(name), rows, self.channels, self._pixels_per_part)

    def for_each_channel(self, name: str) -> Kernel:
        return spread_rows(self._program.kernel(name), self.samples, self.channels, self._parts)

    def for_each_group(self, name: str) -> Kernel:
        return self._program.kernel(name).spread(self.samples * self._groups, self._group_size)

    def for_each_pixel(self, name: str) -> Kernel:
        return spread_rows(self._program.kernel(name), self.samples * self._pixels, self.channels)
