"""The convolution of sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.layer import Foreign, Padding, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import FilterGradient, FilterLayer
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.sequences import sequence_shape
from veles_lite.znicz.forward_base import whole_numbers

_COUNTS = ("n_kernels", "kx", "sliding", "dilation", "groups")


class Conv1D(FilterLayer):
    """Cross-correlation of (batch, steps, channels) with `n_kernels` filters of `kx` steps.

    `weights` is ``(n_kernels, kx * channels / groups)``. `padding` is (before, after), ``"same"``, or
    ``"causal"``, by which no output depends on a later step.
    """

    MAPPING = "conv1d"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        n_kernels: int | None = None,
        kx: int | None = None,
        sliding: int = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int = 1,
        groups: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.n_kernels, self.kx, self.groups = n_kernels, kx, groups
        self.sliding, self.padding, self.dilation = sliding, padding, dilation
        self.demand("n_kernels", "kx")

    def _measure(self, *inputs: Value) -> Geometry:
        return _geometry(self, inputs[0])

    def _output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0].channels_last((g.x.outputs, g.filters))

    def over_padding(self) -> Padding | None:
        time = self._geometry_.x
        if self.padding == "same":
            if len({time._replace(size=size).same().before for size in range(1, time.stride + 1)}) > 1:
                raise BadFormatError(
                    f"With a stride, the 'same' padding of {self} would shift with each sequence's length. "
                    f"Give numbers, such as {time.span // 2}, or 'causal'."
                )
            return Padding(lambda lengths: -(-lengths // time.stride))
        return Padding(lambda lengths: (time.before + lengths + time.after - time.span) // time.stride + 1)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        g, time = self._geometry_, self._geometry_.x
        lines = graph.node("Transpose", natural(graph, x, time.size, g.channels), perm=[0, 2, 1])
        lines, weights, bias = self._onnx_operands(graph, lines)
        window = {"strides": [time.stride], "dilations": [time.dilation], "pads": [time.before, time.after]}
        filters = weights.reshape(g.filters, time.taps, -1).transpose(0, 2, 1)
        y = graph.node("Conv", lines, filters, *bias, group=g.groups, **window)
        return self._activated(graph, self.output_port(graph.node("Transpose", y, perm=[0, 2, 1])))

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        return self.weights.mem, (self._geometry_.x.taps, -1)

    def in_pytorch(self, name: str) -> Foreign:
        if name != "weights":
            return super().in_pytorch(name)
        g = self._geometry_
        return Foreign("weight", (g.filters, g.group_channels, g.taps), lambda t: np.moveaxis(t, 1, -1))


class GDConv1D(FilterGradient):
    """Pairs with `Conv1D`."""

    MAPPING = "conv1d"
    TRAITS = inherited_traits()
    FORWARD_ATTRS = (*FilterGradient.FORWARD_ATTRS, *_COUNTS, "padding")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand(*_COUNTS, "padding")

    def _measure(self) -> Geometry:
        return _geometry(self, Value.of(self.input))


def _geometry(unit: Any, x: Value) -> Geometry:
    """That of images which are one line of pixels."""
    batch, steps, channels = sequence_shape(unit, x)
    filters, taps, stride, dilation, groups = (
        whole_numbers(unit, n, getattr(unit, n), 1, 1)[0] for n in _COUNTS
    )
    time = Axis(steps, taps, stride, dilation)
    by_word = {"same": time.same(), "valid": time, "causal": time._replace(before=time.span - 1)}
    if not isinstance(unit.padding, str):
        before, after = whole_numbers(unit, "padding", unit.padding, 2, 0)
        time = time._replace(before=before, after=after)
    elif unit.padding in by_word:
        time = by_word[unit.padding]
    else:
        raise BadFormatError(
            f"'padding' of {unit} is numbers, 'same', 'valid' or 'causal', not {unit.padding!r}."
        )
    if time.outputs < 1:
        raise BadFormatError(
            f"{unit} is too large for its input: the window spans {time.span} steps, "
            f"but the input has {steps}, and {time.padded} with its padding."
        )
    return Geometry(batch, channels, filters, x=time, groups=groups)
