"""The LSTM (Hochreiter and Schmidhuber, 1997) and the GRU (Cho and others, 2014), as PyTorch defines them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import (
    STEPWISE,
    WITHOUT_STEPS,
    Foreign,
    Padding,
    Shapes,
    WholeNumbers,
    inherited_traits,
)
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.filters import PassRunner
from veles_lite.znicz.bases.moves import choice
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.stages import Task, parts_adder
from veles_lite.znicz.compute.recurrence import onnx
from veles_lite.znicz.compute.recurrence.cells import GRU_CELL, LSTM_CELL, Cell, State
from veles_lite.znicz.compute.recurrence.kernels import Walker
from veles_lite.znicz.compute.recurrence.walks import RETURNS, Parameters, Trace, Walk, parameter_names
from veles_lite.znicz.compute.sequences import sequence_shape
from veles_lite.znicz.forward_base import last_size
from veles_lite.znicz.joins import GDJoin, Join

_PARAMETERS = (*parameter_names(0), *parameter_names(1))
_IN_PYTORCH = Parameters("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")


class _Walking(PassRunner):
    """What both units know. After the sequences, the inputs are any first states, and then any lengths."""

    inputs: Any
    current_batch_size: Any
    _walks_: list[Walk]
    _traces_: list[Trace]

    @property
    def _state_count(self) -> int:
        return sum(x.ndim == 2 for x in self.inputs[1:])

    @property
    def _takes_lengths(self) -> bool:
        return self.inputs[-1].ndim == 1

    def _given_lengths(self) -> tuple[Array | None, Array | None]:
        """The ``counts`` and ``lengths`` of the kernels."""
        if self._takes_lengths:
            return self.inputs[-1], None
        return (None, None) if (own := self.input.lengths) is None else (own.counts, own.table)

    def _numpy_operands(self) -> tuple[np.ndarray, np.ndarray]:
        """The sequences and their lengths. A spare row has no steps."""
        x, (counts, table) = self.input.mem.reshape(*self.input.shape[:2], -1), self._given_lengths()
        given = np.full(len(x), x.shape[1]) if counts is None else counts.mem.astype(int)
        lengths = given.clip(0, x.shape[1]) if table is None else table[given]
        return x, lengths * (np.arange(len(x)) < self.current_batch_size)

    def _product(self, kind: str, of_state: bool = False) -> Task:
        """A pass of the dense layer from all steps of the input, or of the state, to the gates' sums."""
        (batch, steps, channels), walk = sequence_shape(self, Value.of(self.input)), self._walks_[0]
        g = Geometry(batch, walk.units if of_state else channels, walk.cell.gates * walk.units, x=Axis(steps))
        return Task(self, kind, g, self.input.dtype, role="recurrent " * of_state)

    def can_inline(self, array: Array, producer: Any, fusion: Any) -> bool:
        return False

    def can_sum(self, array: Array, sums: Any, fusion: Any) -> bool:
        return False


@implementer(IOpenCLUnit, INumpyUnit)
class Recurrent(Join, _Walking):
    """Reads (batch, steps, channels) in turn, into a state of `output_sample_shape` units.

    It `returns` the ``"last"`` state, or that after ``"all"`` steps. It may read in `reverse`, or be
    `bidirectional` and give both results side by side.
    """

    PARAMETERS = _PARAMETERS
    TRAITS = inherited_traits(
        takes_indices=True, backward_reads=("input",), forward_only={"keep_steps": False}
    )
    _FEWEST_INPUTS = 1
    _CELL: ClassVar[Cell]

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        output_sample_shape: int | Sequence[int] | None = None,
        returns: str = "last",
        bidirectional: bool = False,
        reverse: bool = False,
        keep_steps: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.output_sample_shape: Any = output_sample_shape
        self.returns = choice(self, "returns", returns, RETURNS[: 1 + self._CELL.states])
        for name, value in (("bidirectional", bidirectional), ("reverse", reverse)):
            if value not in (False, True):
                raise ConfigError(f"{name!r} of {self} is True or False, not {value!r:.60}.")
        if bidirectional and reverse:
            raise ConfigError(f"{self} is bidirectional, and so reads in reverse too. Leave 'reverse' out.")
        self.bidirectional, self.reverse, self.keep_steps = bool(bidirectional), bool(reverse), keep_steps
        self.demand("output_sample_shape")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._walks_, self._traces_ = [], []

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        self._walks_ = self._walks_for(Value.of(self.input))
        units, dtype = self._walks_[0].units, self.input.dtype
        scale = units**-0.5 if self.weights_stddev is None else self.weights_stddev
        for name, shape in self.shapes_for(*map(Value.of, self.inputs))[1].items():
            if len(shape) == 2:
                self.allocate_parameter(name, shape, self.weights_filling, scale)
            else:
                self.allocate_parameter(name, shape, *self._bias_filling())
        shapes = [(*self.input.shape[:2], count * units) for count in (self._CELL.gates, 1, 1)]
        self._traces_ = [
            Trace(
                *(
                    self.allocate(f"_{name}_{walk.place}_", shape, dtype)
                    for name, shape in zip(Trace._fields, shapes, strict=True)
                )
            )
            for walk in self._walks_ * self.keep_steps
        ]
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        (x, *others), walks = inputs, self._walks_for(inputs[0])
        (_, steps, channels), units = sequence_shape(self, x), walks[0].units
        states = others[:-1] if others and not others[-1].sample_shape else others
        size, rows = len(walks) * units, self._CELL.gates * units
        fit = len(states) <= self._CELL.states and all(each.sample_shape == (size,) for each in states)
        first = "a first state" + " and cell" * (self._CELL.states > 1)
        self._require(f"that are sequences, then perhaps {first} of {size} values, and lengths", fit, inputs)
        own = [(rows, channels), (rows, units), *[(rows,)] * 2 * self.include_bias]
        shapes = {name: shape for walk in walks for name, shape in zip(walk.names, own, strict=False)}
        return x.channels_last((steps, size) if self.returns == "all" else (size,)), shapes

    def numpy_run(self) -> None:
        x, lengths = self._numpy_operands()
        first = np.zeros((2, len(x), self.output.shape[-1]), x.dtype)
        for values, given in zip(first[: self._state_count], self.inputs[1:], strict=False):
            values[: self.current_batch_size] = given[: self.current_batch_size]
        traces: list[Any] = self._traces_ or [None] * len(self._walks_)
        parts = [
            walk.forward(x, lengths, walk.arrays_of(self), State(*first[..., walk.columns]), trace)
            for walk, trace in zip(self._walks_, traces, strict=True)
        ]
        self.output.assign(np.concatenate(parts, -1))

    def ocl_init(self) -> None:
        super().ocl_init()
        (task,) = self._tasks()
        self._walkers_ = [Walker(task, walk, is_backward=False) for walk in self._walks_]
        self._sums_ = None if self._traces_ else task.shared_scratch("gates", *task.result_shape)

    def ocl_run(self) -> None:
        first = [*self.inputs[1 : 1 + self._state_count], None, None][:2]
        for walk, walker in zip(self._walks_, self._walkers_, strict=True):
            own = walk.arrays_of(self)
            trace = self._traces_[walk.place] if self._traces_ else (self._sums_, None, None)
            self._passes_["forward"](self.input, own.weights, own.bias, trace[0])
            walker(
                *(own.recurrent_weights, self.current_batch_size, self._given_lengths()),
                *(*trace, own.recurrent_bias, *first, self.output),
            )

    def work(self) -> tuple[int, int]:
        flops = sum(self._product("forward", of_state).geometry.flops for of_state in (False, True))
        return len(self._walks_) * flops, super().work()[1]

    def _walks_for(self, x: Value) -> list[Walk]:
        units = last_size(self, x.sample_shape[:1] if self.returns == "all" else ())
        count = 1 + self.bidirectional
        return [
            Walk(self._CELL, units, self.returns, self.reverse or place > 0, place, count)
            for place in range(count)
        ]

    def _tasks(self) -> list[Task]:
        return [self._product("forward")]

    def over_padding(self) -> Padding | None:
        if self._takes_lengths:
            return None
        return STEPWISE if self.returns == "all" else WITHOUT_STEPS

    def integer_inputs(self, *inputs: Value) -> dict[int, WholeNumbers]:
        if len(inputs) == 1 or inputs[-1].sample_shape:
            return {}
        return {len(inputs) - 1: WholeNumbers("length", range(1, inputs[0].shape[1] + 1))}

    def in_pytorch(self, name: str) -> Foreign:
        own = name.removeprefix("reverse_")
        return Foreign(getattr(_IN_PYTORCH, own) + "_reverse" * (own != name), getattr(self, name).shape)

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        return onnx.written(graph, self, inputs)


class LSTM(Recurrent):
    """A long short-term memory. It can also return its last ``"cell"``."""

    MAPPING = "lstm"
    _CELL = LSTM_CELL


class GRU(Recurrent):
    """A gated recurrent unit, whose reset gate acts after the recurrent product."""

    MAPPING = "gru"
    _CELL = GRU_CELL


@implementer(IOpenCLUnit, INumpyUnit)
class GDRecurrent(GDJoin, _Walking):
    """Back through all steps of either."""

    MAPPING = ("lstm", "gru")
    PARAMETERS = _PARAMETERS
    TRAITS = inherited_traits()
    FORWARD_ATTRS = ("_walks_", "_traces_")
    BIASES = tuple(name for name in _PARAMETERS if name.endswith("bias"))

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if not getattr(self, "_traces_", None):
            raise ConfigError(f"{self} needs the steps of its layer: use link_forward, and keep_steps=True.")
        return None

    def numpy_run(self) -> None:
        (x, lengths), errors = self._numpy_operands(), self.err_output.mem.reshape(self.output.shape).copy()
        errors[self.current_batch_size :] = 0
        results = [
            walk.backward(x, lengths, walk.arrays_of(self), trace, errors[..., walk.columns])
            for walk, trace in zip(self._walks_, self._traces_, strict=True)
        ]
        for walk, (_, _, gradients) in zip(self._walks_, results, strict=True):
            for array, values in zip(walk.arrays_of(self, "gradient_"), gradients, strict=True):
                if array:
                    array.assign(values)
        if self.need_err_input:
            of_states = np.concatenate([state for _, state, _ in results], -1)[: self._state_count]
            of_input = np.sum([errors for errors, _, _ in results], 0).reshape(self.input.shape)
            for array, values in zip(self.err_inputs, (of_input, *of_states, 0), strict=False):
                array.assign(values)

    def ocl_init(self) -> None:
        super().ocl_init()
        task, walk = self._product("gradient"), self._walks_[0]
        batch, sums = task.geometry.batch, task.geometry.filters
        self._walkers_ = [Walker(task, each, is_backward=True) for each in self._walks_]
        deltas = task.shared_scratch("deltas", *task.geometry.output_shape)
        is_one = walk.cell is LSTM_CELL
        self._deltas_ = (
            deltas,
            deltas if is_one else task.shared_scratch("gates", *task.geometry.output_shape),
        )
        self._totals_ = task.scratch((batch, sums)), task.scratch((batch, sums))
        self._add_up_ = parts_adder(task, batch, sums)
        self._first_way_ = (
            task.scratch(self.input.shape) if walk.directions > 1 and self.need_err_input else None
        )

    def ocl_run(self) -> None:
        of_first = [*self.err_inputs[1 : 1 + self._state_count * self.need_err_input], None, None][:2]
        of_lengths = self.err_inputs[-1] if self.need_err_input and self._takes_lengths else None
        deltas, recurrent_deltas = self._deltas_
        for walk, walker, trace in zip(self._walks_, self._walkers_, self._traces_, strict=True):
            own, gradients = walk.arrays_of(self), walk.arrays_of(self, "gradient_")
            walker(
                *(own.recurrent_weights, self.current_batch_size, self._given_lengths()),
                *(*trace, self.err_output, *self._deltas_, *self._totals_, *of_first, of_lengths),
            )
            if self.need_gradient_weights:
                self._passes_["gradient"](self.input, deltas, gradients.weights)
                self._passes_["recurrent gradient"](
                    trace.earlier, recurrent_deltas, gradients.recurrent_weights
                )
                for totals, gradient in zip(self._totals_, filter(None, gradients[2:]), strict=False):
                    self._add_up_(totals, gradient)
            if self.need_err_input:
                ends = (
                    (self.err_input, self._first_way_)
                    if walk.place
                    else (self._first_way_ or self.err_input, None)
                )
                self._passes_["transposed"](deltas, own.weights, None, *ends)

    def work(self) -> tuple[int, int]:
        flops = self._product("forward", True).geometry.flops + sum(
            task.geometry.flops for task in self._tasks()
        )
        return len(self._walks_) * flops, super().work()[1]

    def _tasks(self) -> list[Task]:
        learning = [self._product("gradient", of_state) for of_state in (False, True)]
        return learning * self.need_gradient_weights + [self._product("transposed")] * self.need_err_input
