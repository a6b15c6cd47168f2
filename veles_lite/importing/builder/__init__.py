"""How somebody else's model becomes a `Net`.

A front end walks its source and calls ``graph.node(operator, *inputs, **attributes)``, in the words of ONNX.
Each layer's module reads its own operators, and adds layers with `Graph.layer`::

    @reads("Softmax")
    def _read_softmax(graph, x, *, axis=-1):
        frame = Frame(x, along=[axis])
        return frame.restored(graph.layer("activation_softmax", *frame.inputs, axis=frame.axes[0]))

A `Tensor` has the shape that the source gives it, and is a view of a layer's output or of a constant. So
reshaping and transposing add nothing to the net until a layer needs another order in memory. A reader that
knows the order it needs transposes to it, and back afterwards. A `Frame` finds the cheapest one for the rest.
"""

from veles_lite.importing.builder.frames import Frame
from veles_lite.importing.builder.graph import Graph
from veles_lite.importing.builder.registry import UNKNOWN, Unsupported, reads
from veles_lite.importing.builder.tensors import Tensor, known

__all__ = ["UNKNOWN", "Frame", "Graph", "Tensor", "Unsupported", "known", "reads"]
