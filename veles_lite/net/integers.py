"""Finds the inputs of a net that are tokens or indices, and makes them integers.

The type follows from how the layers use an input, so neither a layer list nor a snapshot has to state it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from veles_lite.net.layer import traits_of

if TYPE_CHECKING:
    from veles_lite.net.net import Net


def integer_inputs(net: Net) -> set[str]:
    """Return the names of the inputs that serve only as indices, perhaps after a reshape or a slice."""
    return _integer_values(net) & net.inputs.keys()


def with_integer_inputs(net: Net) -> Net:
    """Return `net` with an integer type for its `integer_inputs`, and for the layers that pass them on."""
    integers = integer_inputs(net)
    if not integers:
        return net
    nodes = []
    for node in net.nodes:
        if node.inputs[0] in integers and traits_of(node.unit_class).integer_input == "moved":
            integers.add(node.name)
            node = node.changed(output=node.output and node.output.as_integers())
        nodes.append(node)
    inputs = {name: x.as_integers() if name in integers else x for name, x in net.inputs.items()}
    return net.changed(inputs=inputs, nodes=nodes)


def _integer_values(net: Net) -> set[str]:
    """Return the names of the inputs and layers whose values are used as indices, and never as floats."""
    as_indices, as_floats = set[str](), set(net.outputs)
    for node in reversed(net.nodes):
        use = traits_of(node.unit_class).integer_input
        if use == "indices" or (use == "moved" and node.name in as_indices - as_floats):
            as_indices.update(node.inputs)
        elif use != "ignored":
            as_floats.update(node.inputs)
    return as_indices - as_floats
