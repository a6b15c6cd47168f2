"""What the layers share that apply an activation function as they store their output."""

from __future__ import annotations

from collections.abc import Collection

from veles_lite.net.layer import Settings
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.formula.onnx import as_onnx
from veles_lite.znicz.forward_base import Forward


class Activated(Forward):
    """A layer with the keywords ``activation``, ``alpha`` and ``beta``."""

    activation: Activation

    def attribute_settings(self) -> Settings:
        return super().attribute_settings() | self.activation.settings

    def kept_for_backward(self) -> Collection[str]:
        return ("input",) if self.activation.is_linear else ("input", "output")

    def with_activation(self, node: Node, activation: Settings) -> Node | None:
        return node.changed(settings={**node.settings, **activation}) if self.activation.is_linear else None

    def learns_through(self, activation: Settings) -> bool:
        return Activation(activation["activation"]).is_fusable

    def _activated(self, graph: Builder, x: Port) -> Port:
        return x._replace(
            name=as_onnx(graph, self.activation.term, {"x": x.name, **self.activation.constants})
        )
