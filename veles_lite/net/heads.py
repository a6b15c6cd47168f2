"""Gives a net a new classifier, or selects and reorders the classes of the one that it has.

A head is the classifier together with the layers after it. Its output is a vector if it has scores for each
sample, and a map if it has scores for each pixel or step.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net.classifier import (
    Head,
    classifier_of,
    has_scores,
    head_at,
    is_vector,
    last_layers,
    main_output,
    reads_scores,
)
from veles_lite.net.layer import SIZE
from veles_lite.net.node import Node
from veles_lite.net.passes import drop_unused
from veles_lite.net.registry import forward_class
from veles_lite.net.shapes import awaiting_size, last_dense, size_setting, with_shapes
from veles_lite.net.source import source_after_training

if TYPE_CHECKING:
    from veles_lite.net.net import Net

#: The name of the layer that averages over pixels or steps before an added head.
POOLING = "head_pooling"
#: A stand-in for the number of classes, to find a new head's shapes. No other axis is likely to match it.
_PLACEHOLDER_SIZE = 1009
#: The fields of a node that has no shapes or weights yet.
_UNSIZED: dict[str, Any] = {"output": None, "parameters": {}, "state": None, "frozen": False}
#: The settings that a new convolutional classifier takes from the old one.
_CONV_SETTINGS: tuple[str, ...] = (
    "kx",
    "ky",
    "sliding",
    "dilation",
    "padding",
    "output_padding",
    "include_bias",
)
#: The setting that gives each type of classifier its number of classes.
_SIZE_SETTINGS = {"all2all": SIZE, "dense": SIZE} | dict.fromkeys(("conv", "conv1d", "deconv"), "n_kernels")


def with_new_head(net: Net, per_pixel: bool | None = None) -> Net:
    """Return `net` with a new classifier, whose size the data will decide.

    It gives scores for each pixel or step if `per_pixel`, and otherwise for each sample. With None, it is of
    the same kind as the old classifier.
    """
    if awaiting := awaiting_size(net):  # The head is new already, but may not match `per_pixel`.
        if per_pixel in (None, gives_maps(net)):
            return _resized_to_input(net) if per_pixel else _with_unsized(net, awaiting)
        net = _with_placeholder_size(net)
        return _with_added_head(net, awaiting[-1].inputs[0], bool(per_pixel), awaiting[-1].gradient_settings)
    output = main_output(net)
    # In a net that was not imported, the last dense layer is the head.
    if not net.is_imported and (dense := last_dense(net)) and not (per_pixel and is_vector(net, output)):
        return _with_unsized(net, [dense])
    head, has_maps = head_at(net, output), not is_vector(net, output)
    if head is None or (per_pixel is False and has_maps and not has_scores(net, head)):
        # This is a backbone, so a head is added to its features.
        while output in net and (reads_scores(net[output]) or _flattens_scores(net, net[output])):
            output = net[output].inputs[0]
        return _with_added_head(net, output, bool(per_pixel))
    if per_pixel in (None, has_maps) and (new := _with_head_like(net, head, bool(per_pixel))) is not None:
        return new
    return _with_added_head(net, head.classifiers[-1].inputs[0], has_maps if per_pixel is None else per_pixel)


def gives_maps(net: Net) -> bool:
    """Return whether the net gives values for each pixel or step. Its head need not have a size yet."""
    net = _with_placeholder_size(net)
    return not is_vector(net, main_output(net))


def is_subsampled(net: Net) -> bool:
    """Return whether the net gives an image that is smaller than its input by a whole factor."""
    x, y = next(iter(net.inputs.values())), _with_placeholder_size(net).value_of(net.outputs[0])
    sides = zip(x.shape[1:3], y.shape[1:3], strict=False)
    return x.axes == y.axes == "NHWC" and all(
        full >= 2 * small and full % small == 0 for full, small in sides
    )


def with_classes(net: Net, rows: Sequence[int | None]) -> Net:
    """Return the net whose class `i` is the class `rows[i]` of `net`.

    A row of None makes a new class, which starts from the mean weights of the others.
    """
    head = last_layers(net, main_output(net)) if classifier_of(net) else None
    if head is None or any(node.borrows_from or node.state is None for node in head.classifiers):
        raise ConfigError("The net has no classifier of its own, whose classes could be chosen.")
    count = net.value_of(head.classifiers[-1].name).channels
    if not rows or not all(row is None or 0 <= row < count for row in rows):
        raise ConfigError(f"The net has {count} classes, so {list(rows)!s:.100} are not some of them.")
    tail = (_adapted_to_classes(node, count, len(rows)) for node in head.tail)
    new = net.replace(*(_with_rows(node, rows, count) for node in head.classifiers), *tail)
    try:
        new = with_shapes(drop_unused(new.changed(outputs=[head.output])))
    except BadFormatError as error:
        raise ConfigError(f"What follows the net's classifier needs all {count} classes. {error}") from None
    # The output keeps the layout of the net's source, with the new number of classes.
    source = source_after_training(net, new)
    if (arrangement := net.source.outputs.get(head.output)) is not None and arrangement.factors == (count,):
        shape = tuple(len(rows) if size == count else size for size in arrangement.shape)
        source = source.changed(
            outputs={head.output: arrangement._replace(shape=shape, factors=(len(rows),))}
        )
    new, old = new.changed(source=source), net.signature.output
    known = [old.class_names[row] for row in rows if row is not None and old.class_names]
    names = tuple(known) if len(known) == len(rows) else None
    return new.with_signature(new.signature.with_output(meaning=old.meaning, class_names=names))


def _new_node(net: Net, name: str, kind: str, source: str, settings: dict[str, Any]) -> Node:
    """Return a built-in layer that reads `source`. Its `name` gets a number if `net` already has it."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in net and name not in net.inputs)
    return Node(name, kind, forward_class(kind), (source,), settings)


def _with_unsized(net: Net, heads: Iterable[Node]) -> Net:
    """Return `net` with the sizes of `heads` left to the data, and no weights from there on."""
    for head in heads:
        net = net.replace(head.changed(settings={**head.settings, str(size_setting(head)): None}))
        net = net.replace(*(net[name].changed(**_UNSIZED) for name in net.reached_from(head.name)))
    return net


def _with_placeholder_size(net: Net) -> Net:
    """Return `net` with shapes throughout, as if a head without a size had `_PLACEHOLDER_SIZE` classes."""
    if not (heads := awaiting_size(net)):
        return net
    sized = (
        node.changed(settings={**node.settings, str(size_setting(node)): _PLACEHOLDER_SIZE}) for node in heads
    )
    return with_shapes(net.replace(*sized))


def _cut_at(net: Net, outputs: Sequence[str]) -> Net:
    """Return the part of `net` that leads to `outputs`."""
    return drop_unused(net.changed(net.source.changed(outputs={}), outputs=outputs))


def _ending_in(net: Net, node: Node) -> Net:
    """Return `net` with `node` added as its only output."""
    return net.changed(nodes=[*net.nodes, node], outputs=[node.name])


def with_appended(net: Net, name: str, kind: str, **settings: Any) -> Net:
    """Return `net` with a built-in layer of the type `kind` after its output."""
    return _ending_in(net, _new_node(net, name, kind, net.outputs[0], settings))


def _with_head_like(net: Net, head: Head, to_input_size: bool) -> Net | None:
    """Return `net` with new classifiers like those of `head`, or None if they would not fit.

    The pooling, resizing and sums that followed the old classifiers stay. The rest, such as a softmax or a
    reshape, was made for the old classes and is dropped.
    """
    new = _cut_at(net, [node.inputs[0] for node in head.classifiers])
    names = {}  # For each layer of the old head, the name of the new layer that replaces it.
    for old in head.classifiers:
        # The new classifier has no activation, so "conv_relu" becomes "conv".
        base_type, kept = str(old.type).partition("_")[0], _CONV_SETTINGS
        if base_type == "softmax" or (is_vector(net, old.inputs[0]) and is_vector(net, old.name)):
            base_type, kept = "all2all", ("include_bias",)
        if base_type not in _SIZE_SETTINGS:
            return None
        settings = {key: old.settings[key] for key in kept if key in old.settings}
        settings[_SIZE_SETTINGS[base_type]] = None
        new = _ending_in(new, _new_node(new, old.name, base_type, old.inputs[0], settings))
        names[old.name] = new.outputs[0]
    for old in head.tail:  # Only sums and resampling are kept.
        inputs = tuple(dict.fromkeys(names[name] for name in old.inputs))
        if len(inputs) > 1:
            new = _ending_in(new, _new_node(new, old.name, "add", inputs[0], {}).changed(inputs=inputs))
        elif _resamples(net, old):  # A reshape gets -1 for the number of classes, which is not known yet.
            resampling = _adapted_to_classes(old, net.value_of(old.name).channels, new_count=-1)
            new = _ending_in(new, resampling.changed(inputs=inputs, **_UNSIZED))
        names[old.name] = old.name if old.name in new else inputs[0]
    new = drop_unused(new.changed(outputs=[names[head.output]]))
    # The new head is good if it ends with one channel for each class, and gives scores for each pixel exactly
    # if the old one did.
    with contextlib.suppress(BadFormatError):
        y = _with_placeholder_size(new).value_of(new.outputs[0])
        if y.channels == _PLACEHOLDER_SIZE and gives_maps(new) != is_vector(net, head.output):
            if math.prod(y.sample_shape) == _PLACEHOLDER_SIZE and y.axes != "NC":
                return with_appended(new, "head_scores", "reshape", shape=(-1,))
            new = _resized_to_input(new) if to_input_size else new
            return _with_layout_of(new, net, head.output) if y.axes != "NC" else new
    return None


def _with_layout_of(net: Net, old: Net, name: str) -> Net:
    """Return `net` with its map's channels on the axis where the output `name` of `old` has them."""
    if name not in old.source.outputs:
        return net
    arrangement = old.source.outputs[name]
    if old.value_of(name).channels == 1 and old.signature.input.layout in ("NCHW", "NCT"):
        # A single channel does not show which axis it is, so the output follows the channels-first input.
        arrangement = arrangement._replace(order=(1, 0))
    return net.changed(net.source.changed(outputs={net.outputs[0]: arrangement}))


def _resamples(net: Net, node: Node) -> bool:
    """Return whether the layer changes the number of pixels or steps, and keeps the channels."""
    x, y = net.value_of(node.inputs[0]), net.value_of(node.name)
    keeps_channels = x.channels == y.channels and y.axes.endswith("C")
    return keeps_channels and x.shape != y.shape and not is_vector(net, node.inputs[0])


def _flattens_scores(net: Net, node: Node) -> bool:
    """Return whether the layer only reshapes the output of a softmax or the like."""
    return node.type == "reshape" and node.inputs[0] in net and reads_scores(net[node.inputs[0]])


def _with_added_head(
    net: Net, features: str, per_pixel: bool, gradient_settings: Mapping[str, Any] | None = None
) -> Net:
    """Return `net` up to the layer `features`, followed by a new dense layer."""
    while per_pixel and is_vector(net, features):
        if features in net.inputs:
            raise ConfigError("The net has no pixels or steps for which a new head could give scores.")
        features = net[features].inputs[0]
    new, x = _cut_at(net, [features]), net.value_of(features)
    if not per_pixel and not is_vector(net, features):
        over: dict[str, Any] = {"operation": "mean", "axes": tuple(range(1, len(x.shape) - 1))}
        kind, settings = ("global_avg_pooling", {}) if x.axes == "NHWC" else ("reduce", over)
        new = with_shapes(with_appended(new, POOLING, kind, **settings))
    sized = {SIZE: None, "include_bias": True}
    head = _new_node(new, "head", "dense" if per_pixel else "all2all", new.outputs[0], sized)
    new = _ending_in(new, head.changed(gradient_settings=gradient_settings or {}))
    return _resized_to_input(new) if per_pixel else new


def _resized_to_input(net: Net) -> Net:
    """Return `net` with its scores resized to the pixels or steps of its input."""
    x, y = next(iter(net.inputs.values())), _with_placeholder_size(net).value_of(net.outputs[0])
    wanted, actual = x.sample_shape[:-1] if x.axes.endswith("C") else x.sample_shape, y.sample_shape[:-1]
    if len(wanted) != len(actual):
        raise ConfigError(
            f"The net's features are {y.with_samples(actual)} and its input is {x}, so a new head cannot "
            "give scores for each pixel. Take a model whose output is a map."
        )
    if wanted == actual:
        return net
    return with_appended(
        net, "head_resizing", "resize", size=wanted, mode="linear", axes=tuple(range(1, len(actual) + 1))
    )


def _adapted_to_classes(node: Node, count: int, new_count: int) -> Node:
    """Return a layer that follows a classifier, adapted from `count` classes to `new_count`."""
    shape = list(node.settings.get("shape", ())) if node.type == "reshape" else []
    if count not in shape:
        return node
    class_axis = max(axis for axis, size in enumerate(shape) if size == count)
    shape[class_axis] = new_count
    return node.changed(settings={**node.settings, "shape": tuple(shape)})


def _with_rows(node: Node, rows: Sequence[int | None], count: int) -> Node:
    """Return the classifier `node` with the weights of just the `rows` among its `count` classes."""

    def select_rows(values: np.ndarray) -> np.ndarray:
        return np.stack([values.mean(0) if row is None else values[row] for row in rows])

    state = dict(node.state or {})
    weights = state["weights"]
    if node.settings.get("groups", 1) != 1:
        raise ConfigError(f"The classifier {node.name!r} has groups, so its classes cannot be chosen.")
    if (is_transposed := getattr(node.layer, "is_transposed", None)) is None:
        raise ConfigError(
            f"The classifier {node.name!r} is no built-in dense or convolutional layer, "
            "so its classes cannot be chosen."
        )
    if is_transposed:  # The classes are the last axis of the weights, not the first.
        columns = select_rows(weights.reshape(-1, count).T).T
        state["weights"] = np.ascontiguousarray(columns).reshape(len(weights), -1)
    else:
        state["weights"] = select_rows(weights)
    if "bias" in node.parameters:
        state["bias"] = select_rows(state["bias"])
    return node.changed(settings={**node.settings, str(size_setting(node)): len(rows)}, state=state)
