"""From a plan to ordinary forward and gradient units, linked as one would link them by hand."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import Device, device_from
from veles_lite.engine.fallback import with_fallback
from veles_lite.engine.lengths import Lengths
from veles_lite.error import ConfigError
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.net.autodiff import Backward, Errors
from veles_lite.net.planner import Planner, accesses_of
from veles_lite.net.registry import forward_class, gradient_class
from veles_lite.net.state import give_state, offer_state
from veles_lite.net.value import Value
from veles_lite.settings import keywords_of
from veles_lite.units import TrivialUnit, Unit
from veles_lite.workflow import Workflow

if TYPE_CHECKING:
    from veles_lite.net.net import Net
    from veles_lite.net.node import Node

#: A unit, and the name of its attribute.
Source = tuple[Any, str]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What will run."""

    net: Net
    backward: Backward | None = None
    #: Whether all values but the net's ends take turns in memory, which also keeps caches warm.
    shares_memory: bool = False


def make_forwards(
    workflow: Workflow,
    net: Net,
    sources: Mapping[str, Source],
    input_name: str = "input",
    forward_only: bool = False,
) -> dict[str, Any]:
    """Return a unit for each layer of `net`, with its data links.

    `sources` give the net's inputs, which units link under the attribute `input_name`. With `forward_only`,
    layers skip the work that only a backward pass needs.
    """
    if isinstance(net, Plan):
        net, forward_only = net.net, net.backward is None
    values, units = dict(sources), dict[str, Any]()
    taken, partners = {unit.name for unit in workflow}, {node.tied_to for node in net.nodes}
    for node in net.nodes:
        if node.name in taken:
            raise ConfigError(f"A layer cannot be called {node.name!r}: {workflow} has a unit of that name.")
        # A layer that another one undoes, as depooling undoes pooling, has to record what it did.
        spared = node.unit_class.TRAITS.forward_only if forward_only and node.name not in partners else {}
        unit = units[node.name] = node.make_unit(workflow, **spared)
        if hasattr(unit, "link_inputs"):
            unit.link_inputs(*(values[name] for name in node.inputs))
        else:
            holder, attribute = values[node.inputs[0]]
            unit.link_attrs(holder, (input_name if node.inputs[0] in sources else "input", attribute))
        if node.tied_to is not None:
            unit.tie_to(units[node.tied_to])
        for array, key in node.shares.items():
            owner, _, theirs = key.partition("/")
            if theirs not in (*units[owner].PARAMETERS, *units[owner].STATE):
                raise ConfigError(f"The layer {node.name!r} shares {key!r}, but {owner!r} has no such array.")
            unit.link_attrs(units[owner], (array, theirs))
        offer_state(unit, node.state or {})
        values[node.name] = unit, "output"
    return units


class GradientUnits:
    """The units of a backward pass, with their data links. `defaults` are keywords for all that take them."""

    def __init__(
        self,
        workflow: Workflow,
        backward: Backward,
        forwards: Mapping[str, Any],
        at_outputs: Sequence[Source],
        defaults: Mapping[str, Any],
        join_parts: bool = True,
    ) -> None:
        self.backward, self._workflow, self._at_outputs = backward, workflow, at_outputs
        #: By layer, in running order.
        self.gds: dict[str, Any] = {}
        self.sums: dict[str, Unit] = {}
        #: The layers whose `err_output` is joined to that of others, so that they need pass nothing on.
        self._joined: set[str] = set()
        for node, errors, passes_errors in backward.steps:
            cls = gradient_class(str(node.type))
            taken = keywords_of(cls)
            settings = {key: defaults[key] for key in defaults if key in taken} | dict(node.gradient_settings)
            if node.frozen:
                settings["need_gradient_weights"] = False
            gd = cls(workflow, **settings | {"name": f"gd_{node.name}"}).link_forward(forwards[node.name])
            if errors:  # There are none behind a layer without a gradient unit.
                joined = self._joined_parts(node, errors) if join_parts else None
                holder, attribute = joined or self._sum_of(node.name, errors)
                gd.link_attrs(holder, ("err_output", attribute))
            self.gds[node.name], gd.need_err_input = gd, passes_errors

    @property
    def units(self) -> list[Any]:
        """In running order, with the sums where a value was used twice."""
        return [unit for name, gd in self.gds.items() for unit in (self.sums.get(name), gd) if unit]

    @property
    def at_inputs(self) -> list[tuple[str, Array]]:
        """The gradients at the net's inputs, by name. Those of one name add up."""
        found = self.backward.at_inputs.items()
        return [(name, getattr(*self.source_of(errors))) for name, each in found for errors in each]

    def source_of(self, errors: Errors) -> Source:
        if errors.layer is None:
            return self._at_outputs[errors.place]
        gd = self.gds[errors.layer]
        return gd, getattr(gd, "err_input_names", ["err_input"])[errors.place]

    def cut_down_to(self, backward: Backward) -> list[Unit]:
        """Take out, and return, the units that a shorter pass has no need of."""
        passing = {step.node.name: step.passes_errors for step in backward.steps}
        self.backward, needless = backward, []
        for name, gd in list(self.gds.items()):
            gd.need_err_input = passing.get(name, False) and name not in self._joined
            if name not in passing:
                needless += [units.pop(name) for units in (self.sums, self.gds) if name in units]
        for unit in needless:
            unit.drop_out()
        return needless

    def _joined_parts(self, node: Node, errors: list[Errors]) -> Source | None:
        """Where layers share out a value, as queries, keys and values do, its gradient is theirs in a row."""
        if len(errors) < 2 or node.output is None or not all(each.layer for each in errors):
            return None
        gds = [self.gds[str(each.layer)] for each in errors]
        parts = {gd: gd.forward_unit.part_taken(node.output) for gd in gds}
        if not all(parts.values()) or len(axes := {axis for axis, _ in parts.values()}) > 1:
            return None
        gds.sort(key=lambda gd: parts[gd][1].start)
        if [place for gd in gds for place in parts[gd][1]] != list(
            range(node.output.shape[axis := axes.pop()])
        ):
            return None
        for gd in gds:
            gd.need_err_input = False
            self._joined.add(gd.layer_name)
        whole = forward_class("concat")(
            self._workflow, name=f"err_sum_{node.name}", view_group="TRAINER", axis=axis
        )
        whole.step_phase = "backward"
        self.sums[node.name] = whole.link_inputs(*((gd, "err_output") for gd in gds))
        return whole, "output"

    def _sum_of(self, name: str, errors: list[Errors]) -> Source:
        if len(errors) == 1:
            return self.source_of(errors[0])
        total = forward_class("add")(self._workflow, name=f"err_sum_{name}", view_group="TRAINER")
        total.step_phase = "backward"
        self.sums[name] = total.link_inputs(*map(self.source_of, errors))
        return total, "output"


def link_in_turn(units: Sequence[Unit], parents: Sequence[Unit]) -> None:
    for unit in units:
        parents = [unit.link_from(*parents)]


@dataclasses.dataclass
class Lowered:
    """The initialized units of a net on its own, outside any training loop."""

    net: Net
    units: dict[str, Any]
    inputs: list[Array]
    outputs: list[Array]
    gradients: GradientUnits | None = None
    #: The gradient at each output, for the caller to fill.
    errors: list[Array] = dataclasses.field(default_factory=list)
    backward_units: list[Unit] = dataclasses.field(default_factory=list)
    #: The `Admission` of its samples, once somebody has made it.
    admission: Any = None
    #: The printable plan, if the units share their memory.
    plan: Any = None

    @property
    def only_launches(self) -> bool:
        """Whether a pass on an OpenCL device is the same launches each time, with nothing for the host."""
        return all(map(accesses_of, self.units.values()))

    def backward(self) -> None:
        for unit in self.backward_units:
            unit.run()

    def forward(self) -> None:
        for unit in self.units.values():
            if not unit.gate_skip:
                unit.run()


@with_fallback
def lower(
    plan: Plan,
    batch_size: int,
    device: Device,
    *,
    training: bool = False,
    dtype: np.dtype | None = None,
    seed: int | None = None,
    padded: Collection[str] = (),
) -> Lowered:
    """Make and initialize the units of `plan`. The precision and the seed are the net's, unless given.

    The inputs that are `padded` get lengths.
    """
    net, workflow, device = plan.net, AcceleratedWorkflow(name="net"), device_from(device)
    workflow.given_seed = net.seed if seed is None else seed

    def batch_of(value: Any, is_padded: bool = False) -> Array:
        return new_batch(value, batch_size, device, dtype or net.dtype, is_padded)

    sources = {
        name: (_Holder(batch_of(value, name in padded)), "array") for name, value in net.inputs.items()
    }
    units = make_forwards(workflow, plan, sources)
    for unit in units.values():
        unit.training = training
    gradients, errors = None, []
    if plan.backward is not None:
        errors = [batch_of(net.value_of(name)) for name in net.outputs]
        at_outputs = [(_Holder(array), "array") for array in errors]
        gradients = GradientUnits(workflow, plan.backward, units, at_outputs, {})
        for gd in gradients.gds.values():
            gd.apply_gradient = False
    in_order = [*units.values(), *(gradients.units if gradients else ()), workflow.end_point]
    link_in_turn(in_order, [workflow.start_point])
    planner = Planner(in_order if plan.shares_memory else ())
    workflow.initialize(device=device)
    for node in net.nodes:
        if node.state is not None:
            give_state(node.name, units[node.name], node.state)
    arrays = {name: holder.array for name, (holder, _) in sources.items()}
    outputs = [arrays[name] if name in arrays else units[name].output for name in net.outputs]
    lowered = Lowered(net, units, list(arrays.values()), outputs, gradients, errors)
    if plan.shares_memory:
        at_inputs = gradients.at_inputs if gradients else ()
        lowered.plan = planner.plan(in_order[:-1], [*outputs, *(array for _, array in at_inputs)], device)
        if device.can_run:
            planner.carry_out(lowered.plan)
    lowered.backward_units = [
        unit for unit in workflow.units_in_dependency_order if unit.step_phase == "backward"
    ]
    return lowered


def new_batch(
    value: Value, batch_size: int, device: Device, dtype: np.dtype, is_padded: bool = False
) -> Array:
    shape = (batch_size, *value.sample_shape)
    refuse_oversized("A batch", shape, dtype, device)
    array = Array(aligned_zeros(shape, dtype))
    array.axes, array.lengths = value.axes, Lengths.of_data(array) if is_padded else None
    array.initialize(device)
    return array


class _Holder(TrivialUnit):
    """Stands where a loader or an evaluator would."""

    def __init__(self, array: Array) -> None:
        super().__init__(None, name="input")
        self.array = array
