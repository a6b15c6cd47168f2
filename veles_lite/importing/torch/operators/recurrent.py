"""Translators of ``nn.LSTM`` and ``nn.GRU``. Each level of a stack becomes one layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from veles_lite.importing.builder import Call, Tensor, translates
from veles_lite.importing.operators.recurrence import by_sample, recurrence
from veles_lite.znicz.compute.recurrence import GRU_CELL, LSTM_CELL, Cell, Parameters


def _stack(cell: Cell, call: Call, x: Tensor, initial: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
    has_bias, depth, dropout, _, is_bidirectional, is_batch_first = settings
    directions = 2 if is_bidirectional else 1
    arrays_per_direction = 4 if has_bias else 2
    # Projections and computed weights are left to PyTorch's decomposition, which spells out every step.
    if len(weights) != depth * directions * arrays_per_direction or not all(
        array.is_constant for array in weights
    ):
        return NotImplemented
    no_biases = () if has_bias else (None, None)
    parameters = [
        Parameters(*weights[at : at + arrays_per_direction], *no_biases)
        for at in range(0, len(weights), arrays_per_direction)
    ]
    x = x if is_batch_first else x.moved(0, 1)
    scope, final_states = call.graph.scope, []
    for level in range(depth):
        own = range(level * directions, (level + 1) * directions)
        call.graph.scope = f"{scope}.l{level}" if depth > 1 else scope
        states = (
            call.node("Slice", state, [own.start], [own.stop], [0])
            for state in (initial if cell.states > 1 else [initial])
        )
        x, *last = recurrence(
            cell,
            call.node("Dropout", x, dropout) if level and dropout else x,
            parameters[own.start : own.stop],
            [by_sample(state, 1) for state in states],
            direction="bidirectional" if is_bidirectional else "forward",
        )
        final_states.append([y.reshaped((y.shape[0], directions, -1)).moved(0, 1) for y in last])
    joined = (call.node("Concat", *levels, axis=0) for levels in zip(*final_states, strict=True))
    return [x if is_batch_first else x.moved(0, 1), *joined]


translates("lstm.input")(functools.partial(_stack, LSTM_CELL))
translates("gru.input")(functools.partial(_stack, GRU_CELL))
