"""The builder, which turns the operators of an ONNX file or a PyTorch module into the layers of a `Net`.

Each importer walks its source and calls ``graph.node(operator, *inputs, **attributes)``, with ONNX's names
for operators and attributes. That calls the operator's reader, which adds layers with `Graph.layer`. The
built-in readers are declared just as a user's own are::

    @reads("Softmax")
    def read_softmax(graph, x, *, axis=-1):
        frame = Frame(x, along=[axis])
        return frame.restored(graph.layer("activation_softmax", *frame.inputs, axis=frame.axes[0]))

A `Tensor` has the shape that the source gives it, and is a view of a layer's output or of a constant. So
reshaping and transposing add nothing to the net until a layer needs another order in memory. If a layer works
in several layouts, its reader lets a `Frame` pick the one with the fewest transposes.

`trials.build` drives an import. After the source has been walked, `simplify` merges small operators into
larger layers, and `finishing` gives the layers their names and weights.
"""

from veles_lite.importing.builder.frames import Frame
from veles_lite.importing.builder.graph import Graph
from veles_lite.importing.builder.registry import Call, Unsupported, reads, translates
from veles_lite.importing.builder.tensors import Tensor, known

__all__ = ["Call", "Frame", "Graph", "Tensor", "Unsupported", "known", "reads", "translates"]
