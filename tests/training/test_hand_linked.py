"""A loop linked by hand, whose gradient units apply their own steps, is StandardWorkflow's equal."""

from tests.training.nets import blobs, results_of, state_of, trained, workflow_of
from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.loader import loader_class
from veles_lite.plumbing import Repeater
from veles_lite.znicz import best_weights
from veles_lite.znicz.all2all import All2AllSoftmax, All2AllTanh
from veles_lite.znicz.decision import DecisionGD
from veles_lite.znicz.evaluator import EvaluatorSoftmax
from veles_lite.znicz.gd import GDSoftmax, GDTanh
from veles_lite.znicz.lr_adjust import LearningRateAdjust

SETTINGS = {"optimizer": "adamw", "weights_decay": 0.1}


def by_hand():
    workflow, size = AcceleratedWorkflow(), ("batch_size", "minibatch_size")
    repeater = Repeater(workflow).link_from(workflow.start_point)
    loader = loader_class("arrays")(workflow, name="loader", arrays=blobs(), minibatch_size=16)
    hidden = All2AllTanh(workflow, output_sample_shape=8).link_attrs(
        loader, ("input", "minibatch_data"), size
    )
    head = All2AllSoftmax(workflow, output_sample_shape=3).link_attrs(
        hidden, ("input", "output"), "batch_size"
    )
    evaluator = EvaluatorSoftmax(workflow).link_attrs(head, "output", "logits", "max_idx")
    evaluator.link_attrs(loader, ("labels", "minibatch_labels"), size)
    decision = DecisionGD(workflow, max_epochs=3).watch(loader, evaluator)
    gd_head = GDSoftmax(workflow, **SETTINGS).link_forward(head).link_attrs(evaluator, "err_output")
    gd_hidden = (
        GDTanh(workflow, **SETTINGS).link_forward(hidden).link_attrs(gd_head, ("err_output", "err_input"))
    )
    gd_head.gate_skip = gd_hidden.gate_skip = decision.gd_skip
    adjuster = LearningRateAdjust(workflow, lr_policy_name="cosine").add_gd_unit(gd_head, gd_hidden)
    adjuster.link_attrs(decision, "max_epochs").link_attrs(loader, "minibatches_per_epoch")
    best = best_weights.BestWeights(workflow, decision=decision)
    tester = best_weights.Tester(workflow, loader=loader, best_weights=best)
    last = repeater
    for unit in (
        tester,
        loader,
        hidden,
        head,
        evaluator,
        decision,
        adjuster,
        gd_head,
        gd_hidden,
        best,
        repeater,
    ):
        last = unit.link_from(last)
    loader.gate_block = tester.complete
    workflow.end_point.link_from(tester).gate_block = ~tester.complete
    return workflow


def test_hand_linked_loop_gives_the_same_bits(device):
    standard = workflow_of(epochs=3, gd_config=SETTINGS, lr_adjuster_config={"lr_policy_name": "cosine"})
    workflow = trained(by_hand(), device)
    assert results_of(workflow) == results_of(trained(standard, device))
    assert "softmax_2/weights/second_moment" in state_of(workflow)["gd_softmax_2"]
