"""A small convolutional net whose every link is written out: ``veles-lite mnist_by_hand``.

StandardWorkflow makes such a graph from a list of layers. The tutorial goes through this file.
"""

from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.loader import FileLoader
from veles_lite.plumbing import Repeater
from veles_lite.znicz.all2all import All2AllSoftmax
from veles_lite.znicz.best_weights import BestWeights, Tester
from veles_lite.znicz.conv import ConvRELU
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.evaluator import EvaluatorSoftmax
from veles_lite.znicz.gd import GDSoftmax
from veles_lite.znicz.gd_conv import GDRELUConv
from veles_lite.znicz.gd_pooling import GDMaxPooling
from veles_lite.znicz.pooling import MaxPooling

root.mnist_by_hand.update({"gd": {"learning_rate": 0.03, "gradient_moment": 0.9}, "epochs": 5})


class Digits(AcceleratedWorkflow):
    def __init__(self, workflow, *, data_path, epochs, **kwargs):
        super().__init__(workflow, **kwargs)
        repeater = Repeater(self).link_from(self.start_point)
        loader = FileLoader(self, data_path=data_path, minibatch_size=64)
        # link_from says what a unit runs after. link_attrs shares an attribute, given by its name or as a
        # pair of this unit's name for it and the other unit's.
        batch_size = ("batch_size", "minibatch_size")

        conv = ConvRELU(self, name="conv", n_kernels=16, kx=5, ky=5).link_from(loader)
        conv.link_attrs(loader, ("input", "minibatch_data"), batch_size)
        pool = MaxPooling(self, name="pool", kx=2, ky=2).link_from(conv)
        pool.link_attrs(conv, ("input", "output"), "batch_size")
        head = All2AllSoftmax(self, name="head", output_sample_shape=10).link_from(pool)
        head.link_attrs(pool, ("input", "output"), "batch_size")

        evaluator = EvaluatorSoftmax(self).link_from(head).link_attrs(head, "output", "logits", "max_idx")
        evaluator.link_attrs(loader, "training", ("labels", "minibatch_labels"), batch_size)
        decision = Decision(self, max_epochs=epochs).link_from(evaluator).watch(loader, evaluator)

        # The backward pass has a gradient unit for each layer. err_output is the gradient at its output.
        gd_head = GDSoftmax(self).link_from(decision).link_forward(head)
        gd_head.link_attrs(evaluator, "err_output")
        gd_pool = GDMaxPooling(self).link_from(gd_head).link_forward(pool)
        gd_pool.link_attrs(gd_head, ("err_output", "err_input"))
        gd_conv = GDRELUConv(self, need_err_input=False).link_from(gd_pool).link_forward(conv)
        gd_conv.link_attrs(gd_pool, ("err_output", "err_input"))
        for gd in (gd_head, gd_pool, gd_conv):
            gd.gate_skip = decision.gd_skip  # They learn only from training minibatches.

        best = BestWeights(self, decision=decision).link_from(gd_conv)
        repeater.link_from(best)
        tester = Tester(self, loader=loader, best_weights=best).link_from(repeater)
        # The two gates are opposites, so the loop goes on until the test set has been scored.
        loader.link_from(tester).gate_block = tester.complete
        self.end_point.link_from(tester).gate_block = ~tester.complete


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.mnist_by_hand
    load(Digits, data_path=MNIST, epochs=settings.epochs)
    main(learning_rate=settings.gd.learning_rate, gradient_moment=settings.gd.gradient_moment)
