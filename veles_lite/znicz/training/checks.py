"""What a `StandardWorkflow` refuses to train."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from veles_lite.error import BadFormatError, ConfigError, UnknownKeywordError
from veles_lite.loader import Loader
from veles_lite.net import Net
from veles_lite.net.input_checks import Admission
from veles_lite.net.layer_list import INPUT, listed
from veles_lite.net.passes import drop_unused
from veles_lite.net.registry import gradient_class
from veles_lite.settings import keywords_of
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.znicz.all2all import All2All
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.reshaping import Reshape
from veles_lite.znicz.training.live_net import net_of
from veles_lite.znicz.training.objective import Listed, is_softmax


def layers_to_train(net: Net) -> tuple[Net, list[Listed]]:
    """A copy of `net` with its starting values, and its layers as a list."""
    if (len(net.inputs), len(net.outputs)) != (1, 1):
        raise ConfigError(
            f"A StandardWorkflow trains a net of one input and one output. This one takes {list(net.inputs)} "
            f"and gives {list(net.outputs)}."
        )
    net = drop_unused(net.without_opaque_nodes().with_state())
    sources = dict.fromkeys(net.inputs, INPUT)
    return net, [
        listed(node) | {"inputs": [sources.get(name, name) for name in node.inputs]} for node in net.nodes
    ]


def check_softmax(layers: list[Listed], under_softmax: bool) -> None:
    last = layers[-1]
    if under_softmax and not is_softmax(last):
        other = remedy(", or give {}", setting("loss_function", "mse"))
        raise ConfigError(
            f"The softmax loss needs a last layer of the type 'softmax', but {last['name']!r} is of "
            f'the type {last["type"]!r}. Add {{"type": "softmax"}}{other}.'
        )
    for layer in filter(is_softmax, layers):
        if not under_softmax or layer is not last:
            raise ConfigError(
                f"{layer['name']!r} is a softmax layer, which learns only as the last layer and under "
                "the softmax loss. Use an 'all2all' layer there."
            )


def check_gd_config(config: Mapping[str, Any], layers: list[Listed]) -> None:
    classes = {gradient_class(layer["type"]) or GradientDescentBase for layer in layers}
    taken = set().union(*map(keywords_of, classes))
    for key in config:
        if key not in taken:
            elsewhere = key in ("clip_norm", "clip_value", "accumulate_steps")
            hint = "It belongs in updater_config." if elsewhere else nearest_hint(key, taken)
            raise UnknownKeywordError(f"gd_config takes no keyword {key!r}. {hint}")


def check_sample_shape(net: Net, shape: tuple[int, ...], forwards: Mapping[str, Any]) -> None:
    """Refuse samples of another `shape` than the net's, if a layer would take their values in a wrong order.

    Convolutions and pooling suit any size. A layer that flattens or reshapes only counts the values.
    """
    ((theirs, wanted),) = net.inputs_as_in_source()
    given, own = _long_axes(shape), _long_axes(wanted.sample_shape)
    if given == own or (len(theirs.order) == 1 and 1 in (len(given), len(own))):
        return
    for node in net.nodes:
        if node.output is None or not isinstance(unit := forwards.get(node.name), All2All | Reshape):
            continue
        has, made_for = (
            _long_axes(unit.input.shape[1:]),
            _long_axes(net.value_of(node.inputs[0]).sample_shape),
        )
        if has != made_for and math.prod(has) == math.prod(made_for):
            advice = "Give the samples in the net's shape."
            if len(shape) == 3 and (*shape[1:], shape[0]) == wanted.sample_shape:
                layout = setting("layout", "NCHW")
                advice = remedy("If their channels come first, set {}.", layout, otherwise=advice)
            raise BadFormatError(
                f"The net's samples have the shape {wanted.sample_shape}, the data's {shape}, so the layer "
                f"{node.name!r} would read their values in a wrong order. {advice}"
            )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def check_samples(workflow: Any, forwards: Mapping[str, Any]) -> None:
    """All of the data, if the net has limits on the lengths of sequences or on whole numbers."""
    loader = workflow.loader
    has_limits = any(unit.TRAITS.takes_indices for unit in forwards.values())
    if not (isinstance(loader, Loader) and (has_limits or loader.minibatch_data.lengths)):
        return
    if (net := net_of(workflow)) and (admission := Admission(net, forwards, [loader.minibatch_data])):
        for batch, indices in loader.net_inputs():
            admission.check([batch], lambda place: loader.name_of_(int(indices[place])))  # noqa: B023
