"""Softmax and log-softmax along any axis, and the softmax that ends a classifier."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import STEPWISE, Padding, Shapes, Traits, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import integer, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.lines import LineProgram, Lines
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["BackwardSoftmax", "ForwardLogSoftmax", "ForwardSoftmax", "GDLogits", "Probabilities", "Softmax"]

#: The type and the name of the layer that training appends to a net that ends in logits.
APPENDED = "_probabilities"
#: An exponential costs a CPU about as much as reading this many values. The work size allows for that.
_EXP_COST = 4


class ForwardSoftmax(Forward):
    """Computes ``exp(x) / sum(exp(x))`` along an axis, like ``nn.Softmax``, anywhere in a net.

    A value of ``-inf`` is masked out. To end a classifier, use the layer type ``softmax`` instead.
    """

    MAPPING = "activation_softmax"
    TRAITS = Traits(static=True, backward_reads=("output",))
    IS_LOGARITHM: ClassVar[bool] = False

    axis: int = setting(-1, "The axis along which the probabilities add up to 1.", integer())

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        inputs[0].sample_axis(self, self.axis)
        return inputs[0], {}

    @np.errstate(invalid="ignore")
    def numpy_run(self) -> None:
        shifted = self.input.mem - self.input.mem.max(self.axis, keepdims=True)
        powers = np.exp(shifted)
        if not self.IS_LOGARITHM:
            self.output.assign(powers / powers.sum(self.axis, np.float64, keepdims=True))
            return
        # The maximum's power is 1, and adding the other powers to it would round away the small loss of a
        # confident prediction. So that 1 is left out of the sum, and log1p puts it back.
        is_maximum = shifted == 0
        others = (powers - is_maximum).sum(self.axis, np.float64, keepdims=True)
        self.output.assign(shifted - np.log1p(others + (is_maximum.sum(self.axis, keepdims=True) - 1)))

    def ocl_init(self) -> None:
        self._softmax_ = _line_kernel(self, "softmax_lines")

    def ocl_run(self) -> None:
        self._softmax_(self.input, self.output)

    def over_padding(self) -> Padding | None:
        is_over_steps = self.axis % self.input.ndim == 1  # Then -inf in the padding masks it out.
        return STEPWISE._replace(fill=-np.inf) if is_over_steps else STEPWISE

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        operator = "LogSoftmax" if self.IS_LOGARITHM else "Softmax"
        return self.output_port(graph.node(operator, in_unit_layout(graph, x), axis=self.axis))


class ForwardLogSoftmax(ForwardSoftmax):
    """Computes ``x - log(sum(exp(x)))`` along an axis, like ``nn.LogSoftmax``."""

    MAPPING = "activation_log_softmax"
    IS_LOGARITHM = True


class BackwardSoftmax(GradientDescentBase):
    """The gradient unit of `ForwardSoftmax` and `ForwardLogSoftmax`. It needs only their output."""

    MAPPING = ("activation_softmax", "activation_log_softmax")
    TRAITS = Traits(static=True)

    axis: int
    IS_LOGARITHM: bool

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("output", "axis", "IS_LOGARITHM")

    def numpy_run(self) -> None:
        if not self.need_err_input:
            return
        y, gradient = self.output.mem, self.err_output.mem.reshape(self.output.shape)
        if self.IS_LOGARITHM:
            self.err_input.assign(gradient - np.exp(y) * gradient.sum(self.axis, np.float64, keepdims=True))
        else:
            self.err_input.assign(y * (gradient - (gradient * y).sum(self.axis, np.float64, keepdims=True)))

    def ocl_init(self) -> None:
        self._propagate_ = _line_kernel(self, "softmax_gradient")

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._propagate_(self.output, self.err_output, self.err_input)

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.err_input.nbytes


def _line_kernel(unit: ForwardSoftmax | BackwardSoftmax, name: str) -> Kernel:
    lines = Lines.along(unit.input.shape, unit.axis)
    program = LineProgram(unit, "axis_softmax", lines, {"LOGARITHM": unit.IS_LOGARITHM})
    return program.kernel(name).bind_last(lines.outer)


class Probabilities(Forward):
    """The base of a classifier's last layer.

    It gives the softmax of its `logits` as `output`, and the likeliest class as `max_idx`.
    """

    TRAITS = Traits(static=True, gives_probabilities=True)

    logits: Any

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.max_idx = Array(shallow_pickle=True)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.sources_["softmax"] = {}  # `build_program` compiles the files that are named here.

    def _allocate_max_idx(self) -> None:
        if self.output.sample_size < 2:
            raise BadFormatError(f"{self} needs at least 2 classes, and has {self.output.sample_size}.")
        self.allocate("max_idx", self.output.shape[:1], np.int32)

    def _numpy_softmax(self) -> None:
        logits = self.logits.matrix
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        self.output.assign((powers / powers.sum(axis=1, keepdims=True)).reshape(self.output.shape))
        self.max_idx.assign(logits.argmax(axis=1))

    def _build_softmax(self) -> None:
        rows, classes = len(self.output), self.output.sample_size
        self.build_program({"WIDTH": self.device.vector_width(self.output.dtype, classes)})
        work = _EXP_COST * classes if self.device.profile == "cpu" else classes
        self._softmax_ = self.get_kernel("softmax").in_groups(rows, work).bind_last(rows, classes)

    def _onnx_softmax(self, graph: Builder, logits: Port) -> Port:
        flat = (self.output.sample_size,)
        probabilities = Port(graph.node("Softmax", in_unit_layout(graph, logits, *flat), axis=1), flat)
        return self.output_port(in_unit_layout(graph, probabilities, *self.output.shape[1:]))


class Softmax(Probabilities):
    """The softmax that training appends to a net that ends in logits. It is not for layer lists."""

    MAPPING = APPENDED
    TRAITS = inherited_traits()

    @property
    def logits(self) -> Array:
        return self.input

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def allocate_arrays(self, shapes: Shapes) -> None:
        self._allocate_max_idx()

    def numpy_run(self) -> None:
        self._numpy_softmax()

    def ocl_init(self) -> None:
        self._build_softmax()

    def ocl_run(self) -> None:
        self._softmax_(self.input, self.output, self.max_idx)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self._onnx_softmax(graph, x)


class GDLogits(GradientDescentBase):
    """The gradient unit of `Softmax`. It has no work: the evaluator gives the gradient at the logits."""

    MAPPING = APPENDED
    TRAITS = Traits(static=True)
    err_input_names = ["err_output"]  # The layer before reads the evaluator's gradient directly.

    def numpy_run(self) -> None:
        pass

    ocl_init = ocl_run = numpy_run
