"""Starts a new run from the weights of a snapshot, which is what ``--start-from`` does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from veles_lite.engine.finding import first_unit, units_by_unique_name
from veles_lite.loader import Loader
from veles_lite.net import Net
from veles_lite.net.classifier import is_vector
from veles_lite.net.shapes import head_of
from veles_lite.net.state import faults_of_state, portable_state
from veles_lite.snapshots.capture import describe_data
from veles_lite.snapshots.container import Snapshot, SnapshotError
from veles_lite.snapshots.stored_net import missing_types, stored_net
from veles_lite.snapshots.trained import stored_preprocessing
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.training.live_net import all_layers_of, net_of


class Start(NamedTuple):
    """What `start_from` has done with the layers that have parameters."""

    #: The names of the layers that took the stored parameters.
    taken: list[str]
    #: The layers that keep their initial parameters, each with the reason.
    afresh: dict[str, str]
    #: The names of the stored layers that the workflow lacks.
    unused: list[str]


def start_from(workflow: Workflow, snapshot: Snapshot) -> Start:
    """Give each layer of an initialized workflow the stored state of its name, where that fits."""
    net, units = all_layers_of(workflow), units_by_unique_name(workflow)
    with snapshot.errors_as_damage():
        states = snapshot.require_net()["states"]
        reasons = {node.name: _why_state_misfits(node.name, units[node.name], states) for node in net.nodes}
        if missing_types(snapshot) == [] and (live := net_of(workflow)) is not None:
            for name, fault in _layers_with_reshaped_input(live, stored_net(snapshot)):
                reasons[name] = reasons.get(name) or fault
        if (head := head_of(net)) is not None and _have_other_classes(workflow, snapshot):
            reasons[head.name] = "it was trained on other classes"
        learned = [node.name for node in net.nodes if node.parameters]
        if learned and _have_other_columns(workflow, snapshot):
            reasons[learned[0]] = reasons[learned[0]] or "its inputs stood for other columns or categories"
        afresh = {name: reason for name in learned if (reason := reasons[name])}
        if len(afresh) == len(learned):
            cause = "; ".join(f"{name!r}: {reason}" for name, reason in list(afresh.items())[:3])
            raise SnapshotError(
                f"No layer of {snapshot.path} fits the workflow. {cause or 'The workflow has no weights'}."
            )
        for name, reason in reasons.items():
            if reason is None:
                units[name].set_state(states[name])
        # A layer that has only the step of its random numbers, such as dropout, is not worth reporting.
        unused = [name for name in states if name not in reasons and set(states[name]) - {"step"}]
    return Start([name for name in learned if name not in afresh], afresh, unused)


def _why_state_misfits(name: str, unit: Unit, states: dict[str, dict]) -> str | None:
    """Return why the stored state of this name does not fit `unit`, or None if it does."""
    if name not in states:
        return "the snapshot has no layer of that name"
    own, stored = portable_state(unit.get_state()), states[name]
    for key in own:
        if key in stored:
            here, there = getattr(own[key], "shape", None), getattr(stored[key], "shape", None)
            if here != there:
                return f"its {key!r} has the shape {there} there and {here} here"
    return next(faults_of_state(name, unit, own, stored), None)


def _layers_with_reshaped_input(net: Net, stored: Net) -> Iterator[tuple[str, str]]:
    """Yield each layer whose weights fit only by chance, since it flattens an input of another shape."""
    for node in (node for node in net.nodes if node.parameters and node.name in stored):
        here, there = _unflattened_input(net, node.name), _unflattened_input(stored, node.name)
        is_shaped = len(here) > 1 and len(there) > 1
        if is_shaped and here != there and math.prod(here) == math.prod(there):
            yield node.name, f"it reads values of the shape {there} there and {here} here"


def _unflattened_input(net: Net, layer: str) -> tuple[int, ...]:
    """Return the shape that a dense layer's input had before it was flattened, without axes of size 1.

    The shape is empty for any other layer.
    """
    if not (net[layer].inputs and is_vector(net, layer)):
        return ()
    name = net[layer].inputs[0]
    while name in net and is_vector(net, name) and net[name].inputs and not net[name].parameters:
        before = net[name].inputs[0]
        if math.prod(net.value_of(before).sample_shape) != math.prod(net.value_of(name).sample_shape):
            break
        name = before
    return tuple(size for size in net.value_of(name).sample_shape if size > 1)


def _have_other_columns(workflow: Workflow, snapshot: Snapshot) -> bool:
    """Whether the data is a table with other columns than the stored run's, whatever its width."""
    both = getattr(first_unit(workflow, Loader), "preprocessing", None), stored_preprocessing(snapshot)
    own, stored = (each and each.reader.metadata().get("input_names") for each in both)
    return bool(own and stored and own != stored)


def _have_other_classes(workflow: Workflow, snapshot: Snapshot) -> bool:
    """Whether the data has other classes than the stored run's, as far as the snapshot records those."""
    if (preprocessing := snapshot.require_net()["preprocessing"]) is None:
        return False
    return (describe_data(workflow) or {}).get("class_names") != preprocessing["description"]["class_names"]
