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
    """The gradient that the step of `layer` gives for its input `place`; for None, that at an output."""

    layer: str | None
    place: int


class Step(NamedTuple):
    """The gradient of one node."""

    node: Node
    #: What adds up to the gradient at the node's output.
    errors: list[Errors]
    #: Whether the gradients at its inputs are needed too.
    passes_errors: bool


class Backward(NamedTuple):
    #: In running order.
    steps: list[Step]
    #: What adds up to the gradient at each input of the net.
    at_inputs: dict[str, list[Errors]]


def differentiate(net: Net, wanted: Collection[str] | None = None) -> Backward:
    """The steps that lead to the `wanted` layers and inputs. Without those, all that can be taken."""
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
    """The layers that need a step, each with whether it has to pass errors on."""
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
