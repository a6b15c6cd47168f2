"""The net that a workflow's units make up now, whether they came from a list or were wired by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from veles_lite.engine.finding import first, keyed_units, running_order
from veles_lite.error import UserError
from veles_lite.loader import Loader
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.net import Net, Node, Value
from veles_lite.net.layer_list import INPUT, node_of
from veles_lite.net.registry import mapping_of
from veles_lite.net.source import carried
from veles_lite.net.state import described
from veles_lite.plumbing import Repeater
from veles_lite.support.origin import is_built_in
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.softmax import Softmax
from veles_lite.znicz.forward_base import Forward, layers_of
from veles_lite.znicz.training.evaluator_base import EvaluatorBase

_OF_THE_BATCH = ("training", "batch_size", "total_batch_size", "batch_offset")


class Shortcut(Bool):
    """A ``gate_skip`` that only spares work: the net computes the same as without it."""


def net_of(workflow: Workflow, with_state: bool = False) -> Net | None:
    """The net from the data to what the evaluator scores; None if the initialized `workflow` has none."""
    if (last := output_unit(workflow)) is None:
        return None
    chain, loader = forward_pass(workflow, last), first(workflow, Loader)
    source = getattr(chain[0], "input", None) if loader is None else loader.minibatch_data
    if not all(isinstance(array, Array) and array for array in (source, last.output)):
        return None
    # Between the layers of a list, other units only watch, unless a layer reads what they write.
    listed = [unit for unit in chain if isinstance(unit, Forward) and unit.provenance.node]
    net = _read(workflow, listed, source, with_state)
    if last in listed and all(node.type for node in net.nodes):
        given = getattr(last.workflow, "_given_net", None)
        return net if given is None else net.changed(source=carried(given, net))
    working = [unit for unit in chain if hasattr(unit, "output") or not is_built_in(type(unit))]
    return _read(workflow, working, source, with_state)


def all_layers_of(workflow: Workflow) -> Net:
    """For tables: every layer with an output, also those of a second net."""
    layers = [layer for layer in layers_of(workflow) if layer.output and not isinstance(layer, Softmax)]
    return _read(workflow, layers, None, False)


def output_unit(workflow: Workflow) -> Any:
    """The unit whose ``output`` the evaluator scores, else the layer that runs last; or None."""
    link = getattr(first(workflow, EvaluatorBase), "data_links", {}).get("output")
    if link is not None and isinstance(link.source, Unit) and link.name == "output":
        return link.source
    layers = [unit for unit in running_order(workflow) if isinstance(unit, Forward)]
    return layers[-1] if layers else None


def forward_pass(workflow: Workflow, last: Unit) -> list[Unit]:
    """The units that lead up to `last`, in order: from after the loader, or else from the first layer."""
    order = running_order(workflow)
    order = order[: order.index(last) + 1]
    needed = {last}
    for unit in reversed(order):
        if unit in needed and not isinstance(unit, Loader | Repeater):
            needed.update(_predecessors(unit))
    order = [unit for unit in order if unit in needed]
    loaders = [place for place, unit in enumerate(order) if isinstance(unit, Loader)]
    layers = [place for place, unit in enumerate(order) if isinstance(unit, Forward)]
    return order[loaders[-1] + 1 if loaders else min(layers, default=0) :]


def _predecessors(unit: Unit) -> list[Unit]:
    owner = unit.workflow
    sources = owner.links_from if owner is not None and unit is owner.start_point else unit.links_from
    return [source.end_point if isinstance(source, Workflow) else source for source in sources]


def _read(workflow: Workflow, units: Sequence[Any], source: Any, with_state: bool) -> Net:
    keys = {unit: key for key, unit in keyed_units(workflow).items()}
    name = INPUT if INPUT not in keys.values() else f"{INPUT}#0"
    inputs = {} if source is None else {name: Value.of(source).with_batch(None)}
    written: dict[Array, str] = dict.fromkeys([source] if inputs else [], name)
    nodes: dict[Unit, Node] = {}
    for unit in units:
        arrays = _inputs_of(unit)
        is_fed = all(isinstance(array, Array) and array in written for array in arrays)
        node = Node(keys[unit], None, type(unit), tuple(written[array] for array in arrays if is_fed))
        if isinstance(unit, Forward):
            partner = None if unit.provenance.node and unit.provenance.node.shares else unit.partner
            node = node.changed(tied_to=nodes[partner].name if partner in nodes else None)
            node = (_as_layer(node, unit) if is_fed else None) or node
        nodes[unit] = described(node, unit, with_state)
        if isinstance(output := getattr(unit, "output", None), Array):
            written[output] = node.name
    return Net(inputs, nodes.values(), [node.name for node in nodes.values()][-1:], workflow.run_seed)


def _inputs_of(unit: Unit) -> Sequence[Any]:
    """In a user's unit, ``inputs`` may well mean something else."""
    several = getattr(unit, "inputs", None)
    is_arrays = isinstance(several, list | tuple) and several and isinstance(several[0], Array)
    return several if is_arrays else [getattr(unit, "input", None)]  # type: ignore[return-value]


def _as_layer(node: Node, unit: Forward) -> Node | None:
    """The opaque `node` with the type and the settings that make its unit again, if there are such."""
    made_from, assigned = unit.provenance.node, unit.provenance.assigned(unit)
    gate = unit.gate_skip
    if ((gate or gate.expression) and not isinstance(gate, Shortcut)) or "/" in node.name:
        return None
    if made_from is None:
        if not is_built_in(type(unit)) or "MAPPING" not in vars(type(unit)):
            return None
        made_from = node.changed(type=mapping_of(type(unit))[0])
    elif not made_from.partners and not unit.data_links.keys().isdisjoint(unit.PARAMETERS):
        return None
    links = {key: link.source for key, link in unit.data_links.items()}
    own = {
        key: value for key, value in assigned.items() if key not in links or links[key] is not unit.partner
    }
    layer = node_of(
        {
            "name": node.name,
            "type": made_from.type,
            "inputs": node.inputs,
            "frozen": own.pop("frozen", made_from.frozen),
            "tied_to": node.tied_to or made_from.tied_to,
            "shares": made_from.shares,
            "->": {**made_from.settings, **own},
            "<-": made_from.gradient_settings,
        }
    ).changed(unit_class=type(unit))
    return layer if unit.provenance.node or _is_made_alike(layer, unit) else None


def _is_made_alike(node: Node, unit: Any) -> bool:
    """Whether a unit that was wired by hand has no links or shapes but those that `node` would give it."""
    try:
        twin = node.make_unit(None)
        if node.tied_to is not None:
            twin.tie_to(unit.partner)
        arrays = [*_inputs_of(unit), *([unit.partner.input] if node.tied_to else [])]
        output, _ = twin.shapes_for(*map(Value.of, arrays))
    except UserError:
        return False
    usual = {*getattr(unit, "input_names", ["input"]), *_OF_THE_BATCH, *node.settings}
    links = {key: link for key, link in unit.data_links.items() if key not in usual or key in twin.data_links}
    return links == twin.data_links and output.shape == unit.output.shape
