"""A layer type of your own, with its kernels in ``softsign.cl``: ``veles-lite own_layer``.

Softsign is ``x / (1 + |x|)``. Copy the two files and change the formulas.
"""

import numpy as np

from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.net.layer import Traits
from veles_lite.znicz.nn_units import Forward, GradientDescentBase
from veles_lite.znicz.standard_workflow import StandardWorkflow


class Softsign(Forward):
    MAPPING = "softsign"  # This is the layer's "type" in a list of layers.
    # Traits are optional. `static` says that each run launches the same kernels, so prediction can replay
    # them. `backward_reads` lists what the backward pass needs, so the memory of the rest can be reused.
    TRAITS = Traits(static=True, backward_reads=("input",))

    def shapes_for(self, x):
        return x, {}  # The output is like the input, and there are no parameters.

    def numpy_run(self):
        self.output.assign(self.input.mem / (1 + np.abs(self.input.mem)))

    def ocl_init(self):
        # A name that ends in an underscore is left out when the unit is pickled or copied.
        self.kernel_ = self.build_program(sources=["softsign"]).kernel("softsign").over([self.input.size])

    def ocl_run(self):
        self.kernel_(self.input, self.output)

    def export_onnx(self, graph, x):
        """Return the layer's ONNX form. Without this method, only ``veles-lite export`` is refused."""
        return graph.node("Softsign", x)


class GDSoftsign(GradientDescentBase):
    """The backward pass, which turns the gradient `err_output` into the gradient `err_input`.

    The base class allocates `err_input`, unless no earlier layer learns.
    """

    MAPPING = "softsign"
    TRAITS = Traits(static=True)

    def numpy_run(self):
        if self.need_err_input:
            self.err_input.assign(self.err_output.mem / (1 + np.abs(self.input.mem)) ** 2)

    def ocl_init(self):
        program = self.build_program(sources=["softsign"])
        self.kernel_ = program.kernel("softsign_gradient").over([self.input.size])

    def ocl_run(self):
        if self.need_err_input:
            self.kernel_(self.input, self.err_output, self.err_input)


root.own_layer.update(
    {
        "layers": [
            {"type": "all2all", "->": {"output_sample_shape": 128}},
            {"type": "softsign"},
            {"type": "softmax"},
        ],
        "gd": {"learning_rate": 0.1, "gradient_moment": 0.9},
        "epochs": 5,
    }
)


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    load(
        StandardWorkflow,
        layers=root.own_layer.layers,
        loader_config={"data_path": MNIST, "minibatch_size": 64},
        gd_config=root.own_layer.gd,
        decision_config={"max_epochs": root.own_layer.epochs},
        keep="needed",
    )
    main()
