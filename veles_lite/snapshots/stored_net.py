"""A `Net` as the plain data of a snapshot, and back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError, GraphError
from veles_lite.net import Net, Node, Value
from veles_lite.net.layer_list import node_of, resolve_layers, ties_of
from veles_lite.net.provenance import plain
from veles_lite.net.registry import OWN_PREFIX, forward_class, is_built_in_type, is_defined
from veles_lite.net.shapes import with_shapes
from veles_lite.settings import parsed_settings, unstored_settings
from veles_lite.signature import Signature
from veles_lite.snapshots.container import Snapshot, SnapshotError
from veles_lite.snapshots.stored_source import describe_source, stored_source

GIVE_WORKFLOW = "Give its workflow file too: --workflow FILE, or workflow= in Python."
#: A layer may put a setting into its kernels' text, so a stored one is no more than a word.
_WORD = re.compile(r"[\w.-]*")


def describe_net(net: Net, states: Mapping[str, Any], preprocessing: Any = None) -> dict[str, Any]:
    return {
        "dtype": net.dtype.name,
        "inputs": {name: {"shape": list(x.sample_shape), "axes": x.axes} for name, x in net.inputs.items()},
        "outputs": list(net.outputs),
        "output_shape": list(net.value_of(net.outputs[0]).sample_shape),
        "preprocessing": preprocessing,
        "layers": None if unstorable(net) else list(map(describe_layer, net.nodes)),
        "states": dict(states),
        "source": describe_source(net),
        "signature": net.source.signature.to_stored(),
    }


def unstorable(net: Net) -> str | None:
    """What keeps the net's layers from being stored, if anything."""
    for node in net.nodes:
        if node.type is None:
            return f"{node.unit_class.__name__} {node.name!r} was wired by hand"
        for key, value in _own_settings(node).items():
            if not _is_storable(node.unit_class, key, value):
                return f"{key!r} of the layer {node.name!r} is more than numbers and single words"
    return None


def missing_types(snapshot: Snapshot) -> list[str] | None:
    """The layer types that have to be defined first, or None if only its workflow can make the net."""
    with snapshot.trusting():
        if (layers := snapshot.require_net()["layers"]) is None:
            return None
        return sorted({kind for kind in map(_type_of, layers) if not is_defined(kind)})


def stored_inputs(stored: Mapping[str, Any]) -> dict[str, Value]:
    if (dtype := stored["dtype"]) not in ("float32", "float64"):
        raise ValueError(f"a net cannot compute in {dtype!r}")
    return {name: Value.of_samples(x["shape"], dtype, x["axes"]) for name, x in stored["inputs"].items()}


def stored_net(snapshot: Snapshot) -> Net:
    """The net of a snapshot, checked as a user's list of layers is."""
    if (missing := missing_types(snapshot)) is None:
        raise SnapshotError(f"The net of {snapshot.path} was wired by hand. {GIVE_WORKFLOW}")
    if missing:
        names = ", ".join(map(repr, missing))
        raise SnapshotError(
            f"{snapshot.path} has layer types that are not built in: {names}. {GIVE_WORKFLOW}"
        )
    stored = snapshot.require_net()
    try:
        with snapshot.trusting():
            inputs, layers = stored_inputs(stored), stored["layers"]
            listed = resolve_layers(
                list(map(_listed, layers)), list(inputs), [each["name"] for each in layers]
            )
            nodes = [node_of(layer).changed(state=dict(stored["states"][layer["name"]])) for layer in listed]
            net = with_shapes(Net(inputs, nodes, stored["outputs"], snapshot.seed).check())
            for layer in layers:
                _check_shapes(net, net[layer["name"]], tuple(layer["output_shape"]))
            net = net.changed(stored_source(stored.get("source"), net))
            net = net.with_signature(Signature.from_stored(stored["signature"]))
    except SnapshotError:
        raise
    except (BadFormatError, ConfigError, GraphError) as error:
        raise SnapshotError(f"The net of {snapshot.path} cannot be built: {error}") from error
    return net


def _type_of(layer: Mapping[str, Any]) -> str:
    """Return a stored layer's type. A user's type is never read as a later built-in one of the same name."""
    kind = str(layer["type"])
    return OWN_PREFIX + kind if layer.get("is_users") and is_built_in_type(kind) else kind


def describe_layer(node: Node) -> dict[str, Any]:
    assert node.output is not None
    learning = {
        key: value for key, value in node.gradient_settings.items() if _is_storable(object, key, value)
    }
    return {
        "type": node.type,
        "is_users": not is_built_in_type(str(node.type)),
        "name": node.name,
        "inputs": list(node.inputs),
        **ties_of(node),
        "frozen": node.frozen,
        "settings": _with_lists(plain(_own_settings(node))),
        "gradient_settings": _with_lists(plain(learning)),
        "output_shape": list(node.output.sample_shape),
    }


def _listed(layer: Mapping[str, Any]) -> dict[str, Any]:
    listed = {
        key: layer[key] for key in ("type", "name", "inputs", "tied_to", "shares", "frozen") if key in layer
    }
    listed["type"] = _type_of(layer)
    for arrow, field, cls in (
        ("->", "settings", forward_class(listed["type"])),
        ("<-", "gradient_settings", object),
    ):
        for key, value in layer[field].items():
            if not _is_storable(cls, key, value) or isinstance(value, np.ndarray):
                raise ValueError(f"a layer's setting is a number or a word, not {value!r}")
        listed[arrow] = plain(layer[field])
    return listed


def _check_shapes(net: Net, node: Node, output_shape: tuple[int, ...]) -> None:
    if (now := net.value_of(node.name).sample_shape) != output_shape:
        raise BadFormatError(f"{node.name!r} gave {output_shape}, and now gives {now}.")
    for name, shape in node.parameters.items():
        if not isinstance(values := (node.state or {}).get(name), np.ndarray) or values.shape != shape:
            raise BadFormatError(f"{name!r} of {node.name!r} is not an array of the shape {shape}.")


def _own_settings(node: Node) -> dict[str, Any]:
    local = unstored_settings(node.unit_class)
    return {key: value for key, value in node.settings.items() if key not in local}


def _is_storable(cls: type, key: str, value: Any) -> bool:
    try:
        return _is_words(plain(value)) or key in parsed_settings(cls)
    except TypeError:
        return False


def _is_words(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_words, value))
    return bool(_WORD.fullmatch(value)) if isinstance(value, str) else not isinstance(value, dict)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, tuple) else value
