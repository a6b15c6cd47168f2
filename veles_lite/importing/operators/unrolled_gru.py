"""ONNX's default GRU, whose reset gate acts before the product. No layer has it: each step is spelled out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from veles_lite.importing.builder import Tensor, Unsupported

_MOST_STEPS = 1000
_UPDATE, _RESET, _CANDIDATE = range(3)


class UnrolledGRU(NamedTuple):
    """With the operator's own tensors."""

    weights: Tensor
    recurrent: Tensor
    biases: Tensor | None

    def outputs(self, x: Tensor, first: Tensor | None, reverse: bool) -> list[Tensor]:
        """What `reading.recurrence` gives."""
        graph, (batch, steps, _), (count, _, units) = x.graph, x.shape, self.recurrent.shape
        if steps > _MOST_STEPS:
            raise Unsupported(f"with linear_before_reset=0 over more than {_MOST_STEPS:,} steps")
        first = first or graph.constant(np.zeros((batch, count * units), x.dtype))
        every, last = [], []
        for place in range(count):
            state, states = graph.node("Slice", first, [place * units], [(place + 1) * units], [1]), {}
            for step in range(steps)[:: -1 if reverse or place else 1]:
                state = self._advanced(graph.node("Gather", x, step, axis=1), state, place)
                states[step] = state.reshaped((batch, 1, units))
            every.append(graph.node("Concat", *(states[step] for step in range(steps)), axis=1))
            last.append(state)
        return [graph.node("Concat", *parts, axis=-1) for parts in (every, last)]

    def _advanced(self, x: Tensor, state: Tensor, place: int) -> Tensor:
        graph, (count, _, units) = x.graph, self.recurrent.shape

        def product(y: Tensor, side: int, gate: int) -> Tensor:
            weights = graph.part_of((self.weights, self.recurrent)[side], 3 * count, [3 * place + gate])
            bias = self.biases and graph.part_of(self.biases, 6 * count, [6 * place + 3 * side + gate])
            return graph.node("Gemm", y, weights.reshaped((units, -1)), bias, transB=1)

        reset = graph.formula(
            "sigmoid(x0 + x1) * x2", product(x, 0, _RESET), product(state, 1, _RESET), state
        )
        return graph.formula(
            "x0 + sigmoid(-x1 - x2) * (tanh(x3 + x4) - x0)",
            *(state, product(x, 0, _UPDATE), product(state, 1, _UPDATE)),
            *(product(x, 0, _CANDIDATE), product(reset, 1, _CANDIDATE)),
        )
