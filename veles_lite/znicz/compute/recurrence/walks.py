"""One direction of a recurrent layer, and the NumPy definition of its way through the steps and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.znicz.compute.recurrence.cells import Cell, State

#: In the order of the kernels' ``ALL_STEPS``, ``LAST_HIDDEN`` and ``LAST_CELL``.
RETURNS = ("all", "last", "cell")


class Parameters(NamedTuple):
    """Those of one direction, or else their gradients. Each has the rows of one gate after the other."""

    weights: Any
    recurrent_weights: Any
    bias: Any
    recurrent_bias: Any


def parameter_names(place: int) -> Parameters:
    """The attributes of a layer for its first direction, or its second."""
    return Parameters(*("reverse_" * place + name for name in Parameters._fields))


class Trace(NamedTuple):
    """What the backward pass needs of each step: the gates, what the cell keeps, and the state before it."""

    gates: Array
    memory: Array
    earlier: Array


class Walk(NamedTuple):
    cell: Cell
    units: int
    returns: str
    reverses: bool
    #: Its place among the layer's directions, and their number.
    place: int
    directions: int

    @property
    def columns(self) -> slice:
        """Its part of the last axis of the output, and of a first state."""
        return slice(self.place * self.units, (self.place + 1) * self.units)

    @property
    def names(self) -> Parameters:
        return parameter_names(self.place)

    def arrays_of(self, unit: Any, prefix: str = "") -> Parameters:
        """With None for those that it lacks."""
        return Parameters(*(getattr(unit, prefix + name) or None for name in self.names))

    def forward(
        self, x: np.ndarray, lengths: np.ndarray, own: Parameters, state: State, trace: Trace | None
    ) -> np.ndarray:
        """Its part of the output. `state` is the first one, and becomes the last."""
        gates = x @ own.weights.mem.T + (own.bias.mem if own.bias else 0)
        hidden, memory, earlier = np.zeros((3, *x.shape[:2], self.units), x.dtype)
        for rows, steps in self._turns(lengths):
            before = State(state.hidden[rows], state.cell[rows])
            recurrent = before.hidden @ own.recurrent_weights.mem.T
            recurrent += own.recurrent_bias.mem if own.recurrent_bias else 0
            of_input = self._by_gate(gates[rows, steps])
            activated, after, memory[rows, steps] = self.cell.advance(
                of_input, self._by_gate(recurrent), before
            )
            gates[rows, steps] = np.hstack(activated)
            earlier[rows, steps], hidden[rows, steps] = before.hidden, after.hidden
            state.hidden[rows], state.cell[rows] = after
        for array, values in zip(trace or (), (gates, memory, earlier), strict=False):
            array.assign(values)
        return hidden if self.returns == "all" else state.cell if self.returns == "cell" else state.hidden

    def backward(
        self, x: np.ndarray, lengths: np.ndarray, own: Parameters, trace: Trace, err_output: np.ndarray
    ) -> tuple[np.ndarray, State, Parameters]:
        """The gradients of the input, of the first state and of the parameters."""
        gates, memory, earlier = (array.mem for array in trace)
        errors = State(*np.zeros((2, len(x), self.units), x.dtype))
        if self.returns != "all":
            (errors.cell if self.returns == "cell" else errors.hidden)[...] = err_output
        deltas, recurrent_deltas = np.zeros((2, *gates.shape), x.dtype)
        for rows, steps in reversed(list(self._turns(lengths))):
            arriving = err_output[rows, steps] if self.returns == "all" else 0
            of_input, recurrent, passed = self.cell.retreat(
                *(self._by_gate(gates[rows, steps]), memory[rows, steps], earlier[rows, steps]),
                State(errors.hidden[rows] + arriving, errors.cell[rows]),
            )
            deltas[rows, steps], recurrent_deltas[rows, steps] = np.hstack(of_input), np.hstack(recurrent)
            errors.hidden[rows] = passed.hidden + np.hstack(recurrent) @ own.recurrent_weights.mem
            errors.cell[rows] = passed.cell
        pairs, every_step = ((deltas, x), (recurrent_deltas, earlier)), (0, 1)
        gradients = Parameters(
            *(np.tensordot(each, operand, (every_step, every_step)) for each, operand in pairs),
            *(each.sum(every_step, np.float64) for each, _ in pairs),
        )
        return deltas @ own.weights.mem, errors, gradients

    def _turns(self, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The samples that go on, and the step that each is at."""
        for turn in range(lengths.max()):
            rows = np.flatnonzero(lengths > turn)
            yield rows, lengths[rows] - 1 - turn if self.reverses else np.full(len(rows), turn)

    def _by_gate(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self.cell.gates, self.units).swapaxes(0, 1)
