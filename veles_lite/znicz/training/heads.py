"""How the end of a net is fitted to the loss and to the data."""

from __future__ import annotations

import math
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.net.classifier import kind_of
from veles_lite.net.heads import POOLING, gives_maps, is_subsampled, with_new_head
from veles_lite.net.layer import SIZE, Settings
from veles_lite.net.layer_list import resolve_layers
from veles_lite.net.registry import built_in_type, forward_class
from veles_lite.net.shapes import awaiting_size, last_dense, size_setting
from veles_lite.support.remedies import code, remedy
from veles_lite.tasks import Task
from veles_lite.znicz.compute.softmax import APPENDED

#: An entry of a resolved layer list.
Listed = dict[str, Any]
#: The name of the layer that takes a net's own probabilities back to logits, so that none is applied twice.
LOGITS = "_logits"
#: The floor keeps the gradient finite where a probability has been rounded to 0 or to 1.
_LOGARITHM = "log(max(x0, 1e-30))"
_LOGIT = f"{_LOGARITHM} - log(max(1 - x0, 1e-30))"


def is_softmax(layer: Listed) -> bool:
    return forward_class(layer["type"]).GIVES_PROBABILITIES


def may_give_logits(net: Net) -> bool:
    output = net.nodes[-1].output
    return output is None or (output.axes == "NC" and output.channels > 1)


def fitted_to_loss(
    layers: list[Listed], net: Net, under_softmax: bool, activation: str | None
) -> list[Listed]:
    """The `layers` of `net` with the end that the loss needs.

    `activation` is the softmax or sigmoid that the loss applies itself, as prediction then does.
    """
    *body, last = layers
    if under_softmax and last["type"] == built_in_type("activation_softmax") and may_give_logits(net):
        return [*body, last | {"type": APPENDED, "->": {}, "<-": {}}]  # A second softmax would blunt it.
    if is_softmax(last):
        is_needless = not under_softmax and last["type"] == "softmax" and net.nodes[-1].output is None
        return [*body, last | {"type": "all2all"}] if is_needless else layers
    added = []
    if under_softmax:
        activation = "softmax"
    if activation and net.outputs == (last["name"],) and net.signature.output.is_probability:
        formula = _LOGIT if activation == "sigmoid" else _LOGARITHM
        added.append({"type": built_in_type("expression"), "name": LOGITS, "formula": formula})
    if under_softmax:
        added.append({"type": APPENDED, "name": APPENDED})
    return resolve_layers([*layers, *added]) if added else layers


def without_softmax(net: Net) -> Net:
    """The net without the layers that `fitted_to_loss` has appended."""
    for name in (APPENDED, LOGITS):
        if net.nodes[-1].name == name:
            net = net.bypassing(name)
    return net


def with_head_for(net: Net, task: type[Task]) -> Net:
    """`net`, unless it has a new head for each sample and `task` classifies each pixel, or the reverse.

    Tags and numbers may be for either, which only the data tells.
    """
    if not ((task.HAS_LABELS or task.PER_PIXEL) and _has_new_head(net)):
        return net
    fits = gives_maps(net) == task.PER_PIXEL and not is_subsampled(net)
    return net if fits else with_new_head(net, task.PER_PIXEL)


def _has_new_head(net: Net) -> bool:
    """Whether `with_new_head` chose the head's kind. A dense layer in a user's list is the user's choice."""
    return bool(awaiting_size(net) and (net._source.inputs or POOLING in net or last_dense(net) is None))


def sizes_from_data(net: Net, size: int | tuple[int, ...]) -> dict[str, Settings]:
    """The settings, by layer name, that make `net` give samples of `size`.

    They are for a new head, and for a last dense layer that has not been trained.
    """
    last, sizes = net.nodes[-1], {}
    is_untrained = last is last_dense(net) and last.state is None
    for node in awaiting_size(net) or ([last] if is_untrained else []):
        setting = str(size_setting(node))
        is_whole = setting == SIZE and (node is last or kind_of(node) != "dense")
        sizes[node.name] = {setting: size if is_whole or isinstance(size, int) else size[-1]}
    return sizes


def require_fit(net: Net, size: int | tuple[int, ...]) -> None:
    """Refuse a trained head of another size than the data's, and a new one of another kind."""
    if _has_new_head(net):
        _require_kind(net, (size,) if isinstance(size, int) else size)
    last, needed = net.nodes[-1], size if isinstance(size, int) else math.prod(size)
    if last.output is None or (has := math.prod(last.output.sample_shape)) == needed:
        return
    if last_dense(net) is last or isinstance(size, int):
        advice = remedy(
            "Train {} instead.", code("net.with_new_head()"), otherwise="`veles-lite finetune` replaces it."
        )
        raise ConfigError(
            f"The net's last layer {last.name!r} gives {has:,} values, and the data needs {needed:,}. "
            f"{advice}"
        )


def _require_kind(net: Net, shape: tuple[int, ...]) -> None:
    if gives_maps(net):
        fits, has = len(shape) > 1, "pixel or step"
    else:
        (x,) = net.inputs.values()
        fits, has = x.axes != "NHWC" or shape[:2] != x.sample_shape[:2], "sample"
    if not fits:
        other = code(f"net.with_new_head(per_pixel={not gives_maps(net)})")
        advice = remedy("Train {} instead.", other, otherwise="Take a model of the other kind.")
        raise ConfigError(
            f"The net's new head gives values for each {has}, and a sample's targets have the shape {shape}. "
            f"{advice}"
        )
