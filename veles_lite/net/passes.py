"""Functions from a net to one that computes the same outside training, with less work.

A node that takes over another's work keeps its name, so parameters map to the source's by name. Those that
were changed on the way no longer stand for the source's, and are frozen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from veles_lite.net.node import Node

if TYPE_CHECKING:
    from veles_lite.net.net import Net


def drop_unused(net: Net) -> Net:
    needed = set(net.outputs)
    for node in reversed(net.nodes):
        if node.name in needed:
            needed.update(node.dependencies)
    return net.changed(nodes=[node for node in net.nodes if node.name in needed])


def drop_idle(net: Net) -> Net:
    """Such as dropout."""
    for name in [node.name for node in net.nodes if node.unit_class.TRAITS.identity_in_evaluation]:
        if not _is_partner(net, name):
            net = net.bypassing(name)
    return net


def fold_scalings(net: Net) -> Net:
    """Such as batch normalisation, into the weights before it."""

    def merge(source: Node, node: Node) -> Node | None:
        scaling = None if node.shares or source.shares else node.layer.as_scaling(node)
        folded = None if scaling is None else source.layer.with_scaling(source, scaling)
        return folded and folded.changed(frozen=True)

    return _merged(net, merge)


def fuse_activations(net: Net, trainable: bool = False) -> Net:
    """Into the store of the layer before. If the net is to stay `trainable`, fewer layers can do that."""

    def merge(source: Node, node: Node) -> Node | None:
        activation = node.layer.as_activation(node)
        if activation is None or (trainable and not source.layer.learns_through(activation)):
            return None
        return source.layer.with_activation(source, activation)

    return _merged(net, merge)


PASSES = (drop_unused, drop_idle, fold_scalings, fuse_activations)


def for_inference(net: Net) -> Net:
    for simplify in PASSES:
        net = simplify(net)
    return net


def _merged(net: Net, merge: Callable[[Node, Node], Node | None]) -> Net:
    """Wherever `merge` gives one node for a node and its source, which nothing else may depend on."""
    for name in [node.name for node in net.nodes]:
        node = net[name]
        source = node.inputs[0]
        if source in net.inputs or (both := merge(net[source], node)) is None:
            continue
        if net.users(source) == [node] and source not in net.outputs and not _is_partner(net, name):
            net = net.replace(both).bypassing(name)
    return net


def _is_partner(net: Net, name: str) -> bool:
    return any(name in user.partners for user in net.users(name))
