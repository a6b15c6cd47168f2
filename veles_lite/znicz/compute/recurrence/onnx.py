"""A recurrent layer as ONNX's operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.net.onnx import INT32, Builder, Port, natural


def written(graph: Builder, layer: Any, inputs: Sequence[Port]) -> Port:
    walks, (x, *others) = layer._walks_, inputs
    cell, units, steps = walks[0].cell, walks[0].units, x.shape[0]

    def stacked(*names: str) -> np.ndarray:
        arrays = (getattr(walk.arrays_of(layer), name).mem for walk in walks for name in names)
        gates = np.stack([each.reshape(cell.gates, units, -1)[list(cell.onnx_order)] for each in arrays])
        return gates.reshape(len(walks), len(names) * cell.gates * units, -1)

    def batch_second(port: Port, *shape: int) -> str:
        return graph.node("Transpose", natural(graph, port, *shape), perm=[1, 0, 2])

    lengths = others.pop().name if layer._takes_lengths else x.lengths
    results = graph.node_with_outputs(
        1 + cell.states,
        cell.operator,
        batch_second(x, steps, layer.input.sample_size // steps),
        stacked("weights"),
        stacked("recurrent_weights"),
        stacked("bias", "recurrent_bias")[..., 0] if layer.bias else "",
        "" if lengths is None else graph.node("Cast", lengths, to=INT32),
        *(batch_second(state, len(walks), units) for state in others),
        hidden_size=units,
        direction="bidirectional" if layer.bidirectional else "reverse" if layer.reverse else "forward",
        **{"linear_before_reset": 1} if cell.operator == "GRU" else {},
    )
    y = results[("all", "last", "cell").index(layer.returns)]
    y = graph.node("Transpose", y, perm=[2, 0, 1, 3] if layer.returns == "all" else [1, 0, 2])
    return layer.output_port(graph.node("Reshape", y, [0, *layer.output.shape[1:]]))
