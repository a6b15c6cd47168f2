"""Normalisations of single samples, which differ in which of a sample's values share their statistics.

They are layer normalisation (Ba et al., 2016), RMS normalisation (Zhang and Sennrich, 2019), instance
normalisation (Ulyanov et al., 2016) and group normalisation (Wu and He, 2018).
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
from veles_lite.net.onnx import Builder, Port, natural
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

#: Sums over rows are taken in parts. Layer normalisation on a GPU needs many parts to keep it busy.
_MOST_GPU_PART_ROWS = 16
#: Group normalisation does not cut the pixels into parts smaller than this.
_LEAST_PART_ROWS = 16


class LayerNorm(SampleNorm):
    """Layer normalisation over the last axes, like ``torch.nn.LayerNorm``.

    `weights` and `bias` have the shape of those axes.
    """

    MAPPING = "layer_norm"
    TRAITS = inherited_traits()

    axis: int = setting(-1, "The first of the axes that are normalised together.", integer())

    def grouping_for(self, x: Value) -> Grouping:
        last = x.shape[x.sample_axis(self, self.axis) :]
        return Grouping(x.sample_shape, tuple(range(-len(last), 0)), last)

    def ocl_init(self) -> None:
        program, rows = _layer_norm_program(self)
        self.allocate("statistics", (rows, 2), self.input.dtype)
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
        operands = natural(graph, x), scale, *([self.bias.mem] if self.bias else [])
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

    parts_: Array

    def ocl_init(self) -> None:
        self._require_findings(self.forward_unit.statistics)
        program, rows = _layer_norm_program(self)
        # Equally long sums within and across parts keep both the rounding error and the serial work least.
        part_rows = min(math.isqrt(rows), _MOST_GPU_PART_ROWS if self.device.profile == "gpu" else rows)
        parts, length = ceil_div(rows, part_rows), self.input.size // rows
        self._sample_rows = rows // len(self.input)
        self._propagate_ = program.kernel("row_gradients", parts).bind_last(part_rows, rows)
        if self._has_gradients:
            self.allocate("parts_", (parts, 2, length), self.input.dtype)
            self._merge_ = self._merging_kernel(length, parts, program.width)

    def ocl_run(self) -> None:
        operands = self.input, self.forward_unit.statistics, self.weights or None, self.err_output
        err_input = self.err_input if self.need_err_input else None
        parts = self.parts_ if self._has_gradients else None
        self._propagate_(*operands, err_input, parts, self.current_batch_size * self._sample_rows)
        if parts is not None:
            self._merge_(parts, self.gradient_weights or None, self.gradient_bias or None, len(parts))

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.input.nbytes + self.err_input.nbytes


class InstanceNorm(SampleNorm):
    """Normalises each channel of each sample, like ``torch.nn.InstanceNorm2d`` with ``affine=True``.

    `weights` and `bias` have a value for each channel.
    """

    MAPPING = "instance_norm"
    TRAITS = inherited_traits()

    parts_: Array

    def grouping_for(self, x: Value) -> Grouping:
        if math.prod(x.sample_shape) == x.channels:
            raise BadFormatError(f"{self} needs several pixels or steps in each channel, and has {x}.")
        return _channel_groups(x, x.channels)

    def ocl_init(self) -> None:
        self._measure_, self._merge_channels_, self._merge_groups_, self._normalise_ = _group_norm_kernels(
            self, "sample_part_moments", "channel_moments", "group_moments", "normalise_groups"
        )
        self.allocate("statistics", (len(self.input), *self.parts_.shape[-2:]), self.input.dtype)

    def ocl_run(self) -> None:
        self._measure_channels()
        self._merge_groups_(self.statistics, self.epsilon)
        self._write_output()

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.input.nbytes

    def _measure_channels(self) -> None:
        """Put the mean and the variance of each channel of each sample into `statistics`."""
        self._measure_(self.input, self.parts_)
        self._merge_channels_(self.parts_, self.statistics)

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

    parts_: Array
    sums_: Array
    slopes_: Array

    def ocl_init(self) -> None:
        self._require_findings(self.forward_unit.statistics)
        self._sum_parts_, self._merge_channels_, self._fit_, self._propagate_ = _group_norm_kernels(
            self, "sample_part_gradients", "channel_gradients", "group_slopes", "group_input_gradient"
        )
        samples, _, _, channels = self.parts_.shape
        for name in ("sums_", "slopes_"):
            self.allocate(name, (samples, 2, channels), self.input.dtype)
        self._merge_ = self._merging_kernel(channels, samples, self.device.lanes(self.input.dtype, channels))

    def ocl_run(self) -> None:
        statistics, weights = self.forward_unit.statistics, self.weights or None
        self._sum_parts_(self.input, statistics, self.err_output, self.parts_)
        self._merge_channels_(self.parts_, self.sums_)
        if self._has_gradients:
            gradients = self.gradient_weights or None, self.gradient_bias or None
            self._merge_(self.sums_, *gradients, self.current_batch_size)
        if self.need_err_input:
            self._fit_(self.sums_, weights, self.slopes_, int(self.forward_unit.is_measured))
            self._propagate_(self.input, statistics, weights, self.err_output, self.slopes_, self.err_input)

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
        self.is_measured = bool(self.training) and not self.frozen
        if self.is_measured:
            x = self.input.mem.reshape(len(self.input), -1, self.running_mean.size)[: self.current_batch_size]
            self._update_running(x.mean(1, np.float64), x.var(1, np.float64))
        self.recompute()

    def ocl_init(self) -> None:
        super().ocl_init()
        channels = self.running_mean.size
        self._update_running_ = self.get_kernel("track_moments").spread(channels, len(self.input))
        self._load_running_ = self.get_kernel("recall_sample_moments").spread(len(self.input) * channels)

    def ocl_run(self) -> None:
        self.is_measured = bool(self.training) and not self.frozen
        running, samples = (self.running_mean, self.running_var), self.current_batch_size
        if not self.is_measured:
            self._load_running_(*running, self.statistics)
        else:
            self._measure_channels()
            if self.peers.size > 1:
                self._update_running(*np.moveaxis(self.statistics.mem[:samples].astype(np.float64), 1, 0))
            elif samples:
                self._update_running_(self.statistics, *running, self.momentum, samples)
        self._merge_groups_(self.statistics, self.epsilon)
        self._write_output()

    def recompute(self) -> None:
        """Write the output as the last run did, without updating the running statistics again."""
        if self.device.backend == "ocl":
            self._write_output()
        elif self.is_measured:
            super().numpy_run()
        else:
            scale, shift = self._scale_and_shift(self.get_state())
            x = self.grouping.by_parameter(self.input.mem)
            self.output.assign((x * scale + shift).reshape(self.output.shape))

    def as_scaling(self, node: Node) -> Scaling | None:
        return Scaling(*self._scale_and_shift(node.state), Activation().settings) if node.state else None

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        scale, shift = self._scale_and_shift(self.get_state())
        return self.output_port(graph.node("Add", graph.node("Mul", natural(graph, x), scale), shift))

    def _update_running(self, means: np.ndarray, variances: np.ndarray) -> None:
        """Update the running statistics on the host, from those of each sample in all processes."""
        own = len(means), means.sum(0), variances.sum(0)
        count, *sums = map(sum, zip(*self.peers.gather(own) if self.peers.size > 1 else [own], strict=True))
        if count:
            pixels = self.grouping.shape[0]
            mean, unbiased = sums[0] / count, sums[1] / count * pixels / (pixels - 1)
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

    def _standardised(self) -> tuple[np.ndarray, np.ndarray]:
        layer = self.forward_unit
        if layer.is_measured:
            return super()._standardised()
        inverse = 1 / np.sqrt(layer.running_var.mem.astype(np.float64) + layer.epsilon)[:, None]
        x = self.input.mem.reshape(-1, *self.grouping.shape)
        return (x - layer.running_mean.mem[:, None]) * inverse, inverse


def _layer_norm_program(unit: LayerNorm | GDLayerNorm) -> tuple[LineProgram, int]:
    """Build ``layer_norm.cl``, and return it with the number of rows that are normalised."""
    length = math.prod(unit.grouping.parameter_shape)
    rows = Lines(unit.input.size // length, length, 1)
    return LineProgram(unit, "layer_norm", rows, {}, CENTRES=unit.grouping.centres), rows.outer


def _channel_groups(x: Value, groups: int) -> Grouping:
    """Return samples as (pixels, groups, channels of a group), with statistics for each group."""
    pixels = math.prod(x.sample_shape) // x.channels
    return Grouping((pixels, groups, x.channels // groups), (-3, -1), (x.channels,))


def _group_norm_kernels(
    unit: InstanceNorm | GDGroupNorm, over_parts: str, over_channels: str, over_groups: str, over_pixels: str
) -> list[Kernel]:
    """Build ``group_norm.cl``, allocate the unit's `parts_`, and return the named kernels, sized."""
    samples, (pixels, groups, group), dtype = len(unit.input), unit.grouping.shape, unit.input.dtype
    channels, part_rows = groups * group, max(_LEAST_PART_ROWS, math.isqrt(pixels))
    parts = ceil_div(pixels, part_rows)
    unit.allocate("parts_", (samples, parts, 2, channels), dtype)
    sizes = {
        "SAMPLES": samples,
        "PIXELS": pixels,
        "CHANNELS": channels,
        "GROUP": group,
        "PART_ROWS": part_rows,
    }
    unit.build_program({"WIDTH": unit.device.lanes(dtype, channels)}, sources=["group_norm"], sizes=sizes)
    return [
        spread_rows(unit.get_kernel(over_parts), samples * parts, channels, part_rows),
        spread_rows(unit.get_kernel(over_channels), samples, channels, parts),
        unit.get_kernel(over_groups).spread(samples * groups, group),
        spread_rows(unit.get_kernel(over_pixels), samples * pixels, channels),
    ]
