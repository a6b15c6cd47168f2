"""What will run, in which order, and which values take turns in one buffer."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from veles_lite._support.origin import is_built_in
from veles_lite.net._backward import Backward

if TYPE_CHECKING:
    from veles_lite.net._net import Net


@dataclasses.dataclass(frozen=True)
class Plan:
    net: Net
    backward: Backward | None = None
    #: The number of the buffer that each layer writes to. One that is not here has its own.
    places: dict[str, int] = dataclasses.field(default_factory=dict)
    #: How many values each buffer holds for a sample.
    sizes: list[int] = dataclasses.field(default_factory=list)


def schedule(net: Net, backward: Backward | None = None) -> Plan:
    """Let a layer write where no later step reads, which saves memory and keeps caches warm."""
    plan = Plan(net, backward)
    if not all(is_built_in(node.unit_class) for node in net.nodes):  # A user's unit may read any Array.
        return plan
    owners = _owners(net)
    last_reader = {owners[name]: node for node in net.nodes for name in node.inputs}
    kept = {owners[name] for name in (*net.inputs, *net.outputs, *_read_backward(backward))}
    free: list[int] = []
    for node in net.nodes:
        if owners[node.name] == node.name and node.name not in kept and node.output is not None:
            if not free:
                free.append(len(plan.sizes))
                plan.sizes.append(0)
            place = plan.places[node.name] = free.pop()
            plan.sizes[place] = max(plan.sizes[place], math.prod(node.output.sample_shape))
        done = (
            name for name in dict.fromkeys(map(owners.__getitem__, node.inputs)) if last_reader[name] is node
        )
        free += [plan.places[name] for name in done if name in plan.places]
    return plan


def _owners(net: Net) -> dict[str, str]:
    """The value in whose memory each one lies: itself, unless it is a view."""
    owners = {name: name for name in net.inputs}
    for node in net.nodes:
        owners[node.name] = owners[node.inputs[0]] if node.unit_class._OUTPUT_IS_VIEW else node.name
    return owners


def _read_backward(backward: Backward | None) -> set[str]:
    names: set[str] = set()
    for node, *_ in backward.steps if backward else ():
        arrays = {"input": node.inputs, "output": (node.name,)}
        names.update(*(arrays[kind] for kind in node._layer._kept_for_backward()))
    return names
