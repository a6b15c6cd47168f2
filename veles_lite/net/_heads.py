"""Finding a net's classifier, and giving it a new one."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

from veles_lite.net._node import Node
from veles_lite.net._passes import drop_unused
from veles_lite.net._protocol import SIZE
from veles_lite.net._registry import built_in_type, forward_class
from veles_lite.net._shapes import head_of, with_shapes

if TYPE_CHECKING:
    from veles_lite.net._net import Net


def classifier_of(net: Net) -> Node | None:
    """The layer that gives the net's scores. An imported backbone has none, whatever dense layers it has."""
    if not net._source.inputs or net.nodes[-1].output is None:
        return head_of(net)
    name = main_output(net)
    while name in net and _is_vector(net, name) and len((node := net[name]).inputs) == 1:
        if len(node.parameters.get("weights", ())) == 2:
            return node
        if node.parameters:
            break
        name = node.inputs[0]
    return None


def main_output(net: Net) -> str:
    """The first that is a vector for each sample, such as logits or pooled features; else the last."""
    return next((name for name in net.outputs if _is_vector(net, name)), net.outputs[-1])


def with_new_head(net: Net) -> Net:
    head = classifier_of(net)
    if head is not None and (not net._source.inputs or head.output is None):
        blank: dict[str, Any] = {"output": None, "parameters": {}, "state": None, "frozen": False}
        net = net.replace(head.changed(settings={**head.settings, SIZE: None}))
        return net.replace(*(net[name].changed(**blank) for name in net._reached_from(head.name)))
    # What follows an imported classifier, such as a softmax or a reshape, was made for its old size.
    features = main_output(net) if head is None else head.inputs[0]
    body = drop_unused(net._changed(outputs=[features]))
    added, x = [], body._value(features)
    if head is None and not _is_vector(body, features):
        over = {"operation": "mean", "axes": tuple(range(1, len(x.shape) - 1))}
        kind, settings = ("global_avg_pooling", {}) if x.axes == "NHWC" else ("reduce", over)
        added.append(new_node(body, "head_pooling", kind, features, settings))
    sized = {SIZE: None, "include_bias": head is None or head.settings.get("include_bias", True)}
    name = "head" if head is None else head.name
    added.append(new_node(body, name, "all2all", added[-1].name if added else features, sized))
    source = net._source.changed(outputs={})
    return with_shapes(body._changed(source, nodes=[*body.nodes, *added], outputs=[added[-1].name]))


def _is_vector(net: Net, name: str) -> bool:
    shape = net._value(name).sample_shape
    return math.prod(shape) == max(shape, default=1)


def new_node(net: Net, name: str, kind: str, source: str, settings: dict[str, Any]) -> Node:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name, kind = (
        next(name for name in names if name not in net and name not in net.inputs),
        built_in_type(kind),
    )
    return Node(name, kind, forward_class(kind), (source,), settings)
