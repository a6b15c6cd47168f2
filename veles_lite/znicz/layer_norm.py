"""Layer normalisation (Ba et al., 2016), and that by the root mean square (Zhang and Sennrich, 2019)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.layer import STEPWISE, Padding, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.sample_norm import GDSampleNorm, Grouping, SampleNorm
from veles_lite.znicz.compute.lines import LineProgram, Lines, axis_setting, sample_axis

#: A GPU needs many parts to keep busy.
_MOST_GPU_PART_ROWS = 16


class LayerNorm(SampleNorm):
    """Standardises over the axes from `axis` on. `weights` and `bias` have their shape."""

    MAPPING = "layer_norm"
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, *, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.axis = axis_setting(self, "axis", axis)

    def ocl_init(self) -> None:
        program, rows = _program(self)
        self.allocate("_statistics", (rows, 2), self.input.dtype)
        self.normalise_ = program.kernel("normalise_rows").bind_last(rows)

    def ocl_run(self) -> None:
        parameters = self.weights or None, self.bias or None
        self.normalise_(self.input, *parameters, self.output, self._statistics, self.epsilon)

    def _grouping_of(self, value: Value) -> Grouping:
        last = value.shape[sample_axis(self, self.axis, value) :]
        return Grouping(value.sample_shape, tuple(range(-len(last), 0)), last)

    def over_padding(self) -> Padding | None:
        return None if self.axis % self.input.ndim == 1 else STEPWISE

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        scale = self.weights.mem if self.weights else np.ones(self._grouping.parameter_shape)
        operands = natural(graph, x), scale, *([self.bias.mem] if self.bias else [])
        return self.output_port(
            graph.node("LayerNormalization", *operands, axis=self.axis, epsilon=self.epsilon)
        )


class RMSNorm(LayerNorm):
    """The same about 0 instead of the mean, and by default without a bias."""

    MAPPING = "rms_norm"
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, *, include_bias: bool = False, **kwargs: Any) -> None:
        super().__init__(workflow, include_bias=include_bias, **kwargs)

    def _grouping_of(self, value: Value) -> Grouping:
        return super()._grouping_of(value)._replace(centres=False)

    to_onnx = SampleNorm.to_onnx


class GDLayerNorm(GDSampleNorm):
    """The gradients of either."""

    MAPPING = ("layer_norm", "rms_norm")
    TRAITS = inherited_traits()

    parts_: Array

    def ocl_init(self) -> None:
        self._require_findings(self._statistics)
        program, rows = _program(self)
        # Equally long sums within and across parts keep both the rounding error and the serial work least.
        part_rows = min(math.isqrt(rows), _MOST_GPU_PART_ROWS if self.device.profile == "gpu" else rows)
        parts, length = -(-rows // part_rows), self.input.size // rows
        self._rows_each = rows // len(self.input)
        self.propagate_ = program.kernel("row_gradients", parts).bind_last(part_rows, rows)
        if self._learns:
            self.allocate("parts_", (parts, 2, length), self.input.dtype)
            self.merge_ = self._merging_kernel(length, parts, program.width)

    def ocl_run(self) -> None:
        layer = self.input, self._statistics, self.weights or None, self.err_output
        results = self.err_input if self.need_err_input else None, self.parts_ if self._learns else None
        self.propagate_(*layer, *results, self.current_batch_size * self._rows_each)
        if self._learns:
            self.merge_(
                self.parts_, self.gradient_weights or None, self.gradient_bias or None, len(self.parts_)
            )

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.input.nbytes + self.err_input.nbytes


def _program(unit: LayerNorm | GDLayerNorm) -> tuple[LineProgram, int]:
    """The program, and the number of rows."""
    length = math.prod(unit._grouping.parameter_shape)
    rows = Lines(unit.input.size // length, length, 1)
    return LineProgram(unit, "layer_norm", rows, {}, CENTRES=unit._grouping.centres), rows.outer
