"""An ONNX graph under construction, and its values in either layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from veles_lite._support.extras import import_extra
from veles_lite.error import UserError

OPSET = 17


class ExportError(UserError):
    """A net has a part that ONNX cannot express."""


class Value(NamedTuple):
    """A batch in the graph. `shape` is that of a sample as units see it, whichever way it lies there."""

    name: str
    shape: tuple[int, ...]
    #: Whether it lies as (batch, channels, height, width), which ONNX's image operators need.
    is_planar: bool = False

    @property
    def image(self) -> tuple[int, int, int]:
        height, width, channels = (*self.shape, 1)[:3]
        return height, width, channels


class Graph:
    """What a unit's ``export_onnx`` adds its nodes to. Values go by their names."""

    def __init__(self) -> None:
        self._onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._relaid: dict[str, Value] = {}
        #: The name of the layer in hand, which its nodes carry.
        self._scope = ""

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator of ONNX's opset 17, and give the name of its output.

        An input is the name of a value, or else a constant: float32 if it is of floats, int64 if of integers.
        """
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = f"{self._scope}/{operator}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, names, [name], name, **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype({"f": np.float32, "b": bool}.get(array.dtype.kind, np.int64))
        name = f"{self._scope}/constant_{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name


def planar(graph: Graph, x: Value) -> str:
    """`x` as (batch, channels, height, width)."""
    if x.is_planar:
        return x.name
    if x.name not in graph._relaid:
        height, width, channels = x.image
        if channels == 1:
            name = graph.node("Reshape", x.name, [0, 1, height, width])
        else:
            name = graph.node("Transpose", x.name, perm=[0, 3, 1, 2])
        graph._relaid[x.name] = Value(name, x.shape, True)
    return graph._relaid[x.name].name


def natural(graph: Graph, x: Value, *shape: int) -> str:
    """`x` as units have it, and then with samples of `shape` if that is given."""
    name = x.name
    if x.is_planar and x.image[2] > 1:
        name = graph.node("Transpose", name, perm=[0, 2, 3, 1])
    has_shape = x.shape if not x.is_planar or x.image[2] > 1 else None
    return name if (shape or x.shape) == has_shape else graph.node("Reshape", name, [0, *(shape or x.shape)])
