"""Which layer gives a net's features, and the net that ends there."""

from __future__ import annotations

import dataclasses
import os

from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.net.heads import classifier_of, main_output
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.stored_net import missing_types, stored_net
from veles_lite.support.spelling import nearest_hint
from veles_lite.znicz.training.objective import without_softmax


def feature_layer(net: Net, layer: str | None) -> str:
    """`layer`, or else the one before the head; in a backbone that has none, the last."""
    if layer is None:
        head = classifier_of(net := without_softmax(net))
        return main_output(net) if head is None else head.inputs[0]
    names = [*net.inputs, *(node.name for node in net.nodes if node.output is not None)]
    if not isinstance(layer, str) or layer not in names:
        is_path = isinstance(layer, str) and os.access(layer, os.F_OK)
        hint = "Put --features after the inputs." if is_path else nearest_hint(layer, names)
        raise ConfigError(f"The net has no layer {layer!r}. {hint}")
    return layer


def ending_at(snapshot: Snapshot, layer: str | None) -> Snapshot:
    """The passes leave a net's output as it is, so nothing is folded into that layer."""
    if missing_types(snapshot) is None:  # Its workflow's own units will run, all of them.
        return snapshot
    net = stored_net(snapshot)
    name = feature_layer(net, layer)
    end = {"outputs": [name], "output_shape": list(net.value_of(name).sample_shape)}
    return dataclasses.replace(snapshot, net=snapshot.require_net() | end)
