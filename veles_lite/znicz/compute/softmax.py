"""From logits to probabilities: in the softmax layer, and after a net that ends in logits."""

from __future__ import annotations

from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import Shapes, Traits, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

#: The type, and the name, of the layer that training appends to such a net. It is not for layer lists.
APPENDED = "_probabilities"


class Probabilities(Forward):
    """Gives the softmax of `logits` as `output`, and the likeliest class as `max_idx`."""

    TRAITS = Traits(static=True, gives_probabilities=True)

    logits: Any

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.max_idx = Array(shallow_pickle=True)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.sources_["softmax"] = {}

    def _allocate_classes(self) -> None:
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
        self._softmax_ = (
            self.get_kernel("softmax")
            .in_groups(rows, 4 * classes if self.device.profile == "cpu" else classes)
            .bind_last(rows, classes)
        )

    def _onnx_softmax(self, graph: Builder, logits: Port) -> Port:
        flat = (self.output.sample_size,)
        probabilities = Port(graph.node("Softmax", natural(graph, logits, *flat), axis=1), flat)
        return self.output_port(natural(graph, probabilities, *self.output.shape[1:]))


@implementer(IOpenCLUnit, INumpyUnit)
class Softmax(Probabilities):
    MAPPING = APPENDED
    TRAITS = inherited_traits()

    @property
    def logits(self) -> Array:
        return self.input

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return inputs[0], {}

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        self._allocate_classes()
        return None

    def numpy_run(self) -> None:
        self._numpy_softmax()

    def ocl_init(self) -> None:
        self._build_softmax()

    def ocl_run(self) -> None:
        self._softmax_(self.input, self.output, self.max_idx)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self._onnx_softmax(graph, x)


@implementer(IOpenCLUnit, INumpyUnit)
class GDLogits(GradientDescentBase):
    """The softmax evaluator's errors are at the logits already, so the layer before reads them itself."""

    MAPPING = APPENDED
    TRAITS = Traits(static=True)
    err_input_names = ["err_output"]

    def numpy_run(self) -> None:
        pass

    ocl_init = ocl_run = numpy_run
