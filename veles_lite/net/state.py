"""Moves shapes and state between a net's nodes and initialized units, and checks stored state."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import Layer, traits_of
from veles_lite.net.node import Node
from veles_lite.net.value import Value
from veles_lite.support.declarations import still_holds
from veles_lite.units import Unit

if TYPE_CHECKING:
    from veles_lite.znicz.forward_base import Forward


def own_parameters(unit: Unit) -> dict[str, Array]:
    """Return a unit's parameters by name, except those that it links from another layer."""
    names = unit.PARAMETERS if isinstance(unit, Layer) else ()
    return {name: array for name in names if name not in unit.data_links and (array := getattr(unit, name))}


def portable_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a unit's state without the kernel choices, which belong to its device."""
    return {name: value for name, value in state.items() if name != "kernel_choices"}


def node_from_unit(node: Node, unit: Unit, with_state: bool) -> Node:
    """Return `node` with the shapes of its initialized `unit`, and with that unit's state if asked."""
    output = getattr(unit, "output", None)
    return node.changed(
        output=Value.of(output).with_batch(None) if isinstance(output, Array) and output else None,
        parameters={name: array.shape for name, array in own_parameters(unit).items()},
        state=portable_state(unit.get_state()) if with_state else None,
    )


def takes_array_early(unit: Unit, name: str) -> bool:
    """Return whether the Array `name` may be filled before `initialize`, which then leaves it alone."""
    return traits_of(unit).static and isinstance(getattr(unit, name, None), Array)


def offer_state(unit: Unit, state: Mapping[str, Any]) -> None:
    """Give a unit its arrays before `initialize`, to spare it drawing values that would be overwritten."""
    if offered := {name: state[name] for name in state if takes_array_early(unit, name)}:
        unit.set_state(offered)


def give_state(key: str, unit: Unit, state: Mapping[str, Any]) -> None:
    """Check `state` against an initialized unit, and give it to that unit."""
    require_matching_state(key, unit, state)
    unit.set_state(state)


def require_matching_state(key: str, unit: Unit, state: Mapping[str, Any]) -> None:
    """Raise `BadFormatError` if `state` differs from an initialized unit's own in more than values."""
    if faults := list(faults_of_state(key, unit, unit.get_state(), state)):
        raise BadFormatError(f"{'; '.join(faults)}.")


def faults_of_state(key: str, unit: Unit, own: Mapping[str, Any], stored: Mapping[str, Any]) -> Iterator[str]:
    """Yield each way in which the `stored` state of a unit differs from its `own` in more than values."""
    if isinstance(unit, Layer):
        yield from _faults_of_names(key, cast("Forward", unit), own, stored)
    is_fixed = unit.FIXED_STATE and still_holds(type(unit), "FIXED_STATE", "STATE", "get_state")
    if is_fixed or traits_of(unit).static:
        may_be_none = traits_of(unit).optional_state
        for name in (name for name in own if name in stored and own[name] is not None):
            expected, found = _kind_of(own[name]), _kind_of(stored[name])
            if found != expected and not (stored[name] is None and name in may_be_none):
                yield f"{name!r} of {key!r} is {found} in the snapshot and {expected} here"


def _faults_of_names(
    key: str, unit: Forward, own: Mapping[str, Any], stored: Mapping[str, Any]
) -> Iterator[str]:
    for name in (name for name in own if name not in stored and isinstance(own[name], np.ndarray)):
        # Version 1 of the snapshot format did not store the parameters that a layer adds in `initialize`.
        if name in unit.PARAMETERS and name not in type(unit).PARAMETERS:
            unit.warning("The snapshot holds no %r of %r, which starts afresh.", name, key)
        else:
            yield f"{name!r} of {key!r} is only in the workflow"
    extra = (name for name in unit.PARAMETERS if name in stored and name not in own)
    yield from (f"{name!r} of {key!r} is only in the snapshot" for name in extra)


def _kind_of(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, numbers.Real | np.bool_):
        return "a number"
    return "a list" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
