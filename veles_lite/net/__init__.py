"""The `Net`: the one description of a model, from which it is trained, stored, run and exported.

These modules take a net to running kernels, in this order:

- `passes` simplifies the net for prediction.
- `autodiff` derives the backward pass.
- `lowering` turns the layers into linked units.
- `planner` fuses the units and lays out their memory.
- `running` runs the units, on the weights that `parameters` holds.

This package imports no layer at run time, and finds their classes through `registry`. What a layer may
declare is in `layer` and `fusion`. Beyond that, the package relies on the attributes of the layers' base
classes, ``Forward`` and ``GradientDescentBase``.
"""

from veles_lite.net.net import Net
from veles_lite.net.node import Node
from veles_lite.net.value import Value

__all__ = ["Net", "Node", "Value"]
