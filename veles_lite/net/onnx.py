"""What a layer needs in order to write its ONNX form: a graph to add to, and its values in either layout."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

FLOAT, INT32, INT64, BOOL, FLOAT16, DOUBLE = 1, 6, 7, 9, 10, 11  # Of onnx.TensorProto.


class Port(NamedTuple):
    """A batch in the graph. `shape` is that of a sample as units see it, whichever way it lies there."""

    name: str
    shape: tuple[int, ...]
    #: Whether it lies as (batch, channels, height, width), which ONNX's image operators need.
    is_planar: bool = False
    #: For padded sequences, the name of their lengths.
    lengths: str | None = None

    @property
    def image(self) -> tuple[int, int, int]:
        height, width, channels = (*self.shape, 1)[:3]
        return height, width, channels


class Builder(Protocol):
    #: The planar twin of each value that has been given one.
    planar_names: dict[str, str]

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str: ...

    def node_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]: ...


def planar(graph: Builder, x: Port) -> str:
    """`x` as (batch, channels, height, width)."""
    if x.is_planar:
        return x.name
    if x.name not in graph.planar_names:
        height, width, channels = x.image
        if channels == 1:
            graph.planar_names[x.name] = graph.node("Reshape", x.name, [0, 1, height, width])
        else:
            graph.planar_names[x.name] = graph.node("Transpose", x.name, perm=[0, 3, 1, 2])
    return graph.planar_names[x.name]


def natural(graph: Builder, x: Port, *shape: int) -> str:
    """`x` as units have it, and then with samples of `shape` if that is given."""
    name = x.name
    if x.is_planar and x.image[2] > 1:
        name = graph.node("Transpose", name, perm=[0, 2, 3, 1])
    has_shape = x.shape if not x.is_planar or x.image[2] > 1 else None
    return name if (shape or x.shape) == has_shape else graph.node("Reshape", name, [0, *(shape or x.shape)])
