"""Readers of ONNX's LSTM and GRU, and the building of recurrent layers that PyTorch's importer shares."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.builder.frames import of_one_sample
from veles_lite.znicz.compute.recurrence import GRU_CELL, LSTM_CELL, Cell, Parameters, parameter_names

_DIRECTIONS = {"forward": {}, "reverse": {"reverse": True}, "bidirectional": {"bidirectional": True}}
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


def recurrence(
    cell: Cell,
    x: Tensor,
    directions: Sequence[Parameters],
    first: Sequence[Tensor | None],
    lengths: Tensor | None = None,
    direction: str = "forward",
) -> list[Tensor]:
    """Return the output for all steps, the last state and, for an LSTM, the last cell state.

    `x` is (batch, steps, channels), and each of the `first` states is (batch, directions * units). The layers
    of results that nothing uses are dropped later.
    """
    graph, units = x.graph, directions[0].recurrent_weights.shape[-1]
    if x.batch_axis not in (0, None) or (x.batch_axis is None and x.shape[0] > 1):
        raise Unsupported("that takes the batch for its steps: see batch_first, or the layout")
    states = [None if _is_zero(state) else state for state in first]
    while states and states[-1] is None:
        states.pop()
    zeros = graph.constant(np.zeros((1, len(directions) * units)))
    inputs = [x, *(of_one_sample(state or zeros) for state in states)]
    if lengths is not None and not _are_whole(lengths, x.shape[1]):
        inputs.append(of_one_sample(lengths))
    parameters = {
        name: array
        for place, own in enumerate(directions)
        for name, array in zip(parameter_names(place), own, strict=True)
    }

    def layer(returns: str) -> Tensor:
        has_bias = directions[0].bias is not None
        own = {"output_sample_shape": units, "returns": returns, "include_bias": has_bias}
        return graph.layer(
            cell.operator.lower(), *inputs, parameters=parameters, **own, **_DIRECTIONS[direction]
        )

    every = layer("all")
    if inputs[-1].ndim == 1:
        last = layer("last")
    else:  # The next layer of a stack needs all steps anyway.
        ends = [0] if direction == "reverse" else [x.shape[1] - 1, 0][: len(directions)]
        parts = (
            graph.node("Slice", every, [end, place * units], [end + 1, (place + 1) * units], [1, 2])
            for place, end in enumerate(ends)
        )
        last = graph.node("Concat", *(part.reshaped((x.shape[0], units)) for part in parts), axis=1)
    return [every, last, layer("cell")] if cell.states > 1 else [every, last]


def by_sample(state: Tensor, batch_axis: int) -> Tensor:
    """Return a state that has an axis of directions as (batch, directions * units)."""
    return state.moved(batch_axis, 0).reshaped((state.shape[batch_axis], -1))


def _are_whole(lengths: Tensor | None, steps: int) -> bool:
    return lengths is None or (lengths.is_constant and bool((known(lengths) == steps).all()))


def _is_zero(state: Tensor | None) -> bool:
    return state is None or (state.is_constant and not state.is_learned and not known(state).any())


def _read(
    cell: Cell,
    graph: Graph,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    *first: Tensor | None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Any = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    if direction not in _DIRECTIONS or x.ndim != 3 or recurrent.ndim != 3:
        raise Unsupported(f"in the direction {direction!r:.40}, of {x.shape} by {recurrent.shape}")
    count, units = 1 + (direction == "bidirectional"), recurrent.shape[-1]
    rows = cell.gates * units
    shapes = [(count, rows, x.shape[2]), (count, rows, hidden_size or units), (count, 2 * rows)]
    for given, shape in zip((weights, recurrent, biases), shapes, strict=True):
        if given is not None and given.shape != shape:
            raise Unsupported(f"with weights of the shape {given.shape} in place of {shape}")
    is_unrolled = cell is GRU_CELL and not linear_before_reset
    refusals = {
        "peepholes": any(not _is_zero(each) for each in first[cell.states :]),
        f"the activations {activations!s:.80}": activations
        and list(activations) != _ACTIVATIONS[cell.operator] * count,
        "input_forget": input_forget,
        "lengths, and linear_before_reset=0": is_unrolled and not _are_whole(lengths, x.shape[layout]),
    }
    for what, applies in refusals.items():
        if applies:
            raise Unsupported(f"with {what}")

    def gates(x: Tensor | None, place: int, kinds: int = 1) -> Tensor | None:
        picks = place * cell.gates + np.argsort(cell.onnx_order)
        return x and graph.part_of(x, count * kinds * cell.gates, picks.tolist()).reshaped((rows, -1))

    def of_direction(n: int) -> Parameters:
        both_biases = (gates(biases, 2 * n + side, 2) for side in (0, 1))
        return Parameters(gates(weights, n), gates(recurrent, n), *both_biases)

    states = [state and by_sample(state, 1 - layout) for state in first[: cell.states]]
    x = x.moved(1 - layout, 0)
    if is_unrolled:
        unrolled = UnrolledGRU(weights, recurrent, biases)
        every, *last = unrolled.outputs(x, states[0] if states else None, direction == "reverse")
    else:
        every, *last = recurrence(cell, x, [*map(of_direction, range(count))], states, lengths, direction)
    every, *last = (y.reshaped((*y.shape[:-1], count, units)) for y in (every, *last))
    return [every, *last] if layout else [every.moved(0, 2), *(y.moved(0, 1) for y in last)]


for _cell in (LSTM_CELL, GRU_CELL):
    reads(_cell.operator)(functools.partial(_read, _cell))


_MOST_STEPS = 1000
_UPDATE, _RESET, _CANDIDATE = range(3)


class UnrolledGRU(NamedTuple):
    """ONNX's default GRU, whose reset gate acts before the product, spelled out step by step.

    Our GRU layer has PyTorch's equations, so it cannot compute this one. The fields are the operator's
    inputs.
    """

    weights: Tensor
    recurrent: Tensor
    biases: Tensor | None

    def outputs(self, x: Tensor, first: Tensor | None, reverse: bool) -> list[Tensor]:
        """Return the output for all steps and the last state."""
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
