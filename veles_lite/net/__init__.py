"""The `Net`: the one description of a model, from which it is trained, stored, run and exported.

`passes` simplify a net, `autodiff` derives its backward pass, and `lowering` turns it into linked units.
`planner` fuses those and lays out their memory. `running` runs them on the weights that `parameters` holds.
This package knows layers only through the protocol in `layer`, and through `registry`.
"""

from veles_lite.net.net import Net
from veles_lite.net.node import Node
from veles_lite.net.value import Value

__all__ = ["Net", "Node", "Value"]
