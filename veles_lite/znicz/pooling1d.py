"""Pooling over the steps of sequences, as over the rows of images that are one cell wide."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net.layer import Padding, Settings, Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.pooling import PoolingBase, refuse_keywords
from veles_lite.znicz.compute.sequences import sequence_shape
from veles_lite.znicz.compute.windows import onnx
from veles_lite.znicz.compute.windows.windows import Axis, Windows
from veles_lite.znicz.forward_base import whole_numbers
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxPooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling, Pooling


class _OverTime(PoolingBase):
    """Windows of `kx` steps. `sliding` and `dilation` are numbers, and `padding` is (before, after)."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.windows_.batch, self.windows_.rows.count, self.windows_.channels

    def _normalise_geometry(self) -> tuple[Any, ...]:
        (kx,), (dilation,) = (whole_numbers(self, n, getattr(self, n), 1, 1) for n in ("kx", "dilation"))
        (sliding,) = (kx,) if self.sliding is None else whole_numbers(self, "sliding", self.sliding, 1, 1)
        return kx, 1, sliding, whole_numbers(self, "padding", self.padding, 2, 0), dilation

    def _lay_windows(self, images: Value) -> Windows:
        batch, steps, channels = sequence_shape(self, images)
        kx, _, sliding, (before, after), dilation = self._normalise_geometry()
        time = Axis(steps, kx, sliding, before, after, dilation, self._rounds_up((before, after)))
        if fault := time.fault():
            raise BadFormatError(
                f"{self} cannot pool {steps} steps: {fault}. The window is {kx}, the stride {sliding}, "
                f"the padding {before} and {after}, and the dilation {dilation}."
            )
        return Windows(batch, time, Axis(1, 1, 1, 0, 0, 1, False), channels)


class _ForwardOverTime(_OverTime, Pooling):
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, *, kx: Any = None, **kwargs: Any) -> None:
        refuse_keywords(self, kwargs, ["ky"], "its window is 'kx' steps")
        if kx is None:
            raise ConfigError(f"{type(self).__name__} needs the size of its window: 'kx'.")
        super().__init__(workflow, kx=kx, ky=1, **kwargs)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        windows = self._lay_windows(inputs[0])
        return inputs[0].channels_last((windows.rows.count, windows.channels)), {}

    def _time_for(self, lengths: np.ndarray) -> list[Axis]:
        return [dataclasses.replace(self.windows_.rows, size=length) for length in lengths.tolist()]

    def _counts(self, lengths: np.ndarray) -> np.ndarray:
        """A sequence that would be refused on its own has no windows."""
        return np.array([0 if time.fault() else time.count for time in self._time_for(lengths)])

    def attribute_settings(self) -> Settings:
        return {key: value for key, value in super().attribute_settings().items() if key != "ky"}


class MaxPooling1D(_ForwardOverTime, MaxPooling):
    """The largest value of each window of steps."""

    MAPPING: ClassVar[str] = "max_pooling1d"
    TRAITS = inherited_traits()

    def over_padding(self) -> Padding | None:
        return Padding(self._counts, -np.inf)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return onnx.as_sequence(graph, self, x, onnx.maximum)


class AvgPooling1D(_ForwardOverTime, AvgPooling):
    """The mean of each window of steps."""

    MAPPING: ClassVar[str] = "avg_pooling1d"
    TRAITS = inherited_traits()

    def over_padding(self) -> Padding | None:
        return Padding(self._counts, factors=self._corrections if self.divisor_override is None else None)

    def _corrections(self, lengths: np.ndarray) -> np.ndarray:
        """A window that reaches beyond a sequence's end has been divided by too many cells."""
        whole, with_padding = self.windows_.rows, bool(self.count_include_pad)
        assumed = whole.cell_counts(with_padding)
        factors = np.ones((len(lengths), -(-whole.after // whole.stride) + 1))
        for row, time in zip(factors, self._time_for(lengths), strict=True):
            last = np.arange(time.count - 1, max(time.count - 1 - len(row), -1), -1)
            row[: len(last)] = assumed[last] / time.cells_from(whole.starts[last], with_padding).clip(1)
        return factors

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return onnx.as_sequence(graph, self, x, onnx.average)


class GDMaxPooling1D(_OverTime, GDMaxPooling):
    MAPPING: ClassVar[tuple[str, ...]] = ("max_pooling1d",)
    TRAITS = inherited_traits()


class GDAvgPooling1D(_OverTime, GDAvgPooling):
    MAPPING: ClassVar[str] = "avg_pooling1d"
    TRAITS = inherited_traits()
