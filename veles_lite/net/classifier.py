"""Finds a net's classifier: the layers that give its class scores, and the layers that follow them.

An imported model does not say whether it ends in a classifier or is a backbone, whose output is features. So
these functions judge by the layers' types and shapes. `heads` uses them to replace a classifier.
"""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, NamedTuple

from veles_lite.net.layer import traits_of
from veles_lite.net.node import Node
from veles_lite.net.shapes import awaiting_size, last_dense, size_setting

if TYPE_CHECKING:
    from veles_lite.net.net import Net

#: The types of the layers that are applied to class scores, and hardly ever to features.
_SCORE_READING_TYPES = (
    "activation_softmax",
    "activation_log_softmax",
    "activation_sigmoid",
    "_probabilities",
)


class Head(NamedTuple):
    """The end of a net."""

    #: The layers that give class scores. There are several where scores are summed, as in an FCN.
    classifiers: list[Node]
    #: The layers from there to the output, in running order.
    tail: list[Node]

    @property
    def output(self) -> str:
        """The name of the head's last layer."""
        return [*self.classifiers, *self.tail][-1].name


def classifier_of(net: Net) -> Node | None:
    """Return the dense or convolutional layer that gives the net's scores, or None for a backbone."""
    if awaiting := awaiting_size(net):
        return awaiting[-1]
    if not net.is_imported and (dense := last_dense(net)) is not None:
        return dense
    head = head_at(net, main_output(net))
    return None if head is None else head.classifiers[-1]


def main_output(net: Net) -> str:
    """Return the first output that is a vector, or else the first that has a classifier, or else the last."""
    candidates = [name for name in net.outputs if is_vector(net, name)]
    candidates = candidates or [name for name in net.outputs if head_at(net, name)]
    return candidates[0] if candidates else net.outputs[-1]


def head_at(net: Net, output: str) -> Head | None:
    """Return the head that gives `output`, or None if that holds a backbone's features."""
    head = last_layers(net, output)
    if head is None:
        return None
    first, *others = head.classifiers
    is_chain = all(len(node.inputs) == 1 for node in head.tail)
    if not (is_chain or others or has_scores(net, head)):  # It may be a normalised embedding.
        return None
    if not others and is_vector(net, first.name):
        # A backbone may end in a wide dense layer with an activation, such as BERT's pooler.
        inputs, outputs = (math.prod(net.value_of(name).sample_shape) for name in (*first.inputs, first.name))
        return head if outputs < inputs or _is_linear(first, head) or has_scores(net, head) else None
    return head if all(_gives_scores(net, node, head) for node in head.classifiers) else None


def last_layers(net: Net, output: str, past_parameters: bool = False) -> Head | None:
    """Return the last dense or convolutional layers before `output`, with the layers that follow them.

    The result is None if a following layer has parameters, unless `past_parameters` allows that.
    """
    reached, classifiers, tail = {output}, list[Node](), list[Node]()
    for node in reversed(net.nodes):
        if node.name not in reached:
            continue
        if _is_dense_or_convolutional(node):
            classifiers.insert(0, node)
        elif node.borrows_from or (node.parameters and not past_parameters):
            return None
        else:
            tail.insert(0, node)
            reached.update(node.inputs)
    return Head(classifiers, tail) if classifiers and reached.isdisjoint(net.inputs) else None


def has_scores(net: Net, head: Head) -> bool:
    """Return whether the signature, or a layer such as a softmax, treats the head's output as scores."""
    recorded = (each for each in net.source.signature.outputs if each.layer == head.output)
    if any(each.meaning is not None or each.class_names for each in recorded):
        return True
    return any(map(reads_scores, head.tail)) or head.classifiers[-1].settings.get("activation") == "sigmoid"


def reads_scores(node: Node) -> bool:
    """Return whether the layer is a softmax, an argmax or the like, whose input is class scores."""
    return node.type in _SCORE_READING_TYPES or node.settings.get("operation") == "argmax"


def is_vector(net: Net, name: str) -> bool:
    """Return whether a sample of the value `name` has at most one axis longer than 1."""
    shape = net.value_of(name).sample_shape
    return math.prod(shape) == max(shape, default=1)


def _is_dense_or_convolutional(node: Node) -> bool:
    # An embedding has a size setting too. Only dense and convolutional layers also have an activation.
    return size_setting(node) is not None and hasattr(node.unit_class, "ACTIVATION")


def _gives_scores(net: Net, node: Node, head: Head) -> bool:
    """Return whether a layer that runs at each pixel or step is a classifier, and not part of a backbone."""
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
        is_upsampled = math.prod(output.sample_shape[:-1]) > math.prod(x.sample_shape[:-1])
        return is_pointwise or narrows or is_upsampled
    # SqueezeNet applies a ReLU to its scores before it pools them. Backbones do the same to their features,
    # but their last layer has more channels than its input, where a classifier has fewer.
    source = node.inputs[0]
    follows_dropout = source in net and traits_of(net[source].layer).identity_in_evaluation
    looks_like_classifier = narrows or follows_dropout or "classif" in node.name.lower()
    return is_pointwise and looks_like_classifier and is_vector(net, head.output)


def _is_linear(node: Node, head: Head) -> bool:
    """Return whether no activation follows the layer. A formula may scale or shift, as by a temperature."""
    activation = node.settings.get("activation") or node.unit_class.ACTIVATION
    has_function = any(  # The pattern finds a call in a formula, such as "tanh(".
        str(each.type).startswith("activation_") or re.search(r"\w\(", each.settings.get("formula", ""))
        for each in head.tail
    )
    return activation == "linear" and not has_function
