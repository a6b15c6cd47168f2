"""The operators that only see a tensor in another way."""

from __future__ import annotations

import math
from typing import Any

from veles_lite.znicz._building.graph import Graph
from veles_lite.znicz._building.operators import Unsupported, reads
from veles_lite.znicz._building.tensors import Tensor, known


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
    every = [axis for axis, size in enumerate(x.shape) if size == 1]
    gone = every if axes is None else list(map(x.axis, known(axes, "axes").ravel()))
    if set(gone) - set(every):
        raise Unsupported(f"of the axes {gone} of {x.shape}")
    return x.reshaped([size for axis, size in enumerate(x.shape) if axis not in gone])


@reads("Unsqueeze")
def _read_unsqueeze(graph: Graph, x: Tensor, axes: Any) -> Tensor:
    places, seen = known(axes, "axes").ravel(), list(x.view.axes)
    for axis in sorted(map(x.with_rank(x.ndim + len(places)).axis, places)):
        seen.insert(axis, ())
    return x.seen_as(x.view._replace(axes=tuple(seen)))
