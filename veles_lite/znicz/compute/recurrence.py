"""The steps of an LSTM and of a GRU: their definition in NumPy, and the launches of ``recurrence.cl``.

The equations and the order of the gates are PyTorch's. ``recurrent_cells.cl`` has the same cells in OpenCL.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product.candidates import register_blocks
from veles_lite.znicz.compute.product.task import Task, packed_copy

#: What a layer can return, in the order of the kernels' ``ALL_STEPS``, ``LAST_HIDDEN`` and ``LAST_CELL``.
RETURNS = ("all", "last", "cell")
#: More samples in a CPU's group than this would push the weights out of the core's cache.
_MOST_ON_A_CPU = 48
#: A GPU's group reads all weights at each step, so it takes several samples if the device is full anyway.
_MOST_ON_A_GPU = 4
#: Each group's scratch memory is a multiple of this many values, so that no two share a cache line.
_SCRATCH_ALIGNMENT = 64
#: A register block of fewer sums than this waits for the latency of its multiply-adds.
_SUMS_IN_FLIGHT = 8

#: An array of (samples, units) for each gate.
_Gates = tuple[np.ndarray, ...]


class State(NamedTuple):
    """The state that goes from step to step, or its gradient. A GRU has no use for `cell`."""

    hidden: np.ndarray
    cell: np.ndarray


class Cell(NamedTuple):
    """One step of a recurrent layer. Gates and their pre-activations are (gates, samples, units)."""

    gates: int
    #: How many parts of a `State` the cell uses.
    states: int
    #: Takes the input's and the state's part of the pre-activations, and the state. It returns the gates,
    #: the new state, and one more array that `backward` needs.
    forward: Callable[[np.ndarray, np.ndarray, State], tuple[_Gates, State, np.ndarray]]
    #: Takes the gates, that array, the earlier hidden state and the new state's gradient. It returns the
    #: gradients of both parts, and what reaches the earlier state without passing the recurrent weights.
    backward: Callable[[np.ndarray, np.ndarray, np.ndarray, State], tuple[_Gates, _Gates, State]]
    #: The name of ONNX's operator, and the index of each of its gates among ours.
    operator: str
    onnx_order: tuple[int, ...]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _lstm_forward(
    of_input: np.ndarray, recurrent: np.ndarray, state: State
) -> tuple[_Gates, State, np.ndarray]:
    sums = of_input + recurrent
    i, f, g, o = _sigmoid(sums[0]), _sigmoid(sums[1]), np.tanh(sums[2]), _sigmoid(sums[3])
    cell = f * state.cell + i * g
    return (i, f, g, o), State(o * np.tanh(cell), cell), state.cell


def _lstm_backward(
    gates: np.ndarray, earlier_cell: np.ndarray, earlier: np.ndarray, gradient: State
) -> tuple[_Gates, _Gates, State]:
    i, f, g, o = gates
    squashed = np.tanh(f * earlier_cell + i * g)
    at_cell = gradient.cell + gradient.hidden * o * (1 - squashed * squashed)
    deltas = (
        at_cell * g * i * (1 - i),
        at_cell * earlier_cell * f * (1 - f),
        at_cell * i * (1 - g * g),
        gradient.hidden * squashed * o * (1 - o),
    )
    return deltas, deltas, State(np.zeros_like(at_cell), at_cell * f)


def _gru_forward(
    of_input: np.ndarray, recurrent: np.ndarray, state: State
) -> tuple[_Gates, State, np.ndarray]:
    r, z = _sigmoid(of_input[:2] + recurrent[:2])
    n = np.tanh(of_input[2] + r * recurrent[2])
    return (r, z, n), State(n + z * (state.hidden - n), state.cell), recurrent[2]


def _gru_backward(
    gates: np.ndarray, before_reset: np.ndarray, earlier: np.ndarray, gradient: State
) -> tuple[_Gates, _Gates, State]:
    r, z, n = gates
    at_n = gradient.hidden * (1 - z) * (1 - n * n)
    at_r, at_z = at_n * before_reset * r * (1 - r), gradient.hidden * (earlier - n) * z * (1 - z)
    return (at_r, at_z, at_n), (at_r, at_z, at_n * r), State(gradient.hidden * z, gradient.cell)


LSTM_CELL = Cell(4, 2, _lstm_forward, _lstm_backward, "LSTM", (0, 3, 1, 2))
GRU_CELL = Cell(3, 1, _gru_forward, _gru_backward, "GRU", (1, 0, 2))


class Parameters(NamedTuple):
    """The four parameters of one direction, or their gradients or names. The gates' rows are stacked."""

    weights: Any
    recurrent_weights: Any
    bias: Any
    recurrent_bias: Any


def parameter_names(direction: int) -> Parameters:
    """Return the names of a layer's attributes for its direction 0 or 1."""
    prefix = "reverse_" if direction else ""
    return Parameters(*(prefix + name for name in Parameters._fields))


class Trace(NamedTuple):
    """What is saved of each step for the backward pass."""

    gates: Array
    #: The further array of `Cell.forward`.
    memory: Array
    #: The hidden state before the step.
    earlier: Array


class Direction(NamedTuple):
    """One pass of a recurrent layer through the steps. A bidirectional layer has two."""

    cell: Cell
    units: int
    returns: str
    reverses: bool
    #: The number of this direction, and how many the layer has.
    number: int
    total: int

    @property
    def columns(self) -> slice:
        """This direction's part of the last axis of the output, and of an initial state."""
        return slice(self.number * self.units, (self.number + 1) * self.units)

    @property
    def names(self) -> Parameters:
        return parameter_names(self.number)

    def arrays_of(self, unit: object, prefix: str = "") -> Parameters:
        """Return the unit's Arrays of these `names` after `prefix`, with None for an empty one."""
        return Parameters(*(getattr(unit, prefix + name) or None for name in self.names))

    def forward(
        self, x: np.ndarray, lengths: np.ndarray, own: Parameters, state: State, trace: Trace | None
    ) -> np.ndarray:
        """Return this direction's part of the output. `state` is updated in place, from first to last."""
        gates = x @ own.weights.mem.T + (own.bias.mem if own.bias else 0)
        hidden, memory, earlier = np.zeros((3, *x.shape[:2], self.units), x.dtype)
        for rows, steps in self._turns(lengths):
            before = State(state.hidden[rows], state.cell[rows])
            recurrent = before.hidden @ own.recurrent_weights.mem.T
            recurrent += own.recurrent_bias.mem if own.recurrent_bias else 0
            of_input, recurrent = self._by_gate(gates[rows, steps]), self._by_gate(recurrent)
            activated, after, memory[rows, steps] = self.cell.forward(of_input, recurrent, before)
            gates[rows, steps] = np.hstack(activated)
            earlier[rows, steps], hidden[rows, steps] = before.hidden, after.hidden
            state.hidden[rows], state.cell[rows] = after
        if trace is not None:
            for array, values in zip(trace, (gates, memory, earlier), strict=True):
                array.assign(values)
        return {"all": hidden, "last": state.hidden, "cell": state.cell}[self.returns]

    def backward(
        self, x: np.ndarray, lengths: np.ndarray, own: Parameters, trace: Trace, err_output: np.ndarray
    ) -> tuple[np.ndarray, State, Parameters]:
        """Return the gradients of the input, of the initial state and of the parameters."""
        gates, memory, earlier = (array.mem for array in trace)
        at_state = State(*np.zeros((2, len(x), self.units), x.dtype))
        if self.returns != "all":
            (at_state.cell if self.returns == "cell" else at_state.hidden)[...] = err_output
        deltas, recurrent_deltas = np.zeros((2, *gates.shape), x.dtype)
        for rows, steps in reversed(list(self._turns(lengths))):
            from_output = err_output[rows, steps] if self.returns == "all" else 0
            arriving = State(at_state.hidden[rows] + from_output, at_state.cell[rows])
            of_input, recurrent, passed = self.cell.backward(
                self._by_gate(gates[rows, steps]), memory[rows, steps], earlier[rows, steps], arriving
            )
            deltas[rows, steps], recurrent_deltas[rows, steps] = np.hstack(of_input), np.hstack(recurrent)
            at_state.hidden[rows] = passed.hidden + np.hstack(recurrent) @ own.recurrent_weights.mem
            at_state.cell[rows] = passed.cell
        every_step = (0, 1)
        gradients = Parameters(
            np.tensordot(deltas, x, (every_step, every_step)),
            np.tensordot(recurrent_deltas, earlier, (every_step, every_step)),
            deltas.sum(every_step, np.float64),
            recurrent_deltas.sum(every_step, np.float64),
        )
        return deltas @ own.weights.mem, at_state, gradients

    def _turns(self, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield for each turn the samples that have not ended, and the step that each of them is at."""
        for turn in range(lengths.max()):
            rows = np.flatnonzero(lengths > turn)
            yield rows, lengths[rows] - 1 - turn if self.reverses else np.full(len(rows), turn)

    def _by_gate(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self.cell.gates, self.units).swapaxes(0, 1)


class DirectionKernel:
    """Takes a batch through all steps of one direction, forward or backward, in a single launch.

    `task` is the layer's product with its input, which gives the device and the sizes.
    """

    def __init__(self, task: Task, direction: Direction, is_backward: bool) -> None:
        device, batch = task.device, task.geometry.batch
        units, gates, is_gpu = direction.units, direction.cell.gates, device.profile == "gpu"
        depth, columns = (gates * units, units) if is_backward else (units, gates * units)
        width, share = device.lanes(task.dtype, units), _samples_per_group(task)
        rows, vectors = (share, 1) if is_gpu else _register_block(task, share, ceil_div(columns, width))
        program = task.unit.build_program(
            {"WIDTH": width, "ROWS": rows, "COLUMNS": vectors, "GATES": gates, "BACKWARD": is_backward}
            | task.hot_defines,
            dtype=task.dtype,
            sources=["recurrence"],
            sizes={"BATCH": batch, "STEPS": task.geometry.x.size, "UNITS": units, "SHARE": share},
        )
        panel = vectors * width
        padded, groups = _round_up(columns, panel), ceil_div(batch, share)
        pack = program.kernel("pack_recurrent").spread(depth * padded // panel, panel)
        pack.bind_last(depth, columns, *((units, 1) if is_backward else (1, units)))
        # All plans that share the recurrent weights share their packed copy too.
        owner = dataclasses.replace(task, weights=direction.arrays_of(task.unit).recurrent_weights)
        layout = ("recurrent", is_backward, panel, device.profile)
        self._packed = packed_copy(owner, layout, (depth, padded), task.dtype).stage(pack)

        # The kernels' SLOTS: two for the state, and going backward also the sums for the biases.
        slots = (2 + gates + 1 if is_backward else 2) * _round_up(units, width)
        room = _round_up(_round_up(share, rows) * (padded + depth) + share * slots, _SCRATCH_ALIGNMENT)
        self._kernel = program.kernel("walk_backward" if is_backward else "walk_forward")
        self._kernel.in_groups(groups, padded // panel if is_gpu else share * depth * task.geometry.pixels)
        self._kernel.bind_last(
            task.shared_scratch("recurrence", groups, room),
            room,
            RETURNS.index(direction.returns),
            int(direction.reverses),
            direction.total * units,
            direction.columns.start,
        )

    def __call__(
        self, weights: Array, samples: int, lengths: tuple[Array | None, Array | None], *arrays: Array | None
    ) -> None:
        """Launch with the recurrent `weights`. `arrays` are the kernel's first arguments."""
        self._kernel(*arrays, samples, *lengths, self._packed(weights))


def _samples_per_group(task: Task) -> int:
    """Return how many samples go through the steps together."""
    batch, device = task.geometry.batch, task.device
    if device.profile == "gpu":
        return max(1, min(_MOST_ON_A_GPU, batch // device.group_slots))
    groups = _round_up(ceil_div(batch, _MOST_ON_A_CPU), device.cores)
    return ceil_div(batch, groups)


def _register_block(task: Task, samples: int, vectors: int) -> tuple[int, int]:
    """Return the rows and vectors of the register block that covers one step's product most cheaply."""

    def cost(block: tuple[int, int]) -> float:
        rows, columns = block
        loads = (rows + columns) / 4  # A load counts for a quarter of a multiply-add.
        return (
            ceil_div(samples, rows)
            * ceil_div(vectors, columns)
            * (max(_SUMS_IN_FLIGHT, rows * columns) + loads)
        )

    return min(register_blocks(task), key=cost)


def _round_up(count: int, multiple: int) -> int:
    return round_up(count, multiple)
