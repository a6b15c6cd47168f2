"""An ONNX graph under construction."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.error import UserError
from veles_lite.support.extras import import_extra

OPSET = 17


class ExportError(UserError):
    """A net has a part that ONNX cannot express."""


class Graph:
    """What a unit's ``export_onnx`` adds its nodes to. Values go by their names."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.planar_names: dict[str, str] = {}
        self._planar = self.planar_names
        #: The name of the layer in hand, which its nodes carry.
        self.scope = ""

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator of ONNX's opset 17, and give the name of its output.

        An input is the name of a value, or else a constant: float32 if it is of floats, int64 if of integers.
        """
        return self.node_with_outputs(1, operator, *inputs, **attributes)[0]

    def node_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{self.scope}/{operator}_{len(self.nodes)}"
        results = [name, *(f"{name}:{place}" for place in range(1, count))]
        self.nodes.append(self.onnx.helper.make_node(operator, names, results, name, **attributes))
        return results

    _results = node_with_outputs

    def constant(self, value: Any, real: DTypeLike = np.float32) -> str:
        array = np.asarray(value)
        array = array.astype({"f": real, "b": bool}.get(array.dtype.kind, np.int64))
        name = f"{self.scope}/constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name
