"""One step of an LSTM and of a GRU, with PyTorch's equations and its order of the gates.

Sums and gates are (gates, samples, units). `advance` gives the gates, the new state, and one more array for
`retreat`. That gives the gradients of both sums, and that of the earlier state but for the way through the
recurrent weights. ``ocl/recurrence/recurrent_cells.cl`` is the twin.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class State(NamedTuple):
    """What goes from step to step, or else its gradient. A GRU has no use for `cell`."""

    hidden: np.ndarray
    cell: np.ndarray


class Cell(NamedTuple):
    gates: int
    #: How many parts of a `State` it uses.
    states: int
    advance: Callable[[np.ndarray, np.ndarray, State], tuple[Any, State, np.ndarray]]
    retreat: Callable[[np.ndarray, np.ndarray, np.ndarray, State], tuple[Any, Any, State]]
    #: ONNX's operator, and which of our gates each of its own is.
    operator: str
    onnx_order: tuple[int, ...]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _advance_lstm(of_input: np.ndarray, recurrent: np.ndarray, state: State) -> tuple[Any, State, np.ndarray]:
    sums = of_input + recurrent
    i, f, g, o = _sigmoid(sums[0]), _sigmoid(sums[1]), np.tanh(sums[2]), _sigmoid(sums[3])
    cell = f * state.cell + i * g
    return (i, f, g, o), State(o * np.tanh(cell), cell), state.cell


def _retreat_lstm(
    gates: np.ndarray, earlier_cell: np.ndarray, earlier: np.ndarray, errors: State
) -> tuple[Any, Any, State]:
    i, f, g, o = gates
    shown = np.tanh(f * earlier_cell + i * g)
    at_cell = errors.cell + errors.hidden * o * (1 - shown * shown)
    deltas = (
        at_cell * g * i * (1 - i),
        at_cell * earlier_cell * f * (1 - f),
        at_cell * i * (1 - g * g),
        errors.hidden * shown * o * (1 - o),
    )
    return deltas, deltas, State(np.zeros_like(at_cell), at_cell * f)


def _advance_gru(of_input: np.ndarray, recurrent: np.ndarray, state: State) -> tuple[Any, State, np.ndarray]:
    r, z = _sigmoid(of_input[:2] + recurrent[:2])
    n = np.tanh(of_input[2] + r * recurrent[2])
    return (r, z, n), State(n + z * (state.hidden - n), state.cell), recurrent[2]


def _retreat_gru(
    gates: np.ndarray, before_reset: np.ndarray, earlier: np.ndarray, errors: State
) -> tuple[Any, Any, State]:
    r, z, n = gates
    at_n = errors.hidden * (1 - z) * (1 - n * n)
    at_r, at_z = at_n * before_reset * r * (1 - r), errors.hidden * (earlier - n) * z * (1 - z)
    return (at_r, at_z, at_n), (at_r, at_z, at_n * r), State(errors.hidden * z, errors.cell)


LSTM_CELL = Cell(4, 2, _advance_lstm, _retreat_lstm, "LSTM", (0, 3, 1, 2))
GRU_CELL = Cell(3, 1, _advance_gru, _retreat_gru, "GRU", (1, 0, 2))
