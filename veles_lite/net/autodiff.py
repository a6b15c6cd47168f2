"""The backward pass of a net: which gradients are needed, and where each takes its errors from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from veles_lite.error import GraphError
from veles_lite.net.node import Node
from veles_lite.net.registry import gradient_class

if TYPE_CHECKING:
    from veles_lite.net.net import Net


class Errors(NamedTuple):
    """The gradient at the input number `place` of `layer`, or, if that is None, at an output of the net."""

    layer: str | None
    place: int


class Step(NamedTuple):
    """The step of the backward pass that goes back through one node."""

    node: Node
    #: The gradients whose sum is the gradient at the node's output.
    errors: list[Errors]
    #: Whether the gradients at the node's inputs are needed too.
    passes_errors: bool


class Backward(NamedTuple):
    """The backward pass of a net."""

    #: The steps in running order, so the last layer comes first.
    steps: list[Step]
    #: For each input of the net, the gradients whose sum is the gradient there.
    at_inputs: dict[str, list[Errors]]


def differentiate(net: Net, wanted: Collection[str] | None = None) -> Backward:
    """Return the backward pass that reaches the `wanted` layers and inputs, by default all that it can."""
    passing = _passing_errors(net, wanted)
    arriving: dict[str, list[Errors]] = defaultdict(list)
    for place, name in enumerate(net.outputs):
        arriving[name].append(Errors(None, place))
    steps = []
    for node in reversed(net.nodes):
        if node.name in passing and (arriving[node.name] or wanted is None):
            steps.append(Step(node, arriving[node.name], passing[node.name]))
            for place, source in enumerate(node.inputs if passing[node.name] else ()):
                arriving[source].append(Errors(node.name, place))
    return Backward(steps, {name: arriving[name] for name in net.inputs if name in passing})


def _passing_errors(net: Net, wanted: Collection[str] | None) -> dict[str, bool]:
    """Return the layers that need a step, each with whether it has to compute its inputs' gradients."""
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
