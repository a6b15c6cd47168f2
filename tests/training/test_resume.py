"""The state of all units, taken after any step, continues a run bit for bit."""

import json

import numpy as np
import pytest

from tests.support import assert_close, device_for
from tests.training.nets import Probe, blobs, results_of, state_of, trained, workflow_of
from veles_lite.loader import TEST

LAYERS = [
    {"type": "all2all", "output_sample_shape": 8, "include_bias": False, "optimizer": "adamw"},
    {"type": "batch_norm", "activation": "relu"},
    {"type": "dropout", "dropout_ratio": 0.3},
    {
        "type": "softmax",
        "optimizer": "nesterov",
        "accumulate_gradient": True,
        "acc_alpha": 1,
        "acc_beta": 0.5,
    },
]


def fresh(epochs=3, valid=20):
    arrays = blobs(valid=valid, test=20)
    if valid:  # Learning makes these labels ever less likely, so the best epoch is not the last.
        arrays["y_valid"] = (arrays["y_valid"] + 1) % 3
    workflow = workflow_of(
        LAYERS,
        arrays,
        epochs,
        gd_config={"learning_rate": 0.3, "gradient_moment": 0.9, "gd_alpha": 0.1},
        decision_config={"best_by": "loss"},
        updater_config={"accumulate_steps": 2, "clip_norm": 1},
        lr_adjuster_config={"lr_policy_name": "exp", "lr_parameters": {"gamma": 0.9}, "warmup_steps": 2},
    )
    return workflow, workflow.link_after_step(Probe(workflow, lambda: state_of(workflow))).seen


def resumed(state, device, **settings):
    workflow, _ = fresh(**settings)
    workflow.initialize(device=device)
    for unit in workflow:
        # Only arrays and what JSON holds may be needed.
        values = state[unit.name].items()
        unit.set_state({k: v if isinstance(v, np.ndarray) else json.loads(json.dumps(v)) for k, v in values})
    return workflow


def test_resume_after_any_step(device):
    straight, states = fresh()
    expected = results_of(trained(straight, device))
    assert len(states) == 3 * (3 + 2) + 2 and expected["best_epoch"] < 3
    for state in states:
        workflow = resumed(state, device)
        workflow.run()
        assert results_of(workflow) == expected
        assert np.array_equal(*(w.decision.scores[TEST].confusion_matrix for w in (workflow, straight)))


@pytest.mark.parametrize("valid", [20, 0])
def test_a_finished_run_goes_on_for_more_epochs(device, valid):
    expected = results_of(trained(fresh(4, valid)[0], device))
    short, states = fresh(2, valid)
    trained(short, device)
    during_test = states[-2]
    copies = [resumed(state, device, epochs=4, valid=valid) for state in (state_of(short), during_test)]
    short.decision.max_epochs = 4
    for workflow in (short, *copies):
        workflow.run()
        assert results_of(workflow) == expected


def test_resume_on_another_backend(ocl_device):
    for first, second in ((ocl_device, device_for("numpy")), (device_for("numpy"), ocl_device)):
        straight, states = fresh()
        trained(straight, first)
        workflow = resumed(states[5], second)
        workflow.run()
        assert_close(workflow.evaluator.step_losses, straight.evaluator.step_losses[4:], 1e-4)


def test_evaluation_in_mid_epoch_leaves_training_as_it_was(device):
    straight, states = fresh()
    expected = results_of(trained(straight, device))
    workflow = resumed(states[-6], device)
    score = workflow.evaluate()
    assert score == straight.decision.scores[TEST] and score.samples == 20
    assert workflow.updater.run_calls == 0
    workflow.run()
    assert results_of(workflow) == expected


def test_an_interrupted_test_leaves_the_last_weights():
    device = device_for("numpy")
    expected = results_of(trained(fresh(4)[0], device))
    workflow, _ = fresh()
    probe = workflow.link_after_step(Probe(workflow, lambda: 1 / (not workflow.tester.testing), name="fails"))
    with pytest.raises(ZeroDivisionError):
        trained(workflow, device)
    probe.look, workflow.decision.max_epochs = list, 4
    workflow.run()
    assert results_of(workflow) == expected
