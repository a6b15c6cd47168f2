"""The base of layers that apply an activation function as they store their output."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

from veles_lite.net.layer import Settings
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port
from veles_lite.settings import setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.formula.onnx import as_onnx
from veles_lite.znicz.forward_base import Forward

__all__ = ["Activated"]


class Activated(Forward):
    """The base of layers with a fused activation function, which saves a pass over their output.

    The setting `activation` is a name. The constructor replaces it with an `Activation`, which also holds
    `alpha` and `beta`.
    """

    #: The name of the layer type's default activation, such as ReLU for ``conv_relu``.
    ACTIVATION: ClassVar[str] = "linear"

    activation: Activation = setting(
        None, "The name of a fused activation function, in place of the layer type's default."
    )
    alpha: float | None = setting(None, "The first constant of the activation function, if it has one.")
    beta: float | None = setting(None, "The second constant of the activation function, if it has one.")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        name: Any = self.activation or self.ACTIVATION  # The setting is still a name here.
        self.activation = Activation.for_layer_output(name, self.alpha, self.beta)

    def attribute_settings(self) -> Settings:
        """Return the layer's settings, with the `Activation` turned back into a name and constants."""
        return super().attribute_settings() | self.activation.settings

    def kept_for_backward(self) -> Collection[str]:
        """Keep the output too if there is an activation, since its derivative is computed from the output."""
        return ("input",) if self.activation.is_linear else ("input", "output")

    def with_activation(self, node: Node, activation: Settings) -> Node | None:
        """Return `node` with the settings in `activation` added, or None if it has an activation already."""
        return node.changed(settings={**node.settings, **activation}) if self.activation.is_linear else None

    def learns_through(self, activation: Settings) -> bool:
        """The value before the activation is never stored, so the derivative must follow from the output."""
        name = activation["activation"]  # The other keys are the function's constants.
        return Activation(name).has_slope_from_output

    def _onnx_activation(self, graph: Builder, x: Port) -> Port:
        """Add the activation function of `x` to an ONNX graph."""
        return x._replace(
            name=as_onnx(graph, self.activation.term, {"x": x.name, **self.activation.constants})
        )
