"""A net's arrays by the names of its source, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.running import as_array
from veles_lite.support.spelling import nearest_hint

if TYPE_CHECKING:
    from veles_lite.net.net import Net


def state_dict(net: Net) -> dict[str, np.ndarray]:
    source = net.source
    state = source.named(net._arrays()) | {name: array.copy() for name, array in source.others.items()}
    return state | {alias: state[name] for alias, name in source.aliases.items() if name in state}


def loaded(net: Net, given: Mapping[str, Any]) -> Net:
    source, state = net.source, _checked(given, state_dict(net))
    for name in source.built_in:
        if not np.array_equal(state[name], source.others[name]):
            raise BadFormatError(
                f"{name!r} went into the net's constants, so it cannot change. Import the model again."
            )

    def ours(key: str, array: Any) -> Any:
        theirs = source.arrangement_of(key, array) if isinstance(array, np.ndarray) else None
        return (
            array if theirs is None else np.array(theirs.to_ours(state[theirs.name], array.shape), order="C")
        )

    nodes = [
        node.changed(state={name: ours(f"{node.name}/{name}", x) for name, x in node.state.items()})
        for node in net.nodes
        if node.state
    ]
    return net.replace(*nodes).changed(source.changed(others={name: state[name] for name in source.others}))


def _checked(given: Mapping[str, Any], own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if spare := [key for key in given if key not in own]:
        raise BadFormatError(f"The net has no place for {spare[0]!r}. {nearest_hint(spare[0], own)}")
    state = {}
    for key, array in own.items():
        if key not in given:
            raise BadFormatError(f"The state lacks {key!r}.")
        if (values := as_array(given[key])).shape != array.shape:
            raise BadFormatError(f"{key!r} has the shape {values.shape}, not {array.shape}.")
        if values.dtype.kind not in "buif" or np.isnan(values).any():
            raise BadFormatError(f"{key!r} holds values that are not numbers.")
        state[key] = values.astype(array.dtype)
    return state
