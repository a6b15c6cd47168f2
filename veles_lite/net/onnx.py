"""The types that a layer's ``to_onnx`` works with, and conversions between two layouts of images.

Units keep images channels-last (NHWC). ONNX's image operators need them channels-first (NCHW), which is
called planar here.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

#: The element types of ``onnx.TensorProto``, repeated here so that layers need not import onnx.
FLOAT, INT32, INT64, BOOL, FLOAT16, DOUBLE, BFLOAT16 = 1, 6, 7, 9, 10, 11, 16


class Port(NamedTuple):
    """A tensor of the graph. `shape` is that of a sample as units see it, whatever its layout there."""

    name: str
    shape: tuple[int, ...]
    #: Whether the tensor is channels-first, (batch, channels, height, width), as ONNX's image operators need.
    is_planar: bool = False
    #: For padded sequences, the name of the tensor of their lengths.
    lengths: str | None = None

    @property
    def image(self) -> tuple[int, int, int]:
        """The height, width and channels of a sample."""
        height, width, channels = (*self.shape, 1)[:3]
        return height, width, channels


class Builder(Protocol):
    """The graph that is being exported. `veles_lite.export.Graph` implements it."""

    #: For each tensor that has a channels-first copy already, the name of that copy.
    planar_names: dict[str, str]

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str: ...

    def node_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]: ...


def with_rounding(graph: Builder, name: str, input_precision: str) -> str:
    """Return the name of a float32 operand after the rounding that `input_precision` asks for, if any."""
    narrow = {"float16": FLOAT16, "bfloat16": BFLOAT16}.get(input_precision)
    return name if narrow is None else graph.node("Cast", graph.node("Cast", name, to=narrow), to=FLOAT)


def planar(graph: Builder, x: Port) -> str:
    """Return the name of `x` as (batch, channels, height, width), adding an operator if need be."""
    if x.is_planar:
        return x.name
    if x.name not in graph.planar_names:
        height, width, channels = x.image
        if channels == 1:  # In an ONNX Reshape, a size of 0 keeps the input's size.
            graph.planar_names[x.name] = graph.node("Reshape", x.name, [0, 1, height, width])
        else:
            graph.planar_names[x.name] = graph.node("Transpose", x.name, perm=[0, 3, 1, 2])
    return graph.planar_names[x.name]


def in_unit_layout(graph: Builder, x: Port, *shape: int) -> str:
    """Return the name of `x` in the units' layout, reshaped to samples of `shape` if that is given."""
    name, shape = x.name, shape or x.shape
    needs_reshape = shape != x.shape
    if x.is_planar:
        _, _, channels = x.image
        if channels > 1:
            name = graph.node("Transpose", name, perm=[0, 2, 3, 1])
        else:  # The values of a single channel are in the right order already.
            needs_reshape = True
    return graph.node("Reshape", name, [0, *shape]) if needs_reshape else name
