import numpy as np
import pytest

from tests.support import assert_close
from tests.training.gradients import given_gradients
from tests.training.nets import Probe, trained, workflow_of
from veles_lite.error import ConfigError
from veles_lite.znicz.lr_adjust import LearningRateAdjust


def factors(count, **settings):
    unit = given_gradients()
    adjuster = LearningRateAdjust(unit.workflow, **settings).add_gd_unit(unit)
    adjuster.initialize()
    seen = []
    for _ in range(count):
        adjuster.run()
        seen.append((unit.rate_factor, unit.rate_factor_bias))
    return unit, *map(list, zip(*seen, strict=True))


@pytest.mark.parametrize(
    ("policy", "parameters", "expected"),
    [
        ("fixed", {}, [1, 1]),
        ("exp", {"gamma": 0.5, "a_ratio": 2}, [1, 0.25, 0.0625]),
        ("step_exp", {"gamma": 0.1, "step": 2}, [1, 1, 0.1, 0.1, 0.01]),
        ("inv", {"gamma": 3, "pow_ratio": 0.5}, [1, 0.5, 7**-0.5]),
        ("arbitrary_step", {"lrs_with_lengths": [(2, 1), (0.5, 2), (0.1, 1)]}, [2, 0.5, 0.5, 0.1, 0.1]),
        ("cosine", {"total_steps": 2, "final_factor": 0.2}, [1, 0.6, 0.2, 0.2]),
        ("one_cycle", {"total_steps": 1, "div_factor": 2, "final_div_factor": 5}, [0.1, 0.1]),
        (lambda step, by: 1 / (by + step), {"by": 2}, [1 / 2, 1 / 3]),
    ],
)
def test_policies_hold_their_last_value_and_biases_follow(policy, parameters, expected):
    _, for_weights, for_bias = factors(len(expected), lr_policy_name=policy, lr_parameters=parameters)
    assert for_weights == for_bias == pytest.approx(expected)


def test_warm_up_base_rate_and_a_policy_for_biases():
    unit, for_weights, for_bias = factors(
        4,
        lr_policy_name="exp",
        lr_parameters={"gamma": 0.1, "base_lr": 3},
        bias_lr_policy_name="fixed",
        warmup_steps=2,
    )
    assert (for_weights, for_bias, unit.learning_rate) == ([0.5, 1, 1, 0.1], [0.5, 1, 1, 1], 3)


def test_schedule_spans_the_run_and_scales_each_update(device):
    workflow = workflow_of(
        epochs=9,
        gd_config={"learning_rate": 2},
        lr_adjuster_config={"lr_policy_name": "cosine", "warmup_epochs": 1},
    )
    workflow.decision.max_epochs, gd = 2, workflow.gds[0]
    probe = workflow.link_before_update(Probe(workflow, lambda: np.array([gd.weights, gd.gradient_weights])))
    trained(workflow, device)
    weights, gradients = np.swapaxes(probe.seen, 0, 1)
    rates = 2 * np.array([1 / 3, 2 / 3, 1, 1, 0.75, 0.25])
    assert_close(-np.diff([*weights, gd.weights], axis=0), rates[:, None, None] * gradients)


@pytest.mark.parametrize(
    ("policy", "parameters", "message"),
    [
        ("cosin", {}, "Did you mean 'cosine'"),
        ("exp", {"gama": 1}, "Did you mean 'gamma'"),
        ("inv", {}, "'gamma' and 'pow_ratio'"),
        (
            "step_exp",
            {"gamma": 1, "step": 0},
            "'step' of the rate policy 'step_exp' must be a number above 0",
        ),
        ("arbitrary_step", {"lrs_with_lengths": [1, 2]}, "pairs"),
    ],
)
def test_mistakes_are_named(policy, parameters, message):
    with pytest.raises(ConfigError, match=message):
        factors(1, lr_policy_name=policy, lr_parameters=parameters)
