"""The net that a workflow owns, together with the forward units that compute it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.net import Net, Node, Value
from veles_lite.net.layer import Settings
from veles_lite.net.layer_list import INPUT, node_of, resolve_layers
from veles_lite.net.lowering import make_forwards
from veles_lite.net.passes import drop_unused
from veles_lite.net.source import source_after_training
from veles_lite.net.state import give_state, node_from_unit, offer_state
from veles_lite.support.remedies import keyword, remedy
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.all2all import All2All
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.moves import Reshape


class Shortcut(Bool):
    """A ``gate_skip`` flag that only saves work, as the feature cache's does. `is_gated` ignores it."""


class NetUnits:
    """Holds one `Net` and a forward unit for each of its layers.

    The net says what the layers are and how they are connected. It gets its shapes in `initialize`. From
    then on the weights are in the units, and `current_net` puts the two together.
    """

    def __init__(self, layers: Net | Sequence[Any]) -> None:
        #: Whether the net came as a list of layers, and so has no weights and no expectations of the data.
        self.is_from_list = not isinstance(layers, Net)
        self.net = _copy_for_training(layers) if isinstance(layers, Net) else _net_of_list(layers)
        #: The forward units by layer name, in running order.
        self.forwards: dict[str, Forward] = {}
        #: Whether `initialize` has given the net its shapes, and the units the net's weights.
        self.is_shaped = False

    def make_forwards(self, workflow: Workflow, source: tuple[Unit, str], input_name: str = "input") -> None:
        """Make the units, with their data links. The net's input is the attribute that `source` names."""
        self.forwards = make_forwards(workflow, self.net, {INPUT: source}, input_name)

    def change_settings(self, by_layer: Mapping[str, Settings]) -> None:
        """Change settings of some layers, both in the net and in their units."""
        for name, settings in by_layer.items():
            node = self.net[name]
            self.net = self.net.replace(node.changed(settings={**node.settings, **settings}))
            for key, value in settings.items():
                setattr(self.forwards[name], key, value)

    def update_from(self, other: Net) -> None:
        """Before `initialize`, take the signature and the weights of `other`, which has the same layers.

        `other` may lack the layers at the end that were appended for the loss.
        """
        for node in other.nodes:
            if node.state is not self.net[node.name].state:
                offer_state(self.forwards[node.name], node.state or {})
        self.net = self.net.replace(*other.nodes).changed(source=other.source)

    def initialize(self, data: Array, initialize_units: Callable[[], None]) -> None:
        """Call `initialize_units` for the minibatch `data`, and record the resulting shapes in the net."""
        if self.is_from_list:
            initialize_units()
        else:
            self._initialize_given_net(data, initialize_units)
        nodes = []
        for node in self.net.nodes:
            unit = self.forwards[node.name]
            if node.state is not None and not self.is_shaped:
                give_state(node.name, unit, node.state)
            # The units hold the weights now. An empty dict records that the layer came with weights.
            state = None if node.state is None else dict[str, Any]()
            nodes.append(node_from_unit(node, unit, with_state=False).changed(state=state))
        inputs = {INPUT: Value.of(data).with_batch(None) if data else None}
        shaped = self.net.changed(inputs=inputs, nodes=nodes)
        self.net, self.is_shaped = shaped.changed(source=source_after_training(self.net, shaped)), True

    def is_rewired(self, data: Array, last: Unit) -> bool:
        """Return whether the path from `data` to the unit `last` differs from what the net describes.

        It does if the user has relinked or gated a layer. An added unit that only reads changes nothing.
        """
        arrays = {INPUT: data} | {name: unit.output for name, unit in self.forwards.items()}
        for node in self.net.nodes:
            unit = self.forwards[node.name]
            has_its_inputs = list(map(id, inputs_of(unit))) == [id(arrays[name]) for name in node.inputs]
            has_its_tied_layer = node.shares or unit.tied_layer is self.forwards.get(node.tied_to or "")
            if (
                not (has_its_inputs and has_its_tied_layer)
                or is_gated(unit)
                or borrows_parameters(unit, node)
            ):
                return True
        return last is not self.forwards[self.net.outputs[0]]

    def current_net(self, with_state: bool) -> Net:
        """Return the net with any settings that were assigned to its units, and optionally their weights."""
        pairs = zip(self.net.nodes, self.forwards.values(), strict=True)
        nodes = (node_from_unit(with_assigned_settings(node, unit), unit, with_state) for node, unit in pairs)
        return self.net.changed(nodes=nodes)

    def _initialize_given_net(self, data: Array, initialize_units: Callable[[], None]) -> None:
        """Initialize the units of a net that was made for certain samples, and explain any mismatch."""
        expected = self.net.inputs[INPUT]
        if "T" in expected.axes and data.ndim != len(expected.axes):
            layouts = keyword("layout", "NTC"), keyword("layout", "NCT")
            advice = remedy("Set {}, or {} if the channels come before the steps.", *layouts)
            raise ConfigError(f"The net takes {expected}, and the loader gives {data.shape}. {advice}")
        data.axes = expected.axes
        try:
            initialize_units()
        except BadFormatError as error:
            if data.shape[1:] != expected.sample_shape:
                error.add_note(
                    f"The net's samples have the shape {expected.sample_shape}, the data's {data.shape[1:]}."
                )
            raise
        self._check_sample_shape(data.shape[1:])

    def _check_sample_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse samples of another `shape` than the net's, if a layer would read them in a wrong order.

        Convolutions and pooling suit any size. A layer that flattens or reshapes only counts the values, so
        it would accept a transposed sample without complaint.
        """
        ((arrangement, expected),) = self.net.inputs_as_in_source()
        given, declared = _squeeze(shape), _squeeze(expected.sample_shape)
        # A flat vector on either side is harmless, unless importing has reordered the input's axes.
        is_flat = 1 in (len(given), len(declared))
        if given == declared or (is_flat and len(arrangement.order) == 1):
            return
        for node in self.net.nodes:
            unit = self.forwards[node.name]
            if node.output is None or not isinstance(unit, All2All | Reshape):
                continue
            actual = _squeeze(unit.input.shape[1:])
            made_for = _squeeze(self.net.value_of(node.inputs[0]).sample_shape)
            if actual != made_for and math.prod(actual) == math.prod(made_for):
                advice = "Give the samples in the net's shape."
                if len(shape) == 3 and (*shape[1:], shape[0]) == expected.sample_shape:
                    layout = keyword("layout", "NCHW")
                    advice = remedy("If their channels come first, set {}.", layout, otherwise=advice)
                raise BadFormatError(
                    f"The net's samples have the shape {expected.sample_shape}, the data's {shape}, so the "
                    f"layer {node.name!r} would read their values in a wrong order. {advice}"
                )


def with_assigned_settings(node: Node, unit: Forward) -> Node:
    """Return `node` with the settings that have been assigned to its `unit` since that was made."""
    assigned = unit.provenance.assigned(unit)
    # A setting that is linked from a tied layer will be linked again when the net is rebuilt.
    tied = [key for key, link in unit.data_links.items() if link.source is unit.tied_layer]
    own = {key: value for key, value in assigned.items() if key not in tied}
    if not own:
        return node
    frozen = bool(own.pop("frozen", node.frozen))
    return node.changed(settings={**node.settings, **own}, frozen=frozen)


def inputs_of(unit: Unit) -> Sequence[Any]:
    """Return what `unit` reads: its ``inputs`` if that is a list of Arrays, and otherwise its ``input``."""
    several = getattr(unit, "inputs", None)
    if isinstance(several, list | tuple) and several and isinstance(several[0], Array):
        return several
    return [getattr(unit, "input", None)]


def is_gated(unit: Unit) -> bool:
    """Return whether the user has set a gate that may skip `unit` in some steps."""
    gate = unit.gate_skip
    return bool(gate or gate.expression) and not isinstance(gate, Shortcut)


def borrows_parameters(unit: Forward, node: Node) -> bool:
    """Return whether `unit` links to another unit's parameters, although its `node` shares none."""
    return not node.borrows_from and not unit.data_links.keys().isdisjoint(unit.PARAMETERS)


def _net_of_list(layers: Sequence[Any]) -> Net:
    """Return the net of a list of layers. It has no shapes, since the data is not known yet."""
    nodes = [node_of(layer) for layer in resolve_layers(layers)]
    return Net({INPUT: None}, nodes, [nodes[-1].name])


def _copy_for_training(net: Net) -> Net:
    """Return a copy of `net` that has starting weights, no unused layers, and an input called `INPUT`."""
    if (len(net.inputs), len(net.outputs)) != (1, 1):
        raise ConfigError(
            f"A StandardWorkflow trains a net of one input and one output. This one takes {list(net.inputs)} "
            f"and gives {list(net.outputs)}."
        )
    net = drop_unused(net.without_opaque_nodes().with_state())
    if not net.nodes:
        raise ConfigError("The net has no layers.")
    if INPUT in net:
        raise ConfigError(f"A layer cannot be called {INPUT!r}, which is a workflow's name for the data.")
    ((old_name, value),) = net.inputs.items()
    nodes = [
        node.changed(inputs=tuple(INPUT if name == old_name else name for name in node.inputs))
        for node in net.nodes
    ]
    source = net.source.changed(inputs={INPUT: net.source.inputs[old_name]} if net.is_imported else {})
    return net.changed(source=source, inputs={INPUT: value}, nodes=nodes)


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    """Return the sizes of the axes that have more than one element."""
    return [size for size in shape if size != 1]
