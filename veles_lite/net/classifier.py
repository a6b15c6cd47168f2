"""Finding the layers that give a net's class scores, and what follows them."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, NamedTuple

from veles_lite.net.node import Node
from veles_lite.net.shapes import awaiting_size, last_dense, size_setting

if TYPE_CHECKING:
    from veles_lite.net.net import Net

_OF_SCORES = ("activation_softmax", "activation_log_softmax", "activation_sigmoid", "_probabilities")


class Head(NamedTuple):
    """The end of a net: its classifiers, of which there are several where scores are summed, and the rest."""

    classifiers: list[Node]
    #: The layers from there to the output, in running order. They have no parameters.
    tail: list[Node]

    @property
    def output(self) -> str:
        return [*self.classifiers, *self.tail][-1].name


def classifier_of(net: Net) -> Node | None:
    """The dense or convolutional layer that gives the net's scores. An imported backbone has none."""
    if awaiting := awaiting_size(net):
        return awaiting[-1]
    if not net._source.inputs and (dense := last_dense(net)) is not None:
        return dense
    head = head_at(net, main_output(net))
    return None if head is None else head.classifiers[-1]


def main_output(net: Net) -> str:
    """The first output that is a vector for each sample, or else that has a classifier, or else the last."""
    vectors = [name for name in net.outputs if is_vector(net, name)]
    return next(iter(vectors or [name for name in net.outputs if head_at(net, name)]), net.outputs[-1])


def head_at(net: Net, output: str) -> Head | None:
    """The head that gives `output`, or None if that holds a backbone's features."""
    head = last_layers(net, output)
    if head is None:
        return None
    first, *others = head.classifiers
    is_chain = all(len(node.inputs) == 1 for node in head.tail)
    if not (is_chain or others or has_scores(net, head)):  # Such as an embedding that is normalised.
        return None
    if not others and is_vector(net, first.name):
        # A backbone may end in a wide dense layer with an activation, such as BERT's pooler.
        inputs, outputs = (math.prod(net.value_of(name).sample_shape) for name in (*first.inputs, first.name))
        return head if outputs < inputs or _is_linear(first, head) or has_scores(net, head) else None
    return head if all(_gives_scores(net, node, head) for node in head.classifiers) else None


def last_layers(net: Net, output: str) -> Head | None:
    """The last dense or convolutional layers before `output`, unless anything after them has parameters."""
    reached, classifiers, tail = {output}, list[Node](), list[Node]()
    for node in (node for node in reversed(net.nodes) if node.name in reached):
        if size_setting(node) and hasattr(node.unit_class, "ACTIVATION"):  # An embedding has a size too.
            classifiers.insert(0, node)
        elif node.parameters or node.partners:
            return None
        else:
            tail.insert(0, node)
            reached.update(node.inputs)
    return Head(classifiers, tail) if classifiers and reached.isdisjoint(net.inputs) else None


def has_scores(net: Net, head: Head) -> bool:
    """Whether the signature takes the head's output for scores, or a layer such as a softmax does."""
    recorded = (each for each in net._source.signature.outputs if each.layer == head.output)
    if any(each.meaning is not None or each.class_names for each in recorded):
        return True
    return any(map(reads_scores, head.tail)) or head.classifiers[-1].settings.get("activation") == "sigmoid"


def reads_scores(node: Node) -> bool:
    return kind_of(node) in _OF_SCORES or node.settings.get("operation") == "argmax"


def kind_of(node: Node) -> str:
    """The layer's type, without the prefix that tells a built-in one from a user's of the same name."""
    return str(node.type).rpartition(".")[2]


def is_vector(net: Net, name: str) -> bool:
    shape = net.value_of(name).sample_shape
    return math.prod(shape) == max(shape, default=1)


def _gives_scores(net: Net, node: Node, head: Head) -> bool:
    """Whether a layer that runs at each pixel or step is a classifier, and not the last of a backbone."""
    if any(size_setting(net[name]) for name in net.reached_from(node.name) - {node.name}):
        return False
    if has_scores(net, head):
        return True
    x, y, output = (net.value_of(name) for name in (node.inputs[0], node.name, head.output))
    if y.channels != output.channels and output.axes.endswith("C"):
        return False
    is_pointwise = node.settings.get("kx") == node.settings.get("ky", 1) == 1 or is_vector(net, node.name)
    narrows = y.channels < x.channels
    if _is_linear(node, head):
        return is_pointwise or narrows or math.prod(output.sample_shape[:-1]) > math.prod(x.sample_shape[:-1])
    # SqueezeNet rectifies its scores before it pools them. So do backbones, whose last layer widens.
    follows_dropout = node.inputs[0] in net and net[node.inputs[0]].layer.TRAITS.identity_in_evaluation
    is_marked = narrows or follows_dropout or "classif" in node.name.lower()
    return is_pointwise and is_marked and is_vector(net, head.output)


def _is_linear(node: Node, head: Head) -> bool:
    """Whether no function follows the layer. A formula may scale or add, as by a temperature."""
    activation = node.settings.get("activation") or node.unit_class.ACTIVATION
    has_function = any(
        kind_of(each).startswith("activation_") or re.search(r"\w\(", each.settings.get("formula", ""))
        for each in head.tail
    )
    return activation == "linear" and not has_function
