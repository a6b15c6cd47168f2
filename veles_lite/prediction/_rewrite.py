"""A stored layer list, checked, and rewritten into one that computes the same in fewer passes."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite._support.origin import is_built_in
from veles_lite.error import ConfigError
from veles_lite.znicz._convolution.layers import FilterLayer
from veles_lite.znicz._layer_list import INPUT, resolve_layers
from veles_lite.znicz.activation import ActivationForward, ForwardMul
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.all2all import All2All, All2AllSoftmax
from veles_lite.znicz.batch_norm import BatchNorm
from veles_lite.znicz.deconv import Deconv
from veles_lite.znicz.dropout import DropoutForward
from veles_lite.znicz.joins import Add
from veles_lite.znicz.layer_types import forward_class
from veles_lite.znicz.pooling import MaxPooling

#: A layer may put a setting into its kernels' text, so a stored one is no more than a word.
_WORD = re.compile(r"[\w.-]*")


@dataclasses.dataclass
class Layer:
    type: str
    name: str
    inputs: list[str]
    tied_to: str | None
    settings: dict[str, Any]
    output_shape: tuple[int, ...]
    state: dict[str, Any]

    @property
    def cls(self) -> Any:
        return forward_class(self.type)

    def is_a(self, *kinds: Any) -> bool:
        """Whether the layer is a built-in one of these classes. A user's subclass may compute anything."""
        return is_built_in(self.cls) and issubclass(self.cls, kinds)

    def as_listed(self) -> dict[str, Any]:
        keys = {
            "type": self.type,
            "name": self.name,
            "inputs": self.inputs,
            "frozen": False,
            "->": self.settings,
        }
        return keys if self.tied_to is None else keys | {"tied_to": self.tied_to}


def read_layers(stored: Sequence[Mapping[str, Any]], states: Mapping[str, Any]) -> list[Layer]:
    """The layers of a snapshot, checked as a user's list is."""
    layers = [
        Layer(
            layer["type"],
            layer["name"],
            layer["inputs"],
            layer.get("tied_to"),
            {key: _setting(value) for key, value in layer["settings"].items()},
            tuple(map(int, layer["output_shape"])),
            dict(states[layer["name"]]),
        )
        for layer in stored
    ]
    resolved = resolve_layers([layer.as_listed() for layer in layers])
    if [(layer["name"], layer["inputs"]) for layer in resolved] != [(a.name, a.inputs) for a in layers]:
        raise ValueError("the layers are not in running order")
    return layers


def for_inference(layers: list[Layer]) -> tuple[list[Layer], str]:
    """The layers that are left once others are merged into them, and the name of the net's output."""
    partners = {layer.tied_to for layer in layers}
    readers = Counter(name for layer in layers for name in layer.inputs)
    kept: dict[str, Layer] = {}
    now_called = {INPUT: INPUT}
    for layer in layers:
        layer.inputs = [now_called[name] for name in layer.inputs]
        if layer.is_a(MaxPooling):
            layer.settings["keep_offsets"] = layer.name in partners
        if layer.is_a(ForwardMul) and layer.state.get("factor") is None:  # It has seen only zeros.
            layer.state["factor"] = 1.0
        source = kept.get(layer.inputs[0])
        is_free = source is not None and readers[source.name] == 1 and source.name not in partners
        if layer.name not in partners and (
            layer.is_a(DropoutForward) or (source is not None and is_free and _merge(layer, source))
        ):
            now_called[layer.name] = layer.inputs[0]
            readers[layer.inputs[0]] += readers[layer.name] - 1
        else:
            kept[layer.name], now_called[layer.name] = layer, layer.name
    return list(kept.values()), now_called[layers[-1].name]


def _merge(layer: Layer, source: Layer) -> bool:
    """Have `source` do the work of `layer` too, if it can."""
    if not source.is_a(FilterLayer, BatchNorm, Add) or source.is_a(All2AllSoftmax):
        return False
    if (source.settings.get("activation") or getattr(source.cls, "ACTIVATION", "linear")) != "linear":
        return False
    settings = layer.settings
    if layer.is_a(ActivationForward):
        name, alpha = layer.cls.FUNCTION, layer.state.get("factor", settings.get("alpha"))
    elif layer.is_a(BatchNorm) and _can_be_scaled(source):
        name, alpha = settings.get("activation", "linear"), settings.get("alpha")
    else:
        return False
    try:
        Activation.fused(name, alpha, settings.get("beta"))
    except ConfigError:
        return False
    if layer.is_a(BatchNorm):
        _fold(layer, source)
    source.settings |= {"activation": name, "alpha": alpha, "beta": settings.get("beta")}
    return True


def _can_be_scaled(layer: Layer) -> bool:
    # Scaled weights would round differently to halves, and a tied layer's are not its own.
    is_exact = layer.settings.get("input_precision") != "float16"
    return layer.is_a(FilterLayer) and not layer.is_a(Deconv) and layer.tied_to is None and is_exact


def _fold(norm: Layer, source: Layer) -> None:
    """Put batch normalisation by its running statistics into the weights and bias before it."""
    state, weights = norm.state, source.state["weights"]
    scale = state["weights"] / np.sqrt(
        state["running_var"].astype(np.float64) + norm.settings.get("epsilon", 1e-5)
    )
    shift = state.get("bias", 0) - state["running_mean"] * scale
    if source.is_a(All2All):  # Its outputs may be shaped as images, many to a channel.
        scale, shift = (np.broadcast_to(part, source.output_shape).ravel() for part in (scale, shift))
    factors = scale if source.settings.get("weights_transposed") else scale[:, None]
    source.state["weights"] = (weights * factors).astype(weights.dtype)
    source.state["bias"] = (source.state.get("bias", 0) * scale + shift).astype(weights.dtype)
    source.settings["include_bias"] = True


def _setting(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_setting, value))
    if isinstance(value, int | float | None) or (isinstance(value, str) and _WORD.fullmatch(value)):
        return value
    raise ValueError(f"a layer's setting is a number or a word, not {value!r}")
