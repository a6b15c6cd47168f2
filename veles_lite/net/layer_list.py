"""The conversion between a list of layers, as users write it, and the nodes of a net."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.config import Config
from veles_lite.error import ConfigError, GraphError, UnknownKeywordError
from veles_lite.net.node import Node
from veles_lite.net.registry import forward_class, gradient_class
from veles_lite.settings import keywords_of, settings_of
from veles_lite.support.spelling import nearest_hint

#: The name by which layers refer to the data.
INPUT = "input"
#: The keys of a layer that are not settings of its units.
_STRUCTURE_KEYS = ("type", "name", "inputs", "tied_to", "shares", "frozen", "->", "<-")


def resolve_layers(
    layers: Any, inputs: Sequence[str] = (INPUT,), outputs: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """Check a layer list, and return it in full: flat, in running order, and with every key that is needed.

    Settings stand under ``"->"`` for the forward unit, and under ``"<-"`` for the gradient unit.
    A resolved list resolves to itself.
    """
    resolved: dict[str, dict[str, Any]] = {}
    previous = inputs[0]
    for number, given in enumerate(_flatten(layers), 1):
        layer = _resolve_layer(given, number, previous, inputs)
        previous = layer["name"]
        if previous in resolved:
            raise ConfigError(f"Two layers are called {previous!r}. Give each a name of its own.")
        resolved[previous] = layer
    if not resolved:
        raise ConfigError("The list of layers is empty.")
    ordered = _in_running_order(resolved, inputs)
    used = {name for layer in ordered for name in layer["inputs"]}
    if unused := [name for name in resolved if name not in used and name not in (outputs or [previous])]:
        wanted = list(outputs) if outputs else f"the last layer, {previous!r}"
        raise GraphError(
            f"No layer takes the output of {', '.join(map(repr, unused))}, and the net's output is that of "
            f'{wanted}. Name it in a layer\'s "inputs", or remove it.'
        )
    return ordered


def node_of(layer: Mapping[str, Any]) -> Node:
    """Return the node for a layer that `resolve_layers` gave."""
    cls, settings = forward_class(layer["type"]), dict(layer["->"])
    # Batch norm also has "frozen" as a setting. It moves to `Node.frozen`, so that it is stored only once.
    frozen = "frozen" in settings_of(cls) and settings.pop("frozen", False)
    return Node(
        layer["name"],
        layer["type"],
        cls,
        tuple(layer["inputs"]),
        settings=settings,
        gradient_settings=dict(layer["<-"]),
        frozen=bool(frozen or layer["frozen"]),
        tied_to=layer.get("tied_to"),
        shares=dict(layer.get("shares", {})),
    )


def listed(node: Node) -> dict[str, Any]:
    """Return a node as `resolve_layers` would give it."""
    layer = {"type": node.type, "name": node.name, "inputs": list(node.inputs), "frozen": node.frozen}
    return layer | ties_of(node) | {"->": dict(node.settings), "<-": dict(node.gradient_settings)}


def ties_of(node: Node) -> dict[str, Any]:
    """Return the keys ``"tied_to"`` and ``"shares"`` of a node, where it has them."""
    return {key: value for key, value in (("tied_to", node.tied_to), ("shares", dict(node.shares))) if value}


def as_dict(settings: Any, what: str) -> dict[str, Any]:
    """Return a copy of settings that were given as a mapping, as a node of the config tree, or not at all."""
    if isinstance(settings, Config):
        return settings.__content__
    if settings is not None and not isinstance(settings, Mapping):
        raise ConfigError(f"{what} must be a dict, not {settings!r}.")
    return dict(settings or {})


def _flatten(layers: Any) -> Iterator[dict[str, Any]]:
    """Yield the layers of a list that may hold further lists, as blocks do."""
    if not isinstance(layers, list | tuple):
        raise ConfigError(f'Layers are a list of dicts such as {{"type": "softmax"}}, not {layers!r}.')
    for item in layers:
        if isinstance(item, Mapping | Config):
            yield as_dict(item, "A layer")
        else:
            yield from _flatten(item)


def _resolve_layer(
    given: dict[str, Any], number: int, previous: str, reserved: Sequence[str]
) -> dict[str, Any]:
    """Check the `number`-th layer, and fill in its name and its input, which is by default `previous`."""
    if not isinstance(kind := given.get("type"), str):
        raise ConfigError(f'Layer {number} needs a "type", as a string: {given!r}.')
    try:
        forward, gradient = forward_class(kind), gradient_class(kind)
    except ConfigError as error:
        raise ConfigError(f"Layer {given.get('name', number)!r}: {error}") from None
    name = given.get("name", f"{kind}_{number}")
    if not isinstance(name, str) or name in ("", *reserved) or "/" in name:
        raise ConfigError(
            f"Layer {number} cannot be called {name!r}: a name is text without '/', and not that of an input."
        )
    inputs = given.get("inputs", previous)
    inputs = [inputs] if isinstance(inputs, str) else inputs
    if not (isinstance(inputs, list | tuple) and inputs and all(isinstance(other, str) for other in inputs)):
        raise ConfigError(f'"inputs" of the layer {name!r} must be a list of layer names, not {inputs!r}.')
    if len(inputs) > 1 and not hasattr(forward, "link_inputs"):
        raise GraphError(
            f"The layer {name!r} takes one input, not {list(inputs)}. Join them with 'add' or 'concat'."
        )
    if (frozen := given.get("frozen", False)) not in (True, False):
        raise ConfigError(f'"frozen" of the layer {name!r} must be True or False, not {frozen!r}.')
    layer = {"type": kind, "name": name, "inputs": list(inputs), "frozen": bool(frozen)}
    if given.get("tied_to") is not None:
        if not hasattr(forward, "tie_to"):
            raise ConfigError(f'The layer {name!r} has "tied_to", but a {kind!r} layer cannot be tied.')
        layer["tied_to"] = str(given["tied_to"])
    if shares := as_dict(given.get("shares"), f'"shares" of the layer {name!r}'):
        own = (*forward.PARAMETERS, *forward.STATE)
        if not all(array in own and isinstance(key, str) and "/" in key for array, key in shares.items()):
            raise ConfigError(
                f'"shares" of the layer {name!r} maps some of {own} to names such as "conv/weights", '
                f"not {shares!r:.100}."
            )
        layer["shares"] = shares
    return layer | _route_settings(given, name, {"->": forward, "<-": gradient})


def _route_settings(given: dict[str, Any], name: str, classes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the keywords of the forward unit under ``"->"``, and those of the gradient unit under ``"<-"``.

    A key beside ``"type"`` goes to each unit that accepts it, and overrides the same key under an arrow.
    """
    accepted = {arrow: keywords_of(cls) - {"name"} if cls else set() for arrow, cls in classes.items()}
    settings = {arrow: as_dict(given.get(arrow), f'"{arrow}" of the layer {name!r}') for arrow in classes}
    for arrow, other in (("->", "<-"), ("<-", "->")):
        for key in settings[arrow]:
            if key in accepted[arrow]:
                continue
            if key in _STRUCTURE_KEYS:
                hint = 'It belongs beside "type".'
            elif key in accepted[other]:
                hint = f'It belongs under "{other}".'
            else:
                hint = nearest_hint(key, accepted[arrow])
            raise UnknownKeywordError(f'The layer {name!r} takes no {key!r} under "{arrow}". {hint}')
    for key in (key for key in given if key not in _STRUCTURE_KEYS):
        if not (arrows := [arrow for arrow in classes if key in accepted[arrow]]):
            hint = nearest_hint(key, [*_STRUCTURE_KEYS, *accepted["->"], *accepted["<-"]])
            raise UnknownKeywordError(f"The layer {name!r} takes no keyword {key!r}. {hint}")
        for arrow in arrows:
            settings[arrow][key] = given[key]
    return {
        arrow: {key: _with_python_numbers(value) for key, value in items.items()}
        for arrow, items in settings.items()
    }


def _with_python_numbers(value: Any) -> Any:
    """Return `value` with Python's numbers in place of NumPy's, so that JSON can hold it."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_python_numbers, value))
    if type(value) is dict:
        return {key: _with_python_numbers(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.generic) else value


def _in_running_order(layers: dict[str, dict[str, Any]], inputs: Sequence[str]) -> list[dict[str, Any]]:
    """Return the layers so that each comes after those that it needs, and otherwise as listed."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, layer in layers.items():
        needs = [("takes the input", other) for other in layer["inputs"] if other not in inputs]
        if "tied_to" in layer:
            needs.append(("is tied to", layer["tied_to"]))
        needs += [("shares with", key.partition("/")[0]) for key in layer.get("shares", {}).values()]
        for relation, other in needs:
            if other not in layers:
                hint = nearest_hint(other, {*inputs, *layers} - {name})
                raise GraphError(
                    f"The layer {name!r} {relation} {other!r}, but no layer has that name. {hint}"
                )
        sorter.add(name, *(other for _, other in needs))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise GraphError(f"The layers form a cycle: {' > '.join(map(repr, error.args[1]))}.") from None
    position = {name: number for number, name in enumerate(layers)}
    # Of the layers that could run next, the heap gives the one that is listed first.
    ready: list[tuple[int, str]] = []
    ordered = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (position[name], name))
        _, name = heapq.heappop(ready)
        ordered.append(layers[name])
        sorter.done(name)
    return ordered
