"""The passes that simplify a net: each returns a net that computes the same outside training, with less work.

"Pass" is meant as in a compiler. When two nodes become one, that one keeps the name of the first, so its
parameters can still be matched with the original net's by name. If folding has changed their values, they
no longer match, and the node is frozen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from veles_lite.net.layer import traits_of
from veles_lite.net.node import Node

if TYPE_CHECKING:
    from veles_lite.net.net import Net


def drop_unused(net: Net) -> Net:
    """Return the net without the layers on which no output depends."""
    needed = set(net.outputs)
    for node in reversed(net.nodes):
        if node.name in needed:
            needed.update(node.dependencies)
    return net.changed(nodes=[node for node in net.nodes if node.name in needed])


def drop_identities(net: Net) -> Net:
    """Return the net without the layers that change nothing outside training, such as dropout."""
    for name in [node.name for node in net.nodes if traits_of(node.unit_class).identity_in_evaluation]:
        if not _is_borrowed_from(net, name):
            net = net.bypassing(name)
    return net


def fold_scalings(net: Net) -> Net:
    """Return the net with each scale and shift, such as batch norm, folded into the weights before it."""

    def merge(source: Node, node: Node) -> Node | None:
        scaling = None if node.shares or source.shares else node.layer.as_scaling(node)
        folded = None if scaling is None else source.layer.with_scaling(source, scaling)
        return folded and folded.changed(frozen=True)

    return _merge_pairs(net, merge)


def fuse_activations(net: Net, trainable: bool = False) -> Net:
    """Return the net with each activation layer made the activation of the layer before it.

    If the net is to stay `trainable`, this is done only where that layer's gradient unit can differentiate
    the function.
    """

    def merge(source: Node, node: Node) -> Node | None:
        activation = node.layer.as_activation(node)
        if activation is None or (trainable and not source.layer.learns_through(activation)):
            return None
        return source.layer.with_activation(source, activation)

    return _merge_pairs(net, merge)


PASSES = (drop_unused, drop_identities, fold_scalings, fuse_activations)


def for_inference(net: Net) -> Net:
    """Return the net after all passes."""
    for simplify in PASSES:
        net = simplify(net)
    return net


def _merge_pairs(net: Net, merge: Callable[[Node, Node], Node | None]) -> Net:
    """Replace each pair of consecutive nodes with the single node that `merge` returns for them, if any.

    A pair stays apart if anything else needs the output of its first node.
    """
    for name in [node.name for node in net.nodes]:
        node = net[name]
        source = node.inputs[0]
        if source in net.inputs or (merged := merge(net[source], node)) is None:
            continue
        if net.users(source) == [node] and source not in net.outputs and not _is_borrowed_from(net, name):
            net = net.replace(merged).bypassing(name)
    return net


def _is_borrowed_from(net: Net, name: str) -> bool:
    """Whether another layer is tied to the layer `name`, or shares its parameters, so that it has to stay."""
    return any(name in user.borrows_from for user in net.users(name))
