"""An ONNX graph under construction, and the operators that handle padded sequences in it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.engine.lengths import Lengths
from veles_lite.error import UserError
from veles_lite.net.layer import LAST_STEP
from veles_lite.net.onnx import INT64, Port, in_unit_layout
from veles_lite.support.extras import import_extra
from veles_lite.znicz.bases.padded import PaddedForward

OPSET = 17


class ExportError(UserError):
    """A net has a part that ONNX cannot express."""


class Graph:
    """The graph that a unit's ``export_onnx`` adds its nodes to. Values are referred to by their names."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
        self.nodes: list[Any] = []
        #: The arrays by name. They go into the model last, since protobuf copies whatever it is given.
        self.constants: dict[str, np.ndarray] = {}
        #: For each image that has been transposed to channels first, the name of the result.
        self.planar_names: dict[str, str] = {}
        #: The name of the layer that is being added. The names of its nodes start with it.
        self.scope = ""

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator of ONNX's opset 17, and return the name of its output.

        An input is the name of a value, or else a constant. Floats become float32, and integers int64.
        """
        return self.node_with_outputs(1, operator, *inputs, **attributes)[0]

    def node_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add an operator with `count` outputs, as `node` does, and return their names."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{self.scope}/{operator}_{len(self.nodes)}"
        results = [name, *(f"{name}:{index}" for index in range(1, count))]
        self.nodes.append(self.onnx.helper.make_node(operator, names, results, name, **attributes))
        return results

    def constant(self, value: ArrayLike, float_type: DTypeLike = np.float32) -> str:
        """Add a constant and return its name. Floats get the type `float_type`."""
        array = np.asarray(value)
        array = array.astype({"f": float_type, "b": bool}.get(array.dtype.kind, np.int64))
        name = f"{self.scope}/constant_{len(self.constants)}"
        self.constants[name] = array
        return name


class PaddedPorts:
    """Does in ONNX what `PaddedForward` does around each layer of a net for padded sequences.

    The model's input is padded with NaN. The port `input` has zeros there instead, as the layers expect.
    """

    def __init__(self, graph: Graph, given: Port) -> None:
        self._graph, node = graph, graph.node
        # A sequence's length is the number of steps whose first channel is not NaN.
        first_channel = node("Gather", in_unit_layout(graph, given, given.shape[0], -1), 0, axis=2)
        is_real_step = node("Cast", node("Not", node("IsNaN", first_channel)), to=INT64)
        self._counts = node("ReduceSum", is_real_step, [1], keepdims=0)
        self.input = self._fill_padding(given._replace(lengths=self._counts), 0)

    def add_padded(
        self, wrapper: PaddedForward, operands: list[Port], add_layer: Callable[[list[Port]], Port]
    ) -> Port:
        """Add a layer by `add_layer`, with the padding that it needs before it and zero padding after it."""
        fill = wrapper.rule.fill
        y = add_layer([self._fill_padding(x, fill) if x.lengths and fill != 0 else x for x in operands])
        name = in_unit_layout(self._graph, y)
        y = Port(name, y.shape, lengths=self._look_up_lengths(wrapper.lengths) if wrapper.lengths else None)
        if wrapper.factors is not None:
            y = self._scale_last_steps(y, wrapper.factors)
        return self._fill_padding(y, 0) if y.lengths else y

    def _look_up_lengths(self, lengths: Lengths) -> str:
        """Return a layer's lengths, which its table gives for the lengths of the input."""
        return self._graph.node("Gather", lengths.table.mem, self._counts)

    def _distance_from_end(self, x: Port) -> str:
        """Return each step's distance from its sequence's last step. It is negative in the padding."""
        return self._graph.node(
            "Sub", self._graph.node("Unsqueeze", x.lengths, [1]), np.arange(1, x.shape[0] + 1)
        )

    def _along_steps(self, values: str, x: Port) -> str:
        """Reshape `values` of the shape (batch, steps) so that they broadcast against `x`."""
        shape = [0, -1, *[1] * (len(x.shape) - 1)] if x.shape else [0]  # A 0 keeps the batch size.
        return self._graph.node("Reshape", values, shape)

    def _fill_padding(self, x: Port, fill: Any) -> Port:
        """Return `x` with `fill` in its padding."""
        node, steps = self._graph.node, np.arange(x.shape[0])
        if fill is LAST_STEP:
            indices = node("Min", node("Sub", node("Unsqueeze", x.lengths, [1]), 1), steps)
            indices = node("Expand", self._along_steps(indices, x), [1, *x.shape])
            return x._replace(name=node("GatherElements", x.name, indices, axis=1))
        is_padding = self._along_steps(node("Less", self._distance_from_end(x), 0), x)
        return x._replace(name=node("Where", is_padding, float(fill), x.name))

    def _scale_last_steps(self, y: Port, factors: np.ndarray) -> Port:
        """Multiply the last steps of each sequence by the `factors` for its length."""
        node, last = self._graph.node, factors.shape[1]
        # An added column of ones serves all the steps before those.
        rows = node("Gather", np.pad(factors, ((0, 0), (0, 1)), constant_values=1), self._counts)
        if y.lengths:
            columns = node("Clip", self._distance_from_end(y), 0, last)
        else:  # An output without steps takes the first column.
            columns = node("Mul", node("Unsqueeze", self._counts, [1]), 0)
        scales = self._along_steps(node("GatherElements", rows, columns, axis=1), y)
        return y._replace(name=node("Mul", y.name, scales))
