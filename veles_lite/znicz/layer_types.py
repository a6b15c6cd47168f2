"""The registry from a layer's ``"type"`` to its forward and gradient classes."""

from veles_lite.net.registry import forward_class, gradient_class, layer_types

__all__ = ["forward_class", "gradient_class", "layer_types"]
