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
    initial: Sequence[Tensor | None],
    lengths: Tensor | None = None,
    direction: str = "forward",
) -> list[Tensor]:
    """Return the output for all steps, the last state and, for an LSTM, the last cell state.

    `x` is (batch, steps, channels), and each of the `initial` states is (batch, directions * units). The
    layers of results that nothing uses are dropped later.
    """
    graph, units = x.graph, directions[0].recurrent_weights.shape[-1]
    if x.batch_axis not in (0, None) or (x.batch_axis is None and x.shape[0] > 1):
        raise Unsupported("that takes the batch for its steps: see batch_first, or the layout")
    states = [None if _is_zero(state) else state for state in initial]
    while states and states[-1] is None:
        states.pop()
    zeros = graph.constant(np.zeros((1, len(directions) * units)))
    inputs = [x, *(of_one_sample(state or zeros) for state in states)]
    if lengths is not None and not _are_full_length(lengths, x.shape[1]):
        inputs.append(of_one_sample(lengths))
    parameters = {
        name: array
        for index, own in enumerate(directions)
        for name, array in zip(parameter_names(index), own, strict=True)
    }

    def layer(returns: str) -> Tensor:
        has_bias = directions[0].bias is not None
        own = {"output_sample_shape": units, "returns": returns, "include_bias": has_bias}
        return graph.layer(
            cell.operator.lower(), *inputs, parameters=parameters, **own, **_DIRECTIONS[direction]
        )

    all_steps = layer("all")
    has_lengths = inputs[-1].ndim == 1
    if has_lengths:  # Each sample ends at a step of its own, which only the layer can pick.
        last = layer("last")
    else:  # Slicing spares a second layer where all steps are needed too, as in a stack.
        ends = [0] if direction == "reverse" else [x.shape[1] - 1, 0][: len(directions)]
        parts = (
            graph.node("Slice", all_steps, [end, index * units], [end + 1, (index + 1) * units], [1, 2])
            for index, end in enumerate(ends)
        )
        last = graph.node("Concat", *(part.reshaped((x.shape[0], units)) for part in parts), axis=1)
    return [all_steps, last, layer("cell")] if cell.states > 1 else [all_steps, last]


def by_sample(state: Tensor, batch_axis: int) -> Tensor:
    """Return a state that has an axis of directions as (batch, directions * units)."""
    return state.moved(batch_axis, 0).reshaped((state.shape[batch_axis], -1))


def _are_full_length(lengths: Tensor | None, steps: int) -> bool:
    return lengths is None or (lengths.is_constant and bool((known(lengths) == steps).all()))


def _is_zero(state: Tensor | None) -> bool:
    return state is None or (state.is_fixed and not known(state).any())


def _read_recurrent(
    cell: Cell,
    graph: Graph,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    *initial: Tensor | None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Any = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    if direction not in _DIRECTIONS or x.ndim != 3 or recurrent.ndim != 3:
        raise Unsupported(f"in the direction {direction!r:.40}, of {x.shape} by {recurrent.shape}")
    count, units = 2 if direction == "bidirectional" else 1, recurrent.shape[-1]
    rows = cell.gates * units
    shapes = [(count, rows, x.shape[2]), (count, rows, hidden_size or units), (count, 2 * rows)]
    for given, shape in zip((weights, recurrent, biases), shapes, strict=True):
        if given is not None and given.shape != shape:
            raise Unsupported(f"with weights of the shape {given.shape} in place of {shape}")
    is_unrolled = cell is GRU_CELL and not linear_before_reset
    refusals = {
        "peepholes": any(not _is_zero(each) for each in initial[cell.states :]),
        f"the activations {activations!s:.80}": activations
        and list(activations) != _ACTIVATIONS[cell.operator] * count,
        "input_forget": input_forget,
        "lengths, and linear_before_reset=0": is_unrolled and not _are_full_length(lengths, x.shape[layout]),
    }
    for what, applies in refusals.items():
        if applies:
            raise Unsupported(f"with {what}")

    def gates(x: Tensor | None, index: int, kinds: int = 1) -> Tensor | None:
        """Return one set of gates from `x`, in the layer's order. `x` has `kinds` sets for each direction."""
        blocks = index * cell.gates + np.argsort(cell.onnx_order)
        return x and graph.part_of(x, count * kinds * cell.gates, blocks.tolist()).reshaped((rows, -1))

    def of_direction(n: int) -> Parameters:
        both_biases = (gates(biases, 2 * n + side, 2) for side in (0, 1))
        return Parameters(gates(weights, n), gates(recurrent, n), *both_biases)

    batch_axis = 1 - layout  # ONNX's default layout, 0, has the steps first.
    states = [state and by_sample(state, batch_axis) for state in initial[: cell.states]]
    x = x.moved(batch_axis, 0)
    if is_unrolled:
        unrolled = _UnrolledGRU(weights, recurrent, biases)
        all_steps, *last = unrolled.outputs(x, states[0] if states else None, direction == "reverse")
    else:
        all_steps, *last = recurrence(cell, x, [*map(of_direction, range(count))], states, lengths, direction)
    all_steps, *last = (y.reshaped((*y.shape[:-1], count, units)) for y in (all_steps, *last))
    return [all_steps, *last] if layout else [all_steps.moved(0, 2), *(y.moved(0, 1) for y in last)]


for _cell in (LSTM_CELL, GRU_CELL):
    reads(_cell.operator)(functools.partial(_read_recurrent, _cell))


_MOST_STEPS = 1000
_UPDATE, _RESET, _CANDIDATE = range(3)


class _UnrolledGRU(NamedTuple):
    """ONNX's default GRU, whose reset gate acts before the product, spelled out step by step.

    The GRU layer has PyTorch's equations, so it cannot compute this. The fields are the operator's inputs.
    """

    weights: Tensor
    recurrent: Tensor
    biases: Tensor | None

    def outputs(self, x: Tensor, initial: Tensor | None, reverse: bool) -> list[Tensor]:
        """Return the output for all steps and the last state."""
        graph, (batch, steps, _), (count, _, units) = x.graph, x.shape, self.recurrent.shape
        if steps > _MOST_STEPS:
            raise Unsupported(f"with linear_before_reset=0 over more than {_MOST_STEPS:,} steps")
        initial = initial or graph.constant(np.zeros((batch, count * units), x.dtype))
        all_steps, last = [], []
        for index in range(count):
            state, states = graph.node("Slice", initial, [index * units], [(index + 1) * units], [1]), {}
            for step in range(steps)[:: -1 if reverse or index else 1]:
                state = self._step(graph.node("Gather", x, step, axis=1), state, index)
                states[step] = state.reshaped((batch, 1, units))
            all_steps.append(graph.node("Concat", *(states[step] for step in range(steps)), axis=1))
            last.append(state)
        return [graph.node("Concat", *parts, axis=-1) for parts in (all_steps, last)]

    def _step(self, x: Tensor, state: Tensor, index: int) -> Tensor:
        """Return the state after one step in the direction number `index`."""
        graph, (count, _, units) = x.graph, self.recurrent.shape

        def product(y: Tensor, side: int, gate: int) -> Tensor:
            """Apply a gate's weights and bias. `side` is 0 for those of the input, and 1 for the state's."""
            weights = graph.part_of((self.weights, self.recurrent)[side], 3 * count, [3 * index + gate])
            bias = self.biases and graph.part_of(self.biases, 6 * count, [6 * index + 3 * side + gate])
            return graph.node("Gemm", y, weights.reshaped((units, -1)), bias, transB=1)

        reset = graph.formula(
            "sigmoid(x0 + x1) * x2", product(x, 0, _RESET), product(state, 1, _RESET), state
        )
        return graph.formula(
            "x0 + sigmoid(-x1 - x2) * (tanh(x3 + x4) - x0)",
            *(state, product(x, 0, _UPDATE), product(state, 1, _UPDATE)),
            *(product(x, 0, _CANDIDATE), product(reset, 1, _CANDIDATE)),
        )
