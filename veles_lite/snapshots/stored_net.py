"""Turns a `Net` into the plain data of a snapshot, and back."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError, GraphError
from veles_lite.net import Net, Node, Value
from veles_lite.net.integers import with_integer_inputs
from veles_lite.net.layer_list import node_of, resolve_layers, ties_of
from veles_lite.net.provenance import plain
from veles_lite.net.registry import OWN_PREFIX, forward_class, is_built_in_type, is_defined
from veles_lite.net.shapes import with_shapes
from veles_lite.net.source import Arrangement, Source
from veles_lite.settings import parsed_settings, unstored_settings
from veles_lite.signature import Signature
from veles_lite.snapshots.container import Snapshot, SnapshotError

GIVE_WORKFLOW = "Give its workflow file too: --workflow FILE, or workflow= in Python."
#: A layer may put a setting into its kernels' text, so text in a stored setting may only be one word.
_WORD = re.compile(r"[\w.-]*")
#: The fields of a `Source` that map the net's names to an `Arrangement` each.
_ARRANGEMENT_FIELDS = ("inputs", "outputs", "arrays")


def describe_net(net: Net, states: Mapping[str, Any], preprocessing: Any = None) -> dict[str, Any]:
    """Return the field ``net`` of a snapshot. `states` has the state of each unit of the forward pass."""
    return {
        "dtype": net.dtype.name,
        "inputs": {name: {"shape": list(x.sample_shape), "axes": x.axes} for name, x in net.inputs.items()},
        "outputs": list(net.outputs),
        "output_shape": list(net.value_of(net.outputs[0]).sample_shape),
        "preprocessing": preprocessing,
        "layers": None if unstorable(net) else list(map(describe_layer, net.nodes)),
        "states": dict(states),
        "source": _describe_source(net),
        "signature": net.source.signature.to_stored(),
    }


def unstorable(net: Net) -> str | None:
    """Return the reason why the net's layers cannot be stored, or None if they can."""
    for node in net.nodes:
        if node.type is None:
            return f"{node.unit_class.__name__} {node.name!r} was wired by hand"
        for key, value in _portable_settings(node).items():
            if not _is_storable(node.unit_class, key, value):
                return f"{key!r} of the layer {node.name!r} is more than numbers and single words"
    return None


def missing_types(snapshot: Snapshot) -> list[str] | None:
    """Return the stored layer types that are not defined, or None if the net has no stored layers.

    A net without stored layers was wired by hand, so only its workflow can make it.
    """
    with snapshot.errors_as_damage():
        if (layers := snapshot.require_net()["layers"]) is None:
            return None
        return sorted({kind for kind in map(_type_of, layers) if not is_defined(kind)})


def stored_inputs(stored: Mapping[str, Any]) -> dict[str, Value]:
    """Return the inputs of the net that `describe_net` has described, by name."""
    if (dtype := stored["dtype"]) not in ("float32", "float64"):
        raise ValueError(f"a net cannot compute in {dtype!r}")
    return {name: Value.of_samples(x["shape"], dtype, x["axes"]) for name, x in stored["inputs"].items()}


def needs_workflow_error(snapshot: Snapshot) -> SnapshotError:
    return SnapshotError(f"The net of {snapshot.path} was wired by hand. {GIVE_WORKFLOW}")


def stored_net(snapshot: Snapshot) -> Net:
    """Return the net of a snapshot, with its weights. It is checked as a user's list of layers is."""
    if (missing := missing_types(snapshot)) is None:
        raise needs_workflow_error(snapshot)
    if missing:
        names = ", ".join(map(repr, missing))
        raise SnapshotError(
            f"{snapshot.path} has layer types that are not built in: {names}. {GIVE_WORKFLOW}"
        )
    stored = snapshot.require_net()
    try:
        with snapshot.errors_as_damage():
            inputs, layers = stored_inputs(stored), stored["layers"]
            listed = resolve_layers(
                list(map(_as_list_item, layers)), list(inputs), [each["name"] for each in layers]
            )
            nodes = [node_of(layer).changed(state=dict(stored["states"][layer["name"]])) for layer in listed]
            net = with_shapes(Net(inputs, nodes, stored["outputs"], snapshot.seed).check())
            for layer in layers:
                _check_shapes(net, net[layer["name"]], tuple(layer["output_shape"]))
            net = net.changed(_stored_source(stored.get("source"), net))
            net = with_integer_inputs(net.with_signature(Signature.from_stored(stored["signature"])))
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
    """Return the entry of one layer in the field ``layers``."""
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
        "settings": _with_lists(plain(_portable_settings(node))),
        "gradient_settings": _with_lists(plain(learning)),
        "output_shape": list(node.output.sample_shape),
    }


def _as_list_item(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored layer as an item of a list of layers, or raise `ValueError` for an unsafe setting."""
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
    """Raise `BadFormatError` unless the rebuilt layer has its stored output shape and its parameters."""
    if (now := net.value_of(node.name).sample_shape) != output_shape:
        raise BadFormatError(f"{node.name!r} gave {output_shape}, and now gives {now}.")
    for name, shape in node.parameters.items():
        if not isinstance(values := (node.state or {}).get(name), np.ndarray) or values.shape != shape:
            raise BadFormatError(f"{name!r} of {node.name!r} is not an array of the shape {shape}.")


def _portable_settings(node: Node) -> dict[str, Any]:
    """Return a layer's settings without those that suit only one machine, such as its algorithm."""
    local = unstored_settings(node.unit_class)
    return {key: value for key, value in node.settings.items() if key not in local}


def _is_storable(cls: type, key: str, value: Any) -> bool:
    """Whether a setting holds only numbers and single words, or is text that its layer parses."""
    try:
        return _has_only_numbers_and_words(plain(value)) or key in parsed_settings(cls)
    except TypeError:
        return False


def _has_only_numbers_and_words(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_has_only_numbers_and_words, value))
    return bool(_WORD.fullmatch(value)) if isinstance(value, str) else not isinstance(value, dict)


def _with_lists(value: Any) -> Any:
    """Return `value` with lists in place of its tuples."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, tuple) else value


# What a net remembers of the model that it was imported from


def _describe_source(net: Net) -> dict[str, Any] | None:
    """Describe how an imported net maps to its source, for the layers that it still has."""
    if not (source := net.source).inputs:
        return None
    names = {*net.inputs, *(node.name for node in net.nodes)}
    arranged = {
        field: {
            key: x and _describe_arrangement(x)
            for key, x in getattr(source, field).items()
            if key.partition("/")[0] in names
        }
        for field in _ARRANGEMENT_FIELDS
    }
    return arranged | {"others": source.others, "built_in": list(source.built_in), "aliases": source.aliases}


def _describe_arrangement(x: Arrangement) -> list[Any]:
    """Return an arrangement as a list of its fields. The last two are left out if both are defaults."""
    optional = [x.blocks, (x.batch_axis,)] if x.blocks or x.batch_axis else []
    return [x.name, *map(list, (x.shape, x.factors, x.order, *optional))]


def _is_consistent(x: Arrangement) -> bool:
    """Whether the fields of an arrangement that was read from a file agree with each other."""
    total = math.prod(x.shape)
    if x.blocks:
        count, *indices = x.blocks
        if count <= 0 or total % count or not all(0 <= index < count for index in indices):
            return False
    is_permutation = sorted(x.order) == list(range(len(x.factors)))
    return is_permutation and math.prod(x.factors) == total and 0 <= x.batch_axis <= len(x.shape)


def _stored_source(stored: Mapping[str, Any] | None, net: Net) -> Source:
    """Return the stored `Source` of `net`. One that does not fit raises `ValueError` or the like."""
    if stored is None:
        return Source()
    arrays = {f"{node.name}/{name}": x for node in net.nodes for name, x in (node.state or {}).items()}

    def read_arrangement(field: str, key: str, name: str, *numbers: list[int]) -> Arrangement:
        shape, factors, order, *optional = (tuple(map(int, each)) for each in numbers)
        blocks, (batch_axis,) = optional or ((), (0,))
        arrangement = Arrangement(str(name), shape, factors, order, blocks, batch_axis)
        size = np.size(arrays[key]) if field == "arrays" else math.prod(net.value_of(key).sample_shape)
        if not _is_consistent(arrangement) or arrangement.size != size:
            raise ValueError(f"{key!r} does not fit {name!r} of its source")
        return arrangement

    arranged: dict[str, Any] = {
        field: {key: x and read_arrangement(field, key, *x) for key, x in stored[field].items()}
        for field in _ARRANGEMENT_FIELDS
    }
    others = {name: np.asarray(array) for name, array in stored["others"].items()}
    return Source(
        **arranged,
        others=others,
        built_in=tuple(name for name in stored["built_in"] if name in others),
        aliases={alias: str(name) for alias, name in stored["aliases"].items()},
    )
