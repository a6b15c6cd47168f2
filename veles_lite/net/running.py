"""The one way to run a net outside a training loop: `Net.run`, `Net.gradients`, prediction and the server.

An `Executable` is the initialized units of a net for one `Mode`. It owns the activations, and reads weights
from `Parameters` that it shares with others. A `Runner` keeps a net's parameters and its recent executables.

As in ``err_output``, "errors" are gradients of the loss with respect to a layer's input or output.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import Device, device_from
from veles_lite.engine.fallback import with_fallback
from veles_lite.engine.lengths import Lengths, count_steps, unpadded_mask
from veles_lite.error import ConfigError, GraphError
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.net.autodiff import Backward, differentiate
from veles_lite.net.input_checks import InputChecks
from veles_lite.net.lowering import GradientUnits, link_in_turn, make_forwards
from veles_lite.net.parameters import FoldedParameters, OutdatedFoldError, Parameters
from veles_lite.net.plan import Plan
from veles_lite.net.planner import Planner, accesses_of
from veles_lite.net.state import require_matching_state, takes_array_early
from veles_lite.net.value import Value
from veles_lite.opencl.replay import Replay
from veles_lite.units import TrivialUnit, Unit

if TYPE_CHECKING:
    from veles_lite.net.net import Net
    from veles_lite.znicz.forward_base import Forward

#: A runner keeps at most this many idle executables, since each holds the activations of a whole batch.
MAX_IDLE_EXECUTABLES = 4


@dataclasses.dataclass(frozen=True)
class Mode:
    """What an executable is built for."""

    batch_size: int
    #: Whether dropout acts and batch normalisation measures the batch.
    training: bool = False
    #: Whether there is a backward pass.
    backward: bool = False
    #: Whether the backward pass also gives the gradients at the net's inputs.
    of_inputs: bool = False
    #: The names of the inputs that hold padded sequences.
    padded: tuple[str, ...] = ()
    #: Whether layers are fused and activations reuse memory. If not, every array can be read after a pass.
    shares_memory: bool = True


class Executable:
    """The initialized units of a net, with its input and output Arrays. `build_executable` makes one.

    `forward` and `backward` are separate calls, and the activations stay here in between. To run several
    forward passes before their backward passes, use an executable for each.
    """

    def __init__(
        self,
        graph: Net,
        units: dict[str, Forward],
        inputs: list[Array],
        outputs: list[Array],
        parameters: Parameters | None = None,
        mode: Mode | None = None,
    ) -> None:
        self.graph, self.inputs, self.outputs = graph, inputs, outputs
        #: The forward units by name, in running order.
        self.units = units
        #: None if the units hold their weights themselves, as those of a hand-wired workflow do.
        self.parameters = parameters
        self.mode = mode or Mode(len(inputs[0]))
        #: The gradient at each output, which `backward` fills.
        self.errors: list[Array] = []
        self.gradient_units: GradientUnits | None = None
        self.backward_units: list[Unit] = []
        #: What runs and where it lies in memory, if the activations share their memory.
        self.plan: Plan | None = None
        #: The keys are the layers that hold copies of some of the net's state, such as running statistics in
        #: training. The values name the layer's other Arrays, which it shares and which need no restoring.
        self.copying_layers: dict[str, list[str]] = {}
        #: The number of samples in the last batch.
        self._rows = 0
        self._forward_pass = ForwardPass()
        self._has_activations = False

    @functools.cached_property
    def input_checks(self) -> InputChecks:
        """The checks that samples must pass before they reach these units."""
        return InputChecks(self.graph, self.units, self.inputs)

    @functools.cached_property
    def is_replayable(self) -> bool:
        """Whether every forward pass on OpenCL is the same kernel launches, with no work for the host."""
        return not self.mode.training and all(map(accesses_of, self.units.values()))

    @functools.cached_property
    def gradient_arrays(self) -> list[tuple[str, Array]]:
        """The Arrays that the backward pass writes, each named ``"layer/parameter"`` or after an input.

        A name occurs more than once if layers share a parameter, whose gradient is then the sum.
        """
        if self.gradient_units is None:
            return []
        found = []
        for layer, gd in reversed(self.gradient_units.gds.items()):
            for name, (_, gradient) in gd.parameter_pairs().items():
                owner, name_there = _owner_of(self.graph, layer, name)
                if not self.graph[owner].frozen:
                    found.append((f"{owner}/{name_there}", gradient))
        return found + self.gradient_units.at_inputs

    def forward(self, batches: Sequence[np.ndarray]) -> None:
        """Queue the forward pass for one batch of each input.

        A batch may have fewer samples than the mode's batch size. NaN marks the padding of sequences.
        """
        for array, batch in zip(self.inputs, batches, strict=True):
            _fill_input(array, batch)
        if len(batches[0]) != self._rows:
            self._rows = len(batches[0])
            for unit in self.units.values():
                unit.batch_size = self._rows
            self._forward_pass = ForwardPass()  # The number of rows is an argument of recorded launches.
        for array in self.outputs:
            array.unmap()
        self._forward_pass(self)
        self._has_activations = True

    def backward(self, errors: Sequence[np.ndarray]) -> None:
        """Queue the backward pass of the last `forward`, given the gradient at each output."""
        if self.gradient_units is None:
            raise GraphError("This executable was built without a backward pass.")
        if not self._has_activations:
            raise GraphError("Each backward pass needs a forward pass, since it overwrites the activations.")
        self._has_activations = False
        self.fill_errors(errors)
        for unit in self.backward_units:
            unit.run()

    def fill_errors(self, errors: Sequence[np.ndarray], spare: float = 0) -> None:
        """Put the gradients at the outputs where the gradient units read them, and `spare` in other rows."""
        per_output = zip(self.graph.outputs, self.errors, self.outputs, errors, strict=True)
        for name, array, output, given in per_output:
            if name not in self.graph.inputs and self.graph[name].unit_class.TRAITS.gives_probabilities:
                given = _gradient_at_logits(given, output[: len(given)])
            array.map_invalidate()
            array[: len(given)], array[len(given) :] = given, spare
            if output.lengths:
                array[~unpadded_mask(output.lengths.values, array.shape[1])] = 0

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs for any number of samples, which go through batch by batch."""
        count = len(inputs[0])
        results = [np.empty((count, *array.shape[1:]), array.dtype) for array in self.outputs]
        for rows in self._batches(count):
            self.forward([each[rows] for each in inputs])
            for result, array in zip(results, self.outputs, strict=True):
                result[rows] = array[: self._rows]
        return results

    def gradients(self, inputs: Sequence[np.ndarray], errors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the gradients for any number of samples, by the names of `gradient_arrays`.

        To spare a copy, a gradient may be a view of this executable's memory, which the next pass overwrites.
        """
        count, arrays_by_name = len(inputs[0]), defaultdict(list)
        for name, array in self.gradient_arrays:
            arrays_by_name[name].append(array)
        # Only a gradient that is put together from several batches or Arrays needs memory of its own.
        batches, totals, views = self._batches(count), {}, {}
        for name, (first, *others) in arrays_by_name.items():
            if name in self.graph.inputs:
                totals[name] = np.zeros((count, *first.shape[1:]), first.dtype)
            elif others or len(batches) != 1:
                totals[name] = np.zeros(first.shape, first.dtype)
        for rows in batches:
            self.forward([each[rows] for each in inputs])
            self.backward([each[rows] for each in errors])
            for name, array in self.gradient_arrays:
                if name in self.graph.inputs:
                    totals[name][rows] += array[: self._rows]
                elif name in totals:
                    totals[name] += array.mem
                else:
                    views[name] = array.mem
        return {name: totals[name] if name in totals else views[name] for name in arrays_by_name}

    def restore_copied_state(self) -> None:
        """Give the units the net's present values for the state that they do not share."""
        if self.parameters is not None:
            for layer, shared in self.copying_layers.items():
                self.units[layer].set_state(self.parameters.state_of(layer, skip=shared))

    def _batches(self, count: int) -> list[slice]:
        size = self.mode.batch_size
        return [slice(start, start + size) for start in range(0, count, size)]


class ForwardPass:
    """Runs an executable's forward units with its present parameters, replaying their launches if it can.

    `prologue` does any work that comes first, such as preprocessing. It is replayed along with the units,
    unless it does more than launch kernels: then `may_replay` must be False.
    """

    def __init__(self, prologue: Callable[[], None] | None = None, may_replay: bool = True) -> None:
        self._prologue, self._may_replay = prologue, may_replay
        self._run: Callable[[], None] | None = None
        #: The version of the parameters after the last pass.
        self._version = 0

    def __call__(self, executable: Executable) -> None:
        if (parameters := executable.parameters) is not None:
            parameters.refresh()
            # A training pass changes running statistics and random steps, which the net must not keep.
            if executable.mode.training or parameters.version != self._version:
                executable.restore_copied_state()
                # Some kernels read rearranged copies of the weights, which a replay would not renew.
                self._run = None
        if self._run is None:
            self._run = functools.partial(_run_units, self._prologue, list(executable.units.values()))
            device = executable.inputs[0].device
            if device is not None and self._may_replay and executable.is_replayable:
                self._run = Replay(self._run, device)
        self._run()
        if parameters is not None:
            self._version = parameters.version


class Runner:
    """The parameters of a net on one device, and the executables that were last used with them."""

    def __init__(self, net: Net, device: Device) -> None:
        self.parameters = Parameters(net, device)
        #: Threads take turns, because executables share the parameters' Arrays and copies of them.
        self.lock = threading.RLock()
        #: The parameters of the net after `passes` has simplified it, as by folding batch norm into weights.
        self._folded: FoldedParameters | None = None
        #: The executables that nobody is using, with the least recently used one first.
        self._idle: list[Executable] = []

    def acquire(self, mode: Mode) -> Executable:
        """Return an executable that nobody else gets until it is released. Inference runs the folded net."""
        with self.lock:
            parameters = self.parameters if mode.training or mode.backward else self._folded_parameters()
            for executable in reversed(self._idle):
                if executable.mode == mode and executable.parameters is parameters:
                    self._idle.remove(executable)
                    return executable
            # The oldest executable is dropped before the new one is built, so that its memory can be reused.
            del self._idle[: 1 - MAX_IDLE_EXECUTABLES]
            return build_executable(parameters, mode)

    def release(self, executable: Executable) -> None:
        """Keep `executable` for a later call of the same mode."""
        with self.lock:
            self._idle.append(executable)
            del self._idle[:-MAX_IDLE_EXECUTABLES]

    @contextlib.contextmanager
    def executable(self, mode: Mode) -> Iterator[Executable]:
        """Acquire an executable for a ``with`` block, during which other threads wait."""
        with self.lock:
            executable = self.acquire(mode)
            try:
                yield executable
            finally:
                self.release(executable)

    def _folded_parameters(self) -> FoldedParameters:
        if self._folded is not None:
            with contextlib.suppress(OutdatedFoldError):
                self._folded.refresh()
                return self._folded
        self._folded = FoldedParameters(self.parameters)
        return self._folded


@with_fallback
def build_executable(parameters: Parameters, mode: Mode, graph: Net | None = None) -> Executable:
    """Make, link and initialize the units of the net of `parameters`.

    `graph` may be that net with other shapes, such as for longer sequences, if the parameters suit those too.
    """
    net, device = graph or parameters.graph, device_from(parameters.device)
    workflow = AcceleratedWorkflow(name="net")
    workflow.given_seed = net.seed
    inputs = {
        name: new_batch(value, mode.batch_size, device, name in mode.padded)
        for name, value in net.inputs.items()
    }
    sources = {name: (_Holder(array), "array") for name, array in inputs.items()}
    units = make_forwards(workflow, net, sources, forward_only=not mode.backward)
    for unit in units.values():
        unit.training = mode.training
    errors, gradient_units = [], None
    if mode.backward:
        errors = [new_batch(net.value_of(name), mode.batch_size, device) for name in net.outputs]
        at_outputs = [(_Holder(array), "array") for array in errors]
        gradient_units = GradientUnits(workflow, _backward_pass(net, mode), units, at_outputs, {})
        for gd in gradient_units.gds.values():
            gd.apply_gradient = False
    order = [*units.values(), *(gradient_units.units if gradient_units else ())]
    link_in_turn([*order, workflow.end_point], [workflow.start_point])

    planner = Planner(order if mode.shares_memory else ())
    with _sharing_arrays(parameters, units, mode.training) as copying_layers:
        workflow.initialize(device=device)
    outputs = [inputs[name] if name in inputs else units[name].output for name in net.outputs]
    executable = Executable(net, units, list(inputs.values()), outputs, parameters, mode)
    executable.errors, executable.gradient_units = errors, gradient_units
    if mode.shares_memory:
        at_inputs = [array for _, array in gradient_units.at_inputs] if gradient_units else []
        executable.plan = planner.plan(order, [*outputs, *at_inputs], device)
        if device.can_run:
            planner.carry_out(executable.plan)
    # Carrying out the plan may have linked in units that recompute activations.
    in_order = workflow.units_in_dependency_order
    executable.backward_units = [unit for unit in in_order if unit.step_phase == "backward"]
    executable.copying_layers = copying_layers
    executable.restore_copied_state()
    return executable


def new_batch(value: Value, batch_size: int, device: Device, is_padded: bool = False) -> Array:
    """Return an Array of zeros on `device` for a batch of `value`."""
    shape = (batch_size, *value.sample_shape)
    refuse_oversized("A batch", shape, value.dtype, device)
    array = Array(aligned_zeros(shape, value.dtype))
    array.axes = value.axes
    array.lengths = Lengths.of_data(array) if is_padded else None
    array.initialize(device)
    return array


class _Holder(TrivialUnit):
    """Holds an Array for units to link, as a loader or an evaluator would."""

    def __init__(self, array: Array) -> None:
        super().__init__(None, name="input")
        self.array = array


@contextlib.contextmanager
def _sharing_arrays(
    parameters: Parameters, units: Mapping[str, Forward], training: bool
) -> Iterator[dict[str, list[str]]]:
    """Hand the shared Arrays to units that are initialized in the block, and check their state after it.

    It yields what becomes `Executable.copying_layers`. In training mode a unit gets a copy of its running
    statistics, because a forward pass changes them.
    """
    nodes = [node for node in parameters.graph.nodes if node.state is not None]
    states = {node.name: parameters.state_of(node.name) for node in nodes}
    copying_layers, handed_out = {}, []
    for layer, state in states.items():
        unit, shared = units[layer], []
        for name, parameter in parameters[layer].items():
            if takes_array_early(unit, name) and (name in unit.PARAMETERS or not training):
                setattr(unit, name, parameter.array_on(parameters.device))
                shared.append(name)
                handed_out.append((parameter, parameter.array.version, state[name]))
        if len(shared) < len(state):
            copying_layers[layer] = shared
    try:
        yield copying_layers
    finally:
        for parameter, version, values in handed_out:
            if parameter.array.version != version:  # A layer has filled it with starting values.
                parameter.load(values)
    for layer, state in states.items():
        require_matching_state(layer, units[layer], state)


def _backward_pass(net: Net, mode: Mode) -> Backward:
    """Return the steps that lead to the parameters that learn, and to the inputs if `mode` asks for that."""
    wanted = [node.name for node in net.nodes if (node.parameters or node.borrows_from) and not node.frozen]
    if mode.of_inputs:
        wanted += [name for name, value in net.inputs.items() if not value.is_integer]
    backward = differentiate(net, wanted)
    for node, errors, _ in backward.steps:
        if node.unit_class.TRAITS.gives_probabilities and any(each.layer for each in errors):
            raise GraphError(f"{node.name!r} is a softmax layer, which has a gradient only as an output.")
        if not (mode.training or node.unit_class.TRAITS.gradient_in_evaluation):
            raise ConfigError(f"The layer {node.name!r} has a gradient only with training=True.")
    return backward


def _run_units(prologue: Callable[[], None] | None, units: Sequence[Unit]) -> None:
    if prologue is not None:
        prologue()
    for unit in units:
        if not unit.gate_skip:
            unit.run()


def _fill_input(array: Array, batch: np.ndarray) -> None:
    """Write `batch` into the first rows of `array`, and zeros into the spare rows and the padding."""
    count = len(batch)
    if array.lengths:
        lengths = np.full(len(array), array.shape[1])
        lengths[:count] = count_steps(batch)
        array.lengths.counts.assign(lengths)
        array.lengths.counts.unmap()
        batch = batch.copy()
        batch[~unpadded_mask(lengths[:count], array.shape[1])] = 0
    array.map_invalidate()
    array[:count], array[count:] = batch, 0
    array.unmap()  # An ordinary launch would do this itself, but a replayed one does not.


def _owner_of(net: Net, layer: str, name: str) -> tuple[str, str]:
    """Return the layer that owns a parameter which `layer` may only share, and the parameter's name there."""
    node = net[layer]
    if name in node.parameters:
        return layer, name
    return _owner_of(net, *node.shares.get(name, f"{node.tied_to}/{name}").split("/", 1))


def _gradient_at_logits(errors: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Go back through a softmax, since its gradient unit takes the gradient at the logits."""
    axes = tuple(range(1, errors.ndim))
    return probabilities * (errors - (errors * probabilities).sum(axes, keepdims=True))
