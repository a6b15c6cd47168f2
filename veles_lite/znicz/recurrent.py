"""The LSTM (Hochreiter and Schmidhuber, 1997) and the GRU (Cho and others, 2014), as PyTorch defines them.

One matrix product first gives the input's part of the gates for all steps. Then one kernel walks through the
steps of a `Direction`, and saves a `Trace` for the backward pass. ``compute/recurrence.py`` has those parts.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import (
    STEPWISE,
    WITHOUT_STEPS,
    Padding,
    PyTorchArray,
    Shapes,
    WholeNumbers,
    inherited_traits,
)
from veles_lite.net.onnx import INT32, Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import DEMANDED, boolean, one_of, setting
from veles_lite.znicz.bases.filters import PassRunner
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import PassSpec
from veles_lite.znicz.compute.product.split_sums import parts_adder
from veles_lite.znicz.compute.recurrence import (
    GRU_CELL,
    LSTM_CELL,
    RETURNS,
    Cell,
    Direction,
    DirectionKernel,
    Parameters,
    State,
    Trace,
    parameter_names,
)
from veles_lite.znicz.forward_base import Forward, last_size
from veles_lite.znicz.joins import GDJoin, Join

__all__ = ["GRU", "LSTM", "GDRecurrent", "Recurrent"]

#: The names of the parameters of both directions.
_PARAMETERS = (*parameter_names(0), *parameter_names(1))
_PYTORCH_NAMES = Parameters("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")


class _RecurrentUnit(PassRunner):
    """The part that the forward unit and the gradient unit have in common."""

    input: Array
    inputs: Any
    current_batch_size: Any
    directions_: list[Direction]
    #: What each direction saves for the backward pass. It is empty without ``keep_steps``.
    traces_: list[Trace]

    @property
    def _state_count(self) -> int:
        """How many of the inputs are initial states."""
        return sum(x.ndim == 2 for x in self.inputs[1:])

    @property
    def _takes_lengths(self) -> bool:
        """Whether the last input holds the length of each sequence."""
        return self.inputs[-1].ndim == 1

    def _initial_states(self, arrays: list[Array]) -> list[Array | None]:
        """Pick the initial hidden state and the initial cell from `arrays`, which has one for each input.

        Each is None if the layer has no such input.
        """
        return [*arrays[1 : 1 + self._state_count], None, None][:2]

    def _length_arguments(self) -> tuple[Array | None, Array | None]:
        """Return the kernels' arguments ``counts`` and ``lengths``, which give each sequence's length.

        A sequence's length is ``lengths[count]``. If ``lengths`` is None, it is the count itself. If both are
        None, there is no padding.
        """
        if self._takes_lengths:
            return self.inputs[-1], None
        lengths = self.input.lengths
        return (None, None) if lengths is None else (lengths.counts, lengths.table)

    def _numpy_operands(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequences and their lengths. The spare rows of a short batch have the length 0."""
        x, (counts, table) = self.input.mem.reshape(*self.input.shape[:2], -1), self._length_arguments()
        given = np.full(len(x), x.shape[1]) if counts is None else counts.mem.astype(int)
        lengths = given.clip(0, x.shape[1]) if table is None else table[given]
        return x, np.where(np.arange(len(x)) < self.current_batch_size, lengths, 0)

    def _product_spec(self, kind: str, of_state: bool = False) -> PassSpec:
        """Return a pass of the dense layer from all steps of the input, or of the state, to the gates."""
        (batch, steps, channels), first = Value.of(self.input).sequence_shape(self), self.directions_[0]
        depth, outputs = first.units if of_state else channels, first.cell.gates * first.units
        geometry = Geometry(batch, depth, outputs, x=Axis(steps))
        return PassSpec(self, kind, geometry, self.input.dtype, role="recurrent " if of_state else "")


class Recurrent(Join, _RecurrentUnit):
    """The base of `LSTM` and `GRU`, which read sequences as (batch, steps, channels).

    Further inputs may give the initial hidden state, then an LSTM's initial cell, and last the lengths.
    """

    PARAMETERS = _PARAMETERS
    TRAITS = inherited_traits(
        takes_indices=True, backward_reads=("input",), forward_only={"keep_steps": False}
    )
    CELL: ClassVar[Cell]
    _MIN_INPUTS = 1

    output_sample_shape: int | tuple[int, ...] = setting(
        DEMANDED, "The number of hidden units in each direction."
    )
    returns: str = setting(
        "last",
        "Whether to give the state after the 'last' step, or after 'all' steps.",
        one_of("last", "all"),
    )
    bidirectional: bool = setting(
        False, "Whether to read in both directions, and give both results side by side.", boolean
    )
    reverse: bool = setting(False, "Whether to read only from the end to the start.", boolean)
    keep_steps: bool = setting(True, "Whether to save each step's gates, which only gradients need.", boolean)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.directions_, self.traces_ = [], []

    def check_setting_values(self) -> None:
        super().check_setting_values()
        if self.bidirectional and self.reverse:
            raise ConfigError(f"{self} is bidirectional, and so reads in reverse too. Leave 'reverse' out.")

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        (x, *others), directions = inputs, self._directions_for(inputs[0])
        (_, steps, channels), units = x.sequence_shape(self), directions[0].units
        has_lengths = bool(others) and not others[-1].sample_shape
        states = others[:-1] if has_lengths else others
        size, rows = len(directions) * units, self.CELL.gates * units
        fit = len(states) <= self.CELL.states and all(each.sample_shape == (size,) for each in states)
        first = "a first state and cell" if self.CELL.states > 1 else "a first state"
        self._require(f"that are sequences, then perhaps {first} of {size} values, and lengths", fit, inputs)
        shapes: Shapes = {}
        for names in (direction.names for direction in directions):
            shapes |= {names.weights: (rows, channels), names.recurrent_weights: (rows, units)}
            if self.include_bias:
                shapes |= {names.bias: (rows,), names.recurrent_bias: (rows,)}
        return x.channels_last((steps, size) if self.returns == "all" else (size,)), shapes

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.directions_ = self._directions_for(Value.of(self.input))
        scale = self.directions_[0].units ** -0.5 if self.weights_stddev is None else self.weights_stddev
        for name, shape in shapes.items():
            filling = self._bias_filling() if name.endswith("bias") else (self.weights_filling, scale)
            self.allocate_parameter(name, shape, *filling)
        self.traces_ = list(map(self._allocate_trace, self.directions_)) if self.keep_steps else []

    def numpy_run(self) -> None:
        (x, lengths), samples = self._numpy_operands(), self.current_batch_size
        initial = np.zeros((2, len(x), self.output.shape[-1]), x.dtype)
        for values, given in zip(initial, self._initial_states(self.inputs), strict=True):
            if given is not None:
                values[:samples] = given[:samples]
        parts = []
        for direction in self.directions_:
            state = State(*initial[..., direction.columns])
            trace = self.traces_[direction.number] if self.traces_ else None
            parts.append(direction.forward(x, lengths, direction.arrays_of(self), state, trace))
        self.output.assign(np.concatenate(parts, -1))

    def ocl_init(self) -> None:
        super().ocl_init()
        (spec,) = self.pass_specs()
        self._kernels_ = [DirectionKernel(spec, each, is_backward=False) for each in self.directions_]
        self._gates_ = None if self.traces_ else spec.shared_scratch("gates", *spec.result_shape)

    def ocl_run(self) -> None:
        initial = self._initial_states(self.inputs)
        for direction, kernel in zip(self.directions_, self._kernels_, strict=True):
            parameters = direction.arrays_of(self)
            # Without `keep_steps` the gates go to scratch memory, and nothing else is saved.
            gates, *saved = self.traces_[direction.number] if self.traces_ else (self._gates_, None, None)
            self._passes_["forward"](self.input, parameters.weights, parameters.bias, gates)
            arrays = (gates, *saved, parameters.recurrent_bias, *initial, self.output)
            kernel(parameters.recurrent_weights, self.current_batch_size, self._length_arguments(), *arrays)

    def work(self) -> tuple[int, int]:
        flops = sum(self._product_spec("forward", of_state).geometry.flops for of_state in (False, True))
        return len(self.directions_) * flops, super().work()[1]

    def over_padding(self) -> Padding | None:
        if self._takes_lengths:
            return None
        return STEPWISE if self.returns == "all" else WITHOUT_STEPS

    def integer_inputs(self, *inputs: Value) -> dict[int, WholeNumbers]:
        if len(inputs) == 1 or inputs[-1].sample_shape:
            return {}
        return {len(inputs) - 1: WholeNumbers("length", range(1, inputs[0].shape[1] + 1))}

    def in_pytorch(self, name: str) -> PyTorchArray:
        suffix = "_reverse" if name.startswith("reverse_") else ""
        return PyTorchArray(
            getattr(_PYTORCH_NAMES, name.removeprefix("reverse_")) + suffix, getattr(self, name).shape
        )

    def to_onnx(self, graph: Builder, x: Port, *states: Port) -> Port:
        cell, units, steps = self.CELL, self.directions_[0].units, x.shape[0]

        def batch_second(port: Port, *shape: int) -> str:
            return graph.node("Transpose", in_unit_layout(graph, port, *shape), perm=[1, 0, 2])

        lengths = states[-1].name if self._takes_lengths else x.lengths
        # An empty name leaves out an optional input of the ONNX operator.
        results = graph.node_with_outputs(
            1 + cell.states,
            cell.operator,
            batch_second(x, steps, self.input.sample_size // steps),
            self._in_onnx_order("weights"),
            self._in_onnx_order("recurrent_weights"),
            self._in_onnx_order("bias", "recurrent_bias")[..., 0] if self.bias else "",
            "" if lengths is None else graph.node("Cast", lengths, to=INT32),
            *(batch_second(state, len(self.directions_), units) for state in states[: self._state_count]),
            hidden_size=units,
            direction="bidirectional" if self.bidirectional else "reverse" if self.reverse else "forward",
            **{"linear_before_reset": 1} if cell is GRU_CELL else {},
        )
        y = results[RETURNS.index(self.returns)]
        y = graph.node("Transpose", y, perm=[2, 0, 1, 3] if self.returns == "all" else [1, 0, 2])
        return self.output_port(graph.node("Reshape", y, [0, *self.output.shape[1:]]))

    def _in_onnx_order(self, *names: str) -> np.ndarray:
        """Return the parameters `names` of each direction, stacked, with the gates in ONNX's order."""
        cell, units = self.CELL, self.directions_[0].units
        arrays = (getattr(each.arrays_of(self), name).mem for each in self.directions_ for name in names)
        gates = np.stack([each.reshape(cell.gates, units, -1)[list(cell.onnx_order)] for each in arrays])
        return gates.reshape(len(self.directions_), len(names) * cell.gates * units, -1)

    def _directions_for(self, x: Value) -> list[Direction]:
        units = last_size(self, x.sample_shape[:1] if self.returns == "all" else ())
        reverses = (False, True) if self.bidirectional else (self.reverse,)
        return [
            Direction(self.CELL, units, self.returns, each, number, len(reverses))
            for number, each in enumerate(reverses)
        ]

    def _allocate_trace(self, direction: Direction) -> Trace:
        def allocate(name: str, width: int) -> Array:
            shape = (*self.input.shape[:2], width)
            return self.allocate(f"_{name}_{direction.number}_", shape, self.input.dtype)

        units = direction.units
        return Trace(
            allocate("gates", self.CELL.gates * units), allocate("memory", units), allocate("earlier", units)
        )

    def pass_specs(self) -> list[PassSpec]:
        return [self._product_spec("forward")]


class LSTM(Recurrent):
    """A long short-term memory, like one layer of ``nn.LSTM(batch_first=True)``."""

    MAPPING = "lstm"
    CELL = LSTM_CELL

    returns: str = setting(
        "last",
        "Whether to give the state after the 'last' step, that after 'all' steps, or the last 'cell'.",
        one_of(*RETURNS),
    )


class GRU(Recurrent):
    """A gated recurrent unit, like one layer of ``nn.GRU(batch_first=True)``."""

    MAPPING = "gru"
    CELL = GRU_CELL


class GDRecurrent(GDJoin, _RecurrentUnit):
    """The gradient unit of `LSTM` and `GRU`, which backpropagates through all steps."""

    MAPPING = ("lstm", "gru")
    PARAMETERS = _PARAMETERS
    TRAITS = inherited_traits()
    BIASES = tuple(name for name in _PARAMETERS if name.endswith("bias"))

    def link_forward(self, forward: Forward) -> Self:
        return super().link_forward(forward).link_attrs(forward, "directions_", "traces_")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if not getattr(self, "traces_", None):
            raise ConfigError(f"{self} needs the steps of its layer: use link_forward, and keep_steps=True.")
        return None

    def numpy_run(self) -> None:
        x, lengths = self._numpy_operands()
        err_output = self.err_output.mem.reshape(self.output.shape).copy()
        err_output[self.current_batch_size :] = 0
        input_gradients, state_gradients = [], []
        for direction, trace in zip(self.directions_, self.traces_, strict=True):
            input_gradient, state_gradient, gradients = direction.backward(
                x, lengths, direction.arrays_of(self), trace, err_output[..., direction.columns]
            )
            input_gradients.append(input_gradient)
            state_gradients.append(state_gradient)
            for array, values in zip(direction.arrays_of(self, "gradient_"), gradients, strict=True):
                if array:
                    array.assign(values)
        if self.need_err_input:
            err_sequences = np.sum(input_gradients, 0).reshape(self.input.shape)
            err_states = np.concatenate(state_gradients, -1)[: self._state_count]
            # The 0 is the gradient at the lengths, if those are an input.
            for array, values in zip(self.err_inputs, (err_sequences, *err_states, 0), strict=False):
                array.assign(values)

    def ocl_init(self) -> None:
        super().ocl_init()
        spec, first = self._product_spec("gradient"), self.directions_[0]
        batch, gate_values, shape = spec.geometry.batch, spec.geometry.filters, spec.geometry.output_shape
        self._kernels_ = [DirectionKernel(spec, each, is_backward=True) for each in self.directions_]
        # The deltas are the gradients at the gates, once for the input's part and once for the state's. An
        # LSTM just adds both parts, so one array serves for both.
        deltas = spec.shared_scratch("deltas", *shape)
        self._deltas_ = deltas, deltas if first.cell is LSTM_CELL else spec.shared_scratch("gates", *shape)
        # The kernel sums both kinds of deltas over each sample's steps. Their sums over the batch are the
        # gradients of the two biases.
        self._totals_ = spec.scratch((batch, gate_values)), spec.scratch((batch, gate_values))
        self._sum_over_batch_ = parts_adder(spec, batch, gate_values)
        # The first of two directions leaves its part of err_input here, and the second adds its own to that.
        self._partial_ = spec.scratch(self.input.shape) if first.total > 1 and self.need_err_input else None

    def ocl_run(self) -> None:
        err_states = self._initial_states(self.err_inputs if self.need_err_input else [])
        err_lengths = self.err_inputs[-1] if self.need_err_input and self._takes_lengths else None
        deltas, recurrent_deltas = self._deltas_
        for direction, kernel, trace in zip(self.directions_, self._kernels_, self.traces_, strict=True):
            parameters, gradients = direction.arrays_of(self), direction.arrays_of(self, "gradient_")
            arrays = (*trace, self.err_output, *self._deltas_, *self._totals_, *err_states, err_lengths)
            kernel(parameters.recurrent_weights, self.current_batch_size, self._length_arguments(), *arrays)
            if self.need_gradient_weights:
                self._passes_["gradient"](self.input, deltas, gradients.weights)
                self._passes_["recurrent gradient"](
                    trace.earlier, recurrent_deltas, gradients.recurrent_weights
                )
                if gradients.bias is not None:
                    self._sum_over_batch_(self._totals_[0], gradients.bias)
                    self._sum_over_batch_(self._totals_[1], gradients.recurrent_bias)
            if self.need_err_input:
                is_last = direction.number == direction.total - 1
                target, addend = (self.err_input, self._partial_) if is_last else (self._partial_, None)
                self._passes_["transposed"](deltas, parameters.weights, None, target, addend)

    def work(self) -> tuple[int, int]:
        products = [self._product_spec("forward", of_state=True), *self.pass_specs()]
        return len(self.directions_) * sum(spec.geometry.flops for spec in products), super().work()[1]

    def pass_specs(self) -> list[PassSpec]:
        specs = []
        if self.need_gradient_weights:
            specs += [self._product_spec("gradient"), self._product_spec("gradient", of_state=True)]
        if self.need_err_input:
            specs.append(self._product_spec("transposed"))
        return specs
