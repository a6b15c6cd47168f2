"""The one description of a net, which all that trains, stores, predicts or exports works from.

A `Net` goes through `_passes`, `_backward` and `_plan`, and `_lowering` turns it into linked units.
This package knows layers only through `_protocol` and `_registry`.
"""

from veles_lite.net.net import Net
from veles_lite.net.node import Node
from veles_lite.net.value import Value

__all__ = ["Net", "Node", "Value"]
