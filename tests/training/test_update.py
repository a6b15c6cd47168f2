"""The update rule against plain arithmetic. These tests launch every kernel of update.cl."""

import pickle

import numpy as np
import pytest

from tests.support import assert_close
from tests.training.gradients import SHAPES, given_gradients, run_steps
from veles_lite.distributable import Peers
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import BadFormatError, ConfigError, UnknownKeywordError
from veles_lite.znicz.updater import Updater

ZNICZ = {
    "learning_rate": 0.1,
    "learning_rate_bias": 0.03,
    "weights_decay": 0.2,
    "weights_decay_bias": 0.05,
    "l1_vs_l2": 0.4,
    "l1_vs_l2_bias": 1,
    "gradient_moment": 0.8,
    "gradient_moment_bias": 0.5,
    "factor_ortho": 0.3,
    "accumulate_gradient": True,
    "acc_alpha": 0.3,
    "acc_beta": 0.6,
    "gd_alpha": 0.7,
    "gd_beta": 0.4,
}


def updater_of(units, device, **settings):
    updater = Updater(units[0].workflow, **settings).add_gd_unit(*units)
    for unit in (*units, updater):
        assert not unit.initialize(device=device)
    return updater


def znicz_steps(w, gradients, rate, decay, l1, moment, ortho):
    a = v = 0
    for g in gradients:
        d = g + decay * ((1 - l1) * w + 0.5 * l1 * np.sign(w)) + ortho * (w.sum(axis=0) - w) / len(w)
        a = 0.3 * d + 0.6 * a
        v = 0.4 * d + 0.7 * a + moment * v
        w = w - rate * v
    return w


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hand_linked_unit_applies_the_whole_znicz_rule(device, dtype):
    unit = given_gradients(dtype=dtype, **ZNICZ)
    weights, bias = np.array(unit.weights), np.array(unit.bias)
    unit.initialize(device=device)
    (for_weights, for_bias), *_ = run_steps([unit], 4)
    assert_close(unit.weights, znicz_steps(weights, for_weights, 0.1, 0.2, 0.4, 0.8, 0.3))
    assert_close(unit.bias, znicz_steps(bias, for_bias, 0.03, 0.05, 1, 0.5, 0))
    assert np.array_equal(unit.gradient_weights, for_weights[-1])


@pytest.mark.kernels
def test_first_adam_step_has_the_length_of_the_rate(device):
    unit = given_gradients(dtype=np.float32, optimizer="adamw", learning_rate=0.5, weights_decay=0.2)
    weights = np.array(unit.weights)
    unit.initialize(device=device)
    (gradients, _), *_ = run_steps([unit], 1)
    assert_close(unit.weights, 0.9 * weights - 0.5 * np.sign(gradients[0]))


def test_adam_counts_its_steps_from_when_a_layer_takes_it_up(device):
    def new_unit(optimizer):
        unit = given_gradients(optimizer=optimizer, learning_rate=0.5)
        unit.initialize(device=device)
        return unit

    run_steps([earlier := new_unit("sgd")], 30)
    (late := new_unit("adam")).set_state(earlier.get_state())
    (resumed := new_unit("adam")).set_state(late.get_state())
    for unit in (late, resumed):
        weights = np.array(unit.weights)
        (gradients, _), *_ = run_steps([unit], 1)
        assert_close(unit.weights, weights - 0.5 * gradients[0] / (np.abs(gradients[0]) + 1e-8))


def test_large_tensor_is_updated_once_everywhere(device):
    unit = given_gradients(shapes=((301, 333), (301,)), **ZNICZ)
    weights = np.array(unit.weights)
    unit.initialize(device=device)
    (for_weights, _), *_ = run_steps([unit], 2)
    assert_close(unit.weights, znicz_steps(weights, for_weights, 0.1, 0.2, 0.4, 0.8, 0.3))


@pytest.mark.kernels
def test_tied_weights_take_one_step_on_their_clipped_mean_gradient(device):
    first = given_gradients(learning_rate=0.5, weights_decay=0.1)
    second = given_gradients(first.workflow, "second", learning_rate=0.25).link_attrs(first, "weights")
    before = [np.array(array) for array in (first.weights, first.bias, second.bias)]
    updater = updater_of([first, second], device, accumulate_steps=2, clip_norm=2.0)
    updater.batch_size = 3
    (w1, b1), (w2, b2) = run_steps([first, second], 1, updater)
    assert np.array_equal(first.weights, before[0])
    updater.batch_size = 1
    (w3, b3), (w4, b4) = run_steps([first, second], 1, updater, seed=1)
    means = [(3 * a + b) / 4 for a, b in ((w1[0] + w2[0], w3[0] + w4[0]), (b1[0], b3[0]), (b2[0], b4[0]))]
    norm = np.sqrt(sum((mean**2).sum() for mean in means))
    assert updater.gradient_norm == pytest.approx(norm) and norm > 2
    factor = 2 / (norm + 1e-6)
    assert_close(first.weights, before[0] - 0.5 * (factor * means[0] + 0.1 * before[0]))
    assert_close(first.bias, before[1] - 0.5 * factor * means[1])
    assert_close(second.bias, before[2] - 0.25 * factor * means[2])


def test_end_of_an_epoch_applies_what_has_accumulated(device):
    unit = given_gradients(learning_rate=1)
    weights, updater = np.array(unit.weights), updater_of([unit], device, accumulate_steps=5)
    updater.train_ended = True
    (gradients, _), *_ = run_steps([unit], 1, updater)
    assert_close(unit.weights, weights - gradients[0])


def test_settings_may_change_between_steps_and_twins_follow(device):
    unit = given_gradients(learning_rate=7)
    bias = np.array(unit.bias)
    unit.initialize(device=device, learning_rate=0.5)
    (_, first), *_ = run_steps([unit], 1)
    unit.learning_rate, unit.gradient_moment = 0.25, 0.5
    (_, later), *_ = run_steps([unit], 2, seed=1)
    assert_close(unit.bias, bias - 0.5 * first[0] - 0.25 * (1.5 * later[0] + later[1]))


@pytest.mark.parametrize("switch", ["apply_gradient", "need_gradient_weights"])
def test_switches_leave_the_weights_alone(device, switch):
    unit = given_gradients(**{switch: False}, weights_decay=1)
    weights = np.array(unit.weights)
    unit.initialize(device=device)
    unit.run()
    assert np.array_equal(unit.weights, weights)


def test_one_launch_updates_a_layer(ocl_device, monkeypatch):
    first = given_gradients(optimizer="adamw", weights_decay=0.1)
    updater = updater_of([first, given_gradients(first.workflow, "second")], ocl_device, clip_value=1)
    launches = []
    monkeypatch.setattr(ocl_device, "on_launch", lambda kernel, event: launches.append(kernel.name))
    updater.run()
    assert launches == ["update", "update"]


@pytest.mark.parametrize("way", ["state", "pickle"])
def test_hand_linked_unit_keeps_its_optimizer_state(device, way):
    unit = given_gradients(optimizer="adam")
    unit.initialize(device=device)
    run_steps([unit], 2)
    twin = pickle.loads(pickle.dumps(unit)) if way == "pickle" else given_gradients(optimizer="adam")
    twin.initialize(device=device)
    if way == "state":
        twin.weights.assign(unit.weights)
        twin.set_state(unit.get_state())
    for each in (unit, twin):
        run_steps([each], 2, seed=1)
    assert np.array_equal(twin.weights, unit.weights)
    assert unit.get_state()["first/weights/second_moment"].shape == SHAPES[0]
    with pytest.raises(BadFormatError, match="first/bias/first_moment"):
        twin.set_state({"first/bias/first_moment": np.zeros(2)})


def test_gradients_are_summed_over_peers(device):
    class Twins(Peers):
        size = 2

        def sum(self, values):
            values *= 2

    unit = given_gradients(learning_rate=1)
    unit.workflow.peers, weights = Twins(), np.array(unit.weights)
    (gradients, _), *_ = run_steps([unit], 1, updater_of([unit], device))
    assert_close(unit.weights, weights - 2 * gradients[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "AdamW"}, "Did you mean 'adamw'"),
        ({"learning_rate": "0.1"}, "'learning_rate' of .* must be a number"),
        ({"learning_rate": None}, "'learning_rate' of .* must be a number"),
        ({"learning_rate_bias": float("nan")}, "'learning_rate_bias'"),
        ({"gradient_moment": 9}, "at most 1"),
        ({"adam_beta2": 1}, "below 1"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        given_gradients(**settings)


def test_misspelt_and_impossible_keywords():
    with pytest.raises(UnknownKeywordError, match="Did you mean 'weights_decay'"):
        given_gradients(weight_decay=1)
    with pytest.raises(ConfigError, match=r"'clip_norm'.*above 0"):
        Updater(DummyWorkflow(), clip_norm=0)
