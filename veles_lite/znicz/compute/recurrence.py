"""The steps of an LSTM and of a GRU: their definition in NumPy, and the launches of ``recurrence.cl``.

The equations and the order of the gates are PyTorch's. ``recurrent_cells.cl`` has the same cells in OpenCL.
*Units* here are the elements of the hidden state, so their number is PyTorch's ``hidden_size``. *Deltas* are
the gradients with respect to the gates' pre-activations.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product.candidates import register_blocks
from veles_lite.znicz.compute.product.spec import PassSpec
from veles_lite.znicz.compute.product.stages import packed_copy

#: What a layer can return, in the order of the kernels' ``ALL_STEPS``, ``LAST_HIDDEN`` and ``LAST_CELL``.
RETURNS = ("all", "last", "cell")
#: A work-group takes several samples through the steps together. On a CPU, more than this would push the
#: weights out of the core's cache.
_MOST_CPU_SAMPLES = 48
#: A GPU's work-group reads all weights at each step. If the batch is large enough to fill the device, a group
#: takes up to this many samples, which then share those reads.
_MOST_GPU_SAMPLES = 4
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
    #: the new state, and the step's `Trace.memory`.
    forward: Callable[[np.ndarray, np.ndarray, State], tuple[_Gates, State, np.ndarray]]
    #: Takes the gates, the memory, the previous hidden state and the new state's gradient. It returns the
    #: deltas of the input's part and of the state's part, and the gradient that reaches the previous state
    #: directly, without passing through the recurrent weights.
    backward: Callable[[np.ndarray, np.ndarray, np.ndarray, State], tuple[_Gates, _Gates, State]]
    #: The name of ONNX's operator, and the index of each of its gates in PyTorch's order.
    operator: str
    onnx_order: tuple[int, ...]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _lstm_forward(
    from_input: np.ndarray, recurrent: np.ndarray, state: State
) -> tuple[_Gates, State, np.ndarray]:
    sums = from_input + recurrent
    i, f, g, o = _sigmoid(sums[0]), _sigmoid(sums[1]), np.tanh(sums[2]), _sigmoid(sums[3])
    cell = f * state.cell + i * g
    return (i, f, g, o), State(o * np.tanh(cell), cell), state.cell


def _lstm_backward(
    gates: np.ndarray, previous_cell: np.ndarray, earlier: np.ndarray, gradient: State
) -> tuple[_Gates, _Gates, State]:
    i, f, g, o = gates
    tanh_cell = np.tanh(f * previous_cell + i * g)
    err_cell = gradient.cell + gradient.hidden * o * (1 - tanh_cell * tanh_cell)
    deltas = (
        err_cell * g * i * (1 - i),
        err_cell * previous_cell * f * (1 - f),
        err_cell * i * (1 - g * g),
        gradient.hidden * tanh_cell * o * (1 - o),
    )
    return deltas, deltas, State(np.zeros_like(err_cell), err_cell * f)


def _gru_forward(
    from_input: np.ndarray, recurrent: np.ndarray, state: State
) -> tuple[_Gates, State, np.ndarray]:
    r, z = _sigmoid(from_input[:2] + recurrent[:2])
    n = np.tanh(from_input[2] + r * recurrent[2])
    return (r, z, n), State(n + z * (state.hidden - n), state.cell), recurrent[2]


def _gru_backward(
    gates: np.ndarray, before_reset: np.ndarray, earlier: np.ndarray, gradient: State
) -> tuple[_Gates, _Gates, State]:
    r, z, n = gates
    delta_n = gradient.hidden * (1 - z) * (1 - n * n)
    delta_r, delta_z = delta_n * before_reset * r * (1 - r), gradient.hidden * (earlier - n) * z * (1 - z)
    return (
        (delta_r, delta_z, delta_n),
        (delta_r, delta_z, delta_n * r),
        State(gradient.hidden * z, gradient.cell),
    )


LSTM_CELL = Cell(
    gates=4,
    states=2,
    forward=_lstm_forward,
    backward=_lstm_backward,
    operator="LSTM",
    onnx_order=(0, 3, 1, 2),
)
GRU_CELL = Cell(
    gates=3, states=1, forward=_gru_forward, backward=_gru_backward, operator="GRU", onnx_order=(1, 0, 2)
)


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
    #: For an LSTM, the cell state before the step. For a GRU, the state's part of the candidate's
    #: pre-activation, before the reset gate scales it.
    memory: Array
    #: The hidden state before the step.
    earlier: Array


class Direction(NamedTuple):
    """One direction in which a recurrent layer goes through the steps. A bidirectional layer has two."""

    cell: Cell
    units: int
    #: One of `RETURNS`.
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
        """Return the unit's attributes ``prefix + name`` for all `names`, with None for an empty Array."""
        return Parameters(*(getattr(unit, prefix + name) or None for name in self.names))

    def forward(
        self, x: np.ndarray, lengths: np.ndarray, parameters: Parameters, state: State, trace: Trace | None
    ) -> np.ndarray:
        """Return this direction's part of the output. The initial `state` becomes the final one."""
        gates = x @ parameters.weights.mem.T + (parameters.bias.mem if parameters.bias else 0)
        hidden, memory, earlier = np.zeros((3, *x.shape[:2], self.units), x.dtype)
        for rows, steps in self._iterations(lengths):
            before = State(state.hidden[rows], state.cell[rows])
            recurrent = before.hidden @ parameters.recurrent_weights.mem.T
            recurrent += parameters.recurrent_bias.mem if parameters.recurrent_bias else 0
            from_input, recurrent = self._by_gate(gates[rows, steps]), self._by_gate(recurrent)
            activated, after, memory[rows, steps] = self.cell.forward(from_input, recurrent, before)
            gates[rows, steps] = np.hstack(activated)
            earlier[rows, steps], hidden[rows, steps] = before.hidden, after.hidden
            state.hidden[rows], state.cell[rows] = after
        if trace is not None:
            for array, values in zip(trace, (gates, memory, earlier), strict=True):
                array.assign(values)
        return {"all": hidden, "last": state.hidden, "cell": state.cell}[self.returns]

    def backward(
        self, x: np.ndarray, lengths: np.ndarray, parameters: Parameters, trace: Trace, err_output: np.ndarray
    ) -> tuple[np.ndarray, State, Parameters]:
        """Return the gradients of the input, of the initial state and of the parameters."""
        gates, memory, earlier = (array.mem for array in trace)
        err_state = State(*np.zeros((2, len(x), self.units), x.dtype))
        if self.returns != "all":
            returned = err_state.cell if self.returns == "cell" else err_state.hidden
            returned[...] = err_output
        deltas, recurrent_deltas = np.zeros((2, *gates.shape), x.dtype)
        for rows, steps in reversed(list(self._iterations(lengths))):
            from_output = err_output[rows, steps] if self.returns == "all" else 0
            err_new_state = State(err_state.hidden[rows] + from_output, err_state.cell[rows])
            from_input, recurrent, direct = self.cell.backward(
                self._by_gate(gates[rows, steps]), memory[rows, steps], earlier[rows, steps], err_new_state
            )
            deltas[rows, steps], recurrent_deltas[rows, steps] = np.hstack(from_input), np.hstack(recurrent)
            err_state.hidden[rows] = direct.hidden + np.hstack(recurrent) @ parameters.recurrent_weights.mem
            err_state.cell[rows] = direct.cell
        batch_and_steps = (0, 1)
        gradients = Parameters(
            np.tensordot(deltas, x, (batch_and_steps, batch_and_steps)),
            np.tensordot(recurrent_deltas, earlier, (batch_and_steps, batch_and_steps)),
            deltas.sum(batch_and_steps, np.float64),
            recurrent_deltas.sum(batch_and_steps, np.float64),
        )
        return deltas @ parameters.weights.mem, err_state, gradients

    def _iterations(self, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each iteration, the samples that have not ended and the step that each of them is at.

        In reverse, each sample starts at its own last step, so the steps differ between samples.
        """
        for iteration in range(lengths.max()):
            rows = np.flatnonzero(lengths > iteration)
            yield rows, lengths[rows] - 1 - iteration if self.reverses else np.full(len(rows), iteration)

    def _by_gate(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self.cell.gates, self.units).swapaxes(0, 1)


class DirectionKernel:
    """Takes a batch through all steps of one direction, forward or backward, in a single launch.

    `spec` is the layer's product with its input, which gives the device and the sizes.
    """

    def __init__(self, spec: PassSpec, direction: Direction, is_backward: bool) -> None:
        device, batch = spec.device, spec.geometry.batch
        units, gates, is_gpu = direction.units, direction.cell.gates, device.profile == "gpu"
        # Each step multiplies a row of `depth` values for each sample by a matrix with `columns` columns.
        depth, columns = (gates * units, units) if is_backward else (units, gates * units)
        width, group_samples = device.lanes(spec.dtype, units), _samples_per_group(spec)
        rows, vectors = (
            (group_samples, 1) if is_gpu else _register_block(spec, group_samples, ceil_div(columns, width))
        )
        program = spec.unit.build_program(
            {"WIDTH": width, "ROWS": rows, "COLUMNS": vectors, "GATES": gates, "BACKWARD": is_backward}
            | spec.hot_defines,
            dtype=spec.dtype,
            sources=["recurrence"],
            sizes={"BATCH": batch, "STEPS": spec.geometry.x.size, "UNITS": units, "SHARE": group_samples},
        )
        panel = vectors * width
        padded_columns, groups = round_up(columns, panel), ceil_div(batch, group_samples)
        pack = program.kernel("pack_recurrent").spread(depth * padded_columns // panel, panel)
        step_stride, column_stride = (units, 1) if is_backward else (1, units)
        pack.bind_last(depth, columns, step_stride, column_stride)
        # All layers that share the recurrent weights share their packed copy too.
        recurrent_spec = dataclasses.replace(spec, weights=direction.arrays_of(spec.unit).recurrent_weights)
        layout = ("recurrent", is_backward, panel, device.profile)
        self._packed = packed_copy(recurrent_spec, layout, (depth, padded_columns), spec.dtype).as_stage(pack)

        # Each sample has SLOTS rows of scratch memory. Two hold its state, and in the backward pass the
        # others hold its sums for the biases.
        slots = (2 + gates + 1 if is_backward else 2) * round_up(units, width)
        # A group's scratch memory holds the result and the left operand of its product, and the slots.
        product_size = round_up(group_samples, rows) * (padded_columns + depth)
        scratch_size = round_up(product_size + group_samples * slots, _SCRATCH_ALIGNMENT)
        self._kernel = program.kernel("walk_backward" if is_backward else "walk_forward")
        self._kernel.in_groups(
            groups, padded_columns // panel if is_gpu else group_samples * depth * spec.geometry.pixels
        )
        self._kernel.bind_last(
            spec.shared_scratch("recurrence", groups, scratch_size),
            scratch_size,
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


def _samples_per_group(spec: PassSpec) -> int:
    """Return how many samples go through the steps together."""
    batch, device = spec.geometry.batch, spec.device
    if device.profile == "gpu":
        return max(1, min(_MOST_GPU_SAMPLES, batch // device.group_slots))
    groups = round_up(ceil_div(batch, _MOST_CPU_SAMPLES), device.cores)
    return ceil_div(batch, groups)


def _register_block(spec: PassSpec, samples: int, vectors: int) -> tuple[int, int]:
    """Return the rows and vectors of the register block that covers one step's product most cheaply."""

    def cost(block: tuple[int, int]) -> float:
        rows, columns = block
        loads = (rows + columns) / 4  # A load counts for a quarter of a multiply-add.
        blocks = ceil_div(samples, rows) * ceil_div(vectors, columns)
        return blocks * (max(_SUMS_IN_FLIGHT, rows * columns) + loads)

    return min(register_blocks(spec), key=cost)
