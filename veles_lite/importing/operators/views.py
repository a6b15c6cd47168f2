"""Readers of the operators that only reshape or transpose, and so usually add no layer."""

from __future__ import annotations

import math
from typing import Any

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known, reads


@reads("Identity")
def _read_identity(graph: Graph, x: Tensor) -> Tensor:
    return x


@reads("Transpose")
def _read_transpose(graph: Graph, x: Tensor, *, perm: Any = None) -> Tensor:
    return x.transposed(range(x.ndim)[::-1] if perm is None else perm)


@reads("Reshape")
def _read_reshape(graph: Graph, x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    sizes = known(shape, "a shape").tolist()
    return x.reshaped([size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@reads("Flatten")
def _read_flatten(graph: Graph, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshaped((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@reads("Squeeze")
def _read_squeeze(graph: Graph, x: Tensor, axes: Any = None) -> Tensor:
    of_size_one = [axis for axis, size in enumerate(x.shape) if size == 1]
    removed = of_size_one if axes is None else list(map(x.axis, known(axes, "axes").ravel()))
    if set(removed) - set(of_size_one):
        raise Unsupported(f"of the axes {removed} of {x.shape}")
    return x.reshaped([size for axis, size in enumerate(x.shape) if axis not in removed])


@reads("Unsqueeze")
def _read_unsqueeze(graph: Graph, x: Tensor, axes: Any) -> Tensor:
    new_axes, view_axes = known(axes, "axes").ravel(), list(x.view.axes)
    for axis in sorted(map(x.with_rank(x.ndim + len(new_axes)).axis, new_axes)):
        view_axes.insert(axis, ())
    return x.with_view(x.view._replace(axes=tuple(view_axes)))


@reads("DepthToSpace")
def _read_depth_to_space(graph: Graph, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, depth, height, width), side = x.shape, blocksize
    if _has_channels_outermost(mode):
        blocks = x.reshaped((batch, depth // side**2, side, side, height, width))
    else:
        blocks = x.reshaped((batch, side, side, depth // side**2, height, width)).moved(3, 1)
    return blocks.transposed((0, 1, 4, 2, 5, 3)).reshaped((batch, -1, height * side, width * side))


@reads("SpaceToDepth")
def _read_space_to_depth(graph: Graph, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, depth, height, width), side = x.shape, blocksize
    blocks = x.reshaped((batch, depth, height // side, side, width // side, side)).transposed(
        (0, 1, 3, 5, 2, 4)
    )
    blocks = blocks if _has_channels_outermost(mode) else blocks.moved(1, 3)
    return blocks.reshaped((batch, -1, height // side, width // side))


def _has_channels_outermost(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise Unsupported(f"with the mode {mode!r}")
    return mode == "CRD"
