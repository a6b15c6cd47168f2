"""Works out the shapes of a net's values and parameters, and draws the parameters' starting values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from veles_lite.accelerated_units import INumpyUnit
from veles_lite.backends import NumpyDevice, select_device
from veles_lite.memory import Array
from veles_lite.net.layer import SIZE, traits_of
from veles_lite.net.node import Node
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, build_executable
from veles_lite.net.state import node_from_unit, portable_state
from veles_lite.settings import keywords_of

if TYPE_CHECKING:
    from veles_lite.net.net import Net

_KERNELS = "n_kernels"


def size_setting(node: Node) -> str | None:
    """Return the setting that gives a dense or convolutional layer its number of outputs."""
    keywords = keywords_of(node.unit_class)
    if SIZE in keywords:
        return SIZE
    return _KERNELS if _KERNELS in keywords and node.tied_to is None else None


def last_dense(net: Net) -> Node | None:
    """Return the last layer that has an ``output_sample_shape``, if there is one."""
    return next((node for node in reversed(net.nodes) if size_setting(node) == SIZE), None)


def awaiting_size(net: Net) -> list[Node]:
    """Return the layers whose number of outputs is left to the data.

    Those are the last dense layer if it was given no size, and any layer whose size was given as None.
    """
    dense = last_dense(net)
    awaiting = []
    for node in net.nodes:
        setting = size_setting(node)
        if (node is dense or setting in node.settings) and node.settings.get(str(setting)) is None:
            awaiting.append(node)
    return awaiting


def head_of(net: Net) -> Node | None:
    """Return the layer that awaits its size, or else the last dense or convolutional one."""
    return next(reversed(awaiting_size(net) or [node for node in net.nodes if size_setting(node)]), None)


def with_shapes(net: Net) -> Net:
    """Return `net` with shapes, except for a head that awaits its size and the layers after that.

    If a layer has no `shapes_for`, the net is initialized once to find them.
    """
    nodes = _sized_nodes(net)
    if not all(node.unit_class.has_shape_rule() for node in nodes):
        return with_state(net)
    values: dict[str, Any] = dict(net.inputs)
    units: dict[str, Any] = {}
    shaped = []
    for node in nodes:
        unit = units[node.name] = node.make_unit(None)
        if node.tied_to is not None:
            unit.tie_to(units[node.tied_to])
        values[node.name], shapes = unit.shapes_for(*(values[name] for name in net.operands_of(node)))
        own = {name: shape for name, shape in shapes.items() if name not in (*unit.data_links, *node.shares)}
        shaped.append(node.changed(output=values[node.name], parameters=own))
    return net.replace(*shaped)


def with_state(net: Net) -> Net:
    """Return `net` with starting values for the layers that have none, by initializing their units."""
    nodes = _sized_nodes(net)
    stateless = [node for node in nodes if node.state is None]
    # The net need not be initialized if the shapes are known, and no layer has arrays to draw.
    if all(node.output is not None for node in nodes) and all(map(_has_no_arrays, stateless)):
        states = (portable_state(node.make_unit(None).get_state()) for node in stateless)
        return net.replace(
            *(node.changed(state=state) for node, state in zip(stateless, states, strict=True))
        )
    has_numpy = all(INumpyUnit.implementedBy(node.unit_class) for node in nodes)
    parameters = Parameters(
        net.changed(nodes=nodes, outputs=()), NumpyDevice() if has_numpy else select_device()
    )
    units = build_executable(parameters, Mode(1, shares_memory=False)).units
    return net.replace(*(node_from_unit(node, units[node.name], with_state=True) for node in nodes))


def _has_no_arrays(node: Node) -> bool:
    """Return whether a layer's state is known without initializing it, as an activation's is."""
    if node.parameters or node.borrows_from or not (node.type and traits_of(node.unit_class).static):
        return False
    unit: Any = node.layer
    names = (name for name in unit.state_names() if name not in unit.PARAMETERS)
    return not any(isinstance(getattr(unit, name), Array) for name in names)


def _sized_nodes(net: Net) -> list[Node]:
    """Return the layers that do not depend on one that awaits its size."""
    waiting = {name for head in awaiting_size(net) for name in net.reached_from(head.name)}
    return [node for node in net.nodes if node.name not in waiting]
