"""Readers of the operators that join several tensors."""

from __future__ import annotations

import numpy as np

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.operators.moves import is_fixed, require_holdable, resized_shape


@reads("Concat")
def _read_concat(graph: Graph, first: Tensor, *others: Tensor, axis: int = 1) -> Tensor:
    parts = [x for x in (first, *others) if x.size] or [first]
    axis = parts[0].axis(axis)
    if len({(x.ndim, *resized_shape(x, {axis: 0})) for x in parts}) > 1:
        raise Unsupported(f"of the shapes {' and '.join(dict.fromkeys(str(x.shape) for x in parts))}")
    if len(parts) == 1:
        return parts[0]
    if all(map(is_fixed, parts)):
        require_holdable([sum(x.size for x in parts)])
        return graph.constant(np.concatenate(list(map(known, parts)), axis))
    frame = Frame(*parts, along=[axis])
    return frame.restored(graph.layer("concat", *frame.inputs, axis=frame.axes[0]))
