"""A layer type of your own, with its kernels in ``softsign.cl``: ``veles-lite own_layer``.

Softsign is ``x / (1 + |x|)``. Copy the two files and change the formulas.
"""

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.znicz.nn_units import Forward, GradientDescentBase
from veles_lite.znicz.standard_workflow import StandardWorkflow


@implementer(IOpenCLUnit, INumpyUnit)
class Softsign(Forward):
    MAPPING = "softsign"

    def init_unpickled(self):
        super().init_unpickled()
        self.sources_["softsign"] = {}

    def initialize(self, device=None, **kwargs):
        if super().initialize(device=device, **kwargs):
            return True  # The input has no shape yet: ask to be called again.
        self.allocate("output", self.input.shape, self.input.dtype)

    def numpy_run(self):
        self.output.map_invalidate()
        self.output.mem[...] = self.input.mem / (1 + np.abs(self.input.mem))

    def ocl_init(self):
        self.build_program()
        self.assign_kernel("softsign")
        self.set_args(self.input, self.output)

    def ocl_run(self):
        self.execute_kernel([self.input.size])

    def export_onnx(self, graph, x):
        """Optional: lets ``veles-lite export`` write this layer."""
        return graph.node("Softsign", x)


@implementer(IOpenCLUnit, INumpyUnit)
class GDSoftsign(GradientDescentBase):
    """The base class allocates `err_input`, unless nothing below this layer learns."""

    MAPPING = "softsign"

    def init_unpickled(self):
        super().init_unpickled()
        self.sources_["softsign"] = {}

    def numpy_run(self):
        if self.need_err_input:
            self.err_input.map_invalidate()
            self.err_input.mem[...] = self.err_output.mem / (1 + np.abs(self.input.mem)) ** 2

    def ocl_init(self):
        self.build_program()
        self.assign_kernel("softsign_gradient")
        self.set_args(self.input, self.err_output, self.err_input)

    def ocl_run(self):
        if self.need_err_input:
            self.execute_kernel([self.input.size])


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
    load(
        StandardWorkflow,
        layers=root.own_layer.layers,
        loader_config={"data_path": MNIST, "minibatch_size": 64},
        gd_config=root.own_layer.gd,
        decision_config={"max_epochs": root.own_layer.epochs},
        keep="needed",
    )
    main()
