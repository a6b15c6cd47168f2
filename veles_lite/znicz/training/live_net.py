"""Finds the `Net` that a workflow computes, so that it can be saved, shown and exported.

A `StandardWorkflow` owns its net. For a graph that was wired or rewired by hand, the net is traced from
the data links between the units. A unit that could not be made again from a layer type and its settings
becomes an opaque node, which has no type.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from veles_lite.engine.finding import first_unit, running_order, units_by_unique_name
from veles_lite.error import UserError
from veles_lite.loader import Loader
from veles_lite.memory import Array
from veles_lite.net import Net, Node, Value
from veles_lite.net.input_checks import InputChecks
from veles_lite.net.layer_list import INPUT
from veles_lite.net.registry import type_of
from veles_lite.net.source import source_after_training
from veles_lite.net.state import node_from_unit
from veles_lite.plumbing import EndPoint, Repeater, StartPoint
from veles_lite.units import TrivialUnit, Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward, layers_of
from veles_lite.znicz.softmax import Softmax
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.net_units import (
    NetUnits,
    borrows_parameters,
    inputs_of,
    is_gated,
    with_assigned_settings,
)

#: The attributes that a layer links from the loader.
_BATCH_LINKS = ("training", "batch_size", "total_batch_size", "batch_offset")


def net_of(workflow: Workflow, with_state: bool = False) -> Net | None:
    """Return the net from the data to what the evaluator scores, or None if `workflow` has none yet."""
    if (last := output_unit(workflow)) is None:
        return None
    net_units, loader = _net_units_of(workflow), first_unit(workflow, Loader)
    data = None if loader is None else loader.minibatch_data
    if net_units is not None and net_units.is_shaped and data and not net_units.is_rewired(data, last):
        return net_units.current_net(with_state).changed(seed=workflow.run_seed)
    return _trace_up_to(workflow, last, data, with_state)


def all_layers_of(workflow: Workflow) -> Net:
    """Return every layer that has an output, even those of a second net, for showing in a table."""
    layers = [layer for layer in layers_of(workflow) if layer.output and not isinstance(layer, Softmax)]
    return _trace(workflow, layers, None, with_state=False)


def output_unit(workflow: Workflow) -> Any:
    """Return the unit whose ``output`` the evaluator scores, or else the layer that runs last, or None."""
    link = getattr(first_unit(workflow, EvaluatorBase), "data_links", {}).get("output")
    if link is not None and isinstance(link.source, Unit) and link.name == "output":
        return link.source
    layers = [unit for unit in running_order(workflow) if isinstance(unit, Forward)]
    return layers[-1] if layers else None


def forward_pass(workflow: Workflow, last: Unit) -> list[Unit]:
    """Return the units that lead up to `last`, in order. They start after the loader, if there is one."""
    order = running_order(workflow)
    order = order[: order.index(last) + 1]
    needed = {last}
    for unit in reversed(order):
        if unit in needed and not isinstance(unit, Loader | Repeater):
            needed.update(_predecessors(unit))
    order = [unit for unit in order if unit in needed]
    if loaders := [index for index, unit in enumerate(order) if isinstance(unit, Loader)]:
        return order[loaders[-1] + 1 :]
    first_layer = next((index for index, unit in enumerate(order) if isinstance(unit, Forward)), 0)
    return order[first_layer:]


def check_samples(workflow: Workflow, loader: Unit, forwards: Mapping[str, Forward]) -> None:
    """Check every sample of `loader`, if the net limits the lengths of sequences or the range of indices."""
    takes_indices = any(unit.TRAITS.takes_indices for unit in forwards.values())
    if not (isinstance(loader, Loader) and (takes_indices or loader.minibatch_data.lengths)):
        return
    if (net := net_of(workflow)) and (checks := InputChecks(net, forwards, [loader.minibatch_data])):
        for batch, indices in loader.net_inputs():
            checks.check([batch], lambda row: loader.name_of_(int(indices[row])))  # noqa: B023


def _net_units_of(workflow: Workflow | None) -> NetUnits | None:
    found = getattr(workflow, "net_units", None)
    return found if isinstance(found, NetUnits) else None


def _leaves_data_alone(unit: Unit) -> bool:
    """Return whether `unit` is known to leave the data alone. Any other unit might change it in place."""
    is_plumbing = type(unit) in (StartPoint, EndPoint, Repeater, TrivialUnit)
    return is_plumbing or unit.step_phase in ("control", "update")


def _predecessors(unit: Unit) -> list[Unit]:
    """Return the units that run just before `unit`, looking into and out of nested workflows."""
    owner = unit.workflow
    sources = owner.links_from if owner is not None and unit is owner.start_point else unit.links_from
    return [source.end_point if isinstance(source, Workflow) else source for source in sources]


def _trace_up_to(workflow: Workflow, last: Any, data: Array | None, with_state: bool) -> Net | None:
    """Trace the net that ends in the unit `last`. Without `data`, its first unit's input is the net's."""
    chain = forward_pass(workflow, last)
    if data is None:
        data = getattr(chain[0], "input", None)
    if not all(isinstance(array, Array) and array for array in (data, last.output)):
        return None
    # If the layers that were made from a net read only each other's outputs, any units between them are
    # taken to be observers, and are left out.
    made_from_net = [unit for unit in chain if isinstance(unit, Forward) and unit.provenance.node]
    net = _trace(workflow, made_from_net, data, with_state)
    if last in made_from_net and all(node.type for node in net.nodes):
        net_units = _net_units_of(last.workflow)
        return net if net_units is None else net.changed(source=source_after_training(net_units.net, net))
    computing = [unit for unit in chain if hasattr(unit, "output") or not _leaves_data_alone(unit)]
    return _trace(workflow, computing, data, with_state)


def _trace(workflow: Workflow, units: Sequence[Any], data: Array | None, with_state: bool) -> Net:
    """Return a net with a node for each of `units`, connected as the units' Arrays are."""
    keys = {unit: key for key, unit in units_by_unique_name(workflow).items()}
    input_name = INPUT if INPUT not in keys.values() else f"{INPUT}#0"
    inputs = {} if data is None else {input_name: Value.of(data).with_batch(None)}
    writers: dict[Array, str] = {} if data is None else {data: input_name}
    nodes: dict[Unit, Node] = {}
    for unit in units:
        arrays = inputs_of(unit)
        has_known_inputs = all(isinstance(array, Array) and array in writers for array in arrays)
        sources = tuple(writers[array] for array in arrays) if has_known_inputs else ()
        node = Node(keys[unit], None, type(unit), sources)
        if isinstance(unit, Forward):
            made_from = unit.provenance.node
            if unit.tied_layer in nodes and not (made_from and made_from.shares):
                node = node.changed(tied_to=nodes[unit.tied_layer].name)
            if has_known_inputs:
                node = _as_layer(node, unit) or node
        nodes[unit] = node_from_unit(node, unit, with_state)
        if isinstance(output := getattr(unit, "output", None), Array):
            writers[output] = node.name
    outputs = [nodes[units[-1]].name] if units else []
    return Net(inputs, nodes.values(), outputs, workflow.run_seed)


def _as_layer(node: Node, unit: Forward) -> Node | None:
    """Return the opaque `node` with the type and settings that would make `unit` again, if any would."""
    if is_gated(unit) or "/" in node.name:
        return None
    if (made_from := unit.provenance.node) is not None:
        if borrows_parameters(unit, made_from):
            return None
        tied_to = node.tied_to or made_from.tied_to
        layer = made_from.changed(name=node.name, inputs=node.inputs, tied_to=tied_to)
        return with_assigned_settings(layer, unit)
    # A layer without the trait `static` may do more than its type and settings say, so it stays opaque.
    if (kind := type_of(type(unit))) is None or not unit.TRAITS.static:
        return None
    layer = with_assigned_settings(node.changed(type=kind), unit)
    return layer if _would_be_rebuilt(layer, unit) else None


def _would_be_rebuilt(node: Node, unit: Any) -> bool:
    """Return whether a unit made from `node` would have the links and the shape of the hand-wired `unit`."""
    try:
        rebuilt = node.make_unit(None)
        arrays = list(inputs_of(unit))
        if node.tied_to is not None:
            rebuilt.tie_to(unit.tied_layer)
            arrays.append(unit.tied_layer.input)
        output, _ = rebuilt.shapes_for(*map(Value.of, arrays))
    except UserError:
        return False
    expected_links = {*getattr(unit, "input_names", ["input"]), *_BATCH_LINKS, *node.settings}
    # Any other data link is the user's own, and the rebuilt unit would lack it.
    links = {
        key: link
        for key, link in unit.data_links.items()
        if key not in expected_links or key in rebuilt.data_links
    }
    return links == rebuilt.data_links and output.shape == unit.output.shape
