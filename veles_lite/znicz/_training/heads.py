"""How the end of a net is fitted to the loss and to the data."""

from __future__ import annotations

import math
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.net._layer_list import resolve_layers
from veles_lite.net._protocol import SIZE
from veles_lite.net._registry import built_in_type, forward_class
from veles_lite.net._shapes import head_of
from veles_lite.znicz._common.softmax import APPENDED

#: An entry of a resolved layer list.
Listed = dict[str, Any]


def is_softmax(layer: Listed) -> bool:
    return forward_class(layer["type"])._GIVES_PROBABILITIES


def may_give_logits(net: Net) -> bool:
    output = net.nodes[-1].output
    return output is None or (output.axes == "NC" and output.channels > 1)


def fitted_to_loss(layers: list[Listed], net: Net, under_softmax: bool) -> list[Listed]:
    """The `layers` of `net`, with a softmax after logits, or without a new head's under another loss."""
    *body, last = layers
    if under_softmax and last["type"] == built_in_type("activation_softmax") and may_give_logits(net):
        return [*body, last | {"type": APPENDED, "->": {}, "<-": {}}]  # A second softmax would blunt it.
    if under_softmax and not is_softmax(last):
        return resolve_layers([*layers, {"type": APPENDED, "name": APPENDED}])
    if not under_softmax and last["type"] == "softmax" and net.nodes[-1].output is None:
        return [*body, last | {"type": "all2all"}]
    return layers


def without_softmax(net: Net) -> Net:
    """Without the one that `fitted_to_loss` appended."""
    return net._bypassing(net.outputs[0]) if net.nodes[-1].name == APPENDED else net


def sized_by_data(net: Net) -> str | None:
    """The last dense layer, unless it has been trained, or is a bottleneck with a size of its own."""
    head = head_of(net)
    if head is None or head.state is not None:
        return None
    return head.name if head is net.nodes[-1] or head.settings.get(SIZE) is None else None


def require_fit(net: Net, size: int | tuple[int, ...]) -> None:
    """Refuse a trained head of another size than the data's."""
    last, needed = net.nodes[-1], size if isinstance(size, int) else math.prod(size)
    if last.output is None or (has := math.prod(last.output.sample_shape)) == needed:
        return
    if head_of(net) is last or isinstance(size, int):
        raise ConfigError(
            f"The net's last layer {last.name!r} gives {has:,} values, and the data needs {needed:,}. "
            "Train net.with_new_head() instead."
        )
