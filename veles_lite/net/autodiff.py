"""The backward pass of a net: which layers need a gradient unit, and which gradients flow into each.

As in ``err_output``, "errors" are gradients of the loss with respect to a layer's input or output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from veles_lite.error import GraphError
from veles_lite.net.node import Node
from veles_lite.net.registry import gradient_class

if TYPE_CHECKING:
    from veles_lite.net.net import Net


class ErrorSource(NamedTuple):
    """Names the gradient at one input of `layer`, or at one output of the net if `layer` is None."""

    layer: str | None
    position: int


class Step(NamedTuple):
    """The step of the backward pass that goes back through one node."""

    node: Node
    #: The gradients whose sum is the gradient at the node's output.
    errors: list[ErrorSource]
    #: Whether the gradients at the node's inputs are needed too.
    passes_errors: bool


class Backward(NamedTuple):
    """The backward pass of a net."""

    #: The steps in running order, so the last layer comes first.
    steps: list[Step]
    #: For each input of the net, the gradients whose sum is the gradient there.
    at_inputs: dict[str, list[ErrorSource]]


def differentiate(net: Net, wanted: Collection[str] | None = None) -> Backward:
    """Return the backward pass that reaches the `wanted` layers and inputs, by default all that it can."""
    passes_errors = _layers_to_differentiate(net, wanted)
    arriving: dict[str, list[ErrorSource]] = defaultdict(list)
    for position, name in enumerate(net.outputs):
        arriving[name].append(ErrorSource(None, position))
    steps = []
    for node in reversed(net.nodes):
        if node.name in passes_errors and (arriving[node.name] or wanted is None):
            steps.append(Step(node, arriving[node.name], passes_errors[node.name]))
            if passes_errors[node.name]:
                for position, source in enumerate(node.inputs):
                    arriving[source].append(ErrorSource(node.name, position))
    return Backward(steps, {name: arriving[name] for name in net.inputs if name in passes_errors})


def _layers_to_differentiate(net: Net, wanted: Collection[str] | None) -> dict[str, bool]:
    """Map each layer that needs a step to whether it must also compute the gradients at its inputs.

    The `wanted` inputs of the net are among the keys too.
    """
    if wanted is None:
        return {node.name: True for node in net.nodes if gradient_class(str(node.type))}
    needed = {name: False for name in net.inputs if name in wanted}
    for node in net.nodes:
        passes = any(source in needed for source in node.inputs)
        if gradient_class(str(node.type)) is not None:
            passes = passes or bool(node.gradient_settings.get("need_err_input"))
            if passes or node.name in wanted:
                needed[node.name] = passes
        elif passes:
            raise GraphError(
                f"The layer {node.name!r} has no gradient unit, so the layers before it cannot learn. "
                f'Write one with MAPPING = "{node.type}", or give those layers "frozen": True.'
            )
    return needed
